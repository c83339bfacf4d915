// Formats numbers and times in the browser's locale and time zone.

/** @import { Range } from "./types.js" */

import { now } from "./api.js";
import { DAY, HOUR, MINUTE, SECOND, YEAR } from "./time.js";

const roundedFormat = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 4 });
const integerFormat = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const preciseFormat = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 15 });

/**
 * Rounds `value` to four significant digits, or to an integer from 1,000 up.
 * @param {number | null} value
 */
export function formatNumber(value) {
  if (value === null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e12 || (magnitude > 0 && magnitude < 1e-4)) return value.toExponential(2);
  return (magnitude >= 1000 ? integerFormat : roundedFormat).format(value || 0);
}

/**
 * Formats `value` with up to 15 significant digits.
 * @param {number} value
 */
export function formatExact(value) {
  return String(value).includes("e") ? String(value) : preciseFormat.format(value || 0);
}

/**
 * Never rounds to 0% or 100%: those mean that `fraction` is 0 or 1.
 * @param {number} fraction
 */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.01) return "<1%";
  return `${fraction < 1 - 1e-9 ? Math.min(Math.round(fraction * 100), 99) : 100}%`;
}

/**
 * @param {number} count
 * @param {string} singular
 * @param {string} plural
 */
export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}

/** @param {number} count */
export function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${formatNumber(Number((count / 1000 ** power).toPrecision(3)))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} durationMs */
export function formatDuration(durationMs) {
  /** @param {number} unit */
  const convertToUnit = (unit) => Number((durationMs / unit).toFixed(durationMs < 10 * unit ? 1 : 0));
  if (durationMs >= YEAR) return formatCount(convertToUnit(YEAR), "year");
  if (durationMs >= DAY) return formatCount(convertToUnit(DAY), "day");
  if (durationMs >= HOUR) return `${formatNumber(convertToUnit(HOUR))} h`;
  if (durationMs >= MINUTE) return `${formatNumber(convertToUnit(MINUTE))} min`;
  return durationMs >= SECOND ? `${formatNumber(convertToUnit(SECOND))} s` : `${Math.round(durationMs)} ms`;
}

/** @param {number | null} time */
export function formatAge(time) {
  if (time === null) return "never";
  const age = now() - time;
  if (age < -MINUTE) return `${formatDuration(-age)} ahead`;
  const unit = [DAY, HOUR, MINUTE].find((unitMs) => age >= unitMs) ?? SECOND;
  return age < 5 * SECOND ? "just now" : `${formatDuration(age - (age % unit))} ago`;
}

/** @param {Intl.DateTimeFormatOptions} options */
function createDateFormat(options) {
  return new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
}

/** @type {Record<string, Intl.DateTimeFormatOptions>} */
const DATE_FORMAT_OPTIONS = {
  day: { month: "short", day: "numeric" },
  minute: { hour: "2-digit", minute: "2-digit" },
  second: { hour: "2-digit", minute: "2-digit", second: "2-digit" },
  milli: { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 },
};

export const TIME_FORMATS = {
  year: createDateFormat({ year: "numeric" }),
  month: createDateFormat({ month: "short" }),
  day: createDateFormat(DATE_FORMAT_OPTIONS.day),
  minute: createDateFormat(DATE_FORMAT_OPTIONS.minute),
  second: createDateFormat(DATE_FORMAT_OPTIONS.second),
  milli: createDateFormat(DATE_FORMAT_OPTIONS.milli),
};

const DATE_TIME_FORMATS = [
  DATE_FORMAT_OPTIONS.milli,
  DATE_FORMAT_OPTIONS.second,
  DATE_FORMAT_OPTIONS.minute,
  {},
].map((options) => createDateFormat({ year: "numeric", ...DATE_FORMAT_OPTIONS.day, ...options }));

/** @param {number} precision */
function selectDateTimeFormat(precision) {
  return DATE_TIME_FORMATS[[SECOND, MINUTE, DAY].filter((unitMs) => precision >= unitMs).length];
}

/**
 * @param {number} time
 * @param {number} precision The resolution to show, in milliseconds.
 */
export function formatTimestamp(time, precision = SECOND) {
  return selectDateTimeFormat(precision).format(time);
}

/** @param {Range} range */
export function formatRange({ from, to }) {
  return selectDateTimeFormat((to - from) / 10).formatRange(from, to);
}
