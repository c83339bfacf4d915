//! Verifies every document of a store, and repairs the store.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use bson::RawDocumentBuf;
use tidemill_core::{SeriesKind, SeriesName, SeriesPattern, TimeRange};
use tidemill_runtime::run_blocking;

use super::{
    extent::{Extent, get_epoch},
    loss::LOST_MUTATIONS_CAUSE,
    quarantine::{find_affected_series, quarantine_readings},
    report::Damage,
};
use crate::{
    backend::{Collection, field},
    catalog::{Catalog, SeriesMetadata, rebuild_entries},
    database::{DamagedDocument, Database},
    error::StorageError,
    journal::list_entry_series,
    migration::upgrade_document,
    partition::find_unlisted_sources,
    validation::validate_document,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CheckResult {
    /// The number of intact documents.
    pub document_count: u64,
    pub damage: Vec<Damage>,
}

/// Checks and repairs a store. Writers may keep using it meanwhile.
#[derive(Clone)]
pub struct Checker {
    database: Database,
}

impl Checker {
    pub(crate) fn new(database: &Database) -> Checker {
        Checker { database: database.clone() }
    }

    /// Lists the damage, and changes nothing.
    pub async fn check_store(&self) -> Result<CheckResult, StorageError> {
        let findings = self.inspect_collections().await?;
        let damage = findings.list_damage(&self.database).await?;
        Ok(CheckResult { document_count: findings.document_count, damage })
    }

    /// Quarantines each damaged document, records the losses, and rebuilds what other documents determine.
    /// Returns the damage that it found.
    pub async fn repair_store(&self) -> Result<CheckResult, StorageError> {
        let findings = self.inspect_collections().await?;
        let damage = findings.repair_damage(&self.database).await?;
        Ok(CheckResult { document_count: findings.document_count, damage })
    }

    async fn inspect_collections(&self) -> Result<Findings, StorageError> {
        let mut findings = Findings::new(&self.database);
        for collection in Collection::all().filter(|collection| collection.has_checksums()) {
            let mut last_key = String::new();
            while let Some(page) = self.database.read_next_page(collection, &mut last_key).await? {
                (findings, _) = findings.inspect_page(collection, page).await?;
            }
        }
        Ok(findings)
    }
}

/// What a pass over the documents of a store has found.
#[derive(Default)]
pub(crate) struct Findings {
    document_count: u64,
    file_damage: Vec<Damage>,
    damaged_documents: Vec<DamagedDocument>,
    /// Each series that has records, with the greatest epoch of its documents.
    epochs_by_series: BTreeMap<String, u32>,
}

impl Findings {
    pub fn new(database: &Database) -> Findings {
        let file_damage = database.directory().map(|directory| directory.file_damage.clone());
        Findings { file_damage: file_damage.unwrap_or_default(), ..Findings::default() }
    }

    /// Also returns the intact documents of `page`, in the current format.
    pub async fn inspect_page(
        mut self,
        collection: Collection,
        page: Vec<RawDocumentBuf>,
    ) -> Result<(Findings, Vec<RawDocumentBuf>), StorageError> {
        run_blocking(move || {
            let mut intact_documents = Vec::new();
            for document in page {
                let document = upgrade_document(collection, document);
                // The loss of a damaged document needs a catalog entry too. Two copies of the name confirm it.
                if collection.has_time_index()
                    && let Ok(name) = document.get_str(field::SERIES)
                    && document.get_str(field::ID).is_ok_and(|key| key.split('#').next() == Some(name))
                {
                    self.epochs_by_series.entry(name.to_owned()).or_default();
                }
                match validate_document(collection, &document) {
                    Ok(()) => {
                        self.note_series(collection, &document);
                        intact_documents.push(document);
                    }
                    Err(error) => self
                        .damaged_documents
                        .push(DamagedDocument::from_error(collection, &document, error)?),
                }
            }
            self.document_count += intact_documents.len() as u64;
            Ok((self, intact_documents))
        })
        .await
    }

    fn note_series(&mut self, collection: Collection, document: &RawDocumentBuf) {
        if let Collection::Journal(_) = collection {
            for name in list_entry_series(document).into_iter().flat_map(|(_, names)| names) {
                self.epochs_by_series.entry(name).or_default();
            }
        } else if collection.has_time_index()
            && let Ok(name) = document.get_str(field::SERIES)
        {
            let epoch = self.epochs_by_series.entry(name.to_owned()).or_default();
            *epoch = get_epoch(document).unwrap_or(0).max(*epoch);
        }
    }

    fn filter_catalog_damage(&self) -> impl Iterator<Item = &DamagedDocument> {
        self.damaged_documents.iter().filter(|damaged| damaged.collection == Collection::Series)
    }

    /// Returns the series whose entry is absent, or older than their documents. `series_list` must have been
    /// read after the documents.
    fn find_missing_entries(&self, series_list: &[SeriesMetadata]) -> Vec<SeriesName> {
        let mut epochs_by_series = self.epochs_by_series.clone();
        for series in series_list {
            if epochs_by_series
                .get(series.name.as_str())
                .is_some_and(|epoch| *epoch <= series.mutations.epoch)
            {
                epochs_by_series.remove(series.name.as_str());
            }
        }
        let damaged_keys: HashSet<_> = self.filter_catalog_damage().map(DamagedDocument::key).collect();
        let names = epochs_by_series.into_keys().filter(|name| !damaged_keys.contains(name.as_str()));
        names.filter_map(|name| name.parse().ok()).collect()
    }

    /// Lists the damage to files, to the catalog and to other documents that hold no readings.
    async fn list_metadata_damage(
        &self,
        database: &Database,
        series_list: &[SeriesMetadata],
    ) -> Result<Vec<Damage>, StorageError> {
        let mut damage = self.file_damage.clone();
        let describe_entry = |key: &str, cause: &str| Damage {
            series: key.parse().ok(),
            ..Damage::new(Collection::Series.name(), key, cause)
        };
        for damaged in self.damaged_documents.iter().filter(|damaged| !damaged.collection.holds_readings()) {
            damage.push(match damaged.collection {
                Collection::Series => describe_entry(damaged.key(), &damaged.cause),
                collection => Damage::new(collection.name(), damaged.key(), &damaged.cause),
            });
        }
        for name in self.find_missing_entries(series_list) {
            damage.push(describe_entry(
                name.as_str(),
                "the catalog entry is missing, or older than its documents",
            ));
        }
        for kind in SeriesKind::ALL {
            for key in find_unlisted_sources(database, kind).await?.into_keys() {
                if !self.damaged_documents.iter().any(|damaged| damaged.key() == key) {
                    let cause = "the catalog lists a partition that the source lacks";
                    damage.push(Damage::new(Collection::Sources(kind).name(), &key, cause));
                }
            }
        }
        Ok(damage)
    }

    async fn list_damage(&self, database: &Database) -> Result<Vec<Damage>, StorageError> {
        let series_list = Catalog::new(database).list_intact_entries().await?;
        let mut damage = self.list_metadata_damage(database, &series_list).await?;
        let now = database.now();
        for damaged in self.damaged_documents.iter().filter(|damaged| damaged.collection.holds_readings()) {
            let extent = Extent::estimate(damaged.collection, &damaged.document, now);
            let names = find_affected_series(&series_list, damaged.collection, &extent);
            damage.extend(describe_losses(damaged, &names, &extent));
        }
        Ok(remove_duplicate_losses(damage))
    }

    /// Repairs `database`, which is the inspected store or a copy of its intact documents.
    pub async fn repair_damage(&self, database: &Database) -> Result<Vec<Damage>, StorageError> {
        let catalog = Catalog::new(database);
        let series_list = catalog.list_intact_entries().await?;
        let mut damage = self.list_metadata_damage(database, &series_list).await?;
        if damage.is_empty() && self.damaged_documents.is_empty() {
            return Ok(damage);
        }
        for damaged in self.damaged_documents.iter().filter(|damaged| damaged.collection.is_disposable()) {
            damaged.discard(database.get_backend().await?, database.now()).await?;
        }
        // The catalog comes first, because it receives the losses.
        let damaged_entries = Vec::from_iter(self.filter_catalog_damage());
        rebuild_entries(database, &damaged_entries, &self.find_missing_entries(&series_list)).await?;
        let series_list = catalog.list_series_including_deleted(&SeriesPattern::default()).await?;
        describe_rebuilt_entries(&mut damage, &series_list);
        let now = database.now();
        for damaged in self.damaged_documents.iter().filter(|damaged| damaged.collection.holds_readings()) {
            let extent = Extent::estimate(damaged.collection, &damaged.document, now);
            let names = find_affected_series(&series_list, damaged.collection, &extent);
            damage.extend(describe_losses(damaged, &names, &extent));
            quarantine_readings(&catalog, damaged, names, &extent).await?;
        }
        Ok(remove_duplicate_losses(damage))
    }
}

/// Adds to the `damage` of each catalog entry what the rebuilt entry in `series_list` lacks.
fn describe_rebuilt_entries(damage: &mut [Damage], series_list: &[SeriesMetadata]) {
    let series_by_name: HashMap<_, _> =
        series_list.iter().map(|series| (series.name.as_str(), series)).collect();
    for entry in damage.iter_mut().filter(|entry| entry.collection == Collection::Series.name()) {
        let Some(series) = series_by_name.get(entry.key.as_str()) else { continue };
        if series.is_rebuilt && series.unit.is_empty() {
            entry.cause += "; its unit is lost until the next reading sets it";
        }
        let losses = series.list_losses().into_iter().filter(|loss| loss.cause == LOST_MUTATIONS_CAUSE);
        entry.range = losses.map(|loss| loss.range).reduce(TimeRange::hull);
        if entry.range.is_some() {
            entry.cause = format!("{}; {LOST_MUTATIONS_CAUSE}", entry.cause);
        }
    }
}

/// An unreadable file has a placeholder with the same key in each collection, and all describe the same losses.
fn remove_duplicate_losses(mut damage: Vec<Damage>) -> Vec<Damage> {
    let mut listed_losses = BTreeSet::new();
    damage.retain(|entry| {
        entry.range.is_none() || listed_losses.insert((entry.key.clone(), entry.series.clone(), entry.range))
    });
    damage
}

fn describe_losses(damaged: &DamagedDocument, names: &[SeriesName], extent: &Extent) -> Vec<Damage> {
    let damage = Damage::new(damaged.collection.name(), damaged.key(), &damaged.cause);
    if names.is_empty() {
        return vec![damage];
    }
    let describe_loss = |name: &SeriesName| Damage {
        series: Some(name.clone()),
        range: Some(extent.range),
        ..damage.clone()
    };
    names.iter().map(describe_loss).collect()
}
