import { h } from "./dom.js";
import { bytes, count, duration, percent, plural } from "./format.js";
import { action, badge, card, dialog, facts, name, pager, table, toast } from "./parts.js";
import { change, get, mayChange } from "./session.js";
import { CACHES, chosen, spanChoices, spanOf } from "./spans.js";

const state = { offset: 0 };
const KINDS = {
  response: {
    about: "Whole replies in Redis, replayed when the same request comes again.",
    sizes: (size) => [
      ["Replies", `${count(size.entries)} of ${count(size.max_entries)}`],
      ["Size", `${bytes(size.bytes)} of ${bytes(size.max_bytes)}`],
    ],
    clearing: "Every cached reply is forgotten, so each is generated again when it is next asked for.",
  },
  saved: {
    about: "The engines' states for long prefixes that keep coming back, kept on disk.",
    sizes: (size) => [["States", count(size.entries)], ["Size", bytes(size.bytes)]],
    clearing: "The saved states are erased, so each long prompt is read again on its next use.",
  },
  document: {
    about: "Users' documents, and the engines' states that spare reading them again.",
    sizes: (size) => [
      ["States", count(size.entries)],
      ["Size", bytes(size.bytes)],
      ["Document caches", count(size.caches)],
      ["Their text", bytes(size.text_bytes)],
    ],
    verb: "Clear states",
    clearing: "Only the engines' states are erased. Users keep their documents, which are read again on their next use.",
  },
  shared: { about: "A request that joins its twin while that is still running. Nothing is kept." },
  slot: { about: "The start of a prompt that an engine still holds from an earlier request." },
};

export default {
  title: "Caches",
  live: true,
  controls: spanChoices,
  load: () => Promise.all([get("caches", chosen), get("caches/shares", state)]),
  view: ([data, shared], refresh) => [
    ...[["response", "saved", "document"], ["shared", "slot"]].map((row) => h("div.columns.thirds", row.map((kind) => cache(kind, data, refresh)))),
    card(
      "Shared document caches",
      plural(shared.count, "cache"),
      table(shareColumns(refresh), shared.shares, "Nobody shares a document cache.", (row) => `${row.owner} ${row.name}`),
      pager(state, shared.count, refresh),
    ),
  ],
};

const shareColumns = (refresh) => [
  ["Name", (row) => name(row.name)],
  ["Model", (row) => name(row.model)],
  ["Owner", (row) => name(row.owner)],
  ["Shared with", ({ shared_with }) => (shared_with.team ? ["Team ", name(shared_with.team)] : "Everyone")],
  ["#Documents", (row) => count(row.document_count)],
  ["#Tokens", (row) => count(row.cached_tokens)],
  mayChange() && ["#", (row) => action("Stop sharing", row.name, () => unshare(row, refresh))],
];

function unshare(row, refresh) {
  async function act() {
    await change("POST", "caches/unshare", { owner: row.owner, name: row.name });
    toast(`${row.name} is private.`);
    refresh();
  }
  const effect = h("p", "Its readers lose it at once. ", name(row.owner), " keeps it, and can share it again.");
  dialog(`Stop sharing ${row.name}?`, effect, { verb: "Stop sharing", tone: "bad", act });
}

function cache(kind, data, refresh) {
  const { about, sizes, clearing, verb = "Clear" } = KINDS[kind];
  const saved = data.savings[kind];
  async function act() {
    const { cleared } = await change("DELETE", `caches/${kind}`);
    toast(`Cleared ${count(cleared)}.`);
    refresh();
  }
  const onclick = () => dialog(`${verb}: ${CACHES[kind].toLowerCase()}?`, h("p", clearing), { verb, tone: "bad", act });
  return h(
    "section.card.stack",
    { "aria-label": CACHES[kind] },
    h(
      "div.heading",
      h("h2", CACHES[kind], " ", data[kind]?.enabled === false && badge("off")),
      clearing && mayChange() && h("button.compact", { onclick }, verb),
    ),
    h("p.muted", about),
    h("dl.tile", h("dt", `Hit rate, ${spanOf(data).words}`), h("dd.value", percent(saved.hit_rate))),
    facts(
      ["Hits", count(saved.requests)],
      ["Tokens saved", count(saved.tokens)],
      ["Engine time saved", duration(saved.engine_seconds)],
      ...(sizes?.(data[kind]) ?? []),
    ),
  );
}
