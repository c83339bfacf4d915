//! Deleting, renaming and downsampling.
//!
//! Each is a [mutation](tidemill_core::mutations) of a series' catalog entry, and takes effect as soon as
//! it is stored. If the purge that follows is interrupted, any process can complete it.

mod downsample;
mod mutator;
mod rename;
mod rollups;
mod timing;

pub use mutator::Mutator;
pub use rename::RenameError;
