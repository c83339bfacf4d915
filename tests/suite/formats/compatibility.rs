//! Opens the fixtures of every release, and copies of them that claim a newer format.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::Command,
};

use bson::{Document, doc};
use rusqlite::Connection;
use rustix::process::Signal;
use tempfile::TempDir;
use tidemill_core::{MINUTE, Point};
use tidemill_tests::{
    ChildProcess, Database, MqttClient, Pipeline, RUNTIME, TestProducer, Topology, allocate_port,
    build_events, format_loopback_address, wait_until,
};
use tidemill_wire::{Message, proto::Ack};

use super::dataset::{
    PASSWORD, SQLITE_FILES, START_TIME, assert_door_events, assert_points, assert_store_content,
    build_dense_points, build_door_events, build_slow_points, build_stream, get_fixtures_directory,
    wait_for_all_views,
};
use crate::support::{
    storage_fixture::wait_until_writable,
    views::{export_view, wait_for_view},
};

on_both_stores!(released_store_opens_completely_and_accepts_writes);

fn list_release_directories() -> Vec<PathBuf> {
    let directories =
        Vec::from_iter(fs::read_dir(get_fixtures_directory()).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!directories.is_empty(), "tests/fixtures is empty");
    directories
}

pub(super) fn copy_directory(source: &Path, target: &Path) {
    assert!(Command::new("cp").arg("-rT").args([source, target]).status().unwrap().success());
}

fn load_mongodb_dump(database: &Database, dump_directory: &Path) {
    // Storage must create the collections, so that they have its options and indexes.
    wait_until_writable(&database.open_storage());
    let mongodb = database.open_mongodb();
    for path in fs::read_dir(dump_directory).unwrap().map(|entry| entry.unwrap().path()) {
        let collection = mongodb.collection::<Document>(path.file_stem().unwrap().to_str().unwrap());
        let mut reader = BufReader::new(File::open(&path).unwrap());
        while !reader.fill_buf().unwrap().is_empty() {
            let document = Document::from_reader(&mut reader).unwrap();
            let filter = doc! { "_id": document.get_str("_id").unwrap() };
            RUNTIME.block_on(collection.replace_one(filter, document).upsert(true).into_future()).unwrap();
        }
    }
    // A format 1 store has no version document.
    let metadata = mongodb.collection::<Document>("meta");
    RUNTIME.block_on(metadata.delete_one(doc! { "_id": "format_version" }).into_future()).unwrap();
}

/// Returns a pipeline whose data is a copy of that in `release_directory`. None of its services is running.
pub(super) fn load_fixtures(topology: Topology, release_directory: &Path) -> Pipeline {
    let mut pipeline = Pipeline::start_storage_and_api(topology, false);
    pipeline.api_server.stop(Signal::TERM);
    if topology == Topology::Embedded {
        fs::remove_dir_all(pipeline.path().join("store")).unwrap();
        copy_directory(&release_directory.join("data"), pipeline.path());
    } else {
        load_mongodb_dump(&pipeline.database, &release_directory.join("mongodb"));
    }
    pipeline
}

/// Starts a broker and an API, but no writers, on a copy of the data in `release_directory`.
fn start_from_fixtures(topology: Topology, release_directory: &Path) -> Pipeline {
    let mut pipeline = load_fixtures(topology, release_directory);
    pipeline.api_server.start();
    pipeline.api.wait_until_ready();
    pipeline.start_broker();
    pipeline
}

fn released_store_opens_completely_and_accepts_writes(topology: Topology) {
    for release_directory in list_release_directories() {
        let mut pipeline = start_from_fixtures(topology, &release_directory);
        assert_store_content(&pipeline.api);
        wait_for_all_views(&pipeline);

        // Duplicates of stored records change nothing.
        pipeline.add_writers(1);
        pipeline.ingest([
            build_events("old/a/door", build_door_events()),
            build_stream("old/a/dense", &build_dense_points()[700..]),
        ]);
        pipeline.database.wait_until_compacted();
        assert_store_content(&pipeline.api);

        let new_point = Point::sample(START_TIME + 3 * MINUTE, 22.0, 0).unwrap();
        let original_bin_count = export_view(&pipeline, "bins", "old/a/slow").len();
        pipeline.ingest([build_stream("old/a/slow", &[new_point])]);
        pipeline.database.wait_until_compacted();
        assert_points(&pipeline.api, "old/a/slow", &[build_slow_points(), vec![new_point]].concat());
        assert_eq!(wait_for_view(&pipeline, "bins", "old/a/slow").len(), original_bin_count + 1);
    }
}

