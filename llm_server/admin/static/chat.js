// A streamed chat, for the playground and for /account. It is kept nowhere but in the page.
import { h, show } from "./dom.js";
import { duration, plural } from "./format.js";
import { badge, empty, field, once, options } from "./parts.js";
import { address, call } from "./session.js";

// `ondraw` is given what is known of the newest reply: its prompt, its end, its place in the queue or its problem.
export function chatBox({ path, title, ondraw, onended }) {
  let turns = [];
  let last = {};
  let stopper = null;

  const log = h("div.chat", { role: "log", "aria-label": "Chat", tabindex: 0 });
  const buttons = h("div.toolbar.end");
  const message = h("textarea", { rows: 2, "aria-label": "Message", placeholder: "Enter sends; Shift+Enter starts a new line", onkeydown });
  const model = h("select", { name: "model" });
  const form = h(
    "form.card.stack",
    { onsubmit },
    title && h("h2", title),
    h(
      "div.settings",
      field("Model", model),
      field("Temperature", h("input", { name: "temperature", type: "number", min: 0, max: 2, step: "any", placeholder: "default" })),
      field("Max tokens", h("input", { name: "tokens", type: "number", min: 1, value: 256 })),
    ),
    h("textarea", { name: "system", rows: 1, "aria-label": "System message", placeholder: "System message (optional)" }),
    log,
    message,
    buttons,
  );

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
    if (buttons.contains(document.activeElement)) message.focus();
    draw(true);
    try {
      const body = { model: model.value, messages, temperature: number(temperature), max_tokens: number(tokens) };
      for await (const lines of linesOf(await call("POST", address(path), body, { signal: stopper.signal }))) {
        for (const line of lines) take(line, reply, sent);
        draw();
      }
      if (!last.done) throw new Error("The reply was cut off.");
    } catch (error) {
      if (error.name === "AbortError") reply.stopped = true;
      else last.problem = error.message;
      if (!reply.content && !reply.reasoning) {
        turns.splice(-2);
        message.value ||= question.content;
      }
    }
    stopper = null;
    if (buttons.contains(document.activeElement)) message.focus(); // Stop is about to go
    draw();
    onended?.();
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
    toEnd ||= log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    const bubble = ({ role, content, reasoning, trimmed, stopped }, index) =>
      h(
        `div.turn.${role}${trimmed ? ".trimmed" : ""}`,
        trimmed && badge("trimmed", "warn"),
        stopped && badge("stopped"),
        reasoning ? h("p.muted.small", reasoning) : null,
        content.trim() || h("span.muted", stopper && index === turns.length - 1 ? (last.waiting ?? "…") : "(empty)"),
      );
    show(
      log,
      turns.length ? turns.map(bubble) : empty("Requests from here queue and count like any other of your account's."),
      last.problem && h("p.notice.bad", { role: "alert" }, last.problem),
    );
    if (toEnd) log.scrollTop = log.scrollHeight;
    const restart = () => draw(([turns, last] = [[], {}]));
    show(
      buttons,
      h("button", { type: "button", disabled: !turns.length || !!stopper, onclick: restart }, "New chat"),
      stopper ? h("button", { type: "button", "data-key": "stop", onclick: once(stop) }, "Stop") : h("button.primary", { onclick: once() }, "Send"),
    );
    ondraw?.(last);
  }

  const stop = () => stopper?.abort();
  draw();
  return { form, stop, offer: (models) => show(model, options(models, model.value)) };
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield lines;
  }
}
