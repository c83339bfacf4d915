// Durations, and the time range in the URL.

/** @import { Range } from "./types.js" */

import { now } from "./api.js";
import { getNumberParameter, getParameters, navigate } from "./url.js";

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
export const YEAR = 365 * DAY;
export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** @type {Record<string, number>} */
const DURATION_UNITS = { s: SECOND, m: MINUTE, h: HOUR, d: DAY, y: YEAR };
const MIN_RANGE_MS = 20;
const MAX_RANGE_MS = 50 * YEAR;
const MAX_TIMESTAMP = Date.UTC(2200, 0);

/**
 * @param {number} value
 * @param {number} min
 * @param {number} max
 */
export function clamp(value, min, max) {
  return Math.min(Math.max(value, min), max);
}

/** @param {string} span Such as `20m`. */
function parseSpan(span) {
  const [, count, unit] = span.match(/^([1-9]\d*)([smhdy])$/) ?? [];
  return Math.min(Number(count) * DURATION_UNITS[unit], MAX_RANGE_MS);
}

/**
 * A live range has a `span` and ends now. A fixed one has only `from` and `to`.
 * @param {string} defaultSpan
 * @returns {Range & { span?: string }}
 */
export function getCurrentRange(defaultSpan) {
  const [from, to] = ["from", "to"].map((name) => Math.round(getNumberParameter(name) ?? Number.NaN));
  if (from < to && from > -MAX_TIMESTAMP && to < MAX_TIMESTAMP) return { from, to };
  const requestedSpan = getParameters().get("span") ?? "";
  const span = parseSpan(requestedSpan) ? requestedSpan : defaultSpan;
  const end = now();
  return { span, from: end - parseSpan(span), to: end };
}

/**
 * Navigates to a fixed range, shifted back if it would end in the future.
 * @param {Range} range
 */
export function navigateToRange({ from, to }) {
  const duration = Math.round(clamp(to - from, MIN_RANGE_MS, MAX_RANGE_MS));
  const end = Math.round(Math.min((from + to + duration) / 2, now()));
  navigate({ span: null, from: end - duration, to: end });
}

/**
 * Returns the URL parameters that carry a range to another view.
 * @param {Range & { span?: string }} range
 */
export function buildRangeQuery({ span, from, to }) {
  return span ? { span } : { from, to };
}

/**
 * Returns the offset of the browser's time zone from UTC at `time`, in milliseconds.
 * @param {number} time
 */
export function getUtcOffset(time) {
  return -new Date(time).getTimezoneOffset() * MINUTE;
}

/**
 * Formats `time` in the browser's time zone, as `2026-03-21T12:16:44`.
 * @param {number} time
 */
export function formatLocalTime(time) {
  return new Date(time + getUtcOffset(time)).toISOString().slice(0, 19);
}
