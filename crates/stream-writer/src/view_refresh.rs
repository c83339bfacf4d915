//! The loop that keeps the materialized views current, and its metrics.

use std::time::Duration;

use tidemill_core::SECOND;
use tidemill_query::{QueryEngine, QueryError};
use tidemill_service::{Counter, Gauge, ReadinessCheck, Telemetry};
use tidemill_storage::Storage;
use tidemill_views::{RefreshStatistic, ViewRefresher};
use tokio::time::sleep;

/// The delay after a cycle that found no work or failed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ViewRefreshTask {
    refresher: ViewRefresher,
    is_enabled: bool,
    refresh_check: ReadinessCheck,
    written_documents: Counter,
    lag_seconds: Gauge,
    backfill_jobs: Gauge,
}

impl ViewRefreshTask {
    pub fn new(storage: &Storage, telemetry: &Telemetry) -> ViewRefreshTask {
        let engine = QueryEngine::new(storage.reader(), telemetry.clock());
        ViewRefreshTask {
            refresher: ViewRefresher::new(engine, storage.views(), storage.leases(), storage.clock()),
            is_enabled: storage.materializes_views(),
            refresh_check: telemetry.register_optional_check("view refresh"),
            written_documents: telemetry
                .register_counter("model_documents", "Materialized view documents written"),
            lag_seconds: telemetry.register_gauge(
                "model_lag_seconds",
                "Time since the oldest pending view refresh job became due",
            ),
            backfill_jobs: telemetry.register_gauge(
                "model_history_jobs",
                "Partitions and fleet groups with a pending view backfill",
            ),
        }
    }

    /// Returns immediately if the store does not materialize views.
    pub async fn run(mut self) {
        if !self.is_enabled {
            return;
        }
        loop {
            if !self.run_cycle().await {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Returns whether the cycle ran a job and succeeded.
    async fn run_cycle(&mut self) -> bool {
        let update_metric = |statistic| match statistic {
            RefreshStatistic::BackfillJobs(job_count) => _ = self.backfill_jobs.set(job_count as i64),
            RefreshStatistic::Lag(lag) => _ = self.lag_seconds.set(lag / SECOND),
            RefreshStatistic::DocumentsWritten(count) => _ = self.written_documents.inc_by(count as u64),
        };
        match self.refresher.run_once(update_metric).await {
            // The compaction scheduler reports an unavailable store.
            Err(QueryError::Storage(error)) if error.is_unavailable() => false,
            result => self.refresh_check.record_result(result) == Some(true),
        }
    }
}
