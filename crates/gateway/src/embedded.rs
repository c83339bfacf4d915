//! The gateway as a publish hook of Tidemill's broker, which delays a message's PUBACK until it is committed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tidemill_bus::{MqttConnection, StatusPublisher};
use tidemill_core::Publisher;
use tidemill_runtime::{Clock, lock_mutex};
use tidemill_service::{
    CancellationToken, ShutdownStage, Supervisor, address::BrokerUrl, host_clock, users::UserRegistry,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::{Instant, timeout_at},
};

use crate::{
    committer::Committer,
    mapper::MessageMapper,
    processor::InboundMessage,
    receipts::{Receipt, ReceiptLog, hash_message},
    settings::Settings,
    standby::EMBEDDED_GAUGE,
};

/// While the queue has this size, connections that publish to the gateway stop reading.
const MAX_QUEUED_BYTES: usize = 32 << 20;
const MESSAGE_OVERHEAD_BYTES: usize = 128;
const COMMIT_BATCH_BYTES: usize = 4 << 20;

/// How long a commit is delayed to collect more messages, as long as no publisher waits for it. Fewer commits
/// reduce the wear of an SD card.
const COMMIT_LINGER: Duration = Duration::from_millis(250);

/// A message that a client has published to the host broker.
pub struct DeviceMessage {
    pub topic: String,
    pub payload: Bytes,
    pub publisher: Option<Arc<Publisher>>,
    /// Identifies the client and the packet ID of a QoS 1 or 2 message.
    pub receipt_key: Option<u64>,
    /// The client may have sent the message before.
    pub is_duplicate: bool,
}

/// The messages of one call to [`EmbeddedGateway::persist_messages`].
struct PersistRequest {
    messages: Vec<(InboundMessage, Option<Receipt>)>,
    /// Notified after the commit, if the caller waits for it.
    commit_notifier: Option<oneshot::Sender<()>>,
}

/// A request, and one permit for each byte that it occupies in the queue.
type QueuedRequest = (PersistRequest, OwnedSemaphorePermit);

/// The gateway inside the broker's process. Its methods have the contract of the broker's `PublishHook`.
pub struct EmbeddedGateway {
    mapper: MessageMapper,
    clock: Clock,
    queue: mpsc::UnboundedSender<QueuedRequest>,
    queue_capacity: Arc<Semaphore>,
    receipts: Arc<Mutex<ReceiptLog>>,
}

impl EmbeddedGateway {
    /// Starts the gateway under `supervisor`. `broker` is the URL of the host broker, to which it publishes
    /// its outbox.
    pub fn start(
        settings: &Settings,
        users: UserRegistry,
        broker: BrokerUrl,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<EmbeddedGateway> {
        let committer = Committer::open(settings, Some(users), broker.clone(), supervisor)?;
        let (queue_sender, queue_receiver) = mpsc::unbounded_channel();
        let receipts = Arc::new(Mutex::new(ReceiptLog::restore(|key| committer.decode_initial_state(key))));
        let gateway = EmbeddedGateway {
            mapper: committer.mapper.clone(),
            clock: committer.telemetry.clock(),
            queue: queue_sender,
            queue_capacity: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            receipts: receipts.clone(),
        };
        committer
            .telemetry
            .register_gauge(EMBEDDED_GAUGE, "1 if this gateway is embedded in the broker")
            .set(1);
        supervisor.spawn_infallible(ShutdownStage::Source, |shutdown| {
            run_commit_loop(committer, receipts, broker, queue_receiver, shutdown)
        });
        Ok(gateway)
    }

    /// Returns whether the message must be passed to [`EmbeddedGateway::persist_messages`].
    pub fn matches_topic(&self, topic: &str, payload: &[u8], publisher: Option<&Publisher>) -> bool {
        // A discovery message is applied before its commit, because the next message may use a topic that it
        // names.
        if self.mapper.is_discovery_topic(topic) {
            let login = publisher.map(|publisher| publisher.login.as_str());
            self.mapper.map_login_message(topic, payload, login, self.clock.now());
        }
        self.mapper.matches_topic(topic)
    }

    /// Records that the latest messages with these keys will not be resent.
    pub fn release_receipts(&self, receipt_keys: &[u64]) {
        let mut receipts = lock_mutex(&self.receipts);
        receipt_keys.iter().for_each(|key| receipts.remove_receipt(*key));
    }

    /// Queues `messages` for the next commit, which skips those that were committed before. With
    /// `wait_for_commit`, the future resolves after that commit, or to `false` if the gateway has shut down.
    pub fn persist_messages(
        &self,
        messages: Vec<DeviceMessage>,
        wait_for_commit: bool,
    ) -> BoxFuture<'static, bool> {
        let received_at = self.clock.now();
        let byte_count: usize = messages
            .iter()
            .map(|message| message.topic.len() + message.payload.len() + MESSAGE_OVERHEAD_BYTES)
            .sum();
        let permit_count = byte_count.min(MAX_QUEUED_BYTES) as u32;
        let (commit_notifier, commit_notification) = oneshot::channel();
        let request = PersistRequest {
            messages: messages
                .into_iter()
                .map(|DeviceMessage { topic, payload, receipt_key, is_duplicate, publisher }| {
                    let receipt = receipt_key.map(|key| Receipt {
                        key,
                        content_hash: hash_message(&topic, &payload),
                        is_duplicate,
                    });
                    (InboundMessage { topic, payload, publisher, received_at, is_retained: false }, receipt)
                })
                .collect(),
            commit_notifier: wait_for_commit.then_some(commit_notifier),
        };
        // If there is capacity, enqueue before returning, so that a will precedes the next message of its
        // client.
        let deferred = match self.queue_capacity.clone().try_acquire_many_owned(permit_count) {
            Ok(permit) => {
                let _ = self.queue.send((request, permit));
                None
            }
            Err(_) => Some((request, self.queue_capacity.clone(), self.queue.clone())),
        };
        Box::pin(async move {
            if let Some((request, queue_capacity, queue)) = deferred
                && let Ok(permit) = queue_capacity.acquire_many_owned(permit_count).await
            {
                let _ = queue.send((request, permit));
            }
            // A closed queue drops the request together with its notifier, which fails the notification.
            !wait_for_commit || commit_notification.await.is_ok()
        })
    }
}

