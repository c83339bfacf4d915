//! The ownership election, which lets the writers of only one store consume from a broker.
//!
//! The unit tests of the election in `tidemill-bus` check with paused time that fencing outlasts every timeout.

use std::{ops::Range, path::Path};

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;
use tidemill_core::Timestamp;
use tidemill_tests::{
    ApiClient, ChildProcess, MqttClient, Pipeline, TestProducer, Topology, allocate_port, build_samples,
    start_mosquitto, wait_until,
};

use crate::server::{assert_contains, format_broker_flag, format_http_flag, format_mqtt_flag};

const FENCING_REASON: &str = "this broker serves another store";
const CLAIM_FILTER: &str = "tidemill/claim/#";
const SERIES: &str = "a/b/t";

/// A stream writer with the embedded store in its own directory.
struct StreamWriter {
    process: ChildProcess,
    http: ApiClient,
}

impl StreamWriter {
    fn spawn(directory: &Path, mqtt_port: u16) -> StreamWriter {
        let http = ApiClient::new(allocate_port());
        let arguments = ["stream-writer", &format_broker_flag(mqtt_port), &format_http_flag(http.port)];
        StreamWriter { process: ChildProcess::spawn_tidemill(directory, &arguments), http }
    }

    fn has_logged_fencing(&self) -> bool {
        self.process.read_output().contains(FENCING_REASON)
    }

    fn get_readiness(&self) -> (u16, String) {
        self.http.request("/readyz", &[]).expect("the writer must answer /readyz")
    }

    #[track_caller]
    fn assert_fenced(&mut self) {
        assert!(self.process.is_running(), "the writer exited:\n{}", self.process.read_output());
        let (status, body) = self.get_readiness();
        assert_eq!(status, 503, "{body}");
        assert_contains(&body, FENCING_REASON);
    }

    fn restart(&mut self) {
        self.process.kill();
        self.process.start();
    }
}

/// Commits one batch for each of `times_ms`, and waits for the acknowledgements.
fn ingest_samples(producer: &TestProducer, times_ms: Range<i64>) {
    for time in times_ms.map(Timestamp::from_millis) {
        producer.commit(&build_samples(SERIES, [(time, 1.0)]));
    }
    producer.wait_until_acknowledged();
}

/// Publishes the retained claim of an owner that no process renews. Returns the payload.
fn publish_remote_claim(mqtt_port: u16, store_name: &str) -> String {
    let claim = json!({ "standing": "holding", "since": 1, "store": "1", "store_name": store_name, "process": "remote-1" });
    assert!(MqttClient::connect(mqtt_port).publish_retained("tidemill/claim/1", claim.to_string()));
    claim.to_string()
}

#[test]
fn writer_of_a_backup_is_fenced_until_it_restarts_without_an_owner() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let producer = pipeline.start_producer("source");
    let backup_directory = pipeline.path().join("backup");
    ingest_samples(&producer, 0..1);
    pipeline.run_command(&["backup", backup_directory.to_str().unwrap()]).unwrap();
    let mut backup_writer = StreamWriter::spawn(&backup_directory, pipeline.mqtt_port);
    backup_writer.process.wait_for_line(FENCING_REASON);
    ingest_samples(&producer, 1..20);

    pipeline.broker().kill();
    pipeline.broker().start();
    ingest_samples(&producer, 20..40);
    // Two retained claims and two renewals of each: by then the backup's writer has received a live claim.
    let claim_subscriber = MqttClient::subscribe(pipeline.mqtt_port, CLAIM_FILTER);
    for _ in 0..6 {
        claim_subscriber.receive();
    }
    assert_eq!(pipeline.api.get_samples(SERIES).unwrap().time.len(), 40);
    backup_writer.assert_fenced();

    // The will of each killed owner clears its claim with an empty payload.
    for owner in pipeline.writers.drain(..) {
        drop(owner);
        while !claim_subscriber.receive().1.is_empty() {}
    }
    backup_writer.assert_fenced();

    backup_writer.restart();
    backup_writer.http.wait_until_ready();
    ingest_samples(&producer, 40..41);
}

#[test]
fn concurrent_writers_elect_one_owner_which_keeps_precedence_after_a_suspension() {
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    let mqtt_port = allocate_port();
    let _broker = start_mosquitto(directories[0].path(), mqtt_port);
    let mut writers =
        directories.each_ref().map(|directory| StreamWriter::spawn(directory.path(), mqtt_port));
    wait_until("one writer is fenced", || writers.iter().any(StreamWriter::has_logged_fencing));
    writers.sort_by_key(StreamWriter::has_logged_fencing);
    let [owner, competitor] = &mut writers;
    owner.http.wait_until_ready();
    competitor.assert_fenced();

    owner.process.send_signal(Signal::STOP);
    competitor.restart();
    competitor.http.wait_until_ready();

    // The owner's claim is older, so the competitor must leave the shared subscription.
    owner.process.send_signal(Signal::CONT);
    wait_until("only the original owner is ready", || {
        competitor.get_readiness().0 != 200 && owner.get_readiness().0 == 200
    });
    competitor.assert_fenced();
    ingest_samples(&TestProducer::start(directories[0].path(), "source", mqtt_port), 0..20);
    assert_eq!(competitor.http.get_metric("tidemill_stream_writer_acknowledged_batches_total"), 0.0);
}

#[test]
fn stale_retained_claim_expires_and_is_cleared() {
    let directory = TempDir::new().unwrap();
    let mqtt_port = allocate_port();
    let _broker = start_mosquitto(directory.path(), mqtt_port);
    let stale_claim = publish_remote_claim(mqtt_port, "another");
    let writer = StreamWriter::spawn(directory.path(), mqtt_port);
    writer.process.wait_for_line(FENCING_REASON);
    writer.http.wait_until_ready();
    let (_, first_claim) = MqttClient::subscribe(mqtt_port, CLAIM_FILTER).receive();
    assert_ne!(
        first_claim, stale_claim,
        "the stale claim is still retained, and would delay the next writer"
    );
}

#[test]
fn up_owns_its_embedded_broker_even_if_another_writer_started_first() {
    let [up_directory, competitor_directory] = [(); 2].map(|()| TempDir::new().unwrap());
    let mqtt_port = allocate_port();
    let api = ApiClient::new(allocate_port());
    let mut competitor = StreamWriter::spawn(competitor_directory.path(), mqtt_port);
    competitor.process.wait_for_line("cannot reach");
    let _up = ChildProcess::spawn_tidemill(
        up_directory.path(),
        &["up", &format_mqtt_flag(mqtt_port), &format_http_flag(api.port)],
    );
    competitor.process.wait_for_line(FENCING_REASON);
    ingest_samples(&TestProducer::start(up_directory.path(), "source", mqtt_port), 0..20);
    assert_eq!(api.get_samples(SERIES).unwrap().time.len(), 20);
    competitor.assert_fenced();
}

/// Embedded stores at the same path on two machines have equal names.
#[test]
fn owner_with_an_equal_store_name_but_a_different_store_id_fences_a_writer() {
    let directory = TempDir::new().unwrap();
    let mqtt_port = allocate_port();
    let _broker = start_mosquitto(directory.path(), mqtt_port);
    let store_name = format!("the embedded store at {}", directory.path().join("store").display());
    publish_remote_claim(mqtt_port, &store_name);
    let mut writer = StreamWriter::spawn(directory.path(), mqtt_port);
    writer.process.wait_for_line(&format!("writes to {store_name}, and this writer to {store_name}."));
    writer.assert_fenced();
}
