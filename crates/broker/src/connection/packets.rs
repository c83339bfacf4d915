//! Handles the packets of a connected client, and encodes the responses. This module does no socket I/O.

use std::{mem::take, sync::Arc, time::Duration};

use bytes::BytesMut;
use tokio::time::Instant;
use tracing::warn;

use crate::{
    access::Permissions,
    adapter::{
        ProtocolVersion,
        packet::{
            DisconnectReasonCode, Packet, PingResp, PubAck, PubAckReason, PubComp, PubCompReason, PubRec,
            PubRecReason, PublishPacket, PublishProperties, QoS, SubAck, SubscribeFilter,
            SubscribeReasonCode, UnsubAck, UnsubAckReason,
        },
    },
    connection::{
        context::{CloseReason, ConnectionContext},
        receipts::ReceiptTracker,
    },
    dispatcher::Command,
    hook::HookMessage,
    message::Message,
    session::{ConnectionHandle, Session},
    subscriptions::ClientKey,
    topics::{TopicFilter, has_valid_strings, is_valid_topic},
};

const MAX_LOGGED_TOPIC_BYTES: usize = 300;

/// The protocol state of an established connection.
pub(super) struct Connection<'a> {
    pub context: &'a ConnectionContext,
    pub client_key: ClientKey,
    pub session: Arc<Session>,
    pub handle: Arc<ConnectionHandle>,
    pub version: ProtocolVersion,
    pub input: BytesMut,
    pub output: BytesMut,
    /// Messages from the client that have not been forwarded to the dispatcher yet.
    pub pending_messages: Vec<Message>,
    pub pending_hook_messages: Vec<HookMessage>,
    /// The packet IDs of the QoS 2 messages in `pending_messages`.
    pub pending_qos_2_ids: Vec<u16>,
    pub receipts: ReceiptTracker,
    /// Whether `output` may contain acknowledgements of messages that the dispatcher has not received, or that
    /// the hook has not committed.
    pub has_uncommitted_acks: bool,
    pub permissions: Permissions,
    /// The user's name. The first denied operation takes it, so that a connection logs at most one denial.
    pub user_name_to_log: Option<String>,
}

