//! Repairs an embedded store whose files are damaged at random.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rusqlite::Connection;
use tidemill_core::{Point, Timestamp, VALID_TIME_RANGE};

use super::{
    damaged_store::{
        DamagedStore, append_records, build_range, compact_store, list_lost_ranges, read_event_starts,
        read_points, to_epoch_ms,
    },
    fixture::{EVENTS, build_events, parse_name},
};
use crate::{SalvageMode, Storage};

const FILE_NAMES: [&str; 3] = ["catalogue.sqlite", "streams.sqlite", "events.sqlite"];
const PAGE_BYTES: usize = 4096;

/// The files of an intact store, and what it holds.
struct Original {
    files: [Vec<u8>; 3],
    samples_by_series: BTreeMap<String, Vec<Point>>,
    event_starts: Vec<Timestamp>,
}

/// The store has tables of several pages, overflow pages, free pages and journal entries.
async fn create_original() -> Original {
    let mut rng = StdRng::seed_from_u64(1);
    let store = DamagedStore::new();
    let storage = store.open();
    let mut samples_by_series: BTreeMap<String, Vec<Point>> = BTreeMap::new();
    let mut event_starts = Vec::new();
    for round in 0..3 {
        for index in 0..12 {
            let seconds = (0..if index < 2 { 600 } else { 40 }).map(|offset| round * 1000 + offset);
            let build_sample =
                |seconds| Point::sample(Timestamp::from_millis(to_epoch_ms(seconds)), rng.random(), 0);
            let samples = Vec::from_iter(seconds.filter_map(build_sample));
            let series = format!("site/device{index}/temperature");
            append_records(&storage, &series, &samples).await;
            samples_by_series.entry(series).or_default().extend(samples);
        }
        let events = build_events((0..40).map(|offset| to_epoch_ms(round * 1000 + offset)));
        append_records(&storage, EVENTS, &events).await;
        event_starts.extend(events.iter().map(|event| event.start));
        if round < 2 {
            compact_store(&storage).await;
        }
    }
    Original { files: read_files(&store), samples_by_series, event_starts }
}

fn read_files(store: &DamagedStore) -> [Vec<u8>; 3] {
    FILE_NAMES.map(|name| {
        Connection::open(store.get_path(name))
            .unwrap()
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
            .unwrap();
        fs::read(store.get_path(name)).unwrap()
    })
}

impl Original {
    fn create_damaged_copy(&self, file_index: usize, damage: impl FnOnce(&mut Vec<u8>)) -> DamagedStore {
        let store = DamagedStore::new();
        let mut files = self.files.clone();
        damage(&mut files[file_index]);
        FILE_NAMES
            .iter()
            .zip(files)
            .for_each(|(name, bytes)| fs::write(store.get_path(name), bytes).unwrap());
        store
    }

    /// Asserts that each reading is either unchanged or within a reported loss. Returns the number of lost ones.
    async fn count_lost_readings(&self, storage: &Storage, case: &str) -> usize {
        assert_eq!(storage.checker().check_store().await.unwrap().damage, [], "{case}");
        let mut lost_count = 0;
        let mut assert_reported = async |series: &str, lost_times: Vec<Timestamp>| {
            let ranges = list_lost_ranges(storage, series).await;
            let unreported =
                lost_times.iter().find(|time| !ranges.iter().any(|range| range.contains(**time)));
            assert_eq!(unreported, None, "{case}: {series} reports {ranges:?}");
            lost_count += lost_times.len();
        };
        for (series, samples) in &self.samples_by_series {
            let mut expected: BTreeMap<_, _> =
                samples.iter().map(|point| (point.time, point.value())).collect();
            let points = read_points(&storage.reader(), series, VALID_TIME_RANGE).await.unwrap();
            for point in points.iter().filter(|point| point.value().is_some()) {
                assert_eq!(expected.remove(&point.time), Some(point.value()), "{case}: {series}");
            }
            assert_reported(series, expected.into_keys().collect()).await;
        }
        let mut starts = read_event_starts(&storage.reader(), EVENTS).await.unwrap();
        assert_reported(
            EVENTS,
            self.event_starts.iter().copied().filter(|start| !starts.remove(start)).collect(),
        )
        .await;
        assert!(starts.is_empty(), "{case}");
        lost_count
    }

