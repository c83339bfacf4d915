//! Physically removes from the documents what mutations have already removed from their series.
//!
//! Any process may purge at any time, and may be interrupted. Renamed records are stored in the target
//! series before they are removed from the old document.

mod renames;
mod tombstones;

pub(crate) use renames::append_to_rename_targets;
pub(crate) use tombstones::{purge_next_page, purge_tombstones};
