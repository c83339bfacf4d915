// Selects a day, week or month in the browser's time zone.

import { now } from "../lib/api.js";
import { DAY, formatLocalTime } from "../lib/time.js";
import { getParameters } from "../lib/url.js";
import { createBoundInput, createBoundSelect, renderField } from "./fields.js";

const PERIODS = [
  ["today", "Today"],
  ["yesterday", "Yesterday"],
  ["this-week", "This week"],
  ["last-week", "Last week"],
  ["this-month", "This month"],
  ["last-month", "Last month"],
  ["day", "Another day…"],
  ["month", "Another month…"],
];

export function createPeriodControl() {
  const menu = createBoundSelect("period");
  const customInputs = [
    { name: "day", label: "Day", type: "date", placeholder: "YYYY-MM-DD" },
    { name: "month", label: "Month", type: "month", placeholder: "YYYY-MM" },
  ].map(({ name, label, type, placeholder }) => {
    const input = createBoundInput(name, { type, placeholder });
    const defaultValue = formatLocalTime(now() - DAY).slice(0, placeholder.length);
    return { name, input, defaultValue, element: renderField(label, input.element) };
  });
  return {
    elements: [renderField("Period", menu.element), ...customInputs.map(({ element }) => element)],
    /** Returns the period as the API's `period` parameter. */
    sync() {
      const selectedPeriod = menu.sync(PERIODS);
      for (const { name, input, defaultValue, element } of customInputs) {
        element.hidden = name !== selectedPeriod;
        input.sync(defaultValue);
      }
      const customInput = customInputs.find(({ name }) => name === selectedPeriod);
      return customInput
        ? (getParameters().get(customInput.name) ?? customInput.defaultValue)
        : selectedPeriod;
    },
  };
}
