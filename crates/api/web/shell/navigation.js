// The tabs. Each links to the last URL of its view.

import { getElement, h, patchContent } from "../lib/dom.js";
import { buildLink, buildLinkFromCurrent } from "../lib/url.js";

/** @type {Map<string, string>} */
const lastUrlByView = new Map();

/** @param {string} view */
function formatTitle(view) {
  return view[0].toUpperCase() + view.slice(1);
}

/**
 * @param {string[]} views
 * @param {string} current
 */
export function showNavigation(views, current) {
  lastUrlByView.set(current, buildLinkFromCurrent({}));
  document.title = `${formatTitle(current)} · Tidemill`;
  const tabs = views.map((view) => {
    const href = lastUrlByView.get(view) ?? buildLink(view);
    return h("a", { href, "aria-current": view === current && "page" }, formatTitle(view));
  });
  patchContent(getElement("views"), tabs);
}
