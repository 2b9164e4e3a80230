// A person's own limits and usage, as /stats/me gives them.
import { h } from "./dom.js";
import { count } from "./format.js";
import { bar, muted, table } from "./parts.js";

const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  tokens_per_day: "Tokens a day (UTC)",
  max_running: "Requests running at once",
  max_waiting: "Requests waiting",
  max_output_tokens: "Tokens in a reply",
};

export function limitsTable({ limits, in_use, team_budget: budget }) {
  const rows = Object.entries(LIMITS).map(([limit, label]) => ({ label, allowed: limits[limit], used: in_use[limit] }));
  if (budget) rows.push({ label: `Your team's tokens a ${budget.period} (UTC)`, allowed: budget.tokens, used: budget.used });
  const columns = [
    ["Limit", ({ label }) => h("span.prose", label)],
    ["#Allowed", ({ allowed }) => count(allowed)],
    ["#In use", ({ label, allowed, used }) => (used === undefined ? muted("–") : [count(used), bar(used, allowed, label)])],
  ];
  return table(columns, rows.filter(({ allowed }) => allowed), "Your tier has no limits.");
}

export function daysTable({ days, total }) {
  const columns = [
    ["Day (UTC)", (row) => row.day],
    ["#Requests", (row) => count(row.requests)],
    ["#Prompt tokens", (row) => count(row.prompt_tokens)],
    ["#Completion tokens", (row) => count(row.completion_tokens)],
  ];
  const rows = days.length ? [{ ...total, day: h("b", "Last 30 days") }, ...days.toReversed()] : [];
  return table(columns, rows, "You have used nothing in the last 30 days.");
}
