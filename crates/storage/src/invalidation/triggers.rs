//! Derives invalidations from compactions, purges and changes of view settings.
//!
//! Each function does nothing in a store that does not materialize views.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, SeriesKind, TimeRange, VALID_TIME_RANGE};
use tidemill_policy::{EnabledViews, ViewKind};

use super::queue::{InvalidatedRange, Invalidation, RefreshJob, add_invalidations};
use crate::{
    backend::{Collection, DocumentQuery, Projection, Revision},
    catalog::SeriesMetadata,
    database::Database,
    document::encode_write,
    error::StorageError,
    metadata::get_policy,
    partition::PartitionId,
};

/// The view settings for which a series' backfill was last scheduled.
#[derive(Serialize, Deserialize)]
struct AppliedViewSettings {
    #[serde(rename = "models")]
    views: EnabledViews,
}

/// Invalidates the ranges that a compaction of `partition` wrote. Returns the shortest refresh interval
/// of the affected views.
pub(crate) async fn invalidate_compacted_ranges(
    database: &Database,
    partition: &PartitionId,
    changes: &[(&SeriesMetadata, &[TimeRange])],
) -> Result<Option<DurationMs>, StorageError> {
    if !database.materializes_views() || changes.iter().all(|(series, _)| series.kind != SeriesKind::Stream) {
        return Ok(None);
    }
    let policy = get_policy(database).await?;
    let mut ranges = Vec::new();
    let mut refresh_intervals = Vec::new();
    for (series, changed_ranges) in changes {
        let views = series.resolve_views(&policy);
        for view in views.kinds() {
            ranges.extend(
                changed_ranges.iter().map(|range| InvalidatedRange::new(series.name.as_str(), view, *range)),
            );
        }
        refresh_intervals.extend(views.refresh_interval());
    }
    let job = RefreshJob::for_partition(partition, false);
    add_invalidations(database, vec![Invalidation { job, due_at: database.now(), ranges }]).await?;
    Ok(refresh_intervals.into_iter().min())
}

/// Invalidates the ranges that were deleted from `series` since its last completed purge.
pub(crate) async fn invalidate_purged_ranges(
    database: &Database,
    series: &SeriesMetadata,
) -> Result<(), StorageError> {
    let deleted_range =
        series.mutations.deleted_ranges_since(series.mutations.purged_epoch).reduce(TimeRange::hull);
    invalidate_history(database, series, deleted_range).await
}

/// Invalidates `range` in all views of `series`, with the priority of a backfill.
pub(crate) async fn invalidate_history(
    database: &Database,
    series: &SeriesMetadata,
    range: Option<TimeRange>,
) -> Result<(), StorageError> {
    let Some(range) = range.filter(|_| database.materializes_views()) else { return Ok(()) };
    // The series may have been a stream with views before it was recreated with another kind.
    let views = get_policy(database).await?.resolve(&series.name, SeriesKind::Stream, &series.labels).views;
    let ranges = views.kinds().map(|view| InvalidatedRange::new(series.name.as_str(), view, range)).collect();
    let job = RefreshJob::for_partition(&series.partitions[0], true);
    add_invalidations(database, vec![Invalidation { job, due_at: database.now(), ranges }]).await
}

/// Invalidates the whole history of each view whose settings differ from the applied ones, and then
/// records the new settings. A series for which `is_new` holds has no history, so its settings are only
/// recorded.
pub(crate) async fn schedule_backfill(
    database: &Database,
    series_list: &[&SeriesMetadata],
    is_new: impl Fn(&SeriesMetadata) -> bool,
) -> Result<(), StorageError> {
    if !database.materializes_views() {
        return Ok(());
    }
    let policy = get_policy(database).await?;
    let query = DocumentQuery::Keys(series_list.iter().map(|series| series.name.to_string()).collect());
    let documents = database
        .find::<AppliedViewSettings>(Collection::AppliedViewSettings, query, Projection::Full)
        .await?;
    let mut applied_settings: HashMap<_, _> =
        documents.into_iter().map(|stored| (stored.key, (stored.revision, stored.body.views))).collect();
    let mut ranges_by_job: HashMap<RefreshJob, Vec<InvalidatedRange>> = HashMap::new();
    let mut writes = Vec::new();
    for series in series_list {
        let name = series.name.as_str();
        let views = series.resolve_views(&policy);
        let (revision, applied_views) =
            applied_settings.remove(name).unwrap_or((Revision::ABSENT, EnabledViews::default()));
        for view in views.diff(&applied_views).into_iter().filter(|_| !is_new(series)) {
            if view == ViewKind::Fleet {
                for group in applied_views.fleet.iter().chain(&views.fleet) {
                    let range = InvalidatedRange::new(&group.name, view, VALID_TIME_RANGE);
                    ranges_by_job.insert(RefreshJob::for_group(&group.name, true), vec![range]);
                }
            } else {
                let job = RefreshJob::for_partition(&series.partitions[0], true);
                ranges_by_job.entry(job).or_default().push(InvalidatedRange::new(
                    name,
                    view,
                    VALID_TIME_RANGE,
                ));
            }
        }
        if views != applied_views {
            writes.push(encode_write(name.to_owned(), revision, &AppliedViewSettings { views }));
        }
    }
    let due_at = database.now();
    let invalidations =
        ranges_by_job.into_iter().map(|(job, ranges)| Invalidation { job, due_at, ranges }).collect();
    add_invalidations(database, invalidations).await?;
    database.compare_and_swap(Collection::AppliedViewSettings, writes).await.map(drop)
}
