//! The writer's side of the delivery protocol: receive, store, and only then acknowledge.

mod claim;
mod commit;
mod deletions;
mod election;
mod pipeline;

pub use commit::{CommitGroup, CommitSink};
pub use deletions::DeletionQuery;
pub use election::StoreIdentity;
pub use pipeline::run_consumer;
