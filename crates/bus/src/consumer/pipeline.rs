//! The consumer's two stages: one collects and decodes a commit group while the other stores the previous
//! one.

use std::{mem, time::Duration};

use rumqttc::{AsyncClient, QoS};
use tidemill_core::Timestamp;
use tidemill_runtime::run_blocking;
use tidemill_service::{CancellationToken, Telemetry, address::BrokerUrl, host_clock};
use tidemill_wire::{
    BatchId, Message as _, WireRecord, decode_time_request, is_replay,
    proto::Ack,
    topic::{self, Topic},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::{
    commit::{CommitGroup, CommitSink, decode_messages, store_and_acknowledge},
    deletions::DeletionQuery,
    election::{OwnershipElection, StoreIdentity},
};
use crate::client::{ConnectionEvent, MqttConnection};

/// The minimum time between commits, because a commit costs the store far more than an additional batch does.
/// The first batch after an idle period is committed immediately.
const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// Replaces [`COMMIT_INTERVAL`] while a source replays a backlog, whose throughput depends on the ack
/// latency.
const BACKLOG_COMMIT_INTERVAL: Duration = Duration::from_millis(10);
/// A group with this many payload bytes is committed without waiting for the interval.
const MAX_GROUP_BYTES: usize = 4 << 20;
/// Gives the event loop time to send the last acks at shutdown. A lost ack only causes a retransmission.
const ACK_FLUSH_DELAY: Duration = Duration::from_millis(10);

/// Consumes the batches of record type `R` until `shutdown` is cancelled, and then commits what has arrived.
///
/// The consumer joins the writers' shared subscription only while the broker serves `store`. A group that
/// `sink` fails to store is dropped without an acknowledgement, so its sources retransmit it. A deletion
/// request is sent to `deletion_queries`, or dropped if that channel is full.
///
/// `get_steady_time` returns what the wall clock would read without its recent steps, once that is known.
pub async fn run_consumer<R: WireRecord>(
    broker: BrokerUrl,
    store: StoreIdentity,
    sink: impl CommitSink<R>,
    deletion_queries: mpsc::Sender<DeletionQuery>,
    get_steady_time: impl Fn() -> Option<Timestamp>,
    telemetry: Telemetry,
    shutdown: CancellationToken,
) {
    let (election, control) = OwnershipElection::new(store, &telemetry);
    let filter = topic::format_writer_group_filter(R::KIND);
    let mut batch_connection =
        MqttConnection::open_group_subscriber(broker.clone(), filter, control, &telemetry);
    let claim_connection =
        MqttConnection::open_claim_subscriber(broker, election.local_topic().to_owned(), &telemetry);
    tokio::select! {
        () = consume_batches(&mut batch_connection, sink, deletion_queries, get_steady_time, &telemetry, shutdown) => {}
        never = election.run(claim_connection) => never,
    }
}

async fn consume_batches<R: WireRecord>(
    connection: &mut MqttConnection,
    mut sink: impl CommitSink<R>,
    deletion_queries: mpsc::Sender<DeletionQuery>,
    get_steady_time: impl Fn() -> Option<Timestamp>,
    telemetry: &Telemetry,
    shutdown: CancellationToken,
) {
    let acknowledged_batches =
        telemetry.register_counter("acknowledged_batches", "Batches stored and acknowledged");
    let (group_sender, mut group_receiver) = mpsc::channel(1);
    let commit_groups = async {
        while let Some((group, client)) = group_receiver.recv().await {
            acknowledged_batches.inc_by(store_and_acknowledge(group, &mut sink, &client).await);
        }
    };
    tokio::join!(
        collect_batches(connection, group_sender, deletion_queries, get_steady_time, telemetry, shutdown),
        commit_groups
    );
    sleep(ACK_FLUSH_DELAY).await;
}

/// Divides the incoming messages into commit groups, and sends each with the client that acknowledges it.
/// While `group_sender` is full, the current group grows up to [`MAX_GROUP_BYTES`], and then reading stops.
async fn collect_batches<R: WireRecord>(
    connection: &mut MqttConnection,
    group_sender: mpsc::Sender<(CommitGroup<R>, AsyncClient)>,
    deletion_queries: mpsc::Sender<DeletionQuery>,
    get_steady_time: impl Fn() -> Option<Timestamp>,
    telemetry: &Telemetry,
    shutdown: CancellationToken,
) {
    let broker_check = telemetry.register_readiness_check("broker");
    let mut client = None;
    let mut messages = Vec::new();
    let mut group_bytes = 0;
    let mut last_commit_at = Instant::now();
    let mut commit_interval = Duration::ZERO;
    let mut is_stopping = false;
    while !is_stopping {
        let is_full = group_bytes >= MAX_GROUP_BYTES;
        let reserve_commit_slot = async {
            if !is_full {
                sleep_until(last_commit_at + commit_interval).await;
            }
            group_sender.reserve().await.ok()
        };
        let (event, commit_slot) = tokio::select! {
            biased;
            () = shutdown.cancelled() => (None, None),
            event = connection.next_event(), if !is_full => (Some(event), None),
            commit_slot = reserve_commit_slot, if !messages.is_empty() => (None, commit_slot),
        };
        match event {
            Some(ConnectionEvent::Connected(new_client)) => {
                broker_check.set_healthy();
                client = Some(new_client);
            }
            Some(ConnectionEvent::Disconnected(error)) => broker_check.set_unhealthy(error),
            Some(ConnectionEvent::Message(message)) => match decode_time_request(&message.payload) {
                Some(request_id) => send_time_response(
                    &message.topic,
                    request_id,
                    client.as_ref(),
                    get_steady_time(),
                    telemetry,
                ),
                None if let Some(query) = DeletionQuery::decode(&message, client.as_ref()) => {
                    let _ = deletion_queries.try_send(query);
                }
                None => {
                    if commit_interval > BACKLOG_COMMIT_INTERVAL && is_replay(&message.payload) {
                        commit_interval = BACKLOG_COMMIT_INTERVAL;
                    }
                    group_bytes += message.payload.len();
                    messages.push(message);
                }
            },
            // A commit is due, or the consumer is stopping.
            None => {
                is_stopping = commit_slot.is_none();
                last_commit_at = Instant::now();
                commit_interval = COMMIT_INTERVAL;
                group_bytes = 0;
                let messages = mem::take(&mut messages);
                if let Some(client) = client.clone().filter(|_| !messages.is_empty()) {
                    let group = run_blocking(move || decode_messages(messages)).await;
                    drop(commit_slot);
                    let _ = group_sender.send((group, client)).await;
                }
            }
        }
    }
}

/// Sends nothing while the host's clock may still be unset or is unchecked. A source repeats a request that
/// gets no response.
fn send_time_response(
    request_topic: &str,
    request_id: BatchId,
    client: Option<&AsyncClient>,
    steady_time: Option<Timestamp>,
    telemetry: &Telemetry,
) {
    if let Some(client) = client
        && let Some(Topic::Batch(_, source)) = Topic::parse(request_topic)
        && let Some(steady_time) = steady_time
        && !host_clock::is_initial_sync_pending()
    {
        let response = Ack {
            outbox: request_id.producer_id,
            sequences: vec![request_id.sequence],
            time_ms: telemetry.clock().now().as_millis(),
            steady_time_ms: steady_time.as_millis(),
            ..Ack::default()
        };
        let _ = client.try_publish(
            topic::format_ack_topic(&source),
            QoS::AtMostOnce,
            false,
            response.encode_to_vec(),
        );
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{Column, Point, Timestamp};
    use tidemill_runtime::Clock;
    use tidemill_wire::{ColumnRejection, encode_batch};

    use super::*;
    use crate::client::testing::{PublishRecorder, build_message, create_mock_connection};

    /// Blocks each commit until the test sends whether it succeeds.
    struct MockSink(mpsc::UnboundedReceiver<bool>);

    impl CommitSink<Point> for MockSink {
        async fn store_group(&mut self, group: &CommitGroup<Point>) -> Option<Vec<Vec<ColumnRejection>>> {
            let is_stored = self.0.recv().await?;
            is_stored
                .then(|| group.batches.iter().map(|(_, batch)| batch.column_rejections.clone()).collect())
        }
    }

    struct TestConsumer {
        events: mpsc::UnboundedSender<ConnectionEvent>,
        commit_results: mpsc::UnboundedSender<bool>,
        recorder: PublishRecorder,
    }

    impl TestConsumer {
        fn start() -> TestConsumer {
            let (mut connection, events) = create_mock_connection();
            let (commit_results, result_receiver) = mpsc::unbounded_channel();
            let (recorder, client) = PublishRecorder::new();
            assert!(events.send(ConnectionEvent::Connected(client)).is_ok());
            tokio::spawn(async move {
                let telemetry = Telemetry::new(Clock::simulated(Timestamp::UNIX_EPOCH));
                consume_batches(
                    &mut connection,
                    MockSink(result_receiver),
                    mpsc::channel(1).0,
                    || None,
                    &telemetry,
                    CancellationToken::new(),
                )
                .await;
            });
            TestConsumer { events, commit_results, recorder }
        }

        fn send_batch(&self, sequence: u64, time: Timestamp) {
            let column = Column::new("a/b/c".parse().unwrap(), "", vec![Point::gap(time)]);
            let payload =
                encode_batch(BatchId { producer_id: 7, sequence }, Timestamp::UNIX_EPOCH, &[column]);
            let message = build_message("tidemill/v1/stream/lab/edge", payload);
            assert!(self.events.send(ConnectionEvent::Message(message)).is_ok());
        }

        async fn collect_acks(&mut self) -> Vec<Ack> {
            sleep(COMMIT_INTERVAL * 10).await;
            let publishes = self.recorder.take_publishes();
            assert!(publishes.iter().all(|publish| publish.topic == "tidemill/v1/ack/lab/edge"));
            publishes.into_iter().map(|publish| Ack::decode(publish.payload).unwrap()).collect()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn batch_is_acknowledged_only_after_the_sink_has_stored_it() {
        let mut consumer = TestConsumer::start();
        consumer.send_batch(1, Timestamp::UNIX_EPOCH);
        assert_eq!(consumer.collect_acks().await, []);
        consumer.commit_results.send(false).unwrap();
        assert_eq!(consumer.collect_acks().await, []);

        consumer.send_batch(1, Timestamp::UNIX_EPOCH);
        assert_eq!(consumer.collect_acks().await, []);
        consumer.commit_results.send(true).unwrap();
        assert_eq!(consumer.collect_acks().await, [Ack { outbox: 7, sequences: vec![1], ..Ack::default() }]);
    }

    #[tokio::test(start_paused = true)]
    async fn ack_lists_a_duplicate_batch_and_its_rejections_once() {
        let mut consumer = TestConsumer::start();
        consumer.send_batch(1, Timestamp::UNIX_EPOCH);
        consumer.send_batch(2, Timestamp::MAX);
        consumer.send_batch(2, Timestamp::MAX);
        consumer.commit_results.send(true).unwrap();
        let [ack] = consumer.collect_acks().await.try_into().unwrap();
        assert_eq!(ack.sequences, [1, 2]);
        let [rejection] = ack.rejects.try_into().unwrap();
        assert_eq!((rejection.sequence, rejection.readings), (2, 1));
    }
}
