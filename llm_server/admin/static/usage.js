import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, rough } from "./format.js";
import { card, choices, muted, name, pager, table, tile } from "./parts.js";
import { address, get } from "./session.js";

const DAY_MS = 86_400_000;
const CHARTED_DAYS = 400;
const isoDay = (ms) => new Date(ms).toISOString().slice(0, 10);
const state = { from: isoDay(Date.now() - 29 * DAY_MS), to: isoDay(Date.now()), account: "", offset: 0 };
const view = { by: "account" };

export function usageLink(account, refresh) {
  function onclick() {
    Object.assign(state, { account, offset: 0 });
    refresh?.();
  }
  return h("a", { href: "#usage", onclick }, name(account));
}

export default {
  title: "Usage",
  controls(refresh) {
    const bound = (label, end) => {
      const onchange = ({ target }) => refresh(Object.assign(state, { [end]: target.value, offset: 0 }));
      return h("label.inline", label, h("input", { type: "date", value: state[end], onchange }));
    };
    return [bound("From", "from"), bound("To", "to")];
  },
  load: () => get("usage", state),
  view(used, refresh) {
    const { total } = used;
    const everybody = () => refresh(Object.assign(state, { account: "" }));
    const { offset, ...period } = state;
    return [
      state.account && h("p.toolbar", { "data-key": "only" }, "Only", h("b", name(state.account)), h("button.compact", { onclick: everybody }, "Show everybody")),
      h(
        "div.tiles",
        tile("Requests", count(total.requests), `${count(total.errors)} errors, ${count(total.cache_hits)} from cache`),
        tile("Prompt tokens", count(total.prompt_tokens), `${count(total.cached_tokens)} cached`),
        tile("Completion tokens", count(total.completion_tokens), "in whole replies"),
        tile("Engine time", duration(total.engine_seconds), "for which slots were held"),
      ),
      daily(used),
      breakdown(used, address("usage.csv", period), refresh),
    ];
  },
};

function daily({ from, to, days, total }) {
  const byDay = new Map(days.map((day) => [day.day, day]));
  const points = [];
  for (let at = Date.parse(to); at >= Date.parse(from) && points.length < CHARTED_DAYS; at -= DAY_MS) {
    points.unshift({ at, prompt_tokens: 0, completion_tokens: 0, ...byDay.get(isoDay(at)) });
  }
  const line = (field, label, tone) => ({ field, label, tone, summary: rough(total[field]) });
  const lines = [line("completion_tokens", "completion"), line("prompt_tokens", "prompt", "second")];
  return chart({ title: "Tokens a day (UTC)", points, lines, format: rough, when: isoDay, bars: true });
}

function breakdown(used, csv, refresh) {
  const [first, rows] = {
    account: [["Account", (row) => usageLink(row.account, refresh)], used.accounts],
    model: [["Model", (row) => (row.model ? name(row.model) : muted("refused early"))], used.models],
    day: [["Day", (row) => row.day], used.days.toReversed()],
  }[view.by];
  const figure = (heading, field, format = count) => [`#${heading}`, (row) => format(row[field])];
  const columns = [
    first,
    figure("Requests", "requests"),
    figure("Errors", "errors"),
    figure("From cache", "cache_hits"),
    figure("Prompt tokens", "prompt_tokens"),
    figure("Cached", "cached_tokens"),
    figure("Completion tokens", "completion_tokens"),
    figure("Unfinished", "unfinished_tokens"),
    figure("Engine time", "engine_seconds", duration),
  ];
  const tabs = choices("Group by", [["account", "Account"], ["model", "Model"], ["day", "Day"]], view, "by", refresh);
  return card(
    `By ${view.by}`,
    h("div.toolbar", tabs, h("a.button", { href: csv, download: true }, "Export CSV")),
    table(columns, rows, "Nothing was used in these days."),
    view.by === "account" && pager(state, used.count, refresh),
  );
}
