//! Uses rumqttd's router to find the filters that each topic matches.
//!
//! Workaround: the router of rumqttd 0.20.0 keeps a bounded log for each filter, and silently drops the
//! oldest segment when that log is full. So the router never receives a real payload, only the message's
//! index. Topics are sent in small batches, and all matches of a batch are read before the next is sent, so
//! no log can overflow.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
    sync::Once,
    thread,
};

use anyhow::Context;
use bytes::Bytes;
use rumqttd::{
    Notification, RouterConfig,
    local::{LinkBuilder, LinkRx, LinkTx},
    protocol::{
        Disconnect, DisconnectReasonCode, Filter, Packet, Publish, QoS, RetainForwardRule, Subscribe,
        SubscribeProperties,
    },
};

use crate::adapter::interner::TopicInterner;

const MAX_FILTERS: usize = 20_000;

/// Workaround: the router of rumqttd 0.20.0 never frees a filter or a topic, so it is replaced when it
/// exceeds this limit or [`MAX_CACHED_TOPIC_BYTES`].
const MAX_UNUSED_FILTERS: usize = 5000;
const MAX_CACHED_TOPIC_BYTES: usize = 32 << 20;
const TOPIC_OVERHEAD_BYTES: usize = 128;

/// A batch ends with the message that reaches this size. It always fits in a filter's log, which holds three
/// full segments and the active one.
const BATCH_BYTES: usize = 4096;
const MESSAGE_OVERHEAD_BYTES: usize = 16;
const SEGMENT_BYTES: usize = BATCH_BYTES / 2;
const SEGMENTS_PER_LOG: usize = 4;

/// The topics that mark the end of a batch. Consecutive batches alternate between them.
///
/// Workaround: rumqttd 0.20.0 does not signal that a publish has been routed. It serves filters in the order
/// in which they received data, so the marker arrives last. A single marker's filter could still be scheduled
/// from the previous batch, and would then be served first.
const END_MARKER_TOPICS: [&str; 2] = ["end/0", "end/1"];

pub(crate) type FilterId = usize;

#[derive(Debug, thiserror::Error)]
#[error("the broker's router thread has terminated")]
struct RouterTerminated;

pub(crate) struct Router {
    thread: RouterThread,
    interner: TopicInterner,
    /// The IDs of the filters in use, by pattern.
    filter_ids: HashMap<String, FilterId>,
    last_filter_id: FilterId,
}

impl Router {
    pub fn start() -> anyhow::Result<Router> {
        Ok(Router {
            thread: RouterThread::start()?,
            interner: TopicInterner::default(),
            filter_ids: HashMap::new(),
            last_filter_id: 0,
        })
    }

    pub fn get_filter_id(&self, pattern: &str) -> Option<FilterId> {
        self.filter_ids.get(pattern).copied()
    }

    /// Returns the ID under which [`Router::match_topics`] reports the matches of `pattern`, or `None` if
    /// `pattern` is new and [`MAX_FILTERS`] are in use.
    pub fn add_filter(&mut self, pattern: &str) -> Option<FilterId> {
        if self.filter_ids.contains_key(pattern) || self.filter_ids.len() == MAX_FILTERS {
            return self.get_filter_id(pattern);
        }
        self.interner.add_filter(pattern);
        let encoded_filter = self.interner.encode_topic(pattern);
        let filter_id = self.thread.subscriptions.get(&encoded_filter).copied().unwrap_or_else(|| {
            self.last_filter_id += 1;
            self.thread.queue_subscribe(encoded_filter, self.last_filter_id);
            self.last_filter_id
        });
        self.filter_ids.insert(pattern.to_owned(), filter_id);
        Some(filter_id)
    }

    /// Releases `pattern`. [`Router::match_topics`] may still report its ID, and a later filter may reuse the
    /// ID.
    pub fn remove_filter(&mut self, pattern: &str) {
        if self.filter_ids.remove(pattern).is_some() {
            self.interner.remove_filter(pattern);
        }
    }

    /// Returns every match as `(index in topics, filter ID)`, in ascending order.
    pub async fn match_topics(
        &mut self,
        topics: impl Iterator<Item = &str>,
    ) -> anyhow::Result<Vec<(u32, FilterId)>> {
        let unused_filter_count = self.thread.subscriptions.len() - self.filter_ids.len();
        if unused_filter_count > MAX_UNUSED_FILTERS || self.thread.cached_topic_bytes > MAX_CACHED_TOPIC_BYTES
        {
            self.replace_thread()?;
        }
        let mut matches = Vec::new();
        let mut batch_bytes = 0;
        for (index, topic) in (0_u32..).zip(topics) {
            if batch_bytes >= BATCH_BYTES {
                self.thread.flush_batch(&mut matches).await?;
                batch_bytes = 0;
            }
            let encoded_topic = self.interner.encode_topic(topic);
            batch_bytes += encoded_topic.len() + MESSAGE_OVERHEAD_BYTES;
            self.thread.queue_publish(encoded_topic, index);
        }
        self.thread.flush_batch(&mut matches).await?;
        matches.sort_unstable();
        Ok(matches)
    }

