//! Publishes the batches of an outbox, and retransmits each until a writer acknowledges it.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use rumqttc::{AsyncClient, QoS};
use tidemill_core::{SECOND, SeriesKind};
use tidemill_runtime::run_blocking;
use tidemill_service::{CancellationToken, ReadinessCheck, Telemetry, address::BrokerUrl};
use tidemill_wire::{
    Message as _, Source, mark_as_replay,
    proto::{Ack, WriterReject},
    topic,
};
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, MissedTickBehavior, interval, timeout},
};

use super::{
    metrics::PublisherMetrics,
    outbox::{Outbox, OutboxLoss, PendingBatch, Priority},
    send_window::{
        MAX_BACKLOG_WINDOW_BYTES, MAX_LOW_MEMORY_BACKLOG_WINDOW_BYTES, SendWindow, compute_charged_bytes,
    },
    time_sync::{SourceClock, TimeSyncClient},
};
use crate::client::{ConnectionEvent, MqttConnection, StatusPublisher};

const TICK_INTERVAL: Duration = Duration::from_millis(500);
/// The status report warns when a send window has received no ack for this long.
const MISSING_ACK_WARNING_DELAY: Duration = Duration::from_secs(15);
/// How long a stopping source waits for its last acks. Unacknowledged batches are sent after the next start.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct OutboxPublisher {
    outbox: Arc<Outbox>,
    source: Source,
    connection: MqttConnection,
    commits: broadcast::Receiver<(PendingBatch, Priority)>,
    /// `None` while disconnected.
    client: Option<AsyncClient>,
    /// Empty while disconnected.
    send_windows: BTreeMap<SeriesKind, SendWindow>,
    rejection_handler: Option<Box<dyn Fn(WriterReject) + Send + Sync>>,
    time_sync: Option<TimeSyncClient>,
    latest_loss: Option<OutboxLoss>,
    broker_check: ReadinessCheck,
    outbox_check: ReadinessCheck,
    metrics: PublisherMetrics,
    telemetry: Telemetry,
}

impl OutboxPublisher {
    pub fn new(
        outbox: Arc<Outbox>,
        source: Source,
        broker: BrokerUrl,
        telemetry: &Telemetry,
    ) -> OutboxPublisher {
        let status_publisher = Some(StatusPublisher::Source(source.clone()));
        let connection = MqttConnection::open_subscriber(
            broker,
            topic::format_ack_topic(&source),
            status_publisher,
            telemetry,
        );
        OutboxPublisher::with_connection(outbox, source, connection, telemetry)
    }

    /// Creates the publisher of a short-lived source, which must not be listed as offline after it exits.
    pub(super) fn without_status(
        outbox: Arc<Outbox>,
        source: Source,
        broker: BrokerUrl,
        telemetry: &Telemetry,
    ) -> OutboxPublisher {
        let connection =
            MqttConnection::open_subscriber(broker, topic::format_ack_topic(&source), None, telemetry);
        OutboxPublisher::with_connection(outbox, source, connection, telemetry)
    }

    fn with_connection(
        outbox: Arc<Outbox>,
        source: Source,
        connection: MqttConnection,
        telemetry: &Telemetry,
    ) -> OutboxPublisher {
        OutboxPublisher {
            commits: outbox.subscribe_to_commits(),
            outbox,
            source,
            connection,
            client: None,
            send_windows: BTreeMap::new(),
            rejection_handler: None,
            time_sync: None,
            latest_loss: None,
            broker_check: telemetry.register_readiness_check("broker"),
            outbox_check: telemetry.register_readiness_check("outbox"),
            metrics: PublisherMetrics::register(telemetry),
            telemetry: telemetry.clone(),
        }
    }

    /// `handler` receives each rejection of an ack before the batch is deleted from the outbox.
    pub fn with_rejection_handler(
        self,
        handler: impl Fn(WriterReject) + Send + Sync + 'static,
    ) -> OutboxPublisher {
        OutboxPublisher { rejection_handler: Some(Box::new(handler)), ..self }
    }

    /// Requests the writers' time whenever `source_clock` needs it.
    pub fn with_source_clock(self, source_clock: Arc<dyn SourceClock>) -> OutboxPublisher {
        OutboxPublisher { time_sync: Some(TimeSyncClient::new(source_clock)), ..self }
    }

    pub async fn run(mut self, shutdown: CancellationToken) {
        self.deliver_batches(Some(&shutdown)).await;
        let _ = timeout(SHUTDOWN_TIMEOUT, self.deliver_batches(None)).await;
        self.outbox_check.record_result(run_blocking(move || self.outbox.flush_deferred_deletes()).await);
    }

