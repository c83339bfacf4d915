//! Plans the writes and the follow-up invalidations for one invalidated range.

use tidemill_core::{DurationMs, HOUR, MINUTE, Point, SECOND, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_policy::{EnabledViews, HoursSettings, ViewKind, ViewSettings};
use tidemill_query::{QueryEngine, QueryError, SeriesReader};
use tidemill_storage::{InvalidatedRange, Refresh, RefreshJob, StorageError, ViewRewrite};

use super::confirmation::{ConfirmationPlan, plan_confirmation};
use crate::{
    builder::ViewOutput,
    fleet::{build_fleet_documents, list_group_members},
    layout::hours::find_patch_range,
    series_view::{build_hours_patch, build_view_documents, find_affected_end},
};

/// Delays the refresh of a closed window. The compaction that follows the window then usually runs first, so
/// that its invalidation and this one result in a single write.
const COMPACTION_DELAY: DurationMs = 5 * SECOND;

/// Delays the refresh of a group, so that the jobs of its other partitions can add their invalidations first.
const GROUP_DELAY: DurationMs = SECOND;

#[derive(Default)]
pub(super) struct RangePlan {
    pub rewrite: Option<ViewRewrite>,
    /// The job, due time and range of each invalidation to store once `rewrite` has been written.
    pub follow_ups: Vec<(RefreshJob, Timestamp, InvalidatedRange)>,
}

/// Plans one invalidated range of a job.
pub(super) struct RangePlanner<'a> {
    pub engine: &'a QueryEngine,
    pub job: &'a RefreshJob,
    pub invalidated: &'a InvalidatedRange,
}

