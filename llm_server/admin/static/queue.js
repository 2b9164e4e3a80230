import { h } from "./dom.js";
import { count, duration, moment, plural } from "./format.js";
import { action, badge, card, dialog, name, pager, searchBox, table, toast } from "./parts.js";
import { change, get, mayChange, remove } from "./session.js";

const filters = { search: "", offset: 0 };
const batchPage = { offset: 0 };

export default {
  title: "Queue",
  live: true,
  filters,
  controls: (refresh) => [searchBox("Account, model or request id", filters, refresh)],
  load: () => Promise.all([get("queue", filters), get("batches", batchPage)]),
  view([{ running, waiting, count: unbegun, paused_count, accounts }, batches], refresh) {
    const keyed = (key, part) => h("div", { "data-key": key }, part);
    const jobs = (rows, times, whenEmpty) => table(jobColumns(times, refresh), rows, filters.search ? "No job matches." : whenEmpty, (job) => job.id);
    const waited = ["#Waited", (job) => duration(job.waited_seconds)];
    const [paused, fresh] = [waiting.filter((job) => job.paused), waiting.filter((job) => !job.paused)];
    const pausedListed = paused.length < paused_count ? `${paused.length} of ${count(paused_count)}` : plural(paused_count, "job");
    return [
      accounts.length > 0 && keyed("accounts", card("Accounts with the most jobs", null, table(accountColumns(refresh), accounts, "", (load) => load.account))),
      keyed("running", card("Running", plural(running.length, "job"), jobs(running, [waited, ["#Running", (job) => duration(job.running_seconds)]], "Nothing is running."))),
      paused.length > 0 && keyed("paused", card("Paused", pausedListed, jobs(paused, [waited, ["#Paused", (job) => duration(job.paused_seconds)]]))),
      keyed("waiting", card("Waiting", plural(unbegun, "job"), jobs(fresh, [waited], "Nobody is waiting."), pager(filters, unbegun, refresh))),
      batches.count > 0 &&
        keyed("batches", card("Unfinished batches", null, table(batchColumns(refresh), batches.batches, "", (batch) => batch.id), pager(batchPage, batches.count, refresh))),
    ];
  },
};

const accountColumns = (refresh) => [
  ["Account", (load) => name(load.account)],
  ["#Running", (load) => count(load.running)],
  ["#Waiting", (load) => count(load.waiting)],
  mayChange() && ["#", (load) => action("Cancel all", `of ${load.account}`, () => cancelAll(load, refresh))],
];

const jobColumns = (times, refresh) => [
  ["Account", (job) => [name(job.account), " ", notes(job)]],
  ["Model", (job) => name(job.model)],
  ["Request", (job) => h("code.muted", job.request)],
  ["#Prompt tokens", (job) => `~${count(job.prompt_tokens)}`],
  ...times,
  mayChange() && ["#", (job) => job.clients > 0 && action("Cancel", job.request, () => cancel(job, refresh))],
];

const batchColumns = (refresh) => [
  ["Account", (batch) => name(batch.account)],
  ["Batch", (batch) => [h("code.muted.name", batch.id), h("span.muted.under", moment(batch.created_at))]],
  ["State", (batch) => badge(batch.status.replace("_", " "))],
  ["#Done", (batch) => `${count(batch.completed)} of ${count(batch.total)}`],
  ["#Failed", (batch) => count(batch.failed)],
  mayChange() && ["#", (batch) => batch.status !== "cancelling" && action("Cancel", batch.id, () => cancelBatch(batch, refresh))],
];

const notes = ({ batch, clients, parts, pauses }) => [
  batch && badge("batch"),
  parts > 1 && badge(`1 of ${parts} parts`),
  pauses > 0 && badge(plural(pauses, "pause")),
  clients > 1 && badge(`${clients} clients`, "second"),
  clients === 0 && badge("stopping", "warn"),
];

function cancel(job, refresh) {
  async function act() {
    const done = await remove(`queue/${job.id}`);
    toast(done ? `Cancelled ${plural(done.cancelled, "request")}.` : "That request had ended already.");
    refresh();
  }
  const ends = job.parts > 1 ? ` ends, with all its ${job.parts} parts` : " ends";
  const effect = h("p", h("code", job.request), " of ", h("b", job.account), `${ends}, and its client is told that you cancelled it.`);
  dialog("Cancel this request?", effect, { verb: "Cancel request", tone: "bad", act });
}

function cancelAll({ account, running, waiting }, refresh) {
  async function act() {
    const { cancelled } = await change("POST", "queue/cancel", { account });
    toast(`Cancelled ${plural(cancelled, "request")}.`);
    refresh();
  }
  const effect = [
    h("p", "All requests of ", h("b", account), ` end: now ${count(running)} running and ${count(waiting)} waiting. Its clients are told that you cancelled them.`),
    h("p.muted", "It can send more, and its batches go on with their next lines. To stop it altogether, suspend it on the Keys page."),
  ];
  dialog("Cancel this account's requests?", effect, { verb: "Cancel requests", tone: "bad", act });
}

function cancelBatch(batch, refresh) {
  async function act() {
    await change("POST", `batches/${batch.id}/cancel`);
    toast(`Cancelled ${batch.id}.`);
    refresh();
  }
  const effect = h("p", h("code", batch.id), " of ", h("b", batch.account), " runs no more lines. Its owner keeps the results so far.");
  dialog("Cancel this batch?", effect, { verb: "Cancel batch", tone: "bad", act });
}
