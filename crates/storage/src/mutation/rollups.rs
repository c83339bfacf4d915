//! Computes the rollups of a series, each day in the smaller encoding, and adds them to its documents.

use tidemill_core::{
    DAY, DurationMs, MINUTE, Point, TimeRange, VALID_TIME_RANGE, bins::BinAggregator,
    boundaries::BinBoundaries, hold::LOOKBACK_POINTS, rollup::MinuteRollup, sparse_rollup::SparseRollup,
    stored_rollup::StoredRollup,
};

use crate::{error::StorageError, history::rollup_chain::append_rollups, read::SeriesSnapshot};

/// The time span that is aggregated and written in one step.
const BATCH_DURATION: DurationMs = 30 * DAY;
/// Bounds the memory of one scan. A day with more samples always gets the dense encoding.
const MAX_SCANNED_SAMPLES: u64 = 1 << 18;
/// The approximate size of a document's header and index entries. Each dense day needs its own document.
const DOCUMENT_OVERHEAD_BYTES: usize = 300;

pub(super) async fn store_rollups(
    snapshot: &SeriesSnapshot<Point>,
    mut remaining_range: TimeRange,
) -> Result<(), StorageError> {
    while remaining_range.from < remaining_range.to {
        let batch_end = remaining_range.from.floor_to(DAY) + BATCH_DURATION;
        let range = TimeRange { to: remaining_range.to.min(batch_end), ..remaining_range };
        let days = compute_days(snapshot, range).await?;
        let rollups = select_encodings(snapshot, &days).await?;
        // Another process may have completed this downsampling, and purged samples during the read.
        snapshot.validate_epoch().await?;
        append_rollups(snapshot.database(), snapshot.series(), &rollups).await?;
        remaining_range.from = range.to;
        if days.is_empty() {
            // Skips to the next day that has a point.
            let next_time = snapshot.find_first_time(remaining_range).await?;
            remaining_range.from = next_time.map_or(remaining_range.to, |time| time.floor_to(DAY));
        }
    }
    Ok(())
}

/// Returns one rollup for each day of `range` that has data.
async fn compute_days(
    snapshot: &SeriesSnapshot<Point>,
    range: TimeRange,
) -> Result<Vec<MinuteRollup>, StorageError> {
    let minutes = BinBoundaries::with_fixed_width(range, MINUTE);
    let aggregator = BinAggregator::new(minutes, snapshot.series().mutations.min_sample_time());
    let bins = snapshot.aggregate_samples(aggregator, range, VALID_TIME_RANGE.to).await?;
    let mut aggregates = bins.into_aggregates().into_iter();
    let days = BinBoundaries::with_fixed_width(range, DAY);
    let rollups = (0..days.starts().len()).map(|index| {
        let day = days.bin_range(index);
        MinuteRollup {
            start: day.from,
            aggregates: aggregates.by_ref().take((day.duration() / MINUTE) as usize).collect(),
        }
    });
    Ok(rollups.filter(|rollup| !rollup.is_empty()).collect())
}

async fn select_encodings(
    snapshot: &SeriesSnapshot<Point>,
    mut days: &[MinuteRollup],
) -> Result<Vec<StoredRollup>, StorageError> {
    let mut rollups = Vec::new();
    while let Some(first_day) = days.first() {
        let mut sample_count = 0;
        let fits_into_scan = |day: &&MinuteRollup| {
            sample_count += day.aggregates.iter().map(|minute| minute.count).sum::<u64>();
            sample_count <= MAX_SCANNED_SAMPLES
        };
        let scanned_days = &days[..days.iter().take_while(fits_into_scan).count()];
        match scanned_days.last() {
            None => rollups.push(StoredRollup::Dense(first_day.clone())),
            Some(last_day) => {
                let points = read_points(snapshot, first_day.range().hull(last_day.range())).await?;
                rollups.extend(scanned_days.iter().map(|day| select_encoding(day, &points)));
            }
        }
        days = &days[scanned_days.len().max(1)..];
    }
    Ok(rollups)
}

fn select_encoding(day: &MinuteRollup, points: &[Point]) -> StoredRollup {
    let sparse = SparseRollup::new(day.range(), points);
    let excess_bytes = sparse.encode().len().saturating_sub(DOCUMENT_OVERHEAD_BYTES);
    let is_smaller = excess_bytes == 0 || excess_bytes <= day.encode().len();
    // Sums that were computed from a block's aggregates can differ in their last digits.
    if is_smaller && sparse.expand(day.range()).eq([day.clone()]) {
        StoredRollup::Sparse(sparse)
    } else {
        StoredRollup::Dense(day.clone())
    }
}

/// Returns at least the points of `range` and its lookback points.
async fn read_points(snapshot: &SeriesSnapshot<Point>, range: TimeRange) -> Result<Vec<Point>, StorageError> {
    let mut scan = snapshot.scan(range).await?;
    let mut points: Vec<Point> = Vec::new();
    while let Some(item) = scan.next_item(|block| block.last_time() < range.from).await? {
        points.extend_from_slice(item.known_points());
        let earlier_count = points.partition_point(|point| point.time < range.from);
        points.drain(..earlier_count.saturating_sub(LOOKBACK_POINTS + 1));
    }
    Ok(points)
}
