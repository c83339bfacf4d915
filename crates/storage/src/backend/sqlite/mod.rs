//! The embedded backend, which stores the same documents as MongoDB in SQLite files.

mod adapter;
mod connection;
mod directory;
mod file;
mod integrity;
mod layout;
mod repair;
mod rows;
mod salvage;
mod space;

pub(crate) use adapter::SqliteBackend;
pub(crate) use connection::Access;
pub(crate) use directory::{LockMode, LockedDirectory};
#[cfg(test)]
pub(crate) use layout::StoreFile;
pub(crate) use repair::{copy_salvaged_store, find_file_damage, replace_damaged_files};
pub(crate) use space::release_reserve_if_full;
