// Saves the timeline's data as a CSV file.

/** @import { Range, PlottedSeries } from "./types.js" */

import { h } from "./dom.js";
import { formatLocalTime } from "./time.js";

const COLUMNS = "series,unit,kind,start,end,value,min,max,count,coverage,state";

/**
 * Prefixes `'` to text that a spreadsheet would run as a formula, as the API's CSV does.
 * @param {string | number | undefined} value
 */
function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  const escaped = /^'*[=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

/**
 * @param {PlottedSeries} plotted
 * @param {Range} range
 */
function formatRows({ series, intervals, step }, range) {
  const kind = { stream: step ? "bin" : "sample", event: step ? "event-bin" : "event" }[series.kind];
  return intervals
    .filter(({ from, to }) => from < range.to && (to > range.from || from === range.from))
    .map(({ from, to, value, min, max, count, coverage, state }) => {
      const [start, end] = [from, to].map((time) => new Date(time).toISOString());
      const rowKind = kind === "sample" && count === 0 ? "held" : kind;
      return [series.name, series.unit, rowKind, start, end, value, min, max, count, coverage, state]
        .map(formatCell)
        .join();
    });
}

/**
 * @param {PlottedSeries[]} plottedSeries
 * @param {Range} range
 */
export function downloadCsv(plottedSeries, range) {
  const text = [COLUMNS, ...plottedSeries.flatMap((plotted) => formatRows(plotted, range)), ""].join("\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  h("a", { href, download: `tidemill-${formatLocalTime(range.from).replaceAll(":", "")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
