// Importing accounts from a CSV file: check it, show what would happen, then do it and hand over the keys.
import { h } from "./dom.js";
import { plural } from "./format.js";
import { dialog, field, muted, name, table } from "./parts.js";
import { address, call } from "./session.js";

const ROWS_SHOWN = 10;
const KEY_WORDS = { new: "a new one", imported: "imported", exists: "known already", none: "none" };

async function upload(file, query) {
  // No time limit: the answer holds keys that cannot be shown again.
  return (await call("POST", address("accounts/import", query), null, { body: file, signal: null })).json();
}

export function importAccounts(refresh) {
  async function act(form) {
    const query = { make_keys: String(form.has("keys")) };
    const file = await form.get("file").arrayBuffer().catch(() => {
      throw new Error("The file has changed since it was chosen. Choose it again.");
    });
    confirm(await upload(file, { ...query, dry_run: true }), async () => {
      report(await upload(file, query));
      refresh();
    });
  }
  const form = [
    h("p", "The first row names the columns: ", h("code", "name"), " or ", h("code", "email"), ", and any of ", h("code", "tier, team, models, expires"), "."),
    h("p", "To keep keys from elsewhere, add ", h("code", "key"), ", or ", h("code", "sha256"), " as LiteLLM stores them."),
    field("File", h("input", { type: "file", name: "file", required: true, accept: ".csv,.tsv,.txt" })),
    h("label.inline", h("input", { type: "checkbox", name: "keys", checked: true }), "Make a key for each new account that has none"),
  ];
  dialog("Import accounts", form, { verb: "Check", act });
}

function totals(rows) {
  const keys = (kind) => rows.filter((row) => row.key === kind).length;
  const created = rows.filter((row) => row.created).length;
  return `${plural(created, "new account")}, ${plural(keys("new"), "new key")} and ${plural(keys("imported"), "imported key")}, from ${plural(rows.length, "row")}.`;
}

function confirm({ rows, notes }, act) {
  const columns = [
    ["Account", (row) => [name(row.account), !row.created && h("span.muted.under", "exists")]],
    ["Tier", (row) => row.tier],
    ["Team", (row) => name(row.team)],
    ["Key", (row) => KEY_WORDS[row.key]],
  ];
  const content = [
    h("p", `Every row is good. This would make ${totals(rows)}`),
    notes.map((note) => h("p.notice.warn", note)),
    table(columns, rows.slice(0, ROWS_SHOWN), "No rows."),
    rows.length > ROWS_SHOWN && muted(`and ${plural(rows.length - ROWS_SHOWN, "more row")}`),
  ];
  dialog("Import these accounts?", content, { verb: "Import", act });
}

function report({ rows, stopped }) {
  const made = rows.filter((row) => row.secret);
  const content = [
    Boolean(stopped) && h("p.notice.bad", `The import stopped early. ${stopped} Import the file again for the rest.`),
    h("p", `Made ${totals(rows)}`),
    made.length > 0 && [
      h("p", "Save the new keys now. They cannot be shown again."),
      h("p", h("a.button", { href: URL.createObjectURL(keysFile(made)), download: "keys.csv" }, "Download the keys")),
    ],
  ];
  dialog("Accounts imported", content, { verb: "Done" });
}

function keysFile(rows) {
  // An apostrophe keeps a spreadsheet from running a name as a formula.
  const cell = (text) => `"${text.replace(/^[=+\-@']/, "'$&").replaceAll('"', '""')}"`;
  const lines = rows.map((row) => [row.account, row.email, row.tier, row.team, row.secret].map(cell).join(","));
  return new Blob(["\ufeff", ["account,email,tier,team,key", ...lines, ""].join("\r\n")], { type: "text/csv" });
}
