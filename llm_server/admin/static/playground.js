import { chatBox } from "./chat.js";
import { h, show } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { badge, card, empty } from "./parts.js";
import { mayChange, session } from "./session.js";

// The chat outlasts a visit to another page.
let built = null;

export default {
  title: "Playground",
  still() {
    if (!mayChange()) return card("Read-only", null, empty("The playground sends requests, so it needs an admin key that is not read-only."));
    if (!session.chat_models.length) return card("No chat model", null, empty("None of the models that your account may use can chat."));
    built ??= build();
    built.chat.offer(session.chat_models);
    return built.element;
  },
};

function build() {
  const inspector = h("div.stack", { id: "inspector" });
  const ondraw = (last) => show(inspector, last.prompt ? inspection(last) : empty("Send a message to see its prompt."));
  const chat = chatBox({ path: "playground", ondraw });
  const element = h("div.columns", chat.form, h("section.card.stack", h("h2", "The prompt as the engine got it"), inspector));
  return { chat, element };
}

function inspection({ prompt, done, firstToken }) {
  const trimmed = prompt.trimmed.length;
  const measures = done && [
    `${count(done.prompt_tokens)} of ${count(prompt.context)} tokens, ${count(done.cached_tokens)} cached`,
    `${count(done.completion_tokens)} written`,
    `first in ${duration(firstToken)}`,
    `finish: ${done.finish_reason}`,
    `cache: ${done.cache}`,
  ];
  return [
    h("div.toolbar", trimmed ? badge(`${plural(trimmed, "message")} trimmed`, "warn") : badge("nothing trimmed", "good"), (measures || []).map((text) => badge(text))),
    prompt.text == null && h("p.muted", "This engine applies its own template and does not show the result. These are the messages that it got."),
    h("pre.wrapped", { tabindex: 0 }, prompt.text ?? JSON.stringify(prompt.messages, null, 2)),
  ];
}
