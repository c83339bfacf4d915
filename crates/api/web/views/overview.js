// Every site's devices, with their latest values.

/** @import { Alert, Bins, EventBins, Series, View } from "../lib/types.js" */
/** @import { Device } from "./overview-devices.js" */

import { createFilterControl } from "../controls/filter.js";
import { createRangeControl } from "../controls/range.js";
import { now, queryEachSeries, queryRoute } from "../lib/api.js";
import {
  createContentContainer,
  renderBadge,
  renderEmptyState,
  renderHeading,
  renderNote,
  renderTile,
} from "../lib/components.js";
import { h, patchContent } from "../lib/dom.js";
import { formatAge, formatCount, formatNumber } from "../lib/format.js";
import { buildRangeQuery, clamp, MINUTE, SECOND, TIME_ZONE } from "../lib/time.js";
import { buildLink, buildLinkFromCurrent, getNumberParameter, getParameters } from "../lib/url.js";
import { groupByDevice, renderDeviceCard } from "./overview-devices.js";

/** The number of devices per site that are rendered, with their sparklines, before "Show more". */
const PAGE_SIZE = 60;
const MAX_LISTED_ALERTS = 3;
const SPARKLINE_POINTS = 64;

/** @type {{ key: string, label: string, severity: "plain" | "good" | "warn" | "bad", matches: (device: Device) => boolean }[]} */
const STATE_FILTERS = [
  { key: "", label: "Devices", severity: "plain", matches: () => true },
  { key: "live", label: "Live", severity: "good", matches: ({ silent }) => silent === "none" },
  { key: "silent", label: "Silent", severity: "warn", matches: ({ silent }) => silent !== "none" },
  { key: "alerting", label: "Alerting", severity: "bad", matches: ({ alerts }) => alerts.length > 0 },
];

/**
 * @param {Alert[]} firingAlerts
 * @param {number} maxCount
 */
function renderAlertList(firingAlerts, maxCount) {
  const items = firingAlerts.slice(0, maxCount).map(({ rule, subject, message, start }) => {
    const href =
      subject.split("/").length === 3 ? buildLink("timeline", { series: subject }) : buildLink("sources");
    return h(
      "li",
      {},
      renderBadge("bad", rule),
      h("a", { href }, message),
      h("small", {}, `began ${formatAge(start)}`),
    );
  });
  const hiddenCount = firingAlerts.length - items.length;
  const moreLink =
    hiddenCount > 0 &&
    h(
      "li",
      {},
      h("a", { href: buildLinkFromCurrent({ state: "alerting" }) }, `${formatNumber(hiddenCount)} more`),
    );
  return (
    firingAlerts.length > 0 &&
    h("ul", { class: "card alerts", "aria-label": "Firing alerts" }, items, moreLink)
  );
}

/** Sparklines change slowly, so they are cached between refreshes. */
function createSparklineCache() {
  /** @type {Map<string, Bins | EventBins>} */
  let bins = new Map();
  let key = "";
  let expiresAt = 0;
  return {
    get: (/** @type {string} */ name) => bins.get(name),
    /**
     * @param {Series[]} visibleSeries
     * @param {{ from: number, to: number, span?: string }} range
     * @param {AbortSignal} signal
     */
    async load(visibleSeries, { from, to, span = `${from} ${to}` }, signal) {
      const isFresh = key === span && now() < expiresAt;
      const missingSeries = visibleSeries.filter(({ name }) => !isFresh || !bins.has(name));
      const { stream = [], event = [] } = Object.groupBy(missingSeries, ({ kind }) => kind);
      const query = { from, to, points: SPARKLINE_POINTS, tz: TIME_ZONE };
      const loads = [
        queryEachSeries("bins", stream, query, signal),
        queryEachSeries("event-bins", event, query, signal),
      ];
      const [streamBins, eventBins] = await Promise.all(loads);
      bins = new Map([...(isFresh ? bins : []), ...streamBins, ...eventBins]);
      if (!isFresh) [key, expiresAt] = [span, now() + clamp((to - from) / 240, 5 * SECOND, 5 * MINUTE)];
    },
  };
}

/** @returns {View} */
export function createOverviewView() {
  const filterControl = createFilterControl();
  const rangeControl = createRangeControl(["1h", "24h", "7d"], "1h");
  const content = createContentContainer();
  const sparklines = createSparklineCache();
  return {
    element: h("div", {}, renderHeading("Overview", filterControl.element, rangeControl.element), content),
    async refresh(catalog, signal) {
      const range = rangeControl.sync();
      const filteredSeries = filterControl.apply(catalog);
      /** @type {Alert[]} */
      const recentAlerts = await queryRoute("alerts", { from: "-1m" }, signal);
      const firingAlerts = recentAlerts.filter(({ end }) => end === null);
      const devices = groupByDevice(filteredSeries, firingAlerts);
      const state = STATE_FILTERS.find(({ key }) => key === getParameters().get("state")) ?? STATE_FILTERS[0];
      const maxCount = Math.max(getNumberParameter("show") ?? 0, PAGE_SIZE);
      const sites = [...Map.groupBy(devices.filter(state.matches), ({ site }) => site)];
      const names = new Set(filteredSeries.map(({ name }) => name));
      const alerts = firingAlerts.filter(
        ({ subject }) => names.has(subject) || filteredSeries.length === catalog.length,
      );

      const renderTiles = () =>
        STATE_FILTERS.map(({ key, label, severity, matches }) => {
          const count = devices.filter(matches).length;
          const attributes = {
            href: buildLinkFromCurrent({ state: key }),
            "aria-current": key === state.key && "true",
          };
          return renderTile(label, formatNumber(count), count > 0 ? severity : "plain", attributes);
        });
      /** @param {[string, Device[]]} entry */
      const renderSite = ([site, members]) => {
        const cards = members
          .slice(0, maxCount)
          .map((device) => renderDeviceCard(device, sparklines.get, buildRangeQuery(range)));
        const moreLink = h(
          "a",
          { class: "button", href: buildLinkFromCurrent({ show: maxCount + 2 * PAGE_SIZE }) },
          "Show more",
        );
        return h(
          "section",
          { class: "site" },
          h("h2", {}, site, " ", h("small", {}, formatCount(members.length, "device"))),
          h("div", { class: "devices" }, cards),
          members.length > maxCount &&
            renderNote(moreLink, ` ${formatNumber(maxCount)} of ${formatNumber(members.length)} are shown.`),
        );
      };
      const draw = () =>
        patchContent(
          content,
          h("div", { class: "tiles" }, renderTiles()),
          h("div", {}, renderAlertList(alerts, state.key === "alerting" ? maxCount : MAX_LISTED_ALERTS)),
          sites.map(renderSite),
          sites.length === 0 &&
            renderEmptyState(
              "No device matches. ",
              h("a", { href: buildLink("sources") }, "Why is my sensor not showing?"),
            ),
        );

      draw();
      const visibleSeries = sites.flatMap(([, members]) =>
        members.slice(0, maxCount).flatMap(({ metrics }) => metrics),
      );
      await sparklines.load(visibleSeries, range, signal);
      draw();
      return 2 * SECOND;
    },
  };
}
