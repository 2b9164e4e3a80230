import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { card, muted, name, pager, table } from "./parts.js";
import { get } from "./session.js";

const state = { offset: 0 };
const WORDS = {
  sign_in: "Signed in",
  create_key: "Created a key",
  revoke_key: "Revoked a key",
  change_account: "Changed an account",
  drain_backend: "Drained a backend",
  resume_backend: "Resumed a backend",
  cancel_request: "Cancelled a request",
  clear_cache: "Cleared a cache",
  playground: "Used the playground",
};

const COLUMNS = [
  ["When", ({ at }) => moment(at)],
  ["Who", ({ account, key }) => [name(account), " ", h("code.muted", key)]],
  ["What", ({ action }) => WORDS[action] ?? action],
  ["To", ({ target }) => name(target)],
  ["Detail", ({ detail }) => muted(detail)],
];

export default {
  title: "Log",
  live: true,
  load: () => get("log", state),
  view: ({ actions, count }, refresh) =>
    card(
      "What operators did",
      plural(count, "action"),
      table(COLUMNS, actions, "Nothing has been done here yet.", ({ at }) => at),
      pager(state, count, refresh),
    ),
};
