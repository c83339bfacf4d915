//! Periodically commits the recorder's readings to the outbox.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tidemill_bus::{Outbox, OutboxError, Priority, Readings};
use tidemill_runtime::run_blocking;
use tidemill_service::{Counter, Gauge, ReadinessCheck, Telemetry};
use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use crate::{edge_clock::EdgeClock, recorder::SharedRecorder};

/// The number of readings that are buffered while commits fail, which is several hours of a small office. Above
/// it, the oldest are dropped.
const MAX_BUFFERED_READINGS: usize = 200_000;

pub(crate) struct Flusher {
    recorder: SharedRecorder,
    outbox: Arc<Outbox>,
    clock: Arc<EdgeClock>,
    /// The uncommitted batches, oldest first.
    pending_batches: VecDeque<Arc<Readings>>,
    disk_check: ReadinessCheck,
    accepted_readings: Counter,
    dropped_readings: Gauge,
}

impl Flusher {
    pub fn new(
        recorder: SharedRecorder,
        outbox: Arc<Outbox>,
        clock: Arc<EdgeClock>,
        telemetry: &Telemetry,
    ) -> Flusher {
        Flusher {
            recorder,
            outbox,
            clock,
            pending_batches: VecDeque::new(),
            disk_check: telemetry.register_readiness_check("disk"),
            accepted_readings: telemetry
                .register_counter("accepted_readings", "Readings committed to the outbox"),
            dropped_readings: telemetry.register_gauge(
                "dropped_readings",
                "Readings dropped because the memory buffer overflowed while outbox commits were failing",
            ),
        }
    }

    /// Never returns. It is cancellation-safe.
    pub async fn run(&mut self, flush_interval: Duration) {
        let mut ticker = interval(flush_interval);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticker.tick().await;
            let result = self.flush_readings().await;
            if self.disk_check.record_result(result).is_none() {
                self.enforce_buffer_limit();
            }
        }
    }

    /// Marks all devices as offline, and commits the resulting gap markers with the remaining readings.
    pub async fn shut_down(&mut self) -> anyhow::Result<()> {
        self.recorder.lock().mark_all_offline();
        Ok(self.flush_readings().await?)
    }

    /// After a cancellation, the next call may commit a batch again. That is safe because ingestion is idempotent.
    async fn flush_readings(&mut self) -> Result<(), OutboxError> {
        let state_updates = self.clock.poll_wall_clock();
        {
            // The recording threads read the clock under this lock, so none has a time from before the step.
            let mut recorder = self.recorder.lock();
            if self.clock.step_back_if_far_ahead() {
                recorder.forget_times();
            }
        }
        let now = self.clock.provisional_time();
        let mut readings = self.recorder.lock().take_readings(now);
        readings.state_updates.extend(state_updates);
        self.pending_batches.push_back(Arc::new(readings));
        while let Some(batch) = self.pending_batches.front().cloned() {
            let outbox = self.outbox.clone();
            let reading_count = batch.reading_count();
            let priority = if self.pending_batches.len() == 1 { Priority::Live } else { Priority::Backlog };
            run_blocking(move || outbox.commit(&batch, now, priority)).await?;
            self.accepted_readings.inc_by(reading_count as u64);
            self.pending_batches.pop_front();
        }
        Ok(())
    }

    fn enforce_buffer_limit(&mut self) {
        // Each batch counts as one extra reading, which also bounds the number of empty batches.
        let get_weight = |batch: &Arc<Readings>| batch.reading_count() + 1;
        let total_weight: usize = self.pending_batches.iter().map(get_weight).sum();
        let mut excess_weight = total_weight.saturating_sub(MAX_BUFFERED_READINGS);
        while excess_weight > 0
            && let Some(oldest_batch) = self.pending_batches.pop_front()
        {
            excess_weight = excess_weight.saturating_sub(get_weight(&oldest_batch));
            let previously_dropped = self.dropped_readings.inc_by(oldest_batch.reading_count() as i64);
            if previously_dropped == 0 {
                warn!(
                    "edge: outbox commits are failing and the memory buffer of {MAX_BUFFERED_READINGS} readings is \
                     full; dropping the oldest readings"
                );
            }
        }
    }
}
