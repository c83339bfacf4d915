//! The content of the format fixtures, and assertions that a store returns it.

use std::path::{Path, PathBuf};

use serde_json::json;
use tidemill_bus::Readings;
use tidemill_core::{Column, DAY, Event, EventState, MINUTE, Point, SECOND, Timestamp};
use tidemill_tests::{ApiClient, Pipeline};

use crate::support::{data::parse_series_name, views::wait_for_view};

/// 2026-03-01T00:00Z.
pub const START_TIME: Timestamp = Timestamp::from_millis(20_513 * DAY);

pub const PASSWORD: &str = "a password of the fixtures";

/// Relative to the data directory.
pub const SQLITE_FILES: [&str; 5] = [
    "store/catalogue.sqlite",
    "store/streams.sqlite",
    "store/events.sqlite",
    "broker/retained.sqlite",
    "edge/outbox.sqlite",
];

pub fn get_fixtures_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")
}

/// Builds enough points for a block that stores aggregates.
pub fn build_dense_points() -> Vec<Point> {
    (0..1500)
        .filter_map(|index| Point::sample(START_TIME + index * 100 + index % 3, (index * 7 % 400) as f64, 0))
        .collect()
}

/// Builds enough evenly spaced points for a compressed block. They have two hold timeouts, a gap marker, and
/// values that no decimal scale represents exactly.
pub fn build_even_points() -> Vec<Point> {
    (0..100)
        .filter_map(|index: i64| {
            Point::sample(START_TIME + index * SECOND, index as f64 / 3.0, 60_000 << (index / 50))
        })
        .chain([Point::gap(START_TIME + 2 * MINUTE)])
        .collect()
}

/// Builds a few points with two hold timeouts, a gap marker, and values that no decimal scale represents exactly.
pub fn build_slow_points() -> Vec<Point> {
    let values = [21.5, 21.5, -0.0, 1.0 / 3.0, 1e300, 21.75];
    (0..)
        .zip(values)
        .filter_map(|(index, value)| {
            Point::sample(START_TIME + index * 20 * SECOND, value, 60_000 << (index / 3))
        })
        .chain([Point::gap(START_TIME + 2 * MINUTE)])
        .collect()
}

/// Builds more events than one bucket holds.
pub fn build_door_events() -> Vec<Event> {
    let build_event = |index: i64| Event {
        start: START_TIME + index * MINUTE,
        end: START_TIME + index * MINUTE + 5207,
        state: if index == 3 { EventState::Lost } else { EventState::Closed },
        hold_timeout: 0,
        revision: 0,
    };
    (0..102).map(build_event).collect()
}

pub fn build_stream(series: &str, points: &[Point]) -> Readings {
    Readings {
        streams: vec![Column::new(parse_series_name(series), "", points.to_vec())],
        ..Readings::default()
    }
}

#[track_caller]
pub fn assert_points(api: &ApiClient, series: &str, expected_points: &[Point]) {
    let format_row = |point: &Point| {
        let value = point.value().map(|value| json!(value).to_string());
        format!("{},{},{}\n", point.time, value.unwrap_or_default(), point.hold_timeout)
    };
    let expected_csv =
        format!("time,value,hold_ms\n{}", String::from_iter(expected_points.iter().map(format_row)));
    assert_eq!(
        api.request("/api/v1/points", &[("series", series)]).unwrap(),
        (200, expected_csv),
        "{series}"
    );
}

#[track_caller]
pub fn assert_door_events(api: &ApiClient, series: &str) {
    let actual = api.get_events(series).unwrap();
    let expected = build_door_events();
    assert_eq!(actual.start, Vec::from_iter(expected.iter().map(|event| event.start)), "{series}");
    assert_eq!(actual.end, Vec::from_iter(expected.iter().map(|event| event.end)), "{series}");
    assert_eq!(actual.state, Vec::from_iter(expected.iter().map(|event| event.state.as_str())), "{series}");
}

pub fn assert_store_content(api: &ApiClient) {
    assert_points(api, "old/a/dense", &build_dense_points());
    assert_points(api, "old/a/even", &build_even_points());
    assert_points(api, "old/a/slow", &build_slow_points());
    assert_points(api, "old/a/unfolded", &build_slow_points());
    assert_points(api, "old/a/edited", &build_slow_points()[2..]);
    assert_door_events(api, "old/a/door");
    assert_door_events(api, "old/a/unfolded_door");
    for series in ["old/a/dense", "old/a/summarised"] {
        let bins = api.query_json(&format!(
            "bins?series={series}&from={START_TIME}&to={}&step=1m",
            START_TIME + 3 * MINUTE
        ));
        assert_eq!(bins["count"], json!([600, 600, 300]), "{series}");
        assert_eq!(bins["max"], json!([399.0, 399.0, 399.0]), "{series}");
    }
}

pub fn wait_for_all_views(pipeline: &Pipeline) {
    for (view, target) in
        [("hours", "old/a/slow"), ("bins", "old/a/slow"), ("changes", "old/a/slow"), ("fleet", "old/*/slow")]
    {
        assert!(!wait_for_view(pipeline, view, target).is_empty(), "the {view} view of {target} is empty");
    }
}
