// Numbers, times and names as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const relative = new Intl.RelativeTimeFormat("en", { numeric: "auto", style: "short" });

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
];

/** @param {number} value */
export const number = (value) => (value < 100_000 ? value.toLocaleString("en") : compact.format(value));

/**
 * @param {number} amount
 * @param {string} thing
 */
export const count = (amount, thing) => `${number(amount)} ${thing}${amount === 1 ? "" : "s"}`;

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${ms < 10 ? Number(ms.toFixed(1)) : Math.round(ms)} ms`;
  const [unit, size] = UNITS.find(([, size]) => ms >= 2000 * size) ?? [];
  return unit && size ? count(Math.round(ms / 1000 / size), unit) : `${Number((ms / 1000).toFixed(1))} s`;
}

/**
 * `Date.parse` would drop the microseconds, and many calls take less than a millisecond.
 * @param {string} time
 */
export const toMs = (time) => Date.parse(time) + Number(`0.${/\.\d{3}(\d+)/.exec(time)?.[1] ?? 0}`);

/** @param {{created_at: string, finished_at?: string | null}} work */
export const elapsed = (work) => (work.finished_at ? toMs(work.finished_at) - toMs(work.created_at) : undefined);

/** @param {string} time */
export function fromNow(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit && size ? relative.format(Math.round(seconds / size), unit) : seconds > 1 ? "in a moment" : "just now";
}

/** @param {string} word */
export const spaced = (word) => word.replaceAll("_", " ");

/** @param {string} text */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string | null | undefined} url */
export const originOf = (url) => URL.parse(url ?? "")?.origin;
