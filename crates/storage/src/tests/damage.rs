//! Damaged documents: what they make fail, and how they are quarantined.

use std::{assert_matches, collections::HashMap};

use tidemill_core::{DAY, Point, TimeRange, Timestamp, VALID_TIME_RANGE};

use super::{
    damaged_store::{
        DamagedStore, append_records, build_range, compact_store, list_lost_ranges, read_event_starts,
        read_points, to_epoch_ms,
    },
    fixture::{EVENTS, START_TIME, STREAM, build_events, build_points, parse_name},
};
use crate::{DamageLog, Storage, StorageError};

const OTHER_STREAM: &str = "site/device/humidity";
const BLOCK_SECONDS: i64 = 5000;

fn build_samples(seconds: impl IntoIterator<Item = i64>) -> Vec<Point> {
    build_points(seconds.into_iter().map(to_epoch_ms))
}

/// The range from the first to the last millisecond of the samples at `first` and `last` seconds.
fn build_closed_range(first: i64, last: i64) -> TimeRange {
    TimeRange::from_millis(to_epoch_ms(first), to_epoch_ms(last) + 1)
}

/// Stores three blocks of [`STREAM`] and one of [`OTHER_STREAM`], and damages `column` of the middle one.
async fn create_store_with_damaged_block(column: &str) -> (DamagedStore, Storage) {
    let store = DamagedStore::new();
    let storage = store.open();
    append_records(&storage, OTHER_STREAM, &build_samples(0..10)).await;
    for index in 0..3 {
        append_records(&storage, STREAM, &build_samples(index * BLOCK_SECONDS..(index + 1) * BLOCK_SECONDS))
            .await;
        compact_store(&storage).await;
    }
    store.flip_bit("streams.sqlite", "blocks", column, &format!("{STREAM}#{}#", to_epoch_ms(BLOCK_SECONDS)));
    (store, storage)
}

#[tokio::test]
async fn damaged_block_fails_only_reads_of_its_range() {
    for column in ["data", "head"] {
        let (_store, storage) = create_store_with_damaged_block(column).await;
        let reader = storage.reader();
        let error = read_points(&reader, STREAM, VALID_TIME_RANGE).await.unwrap_err();
        let StorageError::Damaged(damage) = &error else { panic!("{error}") };
        assert_eq!((damage.series.as_str(), damage.range), (STREAM, build_closed_range(5000, 9999)));
        assert!(error.to_string().contains("tidemill check --repair"));
        for (from, to) in [(0, 5000), (10_000, 15_000)] {
            assert_eq!(
                read_points(&reader, STREAM, build_range(from, to)).await.unwrap(),
                build_samples(from..to)
            );
        }
        assert_eq!(read_points(&reader, OTHER_STREAM, VALID_TIME_RANGE).await.unwrap(), build_samples(0..10));
    }
}

#[tokio::test]
async fn tolerant_read_and_read_after_repair_both_have_a_gap() {
    let (_store, storage) = create_store_with_damaged_block("data").await;
    let marker = Point::gap(Timestamp::from_millis(to_epoch_ms(5000)));
    let expected = [build_samples(0..5000), vec![marker], build_samples(10_000..15_000)].concat();
    let log = DamageLog::default();
    let tolerant_reader = storage.reader().with_damage_log(Some(log.clone()));
    assert_eq!(read_points(&tolerant_reader, STREAM, VALID_TIME_RANGE).await.unwrap(), expected);
    assert_eq!(log.summarize_all()[0].range, build_closed_range(5000, 9999));

    let damage = storage.checker().check_store().await.unwrap().damage;
    assert_eq!(
        Vec::from_iter(damage.iter().map(|damage| damage.range)),
        [Some(build_closed_range(5000, 9999))]
    );
    assert_eq!(storage.checker().repair_store().await.unwrap().damage, damage);
    assert_eq!(storage.checker().check_store().await.unwrap().damage, []);
    assert_eq!(read_points(&storage.reader(), STREAM, VALID_TIME_RANGE).await.unwrap(), expected);
    assert_eq!(list_lost_ranges(&storage, STREAM).await, [build_closed_range(5000, 9999)]);
    assert_eq!(storage.diagnostics().count_quarantined_documents().await.unwrap(), 1);
}

