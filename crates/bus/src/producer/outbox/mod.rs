//! A source's durable queue of batches, in an SQLite file.
//!
//! A reading is accepted when [`Outbox::commit`] returns. Its batch is deleted only when a writer has
//! acknowledged it, or when an [`OutboxLimit`] evicts it. A batch that damage destroys is recorded as an
//! [`OutboxLoss`].

mod batch;
mod batch_row;
mod clock_correction;
mod commit;
mod corrupt_batch;
mod database;
mod delivery;
mod disk_reserve;
mod error;
mod eviction;
mod gap_markers;
mod handle;
mod limit;
mod loss;
mod manifest;
mod rebuild;
mod schema;
mod sequence_set;
mod state;
#[cfg(test)]
mod tests;
mod verification;

pub(super) use batch::PendingBatch;
pub use batch::{Priority, Readings};
pub use delivery::BacklogStats;
pub use error::OutboxError;
pub use handle::Outbox;
pub use limit::OutboxLimit;
pub use loss::{LostRange, OutboxLoss};
