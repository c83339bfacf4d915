//! The materialized views and their recommendation, through the real programs.

use bson::{Bson, Document, doc};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidemill_core::{DurationMs, HOUR, MINUTE, SECOND, TimeRange, Timestamp};
use tidemill_storage::to_bson_time;
use tidemill_tests::{
    ApiClient, ChildProcess, Database, Pipeline, RUNTIME, Topology, allocate_port, build_samples,
    format_loopback_address, now, wait_until, wait_until_ok,
};
use tidemill_views::Recommendation;

use crate::support::{
    data::{BASE_TIME, build_binning_example},
    views::{start_pipeline_with_policy, wait_for_view},
};

on_both_stores!(late_sample_updates_every_view);

fn count_documents(database: &Database, collection: &str, filter: Document) -> u64 {
    let collection = database.open_mongodb().collection::<Document>(collection);
    RUNTIME.block_on(collection.count_documents(filter).into_future()).unwrap()
}

fn get_count_mean_max(aggregate: &Document) -> (i32, f64, f64) {
    (
        aggregate.get_i32("count").unwrap(),
        aggregate.get_f64("mean").unwrap(),
        aggregate.get_f64("max").unwrap(),
    )
}

fn late_sample_updates_every_view(topology: Topology) {
    let mut pipeline = Pipeline::start(topology, 0);
    pipeline.configure("[[series]]\nmatch = 'a'\nhours = true\nbins = true\nfleet = true\nchanges = true\n");
    pipeline.add_writers(2);
    wait_until("the policy is published", || {
        pipeline.ingest([
            build_samples("a/b/t", [(BASE_TIME + 1000, 10.0), (BASE_TIME + 2050, 20.0)]),
            build_binning_example("a/article/t"),
        ]);
        pipeline.api.query_json("fleet") == json!(["a"])
    });
    assert_eq!(wait_for_view(&pipeline, "bins", "a/b/t")[0].get_i32("count").unwrap(), 2);
    pipeline.ingest([build_samples("a/b/t", [(BASE_TIME + 30 * SECOND, 60.0)])]);
    pipeline.writers[0].process.stop(Signal::KILL);

    assert_eq!(get_count_mean_max(&wait_for_view(&pipeline, "bins", "a/b/t")[0]), (3, 30.0, 60.0));

    let fleet_document = wait_for_view(&pipeline, "fleet", "a").pop().unwrap();
    let first_member = fleet_document.get_array("members").unwrap()[0].as_document().unwrap();
    assert_eq!(get_count_mean_max(first_member), (3, 30.0, 60.0));
    let fleet_response = pipeline.api.query_json(&format!("fleet?group=a&at={BASE_TIME}"));
    assert_eq!(fleet_response["start"], json!(BASE_TIME));
    assert_eq!(fleet_response["member_count"], json!(1));
    assert_eq!(fleet_response["members"][0]["max"], json!(60.0));

    let hour_document =
        Bson::from(wait_for_view(&pipeline, "hours", "a/b/t").remove(0)).into_relaxed_extjson();
    let slot_values = [("00", "02", "0"), ("00", "30", "0"), ("00", "30", "1"), ("59", "59", "9")]
        .map(|(minute, second, tenth)| hour_document["values"][minute][second].get(tenth).cloned());
    assert_eq!(slot_values, [json!(20.0), json!(60.0), Value::Null, Value::Null].map(Some));
    assert_eq!(hour_document["type"], "t");

    let changes_document = wait_for_view(&pipeline, "changes", "a/b/t").remove(0);
    let runs = changes_document.get_array("values").unwrap();
    let run_seconds =
        Vec::from_iter(runs.iter().map(|run| run.as_document().unwrap().get_f64("length").unwrap()));
    assert_eq!(run_seconds, [1.05, 27.95, 600.0]);

    for step in ["1m", "1h", "1d", "1mo"] {
        let query = format!("bins?series=a/b/t&from={BASE_TIME}&to={}&step={step}", BASE_TIME + HOUR);
        let bins = pipeline.api.query_json(&query);
        assert_eq!(
            json!([bins["count"][0], bins["mean"][0], bins["max"][0]]),
            json!([3, 30.0, 60.0]),
            "{query}"
        );
    }
    let example_bins = wait_for_view(&pipeline, "bins", "a/article/t");
    assert_eq!(
        Vec::from_iter(example_bins.iter().map(|bin| bin.get_array("readings").unwrap().len())),
        [11, 1]
    );
}

