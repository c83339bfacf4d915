//! Backup, restore and migration to MongoDB, through the real programs.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
    sync::atomic::{AtomicBool, AtomicI64, Ordering},
};

use bson::doc;
use tidemill_bus::Readings;
use tidemill_core::{HOUR, MINUTE, Timestamp};
use tidemill_tests::{
    ChildProcess, Pipeline, RUNTIME, Topology, allocate_port, build_events, build_samples,
    format_loopback_address, now, wait_until,
};

use crate::support::{
    data::{BASE_TIME, build_closed_event},
    views::{BINS_POLICY, start_pipeline_with_policy, wait_for_view},
};

on_both_stores!(backup_under_load_contains_every_acknowledged_sample);

/// More than two buckets hold.
const EVENT_COUNT: usize = 250;

fn build_event_history(series: &str) -> Readings {
    build_events(
        series,
        (0..).take(EVENT_COUNT).map(Timestamp::from_millis).map(|start| build_closed_event(start, 10)),
    )
}

/// Runs `tidemill` without the flags that `Pipeline::run_command` adds. Returns its output, as `Err` if it fails.
fn run_tidemill(pipeline: &Pipeline, arguments: &[&str]) -> Result<String, String> {
    let mut process = pipeline.spawn_tidemill(arguments);
    if process.wait().success() { Ok(process.read_output()) } else { Err(process.read_output()) }
}

#[track_caller]
fn assert_copy_verified(result: Result<String, String>) {
    let output = result.unwrap();
    assert!(output.contains("Copied and verified"), "{output}");
}

#[track_caller]
fn assert_fails_with(result: Result<String, String>, expected_message: &str) {
    let output = result.unwrap_err();
    assert!(output.contains(expected_message), "expected {expected_message:?} in: {output}");
}

/// Takes a backup while a producer writes samples at the times 0, 1, 2, ... to `series`.
/// Returns the number of samples that had been acknowledged when the backup started.
fn back_up_under_load(pipeline: &Pipeline, series: &str, backup_path: &str) -> i64 {
    const BATCH_SIZE: i64 = 100;
    const MAX_BATCH_COUNT: i64 = 500;
    let acknowledged_count = AtomicI64::new(0);
    let is_backup_finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let producer = pipeline.start_producer("load");
            for batch_index in (0..MAX_BATCH_COUNT).take_while(|_| !is_backup_finished.load(Ordering::SeqCst))
            {
                let times_ms = batch_index * BATCH_SIZE..(batch_index + 1) * BATCH_SIZE;
                producer.commit(&build_samples(
                    series,
                    times_ms.clone().map(|epoch_ms| (Timestamp::from_millis(epoch_ms), 1.0)),
                ));
                producer.wait_until_acknowledged();
                acknowledged_count.store(times_ms.end, Ordering::SeqCst);
            }
        });
        wait_until("more than 500 samples are acknowledged", || {
            acknowledged_count.load(Ordering::SeqCst) > 500
        });
        let count_before_backup = acknowledged_count.load(Ordering::SeqCst);
        let result = pipeline.run_command(&["backup", backup_path]);
        is_backup_finished.store(true, Ordering::SeqCst);
        assert_copy_verified(result);
        count_before_backup
    })
}

fn backup_under_load_contains_every_acknowledged_sample(topology: Topology) {
    let source = start_pipeline_with_policy(topology, BINS_POLICY);
    source.ingest([
        build_event_history("a/b/e"),
        build_samples("a/b/truncated", [(Timestamp::from_millis(1), 1.0), (Timestamp::from_millis(2), 2.0)]),
    ]);
    source.run_command(&["delete", "a/b/truncated", "--to=2", "--yes"]).unwrap();
    let backup_path = source.path().join("backup").display().to_string();
    let acknowledged_count = back_up_under_load(&source, "a/b/t", &backup_path);
    assert_fails_with(source.run_command(&["backup", &backup_path]), "already holds series");

    // Restoring into the other kind of store covers both directions of the copy.
    let target_topology =
        if topology == Topology::Embedded { Topology::SharedMongod } else { Topology::Embedded };
    let mut target = Pipeline::start_storage_and_api(target_topology, false);
    let mut restore_arguments = vec!["restore", &backup_path];
    restore_arguments.extend(target.database.uri.iter().flat_map(|uri| ["--store", uri]));
    run_tidemill(&target, &restore_arguments).unwrap();
    target.start_broker();
    target.add_writers(1);

    let restored_times = target.api.get_samples("a/b/t").unwrap().time;
    assert!(
        restored_times
            .into_iter()
            .map(Timestamp::as_millis)
            .take(acknowledged_count as usize)
            .eq(0..acknowledged_count)
    );
    assert_eq!(target.api.get_events("a/b/e").unwrap().start.len(), EVENT_COUNT);
    assert_eq!(target.api.get_samples("a/b/truncated").unwrap().time, [Timestamp::from_millis(2)]);
    assert_eq!(wait_for_view(&target, "bins", "a/b/truncated").len(), 1);
}

