//! Writes the format fixtures of the current version.

use std::{fs, path::Path};

use rusqlite::Connection;
use rustix::process::Signal;
use tidemill_bus::{Outbox, OutboxLimit, Priority};
use tidemill_core::{Record, SECOND};
use tidemill_storage::{Storage, test_util::append_ignoring_mutations};
use tidemill_tests::{MqttClient, Pipeline, RUNTIME, Topology, build_events, now, wait_until};
use tidemill_wire::{BatchId, encode_batch};

use super::dataset::{
    PASSWORD, SQLITE_FILES, START_TIME, assert_store_content, build_dense_points, build_door_events,
    build_even_points, build_slow_points, build_stream, get_fixtures_directory, wait_for_all_views,
};
use crate::support::data::parse_series_name;

const POLICY: &str = "
    [[series]]\nmatch = 'old/*/slow'\nhours = { slot = '1m' }\nbins = true\nfleet = true\nchanges = true
    [[series]]\nmatch = 'old/*/summarised'\nkeep_samples = '1d'";

#[test]
#[ignore = "writes the fixtures of this version"]
fn write_fixtures() {
    let release_directory = get_fixtures_directory().join(env!("CARGO_PKG_VERSION"));
    assert!(!release_directory.exists(), "{} already exists", release_directory.display());
    write_data_directory(&release_directory);
    write_wire_batches(&release_directory);
    write_mongodb_dump(&release_directory);
}

fn append_to_journal<R: Record>(storage: &Storage, series: &str, records: &[R]) {
    let series = parse_series_name(series);
    RUNTIME.block_on(append_ignoring_mutations(storage, "old/source", &series, now(), records)).unwrap();
}

/// Returns a pipeline whose store holds the dataset. Its writers are stopped.
fn populate_store(topology: Topology) -> Pipeline {
    let mut pipeline = Pipeline::start(topology, 1);
    pipeline.ingest([
        build_stream("old/a/dense", &build_dense_points()),
        build_stream("old/a/even", &build_even_points()),
        build_stream("old/a/summarised", &build_dense_points()),
        build_events("old/a/door", build_door_events()),
    ]);
    // Each compaction appends one segment to the block.
    for points in build_slow_points().chunks(3) {
        pipeline.ingest([build_stream("old/a/slow", points), build_stream("old/a/edited", points)]);
        pipeline.database.wait_until_compacted();
    }
    pipeline.writers.clear();
    pipeline.configure(POLICY);
    pipeline.add_writers(1);
    let [from, to] = [START_TIME, START_TIME + 30 * SECOND].map(|time| time.to_string());
    pipeline.run_command(&["delete", "old/a/edited", "--from", &from, "--to", &to, "--yes"]).unwrap();
    wait_until("old/a/summarised is downsampled", || {
        pipeline.api.get_samples("old/a/summarised").is_ok_and(|samples| samples.time.is_empty())
    });
    wait_for_all_views(&pipeline);

    // Without writers, these records stay in the journal.
    pipeline.writers.clear();
    let storage = pipeline.database.open_storage();
    append_to_journal(&storage, "old/a/unfolded", &build_slow_points());
    append_to_journal(&storage, "old/a/unfolded_door", &build_door_events());
    assert_store_content(&pipeline.api);
    pipeline
}

/// Checkpoints the write-ahead log first, so that the database file alone is complete.
fn copy_sqlite_file(source: &Path, target: &Path) {
    fs::create_dir_all(target.parent().unwrap()).unwrap();
    Connection::open(source).unwrap().pragma_update(None, "wal_checkpoint", "TRUNCATE").unwrap();
    fs::copy(source, target).unwrap();
}

/// Writes the embedded store, the retained messages, an outbox and the users file.
fn write_data_directory(release_directory: &Path) {
    let mut pipeline = populate_store(Topology::Embedded);
    assert!(MqttClient::connect(pipeline.mqtt_port).publish_retained("état/door", "open"));
    pipeline.broker().stop(Signal::TERM);
    let outbox_path = pipeline.path().join("edge/outbox.sqlite");
    let outbox = Outbox::open_with_limit(&outbox_path, Some(OutboxLimit::Readings(1000))).unwrap();
    for readings in
        [build_stream("old/b/slow", &build_slow_points()), build_events("old/b/door", build_door_events())]
    {
        outbox.commit(&readings, START_TIME, Priority::Live).unwrap();
    }
    for file_name in SQLITE_FILES {
        copy_sqlite_file(&pipeline.path().join(file_name), &release_directory.join("data").join(file_name));
    }

    let password_path = pipeline.path().join("password");
    fs::write(&password_path, PASSWORD).unwrap();
    let arguments =
        ["user", "add", "ada", "--role=viewer", "--password-file", password_path.to_str().unwrap()];
    assert!(pipeline.spawn_tidemill(&arguments).wait().success());
    fs::copy(pipeline.path().join("security/users.toml"), release_directory.join("users.toml")).unwrap();
}

fn write_wire_batches(release_directory: &Path) {
    let build_batch_id = |sequence| BatchId { producer_id: 7, sequence };
    let streams = build_stream("old/c/slow", &build_slow_points()).streams;
    fs::write(release_directory.join("stream.batch"), encode_batch(build_batch_id(1), START_TIME, &streams))
        .unwrap();
    let events = build_events("old/c/door", build_door_events()).events;
    fs::write(release_directory.join("event.batch"), encode_batch(build_batch_id(2), START_TIME, &events))
        .unwrap();
}

/// Writes one file of concatenated BSON documents for each non-empty collection.
fn write_mongodb_dump(release_directory: &Path) {
    let pipeline = populate_store(Topology::Standalone);
    let dump_directory = release_directory.join("mongodb");
    fs::create_dir(&dump_directory).unwrap();
    let mongodb = pipeline.database.open_mongodb();
    for collection in RUNTIME.block_on(mongodb.list_collection_names().into_future()).unwrap() {
        let documents = pipeline.database.aggregate(&collection, Vec::new());
        if !documents.is_empty() {
            let bytes = Vec::from_iter(documents.iter().flat_map(|document| document.to_vec().unwrap()));
            fs::write(dump_directory.join(format!("{collection}.bson")), bytes).unwrap();
        }
    }
}
