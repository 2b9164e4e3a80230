// The ways in to /account: the provider, an invitation, a sign-in link or a key.
import { date } from "./format.js";
import { toast } from "./parts.js";
import { change, get } from "./session.js";

const $ = (selector) => document.querySelector(selector);
const redirect_uri = new URL("account", location).href;

let page = null; // {enter(who), leave()}
let invitation = "";

export function gate(problem) {
  $("#gate").hidden = false;
  $("#join").hidden = !invitation;
  $("#ways").hidden = !!invitation;
  Object.assign($("#gate [role=alert]"), { hidden: !problem, textContent: problem ?? "" });
  $(invitation ? "#join input" : "#ways :is(button, input)").focus();
}

export function openGate(given) {
  page = given;
  $("#provider")?.addEventListener("click", () => attempt(() => toProvider("")));
  $("#with-key").onsubmit = submitted((form) => change("POST", "session", { key: form.key.value }));
  $("#join").onsubmit = submitted(async (form) => {
    const who = await change("POST", "join", { invitation, name: form.person.value });
    invitation = "";
    history.replaceState(null, "", redirect_uri);
    return who;
  });
  (onhashchange = () => attempt(arrive))();
}

// `step` gives who has signed in, or nothing if the gate is to stay.
async function attempt(step) {
  try {
    const who = await step();
    if (who) page.enter(who);
    else gate();
  } catch (error) {
    page.leave();
    gate(error.message);
  }
}

const submitted = (step) => async (event) => {
  event.preventDefault();
  const [form, button] = [event.target, event.target.querySelector("button")];
  button.disabled = true; // a second click would use up another of the invitation's places
  await attempt(() => step(form).then((who) => (form.reset(), who)));
  button.disabled = false;
};

async function arrive() {
  const [query, fragment] = [new URLSearchParams(location.search), new URLSearchParams(location.hash.slice(1))];
  // A code or a personal link must not stay in the address bar, from where it would be copied to others.
  if (!fragment.has("invite")) history.replaceState(null, "", redirect_uri);
  invitation = "";
  if (query.has("code") || query.has("error")) return fromProvider(query);
  if (fragment.has("link")) return change("POST", "session", { link: fragment.get("link") || "-" });
  if (fragment.has("admin")) return toProvider("admin");
  const who = await get("session").catch((error) => {
    if (error.status !== 401) throw error;
  });
  if (fragment.has("invite")) {
    if (who) toast("You have an account already. Sign out to join with another.");
    await readInvitation(fragment.get("invite")).catch((error) => {
      if (!who) throw error;
    });
  }
  if (!who) page.leave();
  return who;
}

async function readInvitation(secret) {
  const { team, access_until } = await change("POST", "invitation", { invitation: secret });
  const terms = [team && `You will be in the team ${team}.`, access_until && `Your access lasts until ${date(access_until)}.`];
  $("#terms").textContent = terms.filter(Boolean).join(" ");
  invitation = secret;
}

async function toProvider(next) {
  const { url } = await change("POST", "oidc-start", { redirect_uri });
  sessionStorage.next = next;
  location.assign(url);
}

async function fromProvider(query) {
  // Anybody can write this address, so no more of it is shown than an error's short code.
  if (query.has("error")) throw new Error(`The provider did not sign you in (${query.get("error").match(/^\w{0,40}/)[0]}).`);
  const who = await change("POST", "oidc-finish", { redirect_uri, code: query.get("code"), state: query.get("state") ?? "" });
  if (sessionStorage.next === "admin") {
    if (who.admin) location.replace("admin");
    else toast("You are not in a group of admins. This is your own account.", "bad");
  }
  return who;
}
