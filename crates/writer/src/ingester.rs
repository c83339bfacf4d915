//! Stores a commit group: its valid readings in the journal, and everything else as rejections.

use std::{sync::Arc, time::Duration};

use tidemill_bus::{CommitGroup, CommitSink};
use tidemill_core::{
    Record, SeriesKind, Timestamp, VALID_TIME_RANGE,
    reject::{KeptReject, RejectContent},
};
use tidemill_runtime::Clock;
use tidemill_service::{Counter, Histogram, ReadinessCheck, Telemetry, host_clock};
use tidemill_storage::{
    Appender, ClockReading, KeptRejects, RejectedColumn, Rejection, SourceBatch, StorageError,
    clamp_accepted_at,
};
use tidemill_wire::{ColumnRejection, proto::SourceReject, topic};
use tokio::time::Instant;
use tracing::warn;

use crate::{backlog::CompactionBacklog, source_skews::SourceSkews};

const REJECTION_LOG_INTERVAL: Duration = Duration::from_mins(1);

pub(crate) struct Ingester {
    appender: Appender,
    kept_rejects: KeptRejects,
    backlog: Arc<CompactionBacklog>,
    clock: Clock,
    source_skews: SourceSkews,
    service: &'static str,
    rejection_logged_at: Option<Instant>,
    store_check: ReadinessCheck,
    journaled_readings: Counter,
    journaled_bytes: Counter,
    rejection_count: Counter,
    evicted_rejects: Counter,
    commit_duration: Histogram,
}

impl Ingester {
    pub fn new(
        appender: Appender,
        kept_rejects: KeptRejects,
        backlog: Arc<CompactionBacklog>,
        store_check: ReadinessCheck,
        telemetry: &Telemetry,
    ) -> Ingester {
        Ingester {
            appender,
            kept_rejects,
            backlog,
            clock: telemetry.clock(),
            source_skews: SourceSkews::default(),
            service: telemetry.service(),
            rejection_logged_at: None,
            store_check,
            journaled_readings: telemetry.register_counter(
                "journaled_readings",
                "Readings appended to the journal, including duplicates",
            ),
            journaled_bytes: telemetry.register_counter("journaled_bytes", "Bytes appended to the journal"),
            rejection_count: telemetry
                .register_counter("rejects", "Rejected readings and undecodable messages"),
            evicted_rejects: telemetry
                .register_counter("evicted_rejects", "Kept rejects that were evicted before a retry"),
            commit_duration: telemetry
                .register_duration_histogram("commit", "Time to durably store one group of batches"),
        }
    }

    /// Updates the skews of the sources of `group`, and returns the current time.
    async fn measure_skews<R: Record>(
        &mut self,
        group: &CommitGroup<R>,
    ) -> Result<ClockReading, StorageError> {
        let store_clock = self.appender.clock();
        self.source_skews.synchronize(store_clock).await;
        let reading = match store_clock.get_cached_reading() {
            Some(reading) => reading,
            // A store without a timeline is dated by its latest write, so this must precede the first append.
            None => store_clock.advance(host_clock::is_synchronized()).await?,
        };
        for (source, batch) in group.batches.iter().filter(|(_, batch)| !batch.is_replay) {
            // An event is dated by its start, which tells nothing about the present.
            let source_time = match batch.accepted_at {
                Timestamp::UNIX_EPOCH if R::KIND == SeriesKind::Event => None,
                Timestamp::UNIX_EPOCH => batch
                    .columns
                    .iter()
                    .filter(|column| column.record_count > 0)
                    .map(|column| column.min_time)
                    .min_by_key(|time| (*time - reading.wall_time).abs()),
                accepted_at => Some(accepted_at),
            };
            if let Some(source_time) = source_time.filter(|time| VALID_TIME_RANGE.contains(*time)) {
                self.source_skews.observe_batch(source.as_str(), source_time, &reading);
            }
        }
        self.source_skews.synchronize(store_clock).await;
        Ok(reading)
    }

