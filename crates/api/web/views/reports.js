// Requests a report, shows its verdicts, and links to its HTML and CSV forms.

/** @import { Severity } from "../lib/components.js" */
/** @import { View } from "../lib/types.js" */

import { createBoundInput, createThresholdFields, renderField } from "../controls/fields.js";
import { createPeriodControl } from "../controls/period.js";
import { buildApiUrl, queryRoute } from "../lib/api.js";
import { groupByQuantity } from "../lib/catalog.js";
import {
  createContentContainer,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderNote,
  renderTable,
  renderTile,
} from "../lib/components.js";
import { h, patchContent } from "../lib/dom.js";
import { formatDuration, formatNumber, formatPercent, formatRange } from "../lib/format.js";
import { TIME_ZONE } from "../lib/time.js";
import { buildLink, getNumberParameter, getParameters } from "../lib/url.js";

/**
 * @typedef {object} Finding
 * @property {string} series
 * @property {string} unit
 * @property {string | null} verdict
 * @property {number} coverage
 * @property {number | null} min
 * @property {number | null} time_mean
 * @property {number | null} max
 * @property {number} duration The time outside the thresholds, or for an event series the time on.
 */

/** @typedef {{ from: number, to: number, series: Finding[] }} Report */

const MAX_LISTED_SERIES = 100;
/** In order of decreasing severity. @type {{ verdict: string, label: string, severity: Severity }[]} */
const VERDICTS = [
  { verdict: "outside", label: "Outside", severity: "bad" },
  { verdict: "unknown", label: "Unknown", severity: "warn" },
  { verdict: "within", label: "Within", severity: "good" },
];

/**
 * @param {Report} report
 * @param {boolean} hasThresholds
 */
function renderPreview({ from, to, series }, hasThresholds) {
  if (series.length === 0) return [renderEmptyState("No series matches that pattern.")];
  const findVerdictIndex = (/** @type {Finding} */ entry) =>
    VERDICTS.findIndex(({ verdict }) => verdict === entry.verdict);
  // Events have no verdict, and come last.
  const getSortKey = (/** @type {Finding} */ entry) =>
    findVerdictIndex(entry) < 0 ? VERDICTS.length : findVerdictIndex(entry);
  const listed = series
    .toSorted((a, b) => getSortKey(a) - getSortKey(b) || b.duration - a.duration)
    .slice(0, MAX_LISTED_SERIES);
  const rows = listed.map((entry) => [
    h("a", { href: buildLink("timeline", { series: entry.series, from, to }) }, entry.series),
    findVerdictIndex(entry) < 0
      ? "–"
      : renderBadge(VERDICTS[findVerdictIndex(entry)].severity, VERDICTS[findVerdictIndex(entry)].label),
    ...[entry.min, entry.time_mean, entry.max].map((value) =>
      value === null ? "–" : `${formatNumber(value)} ${entry.unit}`,
    ),
    entry.duration > 0 ? formatDuration(entry.duration) : "–",
    formatPercent(entry.coverage),
  ]);
  const tiles = VERDICTS.map(({ verdict, label, severity }) => {
    const count = series.filter((entry) => entry.verdict === verdict).length;
    return renderTile(label, formatNumber(count), count > 0 ? severity : "plain");
  });
  return [
    h("div", { class: "tiles" }, renderTile("Series", formatNumber(series.length)), tiles),
    renderCard(
      formatRange({ from, to }),
      renderTable(
        "Verdicts",
        ["Series", "Verdict", "#Least", "#Mean", "#Greatest", "#Outside, or on", "#Watched"],
        rows,
      ),
      series.length > MAX_LISTED_SERIES &&
        renderNote(`These are the worst ${MAX_LISTED_SERIES}. The page and the CSV have all.`),
      !hasThresholds &&
        renderNote("Without limits, a verdict only tells whether the series was watched throughout."),
    ),
  ];
}

/** @returns {View} */
export function createReportsView() {
  const pattern = createBoundInput("match", { list: "patterns" });
  const title = createBoundInput("title", { placeholder: "optional" });
  const tolerance = createBoundInput("tolerance", { placeholder: "such as 5m", size: 9 });
  const thresholdInputs = createThresholdFields();
  const periodControl = createPeriodControl();
  const patterns = h("datalist", { id: "patterns" });
  const content = createContentContainer();
  const pageLink = h("a", { class: "button primary", target: "_blank" }, "Open printable page");
  const csvLink = h("a", { class: "button" }, "Download CSV");
  const settings = [
    renderField("Series pattern", pattern.element),
    ...periodControl.elements,
    ...thresholdInputs.elements,
    renderField("Forgive gaps up to", tolerance.element),
    renderField("Title", title.element),
  ];
  return {
    element: h(
      "div",
      {},
      renderHeading("Reports", csvLink, pageLink),
      h("div", { class: "settings" }, settings, patterns),
      content,
    ),
    async refresh(catalog, signal) {
      const suggestedPatterns = groupByQuantity(catalog).map(
        ([, [{ site, metric }]]) => `${site}/*/${metric}`,
      );
      const match = getParameters().get("match") ?? suggestedPatterns[0] ?? "*";
      patchContent(
        patterns,
        suggestedPatterns.map((value) => h("option", { value })),
      );
      pattern.sync(match);
      for (const control of [title, tolerance, thresholdInputs]) control.sync();
      const [below, above] = [getNumberParameter("below"), getNumberParameter("above")];
      const texts = { tolerance: getParameters().get("tolerance"), title: getParameters().get("title") };
      const query = { match, below, above, period: periodControl.sync(), tz: TIME_ZONE, ...texts };
      pageLink.href = buildApiUrl("report", { ...query, format: "html" });
      csvLink.href = buildApiUrl("report", { ...query, format: "csv" });
      csvLink.download = `tidemill-report-${query.period}.csv`;
      const report = await queryRoute("report", query, signal).catch((error) => {
        if (!signal.aborted) for (const action of [pageLink, csvLink]) action.removeAttribute("href");
        throw error;
      });
      patchContent(content, renderPreview(report, (below ?? above) !== undefined));
      return Infinity;
    },
  };
}
