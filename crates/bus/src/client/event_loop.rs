//! The task that polls rumqttc's event loop and reconnects with exponential backoff.

use std::{future::pending, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use rumqttc::{
    AsyncClient, Event, EventLoop, LastWill, MqttOptions, NetworkOptions, Outgoing, Packet, Publish, QoS,
    SubscribeReasonCode, TlsConfiguration, Transport,
};
use tidemill_runtime::Clock;
use tidemill_service::{Counter, Telemetry, address::BrokerUrl};
use tidemill_wire::topic;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{sleep, timeout},
};

use super::{
    error::{DisconnectError, DisconnectReason},
    event::{AckHandle, ConnectionEvent, Message},
    retain_flag::RetainFlagFilter,
    status::StatusPublisher,
    subscription::SubscriptionMode,
};

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
const NETWORK_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(50);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// The largest packet that MQTT can encode.
const MAX_PACKET_BYTES: usize = 268_435_455;
const REQUEST_QUEUE_CAPACITY: usize = 2048;
const MAX_IN_FLIGHT_MESSAGES: u16 = 1000;

/// The limit on the total size of the received messages that the connection's owner has not yet dropped.
pub(super) const RECEIVE_BUFFER_BYTES: u32 = 32 << 20;
/// Added to each message's size, so that the buffer also bounds the number of small messages.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

/// This task never waits to publish: rumqttc deadlocks if the polling task blocks on its request queue.
pub(super) struct EventLoopTask {
    pub client_id: String,
    pub broker: BrokerUrl,
    pub mode: SubscriptionMode,
    pub status_publisher: Option<StatusPublisher>,
    pub telemetry: Telemetry,
    pub clock: Clock,
    pub events: mpsc::UnboundedSender<ConnectionEvent>,
    /// One permit for each free byte of the receive buffer.
    pub receive_buffer: Arc<Semaphore>,
    pub puback_count: watch::Sender<u64>,
    pub shed_messages: Counter,
}

