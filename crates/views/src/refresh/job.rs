//! Runs one refresh job.
//!
//! Storage's [`Refresh`] enforces the order: it records the revisions of the documents before the samples are
//! read, writes only documents whose revision is unchanged, and stores the remaining invalidations before it
//! deletes those that it read.

use std::{collections::BTreeSet, mem::take, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use tidemill_core::{DurationMs, SECOND, SeriesKind, SeriesName, TimeRange, Timestamp};
use tidemill_policy::{EnabledViews, ViewKind};
use tidemill_query::{QueryEngine, QueryError, SeriesReader};
use tidemill_storage::{
    InvalidatedRange, PendingSnapshot, Refresh, RefreshJob, SeriesRewriteRequest, StorageError, ViewRewrite,
    ViewStore,
};
use tokio::time::Instant;

use super::{
    pending::PendingInvalidations,
    plan::{RangePlan, RangePlanner},
};

/// Limits the total size of the documents of all series that are built concurrently.
const MAX_BUILD_BYTES: usize = 16 << 20;
const WRITE_BATCH_BYTES: usize = 8 << 20;

/// A current job builds one or two documents per series, so many series share each storage request.
const CURRENT_CONCURRENCY: usize = 50;
const BACKFILL_CONCURRENCY: usize = 4;

/// A partition job requeues the ranges that it has not planned within this time.
const JOB_TIME_SLICE: Duration = Duration::from_secs(2);

/// Processes the due invalidations of `job`, and returns the number of documents that it wrote.
/// Ranges that it cannot complete are stored again with the due time `due_at`. Documents expire
/// `retention_lag` later than the wall clock says.
pub(super) async fn run_refresh_job(
    engine: &QueryEngine,
    view_store: &ViewStore,
    job: &RefreshJob,
    due_at: Timestamp,
    retention_lag: DurationMs,
) -> Result<usize, QueryError> {
    let (refresh, stored_ranges) = view_store.begin_refresh(job).await?;
    let mut pending = PendingInvalidations::new(job, due_at);
    let ranges = pending.select_due_ranges(stored_ranges, engine.now());
    let mut run = JobRun {
        engine,
        job,
        refresh,
        unwritten_plans: Vec::new(),
        pending,
        retention_lag,
        document_count: 0,
    };
    let mut planned_series = Vec::new();
    if job.is_group {
        run.plan_group(&ranges).await?;
    } else {
        planned_series = run.plan_partition(&ranges).await?;
    }
    run.write_plans().await?;

    let JobRun { refresh, mut pending, document_count, .. } = run;
    refresh
        .finish(|conflicts| {
            for (name, invalidated) in planned_series {
                if conflicts.mutated_series.contains(&name) {
                    pending.requeue_written_documents(invalidated.clone());
                }
            }
            if conflicts.is_superseded {
                // This run may have recreated a document that another refresher had just deleted.
                ranges.iter().for_each(|invalidated| pending.requeue_written_documents(invalidated.clone()));
            }
            pending.into_invalidations()
        })
        .await?;
    Ok(document_count)
}

struct JobRun<'a> {
    engine: &'a QueryEngine,
    job: &'a RefreshJob,
    refresh: Refresh,
    unwritten_plans: Vec<(InvalidatedRange, RangePlan)>,
    pending: PendingInvalidations<'a>,
    retention_lag: DurationMs,
    document_count: usize,
}

