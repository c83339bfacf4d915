//! Schedules refresh jobs. The schedule affects only latency: any order and timing gives the same documents.

use std::time::Duration;

use tidemill_core::{DurationMs, SECOND, Timestamp};
use tidemill_query::{QueryEngine, QueryError};
use tidemill_storage::{Leases, RefreshJob, StorageError, StoreClock, ViewStore};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{job::run_refresh_job, pending::is_due};

const LEASE_DURATION: DurationMs = 20 * SECOND;

/// A cycle starts no further backfill job after this long, so that the next cycle can run current jobs.
const BACKFILL_TIME_SLICE: Duration = Duration::from_secs(1);
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(5);

/// A measurement from [`ViewRefresher::run_once`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefreshStatistic {
    /// The number of backfill jobs that are due.
    BackfillJobs(usize),
    /// How long the current job that is starting has been due, or 0 if none is due.
    Lag(DurationMs),
    /// The number of documents that one job wrote.
    DocumentsWritten(usize),
}

/// Runs the refresh jobs that are due. Leases distribute the jobs among the refreshers of one store.
pub struct ViewRefresher {
    engine: QueryEngine,
    view_store: ViewStore,
    leases: Leases,
    store_clock: StoreClock,
    /// `None` unless a backfill is in progress.
    progress_logged_at: Option<Instant>,
}

impl ViewRefresher {
    pub fn new(
        engine: QueryEngine,
        view_store: ViewStore,
        leases: Leases,
        store_clock: StoreClock,
    ) -> ViewRefresher {
        ViewRefresher { engine, view_store, leases, store_clock, progress_logged_at: None }
    }

    /// Runs every current job that is due, and then backfill jobs for a limited time. Returns whether it ran
    /// any job. `on_statistic` is called during the cycle, so that metrics stay current if it is slow or fails.
    pub async fn run_once(
        &mut self,
        mut on_statistic: impl FnMut(RefreshStatistic) + Send,
    ) -> Result<bool, QueryError> {
        let mut due_jobs = Vec::from_iter(self.view_store.list_jobs().await?);
        let now = self.engine.now();
        due_jobs.retain(|(job, due_at)| is_due(job, *due_at, now));
        // Partition jobs run before group jobs, because they add invalidations for their series' groups.
        due_jobs.sort_by_key(|(job, due_at)| (job.is_group, *due_at));
        let (backfill_jobs, current_jobs): (Vec<_>, Vec<_>) =
            due_jobs.into_iter().partition(|(job, _)| job.is_backfill);
        on_statistic(RefreshStatistic::BackfillJobs(backfill_jobs.len()));
        self.log_backfill_progress(&backfill_jobs).await?;

        let mut has_run_job = false;
        for (job, due_at) in &current_jobs {
            on_statistic(RefreshStatistic::Lag((self.engine.now() - *due_at).max(0)));
            has_run_job |= self.try_run_job(job, *due_at, &mut on_statistic).await?;
        }
        if current_jobs.is_empty() {
            on_statistic(RefreshStatistic::Lag(0));
        }
        let started_at = Instant::now();
        for (job, _) in backfill_jobs.iter().take_while(|_| started_at.elapsed() < BACKFILL_TIME_SLICE) {
            has_run_job |= self.try_run_job(job, self.engine.now(), &mut on_statistic).await?;
        }
        Ok(has_run_job)
    }

    /// Returns false if another refresher holds the job's lease, or if the job's data cannot be decoded.
    async fn try_run_job(
        &self,
        job: &RefreshJob,
        due_at: Timestamp,
        on_statistic: &mut impl FnMut(RefreshStatistic),
    ) -> Result<bool, QueryError> {
        let Some(lease) = self.leases.try_acquire(&job.key_prefix(), LEASE_DURATION).await? else {
            return Ok(false);
        };
        let reading = self.store_clock.read().await?;
        let retention_lag = reading.wall_time - reading.retention_time();
        let refresh = run_refresh_job(&self.engine, &self.view_store, job, due_at, retention_lag);
        match self.leases.renew_during(&lease, refresh).await {
            Ok(document_count) => on_statistic(RefreshStatistic::DocumentsWritten(document_count)),
            // The invalidations are still stored, so the next cycle retries the job.
            Err(error) if error.is_retryable() => {}
            // The lease is left to expire, which delays the next attempt and lets the other jobs run.
            Err(QueryError::Storage(error)) if error.is_undecodable() => {
                warn!("stream-writer: cannot refresh the materialized views of {}: {error}", job.target);
                return Ok(false);
            }
            Err(error) => return self.leases.release(lease).await.map_err(QueryError::from).and(Err(error)),
        }
        self.leases.release(lease).await?;
        Ok(true)
    }

    async fn log_backfill_progress(
        &mut self,
        backfill_jobs: &[(RefreshJob, Timestamp)],
    ) -> Result<(), StorageError> {
        if backfill_jobs.is_empty() {
            if self.progress_logged_at.take().is_some() {
                info!("stream-writer: backfill is complete; the materialized views' history is built");
            }
            return Ok(());
        }
        if self.progress_logged_at.is_some_and(|logged_at| logged_at.elapsed() < PROGRESS_LOG_INTERVAL) {
            return Ok(());
        }
        self.progress_logged_at = Some(Instant::now());
        let mut range_count = 0;
        let mut fraction_sum = 0.0;
        for (job, _) in backfill_jobs {
            for (invalidated, _) in self.view_store.list_invalidated_ranges(job).await? {
                range_count += 1;
                if let Some(start) = invalidated.first_document_start {
                    let total_duration = (invalidated.range.to.min(self.engine.now()) - start).max(1);
                    fraction_sum +=
                        ((invalidated.range.from - start) as f64 / total_duration as f64).min(1.0);
                }
            }
        }
        let percent = 100.0 * fraction_sum / f64::from(range_count.max(1));
        info!(
            "stream-writer: backfilling the materialized views: {range_count} ranges remain, {percent:.0}% built"
        );
        Ok(())
    }
}
