//! The session lifecycle: connecting, takeover, expiry, eviction and wills.

use std::{sync::Arc, time::Duration};

use crate::{
    dispatcher::{
        command::{ConnectRequest, ConnectResponse, DisconnectRequest, Will},
        state::{BrokerState, Client},
    },
    subscriptions::{ClientKey, STALL_TIMEOUT},
};

/// When either limit is exceeded, the sessions that have been offline longest are evicted.
const MAX_OFFLINE_SESSIONS: usize = 10_000;
const MAX_OFFLINE_BYTES: usize = 256 << 20;

impl BrokerState {
    /// Creates or resumes the session of `request.client_id`, and closes that session's previous connection.
    pub fn connect_client(&mut self, request: ConnectRequest) -> ConnectResponse {
        let ConnectRequest { client_id, owner, clean_start, session_expiry, will, connection } = request;
        if let Some(previous_key) = self.keys_by_client_id.get(&client_id).copied() {
            self.detach_connection(previous_key);
            if clean_start {
                self.remove_session(previous_key);
            }
        }
        let session_present = self.keys_by_client_id.contains_key(&client_id);
        let client_key = *self.keys_by_client_id.entry(client_id.clone()).or_insert_with(|| {
            self.last_client_key += 1;
            self.last_client_key
        });
        let previous = self.clients.remove(&client_key).unwrap_or_default();
        let session = previous.session.clone();
        session.lock().set_connection(Some(connection));
        let client = Client {
            client_id,
            owner,
            session_expiry,
            will,
            offline_since: None,
            is_record_changed: true,
            ..previous
        };
        self.clients.insert(client_key, client);
        ConnectResponse { client_key, session, session_present }
    }

    /// Does nothing if another connection has taken over the session.
    pub fn disconnect_client(&mut self, client_key: ClientKey, request: &DisconnectRequest) {
        let Some(client) = self.clients.get_mut(&client_key) else { return };
        if client.session.lock().is_attached_to(&request.connection) {
            client.will.take_if(|_| !request.publish_will);
            client.session_expiry = request.session_expiry.unwrap_or(client.session_expiry);
            self.detach_connection(client_key);
        }
    }

    fn detach_connection(&mut self, client_key: ClientKey) {
        let Some(client) = self.clients.get_mut(&client_key) else { return };
        client.session.lock().set_connection(None);
        client.offline_since.get_or_insert_with(|| self.clock.now());
        client.is_record_changed = true;
        self.maintain_session(client_key);
    }

    /// Reassigns the shared deliveries of an offline or stalled client. For an offline client, also publishes
    /// the will after its delay, and removes the session when it expires.
    fn maintain_session(&mut self, client_key: ClientKey) {
        self.reassign_shared_deliveries(client_key);
        let Some(client) = self.clients.get_mut(&client_key) else { return };
        let Some(offline_since) = client.offline_since else { return };
        let offline_duration = Duration::from_millis((self.clock.now() - offline_since).max(0) as u64);
        let is_expired = client.session_expiry <= offline_duration;
        // Nobody can resume such a session, and as a member of a `$share` group it would still divert messages.
        if !is_expired
            && client
                .owner
                .as_ref()
                .is_some_and(|owner| self.users.find_user(&owner.name).as_ref() != Some(owner))
        {
            client.will = None;
            self.metrics.dropped_sessions.inc();
            return self.remove_session(client_key);
        }
        if let Some(will) = client.will.take_if(|will| will.delay <= offline_duration) {
            self.publish_will(client_key, will);
        }
        if is_expired {
            self.remove_session(client_key);
        }
    }

    /// Removes the session and its subscriptions, and publishes its will if that is still pending.
    fn remove_session(&mut self, client_key: ClientKey) {
        let filters = self.clients.get(&client_key).map(|client| client.filters.clone()).unwrap_or_default();
        for filter in filters.into_keys() {
            self.remove_subscription(client_key, &filter);
        }
        let Some(client) = self.clients.remove(&client_key) else { return };
        self.keys_by_client_id.remove(&client.client_id);
        self.removed_session_keys.extend(client.is_saved.then_some(client_key));
        if let Some(will) = client.will {
            self.publish_will(client_key, will);
        }
    }

    /// Called at shutdown. Publishes all wills, so that after a restart the retained ones show their clients as
    /// offline. Only persistent sessions remain.
    pub fn disconnect_all_clients(&mut self) {
        for client_key in Vec::from_iter(self.clients.keys().copied()) {
            self.detach_connection(client_key);
            if let Some(will) = self.clients.get_mut(&client_key).and_then(|client| client.will.take()) {
                self.publish_will(client_key, will);
            }
        }
    }

    fn publish_will(&mut self, client_key: ClientKey, Will { mut message, .. }: Will) {
        message.start_expiry_interval(&self.clock);
        if self.hook.matches_topic(&message.topic, &message.payload, message.publisher.as_deref()) {
            tokio::spawn(self.hook.persist_messages(vec![message.to_hook_message()], false));
        }
        self.pending_messages.push((client_key, Arc::new(message)));
    }

    /// Runs the periodic maintenance of all offline and stalled sessions.
    pub fn maintain_sessions(&mut self) {
        let client_keys: Vec<_> = self
            .clients
            .iter()
            .filter(|(_, client)| {
                client.offline_since.is_some() || client.session.lock().is_stalled(STALL_TIMEOUT)
            })
            .map(|(client_key, _)| *client_key)
            .collect();
        for client_key in client_keys {
            self.maintain_session(client_key);
        }
        self.evict_offline_sessions();
    }

    fn evict_offline_sessions(&mut self) {
        let mut offline_clients: Vec<_> = self
            .clients
            .iter()
            .filter_map(|(client_key, client)| Some((client.offline_since?, *client_key)))
            .collect();
        offline_clients.sort_unstable();
        let mut total_bytes = 0;
        for (newer_count, (_, client_key)) in offline_clients.into_iter().rev().enumerate() {
            total_bytes += self.clients[&client_key].session.lock().size_bytes();
            if newer_count >= MAX_OFFLINE_SESSIONS || total_bytes > MAX_OFFLINE_BYTES {
                self.metrics.dropped_sessions.inc();
                self.remove_session(client_key);
            }
        }
    }
}