impl JobRun<'_> {
    async fn plan_group(&mut self, ranges: &[InvalidatedRange]) -> Result<(), QueryError> {
        for invalidated in ranges {
            let planner = RangePlanner { engine: self.engine, job: self.job, invalidated };
            let plan = planner.plan_group(&self.refresh, self.retention_lag).await?;
            self.unwritten_plans.push((invalidated.clone(), plan));
        }
        Ok(())
    }

    /// Plans ranges until the time slice ends, writing the plans in batches, and requeues the other ranges.
    /// Returns the planned ranges with the names of their series.
    async fn plan_partition<'ranges>(
        &mut self,
        ranges: &'ranges [InvalidatedRange],
    ) -> Result<Vec<(SeriesName, &'ranges InvalidatedRange)>, QueryError> {
        let started_at = Instant::now();
        let concurrency = if self.job.is_backfill { BACKFILL_CONCURRENCY } else { CURRENT_CONCURRENCY };
        let parse_name = |invalidated: &InvalidatedRange| invalidated.target.parse::<SeriesName>().ok();
        let names: BTreeSet<_> = ranges.iter().filter_map(parse_name).collect();
        let series_by_name = self.refresh.catalog().get_series_including_deleted(&names).await?;

        let mut tasks = Vec::new();
        let mut requests = Vec::new();
        for invalidated in ranges {
            let Some(series) = parse_name(invalidated).and_then(|name| series_by_name.get(&name)) else {
                continue;
            };
            // A series that was recreated as an event series has no samples, so its documents are deleted.
            let mut views =
                self.refresh.policy().resolve(&series.name, SeriesKind::Stream, &series.labels).views;
            views.extend_retention(self.retention_lag);
            let required_range = compute_required_range(invalidated, &views);
            requests.push(SeriesRewriteRequest { series, view: invalidated.view, required_range });
            tasks.push((&series.name, invalidated, views));
        }
        let opened_series = self.refresh.open_series(requests, concurrency).await?;

        let now = self.engine.now();
        let JobRun { engine, job, .. } = *self;
        let tasks = &tasks;
        let plan_task = |(index, (rewrite, snapshot)): (usize, (Option<ViewRewrite>, PendingSnapshot))| async move {
            let (_, invalidated, views) = &tasks[index];
            let reader = SeriesReader::new(snapshot.decode()?);
            let planner = RangePlanner { engine, job, invalidated };
            planner.plan_series(&reader, views, rewrite, now, MAX_BUILD_BYTES / concurrency).await
        };
        let mut plans =
            stream::iter(opened_series.into_iter().enumerate()).map(plan_task).buffered(concurrency);
        let mut planned_ranges = Vec::new();
        while (planned_ranges.is_empty() || started_at.elapsed() < JOB_TIME_SLICE)
            && let Some(plan) = plans.try_next().await?
        {
            let (name, invalidated, _) = tasks[planned_ranges.len()];
            planned_ranges.push((name.clone(), invalidated));
            self.unwritten_plans.push((invalidated.clone(), plan));
            if self.count_unwritten_bytes() >= WRITE_BATCH_BYTES {
                self.write_plans().await?;
            }
        }
        for (_, invalidated, _) in &tasks[planned_ranges.len()..] {
            self.pending.requeue_range((*invalidated).clone());
        }
        Ok(planned_ranges)
    }

    fn count_unwritten_bytes(&self) -> usize {
        self.unwritten_plans.iter().flat_map(|(_, plan)| &plan.rewrite).map(ViewRewrite::byte_count).sum()
    }

    /// A range whose write lost a revision conflict is requeued, and its follow-ups are discarded.
    async fn write_plans(&mut self) -> Result<(), StorageError> {
        let mut plans = take(&mut self.unwritten_plans);
        let has_rewrite: Vec<_> = plans.iter().map(|(_, plan)| plan.rewrite.is_some()).collect();
        let rewrites: Vec<_> = plans.iter_mut().filter_map(|(_, plan)| plan.rewrite.take()).collect();
        self.document_count += rewrites.iter().map(ViewRewrite::document_count).sum::<usize>();
        let mut is_written = self.refresh.write_rewrites(rewrites).await?.into_iter();
        for ((invalidated, plan), has_rewrite) in plans.into_iter().zip(has_rewrite) {
            if has_rewrite && is_written.next() == Some(false) {
                self.pending.requeue_range(invalidated);
                continue;
            }
            for (job, due_at, follow_up) in plan.follow_ups {
                // Rounding to seconds lets the follow-ups of one job share a stored invalidation.
                self.pending.add_range(job, due_at.floor_to(SECOND), follow_up);
            }
        }
        Ok(())
    }
}

/// Returns the range whose documents must all be listed, regardless of the listing limit. It is empty except for
/// `changes`, where the document that contains the first change can start at any earlier time of the day.
fn compute_required_range(invalidated: &InvalidatedRange, views: &EnabledViews) -> TimeRange {
    let window = views.get_settings(invalidated.view).map_or(1, |settings| settings.window());
    let from = invalidated.range.from.floor_to(window);
    TimeRange { from, to: if invalidated.view == ViewKind::Changes { invalidated.range.from } else { from } }
}
