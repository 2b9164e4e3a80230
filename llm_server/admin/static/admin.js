// The frame of the admin pages: signing in, moving between pages and keeping the open one fresh.
//
// A page is {title, live, paused, filters, controls(refresh), load(), view(data, refresh)}, or {title, still()} if
// it looks after itself. Its controls are made once; its view is made again from each load, which comes often if
// it is live, and otherwise now and then.
import { h, show } from "./dom.js";
import { poll } from "./http.js";
import { empty, toast } from "./parts.js";
import { change, get, session, signOut, tellOtherTabs } from "./session.js";
import overview from "./overview.js";
import models from "./models.js";
import backends from "./backends.js";
import queue from "./queue.js";
import keys from "./keys.js";
import teams from "./teams.js";
import invitations from "./invitations.js";
import usage from "./usage.js";
import caches from "./caches.js";
import requests from "./requests.js";
import playground from "./playground.js";
import log from "./log.js";

const PAGES = { overview, models, backends, queue, keys, teams, invitations, usage, caches, requests, playground, log };
const BLANK_FILTERS = Object.fromEntries(Object.entries(PAGES).map(([id, page]) => [id, { ...page.filters }]));
const THEMES = ["auto", "light", "dark"];
const $ = (selector) => document.querySelector(selector);
const LIVE_SECONDS = 2;
const SLOW_SECONDS = 10;

let open = null;
let newest = 0; // an answer that a later one has overtaken is dropped

async function refresh() {
  const [mine, turn] = [open, ++newest];
  if (!mine) return;
  try {
    const data = await mine.page.load?.();
    if (turn !== newest || mine !== open) return;
    if (data) show(mine.body, mine.page.view(data, refresh));
    $("#trouble").hidden = true;
  } catch (error) {
    if (turn === newest) Object.assign($("#trouble"), { hidden: false, textContent: error.message });
  }
}

// An address such as #requests?search=ada opens a page with those of its filters, and with no others.
function navigate() {
  if (!session.role) return;
  const [asked, query] = location.hash.slice(1).split(/\?(.*)/s);
  const id = Object.hasOwn(PAGES, asked) ? asked : "overview";
  const page = PAGES[id];
  if (query != null) {
    const given = new URLSearchParams(query);
    for (const [name, blank] of Object.entries(BLANK_FILTERS[id])) page.filters[name] = blank.constructor(given.get(name) ?? blank);
    history.replaceState(null, "", `#${id}`);
  }
  const link = ([name, { title }]) => h("a", { href: `#${name}`, "aria-current": name === id && "page" }, title);
  show($("nav"), Object.entries(PAGES).map(link));
  open = { page, body: h("div.stack", page.still?.() ?? empty("Loading…")) };
  const heading = h("div.heading", h("h1", { tabindex: -1 }, page.title), h("div.toolbar", page.controls?.(refresh)));
  $("#page").replaceChildren(heading, open.body);
  $("#page h1").focus({ preventScroll: true });
  scrollTo(0, 0);
  document.title = `${page.title} · llm-server`;
  refresh();
}

function enter(who) {
  Object.assign(session, who);
  $("#who").textContent = $("#who").title = who.role === "admin" ? who.account : `${who.account} (read-only)`;
  $("#gate").hidden = true;
  $("#shell").hidden = false;
  navigate();
}

// Only loading the document anew is sure to drop all that the pages hold: chats, searches and open dialogs.
function leave(why = "") {
  sessionStorage.signedOut = why;
  open = null;
  location.reload();
}

function gate(problem) {
  $("#gate").hidden = false;
  Object.assign($("#gate [role=alert]"), { hidden: !problem, textContent: problem });
  $("#gate input").select();
}

// Follows the cookie, which another tab may have replaced, and the settings' tiers and models.
async function checkSession(whySignedOut = "") {
  try {
    const who = await get("session");
    if (!session.role) enter(who);
    else if (who.key === session.key) Object.assign(session, who);
    else leave();
  } catch (error) {
    if (session.role) return;
    const problem = error.status === 401 ? whySignedOut : error.message;
    // Showing the form anew would select, and so overwrite, a key that is being typed.
    if ($("#gate").hidden || $("#gate [role=alert]").textContent !== problem) gate(problem);
    // During an outage nobody can tell whether the cookie is still good, so ask again until somebody can.
    if (error.status !== 401) setTimeout(checkSession, LIVE_SECONDS * 1000);
  }
}

function useTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  $("#theme").textContent = `Theme: ${theme}`;
}

session.onended = () => leave("You have been signed out.");
session.onothertab = checkSession;
session.onfailed = () => session.role && checkSession().then(refresh);
$("#gate form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    enter(await change("POST", "session", { key: event.target.key.value }));
    event.target.reset();
    tellOtherTabs();
  } catch (error) {
    gate(error.message);
  }
};
$("#sign-out").onclick = () => signOut().then(() => leave(), (error) => toast(error.message, "bad"));
$("#theme").onclick = () => useTheme(THEMES[(THEMES.indexOf(localStorage.theme) + 1) % THEMES.length]);
onhashchange = navigate;

useTheme(THEMES.find((theme) => theme === localStorage.theme) ?? "auto");
poll(LIVE_SECONDS, async () => (open?.page.live || !$("#trouble").hidden) && refresh());
poll(SLOW_SECONDS, async () => open && Promise.all([checkSession(), open.page.live || open.page.paused || refresh()]));
checkSession(sessionStorage.signedOut);
delete sessionStorage.signedOut;