impl Connection<'_> {
    /// Handles all complete packets in `input`.
    pub async fn process_input(&mut self) -> Result<(), CloseReason> {
        let mut received_at = None;
        while let Some(packet) = self
            .version
            .decode_packet(&mut self.input)
            .map_err(|error| self.context.metrics.record_decode_error(error))?
        {
            received_at.get_or_insert_with(Instant::now);
            self.handle_packet(packet).await?;
        }
        self.forward_messages().await?;
        if let Some(received_at) = received_at
            && let receipt_keys = self.receipts.take_released_keys(received_at)
            && !receipt_keys.is_empty()
        {
            self.context.hook.release_receipts(&receipt_keys);
        }
        Ok(())
    }

    /// Passes the pending messages to the dispatcher and the hook. If the hook matches a QoS 1 or 2 message,
    /// waits for its commit. `output` holds their acknowledgements, so it must not be written before this has
    /// succeeded.
    pub async fn forward_messages(&mut self) -> Result<(), CloseReason> {
        if self.pending_messages.is_empty() && self.pending_hook_messages.is_empty() {
            return Ok(());
        }
        self.has_uncommitted_acks = true;
        // Nothing is taken before the queue has room, so a cancellation loses no message.
        let Ok(permit) = self.context.commands.reserve().await else {
            // The client will resend these messages, which must then not count as duplicates.
            let mut session = self.session.lock();
            self.pending_qos_2_ids.drain(..).for_each(|packet_id| session.release_inbound_id(packet_id));
            return Err(CloseReason::ServerDisconnect(DisconnectReasonCode::ServerShuttingDown));
        };
        self.pending_qos_2_ids.clear();
        permit.send(Command::Publish {
            client_key: self.client_key,
            messages: take(&mut self.pending_messages),
        });
        let hook_messages = take(&mut self.pending_hook_messages);
        let wait_for_commit = hook_messages.iter().any(|message| message.receipt_key.is_some());
        if !hook_messages.is_empty()
            && !self.context.hook.persist_messages(hook_messages, wait_for_commit).await
        {
            return Err(CloseReason::ServerDisconnect(DisconnectReasonCode::ServerShuttingDown));
        }
        self.has_uncommitted_acks = false;
        Ok(())
    }

    pub fn queue_packet(&mut self, packet: Packet) {
        self.version.encode_packet(packet, &mut self.output);
    }

    async fn handle_packet(&mut self, packet: Packet) -> Result<(), CloseReason> {
        match packet {
            Packet::Publish(publish, properties) => self.handle_publish(publish.into(), properties)?,
            Packet::PubRec(
                PubRec { pkid, reason: PubRecReason::Success | PubRecReason::NoMatchingSubscribers },
                _,
            ) => {
                let pubrel = self.session.lock().handle_pubrec(pkid);
                self.queue_packet(pubrel);
            }
            Packet::PubAck(PubAck { pkid, .. }, _)
            | Packet::PubComp(PubComp { pkid, .. }, _)
            | Packet::PubRec(PubRec { pkid, .. }, _) => self.session.lock().complete_delivery(pkid),
            Packet::PubRel(pubrel, _) => {
                self.session.lock().release_inbound_id(pubrel.pkid);
                self.receipts.record_pubrel(pubrel.pkid);
                self.queue_packet(Packet::PubComp(
                    PubComp { pkid: pubrel.pkid, reason: PubCompReason::Success },
                    None,
                ));
            }
            Packet::Subscribe(subscribe, properties) => {
                let subscription_id = properties.and_then(|properties| properties.id);
                self.handle_subscribe(subscribe.pkid, subscribe.filters, subscription_id).await?;
            }
            Packet::Unsubscribe(unsubscribe, _) => {
                self.handle_unsubscribe(unsubscribe.pkid, unsubscribe.filters).await?
            }
            Packet::PingReq(_) => self.queue_packet(Packet::PingResp(PingResp)),
            Packet::Disconnect(disconnect, properties) => {
                let expiry_seconds = properties.and_then(|properties| properties.session_expiry_interval);
                return Err(CloseReason::ClientDisconnect {
                    publish_will: disconnect.reason_code != DisconnectReasonCode::NormalDisconnection,
                    session_expiry: expiry_seconds.map(|seconds| Duration::from_secs(seconds.into())),
                });
            }
            _ => {
                return Err(self
                    .context
                    .metrics
                    .record_protocol_violation(DisconnectReasonCode::ProtocolError));
            }
        }
        Ok(())
    }

    async fn handle_subscribe(
        &mut self,
        packet_id: u16,
        filters: Vec<SubscribeFilter>,
        subscription_id: Option<usize>,
    ) -> Result<(), CloseReason> {
        if subscription_id == Some(0) {
            return Err(self.context.metrics.record_protocol_violation(DisconnectReasonCode::ProtocolError));
        }
        self.forward_messages().await?;
        let client_key = self.client_key;
        let mut return_codes = Vec::with_capacity(filters.len());
        for filter in filters {
            // The dispatcher rejects an invalid filter, with a different reason code.
            let is_allowed =
                TopicFilter::parse(&filter.path).is_none_or(|parsed| self.permissions.can_subscribe(parsed));
            let code = if is_allowed {
                self.context
                    .send_request(|reply| Command::Subscribe { client_key, filter, subscription_id, reply })
                    .await?
            } else {
                self.record_denial("subscribe to", &filter.path);
                SubscribeReasonCode::NotAuthorized
            };
            return_codes.push(self.version.convert_subscribe_code(code));
        }
        self.queue_packet(Packet::SubAck(SubAck { pkid: packet_id, return_codes }, None));
        Ok(())
    }

    async fn handle_unsubscribe(&mut self, packet_id: u16, filters: Vec<String>) -> Result<(), CloseReason> {
        self.forward_messages().await?;
        let client_key = self.client_key;
        let results =
            self.context.send_request(|reply| Command::Unsubscribe { client_key, filters, reply }).await?;
        let reasons = results
            .into_iter()
            .map(
                |existed| {
                    if existed { UnsubAckReason::Success } else { UnsubAckReason::NoSubscriptionExisted }
                },
            )
            .collect();
        self.queue_packet(Packet::UnsubAck(UnsubAck { pkid: packet_id, reasons }, None));
        Ok(())
    }

    fn handle_publish(
        &mut self,
        publish: PublishPacket,
        properties: Option<PublishProperties>,
    ) -> Result<(), CloseReason> {
        let PublishPacket { topic, payload, retain, qos, packet_id, is_duplicate } = publish;
        let topic = validate_publish(&topic, properties.as_ref())
            .map_err(|reason_code| self.context.metrics.record_protocol_violation(reason_code))?;

        let is_allowed = self.permissions.can_publish(topic);
        if !is_allowed {
            self.record_denial("publish to", topic);
        } else {
            let mut message = Message::new(topic.to_owned(), payload, qos, retain, properties);
            message.set_publisher(self.permissions.get_publisher());
            message.start_expiry_interval(&self.context.clock);
            self.accept_message(message, packet_id, is_duplicate);
        }
        match qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => {
                let reason = if is_allowed { PubAckReason::Success } else { PubAckReason::NotAuthorized };
                self.queue_packet(Packet::PubAck(PubAck { pkid: packet_id, reason }, None));
            }
            QoS::ExactlyOnce => {
                let reason = if is_allowed { PubRecReason::Success } else { PubRecReason::NotAuthorized };
                self.queue_packet(Packet::PubRec(PubRec { pkid: packet_id, reason }, None));
            }
        }
        Ok(())
    }

    /// Queues a published message for the hook and the dispatcher.
    fn accept_message(&mut self, message: Message, packet_id: u16, is_duplicate: bool) {
        let hook = &self.context.hook;
        let is_matched = |message: &Message| {
            hook.matches_topic(&message.topic, &message.payload, message.publisher.as_deref())
        };
        let is_routed = message.qos == QoS::ExactlyOnce
            && !self.session.lock().reserve_inbound_id(packet_id, is_duplicate);
        // The hook also gets a QoS 2 message that was routed before, because its commit may have failed.
        if is_matched(&message) {
            self.pending_hook_messages.push(HookMessage {
                receipt_key: self.receipts.record_publish(packet_id, message.qos),
                is_duplicate: is_duplicate || is_routed,
                ..message.to_hook_message()
            });
        }
        if is_routed {
            return;
        }
        if message.qos == QoS::ExactlyOnce {
            self.pending_qos_2_ids.push(packet_id);
        }
        let live_messages = self.context.live_filters.derive_live_messages(&message);
        self.pending_messages.push(message);
        for live_message in live_messages {
            self.pending_hook_messages
                .extend(is_matched(&live_message).then(|| live_message.to_hook_message()));
            self.pending_messages.push(live_message);
        }
    }

    /// Counts a denied operation, and logs the connection's first one, because MQTT 3.1.1 cannot report a
    /// denied publish to the client.
    fn record_denial(&mut self, operation: &str, topic: &str) {
        self.context.metrics.denied_operations.inc();
        if let Some(user_name) = self.user_name_to_log.take() {
            let topic = &topic[..topic.floor_char_boundary(MAX_LOGGED_TOPIC_BYTES)];
            warn!("broker: the user {user_name} may not {operation} {topic:?}");
        }
    }
}

/// Returns the topic as a string, or the reason code with which to close the connection.
fn validate_publish<'a>(
    topic: &'a [u8],
    properties: Option<&PublishProperties>,
) -> Result<&'a str, DisconnectReasonCode> {
    if let Some(properties) = properties {
        if properties.topic_alias.is_some() {
            return Err(DisconnectReasonCode::TopicAliasInvalid);
        }
        if !properties.subscription_identifiers.is_empty() {
            return Err(DisconnectReasonCode::ProtocolError);
        }
        if !has_valid_strings(properties) {
            return Err(DisconnectReasonCode::MalformedPacket);
        }
    }
    str::from_utf8(topic)
        .ok()
        .filter(|topic| is_valid_topic(topic))
        .ok_or(DisconnectReasonCode::TopicNameInvalid)
}
