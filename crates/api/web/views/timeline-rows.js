// Arranges series as rows: a lane for each alert rule and event series, then a panel for each quantity.

/** @import { Painter } from "../charts/canvas.js" */
/** @import { TooltipEntry } from "../charts/tooltip.js" */
/** @import { Child } from "../lib/dom.js" */
/** @import { Alert, Interval, Range, PlottedSeries } from "../lib/types.js" */

import { computeExtent } from "../charts/axes.js";
import { createLanePainter, createPanelPainter } from "../charts/plots.js";
import { renderSwatch } from "../charts/tooltip.js";
import { now } from "../lib/api.js";
import { formatName, formatQuantity, formatShortName } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import {
  formatCount,
  formatDuration,
  formatExact,
  formatNumber,
  formatPercent,
  TIME_FORMATS,
} from "../lib/format.js";
import { findInterval } from "../lib/plot-data.js";

/**
 * @typedef {object} Row
 * @property {"lane" | "panel"} kind
 * @property {Child[]} label
 * @property {string} description
 * @property {(range: Range) => Painter} painter
 * @property {(time: number, tolerance: number) => TooltipEntry[]} read
 */

const PALETTE_SIZE = 8;
/** @type {Record<string, string>} */
const EVENT_STATE_LABELS = { open: "still on", lost: "its end was not seen" };

/**
 * @param {Alert} alert
 * @returns {Interval}
 */
function convertAlert({ start, end, message }) {
  return { from: start, to: end ?? now(), value: 1, state: message };
}

/**
 * @param {string} rule
 * @param {Alert[]} alerts
 * @returns {Row}
 */
function createAlertRow(rule, alerts) {
  const intervals = alerts.map(convertAlert);
  return {
    kind: "lane",
    label: [h("span", { class: "bad", title: rule }, renderSwatch("bad"), `Alert: ${rule}`)],
    description: `${rule}: ${formatCount(alerts.length, "alert")}`,
    painter: (range) => createLanePainter({ intervals, gaps: [] }, "bad", range),
    read(time, tolerance) {
      const interval = findInterval(intervals, time, tolerance);
      return interval
        ? [
            {
              name: rule,
              value: formatDuration(interval.to - interval.from),
              detail: interval.state,
              color: "bad",
            },
          ]
        : [];
    },
  };
}

/**
 * @param {PlottedSeries} plotted
 * @param {string} name
 * @returns {Row}
 */
function createEventRow(plotted, name) {
  const { series, intervals, step } = plotted;
  const eventCount = intervals.reduce((sum, { count = 1 }) => sum + count, 0);
  return {
    kind: "lane",
    label: [h("span", { title: series.name }, renderSwatch("event"), name)],
    description: `${name}: ${formatCount(eventCount, "event")}`,
    painter: (range) => createLanePainter(plotted, "event", range),
    read(time, tolerance) {
      const interval = findInterval(intervals, time, tolerance);
      if (!interval) return [];
      const value = step
        ? formatCount(interval.count ?? 0, "event")
        : formatDuration(interval.to - interval.from);
      const detail = step
        ? `on for ${formatPercent(interval.value)} of ${formatDuration(step)}`
        : EVENT_STATE_LABELS[interval.state ?? ""];
      return [{ name, value, detail, color: "event" }];
    },
  };
}

/**
 * @param {PlottedSeries} plotted
 * @param {number} time
 */
function describeStreamValue({ series, intervals, step }, time) {
  const interval = findInterval(intervals, time);
  if (!interval) return { value: "no data" };
  const { from, value, min = value, max = value, count, coverage = 1 } = interval;
  if (!step)
    return {
      value: `${formatExact(value)} ${series.unit}`,
      detail: count ? `at ${TIME_FORMATS.milli.format(from)}` : "held",
    };
  const rangeText = count
    ? `${formatNumber(min)} to ${formatNumber(max)}, ${formatCount(count, "sample")}`
    : "held";
  const coverageText = coverage < 0.995 ? `, ${formatPercent(coverage)} watched` : "";
  return { value: `${formatNumber(value)} ${series.unit}`, detail: rangeText + coverageText };
}

/**
 * @param {{ plotted: PlottedSeries, color: string, name: string }[]} lines Series with the same metric and unit.
 * @param {Alert[]} alerts
 * @returns {Row}
 */
function createStreamRow(lines, alerts) {
  const title = formatQuantity(lines[0].plotted.series);
  const step = Math.max(...lines.map(({ plotted }) => plotted.step));
  const values = lines.flatMap(({ plotted }) =>
    plotted.intervals.flatMap(({ value, min, max }) => [value, min, max]),
  );
  const { low, high } = computeExtent(values);
  const panelAlerts = alerts.filter(({ subject }) =>
    lines.some(({ plotted }) => plotted.series.name === subject),
  );
  return {
    kind: "panel",
    label: [
      h("h3", {}, title),
      ...lines.map(({ plotted, color, name }) =>
        h("span", { title: plotted.series.name }, renderSwatch(color), name),
      ),
      values.length > 0 &&
        h("small", {}, step ? `Mean and range per ${formatDuration(step)}` : "Every sample"),
    ],
    description: `${title}: ${values.length > 0 ? `from ${formatNumber(low)} to ${formatNumber(high)}` : "no readings"}`,
    painter: (range) => createPanelPainter(lines, panelAlerts.map(convertAlert), range),
    read: (time) =>
      lines.map(({ plotted, color }) => ({
        name: formatShortName(plotted.series),
        color: color,
        ...describeStreamValue(plotted, time),
      })),
  };
}

/**
 * @param {PlottedSeries[]} plottedSeries
 * @param {Alert[]} allAlerts Only alerts on these series, or on a source of their sites, are shown.
 * @returns {Row[]}
 */
export function createTimelineRows(plottedSeries, allAlerts) {
  const names = new Set(plottedSeries.map(({ series }) => series.name));
  const sites = new Set(plottedSeries.map(({ series }) => series.site));
  const alerts = allAlerts.filter(({ subject }) => {
    const parts = subject.split("/");
    return names.has(subject) || (parts.length === 2 && sites.has(parts[0]));
  });
  const formatSitePrefix = (/** @type {PlottedSeries} */ { series }) =>
    sites.size > 1 ? `${series.site} · ` : "";
  const { stream = [], event = [] } = Object.groupBy(plottedSeries, ({ series }) => series.kind);
  const panels = [];
  let color = 0;
  for (const members of Map.groupBy(stream, ({ series }) => formatQuantity(series)).values()) {
    const lines = members.map((plotted) => ({
      plotted,
      color: `series-${color++ % PALETTE_SIZE}`,
      name: formatSitePrefix(plotted) + formatName(plotted.series.device),
    }));
    while (lines.length > 0) panels.push(createStreamRow(lines.splice(0, PALETTE_SIZE), alerts));
  }
  return [
    ...[...Map.groupBy(alerts, ({ rule }) => rule)].map(([rule, ruleAlerts]) =>
      createAlertRow(rule, ruleAlerts),
    ),
    ...event.map((plotted) =>
      createEventRow(plotted, formatSitePrefix(plotted) + formatShortName(plotted.series)),
    ),
    ...panels,
  ];
}
