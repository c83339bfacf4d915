//! Adds and removes subscriptions, and routes each message to the queues of the subscribed sessions.

use std::{collections::BTreeMap, mem::take, sync::Arc};

use crate::{
    adapter::{
        FilterId,
        packet::{RetainForwardRule, SubscribeFilter, SubscribeReasonCode, max_qos},
    },
    dispatcher::state::BrokerState,
    message::{Delivery, Message},
    persistence::SubscriptionOptions,
    session::Session,
    subscriptions::{ClientKey, ShareGroup, Subscriber},
    topics::{SHARE_PREFIX, TopicFilter},
};

const MAX_SUBSCRIPTIONS_PER_CLIENT: usize = 10_000;

impl BrokerState {
    /// Adds or replaces a subscription, and queues the matching retained messages.
    pub fn add_subscription(
        &mut self,
        client_key: ClientKey,
        request: &SubscribeFilter,
        subscription_id: Option<usize>,
    ) -> SubscribeReasonCode {
        let (Some(filter), Some(client)) =
            (TopicFilter::parse(&request.path), self.clients.get_mut(&client_key))
        else {
            return SubscribeReasonCode::TopicFilterInvalid;
        };
        let has_capacity = client.filters.len() < MAX_SUBSCRIPTIONS_PER_CLIENT;
        let Some(filter_id) = has_capacity.then(|| self.router.add_filter(filter.pattern)).flatten() else {
            return SubscribeReasonCode::QuotaExceeded;
        };
        let options = SubscriptionOptions {
            qos: request.qos as u8,
            no_local: request.nolocal,
            retain_as_published: request.preserve_retain,
            subscription_id,
        };
        let is_new = client.filters.insert(request.path.clone(), options).is_none();
        client.is_record_changed = true;
        let subscriber = Subscriber {
            session: client.session.clone(),
            qos: request.qos,
            no_local: request.nolocal,
            retain_as_published: request.preserve_retain,
            subscription_id,
        };
        let send_retained = match request.retain_forward_rule {
            RetainForwardRule::OnEverySubscribe => true,
            RetainForwardRule::OnNewSubscribe => is_new,
            RetainForwardRule::Never => false,
        };
        if send_retained && filter.share_group.is_none() {
            for message in self.retained.find_messages(filter) {
                let delivery = Delivery { retain: true, ..subscriber.create_delivery(message, None) };
                self.enqueue_delivery(&subscriber.session, delivery);
            }
        }
        let shared_filter = filter.share_group.map(|_| request.path.as_str());
        self.subscriptions.add_subscriber(filter_id, shared_filter, client_key, subscriber);
        self.live_filters.set_subscribed(filter.pattern, true);
        SubscribeReasonCode::Success(request.qos)
    }

    /// Returns whether the subscription existed.
    pub fn remove_subscription(&mut self, client_key: ClientKey, filter_text: &str) -> bool {
        let existed = self.clients.get_mut(&client_key).is_some_and(|client| {
            client.is_record_changed = true;
            client.filters.remove(filter_text).is_some()
        });
        if existed
            && let Some(filter) = TopicFilter::parse(filter_text)
            && let Some(filter_id) = self.router.get_filter_id(filter.pattern)
            && self.subscriptions.remove_subscriber(
                filter_id,
                filter.share_group.map(|_| filter_text),
                client_key,
            )
        {
            self.router.remove_filter(filter.pattern);
            self.live_filters.set_subscribed(filter.pattern, false);
        }
        existed
    }

    pub async fn route_pending_messages(&mut self) -> anyhow::Result<()> {
        if self.pending_messages.is_empty() {
            return Ok(());
        }
        let messages = take(&mut self.pending_messages);
        self.metrics.routed_messages.inc_by(messages.len() as u64);
        for (_, message) in messages.iter().filter(|(_, message)| message.retain) {
            self.retained.set_message(message);
        }
        let matches =
            self.router.match_topics(messages.iter().map(|(_, message)| message.topic.as_str())).await?;
        for message_matches in matches.chunk_by(|(left_index, _), (right_index, _)| left_index == right_index)
        {
            let (message_index, _) = message_matches[0];
            let (publisher_key, message) = &messages[message_index as usize];
            self.deliver_message(
                *publisher_key,
                message,
                message_matches.iter().map(|(_, filter_id)| *filter_id),
            );
        }
        Ok(())
    }

