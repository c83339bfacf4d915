//! The catalog, the journal and compaction, on MongoDB or on SQLite.
//!
//! [`Storage`] opens a store and creates narrow handles: [`Appender`], [`Reader`], [`Compactor`],
//! [`Mutator`] and a few smaller ones. Both backends hold the same documents behind one private trait, and
//! no operation needs a transaction. Three rules keep every acknowledged record visible exactly once:
//!
//! 1. The catalog lists a series' partition before the journal receives its records.
//! 2. A compaction durably rewrites every document that it relies on, each only if its revision is
//!    unchanged, and only then deletes the journal entries that it read.
//! 3. A reader reads the catalog, then the journal, then the documents, and takes their union.
//!
//! Deleting, renaming and downsampling are [mutations](tidemill_core::mutations) of a series' catalog
//! entry. An operation that relied on an entry reads it again at its end, and restarts or fails if the
//! entry was mutated meanwhile.

mod alert_state;
mod backend;
mod backup;
mod bson_time;
mod catalog;
mod checksum;
mod clock;
mod compaction;
mod damage;
mod database;
mod diagnostics;
mod document;
mod error;
mod history;
mod ingest;
mod invalidation;
mod journal;
mod kept;
mod lease;
mod metadata;
mod migration;
mod mutation;
mod ownership;
mod partition;
mod purge;
mod read;
mod rejection;
mod responsiveness;
mod storage;
#[cfg(any(test, feature = "test-util"))]
pub mod test_util;
#[cfg(test)]
mod tests;
mod validation;
mod views;

pub use alert_state::AlertStateStore;
pub use backend::{
    DiskUsage,
    mongo::{create_mongodb_users, validate_mongodb_uri},
};
pub use backup::{Backup, CopyResult, CopyStats};
pub use bson_time::{from_bson_time, to_bson_time};
pub use catalog::{Catalog, SeriesMetadata};
pub use clock::{ClockReading, SourceSkew, StoreClock};
pub use compaction::{CompactionStats, Compactor, DEFAULT_BUCKET_SIZE};
pub use damage::{
    check::{CheckResult, Checker},
    loss::Loss,
    report::{Damage, DamageLog, DamagedRange},
};
pub use diagnostics::Diagnostics;
pub use error::StorageError;
pub use history::block::BlockMetadata;
pub use ingest::{AppendOutcome, Appender, RejectedColumn, SourceBatch, clamp_accepted_at};
pub use invalidation::{InvalidatedRange, Invalidation, RefreshJob};
pub use kept::{Evictions, KeptDocument, KeptRejects, MAX_KEPT_BYTES};
pub use lease::{Lease, Leases, MAINTENANCE_LEASE, PartitionState};
pub use mutation::{Mutator, RenameError};
pub use ownership::{DeviceGrants, Ownership};
pub use partition::PartitionId;
pub use read::{PendingSnapshot, PointScan, Reader, ResolvedScan, ScanItem, SeriesSnapshot};
pub use rejection::Rejection;
pub use responsiveness::ResponsivenessProbe;
pub use storage::{SalvageMode, Storage};
pub use views::{
    Refresh, RefreshConflicts, SeriesRewriteRequest, ViewDocument, ViewRewrite, ViewStore,
    encode_view_document, format_view_key,
};
