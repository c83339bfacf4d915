//! Each accepted reading is stored exactly once. Each test injects one kind of outage.

use std::{ops::RangeInclusive, thread::sleep, time::Duration};

use rustix::process::Signal;
use serde_json::{Value, json};
use tidemill_bus::Readings;
use tidemill_core::{Event, EventState, HOUR, SeriesKind, Timestamp};
use tidemill_tests::{
    MqttClient, Pipeline, Proxy, ProxyMode, TestProducer, Topology, build_events, build_samples,
    start_mosquitto, wait_until, wait_until_ok,
};
use tidemill_wire::{BatchId, Message, proto};

use crate::server::assert_contains;

on_both_stores!(
    writer_and_broker_crashes_lose_no_readings,
    invalid_batches_are_rejected_without_blocking_ingestion
);

const STREAM_SERIES: &str = "lab/freezer/temperature";
const EVENT_SERIES: &str = "lab/freezer/door";

fn compute_timestamp(number: i64) -> Timestamp {
    Timestamp::from_millis(1_700_000_000_007) + number * 1001
}

/// Makes one commit for each number. It has two batches: a sample with that value, and an event.
fn commit_readings(producer: &TestProducer, numbers: RangeInclusive<i64>) {
    for number in numbers {
        let event = Event {
            start: compute_timestamp(number),
            end: compute_timestamp(number) + 5,
            state: EventState::Closed,
            hold_timeout: 0,
            revision: 0,
        };
        producer.commit(&Readings {
            events: build_events(EVENT_SERIES, [event]).events,
            ..build_samples(STREAM_SERIES, [(compute_timestamp(number), number as f64)])
        });
    }
}

/// Asserts that exactly the readings of `numbers` are stored, both before and after compaction.
#[track_caller]
fn assert_stored(pipeline: &Pipeline, producer: &TestProducer, numbers: RangeInclusive<i64>) {
    producer.wait_until_acknowledged();
    let (expected_times, expected_values): (Vec<_>, Vec<_>) =
        numbers.map(|number| (compute_timestamp(number), number as f64)).unzip();
    for _ in 0..2 {
        let samples = wait_until_ok(|| pipeline.api.get_samples(STREAM_SERIES));
        assert_eq!(samples.time, expected_times);
        assert_eq!(samples.value, expected_values);
        assert_eq!(pipeline.api.get_events(EVENT_SERIES).unwrap().start, expected_times);
        pipeline.database.wait_until_compacted();
    }
}

/// The values include -5, which other schemas use as a sentinel for a missing reading.
fn writer_and_broker_crashes_lose_no_readings(topology: Topology) {
    let mut pipeline = Pipeline::start(topology, 2);
    let producer = pipeline.start_producer("source");
    commit_readings(&producer, -9..=30);
    pipeline.writers[..2].iter_mut().for_each(|writer| writer.process.kill());
    commit_readings(&producer, 31..=60);
    producer.wait_until_acknowledged();
    commit_readings(&producer, 61..=90);
    pipeline.broker().kill();
    commit_readings(&producer, 91..=120);
    pipeline.broker().start();
    pipeline.writers[..2].iter_mut().for_each(|writer| writer.process.start());
    producer.wait_until_acknowledged();
    commit_readings(&producer, 121..=121);
    assert_stored(&pipeline, &producer, -9..=121);
}

#[test]
fn blackholed_connection_loses_no_readings() {
    let pipeline = Pipeline::start(Topology::SharedMongod, 2);
    let proxy = Proxy::start(pipeline.mqtt_port);
    let producer = TestProducer::start(pipeline.path(), "source", proxy.port);
    commit_readings(&producer, 1..=30);
    producer.wait_until_acknowledged();
    proxy.set_mode(ProxyMode::Blackhole);
    commit_readings(&producer, 31..=90);
    assert_eq!(producer.count_pending_batches(), 120);
    proxy.set_mode(ProxyMode::Forward);
    commit_readings(&producer, 91..=120);
    assert_stored(&pipeline, &producer, 1..=120);
}

