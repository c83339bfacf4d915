// The troubleshooting view: the status of each stage from device to store, and the rejections.

/** @import { Series, View } from "../lib/types.js" */
/** @import { ComponentStatus, Rejection, Status } from "./sources-checks.js" */

import { createBoundInput } from "../controls/fields.js";
import { queryRoute } from "../lib/api.js";
import { createSearchPredicate } from "../lib/catalog.js";
import {
  createContentContainer,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderNote,
  renderTable,
} from "../lib/components.js";
import { h, patchContent } from "../lib/dom.js";
import { formatAge, formatCount, formatDuration, formatNumber, formatTimestamp } from "../lib/format.js";
import { SECOND } from "../lib/time.js";
import { buildLink, getParameters } from "../lib/url.js";
import { hasSkew, runChecks } from "./sources-checks.js";

const MAX_LISTED_ITEMS = 50;
/** Under load, a writer compacts a slow series only once an hour, so a shorter lag is normal. */
const LAG_WARNING_SECONDS = 3600;

/** @param {ComponentStatus} member */
function renderStateBadge({ online, faults }) {
  if (online === null) return renderBadge("plain", "Does not report");
  if (!online) return renderBadge("bad", "Offline");
  return faults.length > 0 ? renderBadge("bad", "Failing") : renderBadge("good", "Online");
}

/** @param {ComponentStatus} member */
function renderWarnings({ faults, notices, gauges }) {
  const lagWarnings = [
    ["journal_age_seconds", "The journal's oldest entry has waited"],
    ["model_lag_seconds", "Materialized views are behind by"],
  ].flatMap(([gauge, text]) =>
    gauges[gauge] > LAG_WARNING_SECONDS ? `${text} ${formatDuration(gauges[gauge] * SECOND)}` : [],
  );
  return [...faults, ...notices, ...lagWarnings].map((text) => h("div", { class: "remark" }, text));
}

/** @param {ComponentStatus} source */
function renderSourceRow(source) {
  const { name, last_contact, skew, gauges } = source;
  const { backlog_batches: batches, backlog_age_seconds: age = 0 } = gauges;
  const backlog = batches
    ? `${formatCount(batches, "batch", "batches")}, oldest ${formatDuration(age * SECOND)}`
    : "None";
  const clock = hasSkew(source)
    ? renderBadge("warn", `${formatDuration(Math.abs(skew ?? 0))} ${(skew ?? 0) > 0 ? "ahead" : "behind"}`)
    : "In step";
  return [
    [name, ...renderWarnings(source)],
    renderStateBadge(source),
    formatAge(last_contact),
    batches === undefined ? "Unknown" : backlog,
    skew === null ? "Unknown" : clock,
  ];
}

/** @param {Rejection} reject */
function renderRejection({ time, topic, series, reason, payload, count }) {
  return h(
    "li",
    {},
    h("b", {}, reason),
    h(
      "small",
      { title: formatTimestamp(time) },
      [topic, series, formatCount(count, "time"), `last ${formatAge(time)}`].filter(Boolean).join(" · "),
    ),
    payload && h("pre", {}, payload),
  );
}

/** @param {Series} series */
function renderSeriesRow({ name, live, time }) {
  return [
    h("a", { href: buildLink("timeline", { series: name }) }, name),
    live ? renderBadge("good", "Live") : renderBadge("warn", "Silent"),
    formatAge(time),
  ];
}

/**
 * @template T
 * @param {string} title
 * @param {T[]} items
 * @param {string} emptyText
 * @param {(items: T[]) => Node} renderItems
 */
function renderListCard(title, items, emptyText, renderItems) {
  const hiddenCount = items.length - MAX_LISTED_ITEMS;
  return renderCard(
    title,
    items.length > 0 ? renderItems(items.slice(0, MAX_LISTED_ITEMS)) : renderEmptyState(emptyText),
    hiddenCount > 0 && renderNote(`Search for ${formatNumber(hiddenCount)} more.`),
  );
}

/** @returns {View} */
export function createSourcesView() {
  const search = createBoundInput("q", {
    type: "search",
    placeholder: "Sensor, source or topic",
    "aria-label": "Search",
  });
  const content = createContentContainer();
  return {
    element: h("div", {}, renderHeading("Why is my sensor not showing?", search.element), content),
    async refresh(catalog, signal) {
      search.sync();
      /** @type {Status} */
      const status = await queryRoute("status", {}, signal);
      /** @type {Rejection[]} */
      const allRejections = status.rejects.length > 0 ? await queryRoute("rejects", {}, signal) : [];
      const searchText = (getParameters().get("q") ?? "").trim();
      const matchesSearch = (/** @type {string[]} */ ...names) =>
        names.some((name) => name.toLowerCase().includes(searchText.toLowerCase()));
      const rejections = allRejections.filter(({ topic, series, payload, reason }) =>
        matchesSearch(topic, series, payload, reason),
      );
      const offlineFirst = status.sources
        .filter(({ name }) => matchesSearch(name))
        .sort((a, b) => Number(b.online === false) - Number(a.online === false));
      const steps = runChecks(status, allRejections).map(({ title, severity, verdict, detail }) =>
        h(
          "li",
          { class: "card" },
          h("header", {}, h("h2", {}, title), renderBadge(severity, verdict)),
          h("p", {}, detail),
        ),
      );
      const services = status.services.map((service) => [
        [service.kind, ...renderWarnings(service)],
        service.name,
        renderStateBadge(service),
      ]);
      patchContent(
        content,
        h("ol", { class: "checks" }, steps),
        searchText &&
          renderListCard(
            "Series",
            catalog.filter(createSearchPredicate(searchText)),
            "No such series has been stored. Look for it among the rejects.",
            (matches) =>
              renderTable("Series", ["Name", "State", "Last reading"], matches.map(renderSeriesRow)),
          ),
        renderListCard(
          "Sources",
          offlineFirst,
          searchText ? "No source matches." : "No source has been heard from.",
          (matches) =>
            renderTable(
              "Sources",
              ["Name", "State", "Last contact", "Backlog", "Clock"],
              matches.map(renderSourceRow),
            ),
        ),
        h(
          "div",
          { class: "halves" },
          renderListCard(
            "Rejects",
            rejections,
            searchText ? "No reject matches." : "Nothing has been rejected.",
            (matches) => h("ul", { class: "rejects" }, matches.map(renderRejection)),
          ),
          renderCard(
            "Writers and services",
            services.length > 0
              ? renderTable("Services", ["Service", "Process", "State"], services)
              : renderEmptyState("No service is reporting."),
          ),
        ),
      );
      return 3 * SECOND;
    },
  };
}