#[test]
fn late_and_future_samples_do_not_block_live_windows() {
    const WINDOW: DurationMs = 2 * SECOND;
    let pipeline = start_pipeline_with_policy(
        Topology::SharedMongod,
        "[[series]]\nmatch = 'a'\nbins = { window = '2s' }\nchanges = true",
    );
    let producer = pipeline.start_producer("live");
    let commit_live_sample = || producer.commit(&build_samples("a/b/t", [(now(), 1.0)]));
    let get_sample_count = |time: Timestamp| {
        let filter = doc! { "start": to_bson_time(time.floor_to(WINDOW)) };
        pipeline.database.find_documents("bins", filter).first().map(|bin| bin.get_i32("count").unwrap())
    };

    let next_window_time = now() + WINDOW;
    wait_until("a live window is materialized", || {
        commit_live_sample();
        get_sample_count(next_window_time).is_some()
    });
    producer.commit(&build_samples("a/b/t", [(BASE_TIME, 5.0), (now() + HOUR, 5.0)]));
    let next_window_time = now() + WINDOW;
    wait_until("the late window and a further live window are materialized", || {
        commit_live_sample();
        get_sample_count(BASE_TIME) == Some(1) && get_sample_count(next_window_time).is_some()
    });
}

#[test]
fn policy_change_backfills_enabled_views_and_removes_disabled_ones() {
    let mut pipeline = Pipeline::start(Topology::SharedMongod, 1);
    let start = now().floor_to(HOUR) - 48 * HOUR;
    let samples = TimeRange { from: start, to: start + 40 * HOUR }
        .step_by(5000)
        .map(|time| (time, time.offset_within(17) as f64));
    pipeline.ingest([build_samples("a/b/t", samples)]);

    pipeline.configure("[[series]]\nmatch = 'a'\nhours = true\nbins = { keep = '24h' }");
    pipeline.add_writers(1);
    let size_estimate = pipeline.writers[2].process.wait_for_line("hours is now on for 1 series");
    assert!(size_estimate.contains(" MB in 40 documents"), "{size_estimate}");
    assert_eq!(wait_for_view(&pipeline, "hours", "a/b/t").len(), 40);
    std::assert_matches!(wait_for_view(&pipeline, "bins", "a/b/t").len(), 900..=960);
    wait_until("a writer logs the backfill's progress", || {
        pipeline.writers.iter().any(|writer| writer.process.read_output().contains("history is built"))
    });

    pipeline.configure("[[series]]\nmatch = 'a'\nbins = { window = '1h' }");
    pipeline.add_writers(1);
    wait_until("the hours view is removed", || pipeline.database.find_documents("hours", doc! {}).is_empty());
    assert_eq!(wait_for_view(&pipeline, "bins", "a/b/t").len(), 40);
}

#[test]
fn existing_hour_document_is_patched_and_equals_a_full_rebuild() {
    let pipeline = start_pipeline_with_policy(
        Topology::SharedMongod,
        "[[series]]\nmatch = 'a'\nhours = true\n[[series]]\nmatch = 'a/coarse'\nhours = { slot = '10s' }",
    );
    let series_names = ["a/fine/t", "a/coarse/t"];
    let ingest_and_count_hours = |offsets: &[DurationMs]| {
        let samples = offsets.iter().map(|offset| (BASE_TIME + *offset, *offset as f64));
        pipeline.ingest(series_names.map(|series| build_samples(series, samples.clone())));
        series_names.map(|series| wait_for_view(&pipeline, "hours", series).len())
    };
    assert_eq!(ingest_and_count_hours(&[5 * MINUTE + 150]), [1, 1]);

    // The database profiler distinguishes a write of a whole document, which is an upsert, from a patch.
    let mongodb = pipeline.database.open_mongodb();
    RUNTIME.block_on(mongodb.run_command(doc! { "profile": 2 }).into_future()).unwrap();
    let count_upserts = || {
        let filter =
            doc! { "ns": format!("{}.hours", mongodb.name()), "op": "update", "command.upsert": true };
        count_documents(&pipeline.database, "system.profile", filter)
    };
    for offsets in [&[5 * MINUTE + 120, 6 * MINUTE][..], &[0], &[58 * MINUTE + 30_000, HOUR - 1]] {
        assert_eq!(ingest_and_count_hours(offsets), [1, 1]);
    }
    assert_eq!(count_upserts(), 0);
    assert_eq!(ingest_and_count_hours(&[HOUR - 2, HOUR]), [2, 2]);
    assert!(count_upserts() > 0);
}