    /// Runs until `shutdown` is cancelled. Without a token, runs until the outbox is empty or the connection
    /// is lost.
    async fn deliver_batches(&mut self, shutdown: Option<&CancellationToken>) {
        let mut ticks = interval(TICK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while shutdown.is_some() || (self.client.is_some() && self.update_backlog_metrics().await) {
            tokio::select! {
                event = self.connection.next_event() => self.handle_event(event).await,
                commit = self.commits.recv() => self.handle_commit(commit),
                _ = ticks.tick() => self.handle_tick().await,
                Some(()) = async { shutdown?.cancelled().await; Some(()) } => return,
            }
            for kind in SeriesKind::ALL {
                self.send_backlog(kind).await;
            }
        }
    }

    async fn handle_tick(&mut self) {
        for window in self.send_windows.values_mut() {
            self.metrics.timed_out_batches.inc_by(window.expire_timed_out_batches(Instant::now()) as u64);
        }
        self.update_backlog_metrics().await;
        self.update_loss_warning().await;
        self.send_time_request();
        self.update_missing_ack_warning();
    }

    /// Reports the latest damage until its quarantined file is deleted. A loss of readings takes precedence.
    async fn update_loss_warning(&mut self) {
        let outbox = self.outbox.clone();
        let (latest_loss, reported_loss) = run_blocking(move || {
            let losses = outbox.list_losses();
            let latest_loss = losses.last().cloned();
            let undismissed_losses = losses.into_iter().filter(|loss| loss.quarantined_path.exists());
            (latest_loss, undismissed_losses.max_by_key(|loss| !loss.ranges.is_empty()))
        })
        .await;
        if mem::replace(&mut self.latest_loss, latest_loss) != self.latest_loss {
            // Gap markers, and batches that the damage had hidden, may precede the backlog cursors.
            self.rescan_outbox();
        }
        match reported_loss {
            Some(loss) => {
                let warning = format!("the outbox of {} was corrupt, and {loss}", self.source);
                self.telemetry.set_warning("corruption", &warning);
            }
            None => self.telemetry.clear_warning("corruption"),
        }
    }

    /// Also warns about dropped readings. Returns whether the outbox has pending batches.
    async fn update_backlog_metrics(&mut self) -> bool {
        let outbox = self.outbox.clone();
        let backlog = run_blocking(move || outbox.read_backlog_stats()).await;
        let Some(backlog) = self.outbox_check.record_result(backlog) else { return false };
        let dropped_count = backlog.dropped_reading_count as i64;
        let previous_dropped_count = self.metrics.dropped_readings.set(dropped_count);
        if previous_dropped_count < dropped_count && backlog.batch_count > 0 {
            let warning = format!(
                "the outbox of {} has dropped {dropped_count} readings, because it was full or corrupt",
                self.source
            );
            self.telemetry.set_warning("drops", &warning);
        }
        let now = match &self.time_sync {
            Some(time_sync) => time_sync.source_clock.now(),
            None => self.telemetry.clock().now(),
        };
        let backlog_age = backlog.oldest_accepted_at.map_or(0, |accepted_at| (now - accepted_at).max(0));
        self.metrics.backlog_readings.set(backlog.reading_count as i64);
        self.metrics.backlog_batches.set(backlog.batch_count as i64);
        self.metrics.backlog_age_seconds.set(backlog_age / SECOND);
        backlog.batch_count > 0
    }

    fn update_missing_ack_warning(&self) {
        let stalled_windows = self
            .send_windows
            .iter()
            .filter(|(_, window)| window.time_without_ack(Instant::now()) > MISSING_ACK_WARNING_DELAY);
        let writer_names = Vec::from_iter(stalled_windows.map(|(kind, _)| match kind {
            SeriesKind::Stream => "stream-writer",
            SeriesKind::Event => "bucket-writer",
        }));
        if writer_names.is_empty() {
            return self.telemetry.clear_warning("acks");
        }
        let warning = format!(
            "nothing is being stored by a {}, so readings stay in the outbox. Check that this writer is connected \
             to the broker at {} and can write to its store. `tidemill up` starts its own broker unless it is \
             given this --broker",
            writer_names.join(" or a "),
            self.connection.broker
        );
        self.telemetry.set_warning("acks", &warning);
    }

    fn send_time_request(&mut self) {
        if let Some(client) = &self.client
            && let Some((kind, request)) = self.time_sync.as_mut().and_then(TimeSyncClient::build_request)
        {
            let _ = client.try_publish(
                topic::format_batch_topic(kind, &self.source),
                QoS::AtMostOnce,
                false,
                request,
            );
        }
    }

    async fn handle_event(&mut self, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Connected(client) => {
                self.broker_check.set_healthy();
                self.client = Some(client);
                let max_window_bytes = if self.outbox.is_low_memory() {
                    MAX_LOW_MEMORY_BACKLOG_WINDOW_BYTES
                } else {
                    MAX_BACKLOG_WINDOW_BYTES
                };
                self.send_windows =
                    SeriesKind::ALL.map(|kind| (kind, SendWindow::new(max_window_bytes))).into();
                self.send_time_request();
            }
            ConnectionEvent::Disconnected(error) => {
                self.broker_check.set_unhealthy(error);
                self.client = None;
                self.send_windows.clear();
            }
            ConnectionEvent::Message(message) => match (Ack::decode(message.payload), &self.time_sync) {
                (Ok(ack), Some(time_sync)) if ack.time_ms != 0 => {
                    self.outbox_check.record_result(time_sync.handle_response(&ack).await);
                    // The response may have finalized provisional batches, which can now be sent.
                    self.rescan_outbox();
                }
                (Ok(ack), _) => self.handle_ack(ack).await,
                (Err(_), _) => {}
            },
        }
    }

