// A person's own keys and sign-in link, on /account.
import { h } from "./dom.js";
import { date, plural } from "./format.js";
import { action, badge, card, dialog, field, muted, name, newAttempt, secretDialog, table, toast } from "./parts.js";
import { change, remove, session } from "./session.js";

const label = (key) => key.name || `sk-…${key.hint}`;
const nameField = (value) => field("Name", h("input", { name: "name", value, maxlength: 100, autocomplete: "off", placeholder: "such as laptop" }));

export function keysCard({ keys, days }, refresh) {
  const mayChange = session.method !== "key";
  const offer = (verb, open, key) => action(verb, label(key), () => open(key, refresh));
  const columns = [
    ["Name", (key) => name(key.name)],
    ["Key", (key) => [h("code", `sk-…${key.hint}`), !key.self_made && h("span.muted.under", "from the operator")]],
    ["Made", ({ created }) => date(created)],
    ["Expires", ({ expires }) => (!expires ? muted("never") : expires * 1000 < Date.now() ? badge("expired", "bad") : date(expires))],
    mayChange && ["", (key) => key.changeable && h("div.toolbar.end.actions", offer("Rename", rename, key), offer("Revoke", revoke, key))],
  ];
  const rule = mayChange
    ? `Keys that you make here stop working ${plural(days, "day")} after you last signed in. Signing in again renews them.`
    : "You came in with a key, which cannot make or change keys. For that, sign out and sign in as yourself.";
  return card(
    "Keys",
    mayChange && h("button.primary", { onclick: () => create(refresh) }, "New key"),
    table(columns, keys, "You have no key yet.", (key) => key.id),
    h("p.muted.small", rule),
  );
}

export const linkCard = () =>
  card("Sign-in link", h("button", { onclick: replaceLink }, "New link"), h("p.muted", "You come back to this page by your own link. If you have not saved it, make a new one."));

export function showLink(path) {
  const telling = "Save this link, as you would a password. It is how you come back to this page and renew your keys, and it cannot be shown again.";
  secretDialog("Your sign-in link", telling, new URL(path, location).href);
}

function replaceLink() {
  async function act() {
    const { link, ...who } = await change("POST", "link");
    Object.assign(session, who);
    showLink(link);
  }
  dialog("Replace your sign-in link?", h("p", "The earlier link stops working, and other browsers are signed out. Your keys stay."), { verb: "Replace", act });
}

function create(refresh) {
  const attempt = newAttempt();
  async function act(form) {
    const made = await change("POST", "keys", { name: form.get("name"), attempt });
    secretDialog("Key created", "Copy your key now. It cannot be shown again.", made.secret);
    refresh();
  }
  dialog("New key", nameField(""), { verb: "Create", act });
}

function rename(key, refresh) {
  async function act(form) {
    await change("PATCH", `keys/${key.id}`, { name: form.get("name") });
    refresh();
  }
  dialog("Rename this key", nameField(key.name), { verb: "Save", act });
}

function revoke(key, refresh) {
  async function act() {
    await remove(`keys/${key.id}`);
    toast(`Revoked ${label(key)}.`);
    refresh();
  }
  dialog("Revoke this key?", h("p", h("b", label(key)), " stops working at once, and its requests end."), { verb: "Revoke", tone: "bad", act });
}
