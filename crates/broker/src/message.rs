//! A published message, and its delivery to one session.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use bytes::{Bytes, BytesMut};
use tidemill_core::{Publisher, SECOND, Timestamp};
use tidemill_wire::{can_be_batch, prepend_login};
use tokio::time::Instant;

use crate::{
    adapter::{
        ProtocolVersion,
        packet::{PublishPacket, PublishProperties, QoS},
    },
    expiry_clock::ExpiryClock,
    hook::HookMessage,
};

/// A message that would exceed this total is delivered but not retained.
pub(crate) const MAX_RETAINED_BYTES: usize = 128 << 20;

const BATCH_TOPIC_PREFIX: &str = "tidemill/v1/";

/// The size of the two `String` headers of a user property.
const USER_PROPERTY_OVERHEAD_BYTES: usize = 48;

static LAST_MESSAGE_ID: AtomicI64 = AtomicI64::new(0);

/// A published message. All its recipients share one instance.
#[derive(Debug, Clone)]
pub(crate) struct Message {
    /// The key in the file of sessions.
    pub id: i64,
    pub topic: String,
    pub payload: Bytes,
    pub qos: QoS,
    pub retain: bool,
    pub properties: Option<Box<PublishProperties>>,
    /// The end of the MQTT 5 message expiry interval, set by [`Message::start_expiry_interval`].
    pub expires_at: Option<Timestamp>,
    /// Set by [`Message::set_publisher`].
    pub publisher: Option<Arc<Publisher>>,
}

impl Message {
    pub fn new(
        topic: String,
        payload: Bytes,
        qos: QoS,
        retain: bool,
        properties: Option<PublishProperties>,
    ) -> Message {
        Message {
            id: LAST_MESSAGE_ID.fetch_add(1, Ordering::Relaxed) + 1,
            topic,
            payload,
            qos,
            retain,
            properties: properties.map(Box::new),
            expires_at: None,
            publisher: None,
        }
    }

    /// Assigns the ID under which the message was saved. No later message gets that ID.
    pub fn with_saved_id(self, id: i64) -> Message {
        LAST_MESSAGE_ID.fetch_max(id, Ordering::Relaxed);
        Message { id, ..self }
    }

    /// Records the edge or device login that published the message. A batch also gets it as a prefix of its
    /// payload, from which the writers read it.
    pub fn set_publisher(&mut self, publisher: Option<Arc<Publisher>>) {
        // Any other payload stays as it is. An empty one, for example, clears a retained message.
        if let Some(publisher) = &publisher
            && self.topic.starts_with(BATCH_TOPIC_PREFIX)
            && can_be_batch(&self.payload)
        {
            self.payload = prepend_login(&self.payload, publisher).into();
        }
        self.publisher = publisher;
    }

    pub fn to_hook_message(&self) -> HookMessage {
        HookMessage {
            topic: self.topic.clone(),
            payload: self.payload.clone(),
            publisher: self.publisher.clone(),
            receipt_key: None,
            is_duplicate: false,
        }
    }

    /// Must be called when the message is published, which for a will is later than its creation.
    pub fn start_expiry_interval(&mut self, clock: &ExpiryClock) {
        let interval = self.properties.as_ref().and_then(|properties| properties.message_expiry_interval);
        self.expires_at = interval.map(|seconds| clock.now() + i64::from(seconds) * SECOND);
    }

    pub fn is_expired(&self, clock: &ExpiryClock) -> bool {
        self.expires_at.is_some_and(|expires_at| expires_at <= clock.now())
    }

    /// The approximate memory usage of the message.
    pub fn size_bytes(&self) -> usize {
        let property_bytes = self.properties.as_ref().map_or(0, |properties| {
            let string_sizes =
                [&properties.response_topic, &properties.content_type].into_iter().flatten().map(String::len);
            let user_property_sizes = properties
                .user_properties
                .iter()
                .map(|(name, value)| name.len() + value.len() + USER_PROPERTY_OVERHEAD_BYTES);
            string_sizes
                .chain(user_property_sizes)
                .chain(properties.correlation_data.iter().map(Bytes::len))
                .sum()
        });
        size_of::<Message>() + self.topic.len() + self.payload.len() + property_bytes
    }
}

/// A message that is queued or in flight for one session, with the options of the matching subscriptions.
#[derive(Debug, Clone)]
pub(crate) struct Delivery {
    pub message: Arc<Message>,
    pub qos: QoS,
    pub retain: bool,
    pub subscription_ids: Vec<usize>,
    /// The full `$share/…` filter, if the delivery may be reassigned to another member of that group.
    pub shared_filter: Option<Arc<str>>,
    pub enqueued_at: Instant,
    /// The position among the session's deliveries, from 1. The session assigns it.
    pub sequence: u64,
}

impl Delivery {
    /// Appends the PUBLISH packet to `output`. Its message expiry interval is the remaining time, rounded up
    /// to at least one second.
    pub fn encode_publish(
        &self,
        version: ProtocolVersion,
        packet_id: u16,
        is_duplicate: bool,
        clock: &ExpiryClock,
        output: &mut BytesMut,
    ) {
        let message = &self.message;
        let publish = PublishPacket {
            topic: Bytes::copy_from_slice(message.topic.as_bytes()),
            payload: message.payload.clone(),
            qos: self.qos,
            retain: self.retain,
            is_duplicate,
            packet_id,
        };
        let build_properties = || {
            (message.properties.is_some() || !self.subscription_ids.is_empty()).then(|| PublishProperties {
                subscription_identifiers: self.subscription_ids.clone(),
                message_expiry_interval: message
                    .expires_at
                    .map(|expires_at| ((expires_at - clock.now()).max(1) as u64).div_ceil(1000) as u32),
                ..message.properties.as_deref().cloned().unwrap_or_default()
            })
        };
        version.encode_publish(publish, build_properties, output);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidemill_core::DAY;
    use tidemill_runtime::Clock;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn message_expires_at_the_end_of_its_interval_despite_a_clock_step() {
        let wall_clock = Clock::simulated(Timestamp::from_millis(1_800_000_000_000));
        let clock = ExpiryClock::resume(wall_clock.clone(), None);
        let properties =
            PublishProperties { message_expiry_interval: Some(10), ..PublishProperties::default() };
        let mut message = Message::new("a".to_owned(), "1".into(), QoS::AtMostOnce, false, Some(properties));
        message.start_expiry_interval(&clock);
        wall_clock.step(DAY);
        tokio::time::advance(Duration::from_millis(9999)).await;
        assert!(!message.is_expired(&clock));
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(message.is_expired(&clock));
    }
}
