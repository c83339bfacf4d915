//! Deletion, renaming and retention, through the real programs.

use bson::doc;
use serde_json::json;
use tidemill_bus::Readings;
use tidemill_core::{DAY, Event, HOUR, MINUTE, Timestamp};
use tidemill_tests::{Pipeline, TestProducer, Topology, build_events, build_samples, now, wait_until};

use crate::support::{
    data::{BASE_TIME, build_closed_event},
    views::{BINS_POLICY, start_pipeline_with_policy, wait_for_view},
};

on_both_stores!(
    deletion_applies_to_delayed_batches_and_frees_the_series_name,
    rename_applies_to_batches_that_are_still_in_an_outbox,
    retention_keeps_rollups_and_rejects_older_samples,
);

const EVENT_DURATION: i64 = 10;

fn build_event(start: Timestamp) -> Event {
    build_closed_event(start, EVENT_DURATION)
}

fn build_fahrenheit_sample(series: &str, time: Timestamp, value: f64) -> Readings {
    let mut readings = build_samples(series, [(time, value)]);
    readings.streams[0].unit = "°F".to_owned();
    readings
}

fn list_series_names(pipeline: &Pipeline) -> Vec<String> {
    let response = pipeline.api.query_json("series");
    response.as_array().unwrap().iter().map(|series| series["name"].as_str().unwrap().to_owned()).collect()
}

fn get_latest_rejection_reason(pipeline: &Pipeline) -> String {
    pipeline.api.query_json("rejects")[0]["reason"].as_str().unwrap().to_owned()
}

fn deletion_applies_to_delayed_batches_and_frees_the_series_name(topology: Topology) {
    let pipeline = start_pipeline_with_policy(topology, BINS_POLICY);
    let api = &pipeline.api;
    let batches = ["sim/a/t", "simile/a/t"]
        .map(|series| build_samples(series, [0, 1, 2].map(|minute| (BASE_TIME + minute * MINUTE, 1.0))));
    pipeline.ingest(batches.iter().cloned().chain([build_events("sim/a/e", [build_event(BASE_TIME)])]));
    let delayed_producer = TestProducer::offline(pipeline.path(), "delayed");
    batches.iter().for_each(|readings| delayed_producer.commit(readings));

    let error = pipeline.run_command(&["delete", "sim"]).unwrap_err();
    assert!(error.contains("sim/a/e\nsim/a/t\n") && error.contains("--yes"), "{error}");
    assert_eq!(list_series_names(&pipeline).len(), 3);

    pipeline.run_command(&["delete", "sim", "--yes"]).unwrap();
    pipeline
        .run_command(&["delete", "simile/a/t", "--from=2026-03-10T10:01Z", "--to=2026-03-10T10:02Z", "--yes"])
        .unwrap();
    delayed_producer.connect(pipeline.mqtt_port);
    delayed_producer.wait_until_acknowledged();
    assert_eq!(list_series_names(&pipeline), ["simile/a/t"]);
    assert_eq!(api.get_samples("simile/a/t").unwrap().time, [BASE_TIME, BASE_TIME + 2 * MINUTE]);
    assert!(get_latest_rejection_reason(&pipeline).contains("deleted"));
    assert_eq!(wait_for_view(&pipeline, "bins", "simile/a/t").len(), 2);

    // Each deleted name is reused with the other series kind.
    pipeline.ingest([
        build_events("sim/a/t", [build_event(BASE_TIME)]),
        build_samples("sim/a/e", [(BASE_TIME, 5.0)]),
    ]);
    assert_eq!(api.get_events("sim/a/t").unwrap().start, [BASE_TIME]);
    assert_eq!(api.get_samples("sim/a/e").unwrap().value, [5.0]);
    if topology != Topology::Embedded {
        wait_until("the bins and blocks of sim/a/t are purged", || {
            ["bins", "blocks"].iter().all(|collection| {
                pipeline.database.find_documents(collection, doc! { "series": "sim/a/t" }).is_empty()
            })
        });
    }
}

