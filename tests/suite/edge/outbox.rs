//! An outbox that is full, corrupt or locked by another process.

use std::fs;

use tempfile::TempDir;
use tidemill_bus::{Outbox, OutboxLimit, Priority};
use tidemill_core::Timestamp;
use tidemill_simulator::BrickletModel;
use tidemill_tests::{
    ApiClient, Disk, Pipeline, SimulatedStack, Topology, allocate_port, build_samples, wait_until,
    wait_until_ok,
};

use super::fixture::{ACCEPTED_READINGS_METRIC, read_values, spawn_edge, wait_for_values};
use crate::server::{assert_contains, expect_failure, format_http_flag};

#[test]
fn full_outbox_drops_its_oldest_readings_and_reports_them_in_status_and_as_a_gap() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let simulator = SimulatedStack::start(&[("A", BrickletModel::Temperature)], None);
    let edge_http = ApiClient::new(allocate_port());
    let _edge = spawn_edge(
        &pipeline,
        &["--brickd", &simulator.address, "--outbox-limit=10 readings", &format_http_flag(edge_http.port)],
    );
    wait_for_values(&pipeline, "A/temperature", "0");
    pipeline.writers[0].process.kill();
    // The outbox drops whole batches, so each reading needs its own commit.
    for celsius in 1..=20 {
        let previous_count = edge_http.get_metric(ACCEPTED_READINGS_METRIC);
        simulator.stack().set_values("A", 0, &[celsius * 100]);
        wait_until("the edge commits the reading", || {
            edge_http.get_metric(ACCEPTED_READINGS_METRIC) > previous_count
        });
    }
    wait_until_ok(|| {
        let status = pipeline.run_command(&["status"])?;
        (status.contains("10 readings, oldest") && status.contains(" dropped")).ok_or(status)
    });
    pipeline.writers[0].process.start();
    wait_until("the backlog is stored", || read_values(&pipeline, "A/temperature").ends_with(" 20"));
    let values = read_values(&pipeline, "A/temperature");
    assert!(values.starts_with("0 _ "), "{values}");
    assert_eq!(values.split(' ').count(), 12, "{values}");
}

#[test]
fn newest_readings_replace_the_oldest_on_a_full_disk() {
    const COMMIT_COUNT: i64 = 6000;
    const SAMPLES_PER_COMMIT: i64 = 50;
    let directory = TempDir::new().unwrap();
    let disk = Disk::mount(directory.path());
    let open_outbox = || {
        Outbox::open_with_limit(&disk.path().join("outbox.sqlite"), Some(OutboxLimit::Bytes(u64::MAX)))
            .unwrap()
    };
    let outbox = open_outbox();
    for commit_index in 0..COMMIT_COUNT {
        if commit_index == COMMIT_COUNT / 2 {
            disk.set_free_bytes(0);
        }
        let samples = (0..SAMPLES_PER_COMMIT)
            .map(|index| (Timestamp::from_millis(commit_index * SAMPLES_PER_COMMIT + index), 0.1));
        outbox
            .commit(&build_samples("a/b/c", samples), Timestamp::from_millis(commit_index), Priority::Live)
            .unwrap();
    }
    let backlog = outbox.read_backlog_stats().unwrap();
    assert_eq!(
        (backlog.reading_count + backlog.dropped_reading_count) as i64,
        COMMIT_COUNT * SAMPLES_PER_COMMIT
    );
    assert!(backlog.reading_count > 100_000, "{backlog:?}");
    // Each commit's `accepted_at` is its index, so this proves that exactly the oldest commits were dropped.
    assert_eq!(
        backlog.oldest_accepted_at.map(Timestamp::as_millis),
        Some(backlog.dropped_reading_count as i64 / SAMPLES_PER_COMMIT)
    );
    drop(outbox);

    // The count of dropped readings persists, and the outbox opens on a full disk.
    disk.restore_capacity();
    open_outbox()
        .commit(
            &build_samples("a/b/c", [(Timestamp::UNIX_EPOCH, 0.1)]),
            Timestamp::from_millis(COMMIT_COUNT),
            Priority::Live,
        )
        .unwrap();
    disk.set_free_bytes(0);
    assert_eq!(
        open_outbox().read_backlog_stats().unwrap().dropped_reading_count,
        backlog.dropped_reading_count
    );
}

#[test]
fn corrupt_outbox_is_quarantined_and_its_replacement_is_locked() {
    const CORRUPT_CONTENT: [u8; 9000] = [7; 9000];
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let simulator = SimulatedStack::start(&[("A", BrickletModel::Temperature)], None);
    fs::create_dir(pipeline.path().join("edge")).unwrap();
    fs::write(pipeline.path().join("edge/outbox.sqlite"), CORRUPT_CONTENT).unwrap();
    let _edge = spawn_edge(&pipeline, &["--brickd", &simulator.address]);
    wait_for_values(&pipeline, "A/temperature", "0");
    let quarantine_path = wait_until_ok(|| {
        let status = pipeline.run_command(&["status"])?;
        let path = status.lines().find_map(|line| Some(line.split_once("quarantined in ")?.1.to_owned()));
        path.ok_or(status)
    });
    assert_eq!(fs::read(quarantine_path).unwrap(), CORRUPT_CONTENT);

    let second_edge_output = expect_failure(spawn_edge(&pipeline, &["--brickd", &simulator.address]));
    assert_contains(&second_edge_output, "another process is using the outbox");
}
