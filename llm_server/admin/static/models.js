import { h } from "./dom.js";
import { bytes, count, duration } from "./format.js";
import { action, badge, bar, card, dialog, muted, name, pageLink, table, toast } from "./parts.js";
import { change, get, mayChange } from "./session.js";

const TONES = { loaded: "good", loading: "warn", unloading: "warn", drained: "warn", blocked: "warn", failed: "bad", down: "bad" };
const gigabytes = (size) => bytes(size == null ? null : size * 2 ** 30);

export default {
  title: "Models",
  live: true,
  load: () => Promise.all([get("models"), get("backends")]),
  view: ([{ models, devices }, { backends }], refresh) => [
    models.filter((model) => model.state === "failed" || model.state === "down").map(problem),
    card("Models", "one that is unloaded loads when it is asked for", table(modelColumns(backends, refresh), models, "The settings name no model.", (model) => model.name)),
    devices.length > 0 && card("Devices", null, table(DEVICE_COLUMNS, devices, "", (device) => device.name)),
  ],
};

function problem(model) {
  const [cause, ...log] = (model.engines.find((engine) => engine.error)?.error ?? "Nothing runs it.").split("\n");
  return h("p.notice.bad", { "data-key": `problem ${model.name}` }, h("b", `${model.name} is down. `), cause.replace(/ The end of .*:$/, ""), log.length > 0 && ` Its log ends: ${log.at(-1).trim()}`);
}

// An engine can be loaded and still fail its jobs.
const failing = (model, backends) =>
  backends.some((each) => each.state === "failing" && each.models.includes(model.name)) && [" ", pageLink("backends", {}, badge("failing", "bad"))];

// A line for each of the model's engines that is on a device.
function each(cell) {
  return (model) => {
    const placed = model.engines.filter((engine) => engine.device);
    return placed.length ? placed.map((engine) => h("div", cell(engine, placed.length))) : muted("–");
  };
}

const modelColumns = (backends, refresh) => [
  ["Model", (model) => name(model.name)],
  ["State", (model) => [badge(model.state, TONES[model.state]), model.pinned && [" ", badge("pinned")], failing(model, backends)]],
  ["Device", each((engine, places) => [name(engine.device), places > 1 && muted(` ${engine.state}`)])],
  ["#Memory", each((engine) => gigabytes(engine.memory_gb))],
  ["#Load time", each((engine) => duration(engine.load_seconds))],
  ["#Loads", each((engine) => count(engine.loads))],
  ["#Running", (model) => count(model.engines.reduce((sum, engine) => sum + engine.running, 0))],
  ["", (model) => h("div.toolbar.end.actions", actions(model, refresh))],
];

const DEVICE_COLUMNS = [
  ["Device", (device) => name(device.name)],
  ["State", (device) => (device.up ? badge("up", "good") : badge("not in use"))],
  ["#Memory in use", ({ name, used_gb, memory_gb }) => [`${gigabytes(used_gb)} / ${gigabytes(memory_gb)}`, bar(used_gb, memory_gb, `Memory in use on ${name}`)]],
  ["Holds", (device) => (device.models.length ? name(device.models.join(", ")) : muted("nothing"))],
];

function actions(model, refresh) {
  const send = (verb) => change("POST", `models/${encodeURIComponent(model.name)}/${verb}`).then(refresh);
  const button = (label, act) => action(label, model.name, act);
  const now = (verb) => () => send(verb).catch((error) => toast(error.message, "bad"));
  const effect = `Replies that ${model.name} is writing are paused or finished first. The next request for it loads it again.`;
  const unload = () => dialog("Unload this model?", h("p", effect), { verb: "Unload", act: () => send("unload") });
  const isIn = model.state === "loaded" || model.state === "loading";
  return [
    // The key keeps its arrival from turning the button that has the focus into another.
    model.engines.some((engine) => engine.log || engine.error) && h("span", { "data-key": "log" }, button("Log", () => showLog(model))),
    mayChange() &&
      model.engines.some((engine) => engine.device) && [
        model.pinned ? button("Unpin", now("unpin")) : button("Pin", now("pin")),
        isIn ? button("Unload", unload) : button("Load", now("load")),
      ],
  ];
}

function showLog(model) {
  const told = model.engines.filter((engine) => engine.log || engine.error);
  const part = (engine) => [engine.device && h("p.muted", `On ${engine.device}`), h("pre.wrapped", { tabindex: 0 }, engine.error ?? engine.log)];
  dialog(`The end of ${model.name}'s log`, told.map(part), { verb: "Close", wide: true });
  for (const log of document.querySelectorAll("dialog pre")) log.scrollTop = log.scrollHeight;
}
