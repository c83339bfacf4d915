//! The gateway as an MQTT client of an external broker.
//!
//! It uses a persistent session, so the broker queues QoS 1 messages while the gateway is offline. All
//! gateways use the same client ID, so two that both consider themselves active never receive the same
//! message.

use std::collections::{BTreeSet, VecDeque};

use futures_util::FutureExt;
use rumqttc::{AsyncClient, QoS, SubscribeFilter};
use serde::Serialize;
use tidemill_bus::{AckHandle, ConnectionEvent, Message, MqttConnection};
use tidemill_service::{
    CancellationToken, ReadinessCheck, ShutdownStage, Supervisor, address::BrokerUrl, host_clock,
};
use tokio::time::sleep_until;

use crate::{
    committer::Committer,
    processor::InboundMessage,
    receipts::hash_message,
    settings::Settings,
    standby::StandbyMonitor,
    state_keys::{self, StateUpdate},
};

const CLIENT_ID: &str = "tidemill-gateway";

/// The size of the deduplication window and of a commit batch. It exceeds the in-flight limits of common
/// brokers.
const MAX_RECENT_MESSAGES: usize = 256;

const FILTERS_PER_SUBSCRIBE: usize = 100;

/// A QoS 1 message's packet ID and the result of [`hash_message`].
type MessageFingerprint = (u16, u64);

/// Starts a gateway under `supervisor` that records from `broker` whenever no other gateway does.
pub fn start_standalone(
    settings: &Settings,
    broker: BrokerUrl,
    supervisor: &mut Supervisor,
) -> anyhow::Result<()> {
    let committer = Committer::open(settings, None, broker.clone(), supervisor)?;
    let gateway = StandaloneGateway {
        standby_monitor: StandbyMonitor::new(broker.clone(), committer.telemetry.clock()),
        session_filters: committer.decode_initial_state(state_keys::SESSION_FILTERS),
        recent_messages: committer.decode_initial_state(state_keys::RECENT_MESSAGES),
        subscription_check: committer.telemetry.register_readiness_check("subscription"),
        committer,
        broker,
    };
    supervisor.spawn_infallible(ShutdownStage::Source, |shutdown| gateway.run(shutdown));
    Ok(())
}

struct StandaloneGateway {
    committer: Committer,
    broker: BrokerUrl,
    standby_monitor: StandbyMonitor,
    subscription_check: ReadinessCheck,
    /// The filters that the persistent session may contain, including those of an earlier configuration.
    session_filters: BTreeSet<String>,
    /// The most recently committed QoS 1 messages, for detecting redeliveries.
    recent_messages: VecDeque<MessageFingerprint>,
}

impl StandaloneGateway {
    async fn run(mut self, shutdown: CancellationToken) {
        shutdown.run_until_cancelled(host_clock::wait_for_initial_sync(&self.committer.telemetry)).await;
        while shutdown
            .run_until_cancelled(self.standby_monitor.wait_until_no_peers(&self.subscription_check))
            .await
            .is_some()
        {
            let mut connection = MqttConnection::open_persistent_session(
                self.broker.clone(),
                CLIENT_ID,
                &self.committer.telemetry,
            );
            match shutdown.run_until_cancelled(connection.next_event()).await {
                Some(ConnectionEvent::Connected(client)) => {
                    self.committer.start_recording().await;
                    self.consume_messages(&mut connection, &client, &shutdown).await;
                    self.committer.stop_recording().await;
                }
                Some(ConnectionEvent::Disconnected(error)) => self.subscription_check.set_unhealthy(error),
                _ => {}
            }
        }
    }

