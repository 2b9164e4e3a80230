// Figures as people read them. A figure that is not known is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const digits = (value) => Number(value.toPrecision(value < 1 ? 2 : 3)).toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = known((value) => value.toLocaleString("en"));
export const rough = known((value) => (value >= 1000 ? compact.format(value) : digits(value)));
export const percent = known((share) => `${digits(share * 100)}%`);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = known((seconds) => {
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600)} h`;
});

export const bytes = known((size) => {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${digits(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

const clock = (options) => {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return known((seconds) => format.format(seconds * 1000));
};
export const time = clock({ timeStyle: "medium" });
export const minute = clock({ timeStyle: "short" });
export const date = clock({ dateStyle: "medium" });
export const moment = clock({ dateStyle: "medium", timeStyle: "medium" });
export const day = clock({ month: "short", day: "numeric" });
export const dayAndMinute = clock({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
