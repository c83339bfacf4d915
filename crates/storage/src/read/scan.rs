//! Iterates over a stream series in time order, and merges its blocks with its journal records.

use std::{
    collections::VecDeque,
    mem::{replace, take},
};

use tidemill_core::{
    HOUR, Point, Record, TimeRange, Timestamp, block::BlockBounds, block_aggregates::BlockAggregates,
    hold::LOOKBACK_POINTS,
};

use super::reader::SeriesSnapshot;
use crate::{
    damage::extent::locate_error,
    error::StorageError,
    history::block::{BlockMetadata, EncodedBlock, list_block_page, list_blocks_before, read_each_block},
};

const BLOCK_READ_BATCH_SIZE: usize = 16;

/// In milliseconds. A timeout of 0 would be inferred.
const MIN_HOLD_TIMEOUT: u32 = 1;

/// The items of a scan are ordered by time and do not overlap.
pub enum ScanItem {
    Points(Vec<Point>),
    /// Replaces the points of one block.
    Aggregates(BlockAggregates),
}

impl ScanItem {
    /// Returns all points, or for aggregates only the block's last points.
    pub fn known_points(&self) -> &[Point] {
        match self {
            ScanItem::Points(points) => points,
            ScanItem::Aggregates(aggregates) => aggregates.tail(),
        }
    }
}

struct PlannedBlock {
    metadata: BlockMetadata,
    /// Set if the aggregates can replace the block, provided that no earlier block overlaps it.
    aggregates: Option<BlockAggregates>,
}

/// A cursor over a stream series, which reads a few blocks at a time.
pub struct PointScan {
    snapshot: SeriesSnapshot<Point>,
    /// The part of the range whose blocks have not been listed yet.
    unlisted_range: TimeRange,
    /// The range that `planned_blocks` were listed for.
    listed_range: TimeRange,
    planned_blocks: VecDeque<PlannedBlock>,
    /// The next of the planned blocks that have no aggregates.
    prefetched_blocks: VecDeque<Result<EncodedBlock, StorageError>>,
    /// The number of the journal's points that have been returned.
    journal_position: usize,
    /// Decoded points among which the next block may still add others.
    pending_points: Vec<Point>,
    /// Whether the epoch has been validated since the last read.
    is_validated: bool,
    requested_range: TimeRange,
    /// Points may be missing in these ranges, so no value holds there.
    incomplete_ranges: Vec<TimeRange>,
    /// The error and the end of a damaged block before the range, until a later point is returned.
    lookback_damage: Option<(StorageError, Timestamp)>,
}

impl PointScan {
    pub(super) async fn start(
        snapshot: &SeriesSnapshot<Point>,
        range: TimeRange,
    ) -> Result<PointScan, StorageError> {
        let from = find_lookback_start(snapshot, range.from)
            .await
            .or_else(|error| snapshot.tolerate_damage(error, range).map(|()| range.from))?;
        let watermark = snapshot.series().mutations.downsample_watermark.iter();
        let incomplete_ranges = snapshot.list_incomplete_ranges();
        let mut initial_points: Vec<_> = watermark
            .flat_map(|watermark| watermark.lookback_points())
            .chain(incomplete_ranges.iter().map(|range| Point::gap(range.from)))
            .filter(|point| point.time < range.to)
            .collect();
        Point::normalize(&mut initial_points);
        Ok(PointScan {
            snapshot: snapshot.clone(),
            unlisted_range: TimeRange { from, to: range.to },
            listed_range: TimeRange { from: Timestamp::MIN, to: Timestamp::MIN },
            planned_blocks: VecDeque::new(),
            prefetched_blocks: VecDeque::new(),
            journal_position: 0,
            pending_points: initial_points,
            requested_range: range,
            incomplete_ranges,
            lookback_damage: None,
            is_validated: false,
        })
    }