/// Returns the number of inserts and updates in the `bins` collection, from WiredTiger's statistics.
fn count_writes_to_bins(database: &Database) -> u64 {
    let mongodb = database.open_mongodb();
    let statistics =
        RUNTIME.block_on(mongodb.run_command(doc! { "collStats": "bins" }).into_future()).unwrap();
    let cursor_statistics = &Bson::from(statistics).into_relaxed_extjson()["wiredTiger"]["cursor"];
    ["insert calls", "update calls", "modify"]
        .iter()
        .filter_map(|counter| cursor_statistics[counter].as_u64())
        .sum()
}

#[test]
fn hotel_needs_one_bin_and_about_one_write_per_room_and_minute() {
    let mut pipeline = Pipeline::start(Topology::Standalone, 0);
    // The write count is measured at the default compaction interval.
    pipeline.writer_flags.retain(|flag| !flag.starts_with("--fold-interval"));
    pipeline.add_writers(1);
    let _simulator =
        pipeline.spawn_tidemill(&["sim", "hotel", "--rooms", "1000", "--broker", &pipeline.broker_url()]);
    pipeline.api.wait_for_samples("hotel/2050/temperature", 1);
    // The first minute in which every room reports from start to end.
    let window_start = now().floor_to(MINUTE) + MINUTE;
    let window_end = window_start + MINUTE;
    // The two waits together may exceed the timeout of one.
    wait_until("the first complete window is 10 s old", || now() > window_start + 10 * SECOND);
    wait_until("every room has a complete bin for that window", || {
        let filter = doc! { "start": to_bson_time(window_start), "count": 12 };
        count_documents(&pipeline.database, "bins", filter) == 1000
    });

    let document_count = count_documents(&pipeline.database, "bins", doc! {});
    let write_count = count_writes_to_bins(&pipeline.database);
    println!(
        "{document_count} documents from {write_count} writes, {} ms after the window closed",
        now() - window_end
    );
    assert!(
        (document_count..=document_count * 5 / 4).contains(&write_count),
        "{document_count} documents took {write_count} writes"
    );
    let floors =
        pipeline.api.query_json(&format!("bins?match=hotel&group=floor&from={window_start}&to={window_end}"));
    assert!(
        floors.as_array().unwrap().iter().map(|floor| &floor["count"]).eq([&json!([600]); 20]),
        "{floors}"
    );
    let fleet = pipeline.api.query_json(&format!("fleet?group=hotel/*/temperature&at={window_start}"));
    assert_eq!(fleet["member_count"], 1000);
}

#[test]
fn documented_mongodb_queries_return_the_expected_results() {
    let pipeline = start_pipeline_with_policy(
        Topology::SharedMongod,
        "[[series]]\nmatch = 'office'\nhours = true\nchanges = true",
    );
    let output = pipeline.run_command(&["sim", "hotel", "--rooms=120", "--span=10m"]).unwrap();
    assert!(output.contains("accepted 14400 readings"), "{output}");
    pipeline.api.wait_for_samples("hotel/320/temperature", 120);
    pipeline.ingest([build_samples(
        "office/desks/temperature",
        [(BASE_TIME, 20.0), (BASE_TIME + 30 * SECOND, 22.0), (BASE_TIME + MINUTE, 23.0)],
    )]);
    let anomalies = pipeline.api.query_json("anomalies?match=hotel&below=68&above=80");
    let select_anomaly_counts = |field: &str| -> Value {
        let mut rooms = anomalies.as_array().unwrap().iter().filter(|room| room[field] != 0).peekable();
        assert!(rooms.peek().is_some(), "the simulated hotel has no anomaly");
        rooms.map(|room| json!({ "_id": room["series"], field: room[field] })).collect()
    };
    // One predicate for each query of the manual, in the manual's order.
    let predicates: [&dyn Fn(&Value) -> bool; 6] = [
        &|minutes| *minutes == json!([{ "_id": "00", "mean": 21.0 }, { "_id": "01", "mean": 23.0 }]),
        &|bins| bins.as_array().unwrap().len() == 5 && bins[0]["count"] == 12,
        &|rooms| *rooms == select_anomaly_counts("bins"),
        &|rooms| *rooms == select_anomaly_counts("readings"),
        &|rooms| {
            rooms.as_array().unwrap().len() == 3 && rooms[0]["mean"].as_f64() >= rooms[2]["mean"].as_f64()
        },
        &|runs| runs[0]["value"] == 23.0 && runs[0]["length"] == 600.0,
    ];
    let manual = include_str!("../../docs/models.md");
    let queries: Vec<_> =
        manual.split("```js\ndb.").skip(1).map(|block| block.split_once(")\n```").unwrap().0).collect();
    assert_eq!(queries.len(), predicates.len());
    for (query, is_expected) in queries.into_iter().zip(predicates) {
        let (collection, stages) = query.split_once(".aggregate(").unwrap();
        wait_until_ok(|| {
            let documents = pipeline.database.aggregate(collection, serde_json::from_str(stages).unwrap());
            let result = Bson::from(documents).into_relaxed_extjson();
            is_expected(&result).ok_or(format!("{query} returned {result}"))
        });
    }
}

