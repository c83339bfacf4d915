//! The size and the contents of rollups.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_core::{
    DAY, DurationMs, HOUR, MINUTE, Point, SECOND, TimeRange, Timestamp, VALID_TIME_RANGE,
    bins::{Aggregate, BinAggregator},
    boundaries::BinBoundaries,
};

use super::{fixture::*, test_backend::Fault};
use crate::{backend::Collection, error::StorageError};

const RENAMED: &str = "site/device/renamed";

type Minutes = Vec<(Timestamp, Aggregate)>;

/// Stores a random walk with jittered times, from the Unix epoch on.
async fn create_series(interval: DurationMs, duration: DurationMs, hold_timeout: DurationMs) -> Fixture {
    let mut rng = StdRng::seed_from_u64(1);
    let mut tenths = 200;
    let points = TimeRange::from_millis(0, duration).step_by(interval).filter_map(|time| {
        tenths += rng.random_range(-3..=3);
        Point::sample(time + rng.random_range(0..50_i64), f64::from(tenths) / 10.0, hold_timeout as u32)
    });
    let fixture = Fixture::new();
    fixture.append(STREAM, &Vec::from_iter(points)).await;
    fixture.compact_all().await.unwrap();
    fixture
}

async fn measure_bytes(fixture: &Fixture) -> usize {
    let documents =
        [fixture.read_documents(Collection::Blocks).await, fixture.read_documents(Collection::Rollups).await];
    documents.iter().flatten().map(|document| document.to_vec().unwrap().len()).sum()
}

async fn downsample(fixture: &Fixture, watermark_ms: i64) -> Result<(), StorageError> {
    fixture
        .storage
        .mutator()
        .downsample(&[(parse_name(STREAM), Timestamp::from_millis(watermark_ms))].into())
        .await
}

async fn compute_minutes(fixture: &Fixture, end_ms: i64) -> Minutes {
    let range = TimeRange::from_millis(0, end_ms);
    let aggregator = BinAggregator::new(BinBoundaries::with_fixed_width(range, MINUTE), range.from);
    let snapshot = fixture.open_snapshot::<Point>(STREAM).await;
    let bins = snapshot.aggregate_samples(aggregator, range, range.to).await.unwrap();
    bins.iter().filter(|bin| !bin.aggregate.is_empty()).map(|bin| (bin.start, bin.aggregate)).collect()
}

async fn read_minutes(fixture: &Fixture, series: &str) -> Minutes {
    let snapshot = fixture.open_snapshot::<Point>(series).await;
    let mut minutes = Vec::new();
    let mut range = VALID_TIME_RANGE;
    while range.from < range.to {
        let (rollups, page_end) = snapshot.read_rollups(range).await.unwrap();
        let page = rollups.iter().flat_map(|rollup| rollup.iter()).filter(|(start, _)| *start < page_end);
        minutes.extend(page.map(|(start, aggregate)| (start, *aggregate)));
        range.from = page_end;
    }
    minutes
}

#[tokio::test(start_paused = true)]
async fn downsampling_keeps_the_size_and_the_minutes_of_a_sparse_series() {
    /// The header of one more document, and the points that both documents need.
    const MAX_GROWTH_BYTES: usize = 500;
    for (interval, day_count, hold_timeout) in [
        (15 * MINUTE, 60, 0),
        (15 * MINUTE, 60, 25 * HOUR),
        (3 * DAY, 450, HOUR),
        (30 * SECOND, 24, 150 * SECOND),
    ] {
        let fixture = create_series(interval, day_count * DAY, hold_timeout).await;
        let original_bytes = measure_bytes(&fixture).await;
        let expected = compute_minutes(&fixture, (day_count - 1) * DAY).await;
        // Retention downsamples the backlog at once, and then one day at a time.
        for day in day_count - 12..day_count {
            downsample(&fixture, day * DAY).await.unwrap();
        }
        let bytes = measure_bytes(&fixture).await;
        assert!(
            bytes <= original_bytes + MAX_GROWTH_BYTES,
            "{interval} ms: {original_bytes} grew to {bytes} bytes"
        );
        assert!(read_minutes(&fixture, STREAM).await == expected, "{interval} ms: the minutes differ");
        assert!(fixture.read_times(STREAM).await.iter().all(|time| *time >= (day_count - 1) * DAY));
    }
}

#[tokio::test(start_paused = true)]
async fn downsampling_shrinks_a_dense_series() {
    let fixture = create_series(200, 4 * HOUR, 0).await;
    let original_bytes = measure_bytes(&fixture).await;
    downsample(&fixture, DAY).await.unwrap();
    assert!(measure_bytes(&fixture).await * 5 < original_bytes);
}

#[tokio::test(start_paused = true)]
async fn repeated_downsampling_after_a_failure_stores_each_minute_once() {
    let fixture = create_series(HOUR, 50 * DAY, 0).await;
    let expected = compute_minutes(&fixture, 45 * DAY).await;
    let handle = fixture.clone();
    let fail_after_the_first_batch = async move { handle.inject_fault(Collection::Rollups, Fault::FailOnce) };
    fixture.inject_fault(Collection::Rollups, Fault::RunBeforeWrite(Box::pin(fail_after_the_first_batch)));
    downsample(&fixture, 45 * DAY).await.unwrap_err();
    assert_eq!(fixture.read_documents(Collection::Rollups).await.len(), 1);
    downsample(&fixture, 45 * DAY).await.unwrap();
    assert!(read_minutes(&fixture, STREAM).await == expected, "the minutes differ");
}

#[tokio::test(start_paused = true)]
async fn sparse_rollups_stay_small_through_a_deletion_and_a_rename() {
    let fixture = create_series(15 * MINUTE, 20 * DAY, 0).await;
    let mut expected = compute_minutes(&fixture, 20 * DAY).await;
    downsample(&fixture, 20 * DAY).await.unwrap();
    let original_bytes = measure_bytes(&fixture).await;
    let deleted_range = TimeRange::from_millis(3 * DAY + 7 * MINUTE, 9 * DAY + MINUTE);
    expected.retain(|(start, _)| !deleted_range.contains(*start));
    let mutator = fixture.storage.mutator();
    mutator.delete_ranges(&[(parse_name(STREAM), deleted_range)].into()).await.unwrap();
    mutator.rename_series(&parse_name(STREAM), &parse_name(RENAMED)).await.unwrap();
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert!(read_minutes(&fixture, RENAMED).await == expected, "the minutes differ");
    assert!(measure_bytes(&fixture).await < original_bytes);
}