    /// Repairs `store`, verifies it before and after a compaction, and returns the number of lost readings.
    async fn repair_and_verify(&self, store: &DamagedStore, case: &str) -> usize {
        let storage = Storage::open_sqlite_repairing(store.directory.path(), || {}, store.clock.clone());
        storage.expect(case).checker().repair_store().await.expect(case);
        let storage =
            Storage::open_sqlite_salvaging(store.directory.path(), SalvageMode::Shared, store.clock.clone());
        let storage = storage.expect(case);
        compact_store(&storage).await;
        self.count_lost_readings(&storage, case).await
    }
}

/// `TIDEMILL_SALVAGE_CASES` sets the number of cases, for a longer run.
#[tokio::test]
async fn repair_reports_every_loss_and_keeps_no_wrong_value() {
    let original = create_original().await;
    let case_count = std::env::var("TIDEMILL_SALVAGE_CASES").map_or(16, |count| count.parse().unwrap());
    let mut lossy_case_count = 0;
    for seed in 0..case_count {
        let mut rng = StdRng::seed_from_u64(seed);
        let store = original.create_damaged_copy(*[0, 1, 1, 2].choose(&mut rng).unwrap(), |bytes| {
            let page_count = bytes.len() / PAGE_BYTES;
            match seed % 4 {
                0 => bytes.truncate(rng.random_range(0..bytes.len())),
                1 => bytes[rng.random_range(0..page_count) * PAGE_BYTES..][..PAGE_BYTES].fill(0),
                // The first bytes of a page hold its type, its pointers and its number of cells.
                variant => (0..if variant == 2 { 8 } else { 2 }).for_each(|_| {
                    let offset = rng.random_range(0..if variant == 2 { PAGE_BYTES } else { 32 });
                    bytes[rng.random_range(0..page_count) * PAGE_BYTES + offset] ^=
                        1 << rng.random_range(0..8);
                }),
            }
        });
        lossy_case_count += u64::from(original.repair_and_verify(&store, &format!("seed {seed}")).await > 0);
    }
    assert!((1..case_count).contains(&lossy_case_count), "{lossy_case_count}");
}

/// Returns the offset of the root page of the table or index `name` in `streams.sqlite`.
fn find_root_page(original: &Original, name: &str) -> usize {
    let store = original.create_damaged_copy(1, |_| {});
    let connection = Connection::open(store.get_path(FILE_NAMES[1])).unwrap();
    let sql = "SELECT rootpage FROM sqlite_schema WHERE name = ?";
    (connection.query_row(sql, [name], |row| row.get::<_, u32>(0)).unwrap() as usize - 1) * PAGE_BYTES
}

#[tokio::test]
async fn zeroed_index_or_interior_page_loses_nothing() {
    let original = create_original().await;
    for name in ["blocks", "blocks_by_time", "sqlite_autoindex_stream_journal_1"] {
        let offset = find_root_page(&original, name);
        let store = original.create_damaged_copy(1, |bytes| bytes[offset..][..PAGE_BYTES].fill(0));
        assert_eq!(original.repair_and_verify(&store, name).await, 0);
        assert_eq!(store.open().diagnostics().list_losses().await.unwrap(), [], "{name}");
    }
}

