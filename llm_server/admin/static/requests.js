import { h } from "./dom.js";
import { count, day, duration, moment, plural, time } from "./format.js";
import { action, badge, card, choices, dialog, facts, muted, name, pager, searchBox, table } from "./parts.js";
import { get } from "./session.js";

const filters = { search: "", errors: false, offset: 0 };
const updates = { live: true };
const CACHE_WORDS = {
  hit: "A cached reply",
  shared: "Shared with an identical request in flight",
  miss: "Not in the cache",
  bypass: "Not looked for in the cache",
};
const REUSE_WORDS = { "": "the slot", saved: "a saved prompt", document: "a document cache" };

const ms = (value) => duration(value == null ? null : value / 1000);
const tone = (status) => (status < 400 ? "good" : status === 499 ? "" : status < 500 ? "warn" : "bad");
const status = (request) => [badge(String(request.status), tone(request.status)), " ", h("code", request.code)];
const isReused = ({ cache }) => cache === "hit" || cache === "shared";
const ifAdmitted = (cell) => (request) => (request.cache ? cell(request) : muted("–"));

const COLUMNS = [
  ["Time", ({ at }) => [time(at), day(at) !== day(Date.now() / 1000) && h("span.muted.under", day(at))]],
  ["Account", ({ account }) => name(account)],
  ["Model", (request) => name(request.model || request.asked_model)],
  ["Result", result],
  ["#Wait", ifAdmitted((request) => ms(request.wait_ms))],
  ["#Total", (request) => ms(request.total_ms)],
  ["#Prompt", ifAdmitted((request) => count(request.prompt_tokens))],
  ["#Output", ifAdmitted((request) => count(request.completion_tokens))],
  ["#", (request) => action("Open", request.request, () => open(request))],
];

export default {
  title: "Requests",
  filters,
  get live() {
    return updates.live;
  },
  get paused() {
    return !updates.live;
  },
  controls: (refresh) => [
    searchBox("Any id, account, status or error", filters, refresh),
    choices("Which", [[false, "All"], [true, "Errors"]], filters, "errors", () => refresh((filters.offset = 0))),
    choices("Updates", [[true, "Live"], [false, "Paused"]], updates, "live", refresh),
  ],
  load: () => get("requests", filters),
  view: ({ requests, count: total }, refresh) =>
    card(
      "Recent requests",
      "no prompt or reply text is kept here",
      table(COLUMNS, requests, filters.search || filters.errors ? "No recent request matches." : "No requests in the last day.", (each) => each.request),
      pager(filters, total, refresh),
    ),
};

function result(request) {
  const { cache, pauses, ignored_fields, reason, message } = request;
  return h(
    "span.prose",
    status(request),
    isReused(request) && badge(cache === "hit" ? "cached" : "shared", "second"),
    pauses > 0 && [" ", badge(plural(pauses, "pause"))],
    Boolean(ignored_fields) && [" ", badge("fields ignored")],
    Boolean(reason || message) && h("span.muted.small.prose", reason || message),
  );
}

function open(request) {
  const { cache, message, reason, param, model, asked_model, pauses, cached_tokens } = request;
  const given = (label, value, tag = "bdi") => Boolean(value) && [label, h(tag, value)];
  const part = (title, ...pairs) => pairs.some(Boolean) && h("section.stack.part", h("h3", title), facts(...pairs));
  const content = [
    h("p", { tabindex: -1, autofocus: true }, muted(moment(request.at)), " ", status(request)),
    part("What went wrong", given("The client was told", message), given("Field", param, "code"), given("Cause", reason)),
    part("Who", ["Account", request.account ? h("bdi", request.account) : muted("not recognised")], given("Key", request.key, "code")),
    part(
      "What was asked for",
      given("Route", request.route, "code"),
      given("Model", asked_model),
      model !== asked_model && given("Taken as", model),
      given("Ignored fields", request.ignored_fields, "code"),
    ),
    part(
      "How it was served",
      given("Engine", request.engine || request.backend),
      given("Reply", CACHE_WORDS[cache]),
      cache && ["Prompt tokens", [count(request.prompt_tokens), cached_tokens > 0 && !isReused(request) && `, ${count(cached_tokens)} from ${REUSE_WORDS[request.reuse]}`]],
      cache && ["Output tokens", count(request.completion_tokens)],
    ),
    part(
      "Time",
      cache && ["Wait for a slot", ms(request.wait_ms)],
      request.first_token_ms != null && ["First token", ms(request.first_token_ms)],
      pauses > 0 && ["Paused", `${plural(pauses, "time")}, for ${ms(request.paused_ms)}, which cost ${ms(request.resume_ms)} of engine time`],
      cache && [isReused(request) ? "Engine time saved" : "Engine time", ms(request.engine_ms)],
      ["Total", ms(request.total_ms)],
    ),
  ];
  dialog(request.request, content, { verb: "Close", wide: true });
}
