import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { card, name, pager, table } from "./parts.js";
import { get } from "./session.js";

const state = { offset: 0 };
const WORDS = {
  sign_in: "Signed in",
  create_key: "Created a key",
  revoke_key: "Revoked a key",
  rotate_key: "Replaced a key",
  extend_key: "Extended a key",
  extend_key: "Extended a key",
  rotate_key: "Replaced a key",
  change_account: "Changed an account",
  approve_account: "Approved an account",
  suspend_account: "Suspended an account",
  resume_account: "Resumed an account",
  purge_account: "Purged an account",
  import_accounts: "Imported accounts",
  create_team: "Created a team",
  change_team: "Changed a team",
  delete_team: "Deleted a team",
  approve_account: "Approved an account",
  suspend_account: "Suspended an account",
  resume_account: "Resumed an account",
  purge_account: "Deleted an account",
  import_accounts: "Imported accounts",
  create_team: "Created a team",
  change_team: "Changed a team",
  delete_team: "Deleted a team",
  load_model: "Loaded a model",
  unload_model: "Unloaded a model",
  pin_model: "Pinned a model",
  unpin_model: "Unpinned a model",
  drain_backend: "Drained a backend",
  resume_backend: "Resumed a backend",
  cancel_request: "Cancelled a request",
  cancel_requests: "Cancelled an account's requests",
  cancel_batch: "Cancelled a batch",
  clear_cache: "Cleared a cache",
  unshare_documents: "Stopped sharing a document cache",
  unshare_documents: "Stopped sharing a document cache",
  playground: "Used the playground",
  create_invitation: "Created an invitation",
  revoke_invitation: "Revoked an invitation",
  create_sign_in_link: "Created a sign-in link",
  join: "Joined",
};

const COLUMNS = [
  ["When", ({ at }) => moment(at)],
  ["Who", ({ account, key }) => [name(account), h("code.muted.under", key)]],
  ["What", ({ action }) => name(WORDS[action] ?? action)],
  ["To", ({ target }) => name(target)],
  ["Detail", ({ detail }) => detail && h("span.muted.prose", detail)],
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
