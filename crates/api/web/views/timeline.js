// Any series on one shared time axis.

/** @import { Alert, Range, PlottedSeries, View } from "../lib/types.js" */

import { AXIS_WIDTH, createTimeAxisPainter } from "../charts/axes.js";
import { ChartCanvas } from "../charts/canvas.js";
import { addGestures, panRange, zoomRange } from "../charts/gestures.js";
import { showTooltip } from "../charts/tooltip.js";
import { createButton } from "../controls/fields.js";
import { createSeriesPicker } from "../controls/picker.js";
import { createRangeControl } from "../controls/range.js";
import { queryRoute } from "../lib/api.js";
import { renderEmptyState, renderHeading, renderLoading, renderNote } from "../lib/components.js";
import { downloadCsv } from "../lib/csv.js";
import { h, patchContent } from "../lib/dom.js";
import { formatRange, formatTimestamp } from "../lib/format.js";
import { loadPlottedSeries } from "../lib/plot-data.js";
import { clamp, MINUTE, SECOND, TIME_ZONE } from "../lib/time.js";
import { navigate } from "../lib/url.js";
import { createTimelineRows } from "./timeline-rows.js";

const MAX_SERIES = 40;
/** With more entries than this, the tooltip shows only the row under the pointer. */
const MAX_TOOLTIP_ENTRIES = 8;

/** @returns {View} */
export function createTimelineView() {
  const rangeControl = createRangeControl(["5m", "1h", "6h", "24h", "7d", "30d", "1y"], "1h");
  const seriesPicker = createSeriesPicker(MAX_SERIES);
  const rowContainer = h("div", {}, renderLoading());
  const axis = new ChartCanvas();
  const caption = h("h2");
  const warnings = renderNote();
  const chart = h(
    "div",
    {},
    rowContainer,
    h("div", { class: "row axis" }, h("div", { class: "label" }, TIME_ZONE), axis),
  );
  /** @type {Range} */
  let range = rangeControl.sync();
  /** @type {PlottedSeries[]} */
  let plottedSeries = [];
  /** @type {ReturnType<typeof createTimelineRows>} */
  let rows = [];

  /** Rows are reused, so that a refresh disturbs neither the pointer nor the scroll position. */
  function draw() {
    caption.textContent = formatRange(range);
    axis.paint(`Time, ${formatRange(range)}`, createTimeAxisPainter(range));
    if (rows.length === 0) return;
    for (const [index, child] of [...rowContainer.children].entries()) {
      if (index >= rows.length || !child.matches(".row")) child.remove();
    }
    rowContainer.style.setProperty("--panels", String(rows.filter(({ kind }) => kind === "panel").length));
    rowContainer.style.setProperty("--lanes", String(rows.filter(({ kind }) => kind === "lane").length));
    rows.forEach((row, index) => {
      const element =
        rowContainer.children[index] ??
        rowContainer.appendChild(h("div", {}, h("div", { class: "label" }), new ChartCanvas()));
      const [label, canvas] = element.children;
      element.className = `row ${row.kind}`;
      patchContent(label, row.label);
      if (canvas instanceof ChartCanvas) canvas.paint(row.description, row.painter(range));
    });
  }

  addGestures(chart, {
    axis,
    range: () => range,
    reset: () => navigate({ from: null, to: null }),
    point(time, point) {
      const msPerPixel = (range.to - range.from) / (axis.clientWidth - AXIS_WIDTH);
      const entriesByRow = rows.map((row) => row.read(time, 2 * msPerPixel));
      const hoveredIndex = [...rowContainer.children].findIndex(
        (row) => row.getBoundingClientRect().bottom >= point.y,
      );
      const entries =
        entriesByRow.flat().length > MAX_TOOLTIP_ENTRIES
          ? (entriesByRow[hoveredIndex] ?? [])
          : entriesByRow.flat();
      showTooltip(point, formatTimestamp(time, msPerPixel), entries);
    },
  });

  /** @type {[string, string, () => void][]} */
  const navigationActions = [
    ["‹", "Earlier", () => panRange(range, -0.5)],
    ["−", "Zoom out", () => zoomRange(range, 3)],
    ["+", "Zoom in", () => zoomRange(range, 1 / 3)],
    ["›", "Later", () => panRange(range, 0.5)],
  ];
  const navigationButtons = navigationActions.map(([symbol, title, onClick]) =>
    createButton(symbol, onClick, { title, "aria-label": title }),
  );
  const download = createButton("Download CSV", () => downloadCsv(plottedSeries, range), { disabled: true });
  const bar = h(
    "div",
    { class: "bar" },
    caption,
    h("div", { class: "segments signs" }, navigationButtons),
    download,
  );

  return {
    element: h(
      "div",
      {},
      renderHeading("Timeline", seriesPicker.element, rangeControl.element),
      h("section", { class: "card timeline" }, bar, chart),
      warnings,
    ),
    async refresh(catalog, signal) {
      const requestedRange = rangeControl.sync();
      const { selectedSeries, warning } = seriesPicker.sync(catalog);
      if (!requestedRange.span) {
        // Draw the loaded data at the new range until the more detailed data arrives.
        range = requestedRange;
        draw();
      }
      const { from, to } = requestedRange;
      const points = clamp(Math.round(axis.clientWidth), 400, 2000);
      /** @type {[PlottedSeries[], Alert[]]} */
      const [loaded, alerts] = await Promise.all([
        loadPlottedSeries(selectedSeries, requestedRange, points, signal),
        queryRoute("alerts", { from, to }, signal),
      ]);
      [range, plottedSeries, rows] = [requestedRange, loaded, createTimelineRows(loaded, alerts)];
      if (rows.length === 0)
        patchContent(rowContainer, renderEmptyState("Choose some series to see them here."));
      draw();
      download.disabled = plottedSeries.length === 0;
      warnings.textContent = `${warning} Drag to zoom, and double-click to go live. Grey marks time with no data.`;
      return requestedRange.span ? clamp((to - from) / points, SECOND, MINUTE) : Infinity;
    },
  };
}
