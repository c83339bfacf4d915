//! Response formats and errors of the HTTP API.

use serde_json::{Value, json};
use tidemill_core::{Event, EventState, HOUR, MINUTE, Point};
use tidemill_tests::{Pipeline, Topology, build_events, build_samples, now};

use crate::support::data::BASE_TIME;

#[test]
fn responses_are_available_as_json_and_csv() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let mut stream = build_samples(
        "=lab/a/t",
        [(BASE_TIME, 20.0), (BASE_TIME + 54_000, 30.0), (BASE_TIME + 3 * MINUTE, 0.1 + 0.2)],
    );
    stream.streams[0].records.push(Point::gap(BASE_TIME + 90_000));
    let open_event_start = now() - MINUTE;
    let build_event = |start, duration, state| Event {
        start,
        end: start + duration,
        state,
        hold_timeout: 3_600_000,
        revision: 0,
    };
    let events = [
        build_event(BASE_TIME, 5000, EventState::Closed),
        build_event(BASE_TIME + MINUTE, 7, EventState::Open),
        build_event(open_event_start, 0, EventState::Open),
    ];
    pipeline.ingest([stream, build_events("lab/a/door", events)]);
    let get_text = |query: &str| pipeline.api.request(&format!("/api/v1/{query}"), &[]).unwrap().1;
    let get_json = |query: &str| pipeline.api.query_json(query);

    assert_eq!(
        get_json("series?match=*/a/t"),
        json!([{ "name": "=lab/a/t", "kind": "stream", "unit": "°C", "labels": {}, "samples_from": null }])
    );
    assert_eq!(
        get_text("series?format=csv"),
        "name,kind,unit,labels,samples_from\n'=lab/a/t,stream,°C,,\nlab/a/door,event,,,\n"
    );

    let first_three_minutes = "series==lab/a/t&from=2026-03-10T11:00:00+01:00&to=2026-03-10T10:03:00Z";
    let expected_gaps = json!([{ "start": BASE_TIME + 90_000, "end": BASE_TIME + 3 * MINUTE }]);
    assert_eq!(
        get_json(&format!("samples?{first_three_minutes}")),
        json!({ "time": [BASE_TIME, BASE_TIME + 54_000], "value": [20.0, 30.0], "gaps": expected_gaps })
    );
    assert_eq!(
        get_text(&format!("samples?series==lab/a/t&from={}&format=csv", BASE_TIME + 3 * MINUTE)),
        "time,value\n1773136980000,0.30000000000000004\n"
    );

    let expected_bins = json!({
        "start": [BASE_TIME, BASE_TIME + MINUTE, BASE_TIME + 2 * MINUTE],
        "count": [2, 0, 0],
        "min": [20.0, null, null],
        "max": [30.0, null, null],
        "mean": [25.0, null, null],
        "time_mean": [21.0, 30.0, null],
        "coverage": [1.0, 0.5, 0.0],
    });
    assert_eq!(get_json(&format!("bins?{first_three_minutes}")), expected_bins);
    assert_eq!(
        get_text(&format!("bins?{first_three_minutes}&format=csv")).lines().nth(2),
        Some("1773136860000,0,,,,30.0,0.5")
    );
    assert_eq!(
        get_json(&format!("bins?{first_three_minutes}&step=1d&tz=Europe/Berlin"))["start"],
        json!([BASE_TIME - 11 * HOUR])
    );

    assert_eq!(
        get_json(&format!("events?series=lab/a/door&from={}", BASE_TIME + 4999))["state"],
        json!(["closed", "lost", "open"])
    );
    pipeline.database.wait_until_compacted();
    assert_eq!(
        get_json("events?series=lab/a/door&from=-10s"),
        json!({ "start": [open_event_start], "end": [open_event_start], "state": ["open"] })
    );
}

#[test]
fn large_response_is_streamed_completely() {
    const SAMPLE_COUNT: i64 = 500_000;
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let compute_value = |index: i64| (index as f64).sqrt();
    pipeline.ingest([build_samples(
        "lab/a/t",
        (0..SAMPLE_COUNT).map(|index| (BASE_TIME + index, compute_value(index))),
    )]);

    let samples = pipeline.api.get_samples("lab/a/t").unwrap();
    assert!(samples.time.into_iter().eq((0..SAMPLE_COUNT).map(|index| BASE_TIME + index)));
    assert!(samples.value.into_iter().eq((0..SAMPLE_COUNT).map(compute_value)));
}

#[test]
fn error_response_is_json_that_names_the_cause() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    pipeline.ingest([build_samples("a/b/c", [(BASE_TIME, 1.0)])]);
    for (query, expected_status, expected_message) in [
        ("samples", 400, "parameter \"series\" is required"),
        ("samples?series=a/b", 400, "three parts"),
        ("samples?series=a/b/x", 404, "there is no series a/b/x"),
        ("events?series=a/b/c", 400, "is of kind stream; ask for its samples or bins"),
        ("samples?series=a/b/c&from=yesterday", 400, "from: \"yesterday\" is not a time"),
        ("samples?series=a/b/c&from=2026-01-01T00:00", 400, "has no UTC offset"),
        ("samples?series=a/b/c&from=2&to=1", 400, "from is later than to"),
        ("samples?series=a/b/c&form=-1h", 400, "unknown parameter \"form\""),
        ("samples?series=a/b/c&format=xml", 400, "format: unknown variant `xml`"),
        ("bins?series=a/b/c&step=0s", 400, "is not a step"),
        ("bins?series=a/b/c&tz=Mars/Olympus", 400, "neither a time zone"),
        ("bins?series=a/b/c&from=-9223372036854775808&step=1s", 400, "more than 1000000 bins"),
        ("nothing", 404, "no route matches the path /api/v1/nothing"),
    ] {
        let (status, body) = pipeline.api.request(&format!("/api/v1/{query}"), &[]).unwrap();
        let response: Value = serde_json::from_str(&body).unwrap();
        let message = response["error"].as_str().unwrap();
        assert!(
            status == expected_status && message.contains(expected_message),
            "{query}: expected {expected_status} with {expected_message:?}, but received {status} {message:?}"
        );
    }
}
