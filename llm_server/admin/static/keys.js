import { h } from "./dom.js";
import { count, date, moment, plural } from "./format.js";
import { badge, card, copyButton, dialog, field, muted, name, options, pager, searchBox, table, toast } from "./parts.js";
import { change, get, mayChange, session } from "./session.js";
import { usageLink } from "./usage.js";

const state = { search: "", offset: 0 };
const ROLES = [["user", "User"], ["admin", "Admin"], ["read-only", "Read-only admin"]];
const LIFETIMES = [["", "Never"], ["1", "In a day"], ["7", "In 7 days"], ["30", "In 30 days"], ["90", "In 90 days"], ["365", "In a year"]];

export default {
  title: "Keys",
  controls: (refresh) => [
    searchBox("Search by name or key id", state, refresh),
    mayChange() && h("button.primary", { onclick: () => create(refresh) }, "New key"),
  ],
  async load() {
    // A reload of the settings may have changed the tiers and models.
    const [{ tiers, models }, found] = await Promise.all([get("session"), get("keys", state)]);
    Object.assign(session, { tiers, models });
    return found;
  },
  view: (found, refresh) =>
    card(
      plural(found.count, "account"),
      `${plural(found.key_count, "key")} in all; usage is of the last 30 days`,
      table(columns(refresh), found.accounts, "No account matches.", (account) => account.name),
      pager(state, found.count, refresh),
    ),
};

const columns = (refresh) => [
  ["Account", (account) => usageLink(account.name)],
  ["Tier", ({ tier }) => (session.tiers.includes(tier) ? tier : badge(`${tier}: gone`, "bad"))],
  ["Models", ({ models }) => (models.length ? name(models.join(", ")) : muted("all"))],
  mayChange() && ["", (account) => h("button", { "aria-label": `Edit ${account.name}`, onclick: () => edit(account, refresh) }, "Edit")],
  ["#Requests", ({ usage }) => count(usage.requests)],
  ["#Tokens", ({ usage }) => count(usage.prompt_tokens + usage.completion_tokens)],
  ["Keys", (account) => keysOf(account, refresh)],
];

function keysOf(account, refresh) {
  const line = (key) =>
    h(
      "div.key",
      h("code", { title: `Created ${moment(key.created)}` }, `sk-…${key.hint}`),
      h("code.muted", key.id),
      key.role !== "user" && badge(key.role, "second"),
      key.expires && (key.expires * 1000 < Date.now() ? badge("expired", "bad") : badge(`until ${date(key.expires)}`)),
      mayChange() && h("button", { "aria-label": `Revoke ${key.id}`, onclick: () => revoke(account, key, refresh) }, "Revoke"),
    );
  const others = account.key_count - account.keys.length;
  return account.key_count ? [account.keys.map(line), others > 0 && muted(`and ${count(others)} more`)] : muted("none");
}

function modelBoxes(allowed) {
  const box = (model) => h("label.inline", h("input", { type: "checkbox", name: "models", value: model, checked: allowed.includes(model) }), model);
  // A model that has left the settings stays ticked, or saving would open every model to the account.
  return h("fieldset", h("legend", "Only these models ", muted("(none ticked: no limit)")), [...new Set([...session.models, ...allowed])].map(box));
}

function create(refresh) {
  async function act(form) {
    const made = await change("POST", "keys", {
      name: form.get("name").trim(),
      role: form.get("role"),
      tier: form.get("tier") || null,
      models: form.has("models") ? form.getAll("models") : null,
      expires_in_days: Number(form.get("days")) || null,
    });
    const secret = h("pre.wrapped", { id: "secret" }, made.secret);
    const telling = h("p", "Copy the key for ", h("b", made.account), " now. It cannot be shown again.");
    dialog("Key created", [telling, h("div.snippet", secret, copyButton(secret))], { verb: "Done" });
    refresh();
  }
  const form = [
    field("Account", h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off" })),
    h("p.muted.small", "An existing account gets a further key. It keeps its tier and models unless you choose others."),
    h(
      "div.settings",
      field("Role", h("select", { name: "role" }, options(ROLES))),
      field("Tier", h("select", { name: "tier" }, options([["", "Default"], ...session.tiers]))),
      field("Expires", h("select", { name: "days" }, options(LIFETIMES))),
    ),
    modelBoxes([]),
  ];
  dialog("New key", form, { verb: "Create", act });
}

function edit(account, refresh) {
  async function act(form) {
    await change("PATCH", "accounts", { name: account.name, tier: form.get("tier"), models: form.getAll("models") });
    toast(`Saved ${account.name}.`);
    refresh();
  }
  const tier = field("Tier", h("select", { name: "tier" }, options(session.tiers, account.tier)));
  dialog(`Edit ${account.name}`, [tier, modelBoxes(account.models)], { verb: "Save", act });
}

function revoke(account, key, refresh) {
  async function act() {
    await change("DELETE", `keys/${key.id}`);
    toast(`Revoked ${key.id}.`);
    refresh();
  }
  const effect = [
    h("p", h("code", `sk-…${key.hint}`), " of ", h("b", account.name), " stops working at once, and its requests end. The account keeps its usage and what it has stored."),
    key.id === session.key && h("p.notice.warn", "You signed in with this key, so you will be signed out."),
  ];
  dialog("Revoke this key?", effect, { verb: "Revoke", tone: "bad", act });
}
