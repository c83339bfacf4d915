// Scales and tick positions.

/** @import { Range } from "../lib/types.js" */

import { TIME_FORMATS } from "../lib/format.js";
import { clamp, DAY, getUtcOffset, HOUR, MINUTE, SECOND, YEAR } from "../lib/time.js";
import { getThemeColor } from "./canvas.js";

/** The width of the value axis in pixels. It is fixed, so that all plots share one time axis. */
export const AXIS_WIDTH = 52;

const MONTH = YEAR / 12;
const TICK_STEPS = [
  [1, 2, 5, 10, 20, 50, 100, 200, 500],
  [1, 2, 5, 10, 15, 30].map((count) => count * SECOND),
  [1, 2, 5, 10, 15, 30].map((count) => count * MINUTE),
  [1, 2, 3, 6, 12].map((count) => count * HOUR),
  [1, 2, 4, 7, 14].map((count) => count * DAY),
  [1, 2, 3, 6, 12, 24, 60, 120].map((count) => count * MONTH),
].flat();

/**
 * Returns the function from a time to its x coordinate. Times outside the range are clamped.
 * @param {Range} range
 * @param {number} width
 * @returns {(time: number) => number}
 */
export function createTimeScale({ from, to }, width) {
  return (time) => AXIS_WIDTH + clamp((time - from) / (to - from), 0, 1) * (width - AXIS_WIDTH);
}

/**
 * Returns the multiples of `step` in the browser's time zone, where a day may not have 24 hours.
 * @param {Range} range
 * @param {number} step
 */
function computeTickTimes({ from, to }, step) {
  const times = [];
  if (step < DAY) {
    const increment = Math.min(step, 15 * MINUTE);
    for (let time = Math.ceil(from / increment) * increment; time <= to; time += increment) {
      if ((time + getUtcOffset(time)) % step === 0) times.push(time);
    }
    return times;
  }
  const startDate = new Date(from);
  const year = startDate.getFullYear();
  const month = startDate.getMonth();
  const days = step / DAY;
  for (let index = 0; ; index++) {
    const date = step < MONTH ? new Date(year, month, 1 + index) : new Date(year, month + index);
    if (date.getTime() > to) return times;
    // Counting days from a Monday puts weekly ticks on Mondays.
    const day = Math.round((date.getTime() + getUtcOffset(date.getTime())) / DAY) + 3;
    const isRound =
      step < MONTH ? day % days === 0 : (year * 12 + month + index) % Math.round(step / MONTH) === 0;
    if (isRound && date.getTime() >= from) times.push(date.getTime());
  }
}

/**
 * @param {number} time
 * @param {number} step
 */
function selectTickFormat(time, step) {
  if (step >= MONTH) return new Date(time).getMonth() === 0 ? TIME_FORMATS.year : TIME_FORMATS.month;
  if (step >= DAY || (time + getUtcOffset(time)) % DAY === 0) return TIME_FORMATS.day;
  if (step >= MINUTE) return TIME_FORMATS.minute;
  return step >= SECOND ? TIME_FORMATS.second : TIME_FORMATS.milli;
}

/**
 * @param {Range} range
 * @param {number} width
 */
export function computeTimeTicks(range, width) {
  const msPerPixel = (range.to - range.from) / Math.max(width - AXIS_WIDTH, 1);
  const step =
    TICK_STEPS.find((candidate) => candidate / msPerPixel >= (candidate < SECOND ? 104 : 68)) ?? 20 * YEAR;
  const x = createTimeScale(range, width);
  return computeTickTimes(range, step).map((time) => ({
    x: x(time),
    label: selectTickFormat(time, step).format(time),
  }));
}

/**
 * @param {Range} range
 * @returns {import("./canvas.js").Painter}
 */
export function createTimeAxisPainter(range) {
  return (context, width, height) => {
    context.fillStyle = getThemeColor("faint");
    context.textAlign = "center";
    for (const { x, label } of computeTimeTicks(range, width)) {
      if (x + context.measureText(label).width / 2 <= width) context.fillText(label, x, height / 2);
    }
  };
}

/**
 * Returns the minimum and maximum of `values`, with a margin if they are equal.
 * @param {(number | null | undefined)[]} values
 */
export function computeExtent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (typeof value === "number") [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) return { low: 0, high: 1 };
  // Means of a constant series differ by rounding errors, which must not fill the axis.
  const magnitude = Math.max(Math.abs(low), Math.abs(high));
  const margin = high - low > magnitude * 1e-10 ? 0 : magnitude / 100 || 1;
  return { low: low - margin, high: high + margin };
}

/**
 * @param {number} low
 * @param {number} high
 * @param {number} maxTickCount
 */
export function computeValueTicks(low, high, maxTickCount) {
  const minStep = (high - low) / maxTickCount;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= minStep) ?? 10);
  const firstIndex = Math.ceil(low / step);
  const length = Math.floor(high / step) - firstIndex + 1 || 0;
  return Array.from({ length }, (_, index) => Number(((firstIndex + index) * step).toPrecision(13)));
}
