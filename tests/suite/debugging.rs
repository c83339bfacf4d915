//! The tools that `docs/debugging.md` describes.

use std::fs;

use serde_json::{Value, json};
use tidemill_core::{Event, EventState, Timestamp};
use tidemill_tests::{
    ChildProcess, MqttClient, Pipeline, TestProducer, Topology, build_events, build_samples, start_mosquitto,
    wait_until, wait_until_ok,
};
use tidemill_wire::BatchId;

use crate::server::{allocate_address, assert_contains, assert_not_contains, expect_success};

/// Parses the JSON that `tap` prints after the first occurrence of `topic`.
fn wait_for_tap_message(tap: &ChildProcess, topic: &str) -> Value {
    let prefix = format!("{topic} ");
    serde_json::from_str(tap.wait_for_line(&prefix).strip_prefix(&prefix).unwrap()).unwrap()
}

/// Runs the shell block of `docs/debugging.md` that contains `keyword`, from the repository root, with the
/// pipeline's port and directory.
fn spawn_documented_script(pipeline: &Pipeline, keyword: &str) -> ChildProcess {
    let repository_root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let page = fs::read_to_string(format!("{repository_root}/docs/debugging.md")).unwrap();
    let mut shell_blocks = page.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    let script = shell_blocks
        .find(|block| block.contains(keyword))
        .unwrap()
        .replace("mosquitto_sub", &format!("mosquitto_sub -p {}", pipeline.mqtt_port))
        .replace("21.5", &format!("21.5 {}", pipeline.mqtt_port))
        .replace("/tmp/", &format!("{}/", pipeline.path().display()));
    ChildProcess::spawn(pipeline.path(), "sh", &["-ec", &format!("cd {repository_root}\n{script}")])
}

/// Waits until, for each element of `expected_lines`, one line of `tidemill status` contains all its fragments.
#[track_caller]
fn wait_for_status_lines(pipeline: &Pipeline, expected_lines: &[&[&str]]) {
    wait_until_ok(|| {
        let output = pipeline.run_command(&["status"])?;
        let has_line = |fragments: &&[&str]| {
            output.lines().any(|line| fragments.iter().all(|fragment| line.contains(fragment)))
        };
        expected_lines
            .iter()
            .all(has_line)
            .ok_or_else(|| format!("expected {expected_lines:?} in:\n{output}"))
    });
}

#[test]
fn live_topics_carry_live_readings_but_no_backlog() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let subscriber = ChildProcess::spawn(
        pipeline.path(),
        "mosquitto_sub",
        &["-t", "tidemill/live/#", "-v", "-p", &pipeline.mqtt_port.to_string()],
    );
    let probe = MqttClient::connect(pipeline.mqtt_port);
    wait_until("mosquitto_sub is subscribed", || {
        probe.publish("tidemill/live/probe", "x") && !subscriber.read_output().is_empty()
    });

    let producer = TestProducer::offline(pipeline.path(), "source");
    producer.commit(&build_samples("lab/kühl/temperature", [(Timestamp::from_millis(1000), 1.0)]));
    producer.connect(pipeline.mqtt_port);
    producer.wait_until_acknowledged();
    producer.commit(&build_samples(
        "lab/kühl/temperature",
        [(Timestamp::from_millis(2000), -5.0), (Timestamp::from_millis(2100), 0.1)],
    ));
    for (end_ms, state) in [(3000, EventState::Open), (8000, EventState::Open), (9500, EventState::Closed)] {
        producer.commit(&build_events(
            "lab/kühl/door",
            [Event {
                start: Timestamp::from_millis(3000),
                end: Timestamp::from_millis(end_ms),
                state,
                hold_timeout: 9,
                revision: 0,
            }],
        ));
    }
    subscriber.wait_for_line("closed");
    assert_eq!(
        subscriber.read_output().lines().filter(|line| !line.contains("probe")).collect::<Vec<_>>(),
        [
            r#"tidemill/live/lab/kühl/temperature {"time":2000,"value":-5.0,"unit":"°C"}"#,
            r#"tidemill/live/lab/kühl/temperature {"time":2100,"value":0.1,"unit":"°C"}"#,
            r#"tidemill/live/lab/kühl/door {"time":3000,"value":1.0,"unit":"","state":"open","start":3000,"length":0.0}"#,
            r#"tidemill/live/lab/kühl/door {"time":9500,"value":0.0,"unit":"","state":"closed","start":3000,"length":6.5}"#,
        ]
    );
}

