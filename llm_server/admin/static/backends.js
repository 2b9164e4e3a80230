import { h } from "./dom.js";
import { count, duration, moment, plural, rough } from "./format.js";
import { badge, card, dialog, empty, muted, name, once, pageLink, table, toast } from "./parts.js";
import { change, get, mayChange } from "./session.js";

const TONES = { up: "good", loading: "warn", unloading: "warn", draining: "warn", drained: "warn", failing: "bad", down: "bad" };
const IDLE_SLOTS_SHOWN = 32;

export default {
  title: "Backends",
  live: true,
  load: () => get("backends"),
  view: ({ backends, running, workers }, refresh) => [
    backends.length ? backends.map((each) => backend(each, running, refresh)) : empty("The settings name no backend."),
    card("Workers", null, table(WORKER_COLUMNS, workers, "No worker is running. Start one with: llm-server worker", (worker) => worker.name)),
  ],
};

const WORKER_COLUMNS = [
  ["Host", (worker) => name(worker.host)],
  ["State", (worker) => (worker.draining ? badge("stopping", "warn") : badge("up", "good"))],
  ["Process", (worker) => String(worker.pid)],
  ["Started", (worker) => moment(worker.started)],
  ["#Running", (worker) => count(worker.running)],
];

function backend(state, running, refresh) {
  const about = [
    state.kind !== "auto" && state.kind,
    state.models.join(", "),
    state.context && `context ${count(state.context)}`,
    state.prompt_tokens_per_second && `reads ${rough(state.prompt_tokens_per_second)} tokens/s`,
    state.completion_tokens_per_second && `writes ${rough(state.completion_tokens_per_second)} tokens/s a slot`,
  ];
  // The last error may be long past, so it is shown apart unless it is the cause.
  const lastError = state.error && !state.cause?.includes(state.error);
  const failures = pageLink("requests", { search: state.id, errors: true }, "See its failed requests");
  return h(
    "section.card.stack",
    { "data-key": state.id },
    h(
      "div.heading",
      h("div.toolbar", h("h2.address", state.url), badge(state.state, TONES[state.state]), state.drained && state.cause && badge("down", "bad")),
      mayChange() && h("button", { onclick: once(() => toggle(state, refresh)) }, state.drained ? "Resume" : "Drain"),
    ),
    h("p.muted.prose", about.filter(Boolean).join(" · ")),
    state.cause && h("p.notice.bad.lines", state.cause, state.state === "failing" && [" · ", failures]),
    lastError && h("p.muted.small.prose.lines", h("b", `Last error, ${moment(state.error_at)}: `), state.error),
    slots(state, running.filter((job) => job.backend === state.id)),
  );
}

function slots(state, jobs) {
  const byNumber = new Map(jobs.map((job) => [job.slot, job]));
  const idle = Array(Math.min(state.slots, IDLE_SLOTS_SHOWN)).keys();
  const numbers = [...new Set([...idle, ...byNumber.keys()])].sort((a, b) => a - b);
  const slot = (number, job) =>
    job
      ? h("div.slot.busy", { title: job.request }, h("b", job.account), h("span.small", `slot ${number} · ${duration(job.running_seconds)} · ${job.model}`))
      : h("div.slot.muted", h("span", state.state === "up" ? "Idle" : "Not in use"), h("span.small", `slot ${number}`));
  const hidden = state.slots - numbers.length;
  return numbers.length > 0 && h("div.slots", numbers.map((number) => slot(number, byNumber.get(number))), hidden > 0 && muted(`and ${plural(hidden, "idle slot")}`));
}

function toggle({ id, url, drained }, refresh) {
  const act = () => change("POST", `backends/${id}/${drained ? "resume" : "drain"}`).then(refresh);
  if (drained) return act().catch((error) => toast(error.message, "bad"));
  const effect = `${url} finishes its jobs and gets no more until you resume it. A model that is left with no backend answers 503.`;
  dialog("Drain this backend?", h("p", effect), { verb: "Drain", act });
}
