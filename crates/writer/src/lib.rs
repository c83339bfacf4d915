//! What the stream-writer and the bucket-writer share: the ingest loop, which appends batches to the journal,
//! and the scheduler, which decides when a partition of the journal is compacted.
//!
//! A writer has no state outside the store, so any number of replicas can run, start and crash at any time.

mod backlog;
mod clock_monitor;
mod deletions;
mod ingester;
mod scheduler;
mod service;
mod source_skews;
mod store_id;
#[cfg(test)]
mod tests;

pub use service::{Settings, start};