#[test]
fn tap_decodes_batches_and_acks_on_mosquitto() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    pipeline.broker = Some(start_mosquitto(pipeline.path(), pipeline.mqtt_port));
    pipeline.add_writers(1);
    let unfiltered_tap = pipeline.spawn_tidemill(&["tap", "--broker", &pipeline.broker_url()]);
    let ack_tap = pipeline.spawn_tidemill(&["tap", "--broker", &pipeline.broker_url(), "tidemill/v1/ack/#"]);
    unfiltered_tap.wait_for_line("listening");
    ack_tap.wait_for_line("listening");
    let producer = pipeline.start_producer("source");
    producer.commit(&build_samples("lab/a/t", [(Timestamp::from_millis(1000), 21.5)]));

    let batch = wait_for_tap_message(&unfiltered_tap, "tidemill/v1/stream/test/source");
    assert_eq!(
        batch["columns"],
        json!([{ "series": "lab/a/t", "unit": "°C", "time": [1000], "value": [21.5] }])
    );
    let ack = wait_for_tap_message(&ack_tap, "tidemill/v1/ack/test/source");
    assert_eq!(ack, json!({ "outbox": batch["outbox"], "sequences": [1] }));
    assert_not_contains(&ack_tap.read_output(), "lab/a/t");
}

#[test]
fn documented_protoc_command_decodes_a_batch_of_the_documented_publisher() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let mut decoder = spawn_documented_script(&pipeline, "--decode");
    // The decoder does not report when it has subscribed, so the publisher runs repeatedly.
    wait_until("protoc has decoded a batch", || {
        assert_eq!(expect_success(spawn_documented_script(&pipeline, "publish.py")), "stored\n");
        !decoder.is_running()
    });
    assert_contains(&decoder.read_output(), "series: \"lab/bench/temperature\"");
    assert_contains(&decoder.read_output(), "values: 21.5");
    assert_eq!(pipeline.api.get_samples("lab/bench/temperature").unwrap().value[0], 21.5);
}

#[test]
fn status_shows_backlogs_last_contacts_writers_and_rejections() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let batch = tidemill_wire::encode_batch(
        BatchId { producer_id: 1, sequence: 1 },
        Timestamp::UNIX_EPOCH,
        &build_samples("lab/a/t", [(Timestamp::from_millis(1), 1.0)]).streams,
    );
    let publisher = MqttClient::connect(pipeline.mqtt_port);
    publisher.publish("tidemill/v1/stream/lab/script", batch);
    publisher.publish("tidemill/v1/event/lab/script", "not protobuf");
    let unreachable_brickd = allocate_address();
    let mut edge = pipeline.spawn_tidemill(&[
        "edge",
        "--source=pi",
        "--brickd",
        &unreachable_brickd,
        "--broker",
        &pipeline.broker_url(),
    ]);
    wait_for_status_lines(
        &pipeline,
        &[
            &["office/pi", " s ago", "none", "cannot record from brickd"],
            &["lab/script", " s ago", "does not report"],
            &["stream-writer", "online"],
            &["bucket-writer", "online"],
            &["broker", "online"],
            &["tidemill/v1/event/lab/script", "not a tidemill.v1.Batch"],
        ],
    );

    edge.kill();
    pipeline.writers[0].process.kill();
    let producer = pipeline.start_producer("waiting");
    for time in (0..3).map(Timestamp::from_millis) {
        producer.commit(&build_samples("lab/a/t", [(time, 1.0)]));
    }
    // A restarted API rebuilds the status from the retained messages.
    pipeline.api_server.kill();
    pipeline.api_server.start();
    wait_for_status_lines(
        &pipeline,
        &[
            &["office/pi", " s ago", "offline"],
            &["test/waiting", "3 readings, oldest"],
            &["no stream-writer is running"],
        ],
    );
}