    fn replace_thread(&mut self) -> anyhow::Result<()> {
        std::mem::replace(&mut self.thread, RouterThread::start()?).terminate();
        for (pattern, filter_id) in &self.filter_ids {
            self.thread.queue_subscribe(self.interner.encode_topic(pattern), *filter_id);
        }
        Ok(())
    }
}

/// The link to a running rumqttd router, and an estimate of the memory that the router holds.
struct RouterThread {
    sender: LinkTx,
    receiver: LinkRx,
    batch_count: usize,
    /// All subscriptions that this router has received, used or not, by encoded filter.
    subscriptions: HashMap<String, FilterId>,
    cached_topic_hashes: HashSet<u64>,
    cached_topic_bytes: usize,
}

impl RouterThread {
    fn start() -> anyhow::Result<RouterThread> {
        let config = RouterConfig {
            max_connections: 1,
            max_outgoing_packet_count: BATCH_BYTES as u64,
            max_segment_size: SEGMENT_BYTES,
            max_segment_count: SEGMENTS_PER_LOG,
            ..RouterConfig::default()
        };
        let (mut sender, mut receiver, _connack) =
            LinkBuilder::new("dispatcher", rumqttd::Router::new(0, config).spawn())
                .build()
                .context(RouterTerminated)?;
        // Workaround: rumqttd 0.20.0 schedules a new subscription even without data. Waiting for each SUBACK
        // ensures that the markers' filters are idle before the first batch, and so are served last.
        for marker_topic in END_MARKER_TOPICS {
            sender.subscribe(marker_topic).context(RouterTerminated)?;
            while receiver.recv().context(RouterTerminated)?.is_none() {}
        }
        Ok(RouterThread {
            sender,
            receiver,
            batch_count: 0,
            subscriptions: HashMap::new(),
            cached_topic_hashes: HashSet::new(),
            cached_topic_bytes: 0,
        })
    }

    /// Ends the thread, and returns the receiver so that a test can observe the termination.
    ///
    /// Workaround: rumqttd 0.20.0 has no API to stop a router. Its scheduler panics when a disconnected link
    /// reports that it is ready, and unwinding frees the router's memory. A test fails if this panic no
    /// longer occurs.
    fn terminate(mut self) -> LinkRx {
        suppress_scheduler_panic_message();
        let disconnect = Disconnect { reason_code: DisconnectReasonCode::NormalDisconnection };
        self.sender.buffer().push_back(Packet::Disconnect(disconnect, None));
        // The publish makes the router read the buffered DISCONNECT.
        let _ = self.sender.publish("", "");
        let _ = self.receiver.ready();
        self.receiver
    }

    /// Buffers a subscription, which the router applies before the next batch.
    fn queue_subscribe(&mut self, encoded_filter: String, filter_id: FilterId) {
        let filter = Filter {
            path: encoded_filter.clone(),
            qos: QoS::AtMostOnce,
            nolocal: false,
            preserve_retain: false,
            retain_forward_rule: RetainForwardRule::Never,
        };
        let properties = SubscribeProperties { id: Some(filter_id), user_properties: Vec::new() };
        let subscribe = Subscribe { pkid: 0, filters: vec![filter] };
        self.sender.buffer().push_back(Packet::Subscribe(subscribe, Some(properties)));
        self.subscriptions.insert(encoded_filter, filter_id);
    }

    fn queue_publish(&mut self, encoded_topic: String, index: u32) {
        if self.cached_topic_hashes.insert(self.cached_topic_hashes.hasher().hash_one(&encoded_topic)) {
            self.cached_topic_bytes += encoded_topic.len() + TOPIC_OVERHEAD_BYTES;
        }
        let publish =
            Publish::new(Bytes::from(encoded_topic), Bytes::copy_from_slice(&index.to_le_bytes()), false);
        self.sender.buffer().push_back(Packet::Publish(publish, None));
    }

    /// Sends the buffered packets and an end marker, and appends to `matches` until the marker returns.
    async fn flush_batch(&mut self, matches: &mut Vec<(u32, FilterId)>) -> anyhow::Result<()> {
        self.batch_count += 1;
        self.sender.publish(END_MARKER_TOPICS[self.batch_count % 2], "end").context(RouterTerminated)?;
        loop {
            match self.receiver.next().await.context(RouterTerminated)? {
                Some(Notification::Forward(forward)) => {
                    // Only the end markers' subscriptions have no subscription ID, and therefore no
                    // properties.
                    let Some(properties) = forward.properties else { return Ok(()) };
                    let index = u32::from_le_bytes(forward.publish.payload[..].try_into()?);
                    matches.extend(
                        properties.subscription_identifiers.into_iter().map(|filter_id| (index, filter_id)),
                    );
                }
                Some(Notification::Unschedule) => self.receiver.wake().await.context(RouterTerminated)?,
                _ => {}
            }
        }
    }
}

