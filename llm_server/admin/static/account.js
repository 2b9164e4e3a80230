// The /account page, once somebody has signed in. account-gate.js has the ways in.
import { gate, openGate } from "./account-gate.js";
import { keysCard, linkCard, showLink } from "./account-keys.js";
import { chatBox } from "./chat.js";
import { completeSnippets, offerModels } from "./connect.js";
import { h, show } from "./dom.js";
import { moment } from "./format.js";
import { poll } from "./http.js";
import { daysTable, limitsTable } from "./own-usage.js";
import { badge, card, muted, table, toast } from "./parts.js";
import { get, session, signOut, tellOtherTabs } from "./session.js";

const $ = (selector) => document.querySelector(selector);
const ERROR_COLUMNS = [
  ["When", ({ at }) => moment(at)],
  ["Status", ({ status }) => badge(String(status), status < 500 ? "warn" : "bad")],
  ["What happened", ({ message, code, request }) => h("span.prose", message || code, h("code.muted.under", request))],
];

let chat = null;
let newest = 0; // an answer that a later one has overtaken is dropped

function tell(text, tone) {
  Object.assign($("#trouble"), { hidden: !text, textContent: text, className: `notice ${tone}` });
}

async function refresh() {
  const turn = ++newest;
  if (!session.account) return;
  try {
    const who = await get("session");
    const [mine, keys] = who.state === "active" ? await Promise.all([get("usage"), get("keys")]) : [];
    if (turn !== newest) return;
    if (who.account !== session.account) return enter(who); // somebody else has signed in, in another tab
    Object.assign(session, who);
    $("#active").hidden = !mine;
    if (mine) draw(mine, keys);
    else if (who.state === "pending") tell("Your account is waiting for an operator's approval. This page changes when you have it.", "warn");
    else tell("Your account is suspended. Ask the operator.", "bad");
  } catch (error) {
    if (turn === newest) tell(error.message, "bad");
  }
}

function draw(mine, keys) {
  tell("");
  const terms = [`tier ${mine.tier}`, mine.team && `team ${mine.team}`].filter(Boolean);
  show($("#who"), h("bdi", h("b", session.account)), muted(` · ${terms.join(" · ")}`));
  show($("#keys"), keysCard(keys, refresh), session.method === "link" && linkCard());
  offerModels(mine.chat_models);
  chat.offer(mine.chat_models);
  $("#chat").hidden = !mine.chat_models.length;
  show(
    $("#usage"),
    card("Limits", null, h("p.prose", muted("Models: "), mine.models.join(", ") || "none"), limitsTable(mine)),
    card("Usage", "of all your keys", daysTable(mine)),
    card("Recent errors", "of the last day", table(ERROR_COLUMNS, mine.errors, "None.", (error) => error.request)),
  );
}

function enter({ link, ...who }) {
  leave();
  Object.assign(session, who);
  chat = chatBox({ path: "chat", title: "Try a chat", onended: refresh });
  $("#chat").replaceChildren(chat.form);
  show($("#who"), h("bdi", h("b", who.account)));
  $("#admin").hidden = !who.admin;
  $("#gate").hidden = true;
  $("#own").hidden = false;
  $("#own h1").focus();
  if (link) showLink(link);
  tellOtherTabs();
  refresh();
}

function leave() {
  newest++;
  chat?.stop();
  session.account = session.csrf_token = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const part of ["#keys", "#chat", "#usage", "#who"]) $(part).replaceChildren();
  tell("");
  $("#own").hidden = $("#active").hidden = true;
}

session.api = "account/api";
session.onended = () => (leave(), gate("You have been signed out."));
session.onothertab = session.onfailed = refresh;
$("#sign-out").onclick = () => signOut().then(() => (leave(), gate()), (error) => toast(error.message, "bad"));
completeSnippets();
openGate({ enter, leave });
poll(20, refresh);
