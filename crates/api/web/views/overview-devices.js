// Groups series into devices, and renders a device's card.

/** @import { Query } from "../lib/url.js" */
/** @import { Alert, Bins, EventBins, Series } from "../lib/types.js" */

import { renderSparkline } from "../charts/sparkline.js";
import { formatName, isOnlineSeries } from "../lib/catalog.js";
import { renderBadge } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatAge, formatCount, formatExact } from "../lib/format.js";
import { buildLink } from "../lib/url.js";

/**
 * @typedef {object} Device
 * @property {string} site
 * @property {string} name
 * @property {Series[]} metrics The series that have a reading, or all if none has.
 * @property {number} unusedCount The number of its other series.
 * @property {"none" | "some" | "all"} silent
 * @property {Alert[]} alerts
 */

/**
 * @param {Series[]} catalog
 * @param {Alert[]} firingAlerts
 * @returns {Device[]}
 */
export function groupByDevice(catalog, firingAlerts) {
  const alertsBySubject = Map.groupBy(firingAlerts, ({ subject }) => subject);
  return [...Map.groupBy(catalog, ({ site, device }) => `${site}/${device}`).values()].map((series) => {
    const measuredSeries = series.filter((candidate) => !isOnlineSeries(candidate));
    const seriesWithReadings = measuredSeries.filter(({ time }) => time !== null);
    const metrics = [seriesWithReadings, measuredSeries].find(({ length }) => length > 0) ?? series;
    const liveCount = metrics.filter(
      (candidate) => candidate.live && !(isOnlineSeries(candidate) && candidate.value === 0),
    ).length;
    return {
      site: series[0].site,
      name: series[0].device,
      metrics,
      unusedCount: Math.max(measuredSeries.length - metrics.length, 0),
      silent: liveCount === 0 ? "all" : liveCount < metrics.length ? "some" : "none",
      alerts: series.flatMap(({ name }) => alertsBySubject.get(name) ?? []),
    };
  });
}

/** @param {Series} series */
function renderLatestValue({ kind, value, unit, live }) {
  if (kind === "event") return [live ? (value ? "On" : "Off") : "–"];
  return [
    value === null ? "–" : formatExact(Number(value.toPrecision(7))),
    h("small", {}, unit && ` ${unit}`),
  ];
}

/** @param {Device} device */
function renderStateBadge({ alerts, silent }) {
  if (alerts.length > 0) return renderBadge("bad", silent === "all" ? "Silent, alert" : "Alert");
  return silent === "none"
    ? renderBadge("good", "Live")
    : renderBadge("warn", silent === "all" ? "Silent" : "Partly silent");
}

/**
 * @param {Device} device
 * @param {(name: string) => Bins | EventBins | undefined} getBins
 * @param {Query} range The parameters for the card's links to the timeline.
 */
export function renderDeviceCard(device, getBins, range) {
  const { name, metrics, unusedCount } = device;
  const rows = metrics.map((series) =>
    h(
      "a",
      {
        class: `metric ${series.live ? (series.kind === "event" && series.value ? "on" : "") : "silent"}`,
        href: buildLink("timeline", { series: series.name, ...range }),
        title: series.name,
      },
      h("span", { class: "name" }, formatName(series.metric)),
      h("time", {}, formatAge(series.time)),
      h("strong", {}, renderLatestValue(series)),
      renderSparkline(getBins(series.name)),
    ),
  );
  const href = buildLink("timeline", { series: metrics.map((series) => series.name), ...range });
  return h(
    "article",
    { class: "card device" },
    h("header", {}, h("h3", {}, h("a", { href }, formatName(name))), renderStateBadge(device)),
    rows,
    unusedCount > 0 &&
      h("small", {}, `${formatCount(unusedCount, "more series has", "more series have")} had no reading`),
  );
}
