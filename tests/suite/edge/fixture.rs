//! Starts an edge, and reads the series that it records for the site `office`.

use tidemill_tests::{ChildProcess, Pipeline, wait_until, wait_until_ok};

pub const ACCEPTED_READINGS_METRIC: &str = "tidemill_edge_accepted_readings_total";

/// The payload of a `set_*_callback_configuration` request with a period of 0, which disables the callback.
pub const DISABLED_CALLBACK_CONFIGURATION: &[u8] = &[0, 0, 0, 0, 1, b'x', 0, 0, 0, 0];

pub fn spawn_edge(pipeline: &Pipeline, flags: &[&str]) -> ChildProcess {
    pipeline.spawn_tidemill(
        &[&["edge", "--broker", &pipeline.broker_url(), "--flush-interval=100ms"], flags].concat(),
    )
}

/// Returns a stream's values separated by spaces, with `_` for a gap. Consecutive equal values are merged,
/// since a heartbeat repeats the last value.
pub fn read_values(pipeline: &Pipeline, device_and_metric: &str) -> String {
    let series = format!("office/{device_and_metric}");
    let Ok((200, csv)) = pipeline.api.request("/api/v1/points", &[("series", &series)]) else {
        return String::new();
    };
    let mut values: Vec<_> = csv
        .lines()
        .skip(1)
        .map(|row| row.split(',').nth(1).unwrap())
        .map(|field| field.parse::<f64>().map_or("_".to_owned(), |value| value.to_string()))
        .collect();
    values.dedup();
    values.join(" ")
}

/// Waits until [`read_values`] returns `expected`.
#[track_caller]
pub fn wait_for_values(pipeline: &Pipeline, device_and_metric: &str, expected: &str) {
    wait_until_ok(|| {
        let actual = read_values(pipeline, device_and_metric);
        (actual == expected)
            .ok_or_else(|| format!("{device_and_metric} is {actual:?}, expected {expected:?}"))
    });
}

#[track_caller]
pub fn wait_for_event_states(pipeline: &Pipeline, device_and_metric: &str, expected: &[&str]) {
    let series = format!("office/{device_and_metric}");
    wait_until(&format!("{series} has the event states {expected:?}"), || {
        pipeline.api.get_events(&series).is_ok_and(|events| events.state == expected)
    });
}
