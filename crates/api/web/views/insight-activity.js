// A series by weekday and hour.

/** @import { Column, Range, Series } from "../lib/types.js" */

import { computeExtent } from "../charts/axes.js";
import { interpolateColor, renderGradientLegend, selectColorStops } from "../charts/heatmap.js";
import { queryRoute } from "../lib/api.js";
import { renderEmptyState, renderNote } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatNumber, formatPercent, formatRange } from "../lib/format.js";
import { DAY, TIME_ZONE } from "../lib/time.js";

const MIN_RANGE_MS = 28 * DAY;
const HOURS = Array.from({ length: 24 }, (_, hour) => String(hour).padStart(2, "0"));
/** 2024 began on a Monday. */
const WEEKDAYS = Array.from({ length: 7 }, (_, day) =>
  new Date(2024, 0, 1 + day).toLocaleDateString(undefined, { weekday: "short" }),
);

/**
 * @param {Series} series
 * @param {Range} range Extended to `MIN_RANGE_MS`, so that most cells have data.
 * @param {AbortSignal} signal
 */
export async function renderActivity({ name, kind, unit }, { from, to }, signal) {
  const queryRange = { from: Math.min(from, to - MIN_RANGE_MS), to };
  /** One value an hour, from Monday 00:00 to Sunday 23:00. @type {{ value: Column }} */
  const { value: values } = await queryRoute(
    "activity",
    { series: name, ...queryRange, tz: TIME_ZONE },
    signal,
  );
  if (values.every((value) => value === null))
    return [renderEmptyState(`Nothing was watched in ${formatRange(queryRange)}.`)];
  const { low, high } = computeExtent(values);
  const formatValue = (/** @type {number} */ value) =>
    kind === "event" ? formatPercent(Math.max(value, 0)) : `${formatNumber(value)} ${unit}`;
  const rows = WEEKDAYS.map((weekday, day) => {
    const cells = HOURS.map((hour, index) => {
      const value = values[day * 24 + index];
      const title = `${weekday} ${hour}:00, ${value === null ? "not watched" : formatValue(value)}`;
      const style =
        value !== null && `background: ${interpolateColor(selectColorStops(), (value - low) / (high - low))}`;
      return h("td", { title, "aria-label": title, style });
    });
    return h("tr", {}, h("th", { scope: "row" }, weekday), cells);
  });
  const head = HOURS.filter((_, hour) => hour % 3 === 0).map((hour) =>
    h("th", { scope: "col", colspan: 3 }, hour),
  );
  const description = kind === "event" ? "The share of each hour that it was on" : "The mean of each hour";
  return [
    h(
      "table",
      { class: "week", "aria-label": "Weekday by hour" },
      h("thead", {}, h("tr", {}, h("td"), head)),
      h("tbody", {}, rows),
    ),
    h("div", { class: "key" }, renderGradientLegend(selectColorStops(), formatValue(low), formatValue(high))),
    renderNote(`${description}, ${formatRange(queryRange)}, in ${TIME_ZONE}. Empty hours were not watched.`),
  ];
}
