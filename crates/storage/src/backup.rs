//! Copies one store into another, for backups, restores and the move to MongoDB.

use std::{collections::HashMap, time::Duration};

use bson::{RawDocument, RawDocumentBuf};
use serde::de::IgnoredAny;
use tidemill_core::{DurationMs, SECOND, SeriesKind, SeriesName};
use tokio::time::sleep;

use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, field},
    catalog::Catalog,
    damage::{check::Findings, report::Damage},
    database::Database,
    document::Stored,
    error::StorageError,
    lease::{Leases, MAINTENANCE_LEASE},
    metadata::{self, GENERATION_KEY, INCOMPLETE_COPY_KEY, STORE_ID_KEY},
    migration::FORMAT_VERSION_KEY,
    purge::purge_tombstones,
};

const PAGE_BYTES: usize = 4 << 20;
const LEASE_DURATION: DurationMs = 5 * SECOND;
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Metadata that describes a store rather than its contents, and is never copied.
const UNCOPIED_METADATA_KEYS: [&str; 3] = [GENERATION_KEY, STORE_ID_KEY, FORMAT_VERSION_KEY];

/// Metadata that must survive when the target is cleared.
const PRESERVED_METADATA_KEYS: [&str; 2] = [INCOMPLETE_COPY_KEY, FORMAT_VERSION_KEY];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyStats {
    pub document_count: u64,
    pub byte_count: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CopyResult {
    pub stats: CopyStats,
    /// The damage of the source. The copy has recorded its losses.
    pub damage: Vec<Damage>,
}

/// A store as the source or the target of a copy.
#[derive(Clone)]
pub struct Backup {
    database: Database,
}

impl Backup {
    pub(crate) fn new(database: &Database) -> Backup {
        Backup { database: database.clone() }
    }

    /// Describes the store for users. Contains no credentials.
    pub fn name(&self) -> &str {
        self.database.name()
    }

    /// Returns whether the catalog has any entry, or may have lost one.
    pub async fn has_series(&self) -> Result<bool, StorageError> {
        if self.database.directory().is_some_and(|directory| directory.salvaged_copy.is_some()) {
            return Ok(true);
        }
        let query = DocumentQuery::Last { prefix: String::new() };
        Ok(!self.database.find_raw(Collection::Series, query, Projection::Header).await?.is_empty())
    }

    /// Fails with [`StorageError::IncompleteCopy`] if a copy into the store was started and not finished.
    pub async fn check_complete(&self) -> Result<(), StorageError> {
        metadata::check_complete(&self.database).await
    }

    /// Makes an embedded store refuse to be opened, with an error that names `target`. Does nothing for
    /// MongoDB.
    pub fn mark_as_moved(&self, target: &Backup) -> Result<(), StorageError> {
        self.database.directory().map_or(Ok(()), |directory| directory.write_moved_marker(target.name()))
    }

    /// Replaces the contents of `target` with those of this store, and verifies each document. A damaged one
    /// goes to the quarantine of `target`.
    ///
    /// Writers may keep using this store: the copy has everything that they acknowledged before it began.
    /// If a series is mutated meanwhile, it fails with a [conflict](StorageError::is_conflict), and
    /// `target` stays marked as incomplete.
    pub async fn copy_to(
        &self,
        target: &Backup,
        on_progress: impl FnMut(CopyStats),
    ) -> Result<CopyResult, StorageError> {
        // A short retention period mutates its series every minute, which would fail every long copy.
        let suspend_maintenance = async {
            let leases = Leases::new(&self.database, SeriesKind::Stream);
            loop {
                // The error is ignored, because a store that refuses writes can still be copied.
                let _ = leases.force_acquire(MAINTENANCE_LEASE, LEASE_DURATION).await;
                sleep(LEASE_RENEWAL_INTERVAL).await;
            }
        };
        tokio::select! {
            result = self.copy_collections(target, on_progress) => result,
            never = suspend_maintenance => never,
        }
    }

    async fn copy_collections(
        &self,
        target: &Backup,
        mut on_progress: impl FnMut(CopyStats),
    ) -> Result<CopyResult, StorageError> {
        let initial_epochs = self.read_epochs().await?;
        // The tombstones of a read-only store are copied, and purged in the target.
        for name in initial_epochs.keys().filter(|_| !self.database.is_read_only()) {
            purge_tombstones(&Catalog::new(&self.database), name).await?;
        }
        let mut findings = Findings::new(&self.database);
        metadata::set_incomplete_copy_marker(&target.database).await?;
        let mut stats = CopyStats::default();
        for collection in Collection::primary() {
            target.clear_collection(collection).await?;
            let mut last_key = String::new();
            while let Some(mut page) = self.database.read_next_page(collection, &mut last_key).await? {
                page.retain(|document| {
                    collection != Collection::Metadata || !UNCOPIED_METADATA_KEYS.contains(&get_key(document))
                });
                (findings, page) = findings.inspect_page(collection, page).await?;
                target.write_verified(collection, &page).await?;
                stats.document_count += page.len() as u64;
                stats.byte_count += page.iter().map(|document| document.as_bytes().len() as u64).sum::<u64>();
                on_progress(stats);
            }
        }
        check_same_epochs(&initial_epochs, &self.read_epochs().await?)?;
        let damage = findings.repair_damage(&target.database).await?;
        metadata::clear_incomplete_copy_marker(&target.database).await?;
        Ok(CopyResult { stats, damage })
    }

    /// Returns the epoch of each series that has mutations.
    async fn read_epochs(&self) -> Result<HashMap<SeriesName, u32>, StorageError> {
        let series_list = Catalog::new(&self.database).list_intact_entries().await?;
        let mutated_series = series_list.into_iter().filter(|series| !series.mutations.is_empty());
        Ok(mutated_series.map(|series| (series.name, series.mutations.epoch)).collect())
    }

    async fn read_header_page(
        &self,
        collection: Collection,
        after_key: &str,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        // In MongoDB the sources of both kinds share one collection.
        let prefix =
            if let Collection::Sources(kind) = collection { format!("{kind}#") } else { String::new() };
        let query = DocumentQuery::PrefixAfter {
            after_key: after_key.max(&prefix).to_owned(),
            prefix,
            max_bytes: PAGE_BYTES,
        };
        self.database.find_raw(collection, query, Projection::Header).await
    }

    async fn clear_collection(&self, collection: Collection) -> Result<(), StorageError> {
        let mut last_key = String::new();
        while let page = self.read_header_page(collection, &last_key).await?
            && let Some(last_document) = page.last()
        {
            last_key = get_key(last_document).to_owned();
            let mut keys: Vec<_> = page.iter().map(|document| get_key(document).to_owned()).collect();
            keys.retain(|key| !PRESERVED_METADATA_KEYS.contains(&key.as_str()));
            self.database.delete(collection, keys).await?;
        }
        Ok(())
    }

    /// Inserts `documents` unchanged, and reads them back.
    async fn write_verified(
        &self,
        collection: Collection,
        documents: &[RawDocumentBuf],
    ) -> Result<(), StorageError> {
        let build_insert = |document: &RawDocumentBuf| {
            let Stored { key, revision, .. } = Stored::<IgnoredAny>::decode(document)?;
            Ok(ConditionalWrite {
                key,
                expected_revision: Revision::ABSENT,
                new_revision: revision,
                document: document.clone(),
            })
        };
        let writes = documents.iter().map(build_insert).collect::<Result<_, StorageError>>()?;
        self.database.compare_and_swap(collection, writes).await?;
        let query =
            DocumentQuery::Keys(documents.iter().map(|document| get_key(document).to_owned()).collect());
        let copies = self.database.find_raw(collection, query, Projection::Full).await?;
        let copies_by_key: HashMap<_, _> = copies.iter().map(|copy| (get_key(copy), copy)).collect();
        for document in documents {
            let key = get_key(document);
            if !copies_by_key.get(key).is_some_and(|copy| has_same_content(copy, document)) {
                let cause = "the copy differs from the original; check that no writer uses the target";
                return Err(StorageError::corrupt(key, cause));
            }
        }
        Ok(())
    }
}

fn get_key(document: &RawDocument) -> &str {
    document.get_str(field::ID).unwrap_or_default()
}

/// Ignores the revisions, which a backend may increment to verify a write, and the order of the fields.
fn has_same_content(left: &RawDocument, right: &RawDocument) -> bool {
    let index_fields = |document| {
        let fields = RawDocument::iter(document).flatten().map(|(name, value)| (name.as_str(), value));
        HashMap::<_, _>::from_iter(fields.filter(|(name, _)| *name != field::REVISION))
    };
    index_fields(left) == index_fields(right)
}

/// A series that is absent from one of the maps has epoch 0 there.
fn check_same_epochs(
    expected: &HashMap<SeriesName, u32>,
    actual: &HashMap<SeriesName, u32>,
) -> Result<(), StorageError> {
    for series in expected.keys().chain(actual.keys()) {
        let [expected_epoch, actual_epoch] =
            [expected, actual].map(|epochs| epochs.get(series).copied().unwrap_or(0));
        if expected_epoch != actual_epoch {
            return Err(StorageError::StaleCatalogEntry {
                series: series.clone(),
                expected_epoch,
                actual_epoch,
            });
        }
    }
    Ok(())
}