#[test]
fn database_crash_followed_by_writer_crashes_loses_no_readings() {
    let mut pipeline = Pipeline::start(Topology::Standalone, 2);
    let producer = pipeline.start_producer("source");
    commit_readings(&producer, 1..=40);
    pipeline.api.wait_for_samples(STREAM_SERIES, 1);
    pipeline.database.servers[0].0.kill();
    commit_readings(&producer, 41..=100);
    pipeline.writers.iter_mut().for_each(|writer| writer.process.kill());
    pipeline.database.servers[0].0.start();
    pipeline.writers.iter_mut().for_each(|writer| writer.process.start());
    assert_stored(&pipeline, &producer, 1..=100);
}

#[test]
fn unreachable_database_is_logged_once_and_batches_stay_in_the_outbox() {
    /// A failed retry must log nothing, so there is no event to wait for.
    const RETRY_OBSERVATION_TIME: Duration = Duration::from_secs(4);
    let mut pipeline = Pipeline::start(Topology::Standalone, 0);
    pipeline.database.servers[0].0.kill();
    let producer = pipeline.start_producer("source");
    commit_readings(&producer, 1..=10);
    let store_name = format!("MongoDB at 127.0.0.1:{}", pipeline.database.servers[0].1);
    for kind in SeriesKind::ALL {
        pipeline.add_writer(kind);
    }
    let writer = &pipeline.writers[0];
    writer.process.wait_for_line(&store_name);
    sleep(RETRY_OBSERVATION_TIME);
    let log = writer.process.read_output();
    assert_eq!(log.lines().count(), 1, "{log}");
    let (status, body) = writer.http.request("/readyz", &[]).unwrap();
    assert_eq!(status, 503, "{body}");
    assert_contains(&body, &store_name);
    let query_error = pipeline.api.get_samples(STREAM_SERIES).unwrap_err();
    assert!(query_error.starts_with("503"), "{query_error}");
    assert_contains(&query_error, &store_name);
    assert_eq!(producer.count_pending_batches(), 20);

    pipeline.database.servers[0].0.start();
    assert_stored(&pipeline, &producer, 1..=10);
}

#[test]
fn writers_pause_on_low_mongodb_disk_space_and_batches_stay_in_the_outbox() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Standalone, true);
    pipeline.start_broker();
    pipeline.add_writers(1);
    pipeline.disk.as_ref().unwrap().set_free_bytes(400_000_000);
    let producer = pipeline.start_producer("source");
    commit_readings(&producer, 1..=10);
    for writer in &pipeline.writers {
        writer.process.wait_for_line("MB free, and new readings need 500 MB");
    }
    assert_eq!(producer.count_pending_batches(), 20);
    pipeline.disk.as_ref().unwrap().restore_capacity();
    assert_stored(&pipeline, &producer, 1..=10);
}

#[test]
fn backlog_of_5000_batches_is_delivered_through_mosquitto_with_default_settings() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    pipeline.broker = Some(start_mosquitto(pipeline.path(), pipeline.mqtt_port));
    let producer = pipeline.start_producer("source");
    commit_readings(&producer, 1..=2500);
    assert_eq!(producer.count_pending_batches(), 5000);
    pipeline.add_writers(2);
    assert_stored(&pipeline, &producer, 1..=2500);
}

#[test]
fn suspended_writer_does_not_block_the_other_series_kind() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let producer = pipeline.start_producer("source");
    // 700 batches exceed the capacity of the send window.
    pipeline.writers[1].process.send_signal(Signal::STOP);
    commit_readings(&producer, 1..=700);
    pipeline.api.wait_for_samples(STREAM_SERIES, 700);
    pipeline.writers[1].process.send_signal(Signal::CONT);
    pipeline.writers[0].process.send_signal(Signal::STOP);
    commit_readings(&producer, 701..=1400);
    wait_until("the events are stored", || {
        pipeline.api.get_events(EVENT_SERIES).is_ok_and(|events| events.start.len() == 1400)
    });
    pipeline.writers[0].process.send_signal(Signal::CONT);
    assert_stored(&pipeline, &producer, 1..=1400);
}

