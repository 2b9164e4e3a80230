import { h } from "./dom.js";
import { count, date, moment, plural } from "./format.js";
import { action, badge, card, dialog, field, muted, name, options, pager, secretDialog, table, toast } from "./parts.js";
import { change, get, mayChange, remove, session } from "./session.js";

const state = { offset: 0 };
const LIFETIMES = [["1", "In a day"], ["7", "In 7 days"], ["30", "In 30 days"], ["90", "In 90 days"]];
const DAY_MS = 86_400_000;
let teams = [];

export default {
  title: "Invitations",
  live: true,
  controls: (refresh) =>
    mayChange() && [h("button", { onclick: replaceLink }, "New sign-in link"), h("button.primary", { onclick: () => create(refresh) }, "New invitation")],
  async load() {
    const [{ tiers }, found] = await Promise.all([get("session"), get("invitations", state)]);
    [session.tiers, teams] = [tiers, found.teams];
    return found;
  },
  view: (found, refresh) =>
    card(
      plural(found.count, "invitation"),
      "people who open one make their own account and keys",
      table(columns(refresh), found.invitations, "There is no invitation.", ({ id }) => id),
      pager(state, found.count, refresh),
    ),
};

const columns = (refresh) => [
  ["Invitation", ({ note, id }) => [name(note), h("code.muted.under", id)]],
  ["State", ({ used, uses, expires }) => (used >= uses ? badge("used up") : expires * 1000 < Date.now() ? badge("expired") : badge("open", "good"))],
  ["#Joined", ({ used, uses }) => `${count(used)} of ${count(uses)}`],
  ["Tier", ({ tier }) => (session.tiers.includes(tier) ? name(tier) : badge(`${tier}: gone`, "bad"))],
  ["Team", ({ team }) => name(team)],
  ["Link expires", ({ expires }) => h("span", { title: moment(expires) }, date(expires))],
  ["Access until", ({ access_until }) => (access_until ? date(access_until) : muted("no end"))],
  mayChange() && ["", (each) => action("Revoke", each.note || each.id, () => revoke(each, refresh))],
];

const accessField = () => field("Last day of access (optional)", h("input", { name: "until", type: "date" }));

function accessDays(form) {
  if (!form.get("until")) return null;
  const days = (new Date(`${form.get("until")}T23:59:59`) - Date.now()) / DAY_MS;
  if (!(days > 0)) throw new Error("The last day of access has passed.");
  return days;
}

function create(refresh) {
  async function act(form) {
    const made = await change("POST", "invitations", {
      note: form.get("note"),
      uses: Number(form.get("uses")),
      tier: form.get("tier"),
      team: form.get("team"),
      expires_in_days: Number(form.get("days")),
      access_days: accessDays(form),
    });
    secretDialog("Invitation created", "Copy the link now, and send it to those who may join. It cannot be shown again.", new URL(made.link, location).href);
    refresh();
  }
  const form = [
    field("Note", h("input", { name: "note", maxlength: 200, autocomplete: "off", placeholder: "such as the name of a course" })),
    h(
      "div.settings",
      field("People", h("input", { name: "uses", type: "number", min: 1, max: 100000, value: 1, required: true })),
      field("Link expires", h("select", { name: "days" }, options(LIFETIMES, "7"))),
    ),
    h(
      "div.settings",
      field("Tier", h("select", { name: "tier" }, options(session.tiers, "default"))),
      field("Team", h("select", { name: "team" }, options([["", "None"], ...teams]))),
    ),
    accessField(),
  ];
  dialog("New invitation", form, { verb: "Create", act });
}

function replaceLink() {
  async function act(form) {
    const made = await change("POST", "sign-in-links", { name: form.get("name").trim(), access_days: accessDays(form) });
    const ended = made.access_until && made.access_until * 1000 < Date.now();
    if (ended) throw new Error("This account's access has ended. Choose a last day of access to extend it.");
    secretDialog("Sign-in link created", `Send this link to ${made.account} alone. It cannot be shown again.`, new URL(made.link, location).href);
  }
  const form = [
    h("p", "For somebody who has an account and no way to sign in. Their earlier link stops working."),
    field("Account", h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off" })),
    accessField(),
  ];
  dialog("New sign-in link", form, { verb: "Create", act });
}

function revoke({ id, note }, refresh) {
  async function act() {
    await remove(`invitations/${id}`);
    toast(`Revoked ${note || id}.`);
    refresh();
  }
  dialog("Revoke this invitation?", h("p", "Nobody else can join by ", h("b", note || id), ". Those who have joined keep their accounts."), { verb: "Revoke", tone: "bad", act });
}