fn rename_applies_to_batches_that_are_still_in_an_outbox(topology: Topology) {
    let pipeline = start_pipeline_with_policy(topology, BINS_POLICY);
    let api = &pipeline.api;
    pipeline.ingest([
        build_samples("a/jS5/t", [(BASE_TIME, 1.0)]),
        build_events("a/jS5/e", [build_event(BASE_TIME)]),
        build_samples("a/desk/t", [(BASE_TIME + HOUR, 3.0)]),
        build_fahrenheit_sample("a/wrong/t", BASE_TIME, 1.0),
    ]);
    let delayed_producer = TestProducer::offline(pipeline.path(), "delayed");
    delayed_producer.commit(&build_samples("a/jS5/t", [(BASE_TIME + MINUTE, 2.0)]));
    delayed_producer.commit(&build_fahrenheit_sample("a/jS5/t", BASE_TIME + 1, 212.0));

    let error = pipeline.run_command(&["rename", "a/jS5", "a/wrong", "--yes"]).unwrap_err();
    assert!(error.contains("has the unit \"°F\""), "{error}");
    let error = pipeline.run_command(&["rename", "a/jS5", "a/desk"]).unwrap_err();
    assert!(error.contains("a/jS5/t -> a/desk/t (exists)"), "{error}");

    pipeline.run_command(&["rename", "a/jS5", "a/desk", "--yes"]).unwrap();
    delayed_producer.connect(pipeline.mqtt_port);
    delayed_producer.wait_until_acknowledged();
    assert_eq!(list_series_names(&pipeline), ["a/desk/e", "a/desk/t", "a/wrong/t"]);
    assert_eq!(api.get_samples("a/desk/t").unwrap().value, [1.0, 2.0, 3.0]);
    assert_eq!(api.get_events("a/desk/e").unwrap().start, [BASE_TIME]);
    assert_eq!(wait_for_view(&pipeline, "bins", "a/desk/t").len(), 3);

    pipeline.run_command(&["rename", "a/desk/t", "a/jS5/t"]).unwrap();
    assert_eq!(api.get_samples("a/jS5/t").unwrap().value, [1.0, 2.0, 3.0]);

    // After the newest event is deleted, the renamed one is the latest again.
    pipeline.ingest([build_events("a/desk/e", [build_event(BASE_TIME + HOUR)])]);
    pipeline.database.wait_until_compacted();
    pipeline
        .run_command(&["delete", "a/desk/e", &format!("--from={}", BASE_TIME + MINUTE), "--yes"])
        .unwrap();
    assert_eq!(api.query_json("latest?series=a/desk/e")[0]["time"], (BASE_TIME + EVENT_DURATION).as_millis());
}

fn retention_keeps_rollups_and_rejects_older_samples(topology: Topology) {
    let mut pipeline = start_pipeline_with_policy(topology, BINS_POLICY);
    let api = pipeline.api.clone();
    let today = now().floor_to(DAY);
    let days @ [expired_day, downsampled_day, recent_day] = [100, 50, 1].map(|age| today - age * DAY);
    let build_history =
        |series| build_samples(series, days.into_iter().flat_map(|day| [(day, 20.0), (day + 54_000, 30.0)]));
    pipeline.ingest([
        build_history("a/b/t"),
        build_history("kept/b/t"),
        build_events("a/b/e", days.map(build_event)),
    ]);
    let event_across_cutoff = build_closed_event(expired_day, downsampled_day - expired_day);
    pipeline.ingest([build_events("a/b/pump", [build_event(expired_day - DAY), event_across_cutoff])]);
    let bins_query = format!("bins?series=a/b/t&from={downsampled_day}&to={}", downsampled_day + HOUR);
    let original_bins = api.query_json(&bins_query);

    pipeline.configure(&format!("{BINS_POLICY}[[series]]\nmatch = 'a'\nkeep_samples = '30d'\nkeep = '90d'"));
    pipeline.add_writers(1);
    pipeline.writers[2].process.wait_for_line("samples of a are dropped after 30d");
    wait_until("only the recent samples of a/b/t remain", || {
        api.get_samples("a/b/t").is_ok_and(|samples| samples.time.len() == 2)
    });
    assert_eq!(api.query_json(&bins_query), original_bins);
    assert_eq!(api.query_json("bins?series=a/b/t&from=-200d&step=10y")["count"], json!([4]));
    assert_eq!(api.get_events("a/b/e").unwrap().start, [downsampled_day, recent_day]);
    assert_eq!(api.get_samples("kept/b/t").unwrap().time.len(), 6);
    assert_eq!(api.get_events("a/b/pump").unwrap().start, [expired_day]);
    assert_eq!(wait_for_view(&pipeline, "bins", "a/b/t").len(), 1);

    // Both bounds of this range fall inside a minute rollup.
    let parameters =
        format!("match=a&from={}&to={}&above=99", downsampled_day + 70_000, downsampled_day + 130_000);
    assert_eq!(api.query_json(&format!("excursions?{parameters}")), json!([]));
    assert_eq!(api.query_json(&format!("anomalies?{parameters}"))[0]["coverage"], json!(1.0));

    pipeline.ingest([build_samples("a/b/t", [(downsampled_day + 1, 99.0)])]);
    let reason = get_latest_rejection_reason(&pipeline);
    assert!(reason.starts_with("retention keeps no samples before"), "{reason}");
    assert_eq!(api.query_json(&bins_query), original_bins);
}
