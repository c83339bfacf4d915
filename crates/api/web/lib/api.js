// The client of the HTTP API.

/** @import { Query } from "./url.js" */

import { encodeQuery } from "./url.js";

const REQUEST_TIMEOUT_MS = 60_000;
/** Keeps a URL within the length that proxies accept. */
const MAX_SERIES_PER_REQUEST = 100;
/** Smaller skews are ignored: the Date header has whole seconds, and is late by the network delay. */
const MIN_CORRECTED_SKEW_MS = 10_000;

let clockSkew = 0;

/**
 * The series for whose damaged data a response had a gap, since this set was last cleared.
 * @type {Set<string>}
 */
export const damagedSeries = new Set();

/** Returns the server's time, so that a browser with a wrong clock still shows the newest readings. */
export function now() {
  return Date.now() + clockSkew;
}

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if there was no response.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
    /** True if a retry of the same request would fail too. */
    this.isPermanent = status === 400 || status === 404;
  }
}

/**
 * @param {string} route
 * @param {Query} query
 */
export function buildApiUrl(route, query = {}) {
  return `api/v1/${route}?${encodeQuery(query)}`.replace(/\?$/, "");
}

/**
 * @param {string} url
 * @param {RequestInit} options
 * @returns {Promise<any>}
 */
export async function sendRequest(url, options = {}) {
  const headers = { "content-type": "application/json", "x-requested-with": "dashboard" };
  const signal = AbortSignal.any([
    AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    ...(options.signal ? [options.signal] : []),
  ]);
  const response = await fetch(url, { ...options, headers, signal }).catch(() => undefined);
  const body = await response?.json().catch(() => undefined);
  options.signal?.throwIfAborted();
  if (!response || body === undefined) throw new ApiError("Tidemill does not answer", 0);
  if (!response.ok) throw new ApiError(body.error ?? response.statusText, response.status);
  for (const name of response.headers.get("tidemill-damaged-series")?.split(", ") ?? [])
    damagedSeries.add(decodeURIComponent(name));
  const serverOffset = Date.parse(response.headers.get("date") ?? "") - Date.now();
  clockSkew = Math.abs(serverOffset) > MIN_CORRECTED_SKEW_MS ? serverOffset : 0;
  return body;
}

/**
 * @param {string} route
 * @param {Query} query
 * @param {AbortSignal} signal
 */
export function queryRoute(route, query, signal) {
  return sendRequest(buildApiUrl(route, query), { signal });
}

/**
 * Queries `route` for any number of series, in batches.
 * @param {string} route
 * @param {{ name: string }[]} series
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<Map<string, any>>} The result for each series, by its name.
 */
export async function queryEachSeries(route, series, query, signal) {
  const requests = [];
  for (let offset = 0; offset < series.length; offset += MAX_SERIES_PER_REQUEST) {
    const match = series.slice(offset, offset + MAX_SERIES_PER_REQUEST).map(({ name }) => name);
    requests.push(queryRoute(route, { ...query, match }, signal));
  }
  return new Map((await Promise.all(requests)).flat().map((result) => [result.series, result]));
}
