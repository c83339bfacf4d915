//! The migration of the released store by real processes, and its use as a read-only backup.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use tidemill_core::SeriesKind;
use tidemill_tests::{Pipeline, RawStore, TIMEOUT, Topology};

use super::{
    compatibility::{copy_directory, load_fixtures},
    dataset::{assert_store_content, get_fixtures_directory},
};

on_both_stores!(migration_resumes_after_all_services_are_killed);

fn migration_resumes_after_all_services_are_killed(topology: Topology) {
    let mut pipeline = load_fixtures(topology, &get_fixtures_directory().join("0.1.0"));
    let raw_store = RawStore::open(&pipeline.database, pipeline.path());
    // These take several batches, during which the processes are killed. No service reads them.
    raw_store.insert_format_1_alerts((0..1000).map(|index| format!("padding/{index:04}")), &[7; 40_000]);
    pipeline.api_server.start();
    pipeline.add_writer(SeriesKind::Stream);
    let started_at = Instant::now();
    while !raw_store.read_migration_cursor().is_some_and(|cursor| cursor.contains(":padding/")) {
        assert!(started_at.elapsed() < TIMEOUT, "the migration did not reach the alerts");
        sleep(Duration::from_millis(2));
    }
    pipeline.api_server.kill();
    pipeline.writers.clear();
    assert!(raw_store.read_migration_cursor().is_some(), "the migration completed before the kill");

    pipeline.api_server.start();
    pipeline.api.wait_until_ready();
    pipeline.api_server.wait_for_line("migrated ");
    assert_store_content(&pipeline.api);
    raw_store.assert_all_have_checksums();
}

#[test]
fn format_1_backup_on_a_read_only_file_system_is_served_and_restored() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, true);
    pipeline.api_server.kill();
    let store = pipeline.path().join("store");
    for entry in store.read_dir().unwrap() {
        std::fs::remove_file(entry.unwrap().path()).unwrap();
    }
    copy_directory(&get_fixtures_directory().join("0.1.0/data/store"), &store);
    assert!(Command::new("mount").args(["-o", "remount,ro"]).arg(&store).status().unwrap().success());
    pipeline.api_server.start();
    pipeline.api.wait_until_ready();
    assert_store_content(&pipeline.api);

    let target = Pipeline::start_storage_and_api(Topology::Embedded, false);
    let mut restore = target.spawn_tidemill(&["restore", pipeline.path().to_str().unwrap()]);
    assert!(restore.wait().success(), "{}", restore.read_output());
    assert_store_content(&target.api);
    RawStore::open(&target.database, target.path()).assert_all_have_checksums();
}
