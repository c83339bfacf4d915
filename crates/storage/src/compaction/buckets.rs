//! Merges events into buckets of a fixed size.
//!
//! No event may be stored in two buckets, whatever concurrent compactions do. The newest bucket is
//! therefore read before the older ones, and a new bucket is written only after its predecessor has been
//! written full.

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use tidemill_core::{Event, SeriesName, TimeRange, bucket::merge_events};

use super::page::{DocumentCompactor, RecordsBySeries};
use crate::{
    backend::{Collection, ConditionalWrite},
    catalog::SeriesMetadata,
    database::Database,
    error::StorageError,
    history::bucket::{encode_bucket, read_buckets, read_newest_bucket},
};

/// The number of events in a bucket, unless configured otherwise.
pub const DEFAULT_BUCKET_SIZE: u16 = 100;

const MAX_CONCURRENT_SERIES: usize = 8;

pub(super) struct BucketCompactor {
    /// The capacity of a new bucket.
    pub bucket_size: u16,
}

/// One series' writes, in stages. A stage starts only if all writes of the previous one were applied.
struct MergePlan {
    series: SeriesName,
    stages: VecDeque<Vec<ConditionalWrite>>,
}

impl DocumentCompactor for BucketCompactor {
    type Record = Event;

    const COLLECTION: Collection = Collection::Buckets;

    async fn merge_records(
        &self,
        database: &Database,
        records: RecordsBySeries<Event>,
    ) -> Result<Vec<SeriesName>, StorageError> {
        let plans = stream::iter(records).map(|(series, events)| self.prepare_plan(database, series, events));
        let mut plans: Vec<MergePlan> = plans.buffered(MAX_CONCURRENT_SERIES).try_collect().await?;
        let mut conflicting_names = Vec::new();
        while !plans.is_empty() {
            let stages: Vec<_> =
                plans.iter_mut().map(|plan| plan.stages.pop_front().unwrap_or_default()).collect();
            let write_counts: Vec<_> = stages.iter().map(Vec::len).collect();
            let writes = stages.into_iter().flatten().collect();
            let mut results = database.compare_and_swap(Self::COLLECTION, writes).await?.into_iter();
            for (plan, write_count) in take(&mut plans).into_iter().zip(write_counts) {
                let applied_count =
                    results.by_ref().take(write_count).filter(|is_applied| *is_applied).count();
                if applied_count < write_count {
                    conflicting_names.push(plan.series);
                } else if !plan.stages.is_empty() {
                    plans.push(plan);
                }
            }
        }
        Ok(conflicting_names)
    }
}

impl BucketCompactor {
    async fn prepare_plan(
        &self,
        database: &Database,
        series: SeriesMetadata,
        events: Vec<Event>,
    ) -> Result<MergePlan, StorageError> {
        let mut stored_buckets = Vec::new();
        if let Some(newest) = read_newest_bucket(database, &series).await? {
            let start_range = TimeRange { from: events[0].start, to: events[events.len() - 1].start + 1 };
            stored_buckets = read_buckets(database, &series, start_range).await?;
            stored_buckets.retain(|stored| stored.bucket.sequence < newest.bucket.sequence);
            stored_buckets.push(newest);
        }
        let buckets = stored_buckets.iter().map(|stored| stored.bucket.clone()).collect();
        let stored_by_sequence: HashMap<_, _> =
            stored_buckets.iter().map(|stored| (stored.bucket.sequence, stored)).collect();

        // The first stage rewrites the existing buckets. Each new bucket is a stage of its own.
        let mut stages = VecDeque::from([Vec::new()]);
        for bucket in merge_events(buckets, &events, self.bucket_size.into()) {
            let previous = stored_by_sequence.get(&bucket.sequence).copied();
            let write = encode_bucket(&series, previous, &bucket);
            if previous.is_some() { stages[0].push(write) } else { stages.push_back(vec![write]) }
        }
        Ok(MergePlan { series: series.name, stages })
    }
}
