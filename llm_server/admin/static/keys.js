import { h } from "./dom.js";
import { count, date, moment, plural } from "./format.js";
import { approve, create, edit, extend, resume, revoke, suspend } from "./key_dialogs.js";
import { action, badge, card, choices, muted, name, pager, searchBox, table } from "./parts.js";
import { importAccounts } from "./roster.js";
import { get, mayChange, session } from "./session.js";
import { teamUsageLink, usageLink } from "./usage.js";

const filters = { search: "", state: "", team: "", offset: 0 };
const STATES = [["", "All"], ["pending", "Pending"], ["suspended", "Suspended"]];
const NEWCOMERS_SHOWN = 20;
const KEYS_SHOWN = 3; // an account's newest, until all are asked for
const unfolded = new Set(); // names of accounts

export default {
  title: "Keys",
  filters,
  controls: (refresh) => [
    searchBox("Name, address, key or its last four", filters, refresh),
    choices("Which", STATES, filters, "state", () => refresh((filters.offset = 0))),
    mayChange() && h("button", { onclick: () => importAccounts(refresh) }, "Import CSV"),
    mayChange() && h("button.primary", { onclick: () => create(refresh) }, "New key"),
  ],
  async load() {
    const { search, ...others } = filters;
    const [{ tiers, models }, { teams }, found, pending] = await Promise.all([
      get("session"), // a reload of the settings may have changed the tiers and models
      get("teams"),
      // In the address, a key that is searched for would reach a proxy's log.
      get("keys", others, { headers: { "x-search": encodeURIComponent(search.slice(0, 500).toWellFormed()) } }),
      get("keys", { state: "pending", limit: NEWCOMERS_SHOWN }),
    ]);
    Object.assign(session, { tiers, models, teams: teams.map((team) => team.name) });
    return { found, pending };
  },
  view({ found, pending }, refresh) {
    const everybody = () => refresh(Object.assign(filters, { team: "", offset: 0 }));
    return [
      pending.count > 0 && filters.state !== "pending" && newcomers(pending, refresh),
      Boolean(filters.team) && h("p.toolbar", { "data-key": "only" }, "Only the team", h("b", name(filters.team)), h("button.compact", { onclick: everybody }, "Show everybody")),
      card(
        plural(found.count, "account"),
        `${plural(found.key_count, "key")} in all; usage is of the last 30 days`,
        table(columns(refresh), found.accounts, "No account matches.", (account) => account.name),
        pager(filters, found.count, refresh),
      ),
    ];
  },
};

function access({ tier, team, models }) {
  const term = (label, value) => h("span.prose.small", muted(label, " "), value);
  return [
    term("Tier", session.tiers.includes(tier) ? name(tier) : badge(`${tier}: gone`, "bad")),
    Boolean(team) && term("Team", session.teams.includes(team) ? teamUsageLink(team) : badge(`${team}: gone`, "bad")),
    models.length > 0 && term("Only", name(models.join(", "))),
  ];
}

function newcomers(pending, refresh) {
  const shown = [["Account", who], ["Access", access], mayChange() && ["", (account) => actions(account, refresh)]];
  const rest = pending.count > NEWCOMERS_SHOWN ? "the rest are under Pending" : "";
  return card(`${count(pending.count)} waiting for approval`, rest, table(shown, pending.accounts, "", (account) => account.name));
}

const columns = (refresh) => [
  ["Account", who],
  ["Access", access],
  ["#Tokens", ({ usage }) => [count(usage.prompt_tokens + usage.completion_tokens), h("span.muted.under", plural(usage.requests, "request"))]],
  ["Keys", (account) => keysOf(account, refresh)],
  mayChange() && ["", (account) => actions(account, refresh)],
];

function who(account) {
  return [
    usageLink(account.name),
    account.state !== "active" && h("span.under", badge(account.state, account.state === "pending" ? "warn" : "bad")),
    !account.name.includes(account.email) && h("span.muted.under", name(account.email)),
  ];
}

function actions(account, refresh) {
  const offer = (verb, act) => action(verb, account.name, () => act(account, refresh));
  return h(
    "div.toolbar.end.actions",
    account.state === "pending" && offer("Approve", approve),
    offer("Edit", edit),
    account.state === "suspended" ? offer("Resume", resume) : offer("Suspend", suspend),
  );
}

function keysOf(account, refresh) {
  const line = (key) =>
    h(
      "div.key",
      { "data-key": key.id },
      h(
        "div.about",
        h("code", { title: `Created ${moment(key.created)}` }, `sk-…${key.hint}`),
        h("code.muted", key.id),
        Boolean(key.name) && name(key.name),
        key.role !== "user" && badge(key.role, "second"),
        key.frontend && badge("frontend", "second"),
        key.expires && (key.expires * 1000 < Date.now() ? badge("expired", "bad") : badge(`until ${date(key.expires)}`)),
      ),
      mayChange() && key.expires && action("Extend", key.id, () => extend(account, key, refresh)),
      mayChange() && action("Revoke", key.id, () => revoke(account, key, refresh)),
    );
  if (!account.key_count) return account.frontend ? muted("through ", name(account.frontend)) : muted("none");
  const [open, others] = [unfolded.has(account.name), account.key_count - account.keys.length];
  const onclick = () => refresh(open ? unfolded.delete(account.name) : unfolded.add(account.name));
  const fold = h("button.quiet", { "data-key": "fold", "aria-expanded": String(open), onclick }, open ? "Show fewer" : `Show all ${count(account.keys.length)} keys`);
  return [
    account.keys.toReversed().slice(0, open ? Infinity : KEYS_SHOWN).map(line),
    account.keys.length > KEYS_SHOWN && fold,
    others > 0 && h("span.muted.under", `and ${plural(others, "other key")}`),
  ];
}
