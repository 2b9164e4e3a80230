import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, percent, plural, rough } from "./format.js";
import { bar, card, muted, name, pageLink, table, tile } from "./parts.js";
import { get } from "./session.js";
import { CACHES, chosen, spanChoices, spanOf } from "./spans.js";

const ANONYMOUS = "(anonymous)";
const LINK_WORDS = { backends: "See the backends", caches: "See the caches", keys: "See the account", models: "See the models", queue: "See the queue", requests: "See the requests" };

export default {
  title: "Overview",
  live: true,
  controls: spanChoices,
  load: () => get("stats", chosen),
  view: (stats) => [
    verdict(stats),
    tiles(stats),
    h("div.columns", accounts(stats), savings(stats)),
    pausing(stats),
    h("div.columns.thirds", charts(stats)),
    totals(stats.totals),
  ],
};

function verdict({ ready, warnings, backends, workers }) {
  if (warnings.length || !ready) {
    const link = ({ page, filters }) => [" ", pageLink(page, filters, LINK_WORDS[page])];
    const items = warnings.map(({ text, links }) => h("li", text, links.map(link)));
    return h(`div.notice.${ready ? "warn" : "bad"}`, { id: "warnings" }, h("b", ready ? "Needs attention." : "Not serving."), h("ul", items));
  }
  return h("p.notice.good", h("b", "All is well. "), `${plural(backends.up, "backend")} and ${plural(workers, "worker")} up.`);
}

function tiles(stats) {
  const { queue, last_minute: lately } = stats;
  return h(
    "div.tiles",
    tile("Waiting", count(queue.waiting), queue.paused ? `now, ${count(queue.paused)} of them paused` : "in the queue now"),
    tile("Estimated wait", duration(queue.estimated_wait_sec), "for a newcomer"),
    tile("Busy slots", `${queue.running} / ${stats.slots}`, `${stats.backends.up} of ${plural(stats.backends.total, "backend")} up`),
    tile("Requests a second", rough(stats.requests_per_second), "last minute"),
    tile("Tokens a second", rough(stats.completion_tokens_per_second), "output, last minute"),
    tile("Errors", count(lately.errors), "last minute", lately.failed ? "bad" : lately.refused ? "warn" : ""),
  );
}

function pausing(stats) {
  const { pausing: { requests, pauses, paused_seconds, resume_seconds }, engine_seconds } = stats.window;
  if (!pauses) return null;
  const { words } = spanOf(stats);
  return h(
    "div.tiles",
    { id: "pausing" },
    tile("Pauses", count(pauses), `of ${plural(requests, "request")}, ${words}`),
    tile("Time paused", duration(paused_seconds), `in all, ${words}`),
    tile("What pausing cost", duration(resume_seconds), `${percent(engine_seconds ? resume_seconds / engine_seconds : 0)} of the engine time`),
  );
}

function charts(stats) {
  const { series: points, window: whole } = stats;
  const values = (field) => points.map((point) => point[field]);
  const peak = (field, format) => ({ field, label: "peak", summary: format(Math.max(...values(field))) });
  const draw = (title, format, lines, more) => chart({ title, points, format, lines, when: spanOf(stats).when, ...more });
  const timing = (field) => [
    { field: `${field}_p50`, label: "p50", summary: duration(whole[`${field}_seconds`].p50) },
    { field: `${field}_p95`, label: "p95", summary: duration(whole[`${field}_seconds`].p95), tone: "second" },
  ];
  const mean = (field) => ({ field, label: "mean", summary: rough(values(field).reduce((a, b) => a + b) / points.length) });
  const errors = [
    { field: "failed", label: "failed", tone: "bad", summary: count(whole.failed) },
    { field: "refused", label: "refused", tone: "warn", summary: count(whole.refused) },
  ];
  return [
    draw("Queue depth", count, [peak("waiting", count)], { least: 4 }),
    draw("Estimated wait", duration, [peak("estimated_wait_sec", duration)]),
    draw("Busy slots", rough, [mean("busy_slots")], { least: stats.slots || 1, exact: true }),
    draw("Requests a second", rough, [mean("requests_per_second")], { least: 0.01 }),
    draw("Prompt tokens a second", rough, [mean("prompt_tokens_per_second")]),
    draw("Output tokens a second", rough, [mean("completion_tokens_per_second")]),
    draw("Wait for a slot", duration, timing("wait"), { least: 0.1 }),
    draw("First token", duration, timing("first_token"), { least: 0.1 }),
    draw("Errors", count, errors, { least: 4, bars: true }),
  ];
}

const totals = (all) =>
  h(
    "div.tiles",
    { id: "totals" },
    tile("Requests", count(all.requests), "all time"),
    tile("Errors", count(all.errors), "all time"),
    tile("Prompt tokens", count(all.prompt_tokens), "all time"),
    tile("Completion tokens", count(all.completion_tokens), "all time"),
  );

// Today's heaviest accounts, and any other that has jobs now.
function accounts({ accounts_now, accounts_today }) {
  const rows = new Map(accounts_today.map((row) => [row.account, row]));
  for (const { account: caller, running, waiting } of accounts_now) {
    // Callers without a key have jobs by address, and usage only together.
    const account = caller.startsWith(ANONYMOUS) ? ANONYMOUS : caller;
    const row = { account, running: 0, waiting: 0, ...rows.get(account) };
    rows.set(account, { ...row, running: row.running + running, waiting: row.waiting + waiting });
  }
  const most = accounts_today[0]?.engine_seconds;
  const some = (number) => (number ? count(number) : muted("–"));
  const columns = [
    ["Account", (row) => name(row.account)],
    ["#Running", (row) => some(row.running)],
    ["#Waiting", (row) => some(row.waiting)],
    ["#Requests", (row) => count(row.requests)],
    ["#Engine time", (row) => [duration(row.engine_seconds), bar(row.engine_seconds ?? 0, most, "Share of engine time")]],
  ];
  return card("Who is using the machines", "now, and today (UTC)", table(columns, [...rows.values()], "No requests yet today."));
}

function savings(stats) {
  const rows = Object.entries(stats.window.saved);
  const most = Math.max(...rows.map(([, saved]) => saved.engine_seconds));
  const columns = [
    ["Cache", ([kind]) => CACHES[kind]],
    ["#Hit rate", ([, saved]) => percent(saved.hit_rate)],
    ["#Tokens", ([, saved]) => count(saved.tokens)],
    ["#Engine time", ([, saved]) => [duration(saved.engine_seconds), bar(saved.engine_seconds, most, "Share of time saved", "good")]],
  ];
  return card("What the caches saved", spanOf(stats).words, table(columns, rows));
}