/// Installs a panic hook that omits the message of the panic that [`RouterThread::terminate`] causes. The
/// file and thread names are those of rumqttd 0.20.0.
fn suppress_scheduler_panic_message() {
    static INSTALL_PANIC_HOOK: Once = Once::new();
    INSTALL_PANIC_HOOK.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic_info| {
            let is_in_scheduler = panic_info
                .location()
                .is_some_and(|location| location.file().ends_with("router/scheduler.rs"));
            if !(is_in_scheduler && thread::current().name() == Some("router-0")) {
                previous_hook(panic_info);
            }
        }));
    });
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, time::Duration};

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::adapter::matching::matches_filter;

    fn generate_topic(rng: &mut StdRng) -> String {
        match rng.random_range(0..500) {
            0 => format!("$x{}", "/deep".repeat(9000)),
            _ => format!("é{}/{}", rng.random_range(0..150), rng.random_range(0..9)),
        }
    }

    #[tokio::test]
    async fn every_match_is_reported_once_while_filters_are_added_and_removed() {
        let mut router = Router::start().unwrap();
        let mut rng = StdRng::seed_from_u64(1);
        let mut active_filters = BTreeMap::new();
        for iteration in 0..300 {
            let wildcard_pattern = ["#", "+/#", "$x/#", "+/+/"][iteration % 4].to_owned();
            for pattern in
                [format!("é{}/+", iteration % 150), format!("+/{}", iteration % 7), wildcard_pattern]
            {
                active_filters.insert(router.add_filter(&pattern).unwrap(), pattern);
            }
            for (_, pattern) in active_filters.extract_if(.., |_, _| rng.random_ratio(1, 40)) {
                router.remove_filter(&pattern);
            }
            let topic_count = if iteration % 10 == 0 { 700 } else { rng.random_range(0..70) };
            let topics: Vec<String> = (0..topic_count).map(|_| generate_topic(&mut rng)).collect();
            let mut expected = Vec::new();
            for (index, topic) in (0..).zip(&topics) {
                let matching_filters =
                    active_filters.iter().filter(|(_, pattern)| matches_filter(topic, pattern));
                expected.extend(matching_filters.map(|(filter_id, _)| (index, *filter_id)));
            }
            let mut actual = router.match_topics(topics.iter().map(String::as_str)).await.unwrap();
            actual.retain(|(_, filter_id)| active_filters.contains_key(filter_id));
            assert_eq!(actual, expected, "iteration {iteration}");
        }
    }

    #[test]
    fn only_filters_in_use_count_towards_the_limit() {
        let mut router = Router::start().unwrap();
        for request_id in 0..2 * MAX_FILTERS {
            assert_eq!(router.add_filter(&format!("reply/{request_id}")), Some(1));
            router.remove_filter(&format!("reply/{request_id}"));
        }
        let accepted_count = (0..2 * MAX_FILTERS)
            .map_while(|request_id| router.add_filter(&format!("reply/{request_id}")))
            .count();
        assert_eq!(accepted_count, MAX_FILTERS);
    }

    #[tokio::test]
    async fn router_with_too_many_unused_filters_is_replaced_and_its_thread_terminates() {
        let mut router = Router::start().unwrap();
        let active_filter_id = router.add_filter("active/+").unwrap();
        for wildcard_mask in 0..=MAX_UNUSED_FILTERS {
            let pattern = format!("{wildcard_mask:013b}").replace('0', "a/").replace('1', "+/");
            router.add_filter(&pattern);
            router.remove_filter(&pattern);
        }
        assert_eq!(
            router.match_topics(["other", "active/x"].into_iter()).await.unwrap(),
            [(1, active_filter_id)]
        );
        assert_eq!(router.thread.subscriptions.len(), 1);

        // `ready` fails only after the router's thread has terminated.
        let receiver = router.thread.terminate();
        let termination = async {
            while receiver.ready().is_ok() {
                tokio::task::yield_now().await
            }
        };
        tokio::time::timeout(Duration::from_mins(1), termination).await.unwrap();
    }

    #[tokio::test]
    async fn terminated_router_returns_an_error_instead_of_blocking() {
        let mut router = Router::start().unwrap();
        // rumqttd 0.20.0 panics on this topic, which bypasses the interner.
        router.thread.sender.publish("état/x", "").unwrap();
        assert!(router.match_topics(std::iter::empty()).await.unwrap_err().is::<RouterTerminated>());
    }
}
