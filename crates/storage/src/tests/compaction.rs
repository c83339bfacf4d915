use std::assert_matches;

use bson::rawdoc;
use futures_util::FutureExt;
use tidemill_core::{Point, SECOND, SeriesKind, VALID_TIME_RANGE};

use super::{fixture::*, test_backend::Fault};
use crate::{
    backend::Collection,
    error::StorageError,
    migration::MIGRATIONS,
    read::ScanItem,
    test_util::{PreparedBlockWrite, apply_block_writes},
};

const STREAM_JOURNAL: Collection = Collection::Journal(SeriesKind::Stream);

#[tokio::test(start_paused = true)]
async fn points_move_from_the_journal_into_a_block() {
    let fixture = Fixture::new();
    for times in [[10, 30], [40, 50], [20, 30]] {
        fixture.append(STREAM, &build_points(times)).await;
        fixture.compact_all().await.unwrap();
    }
    assert_eq!(fixture.read_documents(STREAM_JOURNAL).await, []);
    assert_eq!(fixture.read_documents(Collection::Blocks).await.len(), 1);
    assert_eq!(fixture.read_times(STREAM).await, [10, 20, 30, 40, 50]);
}

#[tokio::test(start_paused = true)]
async fn events_fill_buckets_without_duplicates() {
    let fixture = Fixture::new();
    for starts in [1..5, 3..8] {
        fixture.append(EVENTS, &build_events(starts)).await;
        fixture.compact_all().await.unwrap();
    }
    assert_eq!(fixture.read_bucket_starts(EVENTS).await, [vec![1, 2, 3], vec![4, 5, 6], vec![7]]);
}

#[tokio::test(start_paused = true)]
async fn interrupted_compaction_loses_and_duplicates_nothing() {
    for failing_collection in [Collection::Blocks, Collection::Invalidations, STREAM_JOURNAL] {
        let fixture = Fixture::new();
        fixture.publish_rule("{ match = '*', changes = true }").await;
        fixture.append(STREAM, &build_points([1, 2])).await;
        fixture.inject_fault(failing_collection, Fault::FailOnce);
        assert!(fixture.compact_all().await.unwrap_err().is_unavailable());
        assert_eq!(fixture.read_documents(STREAM_JOURNAL).await.len(), 1, "{failing_collection:?}");
        assert_eq!(fixture.read_times(STREAM).await, [1, 2]);
        fixture.compact_all().await.unwrap();
        assert_eq!(fixture.read_times(STREAM).await, [1, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn compaction_merges_again_after_losing_a_race() {
    let fixture = Fixture::new();
    fixture.append(EVENTS, &build_events([1, 2])).await;
    let competitor = fixture.open_again(MIGRATIONS);
    let append_and_compact = async move {
        competitor.append(EVENTS, &build_events([3, 4])).await;
        competitor.compact_all().await.unwrap();
    };
    fixture.inject_fault(Collection::Buckets, Fault::RunBeforeWrite(append_and_compact.boxed()));
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_bucket_starts(EVENTS).await, [vec![1, 2, 3], vec![4]]);
}

#[tokio::test(start_paused = true)]
async fn entry_appended_during_a_compaction_stays_in_the_journal() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    let writer = fixture.open_again(MIGRATIONS);
    let append = async move { drop(writer.append(STREAM, &build_points([2])).await) };
    fixture.inject_fault(Collection::Blocks, Fault::RunBeforeWrite(append.boxed()));
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.open_snapshot::<Point>(STREAM).await.journal_records(), build_points([2]));
    assert_eq!(fixture.read_times(STREAM).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn persistent_conflict_names_the_collection_and_series() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    fixture.inject_fault(Collection::Blocks, Fault::AlwaysConflict);
    let error = fixture.compact_all().await.unwrap_err();
    assert!(error.is_conflict() && error.is_retryable());
    assert_eq!(error.to_string(), format!("write conflict on blocks/{STREAM} after 32 attempts"));
    fixture.clear_fault();
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_times(STREAM).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn write_requires_the_revision_that_was_read() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    fixture.append(STREAM, &build_points([0])).await;
    fixture.compact_all().await.unwrap();
    let series = fixture.get_series(STREAM).await;
    let blocks = fixture.open_snapshot::<Point>(STREAM).await.list_blocks(VALID_TIME_RANGE).await.unwrap();
    let mut writes = vec![PreparedBlockWrite::create_block(&series, &build_points(0..2))];
    for end in [3, 4] {
        writes.push(
            PreparedBlockWrite::replace_block(storage, &series, &blocks[0], &build_points(0..end))
                .await
                .unwrap(),
        );
    }
    assert_eq!(apply_block_writes(storage, writes).await.unwrap(), [false, true, false]);
    assert_eq!(fixture.read_times(STREAM).await, [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn snapshot_opened_before_a_compaction_sees_each_record_once() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1, 2])).await;
    let snapshot = fixture.open_snapshot(STREAM).await;
    fixture.compact_all().await.unwrap();
    assert_eq!(scan_times(snapshot).await.unwrap(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn block_aggregates_are_not_used_while_the_journal_overlaps_the_block() {
    let fixture = Fixture::new();
    let is_read_as_aggregates = async || {
        let mut scan = fixture.open_snapshot::<Point>(STREAM).await.scan(VALID_TIME_RANGE).await.unwrap();
        matches!(scan.next_item(|_| true).await.unwrap(), Some(ScanItem::Aggregates(_)))
    };
    fixture.append(STREAM, &build_points((0..5000).map(|index| index * SECOND))).await;
    fixture.compact_all().await.unwrap();
    assert!(is_read_as_aggregates().await);
    fixture.append(STREAM, &build_points([7 * SECOND])).await;
    assert!(!is_read_as_aggregates().await);
}

#[tokio::test(start_paused = true)]
async fn document_with_a_newer_format_stops_the_compaction() {
    let fixture = Fixture::new();
    fixture.append(EVENTS, &build_events([1])).await;
    let key = format!("{EVENTS}#0000000000");
    let newer_bucket =
        rawdoc! { "_id": key, "format": 3, "revision": 1_i64, "series": EVENTS, "checksum": 7_i64 };
    let backend = fixture.storage.database.get_backend().await.unwrap();
    backend.insert(Collection::Buckets, vec![newer_bucket]).await.unwrap();
    let error = fixture.compact_all().await.unwrap_err();
    assert!(error.is_undecodable() && !error.is_retryable());
    assert_matches!(error, StorageError::UnsupportedVersion { found: 3, supported: 2, .. });
    assert_eq!(fixture.read_documents(Collection::Journal(SeriesKind::Event)).await.len(), 1);
}
