import { h, show } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { badge, card, empty, field, options } from "./parts.js";
import { address, call, mayChange, session } from "./session.js";

// The chat outlasts a visit to another page, but is kept nowhere else.
let built = null;
let turns = [];
let last = {}; // of the newest reply: its prompt, its end, its place in the queue or its problem
let stopper = null;

const chat = h("div.chat", { role: "log", "aria-label": "Chat", tabindex: 0 });
const inspector = h("div.stack", { id: "inspector" });
const buttons = h("div.toolbar.end");
const message = h("textarea", { rows: 2, "aria-label": "Message", placeholder: "Enter sends; Shift+Enter starts a new line", onkeydown });
const model = h("select", { name: "model" });
const form = h(
  "form.card.stack",
  { onsubmit },
  h(
    "div.settings",
    field("Model", model),
    field("Temperature", h("input", { name: "temperature", type: "number", min: 0, max: 2, step: "any", placeholder: "default" })),
    field("Max tokens", h("input", { name: "tokens", type: "number", min: 1, value: 256 })),
  ),
  h("textarea", { name: "system", rows: 1, "aria-label": "System message", placeholder: "System message (optional)" }),
  chat,
  message,
  buttons,
);

export default {
  title: "Playground",
  still() {
    if (!mayChange()) return card("Read-only", null, empty("The playground sends requests, so it needs an admin key that is not read-only."));
    model.replaceChildren(...options(session.models, model.value));
    draw();
    return (built ??= h("div.columns", form, h("section.card.stack", h("h2", "The prompt as the engine got it"), inspector)));
  },
};

function onkeydown(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
}

async function onsubmit(event) {
  event.preventDefault();
  if (stopper || !message.value.trim()) return;
  const { system, temperature, tokens } = form.elements;
  const question = { role: "user", content: message.value };
  const reply = { role: "assistant", content: "", reasoning: "" };
  const sent = [...(system.value.trim() ? [{ role: "system", content: system.value }] : []), ...turns, question];
  const number = (input) => (input.value ? Number(input.value) : null);
  const messages = sent.map(({ role, content }) => ({ role, content }));
  turns.push(question, reply);
  [message.value, last, stopper] = ["", { started: performance.now() }, new AbortController()];
  draw(true);
  try {
    const body = { model: model.value, messages, temperature: number(temperature), max_tokens: number(tokens) };
    for await (const lines of linesOf(await call("POST", address("playground"), body, { signal: stopper.signal }))) {
      for (const line of lines) take(line, reply, sent);
      draw();
    }
    if (!last.done) throw new Error("The reply was cut off.");
  } catch (error) {
    if (error.name !== "AbortError") last.problem = error.message;
    if (!reply.content && !reply.reasoning) {
      turns.splice(-2);
      message.value ||= question.content;
    }
  }
  stopper = null;
  draw();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield lines;
  }
}

function take(line, reply, sent) {
  const place = line.match(/^: queue position=(\d+) estimated_wait_sec=(.+)/);
  if (place) last.waiting = `Waiting behind ${plural(Number(place[1]), "request")}, for about ${duration(Number(place[2]))}…`;
  if (!line.startsWith("data:")) return;
  const event = JSON.parse(line.slice(5));
  if (event.type === "error") throw new Error(event.message);
  if (event.type === "prompt") sent.forEach((turn, index) => (turn.trimmed = event.trimmed.includes(index)));
  if (event.type === "text" || event.type === "reasoning") {
    last.firstToken ??= (performance.now() - last.started) / 1000;
    reply[event.type === "text" ? "content" : "reasoning"] += event.text;
  } else last[event.type] = event;
}

function draw(toEnd) {
  toEnd ||= chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  const bubble = ({ role, content, reasoning, trimmed }, index) =>
    h(
      `div.turn.${role}${trimmed ? ".trimmed" : ""}`,
      trimmed && badge("trimmed", "warn"),
      reasoning ? h("p.muted.small", reasoning) : null,
      content.trim() || h("span.muted", stopper && index === turns.length - 1 ? (last.waiting ?? "…") : "(empty)"),
    );
  show(
    chat,
    turns.length ? turns.map(bubble) : empty("Requests from here queue and count like any other of your account's."),
    last.problem && h("p.notice.bad", { role: "alert" }, last.problem),
  );
  if (toEnd) chat.scrollTop = chat.scrollHeight;
  const restart = () => draw(([turns, last] = [[], {}]));
  show(
    buttons,
    h("button", { type: "button", disabled: !turns.length || !!stopper, onclick: restart }, "New chat"),
    stopper ? h("button", { type: "button", "data-key": "stop", onclick: () => stopper.abort() }, "Stop") : h("button.primary", "Send"),
  );
  show(inspector, last.prompt ? inspection(last) : empty("Send a message to see its prompt."));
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
