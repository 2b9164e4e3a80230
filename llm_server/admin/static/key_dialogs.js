// What the Keys page does to an account or a key.
import { h } from "./dom.js";
import { moment } from "./format.js";
import { changeList, changesTo, dialog, field, muted, newAttempt, options, secretDialog, toast } from "./parts.js";
import { change, get, remove, session } from "./session.js";

const ROLES = [["user", "User"], ["frontend", "Frontend"], ["admin", "Admin"], ["read-only", "Read-only admin"]];
const LIFETIMES = [["", "Never"], ["1", "In a day"], ["7", "In 7 days"], ["30", "In 30 days"], ["90", "In 90 days"], ["365", "In a year"]];
const FIELDS = { tier: ["Tier"], team: ["Team", "none"], email: ["E-mail address", "none"], models: ["Models", "all"] };

const select = (label, name, values, chosen) => field(label, h("select", { name }, options(values, chosen)));

function modelBoxes(allowed) {
  const box = (model) => h("label.inline", h("input", { type: "checkbox", name: "models", value: model, checked: allowed.includes(model) }), model);
  // A model that has left the settings stays ticked, or saving would open every model to the account.
  return h("fieldset", h("legend", "Only these models ", muted("(none ticked: no limit)")), [...new Set([...session.models, ...allowed])].map(box));
}

export function create(refresh) {
  const attempt = newAttempt();
  const termsIn = (form) => ({
    ...(form.get("tier") && { tier: form.get("tier") }),
    ...(form.get("team") && { team: form.get("team") }),
    ...(form.has("models") && { models: form.getAll("models") }),
  });
  async function explain(form) {
    const name = form.get("name").trim();
    const [account] = name ? (await get("keys", { name })).accounts : [];
    if (!account) return null;
    const changes = changeList(account, changesTo(account, termsIn(form)), FIELDS);
    const exists = [h("b", account.name), account.state === "active" ? " exists already" : ` exists already and is ${account.state}`, ", so this adds a key to it."];
    return changes ? h("div.notice.warn", exists, " It also changes the account, for all its keys:", changes) : h("p.notice", exists);
  }
  async function act(form) {
    const frontend = form.get("role") === "frontend";
    const role = frontend ? "user" : form.get("role");
    const expires_in_days = Number(form.get("days")) || null;
    const made = await change("POST", "keys", { name: form.get("name").trim(), role, frontend, expires_in_days, attempt, ...termsIn(form) });
    secretDialog("Key created", ["Copy the key for ", h("b", made.account), " now. It cannot be shown again."], made.secret);
    refresh();
  }
  const form = [
    field("Account", h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off" })),
    h("div.settings", select("Role", "role", ROLES), select("Expires", "days", LIFETIMES)),
    h("p.muted.small", "A frontend, such as Open WebUI, is trusted to name its people. Each gets an account."),
    h(
      "div.settings",
      select("Tier", "tier", [["", "Its own, or default"], ...session.tiers]),
      session.teams.length > 0 && select("Team", "team", [["", "Its own, or none"], ...session.teams]),
    ),
    modelBoxes([]),
  ];
  dialog("New key", form, { verb: "Create", act, explain });
}

export function edit(account, refresh) {
  const chosenIn = (form) => ({ tier: form.get("tier") || account.tier, team: form.get("team"), email: form.get("email").trim(), models: form.getAll("models") });
  function explain(form) {
    const changes = changeList(account, changesTo(account, chosenIn(form)), FIELDS);
    return changes && h("div.notice", "Saving changes only this:", changes);
  }
  async function act(form) {
    const { tier, team, models } = chosenIn(form);
    const changes = { ...changesTo(account, chosenIn(form)), ...(form.has("people") && { people: true, tier, team, models }) };
    if (!Object.keys(changes).length) return toast("Nothing was changed.");
    await change("PATCH", "accounts", { name: account.name, ...changes });
    toast(`Saved ${account.name}.`);
    refresh();
  }
  const hasTier = session.tiers.includes(account.tier);
  const teams = !account.team || session.teams.includes(account.team) ? session.teams : [[account.team, `${account.team} (gone)`], ...session.teams];
  const form = [
    !hasTier && h("p.notice.warn", "The tier ", h("b", account.tier), " is no longer in the settings, so this account is refused until you choose another."),
    h(
      "div.settings",
      field("Tier", h("select", { name: "tier", required: true }, options(hasTier ? session.tiers : [["", "Choose…"], ...session.tiers], account.tier))),
      select("Team", "team", [["", "None"], ...teams], account.team),
    ),
    field("E-mail address", h("input", { name: "email", value: account.email, inputmode: "email", autocomplete: "off" })),
    modelBoxes(account.models),
    account.keys.some((key) => key.frontend) &&
      h("label.inline", h("input", { type: "checkbox", name: "people" }), "Give its people this tier, team and models too"),
  ];
  dialog(`Edit ${account.name}`, form, { verb: "Save", act, explain });
}

async function setState(account, state, verb, refresh) {
  await change("PATCH", "accounts", { name: account.name, state });
  toast(`${verb} ${account.name}.`);
  refresh();
}

const activate = (state, verb) => (account, refresh) => setState(account, state, verb, refresh).catch((error) => toast(error.message, "bad"));
export const approve = activate("approved", "Approved");
export const resume = activate("active", "Resumed");

export function suspend(account, refresh) {
  const effect = [
    h("p", h("b", account.name), " is refused from now on, and its requests and batches end. It keeps its keys and what it has stored, and can be resumed."),
    account.keys.some((key) => key.frontend) && h("p.notice.warn", "It is a frontend, so nobody can use the server through it."),
    account.name === session.account && h("p.notice.warn", "This is your own account, so you will be signed out."),
  ];
  dialog("Suspend this account?", effect, { verb: "Suspend", tone: "bad", act: () => setState(account, "suspended", "Suspended", refresh) });
}

export function extend(account, key, refresh) {
  async function act(form) {
    await change("PATCH", `keys/${key.id}`, { expires_in_days: Number(form.get("days")) || null });
    toast(`Extended ${key.id}.`);
    refresh();
  }
  const later = LIFETIMES.filter(([days]) => !days || Date.now() / 1000 + days * 86400 > key.expires);
  const form = [
    h("p", h("code", `sk-…${key.hint}`), " of ", h("b", account.name), ` is valid until ${moment(key.expires)}. The key itself stays the same.`),
    select("Expires", "days", later, later.find(([days]) => days >= 30)?.[0]),
  ];
  dialog("Extend this key", form, { verb: "Extend", act });
}

export function revoke(account, key, refresh) {
  async function act() {
    toast((await remove(`keys/${key.id}`)) ? `Revoked ${key.id}.` : `${key.id} had been revoked already.`);
    refresh();
  }
  const effect = [
    h("p", h("code", `sk-…${key.hint}`), " of ", h("b", account.name), " stops working at once, and its requests end. The account keeps its usage and what it has stored."),
    key.id === session.key && h("p.notice.warn", "You signed in with this key, so you will be signed out."),
  ];
  dialog("Revoke this key?", effect, { verb: "Revoke", tone: "bad", act });
}