#[tokio::test]
async fn backup_of_a_truncated_file_has_the_readable_rows_and_leaves_the_file_unchanged() {
    let original = create_original().await;
    let kept_byte_count = original.files[1].len() * 3 / 4;
    let store = original.create_damaged_copy(1, |bytes| bytes.truncate(kept_byte_count));
    let source =
        Storage::open_sqlite_salvaging(store.directory.path(), SalvageMode::Shared, store.clock.clone());
    let copy_store = DamagedStore::new();
    let copy = copy_store.open();
    let result = source.unwrap().backup().copy_to(&copy.backup(), |_| {}).await.unwrap();
    assert_eq!(result.damage[0].collection, FILE_NAMES[1]);
    let sample_count: usize = original.samples_by_series.values().map(Vec::len).sum();
    assert!((1..sample_count).contains(&original.count_lost_readings(&copy, "backup").await));
    assert_eq!(fs::read(store.get_path(FILE_NAMES[1])).unwrap(), original.files[1][..kept_byte_count]);
}

#[tokio::test]
async fn rows_in_the_write_ahead_log_are_salvaged() {
    let original = create_original().await;
    let live_store = original.create_damaged_copy(1, |_| {});
    let storage = live_store.open();
    compact_store(&storage).await;
    let store = DamagedStore::new();
    for name in FILE_NAMES.iter().flat_map(|name| [name.to_string(), format!("{name}-wal")]) {
        fs::copy(live_store.get_path(&name), store.get_path(&name)).unwrap();
    }
    let mut bytes = fs::read(store.get_path(FILE_NAMES[1])).unwrap();
    bytes[18] ^= 4;
    fs::write(store.get_path(FILE_NAMES[1]), bytes).unwrap();
    let repaired =
        Storage::open_sqlite_repairing(store.directory.path(), || {}, store.clock.clone()).unwrap();
    assert_eq!(repaired.checker().repair_store().await.unwrap().damage.len(), 1);
    drop(repaired);
    let repaired = store.open();
    let (partition, _) = repaired.block_compactor().list_partitions().await.unwrap().remove(0);
    assert!(!repaired.block_compactor().has_journal_entries(&partition).await.unwrap());
    assert_eq!(original.count_lost_readings(&repaired, "log").await, 0);
}

#[tokio::test]
async fn rebuilt_catalog_records_a_loss_for_a_series_with_a_deletion() {
    let [mutated_series, unchanged_series] = ["site/device0/temperature", "site/device1/temperature"];
    let mut original = create_original().await;
    let live_store = original.create_damaged_copy(0, |_| {});
    let live_storage = live_store.open();
    let deleted_range = build_range(100, 200);
    let mutator = live_storage.mutator();
    mutator.delete_ranges(&HashMap::from([(parse_name(mutated_series), deleted_range)])).await.unwrap();
    mutator.purge_tombstones(&parse_name(mutated_series)).await.unwrap();
    original.files = read_files(&live_store);

    let store = original.create_damaged_copy(0, Vec::clear);
    let storage = Storage::open_sqlite_repairing(store.directory.path(), || {}, store.clock.clone()).unwrap();
    let damage = storage.checker().repair_store().await.unwrap().damage;
    let entry = damage.iter().find(|entry| entry.key == mutated_series).unwrap();
    assert!(entry.cause.contains("unit is lost") && entry.cause.contains("deletions is lost"), "{entry:?}");
    let lost_range = entry.range.unwrap();
    assert!(lost_range.covers(deleted_range));
    assert_eq!(list_lost_ranges(&storage, mutated_series).await, [lost_range]);
    assert_eq!(list_lost_ranges(&storage, unchanged_series).await, []);
}

#[tokio::test]
async fn check_of_an_empty_file_lists_each_stream_once() {
    let original = create_original().await;
    let store = original.create_damaged_copy(1, Vec::clear);
    let storage =
        Storage::open_sqlite_salvaging(store.directory.path(), SalvageMode::ReadOnly, store.clock.clone());
    let damage = storage.unwrap().checker().check_store().await.unwrap().damage;
    let mut names =
        Vec::from_iter(damage.iter().filter_map(|entry| Some(entry.series.as_ref()?.to_string())));
    names.sort_unstable();
    assert_eq!(names, Vec::from_iter(original.samples_by_series.into_keys()));
}
