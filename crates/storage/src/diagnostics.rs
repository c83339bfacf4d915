//! The identity, health and status of a store.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use tidemill_core::{SeriesKind, SeriesName, SeriesPattern, Timestamp};
use tidemill_runtime::lock_mutex;
use tokio::time::sleep;

use crate::{
    backend::{Collection, DiskUsage, DocumentQuery, Probe, Projection},
    catalog::Catalog,
    damage::loss::Loss,
    database::Database,
    error::StorageError,
    journal::get_last_write_time,
    metadata,
    partition::list_partitions,
    rejection::{Rejection, list_rejections},
    responsiveness::ResponsivenessProbe,
};

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Reports on a store, for readiness checks and the status page.
#[derive(Clone)]
pub struct Diagnostics {
    database: Database,
    /// The losses at a catalog generation, because listing them reads the whole catalog.
    loss_cache: Arc<Mutex<Option<(i64, SeriesLosses)>>>,
}

type SeriesLosses = Vec<(SeriesName, Loss)>;

impl Diagnostics {
    pub(crate) fn new(database: &Database) -> Diagnostics {
        Diagnostics { database: database.clone(), loss_cache: Arc::default() }
    }

    /// Describes the store for users. Contains no credentials.
    pub fn name(&self) -> &str {
        self.database.name()
    }

    /// Returns a random ID that distinguishes this store from all others, including its copies. It is
    /// generated on first use. Fails during a migration.
    pub async fn get_store_id(&self) -> Result<String, StorageError> {
        self.database.check_migrated().await?;
        metadata::get_store_id(&self.database).await
    }

    pub async fn get_disk_usage(&self) -> Result<DiskUsage, StorageError> {
        self.database.get_backend().await?.get_disk_usage().await
    }

    pub fn create_read_probe(&self) -> ResponsivenessProbe {
        ResponsivenessProbe::new(&self.database, Probe::Read, &SeriesKind::ALL)
    }

    /// Returns a probe that also fails while another process holds a lock that writes of `kinds` need.
    pub fn create_write_probe(&self, kinds: &[SeriesKind]) -> ResponsivenessProbe {
        ResponsivenessProbe::new(&self.database, Probe::Write, kinds)
    }

    /// Tests that the store answers queries. Fails during a migration.
    pub async fn check_readable(&self) -> Result<(), StorageError> {
        self.database.check_migrated().await?;
        let query = DocumentQuery::Last { prefix: String::new() };
        self.database.find_raw(Collection::Series, query, Projection::Full).await.map(drop)
    }

    /// Fails with [`StorageError::IncompleteCopy`] if a copy into the store was started and not finished.
    pub async fn check_complete(&self) -> Result<(), StorageError> {
        metadata::check_complete(&self.database).await
    }

    /// Repeats [`Diagnostics::check_complete`] until the store answers, since a service may start before
    /// its database. Returns the error for an incomplete copy, and never returns for a complete store.
    pub async fn wait_for_incomplete_copy(&self) -> StorageError {
        loop {
            match self.check_complete().await {
                Ok(()) => pending().await,
                Err(error @ StorageError::IncompleteCopy(_)) => return error,
                Err(_) => sleep(RETRY_DELAY).await,
            }
        }
    }

    /// Returns the stored rejections, newest first.
    pub async fn list_rejections(&self) -> Result<Vec<Rejection>, StorageError> {
        list_rejections(&self.database).await
    }

    /// Returns each range in which a series has lost readings to damage, in order of series.
    pub async fn list_losses(&self) -> Result<SeriesLosses, StorageError> {
        let catalog = Catalog::new(&self.database);
        // Reading the generation would create it if it is absent, as in a backup.
        let generation = if self.database.is_read_only() { 0 } else { catalog.get_generation().await? };
        if let Some((cached_generation, losses)) = &*lock_mutex(&self.loss_cache)
            && *cached_generation == generation
        {
            return Ok(losses.clone());
        }
        let mut losses = Vec::new();
        for series in catalog.list_series(&SeriesPattern::default()).await? {
            losses.extend(series.list_losses().into_iter().map(|loss| (series.name.clone(), loss)));
        }
        *lock_mutex(&self.loss_cache) = Some((generation, losses.clone()));
        Ok(losses)
    }

    /// Returns the number of damaged documents that have been quarantined.
    pub async fn count_quarantined_documents(&self) -> Result<usize, StorageError> {
        let query = DocumentQuery::for_prefix("");
        Ok(self.database.find_raw(Collection::Quarantine, query, Projection::Header).await?.len())
    }

    /// Returns when records were last stored, if ever, for each source for which `is_selected` holds.
    pub async fn get_last_write_times(
        &self,
        is_selected: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, Option<Timestamp>>, StorageError> {
        let mut times_by_source: BTreeMap<String, Option<Timestamp>> = BTreeMap::new();
        for kind in SeriesKind::ALL {
            for (partition, state) in list_partitions(&self.database, kind).await? {
                if !is_selected(partition.source()) {
                    continue;
                }
                let journal_time = get_last_write_time(&self.database, kind, &partition).await?;
                let compacted_time =
                    (state.last_written_at > Timestamp::UNIX_EPOCH).then_some(state.last_written_at);
                let source_time = times_by_source.entry(partition.source().to_owned()).or_default();
                *source_time = journal_time.max(compacted_time).max(*source_time);
            }
        }
        Ok(times_by_source)
    }
}
