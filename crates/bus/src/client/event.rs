//! The events that a connection delivers to its owner.

use bytes::Bytes;
use rumqttc::{AsyncClient, Publish, QoS};
use tidemill_core::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use super::error::DisconnectError;

pub enum ConnectionEvent {
    /// The client is connected and, where applicable, subscribed. It is valid until the next `Disconnected`.
    Connected(AsyncClient),
    Disconnected(DisconnectError),
    Message(Message),
}

/// An incoming PUBLISH packet. It counts against the connection's receive buffer until it is dropped.
pub struct Message {
    pub topic: String,
    pub payload: Bytes,
    /// True for a retained message that was published before the subscription.
    pub is_retained: bool,
    pub received_at: Timestamp,
    /// Present if the message has QoS 1.
    pub ack_handle: Option<AckHandle>,
    pub(super) _buffer_permit: OwnedSemaphorePermit,
}

/// Identifies a QoS 1 message for manual acknowledgement.
#[derive(Debug, Clone, Copy)]
pub struct AckHandle {
    pub packet_id: u16,
    /// The DUP flag: the broker may have delivered the message before.
    pub is_duplicate: bool,
}

impl AckHandle {
    /// Sends the PUBACK. Call this only on a persistent session, since other connections acknowledge
    /// automatically. A failure is ignored, because the broker then redelivers the message.
    pub async fn send_ack(self, client: &AsyncClient) {
        let _ = client.ack(&Publish { pkid: self.packet_id, ..Publish::new("", QoS::AtLeastOnce, "") }).await;
    }
}