    /// If the deletion from the outbox fails, the batches stay in flight and are retransmitted after their
    /// timeout.
    async fn handle_ack(&mut self, mut ack: Ack) {
        for rejection in mem::take(&mut ack.rejects) {
            self.metrics.rejected_readings.inc_by(rejection.readings);
            if let Some(handler) = &self.rejection_handler {
                handler(rejection);
            }
        }
        let outbox = self.outbox.clone();
        let result = run_blocking(move || outbox.delete_acknowledged(&ack)).await;
        for sequence in self.outbox_check.record_result(result).unwrap_or_default() {
            let mut windows = self.send_windows.values_mut();
            if let Some(rtt) = windows.find_map(|window| window.record_ack(sequence, Instant::now())) {
                self.metrics.ack_latency.observe(rtt.as_secs_f64());
            }
        }
    }

    fn handle_commit(&mut self, commit: Result<(PendingBatch, Priority), RecvError>) {
        // An error means that notifications were missed. Their batches are in the outbox.
        let Ok((batch, priority)) = commit else { return self.rescan_outbox() };
        let Some(window) = self.send_windows.get_mut(&batch.kind) else { return };
        if priority == Priority::Live && window.available_bytes(Priority::Live) > 0 {
            self.publish_batch(batch, Priority::Live);
        } else {
            window.mark_unsent_from(batch.sequence);
        }
    }

    /// Makes the next [`Self::send_backlog`] read the outbox from its start.
    fn rescan_outbox(&mut self) {
        for window in self.send_windows.values_mut() {
            window.mark_unsent_from(0);
        }
    }

    /// Publishes unsent batches of `kind`, oldest first, until the backlog window is full.
    async fn send_backlog(&mut self, kind: SeriesKind) {
        while let Some(window) = self.send_windows.get_mut(&kind)
            && let Some(first_sequence) = window.take_backlog_cursor()
        {
            let mut available_bytes = window.available_bytes(Priority::Backlog);
            let should_continue = move |batch: &PendingBatch| {
                available_bytes = available_bytes.saturating_sub(compute_charged_bytes(&batch.payload));
                available_bytes > 0
            };
            let outbox = self.outbox.clone();
            let result =
                run_blocking(move || outbox.read_batches(kind, first_sequence, should_continue)).await;
            let Some(mut batches) = self.outbox_check.record_result(result) else {
                return window.mark_unsent_from(first_sequence);
            };
            if let Some(last_batch) = batches.last() {
                window.mark_unsent_from(last_batch.sequence + 1);
            }
            batches.retain(|batch| !window.is_in_flight(batch.sequence));
            for batch in batches {
                self.publish_batch(
                    PendingBatch { payload: mark_as_replay(&batch.payload), ..batch },
                    Priority::Backlog,
                );
            }
        }
    }

    /// If the client's request queue is full, the batch still counts as sent and is retransmitted after its
    /// timeout.
    fn publish_batch(&mut self, batch: PendingBatch, priority: Priority) {
        let Some(client) = &self.client else { return };
        let Some(window) = self.send_windows.get_mut(&batch.kind) else { return };
        window.record_send(batch.sequence, compute_charged_bytes(&batch.payload), priority, Instant::now());
        let batch_topic = topic::format_batch_topic(batch.kind, &self.source);
        let _ = client.try_publish(batch_topic, QoS::AtLeastOnce, false, batch.payload);
    }
}
