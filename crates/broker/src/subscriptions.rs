//! The subscribers of each filter, including `$share` groups.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    adapter::{
        FilterId,
        packet::{QoS, min_qos},
    },
    message::{Delivery, Message},
    session::Session,
};

/// A group member whose oldest pending message is older than this is skipped while another member is healthy.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// The broker's internal ID of a session. Keys start at 1 and are never reused.
pub(crate) type ClientKey = u64;

/// A session and the options of its subscription to one filter.
#[derive(Debug, Clone)]
pub(crate) struct Subscriber {
    pub session: Arc<Session>,
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub subscription_id: Option<usize>,
}

impl Subscriber {
    pub fn create_delivery(&self, message: &Arc<Message>, shared_filter: Option<Arc<str>>) -> Delivery {
        Delivery {
            message: message.clone(),
            qos: min_qos(self.qos, message.qos),
            retain: self.retain_as_published && message.retain,
            subscription_ids: Vec::from_iter(self.subscription_id),
            shared_filter,
            enqueued_at: Instant::now(),
            sequence: 0,
        }
    }
}

/// The members of a shared subscription. Each message goes to one of them.
#[derive(Default)]
pub(crate) struct ShareGroup {
    members: BTreeMap<ClientKey, Subscriber>,
    last_selected: ClientKey,
}

impl ShareGroup {
    fn iter_round_robin(&self) -> impl Iterator<Item = (&ClientKey, &Subscriber)> {
        self.members.range(self.last_selected + 1..).chain(self.members.range(..=self.last_selected))
    }

    fn find_healthy_member(&self) -> Option<(&ClientKey, &Subscriber)> {
        self.iter_round_robin().find(|(_, member)| {
            let session = member.session.lock();
            session.is_online() && !session.is_stalled(STALL_TIMEOUT)
        })
    }

    pub fn has_healthy_member(&self) -> bool {
        self.find_healthy_member().is_some()
    }

    /// Selects the next member in round-robin order. Prefers healthy members, then stalled ones, then offline
    /// ones.
    pub fn select_next_member(&mut self) -> Option<&Subscriber> {
        let find_online_member =
            || self.iter_round_robin().find(|(_, member)| member.session.lock().is_online());
        let (client_key, _) = self
            .find_healthy_member()
            .or_else(find_online_member)
            .or_else(|| self.iter_round_robin().next())?;
        self.last_selected = *client_key;
        self.members.get(&self.last_selected)
    }
}

#[derive(Default)]
pub(crate) struct FilterSubscribers {
    pub non_shared: BTreeMap<ClientKey, Subscriber>,
    /// The key is the full `$share/…` filter.
    pub share_groups: HashMap<Arc<str>, ShareGroup>,
}

#[derive(Default)]
pub(crate) struct Subscriptions(HashMap<FilterId, FilterSubscribers>);

impl Subscriptions {
    pub fn get_subscribers_mut(&mut self, filter_id: FilterId) -> Option<&mut FilterSubscribers> {
        self.0.get_mut(&filter_id)
    }

    pub fn add_subscriber(
        &mut self,
        filter_id: FilterId,
        shared_filter: Option<&str>,
        client_key: ClientKey,
        subscriber: Subscriber,
    ) {
        let subscribers = self.0.entry(filter_id).or_default();
        let members = match shared_filter {
            Some(shared_filter) => {
                &mut subscribers.share_groups.entry(shared_filter.into()).or_default().members
            }
            None => &mut subscribers.non_shared,
        };
        members.insert(client_key, subscriber);
    }

    /// Returns `true` if the filter has no subscribers left.
    pub fn remove_subscriber(
        &mut self,
        filter_id: FilterId,
        shared_filter: Option<&str>,
        client_key: ClientKey,
    ) -> bool {
        let Some(subscribers) = self.0.get_mut(&filter_id) else { return true };
        match shared_filter {
            Some(shared_filter) => subscribers
                .share_groups
                .get_mut(shared_filter)
                .and_then(|group| group.members.remove(&client_key)),
            None => subscribers.non_shared.remove(&client_key),
        };
        subscribers.share_groups.retain(|_, group| !group.members.is_empty());
        let is_unused = subscribers.non_shared.is_empty() && subscribers.share_groups.is_empty();
        if is_unused {
            self.0.remove(&filter_id);
        }
        is_unused
    }
}
