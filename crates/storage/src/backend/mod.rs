//! The operations that a database must provide, and their implementations for MongoDB and SQLite.

mod collection;
mod interface;
pub(crate) mod mongo;
mod patch;
mod placeholder;
pub(crate) mod sqlite;

pub(crate) use collection::{Collection, field};
pub use interface::DiskUsage;
pub(crate) use interface::{
    Backend, ConditionalWrite, DocumentQuery, Probe, Projection, Revision, UNLIMITED, prefix_upper_bound,
};
pub(crate) use patch::apply_patch;
pub(crate) use placeholder::Placeholder;
