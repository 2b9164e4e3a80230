// The public status page.
import { completeSnippets, offerModels } from "./connect.js";
import { h, show } from "./dom.js";
import { count, date, duration, plural } from "./format.js";
import { bearer, poll, send } from "./http.js";
import { daysTable, limitsTable } from "./own-usage.js";
import { badge, card, muted, table } from "./parts.js";

const wait = (seconds) => (seconds ? `about ${duration(seconds)}` : "none");

const STATES = { loaded: ["ready", "good"], loading: ["loading", "warn"], cold: ["cold"], down: ["down", "bad"] };

const MODEL_COLUMNS = [
  ["Model", (model) => h("code.name", model.id)],
  ["Task", (model) => model.task],
  ["State", (model) => badge(...STATES[model.state])],
  ["#Context", (model) => count(model.context)],
  ["#Wait", (model) => (model.ready ? wait(model.estimated_wait_sec) : "–")],
  ["#Busy slots", (model) => (model.slots ? `${model.running} / ${model.slots}` : "–")],
];

function status({ ready, models, queue }) {
  const load = `${plural(queue.running, "request")} running and ${count(queue.waiting)} waiting.`;
  return [
    ready ? h("p.notice.good", h("b", "Ready for requests. "), load) : h("p.notice.bad", h("b", "Not taking requests just now.")),
    card("Models", "the wait is for somebody with nothing in the queue", table(MODEL_COLUMNS, models, "No model is on offer.")),
    models.some((model) => model.state === "cold") && h("p.muted.small", "A cold model is loaded when it is asked for. Its wait includes that."),
  ];
}

function standing(mine) {
  const { account, tier, expires, models } = mine;
  offerModels(mine.chat_models);
  const terms = [`tier ${tier}`, `models: ${models.join(", ") || "none"}`, expires && `the key expires on ${date(expires)}`];
  return [
    h("p", h("b", account ?? "Without a key"), muted(` · ${terms.filter(Boolean).join(" · ")}`)),
    limitsTable(mine),
    account && daysTable(mine),
  ];
}

async function fill(selector, url, view, key) {
  const place = document.querySelector(selector);
  try {
    show(place, view(await (await send(url, { headers: key ? bearer(key) : {} })).json()));
  } catch (error) {
    show(place, h("p.notice.bad", error.message));
  }
}

completeSnippets();
document.querySelector("#own").onsubmit = (event) => {
  event.preventDefault();
  fill("#mine", "stats/me", standing, event.target.key.value.trim());
};
poll(5, () => fill("#live", "stats", status))();
