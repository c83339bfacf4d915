// Selects a time range: a span that ends now, or a fixed start and end.

/** @import { Range } from "../lib/types.js" */

import { renderNote } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatLocalTime, getCurrentRange, TIME_ZONE } from "../lib/time.js";
import { navigate } from "../lib/url.js";
import { openDialog } from "./dialog.js";
import { createButton, renderField } from "./fields.js";

/** @param {Range} range */
function openRangeDialog(range) {
  const [from, to] = [range.from, range.to].map((time) =>
    h("input", { type: "datetime-local", step: 1, required: true, value: formatLocalTime(time) }),
  );
  const parseInputTime = (/** @type {HTMLInputElement} */ input) => new Date(input.value).getTime();
  const validateOrder = () =>
    to.setCustomValidity(parseInputTime(from) < parseInputTime(to) ? "" : "This must be after the start.");
  for (const input of [from, to]) input.addEventListener("input", validateOrder);
  validateOrder();
  openDialog(
    "Choose a range",
    [renderField("From", from), renderField("To", to), renderNote(`Times are in ${TIME_ZONE}.`)],
    () => navigate({ span: null, from: parseInputTime(from), to: parseInputTime(to) }),
  );
}

/**
 * @param {string[]} spans Such as `20m`.
 * @param {string} defaultSpan
 */
export function createRangeControl(spans, defaultSpan) {
  const buttons = spans.map((span) => createButton(span, () => navigate({ span, from: null, to: null })));
  const customButton = createButton("Custom", () => openRangeDialog(getCurrentRange(defaultSpan)), {
    "aria-haspopup": "dialog",
  });
  return {
    element: h(
      "div",
      { class: "segments", role: "group", "aria-label": "Time range" },
      buttons,
      customButton,
    ),
    /** Shows the URL's range, and returns it. */
    sync() {
      const range = getCurrentRange(defaultSpan);
      for (const [index, spanButton] of buttons.entries())
        spanButton.ariaPressed = String(spans[index] === range.span);
      customButton.ariaPressed = String(!spans.includes(range.span ?? ""));
      return range;
    },
  };
}
