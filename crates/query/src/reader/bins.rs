//! Per-bin results of a stream series: aggregates and held values.

use tidemill_core::{
    Point, Timestamp,
    bins::{BinAggregator, Bins},
    block_aggregates::BlockAggregates,
    boundaries::BinBoundaries,
};
use tidemill_storage::StorageError;

use super::{series_reader::SeriesReader, visitor::ScanEvent};
use crate::error::QueryError;

pub(super) const USE_BINS_HINT: &str = "query bins for that range";

impl SeriesReader<Point> {
    /// Aggregates samples and rollups per bin.
    pub async fn read_bins(&self, boundaries: &BinBoundaries, now: Timestamp) -> Result<Bins, QueryError> {
        self.validate_rollup_alignment(boundaries)?;
        let mut aggregator = self.create_aggregator(boundaries);
        self.visit_rollups(boundaries.range, |minute, aggregate| {
            aggregator.add_minute_aggregate(minute.from, aggregate);
        })
        .await?;
        Ok(self.snapshot.aggregate_samples(aggregator, boundaries.range, now).await?)
    }

    /// Like [`Self::read_bins`], but ignores rollups, so that downsampled bins are empty.
    pub async fn read_sample_bins(
        &self,
        boundaries: &BinBoundaries,
        now: Timestamp,
    ) -> Result<Bins, StorageError> {
        self.snapshot.aggregate_samples(self.create_aggregator(boundaries), boundaries.range, now).await
    }

    fn create_aggregator(&self, boundaries: &BinBoundaries) -> BinAggregator {
        BinAggregator::new(boundaries.clone(), self.series.mutations.min_sample_time())
    }

    /// Returns the value that held at the start of each bin. It is `None` for a start before the range.
    pub async fn read_held_values(
        &self,
        boundaries: &BinBoundaries,
        now: Timestamp,
    ) -> Result<Vec<Option<f64>>, QueryError> {
        self.require_samples(boundaries.range, USE_BINS_HINT)?;
        let starts = boundaries.starts();
        let count_starts_before = |time: Timestamp| starts.partition_point(|start| *start < time);
        let contains_no_start = |block: &BlockAggregates| {
            count_starts_before(block.first_time()) == count_starts_before(block.last_time() + 1)
        };
        let mut values = vec![None; starts.len()];
        let mut next_index = count_starts_before(boundaries.range.from);
        let visitor = |event: ScanEvent| {
            for interval in event.intervals() {
                while starts.get(next_index).is_some_and(|start| *start < interval.range.to) {
                    values[next_index] =
                        interval.value.filter(|_| interval.range.contains(starts[next_index]));
                    next_index += 1;
                }
            }
        };
        self.visit_range(boundaries.range, now, contains_no_start, visitor).await?;
        Ok(values)
    }
}
