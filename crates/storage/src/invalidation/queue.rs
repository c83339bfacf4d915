//! The stored queue of invalidations, grouped by refresh job.

use std::collections::BTreeMap;

use bson::{Binary, DateTime};
use serde::{Deserialize, Serialize};
use tidemill_core::{TimeRange, Timestamp};
use tidemill_policy::ViewKind;

use crate::{
    backend::{Collection, DocumentQuery, Projection, Revision},
    bson_time::{from_bson_time, to_bson_time},
    database::{Database, MAX_WRITE_ATTEMPTS},
    document::{encode_write, to_binary},
    error::StorageError,
    partition::PartitionId,
};

/// Identifies the invalidations that are processed together. Jobs sort by priority.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RefreshJob {
    /// Backfills run after the jobs for current data.
    #[serde(rename = "is_history")]
    pub is_backfill: bool,
    /// Group jobs run after partition jobs, which add invalidations to them.
    #[serde(rename = "is_group")]
    pub is_group: bool,
    /// A partition ID, or the name of a `fleet` group.
    #[serde(rename = "owner")]
    pub target: String,
}

impl RefreshJob {
    pub fn for_partition(partition: &PartitionId, is_backfill: bool) -> RefreshJob {
        RefreshJob { is_backfill, is_group: false, target: partition.to_string() }
    }

    pub fn for_group(group_name: &str, is_backfill: bool) -> RefreshJob {
        RefreshJob { is_backfill, is_group: true, target: group_name.to_owned() }
    }

    /// The prefix of the keys of the job's invalidations, which is also the name of its lease.
    pub fn key_prefix(&self) -> String {
        let priority = if self.is_backfill { "history" } else { "current" };
        let target_kind = if self.is_group { "group" } else { "lane" };
        format!("{priority}:{target_kind}:{}#", self.target)
    }
}

/// Stored with postcard, so the field order is part of the format.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InvalidatedRange {
    /// A series name, or in a group job the group's name.
    pub target: String,
    pub view: ViewKind,
    pub range: TimeRange,
    /// The start of the first document, once a long range is partly refreshed. Used to report progress.
    pub first_document_start: Option<Timestamp>,
}

impl InvalidatedRange {
    pub fn new(target: &str, view: ViewKind, range: TimeRange) -> InvalidatedRange {
        InvalidatedRange { target: target.to_owned(), view, range, first_document_start: None }
    }
}

/// Ranges that `job` must refresh at or after `due_at`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invalidation {
    pub job: RefreshJob,
    pub due_at: Timestamp,
    pub ranges: Vec<InvalidatedRange>,
}

#[derive(Serialize, Deserialize)]
struct InvalidationDocument {
    #[serde(rename = "job")]
    job: RefreshJob,
    #[serde(rename = "due")]
    due_at: DateTime,
    /// A postcard list of [`InvalidatedRange`]. `None` only if the projection omits it.
    #[serde(rename = "data")]
    encoded_ranges: Option<Binary>,
}

/// A job's invalidations as they were read.
pub(crate) struct InvalidationBatch {
    pub keys: Vec<String>,
    /// Each range with the time at which it is due.
    pub ranges: Vec<(InvalidatedRange, Timestamp)>,
}

/// Stores each of `invalidations` that has ranges.
pub(crate) async fn add_invalidations(
    database: &Database,
    mut invalidations: Vec<Invalidation>,
) -> Result<(), StorageError> {
    invalidations.retain(|invalidation| !invalidation.ranges.is_empty());
    let encode_invalidation = |Invalidation { job, due_at, ranges }: &Invalidation| {
        let encoded_ranges = postcard::to_vec(ranges).expect("encoding plain data in memory cannot fail");
        let document = InvalidationDocument {
            job: job.clone(),
            due_at: to_bson_time(*due_at),
            encoded_ranges: Some(to_binary(encoded_ranges)),
        };
        encode_write(
            format!("{}{:016x}", job.key_prefix(), rand::random::<u64>()),
            Revision::ABSENT,
            &document,
        )
    };
    // The writes are repeated if a refresh deletes an invalidation before the backend has verified it.
    for _ in 0..MAX_WRITE_ATTEMPTS {
        let writes = invalidations.iter().map(encode_invalidation).collect();
        if !database.compare_and_swap(Collection::Invalidations, writes).await?.contains(&false) {
            return Ok(());
        }
    }
    Err(StorageError::WriteConflict {
        collection: Collection::Invalidations.name(),
        key: invalidations[0].job.key_prefix(),
        attempts: MAX_WRITE_ATTEMPTS,
    })
}

/// Returns each job that has invalidations, with the earliest time at which one is due.
pub(crate) async fn list_jobs(database: &Database) -> Result<BTreeMap<RefreshJob, Timestamp>, StorageError> {
    let query = DocumentQuery::for_prefix("");
    let mut jobs = BTreeMap::new();
    for stored in database
        .find::<InvalidationDocument>(Collection::Invalidations, query, Projection::WithoutData)
        .await?
    {
        let due_at = jobs.entry(stored.body.job).or_insert(Timestamp::MAX);
        *due_at = from_bson_time(stored.body.due_at).min(*due_at);
    }
    Ok(jobs)
}

pub(crate) async fn read_invalidations(
    database: &Database,
    job: &RefreshJob,
) -> Result<InvalidationBatch, StorageError> {
    let mut batch = InvalidationBatch { keys: Vec::new(), ranges: Vec::new() };
    for stored in
        database.find_by_prefix::<InvalidationDocument>(Collection::Invalidations, &job.key_prefix()).await?
    {
        let encoded_ranges = stored.body.encoded_ranges.map(|data| data.bytes).unwrap_or_default();
        let ranges: Vec<InvalidatedRange> = postcard::from_bytes(&encoded_ranges)
            .map_err(|error| StorageError::corrupt(&stored.key, error))?;
        batch.ranges.extend(ranges.into_iter().map(|range| (range, from_bson_time(stored.body.due_at))));
        batch.keys.push(stored.key);
    }
    Ok(batch)
}
