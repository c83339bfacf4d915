//! Saves the persistent sessions, and restores them at startup.

use std::{mem::take, sync::Arc, time::Duration};

use crate::{
    access::{Permissions, format_session_namespace},
    adapter::packet::{RetainForwardRule, SubscribeFilter, decode_qos},
    dispatcher::state::{BrokerState, Client},
    persistence::{
        SavedSession, SessionChange, SessionRecord, Tables, decode_sessions, write_session_changes,
    },
    subscriptions::ClientKey,
    topics::TopicFilter,
};

impl BrokerState {
    /// Starts writing the changes of all persistent sessions. The previous write must have ended.
    pub fn start_session_write(&mut self) {
        let is_complete = self.session_flusher.needs_complete_state();
        let mut removed_keys = take(&mut self.removed_session_keys);
        let mut changes = Vec::new();
        for (client_key, client) in &mut self.clients {
            if client.session_expiry.is_zero() {
                if take(&mut client.is_saved) {
                    client.session.lock().mark_unsaved();
                    removed_keys.push(*client_key);
                }
                continue;
            }
            let is_new = is_complete || !client.is_saved;
            client.is_saved = true;
            let record = (take(&mut client.is_record_changed) || is_new).then(|| SessionRecord {
                client_id: client.client_id.clone(),
                owner: client.owner.as_ref().map(|owner| owner.name.clone()),
                expiry_seconds: client.session_expiry.as_secs(),
                offline_since: client.offline_since,
                subscriptions: client.filters.clone(),
            });
            let queue = client.session.lock().take_changes(is_new);
            if record.is_some() || !queue.is_empty() {
                changes.push(SessionChange { client_key: *client_key, record, queue });
            }
        }
        if is_complete || !removed_keys.is_empty() || !changes.is_empty() {
            self.session_flusher.start_write(move |connection, clock| {
                write_session_changes(connection, &removed_keys, &changes, clock)
            });
        }
    }

    /// Must be called before any client connects.
    pub fn restore_sessions(&mut self, tables: Tables) {
        let (sessions, has_orphaned_rows) = decode_sessions(tables);
        if has_orphaned_rows {
            self.session_flusher.request_complete_write();
        }
        for (client_key, session) in sessions {
            self.last_client_key = client_key;
            self.metrics.dropped_messages.inc_by(session.lost_delivery_count);
            if self.restore_session(client_key, session).is_none() {
                self.metrics.dropped_sessions.inc();
                self.removed_session_keys.push(client_key);
            }
        }
        self.maintain_sessions();
    }

    /// Returns `None` if the session's record is lost, or if its owner's account was removed or changed.
    fn restore_session(&mut self, client_key: ClientKey, saved: SavedSession) -> Option<()> {
        let record = saved.record.filter(|record| !self.keys_by_client_id.contains_key(&record.client_id))?;
        let owner = match &record.owner {
            Some(name) => Some(self.users.find_user(name)?),
            None => None,
        };
        record.client_id.starts_with(&format_session_namespace(owner.as_ref())).then_some(())?;
        let permissions = owner.as_ref().map_or(Permissions::Unrestricted, Permissions::from_login);
        let client = Client {
            client_id: record.client_id.clone(),
            owner: owner.map(Arc::new),
            session_expiry: Duration::from_secs(record.expiry_seconds),
            offline_since: Some(record.offline_since.unwrap_or_else(|| self.clock.now())),
            is_saved: true,
            is_record_changed: true,
            ..Client::default()
        };
        client.session.lock().restore_queue(saved.progress, saved.deliveries);
        self.keys_by_client_id.insert(record.client_id, client_key);
        self.clients.insert(client_key, client);
        for (path, options) in record.subscriptions {
            if TopicFilter::parse(&path).is_some_and(|filter| permissions.can_subscribe(filter))
                && let Some(qos) = decode_qos(options.qos)
            {
                let request = SubscribeFilter {
                    path,
                    qos,
                    nolocal: options.no_local,
                    preserve_retain: options.retain_as_published,
                    retain_forward_rule: RetainForwardRule::Never,
                };
                self.add_subscription(client_key, &request, options.subscription_id);
            }
        }
        Some(())
    }
}
