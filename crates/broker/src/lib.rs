//! The embedded MQTT 3.1.1 and 5 broker.
//!
//! Each client has a `connection` task, which sends commands to the single `dispatcher` task. The dispatcher
//! owns the sessions, the subscriptions and the retained messages, which `persistence` saves. Packet encoding and topic matching come
//! from a third-party MQTT library, which only the `adapter` module uses directly.
//!
//! A [`PublishHook`] can persist messages before the broker acknowledges them.

mod access;
mod adapter;
mod connection;
mod dispatcher;
mod expiry_clock;
mod hook;
mod live;
mod message;
mod persistence;
mod retained;
mod server;
mod session;
mod subscriptions;
#[cfg(test)]
mod tests;
mod topics;

pub use access::is_device_filter;
pub use hook::{HookMessage, PublishHook};
pub use server::{Acceptor, Broker, start};
