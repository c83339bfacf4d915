//! At-least-once delivery of batches over MQTT, with end-to-end acknowledgements.
//!
//! - `producer`: a source commits readings to its [`Outbox`], and an [`OutboxPublisher`] publishes each batch
//!   until a writer acknowledges it. The broker's PUBACK does not imply durability and is ignored.
//! - `consumer`: a writer calls [`run_consumer`], which acknowledges a batch only after its [`CommitSink`]
//!   has stored it.
//! - `client`: the reconnecting [`MqttConnection`] that both sides and the other services use.

mod client;
mod consumer;
mod producer;

pub use client::{
    AckHandle, ConnectionEvent, DisconnectError, DisconnectReason, Message, MqttConnection, StatusPublisher,
};
pub use consumer::{CommitGroup, CommitSink, DeletionQuery, StoreIdentity, run_consumer};
pub use producer::{
    BacklogStats, BulkProducer, LostRange, Outbox, OutboxError, OutboxLimit, OutboxLoss, OutboxPublisher,
    Priority, Readings, SourceClock, TimeSyncResponse,
};
