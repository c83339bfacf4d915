//! The documents that hold compacted records: blocks of samples, buckets of events and minute rollups.

pub(crate) mod block;
pub(crate) mod bucket;
mod purgeable;
pub(crate) mod rollup;
pub(crate) mod rollup_chain;

pub(crate) use purgeable::{PendingRenames, PurgeableDocument};
