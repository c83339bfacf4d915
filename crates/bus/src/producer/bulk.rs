//! A producer for a finite job, such as an import: it sends readings and waits until all are stored.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tempfile::TempDir;
use tidemill_core::Timestamp;
use tidemill_runtime::{lock_mutex, run_blocking};
use tidemill_service::{CancellationToken, Telemetry, address::BrokerUrl};
use tidemill_wire::{Source, proto::WriterReject, topic};
use tokio::time::sleep;

use super::{
    outbox::{Outbox, Priority, Readings},
    publisher::OutboxPublisher,
};
use crate::client::{ConnectionEvent, MqttConnection};

/// Limits the temporary outbox to about 10 MB.
const MAX_PENDING_BATCHES: u64 = 300;
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The number of rejected readings by sequence number, series and reason. The key makes a duplicate ack
/// harmless.
type RejectionCounts = BTreeMap<(u64, String, String), u64>;

/// The outbox is temporary. An interrupted job must send everything again, which is idempotent.
pub struct BulkProducer {
    outbox: Arc<Outbox>,
    rejection_counts: Arc<Mutex<RejectionCounts>>,
    shutdown: CancellationToken,
    _outbox_directory: TempDir,
}

impl BulkProducer {
    /// Fails without a retry if the broker is unreachable.
    pub async fn start(
        source: Source,
        broker: BrokerUrl,
        telemetry: &Telemetry,
    ) -> anyhow::Result<BulkProducer> {
        // The probe has its own registry, so that its metrics do not duplicate the publisher's.
        let probe_telemetry = Telemetry::new(telemetry.clock()).for_service(telemetry.service());
        let ack_topic = topic::format_ack_topic(&source);
        let mut probe = MqttConnection::open_subscriber(broker.clone(), ack_topic, None, &probe_telemetry);
        if let ConnectionEvent::Disconnected(error) = probe.next_event().await {
            return Err(error.into());
        }

        let outbox_directory = TempDir::with_prefix("tidemill-")?;
        let outbox = Arc::new(Outbox::open(&outbox_directory.path().join("outbox.sqlite"))?);
        let rejection_counts = Arc::<Mutex<RejectionCounts>>::default();
        let record_rejection = {
            let rejection_counts = rejection_counts.clone();
            move |WriterReject { sequence, series, reason, readings }| {
                lock_mutex(&rejection_counts).insert((sequence, series, reason), readings);
            }
        };
        let shutdown = CancellationToken::new();
        let publisher = OutboxPublisher::without_status(outbox.clone(), source, broker, telemetry)
            .with_rejection_handler(record_rejection);
        tokio::spawn(publisher.run(shutdown.clone()));
        Ok(BulkProducer { outbox, rejection_counts, shutdown, _outbox_directory: outbox_directory })
    }

    /// Commits `readings` to the outbox. Applies backpressure while too many batches are unacknowledged.
    pub async fn send(
        &self,
        readings: Readings,
        accepted_at: Timestamp,
        priority: Priority,
    ) -> anyhow::Result<()> {
        self.wait_until_backlog_at_most(MAX_PENDING_BATCHES).await?;
        let outbox = self.outbox.clone();
        Ok(run_blocking(move || outbox.commit(&readings, accepted_at, priority)).await?)
    }

    /// Waits until every batch is acknowledged. Returns the number of rejected readings by series and reason.
    pub async fn finish(self) -> anyhow::Result<BTreeMap<(String, String), u64>> {
        self.wait_until_backlog_at_most(0).await?;
        let mut totals = BTreeMap::new();
        for ((_, series, reason), reading_count) in lock_mutex(&self.rejection_counts).iter() {
            *totals.entry((series.clone(), reason.clone())).or_default() += reading_count;
        }
        Ok(totals)
    }

    async fn wait_until_backlog_at_most(&self, max_batch_count: u64) -> anyhow::Result<()> {
        loop {
            let outbox = self.outbox.clone();
            let backlog = run_blocking(move || outbox.read_backlog_stats()).await?;
            if backlog.batch_count <= max_batch_count {
                return Ok(());
            }
            sleep(BACKLOG_POLL_INTERVAL).await;
        }
    }
}

impl Drop for BulkProducer {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}
