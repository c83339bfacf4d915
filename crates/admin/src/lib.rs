//! The single entry point for administrative operations on stored history and on the series policy.
//!
//! [`Admin::execute`] applies an [`Operation`] on behalf of an [`Actor`], and logs each mutation with that actor.
//! An operation that a user may have to confirm is built by a `plan_…` method, which validates it and lists
//! the affected series without changing anything.
//!
//! Deletions, renames and downsampling are recorded as [mutations](tidemill_core::mutations) in the catalog,
//! so they are safe during compaction and retransmission. A stream-writer completes any that is interrupted.

mod actor;
mod copy;
mod delete;
mod error;
mod executor;
mod ownership;
mod policy;
mod rejects;
mod rename;
mod repair;
mod retention;
#[cfg(test)]
mod tests;

pub use actor::Actor;
pub use copy::{Backup, EMBEDDED_STORE_DIRECTORY, EmbeddedStorePath, Migrate, Restore};
pub use delete::{Delete, DeleteResult, DeleteTarget};
pub use error::AdminError;
pub use executor::{Admin, Operation};
pub use ownership::{ChangeOwnership, OwnershipChange};
pub use policy::{PolicyFile, StorePolicy};
pub use rejects::{DiscardRejects, RejectConverter, RetryRejects, RetryResult};
pub use rename::{CompleteRename, Rename, SeriesRename};
pub use repair::Repair;
pub use retention::{ApplyRetention, ConfirmClock, Downsample};
