//! Merges points into compressed blocks.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use tidemill_core::{
    DurationMs, MINUTE, Point, Record, SeriesName, TimeRange, Timestamp,
    block::{BlockAssignment, MAX_POINTS, assign_points_to_blocks, split_into_blocks},
};
use tidemill_runtime::run_blocking;

use super::page::{DocumentCompactor, RecordsBySeries};
use crate::{
    backend::{Collection, ConditionalWrite},
    catalog::SeriesMetadata,
    database::Database,
    error::StorageError,
    history::block::{
        BlockMetadata, EncodedBlock, encode_new_block, list_blocks, list_blocks_before, read_blocks,
    },
};

const MAX_CONCURRENT_SERIES: usize = 100;

/// Series whose first new point is this close to the median query the blocks from the same time.
const SHARED_QUERY_TOLERANCE: DurationMs = 5 * MINUTE;

pub(super) struct BlockCompactor;

/// One series' new points, and the blocks to which they are assigned.
struct MergePlan {
    series: SeriesMetadata,
    points: Vec<Point>,
    blocks: Vec<BlockMetadata>,
    assignments: Vec<BlockAssignment>,
}

impl DocumentCompactor for BlockCompactor {
    type Record = Point;

    const COLLECTION: Collection = Collection::Blocks;

    async fn merge_records(
        &self,
        database: &Database,
        records: RecordsBySeries<Point>,
    ) -> Result<Vec<SeriesName>, StorageError> {
        let batching_database = database.with_read_batching();
        let median_start = find_median_start(&records);
        let plans = records
            .into_iter()
            .map(|(series, points)| MergePlan::prepare(&batching_database, series, points, median_start));
        let plans: Vec<MergePlan> = stream::iter(plans).buffered(MAX_CONCURRENT_SERIES).try_collect().await?;
        let rewritten_blocks: Vec<&BlockMetadata> =
            plans.iter().flat_map(MergePlan::rewritten_blocks).collect();
        let mut encoded_blocks = read_blocks(database, &rewritten_blocks).await?.into_iter();

        let (plans, plan_indexes, writes) = run_blocking(move || {
            // For each write, the index of its plan.
            let mut plan_indexes = Vec::new();
            let mut writes = Vec::new();
            for (index, plan) in plans.iter().enumerate() {
                writes.extend(plan.encode_writes(&mut encoded_blocks)?);
                plan_indexes.resize(writes.len(), index);
            }
            Ok::<_, StorageError>((plans, plan_indexes, writes))
        })
        .await?;

        let results = database.compare_and_swap(Self::COLLECTION, writes).await?;
        let conflicting_indexes: HashSet<usize> = plan_indexes
            .into_iter()
            .zip(results)
            .filter(|(_, is_applied)| !is_applied)
            .map(|(index, _)| index)
            .collect();
        let conflicting_plans =
            plans.into_iter().enumerate().filter(|(index, _)| conflicting_indexes.contains(index));
        Ok(conflicting_plans.map(|(_, plan)| plan.series.name).collect())
    }
}

/// The new points of a partition's series usually start at about the same time. A common start lets
/// their block queries be batched.
fn find_median_start(records: &RecordsBySeries<Point>) -> Timestamp {
    let mut starts = Vec::from_iter(records.iter().map(|(_, points)| points[0].time));
    starts.sort_unstable();
    starts.get(starts.len() / 2).copied().unwrap_or_default()
}

impl MergePlan {
    async fn prepare(
        database: &Database,
        series: SeriesMetadata,
        points: Vec<Point>,
        median_start: Timestamp,
    ) -> Result<MergePlan, StorageError> {
        let first_time = points[0].time;
        let last_time = points[points.len() - 1].time;
        let is_near_median = (first_time - median_start).abs() < SHARED_QUERY_TOLERANCE;
        let from = if is_near_median { median_start - 2 * SHARED_QUERY_TOLERANCE } else { first_time };
        let mut blocks = list_blocks(database, &series.name, TimeRange { from, to: last_time + 1 }).await?;
        if blocks.first().is_none_or(|block| block.bounds.first_time > first_time) {
            let previous_block = list_blocks_before(database, &series.name, from, 1).await?.pop();
            blocks.splice(..0, previous_block);
        }
        let assignments =
            assign_points_to_blocks(&Vec::from_iter(blocks.iter().map(|block| block.bounds)), &points);
        Ok(MergePlan { series, points, blocks, assignments })
    }

    fn rewritten_blocks(&self) -> impl Iterator<Item = &BlockMetadata> {
        self.assignments.iter().filter_map(|assignment| Some(&self.blocks[assignment.block_index?]))
    }

    /// Consumes one of `encoded_blocks` for each of [`MergePlan::rewritten_blocks`].
    fn encode_writes(
        &self,
        encoded_blocks: &mut impl Iterator<Item = EncodedBlock>,
    ) -> Result<Vec<ConditionalWrite>, StorageError> {
        let mut next_sequence_by_start: HashMap<_, _> =
            self.blocks.iter().map(|block| (block.bounds.first_time, block.sequence + 1)).collect();
        let mut writes = Vec::new();
        for assignment in &self.assignments {
            let points = &self.points[assignment.point_range.clone()];
            if assignment.block_index.is_some() {
                let block = encoded_blocks.next().expect("each rewritten block has been read");
                if let Some(write) = block.try_append_segment(&self.series, points) {
                    writes.push(write);
                    continue;
                }
                let mut merged_points = block.decode_points(&self.series)?;
                merged_points.extend_from_slice(points);
                Point::normalize(&mut merged_points);
                if merged_points.len() <= MAX_POINTS {
                    writes.push(block.replace_points(&self.series, &merged_points));
                    continue;
                }
            }
            for block_points in split_into_blocks(points) {
                let sequence = next_sequence_by_start.entry(block_points[0].time).or_default();
                writes.push(encode_new_block(&self.series, *sequence, block_points));
                *sequence += 1;
            }
        }
        Ok(writes)
    }
}
