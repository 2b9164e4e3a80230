// The parts that pages are made of.
import { h, show } from "./dom.js";
import { count } from "./format.js";

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const empty = (text) => h("p.empty", text);
export const muted = (...text) => h("span.muted", ...text);
export const name = (text) => (text ? h("bdi.name", { title: text }, text) : muted("–"));
export const field = (label, input) => h("label", label, input);
export const facts = (...pairs) => h("dl.facts", pairs.map(([term, value]) => [h("dt", term), h("dd", value)]));
export const bar = (value, max, label, tone = "") => h(`progress.${tone}`, { value, max: max || 1, "aria-label": label });

export const card = (title, aside, ...content) =>
  h("section.card.stack", h("div.heading", h("h2", title), typeof aside === "string" ? h("span.muted.small", aside) : aside), content);

export const tile = (label, value, note, tone = "") =>
  h(`dl.card.tile.${tone}`, h("dt", label), h("dd.value", value), h("dd.note", note));

export const options = (values, chosen) =>
  values.map((each) => {
    const [value, label] = Array.isArray(each) ? each : [each, each];
    return h("option", { value, selected: value === chosen }, label);
  });

// A column is [heading, cell(row)]. A heading that starts with # is of numbers, and stands to the right.
// Rows that have a key are records of their own, and on a phone each becomes a block of labelled values.
export function table(columns, rows, whenEmpty, key) {
  if (!rows.length) return empty(whenEmpty);
  const shown = columns.filter(Boolean).map(([heading, cell]) => ({
    label: heading.replace(/^#/, ""),
    side: heading.startsWith("#") ? "number" : "",
    cell,
  }));
  const head = shown.map(({ label, side }) => h(`th.${side}`, { scope: "col" }, label));
  const cells = (row) => shown.map(({ label, side, cell }) => h(`td.${side}`, { "data-label": label || null }, cell(row)));
  const body = rows.map((row) => h("tr", { "data-key": key?.(row) }, cells(row)));
  return h("div.scroll", h(key ? "table.records" : "table", h("thead", h("tr", head)), h("tbody", body)));
}

const PAGE = 50;

// `state.offset` is where the page starts.
export function pager(state, total, refresh) {
  const turn = (label, offset) => {
    const onclick = () => refresh((state.offset = offset));
    return h("button", { disabled: offset < 0 || offset >= total, onclick }, label);
  };
  const place = `${count(Math.min(total, state.offset + 1))}–${count(Math.min(total, state.offset + PAGE))} of ${count(total)}`;
  const turns = [turn("Previous", state.offset - PAGE), turn("Next", state.offset + PAGE)];
  return (total > PAGE || state.offset > 0) && h("div.toolbar.end", muted(place), turns);
}

// Buttons of which one is pressed: the one whose value is `state[property]`.
export function choices(label, values, state, property, refresh) {
  const choose = (value) => (event) => {
    state[property] = value;
    show(event.currentTarget.parentNode, values.map(button));
    refresh();
  };
  const button = ([value, text]) => h("button", { "aria-pressed": String(value === state[property]), onclick: choose(value) }, text);
  return h("div.choices", { role: "group", "aria-label": label }, values.map(button));
}

export function searchBox(label, state, refresh) {
  let timer;
  function oninput({ target }) {
    clearTimeout(timer);
    timer = setTimeout(() => refresh(Object.assign(state, { search: target.value, offset: 0 })), 150);
  }
  return h("input.grow", { type: "search", placeholder: label, "aria-label": label, value: state.search, oninput });
}

export function copyButton(source) {
  async function onclick() {
    getSelection().selectAllChildren(source);
    // Over plain HTTP there is no navigator.clipboard.
    const copied = await (navigator.clipboard?.writeText(source.textContent).then(() => true, () => false) ?? document.execCommand("copy"));
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  const button = h("button.compact", { type: "button", onclick }, "Copy");
  return button;
}

let toastTimer;
export function toast(text, tone = "") {
  const element = Object.assign(document.querySelector("#toast"), { textContent: text, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 5000);
}

// A modal form. It stays open, showing why, for as long as `act` throws. Without `act` it only tells.
export function dialog(title, content, { verb, tone = "", act }) {
  const problem = h("p.notice.bad", { role: "alert", hidden: true });
  const submit = h(`button.primary.${tone}`, verb);
  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await act?.(new FormData(event.target));
      element.close();
    } catch (error) {
      Object.assign(problem, { hidden: false, textContent: error.message });
      submit.disabled = false;
    }
  }
  const back = act && h("button", { type: "button", onclick: () => element.close() }, "Back");
  const form = h("form.stack", { onsubmit }, h("h2", title), content, problem, h("div.toolbar.end", back, submit));
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, form);
  document.body.append(element);
  element.showModal();
}