#[tokio::test]
async fn loss_follows_a_rename_and_ends_with_a_deletion() {
    const NEW_NAME: &str = "site/renamed/temperature";
    let (_store, storage) = create_store_with_damaged_block("data").await;
    let mutator = storage.mutator();
    mutator.rename_series(&parse_name(STREAM), &parse_name(NEW_NAME)).await.unwrap();
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert_eq!(list_lost_ranges(&storage, NEW_NAME).await, [build_closed_range(5000, 9999)]);
    mutator.delete_ranges(&HashMap::from([(parse_name(NEW_NAME), build_range(0, 7000))])).await.unwrap();
    assert_eq!(list_lost_ranges(&storage, NEW_NAME).await, [build_closed_range(7000, 9999)]);
}

#[tokio::test]
async fn damaged_block_can_be_deleted() {
    let (_store, storage) = create_store_with_damaged_block("data").await;
    storage
        .mutator()
        .delete_ranges(&HashMap::from([(parse_name(STREAM), build_range(0, 10_000))]))
        .await
        .unwrap();
    assert_eq!(storage.checker().check_store().await.unwrap().damage, []);
    assert_eq!(list_lost_ranges(&storage, STREAM).await, []);
}

#[tokio::test]
async fn damaged_journal_entry_is_quarantined_by_a_read_or_a_compaction() {
    for (column, is_read_first) in [("data", true), ("head", true), ("data", false), ("head", false)] {
        let store = DamagedStore::new();
        let storage = store.open();
        append_records(&storage, STREAM, &build_samples([10, 30])).await;
        store.flip_bit("streams.sqlite", "stream_journal", column, "");
        append_records(&storage, STREAM, &build_samples([0, 20, 40])).await;
        append_records(&storage, OTHER_STREAM, &build_samples([50])).await;
        if is_read_first {
            assert!(
                read_points(&storage.reader(), STREAM, VALID_TIME_RANGE).await.unwrap_err().is_conflict()
            );
        } else {
            compact_store(&storage).await;
        }
        assert_eq!(list_lost_ranges(&storage, STREAM).await, [build_closed_range(10, 30)]);
        let points = read_points(&storage.reader(), STREAM, VALID_TIME_RANGE).await.unwrap();
        let describe_point =
            |point: &Point| (point.time.as_millis(), point.value().map(|_| point.hold_timeout));
        let expected = [(0, Some(0)), (10, None), (20, Some(1)), (40, Some(0))];
        assert_eq!(
            Vec::from_iter(points.iter().map(describe_point)),
            expected.map(|(seconds, hold_timeout)| (to_epoch_ms(seconds), hold_timeout))
        );
        assert_eq!(
            read_points(&storage.reader(), OTHER_STREAM, build_range(31, 99)).await.unwrap(),
            build_samples([50])
        );
    }
}

#[tokio::test]
async fn compaction_quarantines_the_block_and_the_bucket_that_it_needs() {
    let store = DamagedStore::new();
    let storage = store.open();
    append_records(&storage, STREAM, &build_samples(0..10)).await;
    append_records(&storage, EVENTS, &build_events([0, 1, 2, 3].map(to_epoch_ms))).await;
    compact_store(&storage).await;
    store.flip_bit("streams.sqlite", "blocks", "data", "");
    store.flip_bit("events.sqlite", "buckets", "head", &format!("{EVENTS}#0000000001"));
    assert_matches!(read_event_starts(&storage.reader(), EVENTS).await, Err(StorageError::Damaged(_)));

    append_records(&storage, STREAM, &build_samples([10])).await;
    append_records(&storage, EVENTS, &build_events([to_epoch_ms(4)])).await;
    compact_store(&storage).await;
    assert_eq!(
        read_points(&storage.reader(), STREAM, build_range(1, 99)).await.unwrap(),
        build_samples([10])
    );
    assert_eq!(list_lost_ranges(&storage, STREAM).await, [build_closed_range(0, 9)]);
    let starts = read_event_starts(&storage.reader(), EVENTS).await.unwrap();
    assert_eq!(Vec::from_iter(starts.iter().map(|start| start.as_millis())), [0, 1, 2, 4].map(to_epoch_ms));
    assert_eq!(list_lost_ranges(&storage, EVENTS).await[0].from.as_millis(), to_epoch_ms(3));
}

