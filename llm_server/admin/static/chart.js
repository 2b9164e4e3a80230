// A small time chart. The pointer or the arrow keys pick a point, whose values the legend then shows.
import { h, show } from "./dom.js";

const HEIGHT = 100;
const picked = new Map(); // by title, so that a pick outlasts a refresh

// lines: [{field, label, tone, summary}]. Without a pick, the legend shows each line's summary.
export function chart(spec) {
  const { title, points, lines, format, when, least = 1, bars = false } = spec;
  const stacked = (point) => lines.reduce((sum, line) => (bars ? sum + point[line.field] : Math.max(sum, point[line.field] ?? 0)), 0);
  const highest = Math.max(least, ...points.map(stacked));
  const top = spec.exact && highest <= least * 1.05 ? least : roundUp(highest);
  const y = (value) => (HEIGHT * (1 - Math.min(1, value / top))).toFixed(1);
  const index = picked.get(title);
  const point = points[index];

  function pick(event, at) {
    picked.set(title, at == null ? undefined : Math.max(0, Math.min(points.length - 1, at)));
    show(event.currentTarget.closest("figure"), [...chart(spec).childNodes]);
  }
  const attributes = {
    viewBox: `0 0 ${points.length} ${HEIGHT}`,
    preserveAspectRatio: "none",
    tabindex: 0,
    role: "img",
    "aria-label": `${title}. The arrow keys pick a time.`,
    onpointermove(event) {
      const box = event.currentTarget.getBoundingClientRect();
      pick(event, Math.floor(((event.clientX - box.left) / box.width) * points.length));
    },
    onkeydown(event) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) pick(event, (index ?? points.length) + step);
    },
    onpointerleave: pick,
    onblur: pick,
  };
  const key = (line) => h(`span.${line.tone ?? ""}`, `${line.label} `, h("b", point ? format(point[line.field]) : line.summary));
  return h(
    "figure.card.stack.chart",
    h("figcaption.heading", h("h3", title), h("div.legend", lines.map(key))),
    h(
      "div.plot",
      h("div.levels", h("span", format(top)), h("span", "0")),
      h(
        "svg",
        attributes,
        h("path.rules", { d: [0, HEIGHT / 2, HEIGHT].map((level) => `M0 ${level}H${points.length}`).join("") }),
        bars ? columns(points, lines, y) : lines.map((line) => curve(points, line, y)),
        h("path.cursor", { d: point ? `M${index + 0.5} 0V${HEIGHT}` : "" }),
      ),
      h("div.times", h("span", when(points[0].at)), h("b", point && when(point.at)), h("span", when(points.at(-1).at))),
    ),
  );
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

// A step with no value breaks the line, and a value with no neighbour is a dot.
function curve(points, { field, tone = "" }, y) {
  const runs = [];
  points.forEach((point, index) => {
    if (point[field] == null) return;
    if (points[index - 1]?.[field] == null) runs.push([]);
    runs.at(-1).push([index + 0.5, y(point[field])]);
  });
  const path = (run) => `M${run.join("L")}`;
  return [
    h(`path.area.${tone}`, { d: runs.map((run) => `${path(run)}V${HEIGHT}H${run[0][0]}Z`).join("") }),
    h(`path.${tone}`, { d: runs.map(path).join("") }),
    h(`path.dots.${tone}`, { d: runs.map((run) => (run.length > 1 ? "" : `${path(run)}h0`)).join("") }),
  ];
}

function columns(points, lines, y) {
  const floors = points.map(() => 0);
  return lines.map(({ field, tone = "" }) => {
    const column = (point, x) => `M${x + 0.1} ${y(floors[x])}h0.8V${y((floors[x] += point[field]))}h-0.8Z`;
    return h(`path.bars.${tone}`, { d: points.map((point, x) => (point[field] ? column(point, x) : "")).join("") });
  });
}
