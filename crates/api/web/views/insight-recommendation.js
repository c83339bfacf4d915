// The materialized view that suits a series.

/** @import { Range, Series } from "../lib/types.js" */

import { queryRoute } from "../lib/api.js";
import { renderBadge, renderEmptyState, renderNote, renderTable } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatBytes, formatNumber, formatPercent, formatRange } from "../lib/format.js";
import { DAY } from "../lib/time.js";

/**
 * @typedef {object} Recommendation
 * @property {number} from
 * @property {number} to
 * @property {number} readings_per_day
 * @property {number} changes_per_day
 * @property {{ name: string, bytes_per_day: number, documents_per_day: number, lost_changes: number, largest_error: number }[]} options
 * @property {string} recommendation
 * @property {string} reason
 * @property {string} configuration
 */

/**
 * @param {Series} series
 * @param {Range} range The query reads every sample, so only the last day of the range is used.
 * @param {AbortSignal} signal
 */
export async function renderRecommendation({ name }, { from, to }, signal) {
  /** @type {Recommendation[]} */
  const [result] = await queryRoute("advice", { match: name, from: Math.max(from, to - DAY), to }, signal);
  if (!result) return [renderEmptyState(`${name} has too few readings at the end of this range.`)];
  const rows = result.options.map((option) => [
    [option.name, " ", option.name === result.recommendation && renderBadge("good", "Advised")],
    formatBytes(option.bytes_per_day),
    formatNumber(Number(option.documents_per_day.toFixed(1))),
    formatPercent(option.lost_changes),
    formatNumber(option.largest_error),
  ]);
  const [readingsPerDay, changesPerDay] = [result.readings_per_day, result.changes_per_day].map((rate) =>
    formatNumber(Math.round(rate)),
  );
  const summary = h(
    "div",
    {},
    h("p", {}, `For ${name}, choose `, h("b", {}, result.recommendation), `. ${result.reason}`),
    result.configuration && h("pre", {}, result.configuration),
    renderNote(
      `${readingsPerDay} readings and ${changesPerDay} changes a day, judged by ${formatRange(result)}.`,
    ),
  );
  const columns = ["Model", "#Size a day", "#Documents a day", "#Changes lost", "#Largest error"];
  return [h("div", { class: "advice" }, summary, renderTable("Models", columns, rows))];
}
