import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, rough } from "./format.js";
import { card, choices, muted, name, once, pageLink, pager, table, tile, toast } from "./parts.js";
import { address, call, get } from "./session.js";

const DAY_MS = 86_400_000;
const CHARTED_DAYS = 400;
const isoDay = (ms) => new Date(ms).toISOString().slice(0, 10);
// A day that is not chosen is left to the server, so that the period moves on at midnight.
const filters = { from: "", to: "", account: "", team: "", offset: 0 };
const view = { by: "account" };
const dayInputs = {};

export const usageLink = (account) => link(account, { account });
export const teamUsageLink = (team) => link(team, { team });
const link = (text, only) => pageLink("usage", { from: filters.from, to: filters.to, ...only }, name(text));

export default {
  title: "Usage",
  filters,
  controls(refresh) {
    if (filters.team) view.by = "account";
    const bound = (label, end) => {
      const onchange = ({ target }) => refresh(Object.assign(filters, { [end]: target.value, offset: 0 }));
      dayInputs[end] = h("input", { type: "date", value: filters[end], onchange });
      return h("label.inline", label, dayInputs[end]);
    };
    return [bound("From", "from"), bound("To", "to")];
  },
  async load() {
    const used = await get("usage", filters);
    for (const [end, input] of Object.entries(dayInputs)) if (!filters[end] && input !== document.activeElement) input.value = used[end];
    return used;
  },
  view(used, refresh) {
    const { total } = used;
    const everybody = () => refresh(Object.assign(filters, { account: "", team: "" }));
    const only = filters.account || filters.team;
    return [
      Boolean(only) && h("p.toolbar", { "data-key": "only" }, filters.team ? "Only the team" : "Only", h("b", name(only)), h("button.compact", { onclick: everybody }, "Show everybody")),
      h(
        "div.tiles",
        tile("Requests", count(total.requests), `${count(total.errors)} errors, ${count(total.cache_hits)} from cache`),
        tile("Prompt tokens", count(total.prompt_tokens), `${count(total.cached_tokens)} cached`),
        tile("Completion tokens", count(total.completion_tokens), "in whole replies"),
        tile("Engine time", duration(total.engine_seconds), "for which slots were held"),
      ),
      daily(used),
      breakdown(used, refresh),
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

function breakdown(used, refresh) {
  const [first, rows] = {
    account: [["Account", (row) => usageLink(row.account)], used.accounts],
    team: [["Team", (row) => (row.team ? teamUsageLink(row.team) : muted("no team"))], used.teams],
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
  const tabs = choices("Group by", [["account", "Account"], ["team", "Team"], ["model", "Model"], ["day", "Day"]], view, "by", refresh);
  return card(
    `By ${view.by}`,
    h("div.toolbar", tabs, h("button", { onclick: once(() => exportCsv(used)) }, "Export CSV")),
    table(columns, rows, "Nothing was used in these days."),
    view.by === "account" && pager(filters, used.count, refresh),
  );
}

// A plain link could not tell of a failure, such as the end of the session.
async function exportCsv({ from, to }) {
  try {
    const response = await call("GET", address("usage.csv", { ...filters, from, to, offset: 0 }), null, { signal: null });
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: `usage-${from}-${to}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    toast(`The export failed. ${error.message}`, "bad");
  }
}