async fn run_commit_loop(
    mut committer: Committer,
    receipts: Arc<Mutex<ReceiptLog>>,
    broker: BrokerUrl,
    mut queue: mpsc::UnboundedReceiver<QueuedRequest>,
    shutdown: CancellationToken,
) {
    let mut status_connection =
        MqttConnection::open_publisher(broker, Some(StatusPublisher::Process), &committer.telemetry);
    tokio::spawn(shutdown.clone().run_until_cancelled_owned(async move {
        loop {
            status_connection.next_event().await;
        }
    }));
    shutdown.run_until_cancelled(host_clock::wait_for_initial_sync(&committer.telemetry)).await;
    committer.start_recording().await;
    loop {
        let batch = collect_batch(&mut queue, committer.compute_commit_deadline(), &shutdown).await;
        if shutdown.is_cancelled() {
            queue.close();
        }
        let (messages, state_updates) = lock_mutex(&receipts).filter_new_messages(batch.messages);
        committer.commit_messages(messages, state_updates).await;
        for commit_notifier in batch.commit_notifiers {
            let _ = commit_notifier.send(());
        }
        if batch.is_last {
            break;
        }
    }
    committer.stop_recording().await;
}

#[derive(Default)]
struct CommitBatch {
    messages: Vec<(InboundMessage, Option<Receipt>)>,
    commit_notifiers: Vec<oneshot::Sender<()>>,
    /// Whether the queue is closed and empty.
    is_last: bool,
}

/// Takes requests from `queue` until the batch is full, `deadline` or the linger time has passed, or the
/// queue is empty while a publisher waits. At `shutdown`, closes the queue and keeps draining it.
async fn collect_batch(
    queue: &mut mpsc::UnboundedReceiver<QueuedRequest>,
    mut deadline: Instant,
    shutdown: &CancellationToken,
) -> CommitBatch {
    let mut batch = CommitBatch::default();
    let mut batch_bytes = 0;
    while batch_bytes < COMMIT_BATCH_BYTES {
        let received = tokio::select! {
            biased;
            received = timeout_at(deadline, queue.recv()) => received,
            () = shutdown.cancelled(), if !queue.is_closed() => {
                queue.close();
                continue;
            }
        };
        let Ok(received) = received else { break };
        let Some((request, permit)) = received else {
            batch.is_last = true;
            break;
        };
        batch.messages.extend(request.messages);
        batch.commit_notifiers.extend(request.commit_notifier);
        batch_bytes += permit.num_permits();
        deadline = deadline.min(Instant::now() + COMMIT_LINGER);
        if !batch.commit_notifiers.is_empty() && queue.is_empty() {
            break;
        }
    }
    batch
}
