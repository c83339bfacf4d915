//! Test doubles that replace the broker. None of them opens a socket.

use std::sync::Arc;

use bytes::Bytes;
use rumqttc::{AsyncClient, EventLoop, MqttOptions, Publish, Request};
use tidemill_core::Timestamp;
use tidemill_service::address::BrokerUrl;
use tokio::sync::{Semaphore, mpsc, watch};

use super::{
    connection::MqttConnection,
    event::{ConnectionEvent, Message},
};

/// Records what a client publishes. The event loop is never polled, so it never connects.
pub(crate) struct PublishRecorder(EventLoop);

impl PublishRecorder {
    pub fn new() -> (PublishRecorder, AsyncClient) {
        let (client, event_loop) = AsyncClient::new(MqttOptions::new("test", "unused.invalid", 1883), 1000);
        (PublishRecorder(event_loop), client)
    }

    /// Returns the packets that were published since the previous call.
    pub fn take_publishes(&mut self) -> Vec<Publish> {
        // Moves the queued requests to `pending`.
        self.0.clean();
        let requests = self.0.pending.drain(..);
        requests
            .filter_map(|request| if let Request::Publish(publish) = request { Some(publish) } else { None })
            .collect()
    }
}

/// Returns a connection that yields the events that the test sends.
pub(crate) fn create_mock_connection() -> (MqttConnection, mpsc::UnboundedSender<ConnectionEvent>) {
    let (sender, events) = mpsc::unbounded_channel();
    let connection = MqttConnection {
        events,
        event_loop_task: tokio::spawn(async {}),
        broker: BrokerUrl::default(),
        puback_count: watch::channel(0).1,
    };
    (connection, sender)
}

pub(crate) fn build_message(topic: &str, payload: impl Into<Bytes>) -> Message {
    Message {
        topic: topic.to_owned(),
        payload: payload.into(),
        is_retained: false,
        received_at: Timestamp::UNIX_EPOCH,
        ack_handle: None,
        _buffer_permit: Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap(),
    }
}
