// Paints many series against time, a row each.

/** @import { Range, PlottedSeries } from "../lib/types.js" */
/** @import { Painter } from "./canvas.js" */

import { formatName } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import { AXIS_WIDTH, createTimeScale } from "./axes.js";
import { getThemeColor } from "./canvas.js";

/** @typedef {{ below?: number, above?: number }} Thresholds */
/** @typedef {{ low: number, high: number }} Extent */

const SHADE_COUNT = 32;
const LABEL_HEIGHT = 16;
const HEAT_COLORS = ["heat-0", "heat-1", "heat-2"];
/** Used with thresholds, so that the values outside them stand out. */
const MUTED_COLORS = ["calm-0", "calm-1", "calm-2"];

/**
 * Returns the CSS color at `fraction` of a gradient.
 * @param {string[]} stops Three CSS colors.
 * @param {number} fraction
 */
export function interpolateColor([first, middle, last], fraction) {
  const [from, to, weight] =
    fraction < 0.5 ? [first, middle, fraction * 2] : [middle, last, fraction * 2 - 1];
  return `color-mix(in oklab, ${to} ${Math.round(weight * 100)}%, ${from})`;
}

/** @param {Thresholds} limits */
export function hasThresholds({ below, above }) {
  return below !== undefined || above !== undefined;
}

/** @param {Thresholds} thresholds */
export function selectColorStops(thresholds = {}) {
  return (hasThresholds(thresholds) ? MUTED_COLORS : HEAT_COLORS).map((name) => `var(--${name})`);
}

/**
 * @param {string[]} stops
 * @param {string} low
 * @param {string} high
 */
export function renderGradientLegend(stops, low, high) {
  const style = `background: linear-gradient(to right in oklab, ${stops})`;
  return h("span", {}, low, h("i", { class: "ramp", style }), high);
}

/**
 * @param {Extent} extent
 * @param {Thresholds} thresholds
 * @param {string} unit
 */
export function renderHeatmapLegend({ low, high }, thresholds, unit) {
  return renderGradientLegend(
    selectColorStops(thresholds),
    formatNumber(low),
    `${formatNumber(high)} ${unit}`,
  );
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {PlottedSeries[]} rows
 * @param {number} rowHeight
 */
function paintRowLabels(context, rows, rowHeight) {
  const labelStride =
    Math.ceil(LABEL_HEIGHT / rowHeight / (rowHeight < 2 ? 25 : 1)) * (rowHeight < 2 ? 25 : 1);
  context.fillStyle = getThemeColor("faint");
  context.textAlign = "right";
  for (let index = 0; index < rows.length; index += labelStride) {
    const characters = [...formatName(rows[index].series.device)];
    const name = characters.length > 8 ? `${characters.slice(0, 7).join("")}…` : characters.join("");
    context.fillText(name, AXIS_WIDTH - 6, Math.max((index + 0.5) * rowHeight, 6), AXIS_WIDTH - 6);
  }
}

/**
 * @param {PlottedSeries[]} rows
 * @param {Range} range
 * @param {Extent} extent
 * @param {Thresholds} thresholds
 * @returns {Painter}
 */
export function createHeatmapPainter(rows, range, { low, high }, thresholds) {
  const { below = -Infinity, above = Infinity } = thresholds;
  return (context, width, height) => {
    const x = createTimeScale(range, width);
    const rowHeight = height / rows.length;
    const stops = (hasThresholds(thresholds) ? MUTED_COLORS : HEAT_COLORS).map(getThemeColor);
    // Cells out of range are painted last, so that they show even where rows are thinner than a pixel.
    const colors = Array.from({ length: SHADE_COUNT }, (_, index) =>
      interpolateColor(stops, index / (SHADE_COUNT - 1)),
    );
    const layers = [...colors, getThemeColor("cold"), getThemeColor("hot")].map((color) => ({
      color,
      cells: /** @type {[number, number, number, number][]} */ ([]),
    }));
    rows.forEach(({ intervals }, row) => {
      const top = Math.min(Math.round(row * rowHeight), height - 1);
      const cellHeight = Math.max(Math.round((row + 1) * rowHeight) - top - Number(rowHeight >= 8), 1);
      for (const { from, to, value, min = value, max = value } of intervals) {
        const level = Math.round(Math.min(Math.max((value - low) / (high - low), 0), 1) * (SHADE_COUNT - 1));
        const layer = max > above ? SHADE_COUNT + 1 : min < below ? SHADE_COUNT : level;
        const left = Math.round(x(from));
        layers[layer].cells.push([left, top, Math.round(x(to)) - left, cellHeight]);
      }
    });
    for (const { color, cells } of layers) {
      context.fillStyle = color;
      for (const cell of cells) context.fillRect(...cell);
    }
    paintRowLabels(context, rows, rowHeight);
  };
}
