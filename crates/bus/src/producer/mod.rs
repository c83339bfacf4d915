//! The source's side of the delivery protocol: commit to the outbox, and publish until acknowledged.

mod bulk;
mod metrics;
mod outbox;
mod publisher;
mod send_window;
mod time_sync;

pub use bulk::BulkProducer;
pub use outbox::{BacklogStats, LostRange, Outbox, OutboxError, OutboxLimit, OutboxLoss, Priority, Readings};
pub use publisher::OutboxPublisher;
pub use time_sync::{SourceClock, TimeSyncResponse};
