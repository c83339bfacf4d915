// One quantity of many devices against time, and which of them were out of range.

/** @import { Thresholds } from "../charts/heatmap.js" */
/** @import { Query } from "../lib/url.js" */
/** @import { Range, PlottedSeries, View } from "../lib/types.js" */

import { computeExtent, createTimeAxisPainter } from "../charts/axes.js";
import { ChartCanvas } from "../charts/canvas.js";
import { addGestures } from "../charts/gestures.js";
import { createHeatmapPainter, hasThresholds, renderHeatmapLegend } from "../charts/heatmap.js";
import { renderSwatch, showTooltip } from "../charts/tooltip.js";
import { createBoundSelect, createThresholdFields, renderField } from "../controls/fields.js";
import { createFilterControl } from "../controls/filter.js";
import { createRangeControl } from "../controls/range.js";
import { queryEachSeries } from "../lib/api.js";
import { formatName, groupByQuantity } from "../lib/catalog.js";
import {
  createContentContainer,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderNote,
  renderTable,
  renderTile,
} from "../lib/components.js";
import { h, patchContent } from "../lib/dom.js";
import {
  formatCount,
  formatDuration,
  formatExact,
  formatNumber,
  formatPercent,
  formatRange,
  formatTimestamp,
} from "../lib/format.js";
import { convertStreamBins, findInterval } from "../lib/plot-data.js";
import { buildRangeQuery, clamp, DAY, MINUTE, SECOND, TIME_ZONE } from "../lib/time.js";
import { buildLink, getNumberParameter, navigate } from "../lib/url.js";

/** @typedef {{ series: string, bins: number, readings: number | null, coverage: number }} Anomalies */
/** @typedef {PlottedSeries & { anomalies?: Anomalies }} Row */

/** The heat map's budget of cells: more devices get fewer bins each. */
const MAX_CELLS = 64_000;
const MAX_LISTED_DEVICES = 100;
const SORT_ORDERS = [
  ["", "Name"],
  ["outside", "Most out of range"],
  ["mean", "Highest mean"],
];

/** @param {Row} row */
function countAnomalousBins({ anomalies }) {
  return anomalies?.bins ?? 0;
}

/** @param {Row} row */
function computeMean({ intervals }) {
  return intervals.length
    ? intervals.reduce((sum, { value }) => sum + value, 0) / intervals.length
    : -Number.MAX_VALUE;
}

/**
 * Also lists devices with no data, which would otherwise look free of anomalies.
 * @param {Row[]} rows
 * @param {string} binName
 * @param {Query} range
 */
function renderAnomalyList(rows, binName, range) {
  const listedRows = rows.filter((row) => countAnomalousBins(row) > 0 || row.anomalies?.coverage === 0);
  if (listedRows.length === 0) return [renderEmptyState("No reading lay beyond the limits.")];
  listedRows.sort((a, b) => countAnomalousBins(b) - countAnomalousBins(a));
  const tableRows = listedRows
    .slice(0, MAX_LISTED_DEVICES)
    .map(({ series, anomalies }) => [
      h("a", { href: buildLink("timeline", { series: series.name, ...range }) }, formatName(series.device)),
      formatNumber(anomalies?.bins ?? null),
      formatNumber(anomalies?.readings ?? null),
      formatPercent(anomalies?.coverage ?? 0),
    ]);
  return [
    renderTable("Out of range", ["Device", `#${binName}`, "#Readings", "#Watched"], tableRows),
    listedRows.length > MAX_LISTED_DEVICES &&
      renderNote(`These are the worst ${MAX_LISTED_DEVICES} of ${formatNumber(listedRows.length)}.`),
  ];
}

/**
 * @param {Row[]} rows
 * @param {Thresholds} thresholds
 */
function renderSummaryTiles(rows, thresholds) {
  const anomalousCount = rows.filter(countAnomalousBins).length;
  const silentCount = rows.filter(({ intervals }) => intervals.length === 0).length;
  const counts = rows.map(({ anomalies }) => anomalies?.readings ?? null);
  const readingCount = counts.reduce(
    (sum, count) => (sum === null || count === null ? null : sum + count),
    0,
  );
  return [
    renderTile("Devices", formatNumber(rows.length)),
    renderTile(
      "Out of range",
      formatNumber(hasThresholds(thresholds) ? anomalousCount : null),
      anomalousCount > 0 ? "bad" : "plain",
    ),
    renderTile("Readings outside", formatNumber(readingCount)),
    renderTile("No data", formatNumber(silentCount), silentCount > 0 ? "warn" : "plain"),
  ];
}

