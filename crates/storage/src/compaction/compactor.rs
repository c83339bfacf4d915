//! The handle that compacts partitions and manages their leases.

use tidemill_core::{DurationMs, SeriesKind, Timestamp};

use super::{
    blocks::BlockCompactor,
    buckets::BucketCompactor,
    page::{CompactionStats, compact_page},
};
use crate::{
    catalog::Catalog,
    database::Database,
    error::StorageError,
    journal::has_entries,
    lease::{Lease, Leases, PartitionState},
    partition::{PartitionId, list_partitions},
};

#[derive(Clone, Copy)]
enum OutputFormat {
    Blocks,
    Buckets { bucket_size: u16 },
}

/// Compacts the journal of one series kind.
#[derive(Clone)]
pub struct Compactor {
    catalog: Catalog,
    output_format: OutputFormat,
    leases: Leases,
}

impl Compactor {
    pub(crate) fn for_blocks(database: &Database) -> Compactor {
        Compactor {
            catalog: Catalog::new(database),
            output_format: OutputFormat::Blocks,
            leases: Leases::new(database, SeriesKind::Stream),
        }
    }

    pub(crate) fn for_buckets(database: &Database, bucket_size: u16) -> Compactor {
        Compactor {
            catalog: Catalog::new(database),
            output_format: OutputFormat::Buckets { bucket_size },
            leases: Leases::new(database, SeriesKind::Event),
        }
    }

    pub fn kind(&self) -> SeriesKind {
        match self.output_format {
            OutputFormat::Blocks => SeriesKind::Stream,
            OutputFormat::Buckets { .. } => SeriesKind::Event,
        }
    }

    /// The handle of the partitions' leases.
    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Tests that the store accepts writes.
    pub async fn check_writable(&self) -> Result<(), StorageError> {
        self.leases().check_writable().await
    }

    /// Lists every partition that may hold journal entries.
    pub async fn list_partitions(&self) -> Result<Vec<(PartitionId, PartitionState)>, StorageError> {
        list_partitions(self.catalog.database(), self.kind()).await
    }

    pub async fn has_journal_entries(&self, partition: &PartitionId) -> Result<bool, StorageError> {
        has_entries(self.catalog.database(), self.kind(), partition).await
    }

    /// Compacts one page of `partition`: its oldest journal entries, up to a size limit.
    ///
    /// Any process may call this at any time, with or without
    /// the lease, and the future may be dropped at any point.
    pub async fn compact_partition(&self, partition: &PartitionId) -> Result<CompactionStats, StorageError> {
        match self.output_format {
            OutputFormat::Blocks => compact_page(&self.catalog, &BlockCompactor, partition).await,
            OutputFormat::Buckets { bucket_size } => {
                compact_page(&self.catalog, &BucketCompactor { bucket_size }, partition).await
            }
        }
    }

    /// Compacts pages until one reaches the end of `partition`.
    pub async fn compact_until_empty(&self, partition: &PartitionId) -> Result<(), StorageError> {
        while self.compact_partition(partition).await?.has_more {}
        Ok(())
    }

    /// Acquires the lease of `partition` for `duration`, if it is free and `is_due` holds for its state.
    pub async fn try_acquire_partition(
        &self,
        partition: &PartitionId,
        duration: DurationMs,
        is_due: impl Fn(&PartitionState) -> bool,
    ) -> Result<Option<Lease>, StorageError> {
        self.leases().try_acquire_if(partition.as_str(), duration, is_due).await
    }

    /// Records the progress of the compaction that began at `started_at`, and releases `lease` unless
    /// another process has acquired it since.
    pub async fn release_partition(
        &self,
        lease: Lease,
        started_at: Timestamp,
        stats: &CompactionStats,
    ) -> Result<(), StorageError> {
        let record_progress = |state: PartitionState| PartitionState {
            // A stored time in the future comes from a clock that was wrong.
            last_written_at: stats.last_written_at.map_or(state.last_written_at, |written_at| {
                if state.last_written_at > started_at {
                    written_at
                } else {
                    written_at.max(state.last_written_at)
                }
            }),
            last_compacted_at: if stats.has_more { state.last_compacted_at } else { started_at },
            view_interval: stats.view_interval,
            ..state
        };
        self.leases().release_with_progress(lease, record_progress).await
    }
}
