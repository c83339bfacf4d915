use std::assert_matches;

use futures_util::FutureExt;
use tidemill_core::{HOUR, Point, SeriesKind, SeriesPattern, TimeRange, Timestamp, VALID_TIME_RANGE};

use super::{fixture::*, test_backend::Fault};
use crate::{backend::Collection, error::StorageError, ingest::SourceBatch, rejection::Rejection};

const STREAM_JOURNAL: Collection = Collection::Journal(SeriesKind::Stream);

#[tokio::test(start_paused = true)]
async fn appended_records_are_readable_before_compaction() {
    let fixture = Fixture::new();
    let outcome = fixture.append(STREAM, &build_points([30, 10, 20])).await;
    fixture.append(EVENTS, &build_events([5])).await;
    assert_eq!(outcome.record_count, 3);
    assert_eq!(fixture.read_times(STREAM).await, [10, 20, 30]);
    assert_eq!(
        fixture.open_snapshot::<tidemill_core::Event>(EVENTS).await.journal_records(),
        build_events([5])
    );
}

#[tokio::test(start_paused = true)]
async fn duplicate_batch_is_written_again_and_read_once() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    for _ in 0..2 {
        append_with(&mut appender, STREAM, START_TIME, &build_points([1, 2])).await.unwrap();
    }
    assert_eq!(fixture.read_documents(STREAM_JOURNAL).await.len(), 2);
    assert_eq!(fixture.read_times(STREAM).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn journal_is_not_written_until_the_catalog_is() {
    let fixture = Fixture::new();
    fixture.inject_fault(Collection::Series, Fault::FailOnce);
    let error =
        append_with(&mut fixture.storage.appender(), STREAM, Timestamp::UNIX_EPOCH, &build_points([1]))
            .await
            .unwrap_err();
    assert!(error.is_unavailable() && error.is_retryable() && !error.is_conflict(), "{error}");
    assert_eq!(fixture.read_documents(STREAM_JOURNAL).await, []);
}

#[tokio::test(start_paused = true)]
async fn column_with_another_unit_or_kind_is_rejected() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    append_with(&mut appender, STREAM, Timestamp::UNIX_EPOCH, &build_points([1])).await.unwrap();
    let columns = pack_columns([STREAM], "°F", &build_points([2, 3]));
    let outcome = appender
        .append(&[SourceBatch { source: SOURCE, accepted_at: Timestamp::UNIX_EPOCH, columns: &columns }])
        .await
        .unwrap();
    assert_eq!(outcome.rejected_columns[0][0].reason, r#"the series has the unit "", not "°F""#);
    assert_eq!(outcome.rejected_columns[0][0].record_count, 2);

    let outcome =
        append_with(&mut appender, STREAM, Timestamp::UNIX_EPOCH, &build_events([4])).await.unwrap();
    assert_eq!(outcome.rejected_columns[0][0].reason, "the series is of kind stream, not event");
    assert_eq!(fixture.read_times(STREAM).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn large_source_is_split_into_partitions_and_read_in_order() {
    let fixture = Fixture::new();
    let names: Vec<_> = (0..250).map(|index| format!("site/{index:03}/metric")).collect();
    let columns = pack_columns(names.iter().map(String::as_str), "", &build_points([7]));
    let batches = [SourceBatch { source: SOURCE, accepted_at: Timestamp::UNIX_EPOCH, columns: &columns }];
    for expected_count in [3, 0] {
        let outcome = fixture.storage.appender().append(&batches).await.unwrap();
        assert_eq!(outcome.partitions_with_new_series.len(), expected_count);
    }
    fixture.compact_all().await.unwrap();

    let series_list = fixture.storage.catalog().list_series(&SeriesPattern::default()).await.unwrap();
    let mut results = Vec::new();
    let collect_result = |index, times| {
        results.push((index, times));
        Ok(())
    };
    fixture
        .storage
        .reader()
        .for_each_series(&Vec::from_iter(&series_list), 64, scan_times, collect_result)
        .await
        .unwrap();
    assert_eq!(results, Vec::from_iter((0..250).map(|index| (index, vec![7]))));
}

#[tokio::test(start_paused = true)]
async fn mutation_during_an_append_is_applied_before_the_acknowledgement() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    append_with(&mut appender, STREAM, START_TIME, &build_points([1])).await.unwrap();
    let mutator = fixture.storage.mutator();
    let delete_range = async move {
        mutator.delete_ranges(&[(parse_name(STREAM), TimeRange::from_millis(0, 10))].into()).await.unwrap();
    };
    fixture.inject_fault(STREAM_JOURNAL, Fault::RunBeforeWrite(delete_range.boxed()));
    let outcome = append_with(&mut appender, STREAM, START_TIME, &build_points([2, 20])).await.unwrap();
    assert_eq!(outcome.rejected_columns[0][0].record_count, 1);
    assert_eq!(fixture.read_times(STREAM).await, [20]);
}

#[tokio::test(start_paused = true)]
async fn source_with_a_fast_clock_does_not_escape_a_later_deletion() {
    let fixture = Fixture::new();
    append_with(&mut fixture.storage.appender(), STREAM, START_TIME + HOUR, &build_points([1]))
        .await
        .unwrap();
    fixture.storage.mutator().add_tombstones(&[(parse_name(STREAM), VALID_TIME_RANGE)].into()).await.unwrap();
    assert_eq!(fixture.open_snapshot::<Point>(STREAM).await.journal_records(), []);
}

#[tokio::test(start_paused = true)]
async fn unverifiable_insert_is_a_write_conflict() {
    let fixture = Fixture::new();
    fixture.inject_fault(STREAM_JOURNAL, Fault::AlwaysConflict);
    let result =
        append_with(&mut fixture.storage.appender(), STREAM, Timestamp::UNIX_EPOCH, &build_points([1])).await;
    assert_matches!(
        result,
        Err(StorageError::WriteConflict { collection: "stream_journal", attempts: 32, .. })
    );
}

#[tokio::test(start_paused = true)]
async fn rejections_are_summed_and_the_oldest_are_evicted() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    let build_rejection =
        |time: Timestamp| Rejection { series: time.to_string(), count: 2, time, ..Rejection::default() };
    for times in [0..600, 599..1200] {
        appender
            .record_rejections(&Vec::from_iter(times.map(Timestamp::from_millis).map(build_rejection)))
            .await
            .unwrap();
    }
    let rejections = fixture.storage.diagnostics().list_rejections().await.unwrap();
    assert_eq!(
        Vec::from_iter(rejections.iter().map(|rejection| rejection.time.as_millis())),
        Vec::from_iter((200..1200).rev())
    );
    assert_eq!(
        rejections.iter().find(|rejection| rejection.time == Timestamp::from_millis(599)).unwrap().count,
        4
    );
}

#[tokio::test(start_paused = true)]
async fn retry_reports_the_series_that_a_failed_append_registered() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    fixture.inject_fault(STREAM_JOURNAL, Fault::FailOnce);
    append_with(&mut appender, STREAM, START_TIME, &build_points([1])).await.unwrap_err();
    let outcome = append_with(&mut appender, STREAM, START_TIME, &build_points([1])).await.unwrap();
    assert_eq!((outcome.partitions_with_new_series.len(), outcome.record_count), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn gap_marker_is_stored_despite_another_unit() {
    let fixture = Fixture::new();
    let mut appender = fixture.storage.appender();
    append_with(&mut appender, STREAM, START_TIME, &build_points([1])).await.unwrap();
    let gap_marker_at = |epoch_ms| Point::gap(Timestamp::from_millis(epoch_ms));
    for (source, points, expected_rejected_count) in [
        (SOURCE, vec![build_points([2])[0], gap_marker_at(3)], Some(1)),
        (SOURCE, vec![gap_marker_at(4)], None),
        ("site/other", vec![gap_marker_at(5)], Some(1)),
    ] {
        let columns = pack_columns([STREAM], "°F", &points);
        let batch = SourceBatch { source, accepted_at: START_TIME, columns: &columns };
        let outcome = appender.append(&[batch]).await.unwrap();
        let rejected_count = outcome.rejected_columns[0].first().map(|column| column.record_count);
        assert_eq!(rejected_count, expected_rejected_count, "{points:?}");
    }
    assert_eq!(fixture.read_times(STREAM).await, [1, 3, 4]);
}