/** @returns {View} */
export function createFleetView() {
  const filterControl = createFilterControl();
  const rangeControl = createRangeControl(["1h", "6h", "24h", "7d", "30d"], "1h");
  const quantitySelect = createBoundSelect("of");
  const orderSelect = createBoundSelect("order");
  const thresholdInputs = createThresholdFields();
  const heatmapCanvas = new ChartCanvas();
  const axis = new ChartCanvas();
  const anomalyList = createContentContainer();
  const tiles = h("div", { class: "tiles" });
  const legend = h("div", { class: "key" });
  const caption = h("h2");
  const chart = h("div", { class: "heatmap" }, heatmapCanvas, axis);
  /** @type {Range & { span?: string }} */
  let range = rangeControl.sync();
  /** @type {Row[]} */
  let rows = [];

  addGestures(chart, {
    axis,
    range: () => range,
    reset: () => navigate({ from: null, to: null }),
    point(time, point, isClick) {
      const { top, height } = heatmapCanvas.getBoundingClientRect();
      const row = rows[clamp(Math.floor(((point.y - top) / height) * rows.length), 0, rows.length - 1)];
      if (!row) return;
      if (isClick)
        return location.assign(buildLink("timeline", { series: row.series.name, ...buildRangeQuery(range) }));
      const interval = findInterval(row.intervals, time);
      const value = interval ? `${formatNumber(interval.value)} ${row.series.unit}` : "no data";
      const detail = interval?.count
        ? `${formatNumber(interval.min ?? null)} to ${formatNumber(interval.max ?? null)}`
        : undefined;
      showTooltip(point, interval ? formatRange(interval) : formatTimestamp(time), [
        { name: formatName(row.series.device), value, detail },
      ]);
    },
  });

  /** @param {Thresholds} thresholds */
  function draw(thresholds) {
    const { below = -Infinity, above = Infinity } = thresholds;
    const values = rows.flatMap(({ intervals }) => intervals.map(({ value }) => value));
    const scale = computeExtent(values.map((value) => clamp(value, below, above)));
    const unit = rows[0]?.series.unit;
    chart.hidden = rows.length === 0;
    caption.textContent = chart.hidden ? "No stream matches" : formatRange(range);
    heatmapCanvas.style.height = `${Math.min(rows.length * (rows.length > 4 ? 24 : 56), rows.length > 500 ? 1000 : 600)}px`;
    heatmapCanvas.paint(
      `Heat map of ${formatCount(rows.length, "device")}`,
      createHeatmapPainter(rows, range, scale, thresholds),
    );
    axis.paint(`Time, ${formatRange(range)}`, createTimeAxisPainter(range));
    patchContent(tiles, renderSummaryTiles(rows, thresholds));
    patchContent(
      legend,
      values.length > 0 && [
        below > -Infinity && h("span", {}, renderSwatch("cold"), `Below ${formatExact(below)}`),
        renderHeatmapLegend(scale, thresholds, unit),
        above < Infinity && h("span", {}, renderSwatch("hot"), `Above ${formatExact(above)}`),
        h("span", {}, `Mean per ${formatDuration(rows[0].step)}`),
      ],
    );
  }

  const settings = [
    renderField("Quantity", quantitySelect.element),
    renderField("Order", orderSelect.element),
    ...thresholdInputs.elements,
  ];
  return {
    element: h(
      "div",
      {},
      renderHeading("Fleet", filterControl.element, rangeControl.element),
      h("div", { class: "settings" }, settings),
      tiles,
      h(
        "div",
        { class: "fleet" },
        h(
          "section",
          { class: "card" },
          h("div", { class: "bar" }, caption, legend),
          chart,
          renderNote("Drag to zoom, and click a row to open it on the timeline."),
        ),
        renderCard("Out of range", anomalyList),
      ),
    ),
    async refresh(catalog, signal) {
      const requestedRange = rangeControl.sync();
      const groups = new Map(groupByQuantity(catalog));
      const sortOrder = orderSelect.sync(SORT_ORDERS);
      const members = filterControl.apply(
        groups.get(quantitySelect.sync([...groups.keys()].map((name) => [name, name]))) ?? [],
      );
      thresholdInputs.sync();
      const thresholds = { below: getNumberParameter("below"), above: getNumberParameter("above") };
      const rangeQuery = { from: requestedRange.from, to: requestedRange.to, tz: TIME_ZONE };
      const duration = rangeQuery.to - rangeQuery.from;
      const [step, binName] = duration <= 2 * DAY ? ["1m", "Minutes"] : ["1h", "Hours"];
      const points = clamp(Math.round(MAX_CELLS / Math.max(members.length, 1)), 32, 200);
      const [bins, anomalies] = await Promise.all([
        queryEachSeries("bins", members, { ...rangeQuery, points }, signal),
        queryEachSeries(
          "anomalies",
          hasThresholds(thresholds) ? members : [],
          { ...rangeQuery, ...thresholds, step },
          signal,
        ),
      ]);
      range = requestedRange;
      rows = members
        .filter(({ name }) => bins.has(name))
        .map((series) => ({
          ...convertStreamBins(series, bins.get(series.name), rangeQuery),
          anomalies: anomalies.get(series.name),
        }));
      const getSortKey = sortOrder === "mean" ? computeMean : countAnomalousBins;
      if (sortOrder) rows.sort((a, b) => getSortKey(b) - getSortKey(a));
      draw(thresholds);
      if (hasThresholds(thresholds))
        patchContent(anomalyList, renderAnomalyList(rows, binName, buildRangeQuery(range)));
      else patchContent(anomalyList, renderEmptyState("Set a limit to count what lay beyond it."));
      return requestedRange.span ? clamp(duration / points / 2, 10 * SECOND, 5 * MINUTE) : Infinity;
    },
  };
}
