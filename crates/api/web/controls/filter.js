// Filters the series by search text, site and labels.

/** @import { Series } from "../lib/types.js" */

import { createSearchPredicate, formatName, sortUnique } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { getParameters } from "../lib/url.js";
import { createBoundInput, createBoundSelect } from "./fields.js";

const MAX_MENUS = 6;

/**
 * @param {Series[]} catalog
 * @returns {{ name: string, title: string, getValue: (series: Series) => string | undefined }[]}
 */
function listFacets(catalog) {
  const labels = sortUnique(catalog.flatMap(({ labels }) => Object.keys(labels)));
  return [
    { name: "site", title: "site", getValue: ({ site }) => site },
    ...labels.map((label) => ({
      name: `label.${label}`,
      title: formatName(label),
      getValue: (/** @type {Series} */ { labels }) =>
        Object.hasOwn(labels, label) ? labels[label] : undefined,
    })),
  ];
}

export function createFilterControl() {
  const search = createBoundInput("q", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const element = h("div", { class: "filter" }, search.element);
  /** @type {Map<string, ReturnType<typeof createBoundSelect>>} */
  const menus = new Map();

  /**
   * Shows a menu for each facet whose values differ, and returns the series that match the filters.
   * @param {Series[]} catalog
   */
  function apply(catalog) {
    search.sync();
    let matches = catalog.filter(createSearchPredicate(getParameters().get("q") ?? ""));
    const visibleFacets = new Set();
    for (const { name, title, getValue } of listFacets(catalog)) {
      const values = sortUnique(catalog.flatMap((series) => getValue(series) ?? []));
      const isSelective = catalog.some((series) => getValue(series) !== values[0]);
      if (!getParameters().has(name) && (!isSelective || visibleFacets.size >= MAX_MENUS)) continue;
      const menu = menus.get(name) ?? createBoundSelect(name, { "aria-label": title });
      if (!menus.has(name)) element.append(menu.element);
      menus.set(name, menu);
      visibleFacets.add(name);
      const selectedValue = menu.sync([
        ["", `Any ${title}`],
        ...values.map((value) => [value, `${title}: ${value}`]),
      ]);
      if (selectedValue) matches = matches.filter((series) => getValue(series) === selectedValue);
    }
    for (const [name, menu] of menus) menu.element.hidden = !visibleFacets.has(name);
    return matches;
  }
  return { element, apply };
}