#[tokio::test]
async fn catalog_entry_is_corrected_or_rebuilt() {
    let (store, storage) = create_store_with_damaged_block("data").await;
    storage.checker().repair_store().await.unwrap();
    let get_entry = async || storage.catalog().get_series(&parse_name(STREAM)).await.unwrap().unwrap();
    let original = get_entry().await;
    store.flip_bit("catalogue.sqlite", "series", "head", STREAM);
    assert_eq!(get_entry().await, original);

    store.modify_column("catalogue.sqlite", "series", "head", STREAM, |bytes| bytes.fill(0));
    assert_eq!(storage.catalog().list_series(&Default::default()).await.unwrap().len(), 2);
    assert_eq!(list_lost_ranges(&storage, STREAM).await, [build_closed_range(5000, 9999)]);
    append_records(&storage, STREAM, &build_samples([15_000])).await;
    assert!(!get_entry().await.is_rebuilt);
    let points = read_points(&storage.reader(), STREAM, build_range(10_000, 20_000)).await.unwrap();
    assert_eq!(points, build_samples(10_000..=15_000));
}

#[tokio::test]
async fn damaged_small_documents_stop_neither_ingest_nor_compaction() {
    let store = DamagedStore::new();
    let storage = store.open();
    append_records(&storage, STREAM, &build_samples([0])).await;
    storage.leases().try_acquire("job", 1000).await.unwrap().unwrap();
    store.flip_bit("streams.sqlite", "leases", "head", "");
    store.flip_bit("streams.sqlite", "sources", "head", "");
    store.flip_bit("catalogue.sqlite", "meta", "head", "catalogue_generation");
    assert_eq!(storage.block_compactor().list_partitions().await.unwrap().len(), 1);
    assert!(storage.leases().try_acquire("job", 1000).await.unwrap().is_some());
    append_records(&storage, STREAM, &build_samples([1])).await;
    compact_store(&storage).await;
    assert_eq!(
        read_points(&storage.reader(), STREAM, VALID_TIME_RANGE).await.unwrap(),
        build_samples([0, 1])
    );
    assert_eq!(storage.diagnostics().count_quarantined_documents().await.unwrap(), 3);
}

#[tokio::test]
async fn copy_has_all_that_is_readable_and_records_the_rest() {
    let (_store, storage) = create_store_with_damaged_block("data").await;
    let copy_store = DamagedStore::new();
    let copy = copy_store.open();
    let result = storage.backup().copy_to(&copy.backup(), |_| {}).await.unwrap();
    assert_eq!(result.damage, storage.checker().check_store().await.unwrap().damage);
    assert_eq!(result.damage.len(), 1);
    assert_eq!(copy.checker().check_store().await.unwrap().damage, []);
    assert_eq!(list_lost_ranges(&copy, STREAM).await, [build_closed_range(5000, 9999)]);
    assert_eq!(read_points(&copy.reader(), STREAM, VALID_TIME_RANGE).await.unwrap().len(), 10_001);
}

#[tokio::test]
async fn loss_with_a_future_end_does_not_affect_later_readings() {
    let store = DamagedStore::new();
    let storage = store.open();
    let future_time = START_TIME + 3650 * DAY;
    append_records(&storage, STREAM, &build_points([to_epoch_ms(0), future_time.as_millis()])).await;
    store.flip_bit("streams.sqlite", "stream_journal", "data", "");
    storage.checker().repair_store().await.unwrap();
    let lost_range = TimeRange { to: future_time + 1, ..build_range(0, 1) };
    assert_eq!(list_lost_ranges(&storage, STREAM).await, [lost_range]);

    let later_range = TimeRange { from: START_TIME + DAY, to: START_TIME + 2 * DAY };
    let later_samples = build_points([later_range.from.as_millis()]);
    append_records(&storage, STREAM, &later_samples).await;
    assert_eq!(read_points(&storage.reader(), STREAM, later_range).await.unwrap(), later_samples);
}
