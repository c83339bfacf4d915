// Analytics: correlation between series, activity by weekday and hour, and the recommended view.

/** @import { Child } from "../lib/dom.js" */
/** @import { View } from "../lib/types.js" */

import { createBoundSelect } from "../controls/fields.js";
import { createSeriesPicker } from "../controls/picker.js";
import { createRangeControl } from "../controls/range.js";
import { ApiError } from "../lib/api.js";
import {
  createContentContainer,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderNote,
} from "../lib/components.js";
import { h, patchContent } from "../lib/dom.js";
import { MINUTE } from "../lib/time.js";
import { renderActivity } from "./insight-activity.js";
import { renderCorrelation } from "./insight-correlation.js";
import { renderRecommendation } from "./insight-recommendation.js";

const MAX_SERIES = 20;

/**
 * Shows `content`, or the error of a refused query, which then does not affect the other cards.
 * @param {HTMLElement} container
 * @param {Promise<Child[]> | Child[]} content
 */
async function showCardContent(container, content) {
  try {
    patchContent(container, await content);
  } catch (error) {
    if (!(error instanceof ApiError && error.isPermanent)) throw error;
    patchContent(container, renderEmptyState(`That cannot be shown: ${error.message}.`));
  }
}

/** @returns {View} */
export function createInsightView() {
  const rangeControl = createRangeControl(["1h", "6h", "24h", "7d", "30d", "1y"], "24h");
  const series = createSeriesPicker(MAX_SERIES);
  const focusSelect = createBoundSelect("focus", { "aria-label": "Series to look at" });
  const matrix = createContentContainer();
  const activityMap = createContentContainer();
  const recommendation = createContentContainer();
  const warnings = renderNote();
  const weekBar = h("div", { class: "bar" }, h("h2", {}, "Through the week"), focusSelect.element);
  return {
    element: h(
      "div",
      {},
      renderHeading("Insight", series.element, rangeControl.element),
      warnings,
      h(
        "div",
        { class: "insight" },
        renderCard("What moves together", matrix),
        h("section", { class: "card" }, weekBar, activityMap),
        renderCard("Storage advice", recommendation),
      ),
    ),
    async refresh(catalog, signal) {
      const range = rangeControl.sync();
      const { selectedSeries, warning } = series.sync(catalog);
      const streamsFirst = selectedSeries.toSorted((a, b) => b.kind.localeCompare(a.kind));
      const name = focusSelect.sync(streamsFirst.map(({ name }) => [name, name]));
      const focusedSeries = selectedSeries.find((series) => series.name === name);
      warnings.textContent = warning;
      await Promise.all([
        showCardContent(matrix, renderCorrelation(selectedSeries, range, signal)),
        showCardContent(
          activityMap,
          focusedSeries
            ? renderActivity(focusedSeries, range, signal)
            : [renderEmptyState("Choose a series.")],
        ),
        showCardContent(
          recommendation,
          focusedSeries
            ? renderRecommendation(focusedSeries, range, signal)
            : [renderEmptyState("Choose a series.")],
        ),
      ]);
      return range.span ? 5 * MINUTE : Infinity;
    },
  };
}
