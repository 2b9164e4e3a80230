import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { badge, card, dialog, name, table, toast } from "./parts.js";
import { change, get, mayChange } from "./session.js";

export default {
  title: "Queue",
  live: true,
  load: () => get("queue", { limit: 100 }),
  view({ running, waiting, waiting_count, accounts }, refresh) {
    const jobs = (rows, times, whenEmpty) => table(columns(times, refresh), rows, whenEmpty, (job) => job.id);
    const waited = ["#Waited", (job) => duration(job.waited_seconds)];
    const listed = waiting.length < waiting_count ? `the ${waiting.length} oldest of ${count(waiting_count)}` : plural(waiting_count, "job");
    return [
      accounts.length > 0 && h("div.toolbar", { "data-key": "accounts" }, accounts.map(load)),
      card("Running", plural(running.length, "job"), jobs(running, [waited, ["#Running", (job) => duration(job.running_seconds)]], "Nothing is running.")),
      card("Waiting", listed, jobs(waiting, [waited], "Nobody is waiting.")),
    ];
  },
};

const load = ({ account, running, waiting }) =>
  h("span.chip", h("b", name(account)), ` ${count(running)} running, ${count(waiting)} waiting`);

const columns = (times, refresh) => [
  ["Account", (job) => [name(job.account), " ", notes(job)]],
  ["Model", (job) => name(job.model)],
  ["Request", (job) => h("code.muted", job.request)],
  ["#Prompt tokens", (job) => `~${count(job.prompt_tokens)}`],
  ...times,
  mayChange() && ["#", (job) => h("button", { disabled: !job.clients, onclick: () => cancel(job, refresh) }, "Cancel")],
];

const notes = ({ batch, clients }) => [
  batch && badge("batch"),
  clients > 1 && badge(`${clients} clients`, "second"),
  clients === 0 && badge("stopping", "warn"),
];

function cancel(job, refresh) {
  async function act() {
    const { cancelled } = await change("DELETE", `queue/${job.id}`);
    toast(`Cancelled ${plural(cancelled, "request")}.`);
    refresh();
  }
  const effect = h("p", h("code", job.request), " of ", h("b", job.account), " ends, and its client is told that you cancelled it.");
  dialog("Cancel this request?", effect, { verb: "Cancel request", tone: "bad", act });
}
