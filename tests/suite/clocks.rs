//! Servers and sources with wrong clocks, and services that start with other settings.

use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tidemill_core::{Column, DAY, HOUR, MINUTE, Point, SeriesKind};
use tidemill_tests::{FakeSystemClock, MqttClient, Pipeline, Topology, build_samples, now, wait_until};
use tidemill_wire::{BatchId, encode_batch};

use crate::server::{Server, write_config};

on_both_stores!(
    start_with_the_clock_ten_years_ahead_loses_nothing,
    start_without_series_rules_keeps_them_until_they_are_cleared,
);

const SERIES: &str = "lab/fridge/temperature";

fn count_samples(pipeline: &Pipeline) -> usize {
    pipeline.api.get_samples(SERIES).unwrap().time.len()
}

fn wait_for_status_text(pipeline: &Pipeline, text: &str) {
    wait_until(&format!("status contains {text:?}"), || {
        pipeline.api.query_json("status").to_string().contains(text)
    });
}

/// Runs a command that works on the store itself, with the writers' configuration file.
fn run_store_command(pipeline: &Pipeline, arguments: &[&str]) {
    let flags = pipeline.writer_flags.iter().map(String::as_str);
    let flags = flags.filter(|flag| !flag.starts_with("--broker") && !flag.starts_with("--fold-interval"));
    let mut process = pipeline.spawn_tidemill(&Vec::from_iter(arguments.iter().copied().chain(flags)));
    assert!(process.wait().success(), "{}", process.read_output());
}

fn start_with_the_clock_ten_years_ahead_loses_nothing(topology: Topology) {
    let mut pipeline = Pipeline::start(topology, 1);
    let expired_age = 6 * 366;
    pipeline.ingest([build_samples(
        SERIES,
        (1..=30).chain([expired_age]).rev().map(|age| (now() - age * DAY, 4.0)),
    )]);
    pipeline.writers.clear();

    pipeline.configure("[[series]]\nmatch = 'lab'\nkeep_samples = '90d'\nkeep = '5y'");
    let clock = FakeSystemClock::new(pipeline.path(), now() + 3653 * DAY);
    let flags = pipeline.writer_flags.iter().map(String::as_str);
    let writer = clock.spawn_tidemill(&Vec::from_iter(["stream-writer"].into_iter().chain(flags)));
    wait_until("retention has run", || count_samples(&pipeline) <= 30);
    pipeline.ingest([build_samples(SERIES, [(now(), 5.0)])]);
    wait_for_status_text(&pipeline, "clock has jumped 3653d");
    drop(writer);

    pipeline.add_writer(SeriesKind::Stream);
    pipeline.ingest([build_samples(SERIES, [(now(), 6.0)])]);
    assert_eq!(count_samples(&pipeline), 32);
    wait_for_status_text(&pipeline, "clock had jumped 3653d");
    run_store_command(&pipeline, &["clock", "confirm", "--yes"]);
}

fn start_without_series_rules_keeps_them_until_they_are_cleared(topology: Topology) {
    let mut pipeline = Pipeline::start(topology, 0);
    let get_floor = |pipeline: &Pipeline| pipeline.api.query_json("series")[0]["labels"]["floor"].clone();
    pipeline.configure("[[series]]\nmatch = 'lab'\nlabels = { floor = '2' }");
    pipeline.add_writer(SeriesKind::Stream).process.wait_for_line("the stored policy is in force");
    pipeline.writers.clear();
    pipeline.configure("");
    pipeline.add_writer(SeriesKind::Stream);
    pipeline.ingest([build_samples(SERIES, [(now(), 4.0)])]);
    wait_for_status_text(&pipeline, "tidemill config apply");
    assert_eq!(get_floor(&pipeline), json!("2"));

    run_store_command(&pipeline, &["config", "apply"]);
    assert_eq!(get_floor(&pipeline), Value::Null);
}

#[test]
fn sources_with_skewed_clocks_fire_limit_alerts_and_are_not_silent() {
    let directory = TempDir::new().unwrap();
    let rules = "[[alert]]\nname = 'warm'\nmatch = 'lab'\nabove = 8\nfor = '1s'\n\
                 [[alert]]\nname = 'dead'\nmatch = 'lab'\nsilent = '1s'";
    let config_flag = write_config(directory.path(), rules);
    let server = Server::start(directory, &["up", &config_flag]);
    let client = MqttClient::connect(server.mqtt_port);
    let skews = [("slow", -10 * MINUTE), ("slower", -HOUR), ("fast", HOUR)];
    let list_rules = || {
        let alerts = server.http.query_json("alerts");
        Vec::from_iter(
            alerts.as_array().unwrap().iter().map(|alert| alert["rule"].as_str().unwrap().to_owned()),
        )
    };
    let mut sequence = 0;
    wait_until("each source has an alert", || {
        sequence += 1;
        for (name, skew) in skews {
            let time = now() + skew;
            let series = format!("lab/{name}/temperature").parse().unwrap();
            let column = Column::new(series, "°C", vec![Point::sample(time, 30.0, 0).unwrap()]);
            let payload = encode_batch(BatchId { producer_id: 1, sequence }, time, &[column]);
            client.publish(&format!("tidemill/v1/stream/lab/{name}"), payload);
        }
        // This is the sources' reporting interval.
        std::thread::sleep(Duration::from_millis(200));
        list_rules().len() >= skews.len()
    });
    assert_eq!(list_rules(), ["warm"; 3]);
    assert_eq!(server.http.query_json("status").to_string().matches("clock skew").count(), 3);
}
