//! Reads the points and rollups of a stream series.

use tidemill_core::{
    Point, TimeRange, Timestamp,
    bins::{BinAggregator, Bins},
    hold::LOOKBACK_POINTS,
    rollup::MinuteRollup,
};

use super::{
    reader::SeriesSnapshot,
    resolved_scan::{ResolvedScan, find_first_point, keep_last_points},
    scan::{PointScan, ScanItem},
};
use crate::{
    error::StorageError,
    history::{
        block::{BlockMetadata, list_blocks},
        rollup::read_rollup_page,
    },
};

impl SeriesSnapshot<Point> {
    /// Starts a scan of `range`. Its first items may precede the range, and determine the value that holds
    /// at its start.
    pub async fn scan(&self, range: TimeRange) -> Result<ResolvedScan, StorageError> {
        ResolvedScan::start(self, range).await
    }

    /// As [`Self::scan`], but returns the points as they are stored.
    pub async fn scan_stored(&self, range: TimeRange) -> Result<PointScan, StorageError> {
        PointScan::start(self, range).await
    }

    /// Returns the part of `range` that has not been downsampled.
    pub fn clamp_to_samples(&self, range: TimeRange) -> TimeRange {
        TimeRange { from: range.from.max(self.series().mutations.min_sample_time()).min(range.to), ..range }
    }

    /// Returns the last points before `time`: enough to determine the value that holds there.
    pub async fn read_points_before(&self, time: Timestamp) -> Result<Vec<Point>, StorageError> {
        self.scan(TimeRange { from: time, to: time }).await?.into_last_points().await
    }

    /// As [`Self::read_points_before`], with the hold timeouts that the source stated.
    pub async fn read_stated_points_before(&self, time: Timestamp) -> Result<Vec<Point>, StorageError> {
        let mut scan = self.scan(TimeRange { from: time, to: time }).await?;
        scan.keep_stated_timeouts();
        scan.into_last_points().await
    }

    /// Returns the last sample before `time`, however many gap markers follow it.
    pub async fn find_last_sample(&self, mut time: Timestamp) -> Result<Option<Point>, StorageError> {
        loop {
            let mut scan = self.scan_stored(TimeRange { from: time, to: time }).await?;
            let mut points = Vec::new();
            while let Some(item) = scan.next_item(|_| true).await? {
                keep_last_points(&mut points, item.known_points());
            }
            let sample = points.iter().rfind(|point| point.value().is_some());
            if sample.is_some() || points.len() <= LOOKBACK_POINTS {
                return Ok(sample.copied());
            }
            // A sample can have the time of the first marker, and precedes it.
            time = points[0].time + 1;
        }
    }

    /// Returns the time of the first point in `range`.
    pub async fn find_first_time(&self, range: TimeRange) -> Result<Option<Timestamp>, StorageError> {
        Ok(find_first_point(self, range).await?.map(|point| point.time))
    }

    /// Adds the samples in `range` to `aggregator`, and finishes it with values held until `now`.
    pub async fn aggregate_samples(
        &self,
        mut aggregator: BinAggregator,
        range: TimeRange,
        now: Timestamp,
    ) -> Result<Bins, StorageError> {
        let mut scan = self.scan(self.clamp_to_samples(range)).await?;
        while let Some(item) = scan.next_item(|block| aggregator.can_use_aggregates(block)).await? {
            match item {
                ScanItem::Points(points) => aggregator.add_points(&points),
                ScanItem::Aggregates(block) => aggregator.add_block_aggregates(&block),
            }
        }
        Ok(aggregator.finish(now))
    }

    /// Returns the first page of the rollups that overlap `range`, ordered by start, and the time before
    /// which that page is complete. After a merge of two series, several rollups may cover one minute.
    pub async fn read_rollups(
        &self,
        range: TimeRange,
    ) -> Result<(Vec<MinuteRollup>, Timestamp), StorageError> {
        let on_damage = |error| self.tolerate_damage(error, range);
        let result = read_rollup_page(self.database(), self.series(), range, on_damage).await;
        self.validate_read(result.or_else(|error| on_damage(error).map(|()| (Vec::new(), range.to)))?).await
    }

    /// Lists the blocks that overlap `range`, ordered by start, to inspect the physical layout.
    pub async fn list_blocks(&self, range: TimeRange) -> Result<Vec<BlockMetadata>, StorageError> {
        self.validate_read(list_blocks(self.database(), &self.series().name, range).await?).await
    }
}