    /// Commits and acknowledges messages until the connection fails, an embedded gateway appears, or
    /// `shutdown` is cancelled.
    async fn consume_messages(
        &mut self,
        connection: &mut MqttConnection,
        client: &AsyncClient,
        shutdown: &CancellationToken,
    ) {
        // Each connection subscribes to all filters again, because the broker may have lost the session.
        let mut subscribed_filters = BTreeSet::new();
        self.update_subscriptions(client, &mut subscribed_filters).await;
        self.subscription_check.set_healthy();
        let mut commit_deadline = self.committer.compute_commit_deadline();
        while !self.standby_monitor.has_embedded_peer() {
            let mut event = tokio::select! {
                event = connection.next_event() => Some(event),
                event = self.standby_monitor.connection.next_event() => {
                    self.standby_monitor.handle_event(event);
                    continue;
                }
                () = sleep_until(commit_deadline) => None,
                () = shutdown.cancelled() => return,
            };
            let mut messages = Vec::new();
            while let Some(ConnectionEvent::Message(message)) = event {
                messages.push(message);
                event = if messages.len() < MAX_RECENT_MESSAGES {
                    connection.next_event().now_or_never()
                } else {
                    None
                };
            }
            let has_discovery_message =
                messages.iter().any(|message| self.committer.mapper.is_discovery_topic(&message.topic));
            for ack_handle in self.commit_new_messages(messages).await {
                ack_handle.send_ack(client).await;
            }
            if let Some(ConnectionEvent::Disconnected(error)) = event {
                return self.subscription_check.set_unhealthy(error);
            }
            if has_discovery_message {
                self.update_subscriptions(client, &mut subscribed_filters).await;
            }
            commit_deadline = self.committer.compute_commit_deadline();
        }
    }

    /// Commits `messages`, except redeliveries of committed ones. Returns the ack handles of all, including
    /// those.
    async fn commit_new_messages(&mut self, messages: Vec<Message>) -> Vec<AckHandle> {
        let ack_handles = Vec::from_iter(messages.iter().filter_map(|message| message.ack_handle));
        let mut new_messages = Vec::new();
        for Message { topic, payload, is_retained, ack_handle, received_at, .. } in messages {
            if let Some(ack_handle) = ack_handle {
                let fingerprint = (ack_handle.packet_id, hash_message(&topic, &payload));
                if ack_handle.is_duplicate && self.recent_messages.contains(&fingerprint) {
                    continue;
                }
                self.recent_messages.push_back(fingerprint);
            }
            new_messages.push(InboundMessage { topic, payload, publisher: None, received_at, is_retained });
        }
        self.recent_messages.drain(..self.recent_messages.len().saturating_sub(MAX_RECENT_MESSAGES));
        let state_update = (!ack_handles.is_empty())
            .then(|| encode_state(state_keys::RECENT_MESSAGES, &self.recent_messages));
        self.committer.commit_messages(new_messages, Vec::from_iter(state_update)).await;
        ack_handles
    }

    /// Makes the session's subscriptions equal to the mapper's filters. `subscribed_filters` holds those that
    /// the current connection has already subscribed to.
    async fn update_subscriptions(
        &mut self,
        client: &AsyncClient,
        subscribed_filters: &mut BTreeSet<String>,
    ) {
        let required_filters = self.committer.mapper.build_subscription_filters();
        if required_filters != self.session_filters {
            for obsolete_filter in self.session_filters.difference(&required_filters) {
                let _ = client.unsubscribe(obsolete_filter).await;
            }
            let state_update = encode_state(state_keys::SESSION_FILTERS, &required_filters);
            self.committer.commit_messages(Vec::new(), vec![state_update]).await;
        }
        let new_filters: Vec<_> = required_filters
            .difference(subscribed_filters)
            .map(|filter| SubscribeFilter::new(filter.clone(), QoS::AtLeastOnce))
            .collect();
        for chunk in new_filters.chunks(FILTERS_PER_SUBSCRIBE) {
            let _ = client.subscribe_many(chunk.to_vec()).await;
        }
        self.session_filters = required_filters.clone();
        *subscribed_filters = required_filters;
    }
}

fn encode_state(key: &str, value: &impl Serialize) -> StateUpdate {
    (key.to_owned(), serde_json::to_vec(value).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_messages_have_the_stored_format() {
        // The BLAKE3 hash of "abc" starts with the bytes 64 37 b3 ac 38 46 51 33.
        let recent_messages: VecDeque<MessageFingerprint> = [(7, hash_message("a", b"bc"))].into();
        let expected_json = format!("[[7,{}]]", 0x3351_4638_acb3_3764_u64);
        assert_eq!(
            encode_state(state_keys::RECENT_MESSAGES, &recent_messages).1.unwrap(),
            expected_json.as_bytes()
        );
        assert_eq!(
            serde_json::from_str::<VecDeque<MessageFingerprint>>(&expected_json).unwrap(),
            recent_messages
        );
    }
}
