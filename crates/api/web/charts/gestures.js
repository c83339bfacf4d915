// Zooming, panning and pointing along a time axis, by mouse, finger or keyboard.

/** @import { Range } from "../lib/types.js" */

import { h } from "../lib/dom.js";
import { clamp, navigateToRange } from "../lib/time.js";
import { AXIS_WIDTH } from "./axes.js";
import { hideTooltip } from "./tooltip.js";

/** A shorter drag is a click. */
const MIN_DRAG_PIXELS = 6;

/**
 * @param {Range} range
 * @param {number} factor Multiplies the range's duration, so a value above 1 zooms out.
 */
export function zoomRange({ from, to }, factor) {
  const middle = (from + to) / 2;
  const halfDuration = ((to - from) * factor) / 2;
  navigateToRange({ from: middle - halfDuration, to: middle + halfDuration });
}

/**
 * @param {Range} range
 * @param {number} fraction The shift, as a fraction of the range's duration.
 */
export function panRange({ from, to }, fraction) {
  navigateToRange({ from: from + (to - from) * fraction, to: to + (to - from) * fraction });
}

/**
 * @param {HTMLElement} area
 * @param {object} chart
 * @param {HTMLElement} chart.axis The time axis, which is as wide as the plots.
 * @param {() => Range} chart.range Returns the range that is drawn.
 * @param {(time: number, point: { x: number, y: number }, isClick: boolean) => void} chart.point
 * @param {() => void} chart.reset
 */
export function addGestures(area, { axis, range, point, reset }) {
  const marker = area.appendChild(h("div", { class: "marker", hidden: true }));
  /** Positions are fractions of the plot's width. @type {number | undefined} */
  let dragStart;
  let cursor = 0.5;

  const getPlotLeft = () => axis.getBoundingClientRect().left + AXIS_WIDTH;
  const getPlotWidth = () => axis.clientWidth - AXIS_WIDTH;
  const getPosition = (/** @type {PointerEvent} */ event) =>
    clamp((event.clientX - getPlotLeft()) / getPlotWidth(), 0, 1);
  const getTime = (/** @type {number} */ position) => range().from + position * (range().to - range().from);

  function showMarker(from = cursor) {
    marker.hidden = false;
    marker.style.left = `${getPlotLeft() - area.getBoundingClientRect().left + Math.min(from, cursor) * getPlotWidth()}px`;
    marker.style.width = `${Math.abs(from - cursor) * getPlotWidth()}px`;
  }

  /** @param {number} y */
  function inspectCursor(y, isClick = false) {
    showMarker();
    point(getTime(cursor), { x: getPlotLeft() + cursor * getPlotWidth(), y }, isClick);
  }

  function clearCursor() {
    [marker.hidden, dragStart] = [true, undefined];
    hideTooltip();
  }

  area.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || event.clientX < getPlotLeft() - AXIS_WIDTH) return;
    dragStart = getPosition(event);
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", (event) => {
    cursor = getPosition(event);
    if (dragStart === undefined)
      return event.clientX < getPlotLeft() ? clearCursor() : inspectCursor(event.clientY);
    hideTooltip();
    showMarker(dragStart);
  });
  area.addEventListener("pointerup", (event) => {
    if (dragStart === undefined) return;
    cursor = getPosition(event);
    const [from, to] = [Math.min(dragStart, cursor), Math.max(dragStart, cursor)];
    clearCursor();
    if ((to - from) * getPlotWidth() < MIN_DRAG_PIXELS)
      inspectCursor(event.clientY, event.pointerType === "mouse");
    else navigateToRange({ from: getTime(from), to: getTime(to) });
  });
  // Lifting a finger also fires pointerleave, but the tooltip of a tap must stay visible.
  area.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && clearCursor());
  area.addEventListener("pointercancel", clearCursor);
  area.addEventListener("blur", clearCursor);
  area.addEventListener("dblclick", reset);
  area.addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.target !== area || event.ctrlKey || event.metaKey || event.altKey) return;
    if (direction && event.shiftKey) {
      cursor = clamp(cursor + direction / 100, 0, 1);
      inspectCursor(Math.max(area.getBoundingClientRect().top, 0));
    } else if (direction) panRange(range(), direction / 4);
    else if (factor) zoomRange(range(), factor);
    else if (event.key === "0") reset();
    else if (event.key === "Escape") clearCursor();
    else return;
    event.preventDefault();
  });
  Object.assign(area, { tabIndex: 0, role: "group" });
  area.classList.add("zoomable");
  area.ariaLabel =
    "Chart. Arrows move, plus and minus zoom, zero resets, and Shift with an arrow reads values.";
}
