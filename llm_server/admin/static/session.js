// The signed-in operator's way to /admin/api.
import { send } from "./http.js";

export const session = { role: null, csrf_token: null, tiers: [], models: [], onended() {} };
export const mayChange = () => session.role === "admin";

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return `admin/api/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export async function call(method, url, body, options) {
  const headers = { "content-type": "application/json", "x-csrf-token": session.csrf_token ?? "" };
  try {
    return await send(url, { method, headers, body: body && JSON.stringify(body), ...options });
  } catch (error) {
    if (error.status === 401 && session.role) session.onended();
    throw error;
  }
}

export const get = async (path, query) => (await call("GET", address(path, query))).json();
export const change = async (method, path, body) => (await call(method, address(path), body)).json();
