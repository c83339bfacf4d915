//! Query results for edge cases and labels, through the real programs.

mod gaps;

use rustix::process::Signal;
use serde_json::{Value, json};
use tidemill_core::{DAY, Event, EventState, HOUR, MINUTE, Point, SECOND, TimeRange};
use tidemill_tests::{
    ApiClient, Pipeline, Topology, build_events, build_samples, now, parse_time, run_python_script,
    wait_until,
};

use crate::support::data::{BASE_TIME, build_binning_example, build_closed_event, build_regular_samples};

on_both_stores!(edge_cases_return_correct_results_after_a_writer_restart, labels_filter_and_group_series);

/// The `from` and `to` parameters of the minute that starts at [`BASE_TIME`].
const FIRST_MINUTE: &str = "from=2026-03-10T10:00Z&to=2026-03-10T10:01Z";

fn edge_cases_return_correct_results_after_a_writer_restart(topology: Topology) {
    let mut pipeline = Pipeline::start(topology, 1);
    ingest_edge_cases(&mut pipeline);
    assert_calendar_bins(&pipeline.api);
    assert_held_values(&pipeline.api);
    assert_counter_increases(&pipeline.api);
    assert_threshold_queries(&pipeline);
    assert_bin_boundaries(&pipeline.api);
}

/// Kills and restarts the writers between the start and the end of the event of `a/door/open`.
fn ingest_edge_cases(pipeline: &mut Pipeline) {
    let mut stream_with_gap = build_samples("a/stopped/t", [(BASE_TIME, 18.0)]);
    stream_with_gap.streams[0].records.push(Point::gap(BASE_TIME + 4 * MINUTE));
    let midnight = parse_time("2026-03-11T00:00:00Z");
    let door_start = midnight - 2 * MINUTE;
    let build_door_update = |end, state| {
        build_events(
            "a/door/open",
            [Event { start: door_start, end, state, hold_timeout: 150_000, revision: 0 }],
        )
    };
    let build_counter =
        |series, values: [f64; 3]| build_regular_samples(series, BASE_TIME, 2 * SECOND, values);
    let hourly_times =
        TimeRange { from: parse_time("2026-03-01T00:00Z"), to: parse_time("2026-11-01T00:00Z") }
            .step_by(HOUR);
    pipeline.ingest([
        build_samples("a/hourly/t", hourly_times.map(|time| (time, 1.0))),
        build_samples("a/uneven/t", [(BASE_TIME, 20.0), (BASE_TIME + 54 * SECOND, 30.0)]),
        build_samples("a/held/t", [(BASE_TIME - MINUTE, 18.0)]),
        build_samples("a/silent/t", [(BASE_TIME, 18.0), (BASE_TIME + HOUR, 18.0)]),
        stream_with_gap,
        build_counter("a/glitch/kwh", [500.0, 0.0, 500.2]),
        build_counter("a/reset/kwh", [500.0, 0.1, 0.3]),
        build_regular_samples("b/hot/t", BASE_TIME, SECOND, [68.0, 80.0, 70.0, 81.0, 82.0]),
        build_samples("b/dead/t", [(BASE_TIME - DAY, 70.0)]),
        build_binning_example("a/article/t"),
        build_door_update(door_start, EventState::Open),
    ]);
    for writer in &mut pipeline.writers {
        writer.process.stop(Signal::KILL);
        writer.process.start();
    }
    pipeline.ingest([build_door_update(midnight + 3 * MINUTE, EventState::Closed)]);
}

/// Covers both daylight saving transitions, a UTC offset of 5:45, and an event that spans midnight.
fn assert_calendar_bins(api: &ApiClient) {
    for (parameters, expected_counts) in [
        ("from=2026-03-28&to=2026-03-31&step=1d&tz=Europe/Berlin", json!([24, 23, 24])),
        ("from=2026-10-24&to=2026-10-27&step=1d&tz=Europe/Berlin", json!([24, 25, 24])),
        ("from=2026-04-01&to=2026-06-01&step=1mo&tz=Asia/Kathmandu", json!([720, 744])),
    ] {
        let bins = api.query_json(&format!("bins?series=a/hourly/t&{parameters}"));
        assert_eq!(bins["count"], expected_counts, "{parameters}");
    }
    let event_bins =
        api.query_json("event-bins?series=a/door/open&from=2026-03-10&to=2026-03-12&step=1d&tz=UTC");
    assert_eq!(event_bins["count"], json!([1, 0]));
    assert_eq!(event_bins["duration"], json!([120_000, 180_000]));
}