    /// Queues `message` for the subscribers of `filter_ids`. A client with overlapping non-shared
    /// subscriptions receives one copy, at the highest QoS among them.
    fn deliver_message(
        &mut self,
        publisher_key: ClientKey,
        message: &Arc<Message>,
        filter_ids: impl Iterator<Item = FilterId>,
    ) {
        let mut non_shared_deliveries: BTreeMap<ClientKey, (Arc<Session>, Delivery)> = BTreeMap::new();
        let mut shared_deliveries = Vec::new();
        for filter_id in filter_ids {
            let Some(subscribers) = self.subscriptions.get_subscribers_mut(filter_id) else { continue };
            for (client_key, subscriber) in &subscribers.non_shared {
                if subscriber.no_local && *client_key == publisher_key {
                    continue;
                }
                let delivery = subscriber.create_delivery(message, None);
                if let Some((_, merged)) = non_shared_deliveries.get_mut(client_key) {
                    merged.qos = max_qos(merged.qos, delivery.qos);
                    merged.subscription_ids.extend(delivery.subscription_ids);
                } else {
                    non_shared_deliveries.insert(*client_key, (subscriber.session.clone(), delivery));
                }
            }
            for (shared_filter, group) in &mut subscribers.share_groups {
                shared_deliveries.extend(assign_to_group_member(group, shared_filter, message));
            }
        }
        for (session, delivery) in non_shared_deliveries.into_values().chain(shared_deliveries) {
            self.enqueue_delivery(&session, delivery);
        }
    }

    /// Moves the pending `$share` deliveries of a stalled or offline client to healthy members of their
    /// groups.
    pub fn reassign_shared_deliveries(&mut self, client_key: ClientKey) {
        let Some(client) = self.clients.get(&client_key) else { return };
        let session = client.session.clone();
        let mut shared_filters: Vec<String> =
            client.filters.keys().filter(|filter| filter.starts_with(SHARE_PREFIX)).cloned().collect();
        shared_filters
            .retain(|filter| self.get_share_group(filter).is_some_and(|group| group.has_healthy_member()));
        if shared_filters.is_empty() {
            return;
        }
        let deliveries = session
            .lock()
            .take_shared_deliveries(|candidate| shared_filters.iter().any(|filter| filter == candidate));
        for Delivery { message, shared_filter, .. } in deliveries {
            if let Some(shared_filter) = shared_filter
                && let Some(group) = self.get_share_group(&shared_filter)
                && let Some((member_session, delivery)) =
                    assign_to_group_member(group, &shared_filter, &message)
            {
                self.enqueue_delivery(&member_session, delivery);
            }
        }
    }

    fn get_share_group(&mut self, shared_filter: &str) -> Option<&mut ShareGroup> {
        let filter_id = self.router.get_filter_id(TopicFilter::parse(shared_filter)?.pattern)?;
        self.subscriptions.get_subscribers_mut(filter_id)?.share_groups.get_mut(shared_filter)
    }

    fn enqueue_delivery(&self, session: &Session, delivery: Delivery) {
        if !session.lock().try_enqueue(delivery) {
            self.metrics.dropped_messages.inc();
        }
    }
}

fn assign_to_group_member(
    group: &mut ShareGroup,
    shared_filter: &Arc<str>,
    message: &Arc<Message>,
) -> Option<(Arc<Session>, Delivery)> {
    let member = group.select_next_member()?;
    Some((member.session.clone(), member.create_delivery(message, Some(shared_filter.clone()))))
}
