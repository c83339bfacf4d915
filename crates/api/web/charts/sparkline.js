// A small inline chart of a series' recent values.

/** @import { Bins, EventBins } from "../lib/types.js" */

import { createSvgElement } from "../lib/dom.js";
import { computeExtent } from "./axes.js";

const HEIGHT = 28;

/** @param {Bins} bins */
function renderLine({ time_mean, mean }) {
  const values = time_mean.map((value, index) => value ?? mean[index]);
  const { low, high } = computeExtent(values);
  const commands = values.map((value, index) => {
    if (value === null) return "";
    const point = `${index + 0.5} ${(2 + ((high - value) / (high - low)) * (HEIGHT - 4)).toFixed(1)}`;
    return (values[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  return createSvgElement("path", { class: "line", d: commands.join("") });
}

/** @param {EventBins} bins */
function renderBars({ duration, count, watched }) {
  const maxDuration = Math.max(...duration, 1);
  const commands = duration.map((activeMs, index) => {
    const minHeight = activeMs > 0 || count[index] > 0 ? 4 : Number(watched[index] > 0);
    return `M${index + 0.15} ${HEIGHT}v-${Math.max((activeMs / maxDuration) * (HEIGHT - 4), minHeight).toFixed(1)}h.7V${HEIGHT}z`;
  });
  return createSvgElement("path", { class: "bars", d: commands.join("") });
}

/** @param {Bins | EventBins | undefined} bins */
export function renderSparkline(bins) {
  const viewBox = `0 0 ${bins?.start.length || 1} ${HEIGHT}`;
  const attributes = { class: "sparkline", viewBox, preserveAspectRatio: "none", "aria-hidden": "true" };
  return createSvgElement(
    "svg",
    attributes,
    bins && ("duration" in bins ? renderBars(bins) : renderLine(bins)),
  );
}
