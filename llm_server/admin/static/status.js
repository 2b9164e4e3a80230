// The public status page.
import { h, show } from "./dom.js";
import { count, date, duration, plural } from "./format.js";
import { bearer, poll, send } from "./http.js";
import { badge, bar, card, copyButton, muted, table } from "./parts.js";

const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  tokens_per_day: "Tokens a day (UTC)",
  max_running: "Requests running at once",
  max_waiting: "Requests waiting",
  max_output_tokens: "Tokens in a reply",
};
const wait = (seconds) => (seconds ? `about ${duration(seconds)}` : "none");

const MODEL_COLUMNS = [
  ["Model", (model) => h("code.model", model.id)],
  ["State", (model) => (model.ready ? badge("ready", "good") : badge("down", "bad"))],
  ["#Context", (model) => count(model.context)],
  ["#Wait", (model) => (model.ready ? wait(model.estimated_wait_sec) : "–")],
  ["#Busy slots", (model) => `${model.running} / ${model.slots}`],
];

function status({ ready, models, queue }) {
  const load = `${plural(queue.running, "request")} running and ${count(queue.waiting)} waiting.`;
  return [
    ready ? h("p.notice.good", h("b", "Ready for requests. "), load) : h("p.notice.bad", h("b", "Not taking requests just now.")),
    card("Models", "the wait is for somebody with nothing in the queue", table(MODEL_COLUMNS, models, "No model is on offer.")),
  ];
}

function standing({ account, tier, expires, models, limits, in_use, days, total }) {
  const limited = Object.keys(LIMITS).filter((limit) => limits[limit]);
  const limitColumns = [
    ["Limit", (limit) => LIMITS[limit]],
    ["#Allowed", (limit) => count(limits[limit])],
    ["#In use", (limit) => (limit in in_use ? count(in_use[limit]) : muted("–"))],
    ["", (limit) => limit in in_use && bar(in_use[limit], limits[limit], LIMITS[limit])],
  ];
  const dayColumns = [
    ["Day (UTC)", (row) => row.day],
    ["#Requests", (row) => count(row.requests)],
    ["#Prompt tokens", (row) => count(row.prompt_tokens)],
    ["#Completion tokens", (row) => count(row.completion_tokens)],
  ];
  const rows = days.length ? [{ ...total, day: h("b", "Last 30 days") }, ...days.toReversed()] : [];
  const terms = [`tier ${tier}`, `models: ${models.join(", ") || "none"}`, expires && `the key expires on ${date(expires)}`];
  return [
    h("p", h("b", account ?? "Without a key"), muted(` · ${terms.filter(Boolean).join(" · ")}`)),
    table(limitColumns, limited, "Your tier has no limits."),
    account && table(dayColumns, rows, "You have used nothing in the last 30 days."),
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

for (const place of document.querySelectorAll(".origin")) place.textContent = new URL(".", location).href.slice(0, -1);
for (const snippet of document.querySelectorAll(".snippet")) snippet.append(copyButton(snippet.firstChild));
document.querySelector("#own").onsubmit = (event) => {
  event.preventDefault();
  fill("#mine", "stats/me", standing, event.target.key.value.trim());
};
poll(5, () => fill("#live", "stats", status))();
