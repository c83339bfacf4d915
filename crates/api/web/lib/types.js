// The types that modules share. Times and durations are in milliseconds.

/**
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(catalog: Series[], signal: AbortSignal) => Promise<number>} refresh Renders the state in
 *   the URL, and returns the refresh interval. `Infinity` disables refreshing.
 */

/**
 * @typedef {object} Series A series, with its latest reading.
 * @property {string} name
 * @property {string} site
 * @property {string} device
 * @property {string} metric
 * @property {"stream" | "event"} kind
 * @property {string} unit
 * @property {Record<string, string>} labels
 * @property {number | null} time
 * @property {number | null} value
 * @property {boolean} live
 */

/** @typedef {{ from: number, to: number }} Range */
/** @typedef {(number | null)[]} Column */

/**
 * @typedef {object} Bins
 * @property {string} series
 * @property {number[]} start
 * @property {number[]} count
 * @property {Column} min
 * @property {Column} max
 * @property {Column} mean
 * @property {Column} time_mean
 * @property {number[]} coverage
 * @property {string} [error] Names the damaged data for which the bins have a gap.
 */

/** @typedef {{ series: string, start: number[], count: number[], duration: number[], watched: number[], share: Column }} EventBins */
/** @typedef {{ series: string, start: number[], end: number[], state: string[] }} Events */
/** @typedef {{ time: number[], value: number[], gaps: { start: number, end: number }[] }} Samples */
/** @typedef {{ rule: string, subject: string, start: number, end: number | null, message: string }} Alert */

/**
 * @typedef {object} Interval A part of a timeline: a bin, a held sample, an event or an alert.
 * @property {number} from
 * @property {number} to
 * @property {number} value For a bin of events, the fraction of its duration that they cover.
 * @property {number} [min]
 * @property {number} [max]
 * @property {number} [count]
 * @property {number} [coverage]
 * @property {string} [state] An event's state, or an alert's message.
 */

/**
 * @typedef {object} PlottedSeries The data of one series in a chart.
 * @property {Series} series
 * @property {Interval[]} intervals Sorted by time.
 * @property {Range[]} gaps
 * @property {number} step The bin width, or 0 if the intervals are single samples or events.
 */

export {};