impl RangePlanner<'_> {
    /// Plans a view of one series. `rewrite` is `None` for `fleet`, whose documents belong to the group's job.
    pub async fn plan_series(
        &self,
        reader: &SeriesReader<Point>,
        views: &EnabledViews,
        rewrite: Option<ViewRewrite>,
        now: Timestamp,
        max_bytes: usize,
    ) -> Result<RangePlan, StorageError> {
        let uses_held_values = match views.get_settings(self.invalidated.view) {
            Some(settings) => !matches!(settings, ViewSettings::Hours(HoursSettings { fill: false, .. })),
            None => rewrite.is_none() && views.fleet.is_some(),
        };
        let confirmation = if uses_held_values {
            plan_confirmation(reader, self.invalidated, now).await?
        } else {
            ConfirmationPlan::default()
        };
        let mut plan = if confirmation.is_unchanged {
            RangePlan::default()
        } else {
            self.plan_documents(reader, views, rewrite, now, max_bytes).await?
        };
        let InvalidatedRange { target, view, .. } = self.invalidated;
        plan.follow_ups.extend(confirmation.follow_ups.into_iter().map(|(due_at, range)| {
            let job = RefreshJob { is_backfill: false, ..self.job.clone() };
            (job, due_at, InvalidatedRange::new(target, *view, range))
        }));
        Ok(plan)
    }

    async fn plan_documents(
        &self,
        reader: &SeriesReader<Point>,
        views: &EnabledViews,
        rewrite: Option<ViewRewrite>,
        now: Timestamp,
        max_bytes: usize,
    ) -> Result<RangePlan, StorageError> {
        let Some(mut rewrite) = rewrite else {
            return self.plan_group_invalidation(reader, views, now).await;
        };
        let range = self.invalidated.range;
        let settings = views.get_settings(self.invalidated.view);
        // Patching only these minutes is sufficient, because every other change has its own invalidation.
        if let Some(ViewSettings::Hours(hours)) = settings
            && !self.job.is_backfill
            && let Some(minutes) = find_patch_range(hours, range)
            && let hour_start = minutes.from.floor_to(HOUR)
            && rewrite.has_hour(hour_start, hours.slot)
            && let Some(fields) = build_hours_patch(reader, hours, minutes).await?
        {
            rewrite.plan_patch(hour_start, &fields);
            return Ok(RangePlan { rewrite: Some(rewrite), follow_ups: Vec::new() });
        }
        let output = match settings {
            Some(settings) => {
                build_view_documents(reader, settings, range, rewrite.listed_until, now, max_bytes).await?
            }
            None => create_empty_output(range, rewrite.listed_until),
        };
        let watermark_step =
            if let Some(ViewSettings::Bins(bins)) = settings { bins.window.width() } else { MINUTE };
        Ok(self.plan_output(rewrite, output, watermark_step))
    }

    /// Forwards the invalidation of a series to the job of its fleet group.
    async fn plan_group_invalidation(
        &self,
        reader: &SeriesReader<Point>,
        views: &EnabledViews,
        now: Timestamp,
    ) -> Result<RangePlan, StorageError> {
        let Some(group) = &views.fleet else { return Ok(RangePlan::default()) };
        let range = self.invalidated.range;
        // Windows after `now` are invalidated by the samples that fall into them.
        let max_end = if range.to < VALID_TIME_RANGE.to { range.to.max(now) } else { VALID_TIME_RANGE.to };
        let to = if range.to >= now - MINUTE {
            max_end
        } else {
            find_affected_end(reader, range.to).await?.min(max_end)
        };
        let group_job = RefreshJob::for_group(&group.name, self.job.is_backfill);
        let group_range = InvalidatedRange::new(&group.name, ViewKind::Fleet, TimeRange { to, ..range });
        Ok(RangePlan { rewrite: None, follow_ups: vec![(group_job, now + GROUP_DELAY, group_range)] })
    }

    /// Plans the `fleet` documents of a group.
    pub async fn plan_group(
        &self,
        refresh: &Refresh,
        retention_lag: DurationMs,
    ) -> Result<RangePlan, QueryError> {
        let InvalidatedRange { target: group_name, range, .. } = self.invalidated;
        let window =
            refresh.policy().find_group(group_name).map_or(1, |(_, group)| group.fleet.window.width());
        let (rewrite, storage) = refresh.open_group(group_name, range.from.floor_to(window)).await?;
        let engine = &self.engine.with_storage(storage);
        let output = match list_group_members(engine, group_name).await? {
            Some(mut fleet) => {
                fleet.group.fleet.retention.extend_by(retention_lag);
                build_fleet_documents(engine, &fleet, *range, rewrite.listed_until, engine.now()).await?
            }
            None => create_empty_output(*range, rewrite.listed_until),
        };
        Ok(self.plan_output(rewrite, output, window))
    }

    /// The remaining range of `output` becomes a backfill. Its open range is due after the view's watermark has
    /// advanced, which it does every `watermark_step`.
    fn plan_output(
        &self,
        mut rewrite: ViewRewrite,
        output: ViewOutput,
        watermark_step: DurationMs,
    ) -> RangePlan {
        let invalidated = self.invalidated;
        let first_document_start = invalidated
            .first_document_start
            .or(output.documents.first().map(|document| document.start))
            .or(rewrite.first_start());
        rewrite.plan_documents(output.range, &output.documents);

        let now = self.engine.now();
        let mut follow_ups = Vec::new();
        if let Some(range) = output.remaining_range {
            let job = RefreshJob { is_backfill: true, ..self.job.clone() };
            follow_ups.push((
                job,
                now,
                InvalidatedRange { range, first_document_start, ..invalidated.clone() },
            ));
        }
        if let Some(range) = output.open_range {
            let job = RefreshJob { is_backfill: false, ..self.job.clone() };
            let due_at = EnabledViews::next_window_close(watermark_step, now) + COMPACTION_DELAY;
            follow_ups.push((
                job,
                due_at,
                InvalidatedRange::new(&invalidated.target, invalidated.view, range),
            ));
        }
        RangePlan { rewrite: Some(rewrite), follow_ups }
    }
}

/// The output for a disabled view, which deletes the documents that were listed up to `listed_until`.
fn create_empty_output(range: TimeRange, listed_until: Timestamp) -> ViewOutput {
    ViewOutput {
        range: Some(TimeRange { to: listed_until, ..range }),
        remaining_range: range.intersect(TimeRange { from: listed_until, ..range }),
        ..ViewOutput::default()
    }
}