    /// Returns the rejections of each batch: those of its validation, followed by those of the store.
    async fn commit_group<R: Record>(
        &mut self,
        group: &CommitGroup<R>,
    ) -> Result<Vec<Vec<ColumnRejection>>, StorageError> {
        let reading = self.measure_skews(group).await?;
        let batches = Vec::from_iter(group.batches.iter().map(|(source, batch)| SourceBatch {
            source: source.as_str(),
            accepted_at: self.source_skews.translate_accepted_at(
                source.as_str(),
                batch.accepted_at,
                &reading,
            ),
            columns: &batch.columns,
        }));
        let outcome = self.appender.append(&batches).await?;
        self.journaled_readings.inc_by(outcome.record_count as u64);
        self.journaled_bytes
            .inc_by(outcome.entry_sizes.iter().map(|(_, byte_count)| *byte_count as u64).sum());
        self.backlog.record_append(outcome.entry_sizes, outcome.partitions_with_new_series);

        let kept_rejects = collect_kept_rejects(group, outcome.kept_rejects, self.clock.now());
        self.evicted_rejects.inc_by(self.kept_rejects.add_rejects(kept_rejects).await?);

        let mut rejections_by_batch = Vec::with_capacity(group.batches.len());
        for ((_, batch), rejected_columns) in group.batches.iter().zip(outcome.rejected_columns) {
            let mut rejections = batch.column_rejections.clone();
            rejections.extend(rejected_columns.into_iter().map(
                |RejectedColumn { series, record_count, reason }| ColumnRejection {
                    series,
                    reading_count: record_count,
                    reason,
                },
            ));
            rejections_by_batch.push(rejections);
        }
        self.record_rejections(&collect_rejections(group, &rejections_by_batch, self.clock.now())).await?;
        Ok(rejections_by_batch)
    }

    async fn record_rejections(&mut self, rejections: &[Rejection]) -> Result<(), StorageError> {
        let Some(Rejection { topic, series, reason, .. }) = rejections.first() else { return Ok(()) };
        self.appender.record_rejections(rejections).await?;
        self.rejection_count.inc_by(rejections.iter().map(|rejection| rejection.count as u64).sum());
        if self.rejection_logged_at.is_none_or(|logged_at| logged_at.elapsed() > REJECTION_LOG_INTERVAL) {
            self.rejection_logged_at = Some(Instant::now());
            let subject =
                if series.is_empty() { "a message".to_owned() } else { format!("readings of {series:?}") };
            warn!(
                "{}: rejected {subject} on {topic:?}: {reason}; `tidemill rejects` lists what can be retried",
                self.service
            );
        }
        Ok(())
    }
}

impl<R: Record> CommitSink<R> for Ingester {
    async fn store_group(&mut self, group: &CommitGroup<R>) -> Option<Vec<Vec<ColumnRejection>>> {
        self.backlog.wait_for_capacity().await;
        let started_at = Instant::now();
        let result = self.commit_group(group).await;
        self.commit_duration.observe(started_at.elapsed().as_secs_f64());
        self.store_check.record_result(result)
    }
}

/// Returns the ID of each batch that has rejects, with those of its validation and `store_rejects`.
fn collect_kept_rejects<R: Record>(
    group: &CommitGroup<R>,
    store_rejects: Vec<Vec<KeptReject>>,
    now: Timestamp,
) -> Vec<(String, Vec<KeptReject>)> {
    let mut rejects_by_batch = Vec::new();
    for ((source, batch), mut rejects) in group.batches.iter().zip(store_rejects) {
        rejects.extend_from_slice(&batch.kept_rejects);
        for reject in &mut rejects {
            reject.source = source.to_string();
            if reject.topic.is_empty() {
                reject.topic = topic::format_batch_topic(R::KIND, source);
            }
            if matches!(reject.content, RejectContent::InvalidColumn(_)) {
                reject.received_at = clamp_accepted_at(batch.accepted_at, now);
            }
        }
        if !rejects.is_empty() {
            rejects_by_batch.push((batch.id.to_string(), rejects));
        }
    }
    rejects_by_batch
}

/// Returns the records to store for the group's undecodable messages, the sources' rejections and the
/// rejected readings.
fn collect_rejections<R: Record>(
    group: &CommitGroup<R>,
    rejections_by_batch: &[Vec<ColumnRejection>],
    now: Timestamp,
) -> Vec<Rejection> {
    let mut rejections = Vec::new();
    for (topic, reason) in group.invalid_messages.iter().cloned() {
        rejections.push(Rejection { topic, reason, count: 1, time: now, ..Rejection::default() });
    }
    for ((source, batch), column_rejections) in group.batches.iter().zip(rejections_by_batch) {
        for SourceReject { topic, payload, series, reason, count } in batch.source_rejections.iter().cloned()
        {
            rejections.push(Rejection {
                topic,
                series,
                reason,
                payload,
                count: count.min(u32::MAX.into()) as i64,
                time: clamp_accepted_at(batch.accepted_at, now),
            });
        }
        for ColumnRejection { series, reason, reading_count } in column_rejections.iter().cloned() {
            rejections.push(Rejection {
                topic: topic::format_batch_topic(R::KIND, source),
                series,
                reason,
                count: reading_count as i64,
                time: now,
                ..Rejection::default()
            });
        }
    }
    rejections
}
