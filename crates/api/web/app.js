// Renders the view that the URL names, and refreshes it periodically.

/** @import { View } from "./lib/types.js" */

import { hideTooltip } from "./charts/tooltip.js";
import { ApiError } from "./lib/api.js";
import { loadCatalog } from "./lib/catalog.js";
import { getElement } from "./lib/dom.js";
import { getViewName } from "./lib/url.js";
import { showFailure, showSuccess } from "./shell/connection.js";
import { ensureLoggedIn } from "./shell/login.js";
import { showNavigation } from "./shell/navigation.js";
import { initializeTheme } from "./shell/theme.js";
import { createFleetView } from "./views/fleet.js";
import { createInsightView } from "./views/insight.js";
import { createOverviewView } from "./views/overview.js";
import { createReportsView } from "./views/reports.js";
import { createSourcesView } from "./views/sources.js";
import { createTimelineView } from "./views/timeline.js";
import { createWelcomeView } from "./views/welcome.js";

const VIEWS = new Map(
  Object.entries({
    overview: createOverviewView,
    fleet: createFleetView,
    timeline: createTimelineView,
    insight: createInsightView,
    sources: createSourcesView,
    reports: createReportsView,
  }),
);
const RETRY_DELAY_MS = 3000;
/** The delay between refreshes is at least this multiple of the last one's duration. */
const LATENCY_BACKOFF_FACTOR = 3;

const main = getElement("view");
/** @type {{ create: () => View, view: View } | undefined} */
let mounted;
/** @type {Promise<void> | undefined} */
let login;
let refreshController = new AbortController();
let timer = 0;

/** @param {() => View} createView */
function mountView(createView) {
  if (mounted?.create !== createView) {
    mounted = { create: createView, view: createView() };
    hideTooltip();
    main.replaceChildren(mounted.view.element);
    scrollTo(0, 0);
  }
  return mounted.view;
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<number>} The view's refresh interval in milliseconds.
 */
async function renderView(signal) {
  login ??= ensureLoggedIn();
  await login;
  const name = VIEWS.has(getViewName()) ? getViewName() : "overview";
  showNavigation([...VIEWS.keys()], name);
  const createView = VIEWS.get(name) ?? createOverviewView;
  const catalog = await loadCatalog(signal, createView === createOverviewView);
  signal.throwIfAborted();
  return mountView(
    catalog.length === 0 && createView !== createSourcesView ? createWelcomeView : createView,
  ).refresh(catalog, signal);
}

/** Aborts the requests in flight first, so that a late response never replaces a newer one. */
async function refresh() {
  clearTimeout(timer);
  refreshController.abort();
  refreshController = new AbortController();
  const { signal } = refreshController;
  const startedAt = performance.now();
  const hash = location.hash;
  let delay = RETRY_DELAY_MS;
  try {
    const refreshInterval = await renderView(signal);
    signal.throwIfAborted();
    delay = Math.max(
      refreshInterval,
      Math.min(LATENCY_BACKOFF_FACTOR * (performance.now() - startedAt), 60_000),
    );
    showSuccess(Number.isFinite(delay));
  } catch (error) {
    if (signal.aborted) return;
    if (!(error instanceof ApiError)) reportError(error);
    // The failure may be an expired session, so the next refresh checks the login again.
    login = undefined;
    if (error instanceof ApiError && error.isPermanent) delay = Infinity;
    showFailure(error);
  }
  main.ariaBusy = "false";
  main.dataset.address = hash;
  if (Number.isFinite(delay) && !document.hidden) timer = setTimeout(refresh, delay);
}

addEventListener("hashchange", () => {
  main.ariaBusy = "true";
  refresh();
});
addEventListener("online", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
getElement("skip").addEventListener("click", () => main.focus());
initializeTheme();
refresh();
