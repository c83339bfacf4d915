// Loads series at the screen's resolution: as bins, or as samples and events where those are few.

/** @import { Bins, EventBins, Events, Interval, Range, Samples, Series, PlottedSeries } from "./types.js" */

import { ApiError, now, queryEachSeries, queryRoute } from "./api.js";
import { TIME_ZONE } from "./time.js";

/** @param {number[]} counts */
function sum(counts) {
  return counts.reduce((total, count) => total + count, 0);
}

/**
 * Returns the range of each bin, clipped to `queryRange`.
 * @param {number[]} starts
 * @param {Range} queryRange
 */
function computeBinRanges(starts, queryRange) {
  return starts.map((start, index) => ({
    from: Math.max(start, queryRange.from),
    to: starts[index + 1] ?? queryRange.to,
  }));
}

/** @param {number[]} starts */
function computeStep(starts) {
  return starts[1] - starts[0] || 1;
}

/** @param {Range[]} ranges Sorted by time. */
function mergeAdjacentRanges(ranges) {
  /** @type {Range[]} */
  const merged = [];
  for (const { from, to } of ranges) {
    const last = merged.at(-1);
    if (last?.to === from) last.to = to;
    else merged.push({ from, to });
  }
  return merged;
}

/**
 * @param {Series} series
 * @param {Bins} bins
 * @param {Range} queryRange
 * @returns {PlottedSeries}
 */
export function convertStreamBins(series, bins, queryRange) {
  /** @type {Interval[]} */
  const intervals = [];
  /** @type {Range[]} */
  const gaps = [];
  computeBinRanges(bins.start, queryRange).forEach(({ from, to }, index) => {
    const value = bins.time_mean[index] ?? bins.mean[index];
    const [min, max] = [bins.min[index] ?? undefined, bins.max[index] ?? undefined];
    const count = bins.count[index];
    const coverage = bins.coverage[index];
    // The last bin may end in the future, which is no outage.
    const hasOutage = coverage < 1 && index < bins.start.length - 1;
    if (value === null || hasOutage) gaps.push({ from, to });
    if (value !== null) intervals.push({ from, to, value, min, max, count, coverage });
  });
  return { series, intervals, gaps: mergeAdjacentRanges(gaps), step: computeStep(bins.start) };
}

/**
 * Each sample holds until the next one, or until a gap begins.
 * @param {Samples} samples
 * @param {number | null} initialValue The value held before the first sample.
 * @param {Range} queryRange
 */
function computeHeldIntervals({ time, value, gaps }, initialValue, queryRange) {
  const starts = time.map((from, index) => ({ from, value: value[index], count: 1 }));
  if (initialValue !== null) starts.unshift({ from: queryRange.from, value: initialValue, count: 0 });
  let gapIndex = 0;
  return starts.map((start, index) => {
    while (gapIndex < gaps.length && gaps[gapIndex].end <= start.from) gapIndex++;
    const end = Math.min(
      starts[index + 1]?.from ?? Math.min(queryRange.to, now()),
      gaps[gapIndex]?.start ?? Infinity,
    );
    return { ...start, to: Math.max(end, start.from) };
  });
}

/**
 * @param {Series[]} streams
 * @param {Range} queryRange
 * @param {number} points
 * @param {AbortSignal} signal
 */
async function loadStreams(streams, queryRange, points, signal) {
  /** @type {Map<string, Bins>} */
  const binsBySeries = await queryEachSeries(
    "bins",
    streams,
    { ...queryRange, points, tz: TIME_ZONE },
    signal,
  );
  const loads = streams.map(async (series) => {
    const bins = binsBySeries.get(series.name);
    if (!bins) return [];
    const plotted = convertStreamBins(series, bins, queryRange);
    const count = sum(bins.count);
    if (bins.error || plotted.intervals.length === 0 || count > points / 2) return plotted;
    /** @type {Samples | undefined} */
    const samples = await queryRoute("samples", { series: series.name, ...queryRange }, signal).catch(
      (error) => {
        if (!(error instanceof ApiError && error.isPermanent)) throw error;
      },
    );
    // Downsampled history has only rollups, so its samples are refused or incomplete.
    if (!samples || samples.time.length < count) return plotted;
    const intervals = computeHeldIntervals(
      samples,
      bins.count[0] === 0 ? bins.time_mean[0] : null,
      queryRange,
    );
    const leadingGap = { from: queryRange.from, to: intervals[0]?.from ?? queryRange.to };
    const gaps = [leadingGap, ...samples.gaps.map(({ start, end }) => ({ from: start, to: end }))];
    return { series, intervals, gaps, step: 0 };
  });
  return (await Promise.all(loads)).flat();
}

/**
 * @param {Series} series
 * @param {EventBins} bins
 * @param {Events | undefined} events
 * @param {Range} queryRange
 * @returns {PlottedSeries}
 */
function convertEvents(series, bins, events, queryRange) {
  const ranges = computeBinRanges(bins.start, queryRange);
  const gaps = mergeAdjacentRanges(ranges.filter((_, index) => bins.watched[index] === 0));
  if (events) {
    const intervals = events.start.map((from, index) => {
      const end = events.end[index];
      const state = events.state[index];
      return { from, to: state === "open" ? Math.max(end, now()) : end, value: 1, state };
    });
    return { series, intervals, gaps, step: 0 };
  }
  const intervals = ranges
    .map((range, index) => ({ ...range, value: bins.share[index] ?? 0, count: bins.count[index] }))
    .filter(({ value, count }) => value > 0 || count > 0);
  return { series, intervals, gaps, step: computeStep(bins.start) };
}

/**
 * @param {Series[]} eventSeries
 * @param {Range} queryRange
 * @param {number} points
 * @param {AbortSignal} signal
 */
async function loadEventSeries(eventSeries, queryRange, points, signal) {
  /** @type {Map<string, EventBins>} */
  const binsBySeries = await queryEachSeries(
    "event-bins",
    eventSeries,
    { ...queryRange, points, tz: TIME_ZONE },
    signal,
  );
  const sparseSeries = eventSeries.filter(
    ({ name }) => sum(binsBySeries.get(name)?.count ?? []) <= points / 2,
  );
  /** @type {Map<string, Events>} */
  const events = await queryEachSeries("events", sparseSeries, queryRange, signal);
  return eventSeries.flatMap((series) => {
    const bins = binsBySeries.get(series.name);
    return bins ? convertEvents(series, bins, events.get(series.name), queryRange) : [];
  });
}

/**
 * @param {Series[]} selectedSeries
 * @param {Range} range
 * @param {number} points The maximum number of bins.
 * @param {AbortSignal} signal
 */
export async function loadPlottedSeries(selectedSeries, { from, to }, points, signal) {
  // The first bin is off-screen, and gives the value held at the start of the range.
  const queryRange = { from: from - Math.ceil((4 * (to - from)) / points), to };
  const { stream = [], event = [] } = Object.groupBy(selectedSeries, ({ kind }) => kind);
  const loads = [
    loadEventSeries(event, queryRange, points, signal),
    loadStreams(stream, queryRange, points, signal),
  ];
  return (await Promise.all(loads)).flat();
}

/**
 * Returns the interval that contains `time`, or else one within `tolerance` of it.
 * @param {Interval[]} intervals
 * @param {number} time
 * @param {number} tolerance
 */
export function findInterval(intervals, time, tolerance = 0) {
  const findWithinMargin = (/** @type {number} */ margin) =>
    intervals.findLast(({ from, to }) => from - margin <= time && time <= to + margin);
  return findWithinMargin(0) ?? findWithinMargin(tolerance);
}
