// Small components that several views use.

/** @import { Attributes, Child } from "./dom.js" */

import { h } from "./dom.js";

/** @typedef {"good" | "warn" | "bad" | "plain"} Severity */

/**
 * @param {string} title
 * @param {(Child | Child[])[]} controls
 */
export function renderHeading(title, ...controls) {
  return h("div", { class: "heading" }, h("h1", {}, title), ...controls);
}

/**
 * @param {string} title
 * @param {(Child | Child[])[]} content
 */
export function renderCard(title, ...content) {
  return h("section", { class: "card" }, h("h2", {}, title), ...content);
}

/** @param {(Child | Child[])[]} content */
export function renderNote(...content) {
  return h("p", { class: "note" }, ...content);
}

/** @param {(Child | Child[])[]} content */
export function renderEmptyState(...content) {
  return h("p", { class: "nothing" }, ...content);
}

/** The style sheet hides this indicator if loading fails. */
export function renderLoading() {
  return h("p", { class: "nothing loading" }, "Loading…");
}

/** Returns a container that shows a loading indicator until its content is patched in. */
export function createContentContainer() {
  return h("div", { class: "content" }, renderLoading());
}

/**
 * @param {Severity} severity
 * @param {string} text
 */
export function renderBadge(severity, text) {
  return h("span", { class: `badge ${severity}` }, text);
}

/**
 * Renders a summary value, as a link if `attributes` has an `href`.
 * @param {string} label
 * @param {string} value
 * @param {Severity} severity
 * @param {Attributes} attributes
 */
export function renderTile(label, value, severity = "plain", attributes = {}) {
  const content = [h("span", {}, label), " ", h("strong", {}, value)];
  return h(attributes.href ? "a" : "div", { class: `tile ${severity}`, ...attributes }, content);
}

/**
 * @param {string} label
 * @param {string[]} columns The headers. A leading `#` marks a numeric column.
 * @param {(Child | Child[])[][]} rows
 */
export function renderTable(label, columns, rows) {
  const names = columns.map((column) => column.replace(/^#/, ""));
  const cellAttributes = columns.map((column, index) => ({
    class: column !== names[index] && "number",
    "data-column": names[index],
  }));
  const head = names.map((name, index) =>
    h("th", { scope: "col", class: cellAttributes[index].class }, name),
  );
  const body = rows.map((row) =>
    h("tr", {}, ...row.map((cell, index) => h("td", cellAttributes[index], cell))),
  );
  const sections = [h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)];
  return renderScrollContainer(label, h("table", { class: columns.length > 4 && "wide" }, sections));
}

/**
 * Makes wide `content` scroll horizontally, also by keyboard.
 * @param {string} label
 * @param {Element} content
 */
export function renderScrollContainer(label, content) {
  return h("div", { class: "scroller", role: "group", "aria-label": label, tabindex: 0 }, content);
}
