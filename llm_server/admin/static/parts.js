// The parts that pages are made of.
import { h, show } from "./dom.js";
import { count } from "./format.js";

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const empty = (text) => h("p.empty", text);
export const muted = (...text) => h("span.muted", ...text);
export const name = (text) => (text ? h("bdi.name", text) : muted("–"));
export const field = (label, input) => h("label", label, input);
export const facts = (...pairs) => h("dl.facts", pairs.filter(Boolean).map(([term, value]) => [h("dt", term), h("dd", value)]));
export const bar = (value, max, label, tone = "") => h(`progress.${tone}`, { value, max: max || 1, "aria-label": label });

// A link to a page with these of its filters set.
export const pageLink = (page, filters, ...text) => h("a", { href: `#${page}?${new URLSearchParams(filters)}` }, ...text);

// The first click of a double click often puts another button under the pointer, so the second does nothing.
export const once = (act) => (event) => (event.detail > 1 ? event.preventDefault() : act?.());

// One of many buttons with the same verb. A screen reader also says its target.
export const action = (verb, target, act) => h("button", { "aria-label": `${verb} ${target}`, onclick: once(act) }, verb);

export const card = (title, aside, ...content) =>
  h("section.card.stack", h("div.heading", h("h2", title), typeof aside === "string" ? h("span.muted.small", aside) : aside), content);

export const tile = (label, value, note, tone = "") =>
  h(`dl.card.tile.${tone}`, h("dt", label), h("dd.value", value), h("dd.note", note));

export const options = (values, chosen) =>
  values.map((each) => {
    const [value, label] = Array.isArray(each) ? each : [each, each];
    return h("option", { value, selected: value === chosen }, label);
  });

const [FEW_COLUMNS, MANY_COLUMNS] = [4, 7];

// A column is [heading, cell(row)]. A heading that starts with # is of numbers, and stands to the right.
// Rows that have a key are records of their own. Where there is no room for columns, each record, and each row of
// a table with more than a few columns, becomes a block of labelled values.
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
  const size = shown.length >= MANY_COLUMNS ? "wide" : key ? "medium" : "";
  const kind = key || shown.length > FEW_COLUMNS ? "records" : "";
  return h(`div.table.${size}`, h(`table.${kind}`, h("thead", h("tr", head)), h("tbody", body)));
}

const PAGE = 50;

// `state.offset` is where the page starts.
export function pager(state, total, refresh) {
  if (state.offset > 0 && state.offset >= total) {
    // The list has shrunk, so go to what is now its last page.
    state.offset = Math.max(0, Math.ceil(total / PAGE) - 1) * PAGE;
    queueMicrotask(refresh);
  }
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
    Object.assign(state, { search: target.value, offset: 0 });
    timer = setTimeout(refresh, 150);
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
  toastTimer = setTimeout(() => (element.textContent = ""), tone === "bad" ? 15_000 : 5000);
}

// A modal form. It stays open, showing why, for as long as `act` throws. Without `act` it only tells.
// `explain(form)` gives what the form would change as it stands. Nothing is sent before that has been shown.
export function dialog(title, content, { verb, tone = "", act, explain, wide }) {
  const effect = h("div.stack", { role: "status" });
  const problem = h("p.notice.bad", { role: "alert", hidden: true });
  const submit = h(`button.primary.${tone}`, { onclick: once() }, verb);
  let [busy, asked] = [false, 0];

  // Returns whether there is something to read that was not there before.
  async function showEffect() {
    const [before, turn] = [effect.textContent, ++asked];
    const now = h("div", await explain?.(new FormData(form)));
    const news = now.textContent && now.textContent !== before;
    if (turn === asked) show(effect, [...now.childNodes]);
    return news;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    // A button that is really disabled would lose the focus.
    submit.ariaDisabled = busy = problem.hidden = true;
    try {
      if (!(await showEffect())) {
        await act?.(new FormData(form));
        element.close();
      }
    } catch (error) {
      if (element.open) Object.assign(problem, { hidden: false, textContent: error.message });
      else toast(`${verb} failed. ${error.message}`, "bad");
    }
    submit.ariaDisabled = busy = false;
  }

  const oninput = () => showEffect().catch(() => {}); // sending the form asks again, and shows the error
  const back = act && h("button", { type: "button", onclick: once(() => element.close()) }, "Back");
  const form = h("form.stack", { onsubmit, oninput }, h("h2", title), content, effect, problem, h("div.toolbar.end", back, submit));
  const element = h(wide ? "dialog.wide" : "dialog", { "aria-label": title, onclose: () => element.remove() }, form);
  document.body.append(element);
  element.showModal();
  oninput();
}

// The fields of `chosen` that differ from those of `before`. Sending only these keeps another operator's change.
export function changesTo(before, chosen) {
  const text = (value) => JSON.stringify([value].flat().toSorted());
  return Object.fromEntries(Object.entries(chosen).filter(([name, value]) => text(value) !== text(before[name])));
}

// `fields` has [label, the word for no value] for each field.
export function changeList(before, changes, fields) {
  const item = ([name, value]) => {
    const [label, none] = fields[name];
    const text = (each) => [each].flat().filter(Boolean).join(", ") || none;
    return h("li", `${label}: from `, h("b", text(before[name])), " to ", h("b", text(value)));
  };
  return Object.keys(changes).length > 0 && h("ul", Object.entries(changes).map(item));
}

// Sent with each try of one form that makes a key. If an answer is lost, the next try replaces the key that nobody saw.
export const newAttempt = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function secretDialog(title, telling, secret) {
  const text = h("pre.wrapped", { id: "secret" }, secret);
  dialog(title, [h("p", telling), h("div.snippet", text, copyButton(text))], { verb: "Done" });
}