#[test]
fn recommendations_depend_on_the_data_and_not_on_series_names() {
    let directory = TempDir::new().unwrap();
    let api = ApiClient::new(allocate_port());
    let [http_address, mqtt_address] = [api.port, allocate_port()].map(format_loopback_address);
    let _demo = ChildProcess::spawn_tidemill(
        directory.path(),
        &["demo", "--http-listen", &http_address, "--mqtt-listen", &mqtt_address],
    );
    api.wait_until_ready();
    wait_until("the demo's history is stored", || {
        api.get::<Value>("latest?series=demo/kitchen_door/sound_intensity", &[])
            .is_ok_and(|latest| latest[0]["live"] == true)
            && api.get_metric("tidemill_edge_backlog_batches") == 0.0
    });
    let run_command = |arguments: &[&str]| {
        let mut process = ChildProcess::spawn_tidemill(directory.path(), arguments);
        assert!(process.wait().success(), "{}", process.read_output());
        process.read_output()
    };
    let api_flag = format!("--api=http://{http_address}");
    let get_recommendation = |series| {
        let output = run_command(&["advise", series, "--json", &api_flag]);
        serde_json::from_str::<Vec<Recommendation>>(&output).unwrap().remove(0)
    };

    let output = run_command(&["advise", "demo/desks/temperature", &api_flag]);
    assert!(output.contains("[[series]]\nmatch = \"demo/desks/temperature\""), "{output}");
    let for_temperature = get_recommendation("demo/desks/temperature");
    std::assert_matches!(
        for_temperature.recommended_candidate.as_str(),
        "hours of 10s" | "hours of 1m" | "changes",
        "{output}"
    );
    assert_eq!(get_recommendation("demo/hallway/motion").recommended_candidate, "buckets");

    // Swap the metric names.
    run_command(&["rename", "demo/desks/temperature", "x/y/sound_intensity"]);
    run_command(&["rename", "demo/kitchen_door/sound_intensity", "x/y/temperature"]);
    assert_eq!(
        get_recommendation("x/y/sound_intensity").recommended_candidate,
        for_temperature.recommended_candidate
    );
    let for_sound = get_recommendation("x/y/temperature");
    assert!(
        for_sound.recommended_candidate == "changes"
            && for_sound.max_slot_ms <= Some(100)
            && for_sound.reason.contains("do not coarsen"),
        "{for_sound:?}"
    );

    // A writer accepts the recommended configuration.
    let config_path = directory.path().join("recommended.toml");
    std::fs::write(&config_path, for_sound.configuration + &for_temperature.configuration).unwrap();
    let writer_http = ApiClient::new(allocate_port());
    let _writer = ChildProcess::spawn_tidemill(
        directory.path(),
        &[
            "stream-writer",
            &format!("--config={}", config_path.display()),
            &format!("--broker=mqtt://{mqtt_address}"),
            &format!("--http-listen={}", format_loopback_address(writer_http.port)),
        ],
    );
    writer_http.wait_until_ready();
}
