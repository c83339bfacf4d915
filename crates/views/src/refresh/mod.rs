//! Keeps the materialized documents current by processing the invalidations that compaction and purging store.

pub(crate) mod confirmation;
mod job;
mod pending;
mod plan;
mod refresher;

pub use refresher::{RefreshStatistic, ViewRefresher};
