//! The column values that both files use.

use std::sync::Arc;

use bytes::BytesMut;
use rusqlite::types::Value;
use serde::{Serialize, de::DeserializeOwned};
use tidemill_core::Timestamp;
use tokio::time::Instant;

use crate::{
    adapter::{ProtocolVersion, decode_stored_publish},
    expiry_clock::ExpiryClock,
    message::{Delivery, Message},
};

pub(super) fn encode_json(value: &impl Serialize) -> Value {
    Value::Text(serde_json::to_string(value).expect("the broker's records serialize to JSON"))
}

pub(super) fn decode_json<T: DeserializeOwned>(value: &Value) -> Option<T> {
    let Value::Text(json) = value else { return None };
    serde_json::from_str(json).ok()
}

/// Returns a row of `key`, the message as an MQTT 5 PUBLISH packet with packet ID 1, and its expiry time.
pub(super) fn encode_message_row(key: Value, message: &Arc<Message>, clock: &ExpiryClock) -> [Value; 3] {
    let delivery = Delivery {
        message: message.clone(),
        qos: message.qos,
        retain: message.retain,
        subscription_ids: Vec::new(),
        shared_filter: None,
        enqueued_at: Instant::now(),
        sequence: 0,
    };
    let mut packet = BytesMut::new();
    delivery.encode_publish(ProtocolVersion::V5, 1, false, clock, &mut packet);
    [key, Value::Blob(packet.into()), message.expires_at.map(Timestamp::as_millis).into()]
}

pub(super) fn decode_message_row(row: &[Value]) -> Option<Message> {
    let [_, Value::Blob(packet), expires] = row else { return None };
    let (publish, properties) = decode_stored_publish(packet).ok()?;
    let topic = String::from_utf8(publish.topic.into()).ok()?;
    Some(Message {
        expires_at: if let Value::Integer(time_ms) = expires {
            Some(Timestamp::from_millis(*time_ms))
        } else {
            None
        },
        ..Message::new(topic, publish.payload, publish.qos, publish.retain, properties)
    })
}
