// Inputs that are bound to a URL parameter.

/** @import { Attributes, Child } from "../lib/dom.js" */

import { h, patchContent } from "../lib/dom.js";
import { getParameters, navigate, replaceParameters } from "../lib/url.js";

const DEBOUNCE_MS = 150;

/**
 * @param {string} label
 * @param {Child} control
 */
export function renderField(label, control) {
  return h("label", { class: "field" }, h("span", {}, label), control);
}

/**
 * @param {string} label
 * @param {() => void} onClick
 * @param {Attributes} attributes
 */
export function createButton(label, onClick, attributes = {}) {
  const element = h("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", onClick);
  return element;
}

/**
 * A search input updates the parameter `name` while the user types, and any other input on `change`.
 * @param {string} name
 * @param {Attributes} attributes
 */
export function createBoundInput(name, attributes) {
  const element = h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });
  let timer = 0;
  if (element.type === "search") {
    element.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(() => {
        timer = 0;
        if (element.isConnected) replaceParameters({ [name]: element.value });
      }, DEBOUNCE_MS);
    });
  } else element.addEventListener("change", () => navigate({ [name]: element.value }));
  /** @type {string | undefined} */
  let lastValue;
  const sync = (defaultValue = "") => {
    const value = getParameters().get(name) ?? defaultValue;
    // Do not overwrite text whose debounce timer is still pending.
    if (value !== lastValue && timer === 0) element.value = value;
    lastValue = value;
  };
  return { element, sync };
}

/** Creates the inputs for the parameters `below` and `above`. */
export function createThresholdFields() {
  const inputs = ["below", "above"].map((name) =>
    createBoundInput(name, { type: "number", step: "any", placeholder: "none" }),
  );
  return {
    elements: [renderField("Lower limit", inputs[0].element), renderField("Upper limit", inputs[1].element)],
    sync() {
      for (const input of inputs) input.sync();
    },
  };
}

/**
 * @param {string} name
 * @param {Attributes} attributes
 */
export function createBoundSelect(name, attributes = {}) {
  const element = h("select", attributes);
  element.addEventListener("change", () => navigate({ [name]: element.value }));
  /**
   * @param {string[][]} options Each value with its label. The first is the default.
   * @returns {string} The selected value.
   */
  const sync = (options) => {
    patchContent(
      element,
      options.map(([value, label]) => h("option", { value }, label)),
    );
    const [selectedValue = ""] =
      options.find(([value]) => value === getParameters().get(name)) ?? options[0] ?? [];
    if (element.value !== selectedValue) element.value = selectedValue;
    return selectedValue;
  };
  return { element, sync };
}