#[test]
fn released_retained_messages_outbox_batches_and_users_are_readable() {
    for release_directory in list_release_directories() {
        let mut pipeline = start_from_fixtures(Topology::Embedded, &release_directory);
        pipeline.add_writers(1);
        let retained_message = MqttClient::subscribe(pipeline.mqtt_port, "état/#").receive();
        assert_eq!(retained_message, ("état/door".to_owned(), "open".into()));

        TestProducer::start(&pipeline.path().join("edge"), "outbox", pipeline.mqtt_port)
            .wait_until_acknowledged();
        let ack_subscriber = MqttClient::subscribe(pipeline.mqtt_port, "tidemill/v1/ack/old/c");
        let publisher = MqttClient::connect(pipeline.mqtt_port);
        for (sequence, kind) in [(1, "stream"), (2, "event")] {
            let batch = fs::read(release_directory.join(format!("{kind}.batch"))).unwrap();
            publisher.publish(&format!("tidemill/v1/{kind}/old/c"), batch);
            let expected_ack = Ack { outbox: 7, sequences: vec![sequence], ..Ack::default() };
            assert_eq!(Ack::decode(ack_subscriber.receive().1), Ok(expected_ack));
        }
        for device in ["b", "c"] {
            assert_points(&pipeline.api, &format!("old/{device}/slow"), &build_slow_points());
            assert_door_events(&pipeline.api, &format!("old/{device}/door"));
        }

        fs::create_dir_all(pipeline.path().join("security")).unwrap();
        fs::copy(release_directory.join("users.toml"), pipeline.path().join("security/users.toml")).unwrap();
        let get_status =
            |password| pipeline.api.with_login("ada", password).request("/api/v1/series", &[]).unwrap().0;
        wait_until("a wrong password is rejected", || get_status("wrong") == 401);
        wait_until("the correct password is accepted", || get_status(PASSWORD) == 200);
    }
}

/// Whether `message` names the format version 99 and recommends an upgrade.
fn reports_newer_format(message: &str) -> bool {
    message.contains("format version 99") && message.contains("upgrade")
}

#[test]
fn file_with_a_newer_format_is_rejected_and_left_unchanged() {
    for file_name in SQLITE_FILES.into_iter().chain(["security/users.toml"]) {
        let data_directory = TempDir::new().unwrap();
        copy_directory(&get_fixtures_directory().join("0.1.0/data"), data_directory.path());
        let path = data_directory.path().join(file_name);
        if file_name.ends_with(".toml") {
            fs::create_dir(path.parent().unwrap()).unwrap();
            fs::write(&path, "format = 99\n[[users]]\nkey = 1\n").unwrap();
        } else {
            Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        }
        let original_content = fs::read(&path).unwrap();

        let [mqtt_address, http_address, brickd_address] =
            [(); 3].map(|()| format_loopback_address(allocate_port()));
        let mut process = ChildProcess::spawn_tidemill(
            data_directory.path(),
            &[
                "up",
                "--mqtt-listen",
                &mqtt_address,
                "--http-listen",
                &http_address,
                "--brickd",
                &brickd_address,
            ],
        );
        let exit_status = process.wait();
        let output = process.read_output();
        assert!(
            !exit_status.success() && output.contains(file_name) && reports_newer_format(&output),
            "{output}"
        );
        assert!(fs::read(&path).unwrap() == original_content, "{file_name} was modified");
    }
}

#[test]
fn document_with_a_newer_format_is_rejected_and_left_unchanged() {
    let mut pipeline = start_from_fixtures(Topology::SharedMongod, &get_fixtures_directory().join("0.1.0"));
    let mongodb = pipeline.database.open_mongodb();
    let newer_format = doc! { "format": 99 };
    let rollup_query = format!("bins?series=old/a/summarised&from={START_TIME}&to={}", START_TIME + MINUTE);
    let cases = [
        ("stream_journal", doc! {}, "samples?series=old/a/unfolded"),
        ("event_journal", doc! {}, "events?series=old/a/unfolded_door"),
        ("blocks", doc! { "series": "old/a/slow" }, "samples?series=old/a/slow"),
        ("buckets", doc! {}, "events?series=old/a/door"),
        ("summaries", doc! {}, &rollup_query),
        ("fleet", doc! {}, &format!("fleet?group=old/*/slow&at={START_TIME}")),
    ];
    for (collection_name, filter, query) in &cases {
        let collection = mongodb.collection::<Document>(collection_name);
        let update = collection.update_many(filter.clone(), doc! { "$set": &newer_format });
        RUNTIME.block_on(update.into_future()).unwrap();
        let error = pipeline.api.get::<serde_json::Value>(query, &[]).unwrap_err();
        assert!(reports_newer_format(&error), "{collection_name}: {error}");
    }

    let find_newer_documents = |database: &Database| {
        cases
            .each_ref()
            .map(|(collection_name, ..)| database.find_documents(collection_name, newer_format.clone()))
    };
    let original_documents = find_newer_documents(&pipeline.database);
    pipeline.add_writers(1);
    pipeline.ingest([
        build_stream("old/a/slow", &build_slow_points()),
        build_events("old/a/door", build_door_events()),
    ]);
    for (writer, service) in pipeline.writers.iter().zip(["stream_writer", "bucket_writer"]) {
        wait_until("four compactions have failed on the newer documents", || {
            writer.http.get_metric(&format!("tidemill_{service}_stuck_folds_total")) >= 4.0
        });
    }
    assert!(
        find_newer_documents(&pipeline.database) == original_documents,
        "a writer modified a newer document"
    );
}
