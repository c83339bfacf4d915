//! The handle that reads the catalog.

use std::{collections::HashMap, sync::Arc};

use tidemill_core::{SeriesName, SeriesPattern};
use tidemill_policy::Policy;

use super::{rebuild::rebuild_entries, series::SeriesMetadata};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::{DamagedDocument, Database},
    document::Stored,
    error::StorageError,
    metadata,
};

/// Read-only access to the catalog and the policy.
#[derive(Clone)]
pub struct Catalog {
    database: Database,
}

impl Catalog {
    pub(crate) fn new(database: &Database) -> Catalog {
        Catalog { database: database.clone() }
    }

    pub(crate) fn database(&self) -> &Database {
        &self.database
    }

    /// Returns `None` if the series does not exist, or was deleted or renamed.
    pub async fn get_series(&self, name: &SeriesName) -> Result<Option<SeriesMetadata>, StorageError> {
        let entries = self.get_series_including_deleted([name]).await?;
        Ok(entries.into_values().find(|series| !series.mutations.is_deleted))
    }

    /// Returns the entry of each of `names` that has one.
    pub async fn get_series_including_deleted(
        &self,
        names: impl IntoIterator<Item = &SeriesName>,
    ) -> Result<HashMap<SeriesName, SeriesMetadata>, StorageError> {
        let query = DocumentQuery::Keys(names.into_iter().map(ToString::to_string).collect());
        let entries = self.read_entries(query).await?;
        Ok(entries.into_iter().map(|series| (series.name.clone(), series)).collect())
    }

    /// Returns the entries that decode, and the damaged ones.
    async fn decode_entries(
        &self,
        query: DocumentQuery,
    ) -> Result<(Vec<SeriesMetadata>, Vec<DamagedDocument>), StorageError> {
        let mut entries = Vec::new();
        let mut damaged_entries = Vec::new();
        if !matches!(&query, DocumentQuery::Keys(keys) if keys.is_empty()) {
            for document in self.database.find_raw(Collection::Series, query, Projection::Full).await? {
                match Stored::<SeriesMetadata>::decode(&document) {
                    Ok(stored) => entries.push(stored.body),
                    Err(error) => damaged_entries.push(DamagedDocument::from_error(
                        Collection::Series,
                        &document,
                        error,
                    )?),
                }
            }
        }
        Ok((entries, damaged_entries))
    }

    /// Rebuilds a damaged entry, because every operation on its partition or its site would otherwise fail.
    async fn read_entries(&self, query: DocumentQuery) -> Result<Vec<SeriesMetadata>, StorageError> {
        let (entries, damaged_entries) = self.decode_entries(query.clone()).await?;
        let Some(damaged) = damaged_entries.first() else { return Ok(entries) };
        if !self.database.is_read_only() {
            Box::pin(rebuild_entries(&self.database, &Vec::from_iter(&damaged_entries), &[])).await?;
            let (entries, remaining_damage) = self.decode_entries(query).await?;
            if remaining_damage.is_empty() {
                return Ok(entries);
            }
        }
        Err(StorageError::corrupt(damaged.key(), &damaged.cause))
    }

    /// Returns all entries but the damaged ones, and changes nothing.
    pub(crate) async fn list_intact_entries(&self) -> Result<Vec<SeriesMetadata>, StorageError> {
        Ok(self.decode_entries(DocumentQuery::for_prefix("")).await?.0)
    }

    /// Returns the series that match `pattern`, ordered by name.
    pub async fn list_series(&self, pattern: &SeriesPattern) -> Result<Vec<SeriesMetadata>, StorageError> {
        let mut series_list = self.list_series_including_deleted(pattern).await?;
        series_list.retain(|series| !series.mutations.is_deleted);
        Ok(series_list)
    }

    pub async fn list_series_including_deleted(
        &self,
        pattern: &SeriesPattern,
    ) -> Result<Vec<SeriesMetadata>, StorageError> {
        let mut entries = self.read_entries(DocumentQuery::for_prefix(pattern.prefix())).await?;
        entries.retain(|series| pattern.matches(series.name.as_str()));
        Ok(entries)
    }

    /// Returns the policy that was last published, or the default policy.
    pub async fn get_policy(&self) -> Result<Arc<Policy>, StorageError> {
        metadata::get_policy(&self.database).await
    }

    /// Returns a token that changes with each mutation and each new policy. It is random, so it also
    /// changes when the database is dropped.
    pub async fn get_generation(&self) -> Result<i64, StorageError> {
        metadata::get_catalog_generation(&self.database).await
    }

    /// Returns the names of the entries of `series_list` that were mutated after they were read.
    pub(crate) async fn find_stale_series(
        &self,
        series_list: &[&SeriesMetadata],
    ) -> Result<Vec<SeriesName>, StorageError> {
        Ok(self
            .compare_epochs(series_list)
            .await?
            .into_iter()
            .map(|(series, _)| series.name.clone())
            .collect())
    }

    /// Fails with [`StorageError::StaleCatalogEntry`] if any of `series_list` was mutated after it was read.
    pub(crate) async fn validate_epochs(&self, series_list: &[&SeriesMetadata]) -> Result<(), StorageError> {
        match self.compare_epochs(series_list).await?.first() {
            Some((series, current_epoch)) => Err(series.to_stale_error(*current_epoch)),
            None => Ok(()),
        }
    }

    /// Returns each entry whose stored epoch differs, with that epoch.
    async fn compare_epochs<'a>(
        &self,
        series_list: &[&'a SeriesMetadata],
    ) -> Result<Vec<(&'a SeriesMetadata, u32)>, StorageError> {
        let names: Vec<_> = series_list.iter().map(|series| &series.name).collect();
        let current_entries = self.get_series_including_deleted(names).await?;
        let stale_series = series_list.iter().filter_map(|series| {
            let current_epoch = current_entries.get(&series.name)?.mutations.epoch;
            (current_epoch != series.mutations.epoch).then_some((*series, current_epoch))
        });
        Ok(stale_series.collect())
    }

    /// Applies `modify` to the existing entries of `names`, and writes and returns those for which it
    /// returns true.
    pub(crate) async fn update_series(
        &self,
        names: impl IntoIterator<Item = &SeriesName>,
        mut modify: impl FnMut(&mut SeriesMetadata) -> bool,
    ) -> Result<Vec<SeriesMetadata>, StorageError> {
        let keys = names.into_iter().map(ToString::to_string).collect();
        let modify_entry = |_: &str, series: Option<SeriesMetadata>| {
            let mut series = series?;
            modify(&mut series).then_some(series)
        };
        let written = self.database.update(Collection::Series, keys, modify_entry).await?;
        Ok(written.into_iter().map(|stored| stored.body).collect())
    }
}
