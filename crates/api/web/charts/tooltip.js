// The page's single tooltip, which follows the pointer and stays inside the viewport.

import { getElement, h, patchContent } from "../lib/dom.js";
import { clamp } from "../lib/time.js";

/** @typedef {{ name: string, value: string, detail?: string, color?: string }} TooltipEntry */

const POINTER_OFFSET = 14;
const tooltip = getElement("tooltip");

/** @param {string} color The name of a CSS color variable. */
export function renderSwatch(color) {
  return h("i", { class: "swatch", style: `background: var(--${color})` });
}

/**
 * @param {{ x: number, y: number }} point In viewport coordinates.
 * @param {string} title
 * @param {TooltipEntry[]} entries
 */
export function showTooltip({ x, y }, title, entries) {
  const rows = entries.flatMap(({ name, value, detail, color }) => [
    h("span", {}, color && renderSwatch(color), name),
    h("b", {}, value),
    detail && h("small", {}, detail),
  ]);
  patchContent(tooltip, h("time", {}, title), rows);
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const page = document.documentElement;
  const left =
    x + POINTER_OFFSET + width < page.clientWidth ? x + POINTER_OFFSET : x - POINTER_OFFSET - width;
  const top = clamp(y + POINTER_OFFSET, 4, page.clientHeight - height - 4);
  tooltip.style.translate = `${Math.round(Math.max(left, 4))}px ${Math.round(top)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}

addEventListener("scroll", hideTooltip, { passive: true });