    /// Returns the next item, or `None` at the end. A block is returned as aggregates only if
    /// `can_use_aggregates` accepts them, and no other block and no journal record overlaps it.
    pub async fn next_item(
        &mut self,
        can_use_aggregates: impl Fn(&BlockAggregates) -> bool,
    ) -> Result<Option<ScanItem>, StorageError> {
        let item = self.read_next_item(can_use_aggregates).await?;
        if let Some((error, end)) = self.lookback_damage.take() {
            let TimeRange { from, to } = self.requested_range;
            match item.as_ref().and_then(|item| item.known_points().last()) {
                Some(point) if point.time < end => self.lookback_damage = Some((error, end)),
                // The last value is the damaged block's, and it is requested or may still hold.
                None if from == to || from < end + HOUR => {
                    self.snapshot.tolerate_damage(error, self.requested_range)?
                }
                _ => {}
            }
        }
        if !self.is_validated && !self.snapshot.is_validation_deferred() {
            // With the next blocks read first, a short scan needs only one validation.
            self.prefetch_blocks(None).await?;
            self.snapshot.validate_epoch().await?;
            self.is_validated = true;
        }
        Ok(item)
    }

    async fn read_next_item(
        &mut self,
        can_use_aggregates: impl Fn(&BlockAggregates) -> bool,
    ) -> Result<Option<ScanItem>, StorageError> {
        loop {
            let next_block_start = self.planned_blocks.front().map(|block| block.metadata.bounds.first_time);
            let final_points = self.take_points_before(next_block_start.unwrap_or(self.listed_range.to));
            if !final_points.is_empty() {
                return Ok(Some(ScanItem::Points(final_points)));
            }
            let Some(PlannedBlock { metadata, aggregates }) = self.planned_blocks.pop_front() else {
                if self.listed_range.to >= self.unlisted_range.to {
                    return Ok(None);
                }
                self.plan_next_page(&can_use_aggregates).await?;
                continue;
            };
            let last_time = metadata.bounds.last_time;
            let block = match aggregates {
                Some(aggregates)
                    if self.pending_points.first().is_none_or(|point| point.time > last_time) =>
                {
                    return Ok(Some(ScanItem::Aggregates(aggregates)));
                }
                Some(_) => {
                    self.is_validated = false;
                    read_each_block(self.snapshot.database(), &[&metadata]).await?.pop()
                }
                None => {
                    self.prefetch_blocks(Some(&metadata)).await?;
                    self.prefetched_blocks.pop_front()
                }
            };
            let block = block.expect("each requested block is returned");
            let mut points = block
                .and_then(|block| block.decode_points(self.snapshot.series()))
                .or_else(|error| self.skip_damage(error, metadata.time_range()))?;
            // The plan does not cover points that the block gained after it was listed. Any of them that
            // were acknowledged before the snapshot was opened are among its journal records.
            points.truncate(
                points.partition_point(|point| point.time < self.listed_range.to.min(last_time + 1)),
            );
            points.drain(..points.partition_point(|point| point.time < self.listed_range.from));
            self.pending_points = merge_points(take(&mut self.pending_points), points);
        }
    }

    /// Returns the gap marker that replaces the unreadable points of `range`, or fails if they are required.
    fn skip_damage(&mut self, error: StorageError, range: TimeRange) -> Result<Vec<Point>, StorageError> {
        let error = locate_error(error, &self.snapshot.series().name, || range);
        let StorageError::Damaged(damage) = &error else { return Err(error) };
        let damaged_range = damage.range;
        if damaged_range.to <= self.requested_range.from {
            self.lookback_damage = Some((error, damaged_range.to.max(range.to)));
        } else {
            self.snapshot.tolerate_damage(error, range)?;
        }
        self.incomplete_ranges.push(damaged_range);
        Ok(vec![Point::gap(range.from.max(self.listed_range.from))])
    }