impl EventLoopTask {
    pub async fn run(self) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(MIN_RECONNECT_DELAY)
            .with_max_delay(MAX_RECONNECT_DELAY)
            .with_jitter()
            .without_max_times();
        let mut delays = backoff.build();
        loop {
            let mut was_connected = false;
            let reason = self.run_connection(&mut was_connected).await;
            let error = DisconnectError { broker: self.broker.to_string(), was_connected, reason };
            let _ = self.events.send(ConnectionEvent::Disconnected(error));
            if was_connected {
                delays = backoff.build();
            }
            sleep(delays.next().unwrap_or_default()).await;
        }
    }

    /// Runs one connection until it ends. Each connection has its own client, so requests that were queued
    /// for an earlier connection are never sent.
    async fn run_connection(&self, was_connected: &mut bool) -> DisconnectReason {
        let (client, mut event_loop) = AsyncClient::new(self.build_options(), REQUEST_QUEUE_CAPACITY);
        let mut network_options = NetworkOptions::new();
        network_options.set_connection_timeout(NETWORK_TIMEOUT.as_secs()).set_tcp_nodelay(true);
        event_loop.set_network_options(network_options);
        if let Some(filter) = self.mode.filter()
            && !matches!(self.mode, SubscriptionMode::Controlled { .. })
            && client.try_subscribe(filter, QoS::AtLeastOnce).is_err()
        {
            return DisconnectReason::InvalidFilter { filter: filter.to_owned() };
        }
        let publish_status = async {
            match &self.status_publisher {
                Some(publisher) => publisher.publish_status(&client, &self.telemetry).await,
                None => pending().await,
            }
        };
        let sync_subscription = async {
            match &self.mode {
                SubscriptionMode::Controlled { filter, control } => {
                    control.sync_subscription(&client, filter).await
                }
                _ => pending().await,
            }
        };
        tokio::select! {
            _ = sync_subscription => DisconnectReason::RequestChannelClosed,
            reason = self.poll_packets(&mut event_loop, &client, was_connected) => reason,
            never = publish_status => never,
        }
    }

    fn build_options(&self) -> MqttOptions {
        let address = &self.broker.address;
        let is_persistent = self.mode.is_persistent_session();
        let mut options = MqttOptions::new(&self.client_id, address.unbracketed_host(), address.port);
        options
            .set_keep_alive(KEEP_ALIVE_INTERVAL)
            .set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES)
            .set_clean_session(!is_persistent)
            .set_manual_acks(is_persistent)
            .set_inflight(MAX_IN_FLIGHT_MESSAGES);
        if let Some((user, password)) = &self.broker.credentials {
            options.set_credentials(user, password);
        }
        if let Some(tls_config) = &self.broker.tls {
            options.set_transport(Transport::Tls(TlsConfiguration::Rustls(tls_config.clone())));
        }
        if let Some(publisher) = &self.status_publisher {
            options.set_last_will(publisher.build_will(&self.telemetry));
        } else if let SubscriptionMode::Claims { local_claim_topic } = &self.mode {
            options.set_last_will(LastWill::new(local_claim_topic, "", QoS::AtLeastOnce, true));
        }
        options
    }

    /// Returns a topic that this connection may publish to and receives, and on which an empty message changes
    /// nothing. Returns `None` for the connections whose owners ignore the RETAIN flag.
    fn select_probe_topic(&self) -> Option<String> {
        let status_topic = topic::format_status_topic(self.telemetry.service(), &self.client_id);
        match (&self.mode, &self.status_publisher) {
            (SubscriptionMode::Claims { .. }, _) => Some(topic::format_claim_topic(rand::random())),
            (SubscriptionMode::PersistentSession { .. }, _) => Some(status_topic),
            (SubscriptionMode::Fixed { filter }, Some(StatusPublisher::Process)) => {
                topic::filter_covers(filter, &status_topic).then_some(status_topic)
            }
            _ => None,
        }
    }

    /// Converts incoming packets to events until the connection ends.
    async fn poll_packets(
        &self,
        event_loop: &mut EventLoop,
        client: &AsyncClient,
        was_connected: &mut bool,
    ) -> DisconnectReason {
        let probe_topic = self.select_probe_topic();
        if let Some(probe_topic) = probe_topic.as_ref().filter(|_| self.mode.is_persistent_session()) {
            let _ = client.try_subscribe(probe_topic, QoS::AtLeastOnce);
        }
        let mut retain_filter = RetainFlagFilter::new(probe_topic);
        let mut report_connected = || {
            *was_connected = true;
            let _ = self.events.send(ConnectionEvent::Connected(client.clone()));
        };
        loop {
            let packet = match timeout(NETWORK_TIMEOUT * 2, event_loop.poll()).await {
                Ok(Ok(Event::Incoming(packet))) => packet,
                Ok(Ok(Event::Outgoing(Outgoing::Subscribe(_)))) => {
                    retain_filter.record_subscribe();
                    continue;
                }
                Ok(Ok(_)) => continue,
                Ok(Err(error)) => {
                    return DisconnectReason::from_client_error(error, self.broker.credentials.is_some());
                }
                Err(_) => return DisconnectReason::Timeout,
            };
            match packet {
                Packet::Publish(mut publish) => {
                    retain_filter.correct_flag(&mut publish);
                    self.enqueue_message(publish).await;
                }
                Packet::ConnAck(_) if !self.mode.subscribes_on_connect() => report_connected(),
                Packet::SubAck(suback) => {
                    retain_filter.handle_suback(client);
                    let is_refused = suback.return_codes.contains(&SubscribeReasonCode::Failure);
                    match self.mode.filter() {
                        Some(filter) if is_refused => {
                            return DisconnectReason::SubscriptionRefused { filter: filter.to_owned() };
                        }
                        Some(_) => {
                            if let SubscriptionMode::Controlled { control, .. } = &self.mode
                                && *control.is_enabled.borrow()
                            {
                                control.subscribed_check.set_healthy();
                            }
                            report_connected();
                        }
                        // The connection's owner made this subscription, and its others may have succeeded.
                        None if is_refused => self.telemetry.set_warning(
                            "subscriptions",
                            "the broker refused at least one subscription of this service",
                        ),
                        None => {}
                    }
                }
                Packet::PubAck(_) => self.puback_count.send_modify(|count| *count += 1),
                _ => {}
            }
        }
    }

    /// If the receive buffer is full, a persistent session waits, and other modes drop and count the message.
    async fn enqueue_message(&self, publish: Publish) {
        let byte_count = (publish.topic.len() + publish.payload.len() + MESSAGE_OVERHEAD_BYTES) as u32;
        let receive_buffer = self.receive_buffer.clone();
        let permit = if self.mode.is_persistent_session() {
            receive_buffer.acquire_many_owned(byte_count.min(RECEIVE_BUFFER_BYTES)).await.ok()
        } else {
            receive_buffer.try_acquire_many_owned(byte_count).ok()
        };
        let Some(permit) = permit else {
            self.shed_messages.inc();
            return;
        };
        let _ = self.events.send(ConnectionEvent::Message(Message {
            ack_handle: (publish.qos == QoS::AtLeastOnce)
                .then_some(AckHandle { packet_id: publish.pkid, is_duplicate: publish.dup }),
            topic: publish.topic,
            payload: publish.payload,
            is_retained: publish.retain,
            received_at: self.clock.now(),
            _buffer_permit: permit,
        }));
    }
}
