// The correlation matrix.

/** @import { Range, Series } from "../lib/types.js" */

import { interpolateColor, renderGradientLegend } from "../charts/heatmap.js";
import { queryRoute } from "../lib/api.js";
import { formatShortName } from "../lib/catalog.js";
import { renderEmptyState, renderNote, renderScrollContainer } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { buildRangeQuery, DAY, TIME_ZONE } from "../lib/time.js";
import { buildLink } from "../lib/url.js";

/** @typedef {{ a: string, b: string, r: number | null, bins: number }} Pair */

const COLOR_STOPS = ["var(--against)", "var(--sunken)", "var(--along)"];
/** Steps that the stored block aggregates can serve, each with the longest range that uses it. */
const STEPS = [
  { step: "1m", name: "minute", maxDuration: DAY / 4 },
  { step: "15m", name: "15 minutes", maxDuration: 7 * DAY },
  { step: "1h", name: "hour", maxDuration: 90 * DAY },
  { step: "1d", name: "day", maxDuration: Infinity },
];

/**
 * @param {Series[]} selectedSeries
 * @param {Range} range
 * @param {AbortSignal} signal
 */
export async function renderCorrelation(selectedSeries, range, signal) {
  if (selectedSeries.length < 2) return [renderEmptyState("Choose two or more series to compare them.")];
  const { from, to } = range;
  const { step, name } = STEPS.find(({ maxDuration }) => to - from <= maxDuration) ?? STEPS[0];
  const match = selectedSeries.map((series) => series.name);
  /** @type {Pair[]} */
  const results = await queryRoute("correlation", { match, from, to, step, tz: TIME_ZONE }, signal);
  const pairs = new Map(results.map((pair) => [`${pair.a}/${pair.b}`, pair]));

  /**
   * @param {Series} a
   * @param {Series} b
   */
  function renderCell(a, b) {
    const { r = null, bins = 0 } = pairs.get(`${a.name}/${b.name}`) ?? {};
    if (a === b) return h("td", { class: "self" });
    if (r === null) return h("td", { title: "Too little was watched, or one of them never changed" }, "–");
    const href = buildLink("timeline", { series: [a.name, b.name], ...buildRangeQuery(range) });
    const title = `${formatShortName(a)} and ${formatShortName(b)}, over ${formatCount(bins, "bin")}`;
    const coefficientText = r
      .toFixed(2)
      .replace(/^-0\.00/, "0.00")
      .replace("-", "−");
    return h(
      "td",
      { style: `background: ${interpolateColor(COLOR_STOPS, (r + 1) / 2)}` },
      h("a", { href, title }, coefficientText),
    );
  }

  const head = selectedSeries.map((series, index) =>
    h("th", { scope: "col", title: series.name, "aria-label": formatShortName(series) }, `${index + 1}`),
  );
  const rows = selectedSeries.map((a, index) =>
    h(
      "tr",
      {},
      h(
        "th",
        { scope: "row", title: a.name },
        h("small", { class: "ordinal" }, `${index + 1}`),
        " ",
        formatShortName(a),
      ),
      selectedSeries.map((b) => renderCell(a, b)),
    ),
  );
  const matrix = h(
    "table",
    { class: "matrix" },
    h("thead", {}, h("tr", {}, h("td"), head)),
    h("tbody", {}, rows),
  );
  return [
    renderScrollContainer("Correlation", matrix),
    h("div", { class: "key" }, renderGradientLegend(COLOR_STOPS, "Opposite", "Together")),
    renderNote(
      `Pearson’s r per ${name}, where both were watched. An event counts by how long it was on. A cell opens its pair.`,
    ),
  ];
}
