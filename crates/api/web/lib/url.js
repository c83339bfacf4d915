// The URL's fragment holds the view's state, as in `#/timeline?series=a/b/c&span=1h`, for bookmarks.

/** @typedef {Record<string, string | number | string[] | null | undefined>} Query */

/**
 * Encodes `query` over `base`. An array repeats its parameter, and an empty value removes it.
 * @param {Query} query
 * @param {URLSearchParams} base
 */
export function encodeQuery(query, base = new URLSearchParams()) {
  for (const [name, values] of Object.entries(query)) {
    base.delete(name);
    for (const value of [values ?? []].flat()) if (value !== "") base.append(name, String(value));
  }
  return base.toString().replaceAll("%2F", "/");
}

export function getViewName() {
  return location.hash.slice(2).split("?")[0] || "overview";
}

export function getParameters() {
  return new URLSearchParams(location.hash.match(/\?(.*)/)?.[1]);
}

/** @param {string} name */
export function getNumberParameter(name) {
  const value = Number(getParameters().get(name) || Number.NaN);
  return Number.isFinite(value) ? value : undefined;
}

/**
 * @param {string} view
 * @param {Query} query
 * @param {URLSearchParams} [base]
 */
export function buildLink(view, query = {}, base = undefined) {
  return `#/${view}?${encodeQuery(query, base)}`.replace(/\?$/, "");
}

/**
 * Returns the current URL with `changes` applied to its parameters.
 * @param {Query} changes
 */
export function buildLinkFromCurrent(changes) {
  return buildLink(getViewName(), changes, getParameters());
}

/**
 * Applies `changes` to the URL as a new history entry.
 * @param {Query} changes
 */
export function navigate(changes) {
  location.hash = buildLinkFromCurrent(changes);
}

/**
 * Applies `changes` to the URL without a history entry, for example on each keystroke.
 * @param {Query} changes
 */
export function replaceParameters(changes) {
  location.replace(buildLinkFromCurrent(changes));
}
