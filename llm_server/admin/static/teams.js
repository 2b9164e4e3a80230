import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { action, badge, bar, card, changeList, changesTo, dialog, field, muted, options, pageLink, table, toast } from "./parts.js";
import { change, get, mayChange, remove } from "./session.js";
import { teamUsageLink } from "./usage.js";

const PERIODS = [["month", "Each month"], ["day", "Each day"]];
const FIELDS = { weight: ["Weight"], budget: ["Budget in tokens", "none"], period: ["Renewed each"] };
const NEW_TEAM = { name: "", weight: 1, budget: 0, period: "month" };

export default {
  title: "Teams",
  live: true,
  controls: (refresh) => [mayChange() && h("button.primary", { onclick: () => edit(NEW_TEAM, refresh) }, "New team")],
  load: () => get("teams"),
  view: ({ teams }, refresh) =>
    card(
      plural(teams.length, "team"),
      "teams share the engines by weight, whatever their size; days and months are UTC",
      table(columns(refresh), teams, "There are no teams, so each account has a share of its own.", (team) => team.name),
    ),
};

const columns = (refresh) => [
  ["Team", (team) => teamUsageLink(team.name)],
  ["Members", (team) => pageLink("keys", { team: team.name }, plural(team.members, "account"))],
  ["#Weight", (team) => String(team.weight)],
  ["#Tokens used", ({ used, period }) => [count(used), h("span.muted.under", period === "day" ? "today" : "this month")]],
  ["#Budget", budgetOf],
  mayChange() && [
    "",
    (team) => h("div.toolbar.end.actions", action("Edit", team.name, () => edit(team, refresh)), action("Delete", team.name, () => deleteTeam(team, refresh))),
  ],
];

function budgetOf({ name, used, budget }) {
  if (!budget) return muted("none");
  return [count(budget), used >= budget ? h("span.under", badge("spent", "bad")) : bar(used, budget, `Budget used by ${name}`)];
}

function edit(team, refresh) {
  const isNew = team === NEW_TEAM;
  const changesIn = (form) => changesTo(team, { weight: Number(form.get("weight")), budget: Number(form.get("budget")), period: form.get("period") });
  function explain(form) {
    const changes = !isNew && changeList(team, changesIn(form), FIELDS);
    return changes && h("div.notice", "Saving changes only this:", changes);
  }
  async function act(form) {
    const [name, changes] = [team.name || form.get("name").trim(), changesIn(form)];
    if (!isNew && !Object.keys(changes).length) return toast("Nothing was changed.");
    await change(isNew ? "POST" : "PATCH", "teams", { name, ...changes });
    toast(`Saved ${name}.`);
    refresh();
  }
  const form = [
    isNew && field("Name", h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off" })),
    h(
      "div.settings",
      field("Weight", h("input", { name: "weight", type: "number", required: true, min: 0.001, max: 1000, step: "any", value: team.weight })),
      field("Budget in tokens", h("input", { name: "budget", type: "number", min: 0, placeholder: "none", value: team.budget || null })),
      field("Renewed", h("select", { name: "period" }, options(PERIODS, team.period))),
    ),
    h("p.muted.small", "Put accounts in it on the Keys page."),
  ];
  dialog(isNew ? "New team" : `Edit ${team.name}`, form, { verb: isNew ? "Create" : "Save", act, explain });
}

function deleteTeam(team, refresh) {
  async function act() {
    toast((await remove("teams", { name: team.name })) ? `Deleted ${team.name}.` : `${team.name} had been deleted already.`);
    refresh();
  }
  const effect = h("p", h("b", team.name), ` has ${plural(team.members, "account")}. Each stays, with a share of its own and no team's budget. Past usage keeps the team's name.`);
  dialog("Delete this team?", effect, { verb: "Delete", tone: "bad", act });
}
