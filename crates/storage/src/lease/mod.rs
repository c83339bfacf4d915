//! Leases, which distribute background work over processes.
//!
//! No stored data depends on a lease, but notifications do: they cannot be recalled. A lease names its owner,
//! who renews it during long work, and expires by monotonic time, so no wall clock affects it.

mod document;
mod handle;
mod holder;

pub use document::PartitionState;
pub use handle::{Lease, Leases, MAINTENANCE_LEASE};
