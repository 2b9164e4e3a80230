// The stretch of time that the overview and the caches show, and the kinds of cache that both name.
import { dayAndMinute, minute, time } from "./format.js";
import { choices } from "./parts.js";

const SPANS = {
  "5m": { button: "5 min", words: "last 5 minutes", when: time },
  hour: { button: "Hour", words: "last hour", when: minute },
  day: { button: "Day", words: "last day", when: dayAndMinute },
  month: { button: "30 days", words: "last 30 days", when: dayAndMinute },
};

export const chosen = { span: "hour" };
export const spanOf = (data) => SPANS[data.span];
export const spanChoices = (refresh) =>
  choices("Period", Object.entries(SPANS).map(([span, { button }]) => [span, button]), chosen, "span", refresh);

export const CACHES = {
  response: "Cached replies",
  shared: "Shared in flight",
  slot: "Prefix in a slot",
  saved: "Saved prompts",
  document: "Documents",
};
