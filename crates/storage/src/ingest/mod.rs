//! The write path: registers series in the catalog, and appends their records to the journal.

mod appender;
pub(crate) mod registration;
mod rejects;
mod route_cache;

pub use appender::{AppendOutcome, Appender, SourceBatch, clamp_accepted_at};
pub use rejects::RejectedColumn;