/// A value is held until the next sample, a gap marker or the end of its hold timeout.
fn assert_held_values(api: &ApiClient) {
    let bins = api.query_json(&format!("bins?series=a/uneven/t&{FIRST_MINUTE}"));
    assert_eq!(bins["time_mean"], json!([21.0]));
    assert_eq!(bins["mean"], json!([25.0]));

    let first_five_minutes = format!("from={BASE_TIME}&to={}", BASE_TIME + 5 * MINUTE);
    let bins = api.query_json(&format!("bins?series=a/held/t&{first_five_minutes}"));
    assert_eq!(bins["count"], json!(vec![0; 5]));
    assert_eq!(bins["time_mean"], json!(vec![18.0; 5]));
    assert_eq!(bins["coverage"], json!(vec![1.0; 5]));

    for (series, expected_coverage) in [("a/silent/t", 1.0 / 6.0), ("a/stopped/t", 1.0 / 15.0)] {
        let bins =
            api.query_json(&format!("bins?series={series}&from={BASE_TIME}&to={}&step=1h", BASE_TIME + HOUR));
        assert_eq!(bins["time_mean"], json!([18.0]), "{series}");
        assert_eq!(bins["coverage"], json!([expected_coverage]), "{series}");
    }
    let grid = api.query_json(&format!("grid?series=a/stopped/t&{first_five_minutes}&step=2m"));
    assert_eq!(grid["value"], json!([18.0, 18.0, null]));
}

fn assert_counter_increases(api: &ApiClient) {
    for (series, expected) in [("a/glitch/kwh", 0.2), ("a/reset/kwh", 0.3)] {
        let increase = api.query_json(&format!("increase?series={series}&{FIRST_MINUTE}"))["increase"][0]
            .as_f64()
            .unwrap();
        assert!((increase - expected).abs() < 1e-9, "{series} increased by {increase}, not by {expected}");
    }
}

/// A value that equals a threshold is no anomaly, and a series without data is reported as uncovered.
fn assert_threshold_queries(pipeline: &Pipeline) {
    assert_eq!(
        pipeline.api.query_json(&format!("anomalies?match=b&{FIRST_MINUTE}&below=68&above=80")),
        json!([
            { "series": "b/dead/t", "unit": "°C", "bins": 0, "readings": 0, "coverage": 0.0 },
            { "series": "b/hot/t", "unit": "°C", "bins": 1, "readings": 2, "coverage": 1.0 },
        ])
    );
    let table = pipeline
        .run_command(&[
            "query",
            "excursions",
            "b",
            "--from=2026-03-10T10:00Z",
            "--to=2026-03-10T10:01Z",
            "--above=80",
        ])
        .unwrap();
    let collapse_whitespace = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    assert_eq!(
        Vec::from_iter(table.lines().skip(1).map(collapse_whitespace)),
        [
            "b/dead/t °C 2026-03-10T10:00:00+00:00 2026-03-10T10:01:00+00:00 1m unwatched",
            "b/hot/t °C 2026-03-10T10:00:03+00:00 2026-03-10T10:01:00+00:00 57s above 82.0",
        ]
    );
}

/// A sample on a boundary belongs to the later bin, and a step that `points` selects keeps the peak value.
fn assert_bin_boundaries(api: &ApiClient) {
    let bins = api.query_json("bins?series=a/article/t&from=2022-12-30T22:53Z&to=2022-12-30T22:55Z");
    assert_eq!(bins["count"], json!([11, 1]));
    assert_eq!(json!([bins["min"][0], bins["max"][0]]), json!([71.1, 71.3]));
    assert!((bins["mean"][0].as_f64().unwrap() - 71.1909).abs() < 5e-5, "{bins}");

    let bins = api.query_json("bins?series=b/hot/t&from=2020-01-01T00:00Z&to=2027-01-01T00:00Z&points=100");
    let maxima = bins["max"].as_array().unwrap();
    assert_eq!(Vec::from_iter(maxima.iter().filter_map(Value::as_f64)), [82.0]);
    std::assert_matches!(maxima.len(), 30..=100);
}

