// Checks each stage of the pipeline, in the order in which a reading passes through them.

/** @import { Severity } from "../lib/components.js" */

import { formatBytes, formatCount } from "../lib/format.js";
import { HOUR, SECOND } from "../lib/time.js";

/**
 * @typedef {object} ComponentStatus A source or a service.
 * @property {string} kind
 * @property {string} name
 * @property {boolean | null} online
 * @property {number | null} last_contact
 * @property {number | null} skew
 * @property {string[]} faults
 * @property {string[]} notices
 * @property {Record<string, number>} gauges
 */

/** @typedef {{ time: number, topic: string, series: string, reason: string, payload: string, count: number }} Rejection */

/**
 * @typedef {object} Status
 * @property {number} time
 * @property {string[]} faults
 * @property {ComponentStatus[]} sources
 * @property {ComponentStatus[]} services
 * @property {Rejection[]} rejects
 * @property {number} losses
 * @property {{ used: number | null, free: number | null }} disk
 */

/** @typedef {[severity: Severity, verdict: string, detail: string]} Finding */

const SKEW_WARNING_MS = 2 * SECOND;
const BACKLOG_WARNING_SECONDS = 60;
const MIN_FREE_BYTES = 1e9;

/** @param {ComponentStatus} member */
export function hasSkew({ skew }) {
  return Math.abs(skew ?? 0) >= SKEW_WARNING_MS;
}

/**
 * @param {Status} status
 * @returns {Finding}
 */
function checkSources({ sources }) {
  const failingCount = sources.filter(({ online, faults }) => online === false || faults.length > 0).length;
  const backloggedCount = sources.filter(
    ({ gauges }) => gauges.backlog_age_seconds > BACKLOG_WARNING_SECONDS,
  ).length;
  const skewedCount = sources.filter(hasSkew).length;
  const formatSubject = (/** @type {number} */ count) => formatCount(count, "source has", "sources have");
  if (sources.length === 0) return ["warn", "None", "No edge or gateway has reached the broker."];
  if (failingCount > 0)
    return ["bad", "Failing", `${formatSubject(failingCount)} gone offline or reported a fault.`];
  if (backloggedCount > 0)
    return ["warn", "Behind", `${formatSubject(backloggedCount)} readings that still wait to be stored.`];
  if (skewedCount > 0)
    return ["warn", "Clock", `${formatSubject(skewedCount)} a wrong clock, which misdates readings.`];
  return ["good", "Fine", `${formatSubject(sources.length)} been heard from, and none reports trouble.`];
}

/**
 * @param {Status} status
 * @param {Rejection[]} rejections
 * @returns {Finding}
 */
function checkRejections({ time }, rejections) {
  const recentCount = rejections.filter((rejection) => time - rejection.time < HOUR).length;
  if (recentCount === 0) return ["good", "Fine", "Nothing was rejected in the last hour."];
  return [
    "warn",
    "Rejects",
    `${formatCount(recentCount, "kind of message was", "kinds of message were")} rejected in the last hour.`,
  ];
}

/**
 * @param {Status} status
 * @returns {Finding}
 */
function checkWriters({ faults, services }) {
  const [fault] = [...faults, ...services.flatMap((service) => service.faults)];
  const missingKinds = ["stream-writer", "bucket-writer"].filter(
    (kind) => !services.some((service) => service.kind === kind),
  );
  if (fault) return ["bad", "Failing", fault];
  if (missingKinds.length > 0)
    return ["bad", "Missing", `No ${missingKinds.join(" or ")} is running, so sources keep their data.`];
  return ["good", "Fine", "Both kinds of writer are running."];
}

/**
 * @param {Status} status
 * @returns {Finding}
 */
function checkDiskSpace({ disk: { used, free }, losses }) {
  if (losses > 0 && (free ?? Infinity) >= MIN_FREE_BYTES)
    return ["warn", "Losses", `Damage has left ${formatCount(losses, "gap", "gaps")} in the stored series.`];
  const usageText =
    used === null ? "The store does not tell its size" : `The store takes ${formatBytes(used)}`;
  if (free === null) return ["plain", "Unknown", `${usageText}, and its free space is unknown.`];
  const detail = `${usageText}, and its disk has ${formatBytes(free)} free.`;
  return free < MIN_FREE_BYTES ? ["warn", "Nearly full", detail] : ["good", "Fine", detail];
}

/**
 * @param {Status} status
 * @param {Rejection[]} rejections
 */
export function runChecks(status, rejections) {
  const stages = {
    Sending: checkSources,
    Understanding: checkRejections,
    Writing: checkWriters,
    Disk: checkDiskSpace,
  };
  return Object.entries(stages).map(([title, check]) => {
    const [severity, verdict, detail] = check(status, rejections);
    return { title, severity, verdict, detail };
  });
}
