/** `enumWord("TURN_STATUS_QUEUED", "TURN_STATUS")` is `queued`. */
export const enumWord = (name: string | undefined, prefix: string) =>
  (name ?? "").replace(`${prefix}_`, "").replaceAll("_", " ").toLowerCase();

export const capitalised = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);

/** The server words its messages for a terminal: in lower case, with no full stop. */
export const sentence = (text: string) => capitalised(text) + (!text || /[.!?]$/.test(text) ? "" : ".");

export const count = (amount: number | string, noun: string) =>
  `${Number(amount).toLocaleString("en")} ${noun}${Number(amount) === 1 ? "" : "s"}`;

export function duration(ms: number): string {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3_600_000 ? `${(ms / 60_000).toFixed(1)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

export function ago(time: string): string {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** A length of time, rounded to one unit, such as `90 minutes` or `30 days`. */
export function period(seconds: number): string {
  const units = { day: 86_400, hour: 3600, minute: 60 };
  const [unit, size] = Object.entries(units).find(([, size]) => seconds === size || seconds >= 2 * size) ?? [
    "second",
    1,
  ];
  return count(Math.round(seconds / size), unit);
}

/** Text as it is, and anything else as indented JSON. */
export const asText = (value: unknown) =>
  typeof value === "string" ? value : JSON.stringify(value, null, 2);

/** A cost, in the currency of the config's prices, which has no name here. */
export const money = (cost: number) =>
  cost.toLocaleString("en", cost < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 });

/** Marks a figure that rests on an estimate. */
export const roughly = (figure: string, estimated?: boolean) => (estimated ? `about ${figure}` : figure);

// Making a format takes far longer than using one, and a chat has a time on each message.
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const DATE_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** All are in the reader's time zone. */
export const timeOfDay = (time: string) => CLOCK.format(new Date(time));
export const dateAndTime = (time: string) => DATE_AND_TIME.format(new Date(time));
export const moment = (time: string) => MOMENT.format(new Date(time));
