// Loads the catalog of series, and formats, groups and searches it.

/** @import { Series } from "./types.js" */

import { queryRoute } from "./api.js";

const CACHE_TTL_MS = 15_000;
const DEFAULT_SELECTION_LIMITS = { events: 10, quantities: 5, perQuantity: 4 };

/** Compares embedded numbers by value, so that room 102 sorts before room 1001. */
const compareNatural = new Intl.Collator(undefined, { numeric: true }).compare;

/** @type {Series[]} */
let cachedSeries = [];
let fetchedAt = 0;

/**
 * @param {AbortSignal} signal
 * @param {boolean} needsValues True to bypass the cache, because the caller shows the latest values.
 */
export async function loadCatalog(signal, needsValues) {
  if (needsValues || cachedSeries.length === 0 || performance.now() - fetchedAt > CACHE_TTL_MS) {
    /** @type {(Series & { series: string })[]} */
    const latest = await queryRoute("latest", {}, signal);
    cachedSeries = latest.map(({ series: name, ...fields }) => {
      const [site, device, metric] = name.split("/");
      return { ...fields, name, site, device, metric };
    });
    cachedSeries.sort(
      (a, b) =>
        compareNatural(a.site, b.site) ||
        compareNatural(a.device, b.device) ||
        compareNatural(a.metric, b.metric),
    );
    fetchedAt = performance.now();
  }
  return cachedSeries;
}

/** @param {string} name */
export function formatName(name) {
  return name.replaceAll("_", " ");
}

/** @param {Series} series */
export function formatShortName({ device, metric }) {
  return formatName(`${device} · ${metric}`);
}

/** @param {Series} series */
export function formatQuantity({ metric, unit }) {
  return formatName(metric) + (unit && ` (${unit})`);
}

/**
 * True for the `online` stream, which only records whether its device is connected.
 * @param {Series} series
 */
export function isOnlineSeries({ kind, metric }) {
  return kind === "stream" && metric === "online";
}

/**
 * Groups the streams by site, metric and unit, so that a group can share an axis. The largest group is first.
 * @param {Series[]} catalog
 */
export function groupByQuantity(catalog) {
  const streams = catalog.filter((series) => series.kind === "stream" && !isOnlineSeries(series));
  return [...Map.groupBy(streams, (series) => `${series.site} · ${formatQuantity(series)}`)].sort(
    ([, left], [, right]) => right.length - left.length,
  );
}

/** @param {string[]} values */
export function sortUnique(values) {
  return [...new Set(values)].sort(compareNatural);
}

/**
 * Returns a predicate that is true if a series' name and labels contain every term of `search`.
 * @param {string} search
 * @returns {(series: Series) => boolean}
 */
export function createSearchPredicate(search) {
  const terms = formatName(search.toLowerCase()).split(/\s+/);
  return ({ name, labels }) => {
    const pairs = Object.entries(labels).map((pair) => pair.join("="));
    const text = formatName([name, ...pairs].join(" ").toLowerCase());
    return terms.every((term) => text.includes(term));
  };
}

/**
 * Returns the selection shown until the user makes one: some series of each kind from the first site.
 * @param {Series[]} catalog
 */
export function selectDefaultSeries(catalog) {
  const seriesWithReadings = catalog.filter(({ time }) => time !== null);
  const siteSeries = seriesWithReadings.filter(({ site }) => site === seriesWithReadings[0].site);
  const streams = groupByQuantity(siteSeries).slice(0, DEFAULT_SELECTION_LIMITS.quantities);
  return [
    ...siteSeries.filter(({ kind }) => kind === "event").slice(0, DEFAULT_SELECTION_LIMITS.events),
    ...streams.flatMap(([, members]) => members.slice(0, DEFAULT_SELECTION_LIMITS.perQuantity)),
  ];
}
