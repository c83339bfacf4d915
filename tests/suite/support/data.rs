//! Fixed test data.

use tidemill_bus::Readings;
use tidemill_core::{DAY, DurationMs, Event, EventState, SECOND, SeriesName, Timestamp};
use tidemill_tests::{build_samples, parse_time};

/// 2026-03-10T10:00:00Z.
pub const BASE_TIME: Timestamp = Timestamp::from_millis(1_773_136_800_000);

/// The `now` of in-process queries. It is later than all of their generated data.
pub const EVALUATION_TIME: Timestamp = Timestamp::from_millis(4000 * DAY);

pub fn parse_series_name(text: &str) -> SeriesName {
    text.parse().unwrap()
}

pub fn build_closed_event(start: Timestamp, duration: DurationMs) -> Event {
    Event { start, end: start + duration, state: EventState::Closed, hold_timeout: 0, revision: 0 }
}

/// Builds one sample for each of `values`, `spacing` apart from `start`.
pub fn build_regular_samples(
    series: &str,
    start: Timestamp,
    spacing: DurationMs,
    values: impl IntoIterator<Item = f64>,
) -> Readings {
    build_samples(series, (0..).map(|index| start + index * spacing).zip(values))
}

/// Builds the binning article's example: twelve samples from 22:53:05 to 22:54:00, so that the last one
/// falls into a second minute.
pub fn build_binning_example(series: &str) -> Readings {
    let values = [71.1, 71.1, 71.2, 71.2, 71.2, 71.2, 71.2, 71.2, 71.2, 71.2, 71.3, 71.3];
    build_regular_samples(series, parse_time("2022-12-30T22:53:05Z"), 5 * SECOND, values)
}
