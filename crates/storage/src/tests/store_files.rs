//! The files of the embedded store: their truncation, their creation and their size.

use std::{
    assert_matches,
    fs::{self, File},
    path::Path,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tidemill_core::{Point, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_runtime::Clock;

use super::{fixture::*, raw_rows::convert_to_format_1};
use crate::{backend::sqlite::StoreFile, error::StorageError, storage::Storage};

fn open_store(directory: &Path) -> Result<Storage, StorageError> {
    Storage::open_sqlite(directory, Clock::simulated(START_TIME))
}

/// Stores points that take about 8 bytes each, at the times `0..point_count`.
async fn store_random_points(storage: &Storage, point_count: i64) {
    let mut rng = StdRng::seed_from_u64(1);
    let points =
        (0..point_count).filter_map(|time| Point::sample(Timestamp::from_millis(time), rng.random(), 0));
    append_with(&mut storage.appender(), STREAM, START_TIME, &Vec::from_iter(points)).await.unwrap();
    let compactor = storage.block_compactor();
    for (partition, _) in compactor.list_partitions().await.unwrap() {
        compactor.compact_until_empty(&partition).await.unwrap();
    }
}

/// Copies the files as a crash would leave them. The caller must not write to the store afterwards, because
/// this releases its file locks.
fn copy_files(source: &Path) -> TempDir {
    let target = TempDir::new().unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), target.path().join(entry.file_name())).unwrap();
    }
    target
}

fn truncate_file(path: &Path, compute_length: impl Fn(u64) -> u64) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(compute_length(file.metadata().unwrap().len())).unwrap();
}

#[track_caller]
fn assert_refused(directory: &Path, file: StoreFile) {
    // The first attempt must not hide the damage from the second.
    for _ in 0..2 {
        let error = open_store(directory).map(drop).unwrap_err();
        assert_matches!(&error, StorageError::DamagedFile { path, .. } if path.ends_with(file.name()));
        assert!(error.to_string().contains("tidemill check --repair"), "{error}");
        assert!(error.to_string().contains("move the directory `store`"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn missing_or_truncated_file_is_refused_in_both_formats() {
    let original = TempDir::new().unwrap();
    store_random_points(&open_store(original.path()).unwrap(), 5000).await;
    let length_functions: [fn(u64) -> u64; 6] =
        [|_| 0, |_| 1, |_| 50, |length| length / 2, |length| length - 4096, |length| length - 1];
    for is_format_1 in [false, true] {
        if is_format_1 {
            convert_to_format_1(original.path());
        }
        open_store(copy_files(original.path()).path()).unwrap();
        for file in StoreFile::ALL {
            for compute_length in length_functions {
                let directory = copy_files(original.path());
                truncate_file(&directory.path().join(file.name()), compute_length);
                assert_refused(directory.path(), file);
            }
            let directory = copy_files(original.path());
            fs::remove_file(directory.path().join(file.name())).unwrap();
            assert_refused(directory.path(), file);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn truncation_is_detected_although_a_crash_left_a_log() {
    let original = TempDir::new().unwrap();
    store_random_points(&open_store(original.path()).unwrap(), 50_000).await;
    let storage = open_store(original.path()).unwrap();
    append_with(&mut storage.appender(), STREAM, START_TIME, &build_points(0..200_000)).await.unwrap();
    open_store(copy_files(original.path()).path()).unwrap();

    let directory = copy_files(original.path());
    truncate_file(&directory.path().join(StoreFile::Streams.name()), |length| length / 2);
    assert_refused(directory.path(), StoreFile::Streams);
}

#[test]
fn interrupted_creation_is_completed() {
    for created_count in 0..StoreFile::ALL.len() {
        for has_empty_file in [false, true] {
            let directory = TempDir::new().unwrap();
            open_store(directory.path()).unwrap();
            let paths = StoreFile::ALL.map(|file| directory.path().join(file.name()));
            paths[created_count..].iter().for_each(|path| fs::remove_file(path).unwrap());
            if has_empty_file {
                File::create(&paths[created_count]).unwrap();
            }
            open_store(directory.path()).unwrap();
            assert!(paths.iter().all(|path| fs::metadata(path).unwrap().len() > 0));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_shrinks_the_files_in_both_formats() {
    const POINT_COUNT: i64 = 300_000;
    for is_format_1 in [false, true] {
        let directory = TempDir::new().unwrap();
        store_random_points(&open_store(directory.path()).unwrap(), POINT_COUNT).await;
        if is_format_1 {
            convert_to_format_1(directory.path());
        }
        let measure_bytes = || -> u64 {
            let paths = ["streams.sqlite", "streams.sqlite-wal"].map(|name| directory.path().join(name));
            paths.iter().map(|path| fs::metadata(path).map_or(0, |metadata| metadata.len())).sum()
        };
        let original_bytes = measure_bytes();
        let storage = open_store(directory.path()).unwrap();
        for (range, max_percent) in [(TimeRange::from_millis(0, POINT_COUNT / 3), 75), (VALID_TIME_RANGE, 10)]
        {
            storage.mutator().delete_ranges(&[(parse_name(STREAM), range)].into()).await.unwrap();
            let bytes = measure_bytes();
            assert!(bytes * 100 < original_bytes * max_percent, "{bytes} of {original_bytes} bytes remain");
        }
    }
}
