// Selects series from the catalog.

/** @import { Series } from "../lib/types.js" */

import { createSearchPredicate, selectDefaultSeries } from "../lib/catalog.js";
import { renderEmptyState, renderNote } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import { getParameters, navigate } from "../lib/url.js";
import { openDialog } from "./dialog.js";
import { createButton } from "./fields.js";

const MAX_LISTED_SERIES = 200;

/**
 * @param {Series[]} catalog
 * @param {Series[]} initialSelection
 * @param {number} maxCount
 */
function openSeriesDialog(catalog, initialSelection, maxCount) {
  const selectedNames = new Set(initialSelection.map(({ name }) => name));
  const search = h("input", { type: "search", placeholder: "Name or label", "aria-label": "Find series" });
  const list = h("div", { class: "choices" });
  const count = h("span", { "aria-live": "polite" });
  const findMatches = () => catalog.filter(createSearchPredicate(search.value));

  function showCount() {
    count.textContent = `${selectedNames.size} chosen, of at most ${maxCount}`;
    for (const checkbox of list.querySelectorAll("input"))
      checkbox.disabled = !checkbox.checked && selectedNames.size >= maxCount;
  }

  /** @param {Series} series */
  function createOption({ name, kind, unit }) {
    const checkbox = h("input", { type: "checkbox", checked: selectedNames.has(name) });
    checkbox.addEventListener("change", () => {
      if (!selectedNames.delete(name)) selectedNames.add(name);
      showCount();
    });
    return h("label", {}, checkbox, h("span", {}, name), h("small", {}, kind === "event" ? "event" : unit));
  }

  function showList() {
    const matches = findMatches().sort(
      (a, b) => Number(selectedNames.has(b.name)) - Number(selectedNames.has(a.name)),
    );
    list.replaceChildren(...matches.slice(0, MAX_LISTED_SERIES).map(createOption));
    if (matches.length === 0) list.append(renderEmptyState("No series matches."));
    if (matches.length > MAX_LISTED_SERIES)
      list.append(renderNote(`Search for ${formatNumber(matches.length - MAX_LISTED_SERIES)} more.`));
    showCount();
  }

  const addAll = createButton("Add matches", () => {
    for (const { name } of findMatches()) if (selectedNames.size < maxCount) selectedNames.add(name);
    showList();
  });
  const clear = createButton("Clear", () => {
    selectedNames.clear();
    showList();
  });
  search.addEventListener("input", showList);
  showList();
  openDialog("Choose series", [search, list, h("div", { class: "tally" }, count, addAll, clear)], () =>
    navigate({ series: [...selectedNames] }),
  );
}

/** @param {number} maxCount */
export function createSeriesPicker(maxCount) {
  let openPicker = () => {};
  const element = createButton("Series", () => openPicker(), { "aria-haspopup": "dialog" });
  /**
   * Returns the series that the URL names, and a warning about any that are omitted.
   * @param {Series[]} catalog
   */
  const sync = (catalog) => {
    const names = new Set(getParameters().getAll("series"));
    const existingSeries =
      names.size > 0 ? catalog.filter(({ name }) => names.has(name)) : selectDefaultSeries(catalog);
    const selectedSeries = existingSeries.slice(0, maxCount);
    const warnings = [
      names.size > existingSeries.length &&
        `Not found: ${names.size - existingSeries.length} of the series in the address.`,
      existingSeries.length > maxCount && `Only the first ${maxCount} series are shown.`,
    ];
    openPicker = () => openSeriesDialog(catalog, selectedSeries, maxCount);
    element.textContent = `Series: ${selectedSeries.length} of ${formatNumber(catalog.length)}`;
    return { selectedSeries, warning: warnings.filter(Boolean).join(" ") };
  };
  return { element, sync };
}
