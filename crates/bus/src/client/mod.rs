//! An MQTT client that reconnects, resubscribes and publishes its service's status.

mod connection;
mod error;
mod event;
mod event_loop;
mod retain_flag;
mod status;
mod subscription;
#[cfg(test)]
pub(crate) mod testing;

pub use connection::MqttConnection;
pub use error::{DisconnectError, DisconnectReason};
pub use event::{AckHandle, ConnectionEvent, Message};
pub use status::StatusPublisher;
pub(crate) use subscription::SubscriptionControl;
