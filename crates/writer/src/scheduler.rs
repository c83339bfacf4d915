//! Decides when each partition of the journal is compacted. The schedule affects only cost, never
//! correctness.

use std::{collections::HashMap, iter::from_fn, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rand::seq::SliceRandom;
use tidemill_core::{DurationMs, HOUR, MINUTE, SECOND, Timestamp};
use tidemill_policy::EnabledViews;
use tidemill_runtime::Clock;
use tidemill_service::{Counter, Gauge, ReadinessCheck, Telemetry};
use tidemill_storage::{CompactionStats, Compactor, PartitionId, PartitionState, StorageError};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use crate::backlog::CompactionBacklog;

pub(crate) const LEASE_DURATION: DurationMs = 10 * SECOND;
const ERROR_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The delay after an urgent partition was not compacted, usually because another writer holds its lease.
const URGENT_RETRY_DELAY: Duration = Duration::from_millis(100);
const SWEEPS_PER_INTERVAL: u32 = 6;
/// A compaction spends half of its time waiting for the store, so several run concurrently.
const MAX_CONCURRENT_COMPACTIONS: usize = 3;

struct CompactionTask {
    partition: PartitionId,
    /// An urgent partition is compacted even if it is not due, and is requeued until that succeeds.
    is_urgent: bool,
}

pub(crate) struct CompactionScheduler {
    compactor: Compactor,
    clock: Clock,
    configured_interval: Option<DurationMs>,
    interval: DurationMs,
    /// The latest time at which this writer knows each partition to have been fully compacted or empty.
    compacted_at: HashMap<PartitionId, Timestamp>,
    /// The earliest time at which a window of a materialized view closes, which makes its partition due.
    next_window_close: Option<Timestamp>,
    backlog: Arc<CompactionBacklog>,
    store_check: ReadinessCheck,
    compacted_readings: Counter,
    compacted_bytes: Counter,
    aborted_compactions: Counter,
    due_partition_count: Gauge,
    journal_age_seconds: Gauge,
}

impl CompactionScheduler {
    /// If `interval` is `None`, it is derived from the number of partitions.
    pub fn new(
        compactor: Compactor,
        interval: Option<Duration>,
        backlog: Arc<CompactionBacklog>,
        store_check: ReadinessCheck,
        telemetry: &Telemetry,
    ) -> CompactionScheduler {
        CompactionScheduler {
            compactor,
            clock: telemetry.clock(),
            configured_interval: interval.map(|interval| interval.as_millis() as DurationMs),
            interval: MINUTE,
            compacted_at: HashMap::new(),
            next_window_close: None,
            backlog,
            store_check,
            compacted_readings: telemetry.register_counter(
                "folded_readings",
                "Readings compacted from the journal into blocks or buckets",
            ),
            compacted_bytes: telemetry
                .register_counter("folded_bytes", "Bytes removed from the journal by compaction"),
            aborted_compactions: telemetry.register_counter(
                "stuck_folds",
                "Compactions aborted because a document is corrupt or has an unsupported version",
            ),
            due_partition_count: telemetry
                .register_gauge("lanes_due", "Journal partitions that are due for compaction"),
            journal_age_seconds: telemetry.register_gauge(
                "journal_age_seconds",
                "Age of the oldest journal entry in the latest compaction",
            ),
        }
    }

    pub async fn run(mut self) -> ! {
        loop {
            // At the start and after each error, a successful write marks the store as healthy.
            if self.store_check.record_result(self.compactor.check_writable().await).is_some() {
                let error = loop {
                    if let Err(error) = self.run_sweep().await {
                        break error;
                    }
                };
                self.store_check.set_unhealthy(error);
            }
            sleep(ERROR_RETRY_DELAY).await;
        }
    }

    /// Compacts the partitions that are due now, and any that become urgent until the next sweep is due.
    async fn run_sweep(&mut self) -> Result<(), StorageError> {
        let mut due_partitions = self.find_due_partitions().await?;
        let periodic_sweep_at =
            Instant::now() + Duration::from_millis(self.interval as u64) / SWEEPS_PER_INTERVAL;
        loop {
            self.due_partition_count.set(due_partitions.len() as i64);
            let tasks = self.take_next_tasks(&mut due_partitions);
            self.run_tasks(tasks).await?;
            let next_sweep_at = self.next_window_close.map_or(periodic_sweep_at, |window_close| {
                let delay = Duration::from_millis((window_close - self.clock.now()).max(0) as u64);
                periodic_sweep_at.min(Instant::now() + delay)
            });
            if due_partitions.is_empty()
                && (Instant::now() >= next_sweep_at
                    || timeout_at(next_sweep_at, self.backlog.wait_for_urgent_partition()).await.is_err())
            {
                return Ok(());
            }
        }
    }

    /// Also updates the interval, and takes the other writers' compactions into account.
    async fn find_due_partitions(&mut self) -> Result<Vec<PartitionId>, StorageError> {
        let partitions = self.compactor.list_partitions().await?;
        self.interval = self.configured_interval.unwrap_or(compute_default_interval(partitions.len()));
        self.next_window_close = None;
        let mut due_partitions = Vec::new();
        for (partition, state) in partitions {
            let compacted_at = self.compacted_at.entry(partition.clone()).or_default();
            if state.last_compacted_at > *compacted_at {
                *compacted_at = state.last_compacted_at;
                self.backlog.clear_pending_bytes(&partition);
            }
            if is_compaction_due(*compacted_at, self.interval, state.view_interval, self.clock.now()) {
                due_partitions.push(partition);
            }
            self.update_next_window_close(state.view_interval);
        }
        // A random order makes it unlikely that two writers contend for the same partition.
        due_partitions.shuffle(&mut rand::rng());
        Ok(due_partitions)
    }

    fn update_next_window_close(&mut self, view_interval: Option<DurationMs>) {
        let window_close =
            view_interval.map(|interval| EnabledViews::next_window_close(interval, self.clock.now()));
        self.next_window_close = self.next_window_close.into_iter().chain(window_close).min();
    }

    /// Urgent partitions come first, but one slot is reserved for `due_partitions`, so that they do not
    /// starve.
    fn take_next_tasks(&self, due_partitions: &mut Vec<PartitionId>) -> Vec<CompactionTask> {
        let max_urgent_count = MAX_CONCURRENT_COMPACTIONS - usize::from(!due_partitions.is_empty());
        let urgent_partitions = from_fn(|| self.backlog.pop_urgent_partition()).take(max_urgent_count);
        let mut tasks =
            Vec::from_iter(urgent_partitions.map(|partition| CompactionTask { partition, is_urgent: true }));
        due_partitions.retain(|partition| tasks.iter().all(|task| task.partition != *partition));
        while tasks.len() < MAX_CONCURRENT_COMPACTIONS
            && let Some(partition) = due_partitions.pop()
        {
            tasks.push(CompactionTask { partition, is_urgent: false });
        }
        tasks
    }

    /// Runs all `tasks` concurrently and to completion, and returns the last error.
    async fn run_tasks(&mut self, tasks: Vec<CompactionTask>) -> Result<(), StorageError> {
        let started_at = self.clock.now();
        let results = join_all(tasks.iter().map(|task| self.try_compact(task, started_at))).await;
        let mut last_error = None;
        let mut has_requeued = false;
        for (task, result) in tasks.into_iter().zip(results) {
            match result {
                Ok(Some(stats)) => {
                    self.record_compaction(task.partition, stats, started_at);
                    continue;
                }
                Ok(None) => {}
                Err(error) => last_error = Some(error),
            }
            if task.is_urgent {
                self.backlog.prioritize(task.partition);
                has_requeued = true;
            }
        }
        if has_requeued {
            sleep(URGENT_RETRY_DELAY).await;
        }
        last_error.map_or(Ok(()), Err)
    }

    /// Compacts one page of journal entries. Returns `None` if another writer holds the partition's lease, or
    /// has compacted it so recently that it is no longer due.
    async fn try_compact(
        &self,
        CompactionTask { partition, is_urgent }: &CompactionTask,
        started_at: Timestamp,
    ) -> Result<Option<CompactionStats>, StorageError> {
        if !self.compactor.has_journal_entries(partition).await? {
            return Ok(Some(CompactionStats::default()));
        }
        let is_due = |state: &PartitionState| {
            *is_urgent
                || is_compaction_due(
                    state.last_compacted_at,
                    self.interval,
                    state.view_interval,
                    self.clock.now(),
                )
        };
        let Some(lease) = self.compactor.try_acquire_partition(partition, LEASE_DURATION, is_due).await?
        else {
            return Ok(None);
        };
        let compaction = self.compactor.compact_partition(partition);
        let stats = match self.compactor.leases().renew_during(&lease, compaction).await {
            // An immediate retry would fail again, and would delay the other partitions and ingestion.
            Err(error) if error.is_undecodable() => {
                self.aborted_compactions.inc();
                warn!(
                    "cannot compact the {} partition {partition}, so its readings stay in the journal: {error}",
                    self.compactor.kind()
                );
                CompactionStats::default()
            }
            result => result?,
        };
        self.compactor.release_partition(lease, started_at, &stats).await?;
        self.compacted_readings.inc_by(stats.record_count as u64);
        self.compacted_bytes.inc_by(stats.byte_count as u64);
        self.journal_age_seconds
            .set(stats.first_written_at.map_or(0, |written_at| (started_at - written_at).max(0) / SECOND));
        Ok(Some(stats))
    }

    fn record_compaction(&mut self, partition: PartitionId, stats: CompactionStats, started_at: Timestamp) {
        self.update_next_window_close(stats.view_interval);
        if stats.has_more {
            self.backlog.reduce_pending_bytes(&partition, stats.byte_count);
            self.backlog.prioritize(partition);
        } else {
            self.backlog.clear_pending_bytes(&partition);
            self.compacted_at.insert(partition, started_at);
        }
    }
}

/// The cost of a compaction depends mostly on the number of series and little on the number of readings, so
/// the interval grows with `partition_count`: one minute up to 1,000 series, ten minutes at 10,000, and one
/// hour from 60,000.
fn compute_default_interval(partition_count: usize) -> DurationMs {
    (partition_count as DurationMs * 6 * SECOND).clamp(MINUTE, HOUR)
}

/// A partition with materialized views is due just after one of their windows has closed, so that each view
/// document is written about once. A shorter `interval` takes precedence.
fn is_compaction_due(
    compacted_at: Timestamp,
    interval: DurationMs,
    view_interval: Option<DurationMs>,
    now: Timestamp,
) -> bool {
    match view_interval {
        Some(view_interval) if interval >= view_interval => {
            EnabledViews::watermark(view_interval, compacted_at)
                != EnabledViews::watermark(view_interval, now)
        }
        // A time far in the future is also due, so that a writer with a wrong clock cannot block compaction.
        _ => (now - compacted_at).abs() >= interval,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_interval_grows_with_the_partition_count_from_a_minute_to_an_hour() {
        assert_eq!(
            [0, 10, 100, 600, 10_000].map(compute_default_interval),
            [MINUTE, MINUTE, 10 * MINUTE, HOUR, HOUR]
        );
    }

    #[test]
    fn partition_is_due_one_interval_after_or_before_its_last_compaction() {
        let is_due = |offset| {
            is_compaction_due(
                Timestamp::from_millis(HOUR),
                MINUTE,
                None,
                Timestamp::from_millis(HOUR + offset),
            )
        };
        assert_eq!([-MINUTE, -1, 0, MINUTE - 1, MINUTE].map(is_due), [true, false, false, false, true]);
    }

    #[test]
    fn partition_with_views_is_due_when_their_window_closes() {
        let window_close = EnabledViews::next_window_close(MINUTE, Timestamp::from_millis(HOUR));
        let is_due = |now| is_compaction_due(Timestamp::from_millis(HOUR), HOUR, Some(MINUTE), now);
        assert_eq!([window_close - 1, window_close].map(is_due), [false, true]);
    }
}