#[test]
fn store_that_rejects_writes_can_be_backed_up() {
    let mut pipeline = Pipeline::start(Topology::SharedMongod, 1);
    pipeline.ingest([build_samples("a/b/t", [(BASE_TIME, 1.0)])]);
    pipeline.writers.clear();
    let mongodb = pipeline.database.open_mongodb();
    for collection in RUNTIME.block_on(mongodb.list_collection_names().into_future()).unwrap() {
        let reject_all_writes = doc! { "collMod": collection, "validator": { "_id": { "$exists": false } } };
        RUNTIME.block_on(mongodb.run_command(reject_all_writes).into_future()).unwrap();
    }
    assert_copy_verified(pipeline.run_command(&["backup", pipeline.path().join("backup").to_str().unwrap()]));
}

#[test]
fn migration_to_mongodb_preserves_query_results_and_disables_the_source() {
    let mut source = Pipeline::start(Topology::Embedded, 1);
    let target = Pipeline::start_storage_and_api(Topology::SharedMongod, false);
    source.run_command(&["sim", "hotel", "--rooms=150", "--span=1h", "--batches"]).unwrap();
    source.ingest([build_event_history("a/b/e")]);
    source.writers.clear();
    let to = now().floor_to(MINUTE);
    let queries = ["series", "events?match=a", &format!("bins?match=hotel&from={}&to={to}", to - 2 * HOUR)];
    let expected_responses = queries.map(|query| source.api.query_json(query));

    let migrate_arguments = ["migrate", "--store", target.database.uri.as_ref().unwrap()];
    assert_fails_with(run_tidemill(&source, &migrate_arguments), "Tidemill is running on it");
    source.api_server.kill();
    assert_copy_verified(run_tidemill(&source, &migrate_arguments));
    for (query, expected) in queries.into_iter().zip(expected_responses) {
        assert!(target.api.query_json(query) == expected, "the migration changed the response to {query}");
    }

    for arguments in [
        &migrate_arguments[..],
        &["backup", source.path().join("backup").to_str().unwrap()],
        &["delete", "a", "--yes"],
        &["stream-writer", "--broker", &source.broker_url()],
    ] {
        assert_fails_with(run_tidemill(&source, arguments), "has moved to MongoDB at 127.0.0.1");
    }
    fs::remove_file(source.path().join("store/moved")).unwrap();
    assert_fails_with(run_tidemill(&source, &migrate_arguments), "already holds series");
}

#[test]
fn data_directories_are_private_and_restored_files_inherit_the_directory_owner() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    pipeline.ingest([build_samples("a/b/t", [(BASE_TIME, 1.0)])]);
    let backup_path = pipeline.path().join("backups/today").display().to_string();
    let output = pipeline.run_command(&["backup", &backup_path]).unwrap();
    assert!(output.contains("Using the embedded store at /"), "{output}");
    for directory in ["store", "broker", "gateway", "backups", "backups/today"] {
        let mode = fs::metadata(pipeline.path().join(directory)).unwrap().mode();
        assert_eq!(mode & 0o777, 0o700, "permissions of {directory}");
    }

    let data_directory = pipeline.path().join("service");
    fs::create_dir(&data_directory).unwrap();
    // `chown` fails in a user namespace that maps only one user. The owner then stays the same.
    let _ = chown(&data_directory, Some(4321), Some(4321));
    assert!(ChildProcess::spawn_tidemill(&data_directory, &["restore", &backup_path]).wait().success());
    let expected_uid = fs::metadata(&data_directory).unwrap().uid();
    let store_directory = data_directory.join("store");
    let store_files = fs::read_dir(&store_directory).unwrap().map(|entry| entry.unwrap().path());
    for path in store_files.chain([store_directory]) {
        assert_eq!(fs::metadata(&path).unwrap().uid(), expected_uid, "owner of {path:?}");
    }
}

#[test]
fn interrupted_restore_blocks_every_service_until_it_is_repeated() {
    let source = Pipeline::start(Topology::Embedded, 1);
    let mut target = Pipeline::start_storage_and_api(Topology::SharedMongod, false);
    source.ingest([build_samples("a/b/t", [(BASE_TIME, 1.0)])]);
    let backup_path = source.path().join("backup").display().to_string();
    source.run_command(&["backup", &backup_path]).unwrap();
    let store_flag = format!("--store={}", target.database.uri.as_ref().unwrap());
    let restore_arguments = ["restore", &backup_path, &store_flag];
    run_tidemill(&target, &restore_arguments).unwrap();

    // An interrupted restore leaves this marker in the target.
    let marker = doc! { "_id": "unfinished_copy", "format": 1, "revision": 1_i64 };
    let metadata_collection = target.database.open_mongodb().collection("meta");
    RUNTIME.block_on(metadata_collection.insert_one(marker).into_future()).unwrap();
    for service in ["stream-writer", "bucket-writer", "api"] {
        let http_address = format_loopback_address(allocate_port());
        let arguments =
            [service, &store_flag, "--broker", &target.broker_url(), "--http-listen", &http_address];
        assert_fails_with(run_tidemill(&target, &arguments), "is an unfinished copy");
    }

    run_tidemill(&target, &restore_arguments).unwrap();
    target.start_broker();
    target.add_writers(1);
    target.ingest([build_samples("a/b/t", [(BASE_TIME + 1, 2.0)])]);
    assert_eq!(target.api.get_samples("a/b/t").unwrap().value, [1.0, 2.0]);
}