    async fn plan_next_page(
        &mut self,
        can_use_aggregates: &impl Fn(&BlockAggregates) -> bool,
    ) -> Result<(), StorageError> {
        self.is_validated = false;
        let range = self.unlisted_range;
        let (blocks, complete_until) =
            match list_block_page(self.snapshot.database(), &self.snapshot.series().name, range).await {
                Ok(page) => page,
                Err(error) => {
                    let marker = self.skip_damage(error, range)?;
                    self.pending_points = merge_points(take(&mut self.pending_points), marker);
                    (Vec::new(), range.to)
                }
            };
        let series = self.snapshot.series();
        let journal_points = self.snapshot.journal_records();
        self.listed_range = TimeRange { from: self.listed_range.to, to: complete_until };
        self.unlisted_range.from = complete_until;
        let mut blocks = blocks.into_iter().peekable();
        while let Some(metadata) = blocks.next() {
            let BlockBounds { first_time, last_time, .. } = metadata.bounds;
            // Overlapping data may repeat the block's samples, which its aggregates would count twice.
            let is_disjoint = blocks.peek().is_none_or(|next_block| last_time < next_block.bounds.first_time)
                && journal_points
                    .get(journal_points.partition_point(|point| point.time < first_time))
                    .is_none_or(|point| last_time < point.time);
            let is_fully_visible = self.listed_range.contains(first_time)
                && self.listed_range.contains(last_time)
                && metadata.is_intact(&series.mutations)
                && self
                    .incomplete_ranges
                    .iter()
                    .all(|range| range.intersect(metadata.time_range()).is_none());
            let aggregates = if is_disjoint && is_fully_visible {
                // The points can replace aggregates that do not decode.
                metadata.decode_aggregates().ok().flatten().filter(can_use_aggregates)
            } else {
                None
            };
            self.planned_blocks.push_back(PlannedBlock { metadata, aggregates });
        }
        Ok(())
    }

    /// Unless blocks are prefetched, reads `first_block` and the next planned blocks that have no aggregates.
    async fn prefetch_blocks(&mut self, first_block: Option<&BlockMetadata>) -> Result<(), StorageError> {
        if !self.prefetched_blocks.is_empty() {
            return Ok(());
        }
        let following_blocks = self
            .planned_blocks
            .iter()
            .filter(|block| block.aggregates.is_none())
            .map(|block| &block.metadata);
        let batch: Vec<&BlockMetadata> =
            first_block.into_iter().chain(following_blocks).take(BLOCK_READ_BATCH_SIZE).collect();
        if !batch.is_empty() {
            self.is_validated = false;
            self.prefetched_blocks = read_each_block(self.snapshot.database(), &batch).await?.into();
        }
        Ok(())
    }

    fn take_points_before(&mut self, time: Timestamp) -> Vec<Point> {
        let later_points =
            self.pending_points.split_off(self.pending_points.partition_point(|point| point.time < time));
        let journal_points = &self.snapshot.journal_records()[self.journal_position..];
        let journal_points = &journal_points[..journal_points.partition_point(|point| point.time < time)];
        self.journal_position += journal_points.len();
        let mut points =
            merge_points(replace(&mut self.pending_points, later_points), journal_points.to_vec());
        for range in &self.incomplete_ranges {
            let [start, end] =
                [range.from, range.to].map(|time| points.partition_point(|point| point.time < time));
            for point in points[start..end].iter_mut().filter(|point| point.value().is_some()) {
                point.hold_timeout = MIN_HOLD_TIMEOUT;
            }
        }
        points
    }
}

/// Returns the union of two normalized lists.
fn merge_points(mut left: Vec<Point>, right: Vec<Point>) -> Vec<Point> {
    if left.is_empty() {
        return right;
    }
    if !right.is_empty() {
        left.extend(right);
        Point::normalize(&mut left);
    }
    left
}

/// Returns a time from which the blocks hold enough points before `from` to determine the value there.
async fn find_lookback_start(
    snapshot: &SeriesSnapshot<Point>,
    from: Timestamp,
) -> Result<Timestamp, StorageError> {
    const REQUIRED_POINTS: usize = LOOKBACK_POINTS + 1;
    let series = snapshot.series();
    let mut start = from;
    let mut search_before = from;
    let mut intact_block_count = 0;
    while search_before > series.mutations.min_sample_time() {
        // One block is almost always sufficient.
        let limit = if search_before == from { 1 } else { REQUIRED_POINTS };
        let blocks =
            list_blocks_before(snapshot.database(), &series.name, search_before, limit as u32).await?;
        for block in &blocks {
            start = start.min(block.bounds.first_time);
            search_before = block.bounds.last_time;
            let is_intact = block.is_intact(&series.mutations);
            intact_block_count += usize::from(is_intact);
            if intact_block_count >= REQUIRED_POINTS
                || (is_intact && block.bounds.point_count >= REQUIRED_POINTS)
            {
                return Ok(start);
            }
        }
        if blocks.len() < limit {
            break;
        }
    }
    Ok(start)
}