/// Starts a pipeline whose series get labels from their source, from a labels file and from a policy rule.
fn start_labeled_pipeline(topology: Topology) -> Pipeline {
    let mut pipeline = Pipeline::start(topology, 0);
    // A spreadsheet export: byte order mark, title line, semicolons and CRLF.
    let labels_csv = "\u{feff}Rooms\r\nSeries;floor\r\nh/2;1\r\nh/3/*;2\r\n";
    std::fs::write(pipeline.path().join("rooms.csv"), labels_csv).unwrap();
    pipeline.configure(
        "labels_file = 'rooms.csv'\n[[series]]\nmatch = 'h'\nwhere = { floor = '2' }\nlabels = { wing = 'east' }",
    );
    pipeline.add_writers(1);

    let recent_time = now() - MINUTE;
    let mut labeled_by_source = build_samples("h/1/t", [(BASE_TIME, 10.0), (recent_time, 11.0)]);
    labeled_by_source.streams[0].labels = [("floor".to_owned(), "1".to_owned())].into();
    let mut online_state = build_samples("h/1/online", [(BASE_TIME, 1.0), (BASE_TIME + 30 * SECOND, 0.0)]);
    online_state.streams[0].unit.clear();
    let motion_events =
        [BASE_TIME, BASE_TIME + 5 * SECOND].map(|start| build_closed_event(start, 10 * SECOND));
    pipeline.ingest([
        labeled_by_source,
        build_samples("h/2/t", [(BASE_TIME + 30 * SECOND, 40.0), (recent_time, 41.0)]),
        build_samples("h/3/t", [(BASE_TIME, 7.0)]),
        online_state,
        build_events("h/1/motion", motion_events),
    ]);
    wait_until("the labels are published", || {
        pipeline.api.query_json("series?label=wing=east")[0]["name"] == "h/3/t"
    });
    pipeline
}

fn labels_filter_and_group_series(topology: Topology) {
    let pipeline = start_labeled_pipeline(topology);
    let api = &pipeline.api;
    let query_first_minute = |query: &str| api.query_json(&format!("{query}&{FIRST_MINUTE}"));

    let floors = query_first_minute("bins?match=h/*/t&group=floor");
    let first_floor =
        ["group", "members", "mean", "time_mean", "coverage"].map(|field| floors[0][field].clone());
    assert_eq!(first_floor, [json!("1"), json!(2), json!([25.0]), json!([20.0]), json!([0.75])]);
    assert_eq!(query_first_minute("bins?match=h/*/t&label=floor=2&format=rows")[0]["max"], 7.0);
    assert_eq!(query_first_minute("grid?match=h/*/t&group=*&step=30s")[0]["mean"], json!([8.5, 19.0]));
    assert_eq!(query_first_minute("anomalies?match=h/*/t&group=floor&above=9")[0]["readings"], 2);
    assert_eq!(query_first_minute("event-bins?match=h")[0]["share"], json!([0.5]));
    let latest = api.query_json("latest?match=h/*/t");
    assert_eq!(json!([latest[1]["value"], latest[1]["live"], latest[2]["live"]]), json!([41.0, true, false]));
    assert_eq!(api.query_json("latest?match=h/*/t&group=floor")[0]["mean"], 26.0);

    for (query, expected_message) in [
        ("bins?match=h&group=*", "choose series of one unit"),
        ("anomalies?match=h&above=1", "choose series of one unit"),
        ("anomalies?match=h/*/t", "give a limit"),
        ("bins?match=h/*/t&from=-10d&step=1s", "choose a step of 2s or more"),
        ("bins?match=h&label=floor", "is not of the form NAME=VALUE"),
    ] {
        let error = api.get::<Value>(query, &[]).unwrap_err();
        assert!(error.starts_with("400") && error.contains(expected_message), "{query}: {error}");
    }
    run_python_script(pipeline.path(), "check_openapi.py", &[&api.port.to_string(), &BASE_TIME.to_string()]);
}
