import { h } from "./dom.js";
import { count, duration, moment, time } from "./format.js";
import { badge, card, choices, muted, name, pager, searchBox, table } from "./parts.js";
import { get } from "./session.js";

const state = { search: "", errors: false, offset: 0 };
const ms = (value) => duration(value == null ? null : value / 1000);
const tone = (status) => (status < 400 ? "good" : status === 499 ? "" : status < 500 ? "warn" : "bad");
const ifAdmitted = (cell) => (request) => (request.cache ? cell(request) : muted("–"));

const COLUMNS = [
  ["Time", ({ at }) => h("span", { title: moment(at) }, time(at))],
  ["Account", ({ account, key }) => [name(account), h("code.muted.under", key)]],
  ["Model", ({ model, request }) => [name(model), h("code.muted.under", request)]],
  ["Status", ({ status, code }) => [badge(String(status), tone(status)), h("code.muted.under", code)]],
  ["Cache", ifAdmitted(({ cache, reuse }) => (cache === "hit" || cache === "shared" ? badge(cache, "second") : [cache, reuse && `, ${reuse}`]))],
  ["#Wait", ifAdmitted((request) => ms(request.wait_ms))],
  ["#First token", ifAdmitted((request) => ms(request.first_token_ms))],
  ["#Total", (request) => ms(request.total_ms)],
  ["#Prompt", ifAdmitted((request) => count(request.prompt_tokens))],
  ["#Cached", ifAdmitted((request) => count(request.cached_tokens))],
  ["#Output", ifAdmitted((request) => count(request.completion_tokens))],
];

const updates = { live: true };

export default {
  title: "Requests",
  get live() {
    return updates.live;
  },
  controls: (refresh) => [
    searchBox("Search by id, account or error", state, refresh),
    choices("Which", [[false, "All"], [true, "Errors"]], state, "errors", () => refresh((state.offset = 0))),
    choices("Updates", [[true, "Live"], [false, "Paused"]], updates, "live", refresh),
  ],
  load: () => get("requests", state),
  view: ({ requests, count: total }, refresh) =>
    card(
      "Recent requests",
      "no prompt or reply text is kept here",
      table(COLUMNS, requests, state.search || state.errors ? "No recent request matches." : "No requests in the last day.", (each) => each.request + each.at),
      pager(state, total, refresh),
    ),
};
