//! Invalidations record which view documents may be out of date.
//!
//! Like journal entries they are immutable. An operation that changes samples adds one before it
//! completes, and a view refresh deletes exactly those that it read.

mod queue;
mod triggers;

pub use queue::{InvalidatedRange, Invalidation, RefreshJob};
pub(crate) use queue::{InvalidationBatch, add_invalidations, list_jobs, read_invalidations};
pub(crate) use triggers::{
    invalidate_compacted_ranges, invalidate_history, invalidate_purged_ranges, schedule_backfill,
};
