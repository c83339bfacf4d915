//! Keeps rejected messages and readings in full, within a bound on their size, until they are retried.

mod eviction;
mod store;

pub use eviction::{Evictions, MAX_KEPT_BYTES};
pub use store::{KeptDocument, KeptRejects};
