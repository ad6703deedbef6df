// Figures as text. Null is unknown, and is never written as 0.

export const UNKNOWN = "unknown";

const whole = new Intl.NumberFormat("en-US");
const tenths = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
});

/** Keeps each number on one line with its unit. */
export const unbroken = (text) => text.replace(/(\d) (?=([MGT]iB|s|min|h|days?)\b)/g, "$1\u00a0");

export const atLeast = (text) => `≥\u00a0${text}`;
export const number = (value) => (value === null ? UNKNOWN : whole.format(value));
export const mib = (value) => (value === null ? UNKNOWN : unbroken(`${number(value)} MiB`));
export const percent = (value) => (value === null ? UNKNOWN : `${value}%`);
export const count = (value, noun) => `${number(value)}\u00a0${noun}${value === 1 ? "" : "s"}`;

/** Rounded, for totals. */
export function size(value) {
  if (value === null || value < 1024) return mib(value);
  if (value < 1024 ** 2) return unbroken(`${tenths.format(value / 1024)} GiB`);
  return unbroken(`${tenths.format(value / 1024 ** 2)} TiB`);
}

export function duration(seconds) {
  if (seconds < 60) return unbroken(`${seconds} s`);
  if (seconds < 2 * 3600) return unbroken(`${Math.floor(seconds / 60)} min`);
  if (seconds < 48 * 3600) return unbroken(`${Math.floor(seconds / 3600)} h`);
  return count(Math.floor(seconds / 86400), "day");
}

export function moment(date) {
  return date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
}
