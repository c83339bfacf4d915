// The view of an empty installation, which explains how to send a first reading.

/** @import { View } from "../lib/types.js" */

import { renderCard, renderNote } from "../lib/components.js";
import { h } from "../lib/dom.js";
import { SECOND } from "../lib/time.js";
import { buildLink } from "../lib/url.js";

const INGEST_EXAMPLES = [
  [
    "From anything that speaks MQTT",
    "The topic names the site and the device, and each number becomes a series. Add -h and -p for a broker that is not at localhost:1883, and -u and -P where there are users.",
    `mosquitto_pub -t tidemill/in/lab/bench -m '{"temperature": 21.5}'`,
  ],
  [
    "From Tinkerforge bricklets",
    "An edge records every bricklet that it finds.",
    "tidemill edge --brickd localhost:4223",
  ],
  [
    "From a file",
    "CSV, JSON Lines, Parquet or line protocol.",
    "tidemill import log.csv --site lab --device freezer",
  ],
  [
    "Without hardware",
    "A simulated hotel sends a temperature for each room.",
    "tidemill sim hotel --rooms 100",
  ],
];

/** @returns {View} */
export function createWelcomeView() {
  return {
    element: h(
      "div",
      { class: "welcome" },
      h("h1", {}, "No readings yet"),
      h("p", {}, "Send one, and it appears here within seconds."),
      INGEST_EXAMPLES.map(([title, text, command]) =>
        renderCard(title, renderNote(text), h("pre", {}, command)),
      ),
      renderNote("Sent one already? ", h("a", { href: buildLink("sources") }, "See why it is not showing.")),
    ),
    refresh: async () => 2 * SECOND,
  };
}
