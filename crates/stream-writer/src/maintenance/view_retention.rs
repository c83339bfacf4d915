//! Retention of the materialized views that have their own `keep` setting.

use std::collections::BTreeMap;

use tidemill_core::{TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_policy::{Policy, ViewKind};
use tidemill_storage::{InvalidatedRange, Invalidation, RefreshJob, SeriesMetadata, StorageError, ViewStore};

/// Invalidates the view documents that are older than their retention period. The view refresher then deletes
/// them, as part of its backfill.
pub(super) async fn invalidate_expired_documents(
    views: &ViewStore,
    policy: &Policy,
    series_list: &[SeriesMetadata],
    retention_time: Timestamp,
    now: Timestamp,
) -> Result<(), StorageError> {
    if !views.is_enabled() {
        return Ok(());
    }
    let mut ranges_by_job: BTreeMap<RefreshJob, Vec<InvalidatedRange>> = BTreeMap::new();
    for ((job, target, view), cutoff) in compute_cutoffs(policy, series_list, retention_time) {
        if views.has_documents_before(view, &target, cutoff).await? {
            let range = TimeRange { to: cutoff, ..VALID_TIME_RANGE };
            ranges_by_job.entry(job).or_default().push(InvalidatedRange::new(&target, view, range));
        }
    }
    let invalidations =
        ranges_by_job.into_iter().map(|(job, ranges)| Invalidation { job, due_at: now, ranges });
    views.add_invalidations(invalidations.collect()).await
}

/// Returns the time before which documents have expired, by backfill job, series or fleet group name, and
/// view.
fn compute_cutoffs(
    policy: &Policy,
    series_list: &[SeriesMetadata],
    now: Timestamp,
) -> BTreeMap<(RefreshJob, String, ViewKind), Timestamp> {
    let mut cutoffs = BTreeMap::new();
    for series in series_list {
        let enabled_views = series.resolve_views(policy);
        for view in ViewKind::ALL {
            if let Some(cutoff) = enabled_views.get_settings(view).and_then(|settings| settings.cutoff(now)) {
                let job = RefreshJob::for_partition(&series.partitions[0], true);
                cutoffs.insert((job, series.name.to_string(), view), cutoff);
            }
        }
        if let Some(group) = enabled_views.fleet
            && let Some(cutoff) = group.fleet.retention.cutoff(now, group.fleet.window.width())
        {
            cutoffs.insert((RefreshJob::for_group(&group.name, true), group.name, ViewKind::Fleet), cutoff);
        }
    }
    cutoffs
}
