// Shows whether the page's data is current.

import { ApiError, damagedSeries, now } from "../lib/api.js";
import { getElement } from "../lib/dom.js";
import { formatTimestamp } from "../lib/format.js";

const statusElement = getElement("connection");
const errorElement = getElement("problem");

/** @type {number | undefined} */
let lastSuccessTime;

/**
 * Writes only text that changed, because screen readers announce every write.
 * @param {string} state
 * @param {string} label
 * @param {string} explanation
 */
function showStatus(state, label, explanation = "") {
  document.body.dataset.connection = state;
  if (statusElement.textContent !== label) statusElement.textContent = label;
  if (errorElement.textContent !== explanation) errorElement.textContent = explanation;
  errorElement.hidden = explanation === "";
}

/** @param {boolean} isLive True if the view keeps refreshing. */
export function showSuccess(isLive) {
  lastSuccessTime = now();
  const names = [...damagedSeries].sort().join(", ");
  damagedSeries.clear();
  const damageNotice = names && `Damaged data of ${names} is shown as a gap. Run tidemill check --repair.`;
  showStatus(isLive ? "live" : "still", isLive ? "Live" : "Not updating", damageNotice);
}

/** @param {unknown} error */
export function showFailure(error) {
  const message = error instanceof Error ? error.message : String(error);
  const staleNotice =
    lastSuccessTime === undefined ? "" : ` What you see is from ${formatTimestamp(lastSuccessTime)}.`;
  if (error instanceof ApiError && error.status === 0)
    showStatus("failed", "Offline", `${message}.${staleNotice} Trying again…`);
  else if (error instanceof ApiError && error.isPermanent)
    showStatus("failed", "Error", `That cannot be shown: ${message}.`);
  else showStatus("failed", "Error", `Could not update: ${message}.${staleNotice} Trying again…`);
}
