// The way to /admin/api, or /account/api, of whoever is signed in.
import { send } from "./http.js";

export const session = {
  api: "admin/api",
  role: null,
  csrf_token: null,
  tiers: [],
  models: [],
  onended() {},
  onfailed() {}, // a change has failed, so what the page shows may be out of date
  onothertab() {}, // somebody has signed in or out there
};
export const mayChange = () => session.role === "admin";

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return `${session.api}/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export async function call(method, url, body, options) {
  const headers = { "content-type": "application/json", "x-csrf-token": session.csrf_token ?? "", ...options?.headers };
  try {
    return await send(url, { method, body: body && JSON.stringify(body), ...options, headers });
  } catch (error) {
    if (error.status === 401 && session.csrf_token) {
      session.csrf_token = null;
      session.onended();
    } else if (method !== "GET") session.onfailed();
    throw error;
  }
}

export const get = async (path, query, options) => (await call("GET", address(path, query), null, options)).json();
export const change = async (method, path, body) => (await call(method, address(path), body)).json();

// Gives null if it had gone already, as after an attempt whose answer was lost.
export async function remove(path, query) {
  try {
    return await (await call("DELETE", address(path, query))).json();
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

// Tabs share the cookie, so each must hear of a change to it.
const tabs = new BroadcastChannel("session");
tabs.onmessage = () => session.onothertab();
export const tellOtherTabs = () => tabs.postMessage(null);

// A sign-in in another tab replaces the cookie, and with it the CSRF token, so ask for today's.
export async function signOut() {
  session.csrf_token = (await get("session")).csrf_token;
  await change("DELETE", "session");
  tellOtherTabs();
}