#[test]
fn live_reading_has_priority_over_a_backlog() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let proxy = Proxy::start(pipeline.mqtt_port);
    let producer = TestProducer::offline(pipeline.path(), "source");
    for hour in 0..300 {
        producer.commit(&build_samples(
            "lab/old/temperature",
            (0..1000).map(|offset| (Timestamp::from_millis(hour * HOUR + offset), 1.0)),
        ));
    }
    proxy.set_mode(ProxyMode::Throttle);
    producer.connect(proxy.port);
    pipeline.api.wait_for_samples("lab/old/temperature", 1);
    producer.commit(&build_samples(STREAM_SERIES, [(compute_timestamp(0), 0.0)]));
    pipeline.api.wait_for_samples(STREAM_SERIES, 1);
    let pending_count = producer.count_pending_batches();
    assert!(
        pending_count > 250,
        "only {pending_count} backlog batches were pending when the live reading arrived"
    );
    proxy.set_mode(ProxyMode::Forward);
    pipeline.api.wait_for_samples("lab/old/temperature", 300_000);
}

fn invalid_batches_are_rejected_without_blocking_ingestion(topology: Topology) {
    const TOPIC: &str = "tidemill/v1/stream/lab/script";
    let pipeline = Pipeline::start(topology, 1);
    let publisher = MqttClient::connect(pipeline.mqtt_port);
    let ack_subscriber = MqttClient::subscribe(pipeline.mqtt_port, "tidemill/v1/ack/lab/script");
    let encode_valid_batch = |sequence| {
        tidemill_wire::encode_batch(
            BatchId { producer_id: 9, sequence },
            Timestamp::UNIX_EPOCH,
            &build_samples(
                STREAM_SERIES,
                [(Timestamp::from_millis(sequence as i64), 1.0), (Timestamp::from_millis(9), 2.0)],
            )
            .streams,
        )
    };
    let encode_modified_batch = |sequence, modify: fn(&mut proto::Batch)| {
        let mut message = proto::Batch::decode(&encode_valid_batch(sequence)[..]).unwrap();
        modify(&mut message);
        message.encode_to_vec()
    };
    publisher.publish(TOPIC, "not protobuf");
    publisher.publish("tidemill/v1/stream/lab", encode_valid_batch(1));
    publisher.publish(TOPIC, encode_modified_batch(2, |batch| batch.version = 3));
    publisher.publish(TOPIC, encode_modified_batch(3, |batch| batch.streams[0].values[1] = f64::NAN));
    publisher.publish(TOPIC, encode_modified_batch(4, |batch| batch.streams[0].unit = "°F".to_owned()));

    let mut acknowledged_sequences = Vec::new();
    while acknowledged_sequences.len() < 2 {
        acknowledged_sequences.extend(proto::Ack::decode(ack_subscriber.receive().1).unwrap().sequences);
    }
    assert_eq!(acknowledged_sequences, [3, 4]);
    assert_eq!(pipeline.api.get_samples(STREAM_SERIES).unwrap().time, [Timestamp::from_millis(3)]);
    let rejections: Vec<Value> = pipeline.api.get("rejects", &[]).unwrap();
    let mut rejection_counts: Vec<_> =
        rejections.iter().map(|rejection| json!([rejection["reason"], rejection["count"]])).collect();
    rejection_counts.sort_by_key(Value::to_string);
    let expected = json!([
        ["the batch has version 3 and this program knows 2; upgrade it", 1],
        ["the payload is not a tidemill.v1.Batch", 1],
        ["the series has the unit \"°C\", not \"°F\"", 2],
        ["the topic is not tidemill/v1/stream/<site>/<source>", 1],
        ["the value is not a finite number", 1],
    ]);
    assert_eq!(json!(rejection_counts), expected);
}
