// Paints the rows of a timeline: lanes of events, and panels of streams.

/** @import { Interval, Range, PlottedSeries } from "../lib/types.js" */
/** @import { Painter } from "./canvas.js" */

import { formatExact } from "../lib/format.js";
import { AXIS_WIDTH, computeExtent, computeTimeTicks, computeValueTicks, createTimeScale } from "./axes.js";
import { getThemeColor } from "./canvas.js";

/** @typedef {(value: number) => number} Scale */

const PADDING = 12;
/** The minimum width of an interval in pixels, so that a short one stays visible. */
const MIN_MARK_WIDTH = 1.5;
const PIXELS_PER_DOT = 7;
const compactFormat = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 5 });

/**
 * @template {Range} T
 * @param {T[]} intervals
 * @param {Range} range
 */
function filterVisible(intervals, { from, to }) {
  return intervals.filter((interval) => interval.to >= from && interval.from < to);
}

/**
 * Paints the time grid, over shading for the gaps.
 * @param {Range} range
 * @param {Range[]} gaps
 * @returns {Painter}
 */
function createBackgroundPainter(range, gaps) {
  return (context, width, height) => {
    const x = createTimeScale(range, width);
    context.fillStyle = getThemeColor("gap");
    for (const { from, to } of gaps) context.fillRect(x(from), 0, x(to) - x(from), height);
    context.fillStyle = getThemeColor("grid");
    for (const tick of computeTimeTicks(range, width)) context.fillRect(Math.round(tick.x), 0, 1, height);
  };
}

/**
 * @param {Pick<PlottedSeries, "intervals" | "gaps">} plotted
 * @param {string} color
 * @param {Range} range
 * @returns {Painter}
 */
export function createLanePainter({ intervals, gaps }, color, range) {
  return (context, width, height) => {
    createBackgroundPainter(range, gaps)(context, width, height);
    const x = createTimeScale(range, width);
    context.fillStyle = getThemeColor(color);
    const visible = filterVisible(intervals, range);
    const maxValue = visible.reduce((maximum, { value }) => Math.max(maximum, value), 0) || 1;
    for (const { from, to, value, state } of visible) {
      context.globalAlpha = state === "lost" ? 0.5 : 0.3 + (0.7 * value) / maxValue;
      context.fillRect(x(from), height / 2 - 7, Math.max(x(to) - x(from), MIN_MARK_WIDTH), 14);
    }
  };
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Interval[]} intervals
 * @param {Scale} x
 * @param {Scale} y
 */
function paintBand(context, intervals, x, y) {
  context.beginPath();
  for (const { from, to, value, min = value, max = value } of intervals) {
    const [top, bottom] = [y(Math.max(max, value)), y(Math.min(min, value))];
    context.rect(x(from), top, Math.max(x(to) - x(from), MIN_MARK_WIDTH), bottom - top);
  }
  context.fill();
}

/**
 * Draws a sample as a step, and joins bins of several samples at their centers. A gap breaks the line.
 * @param {CanvasRenderingContext2D} context
 * @param {Interval[]} intervals
 * @param {Scale} x
 * @param {Scale} y
 */
function paintLine(context, intervals, x, y) {
  context.beginPath();
  intervals.forEach(({ from, to, value, count = 0 }, index) => {
    const joinsPrevious = intervals[index - 1]?.to === from;
    const joinsNext = intervals[index + 1]?.from === to;
    if (!joinsPrevious) context.moveTo(x(from), y(value));
    if (count > 1 && joinsPrevious && joinsNext) context.lineTo(x((from + to) / 2), y(value));
    else {
      context.lineTo(x(from), y(value));
      context.lineTo(joinsNext ? x(to) : Math.max(x(to), x(from) + MIN_MARK_WIDTH), y(value));
    }
  });
  context.stroke();
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Interval[]} samples
 * @param {Scale} x
 * @param {Scale} y
 */
function paintDots(context, samples, x, y) {
  for (const { from, value } of samples) {
    context.beginPath();
    context.arc(x(from), y(value), 2.25, 0, 2 * Math.PI);
    context.fill();
  }
}

/**
 * @param {{ plotted: PlottedSeries, color: string }[]} lines
 * @param {Range[]} alerts
 * @param {Range} range
 * @returns {Painter}
 */
export function createPanelPainter(lines, alerts, range) {
  const visible = lines.map(({ plotted }) => filterVisible(plotted.intervals, range));
  const { low, high } = computeExtent(visible.flat().flatMap(({ value, min, max }) => [value, min, max]));
  return (context, width, height) => {
    // With several lines, shading would not show which series has the gap.
    createBackgroundPainter(range, lines.length === 1 ? lines[0].plotted.gaps : [])(context, width, height);
    const x = createTimeScale(range, width);
    /** @type {Scale} */
    const y = (value) => PADDING + ((high - value) / (high - low)) * (height - 2 * PADDING);
    context.beginPath();
    for (const { from, to } of alerts) context.rect(x(from), 0, x(to) - x(from), height);
    context.fillStyle = getThemeColor("bad-wash");
    context.fill();
    context.fillStyle = getThemeColor("faint");
    if (visible.every((intervals) => intervals.length === 0)) {
      context.textAlign = "center";
      return context.fillText("No readings in this range", (AXIS_WIDTH + width) / 2, height / 2);
    }
    context.textAlign = "right";
    const ticks = computeValueTicks(low, high, Math.max(height / 36, 3));
    const isCompact =
      Math.max(-low, high) >= 1e5 && new Set(ticks.map(compactFormat.format)).size === ticks.length;
    for (const tick of ticks) {
      context.fillStyle = getThemeColor("faint");
      context.fillText(
        isCompact ? compactFormat.format(tick) : formatExact(tick),
        AXIS_WIDTH - 8,
        y(tick),
        AXIS_WIDTH - 10,
      );
      context.fillStyle = getThemeColor("grid");
      context.fillRect(AXIS_WIDTH, Math.round(y(tick)), width, 1);
    }
    Object.assign(context, { lineWidth: 1.4, lineJoin: "round" });
    lines.forEach(({ plotted, color }, index) => {
      const intervals = visible[index];
      context.fillStyle = context.strokeStyle = getThemeColor(color);
      context.globalAlpha = lines.length === 1 ? 0.4 : 0.25;
      if (plotted.step > 0) paintBand(context, intervals, x, y);
      context.globalAlpha = 1;
      paintLine(context, intervals, x, y);
      if (plotted.step > 0 || intervals.length * PIXELS_PER_DOT > width) return;
      const samples = intervals.filter(({ from, count }) => count === 1 && from >= range.from);
      paintDots(context, samples, x, y);
    });
  };
}
