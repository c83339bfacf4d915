//! The stream-writer service: ingests samples, and compacts them into compressed blocks. It also runs the
//! store's background work: refreshing the materialized views, purging tombstones, and applying retention.

mod maintenance;
mod service;
mod view_refresh;

pub use service::{Settings, start};
