// A modal form with Cancel and Apply.

/** @import { Child } from "../lib/dom.js" */

import { h } from "../lib/dom.js";
import { createButton } from "./fields.js";

/**
 * @param {string} title
 * @param {Child[]} content
 * @param {() => void} onApply Called once the form is valid.
 */
export function openDialog(title, content, onApply) {
  const cancel = createButton("Cancel", () => dialog.close());
  const actions = h("div", { class: "actions" }, cancel, h("button", { class: "primary" }, "Apply"));
  const form = h("form", { method: "dialog" }, h("h2", {}, title), content, actions);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title }, form);
  form.addEventListener("submit", onApply);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
