// The frame of the admin pages: signing in, moving between pages and keeping the open one fresh.
//
// A page is {title, live, controls(refresh), load(), view(data, refresh)}, or {title, still()} if it looks
// after itself. Its controls are made once; its view is made again from each load.
import { h, show } from "./dom.js";
import { poll } from "./http.js";
import { empty, toast } from "./parts.js";
import { change, get, session } from "./session.js";
import overview from "./overview.js";
import backends from "./backends.js";
import queue from "./queue.js";
import keys from "./keys.js";
import usage from "./usage.js";
import caches from "./caches.js";
import requests from "./requests.js";
import playground from "./playground.js";
import log from "./log.js";

const PAGES = { overview, backends, queue, keys, usage, caches, requests, playground, log };
const THEMES = ["auto", "light", "dark"];
const $ = (selector) => document.querySelector(selector);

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

function navigate() {
  if (!session.role) return;
  const asked = location.hash.slice(1);
  const id = Object.hasOwn(PAGES, asked) ? asked : "overview";
  const page = PAGES[id];
  const link = ([name, { title }]) => h("a", { href: `#${name}`, "aria-current": name === id && "page" }, title);
  show($("nav"), Object.entries(PAGES).map(link));
  $("nav [aria-current]").scrollIntoView({ block: "nearest", inline: "center" });
  open = { page, body: h("div.stack", page.still?.() ?? empty("Loading…")) };
  const heading = h("div.heading", h("h1", { tabindex: -1 }, page.title), h("div.toolbar", page.controls?.(refresh)));
  $("#page").replaceChildren(heading, open.body);
  document.title = `${page.title} · llm-server`;
  refresh();
}

function enter(who) {
  Object.assign(session, who);
  $("#who").textContent = who.role === "admin" ? who.account : `${who.account} (read-only)`;
  $("#gate").hidden = true;
  $("#shell").hidden = false;
  navigate();
}

function gate(problem) {
  session.role = open = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  $("#page").replaceChildren();
  $("#shell").hidden = true;
  $("#gate").hidden = false;
  Object.assign($("#gate [role=alert]"), { hidden: !problem, textContent: problem });
  $("#gate input").select();
}

// During an outage nobody can tell whether the cookie is still good, so ask again until somebody can.
async function resume() {
  try {
    const who = await get("session");
    if (!session.role) enter(who);
  } catch (error) {
    if (session.role) return;
    const problem = error.status === 401 ? "" : error.message;
    // Showing the form anew would select, and so overwrite, a key that is being typed.
    if ($("#gate").hidden || $("#gate [role=alert]").textContent !== problem) gate(problem);
    if (error.status !== 401) setTimeout(resume, 2000);
  }
}

function useTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  $("#theme").textContent = `Theme: ${theme}`;
}

session.onended = () => gate("You have been signed out.");
$("#gate form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    enter(await change("POST", "session", { key: event.target.key.value }));
    event.target.reset();
  } catch (error) {
    gate(error.message);
  }
};
$("#sign-out").onclick = () => change("DELETE", "session").then(() => location.reload(), (error) => toast(error.message, "bad"));
$("#theme").onclick = () => useTheme(THEMES[(THEMES.indexOf(localStorage.theme) + 1) % THEMES.length]);
onhashchange = () => {
  navigate();
  $("#page h1")?.focus({ preventScroll: true });
};

useTheme(THEMES.find((theme) => theme === localStorage.theme) ?? "auto");
poll(2, async () => (open?.page.live || !$("#trouble").hidden) && refresh());
resume();
