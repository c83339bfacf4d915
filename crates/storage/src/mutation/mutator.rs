//! The handle that mutates series and publishes the policy.

use std::collections::HashMap;

use tidemill_core::{SeriesName, TimeRange, Timestamp};
use tidemill_policy::Policy;

use super::{
    downsample::downsample_series,
    rename::{RenameError, rename_series, validate_rename},
    timing::TombstoneTiming,
};
use crate::{
    catalog::{Catalog, SeriesMetadata},
    clock::StoreClock,
    database::Database,
    error::StorageError,
    metadata, purge,
};

/// The only handle that removes records from a series. It is safe to use while writers run.
#[derive(Clone)]
pub struct Mutator {
    catalog: Catalog,
}

impl Mutator {
    pub(crate) fn new(database: &Database) -> Mutator {
        Mutator { catalog: Catalog::new(database) }
    }

    /// Deletes a time range from each series, and purges it. Returns the time up to which accepted
    /// batches are affected.
    pub async fn delete_ranges(
        &self,
        ranges: &HashMap<SeriesName, TimeRange>,
    ) -> Result<Timestamp, StorageError> {
        let deleted_at = self.add_tombstones(ranges).await?;
        for name in ranges.keys() {
            self.purge_tombstones(name).await?;
        }
        Ok(deleted_at)
    }

    /// As [`Mutator::delete_ranges`], for a caller that stores new readings for all of each range. The ranges
    /// therefore do not become gaps.
    pub async fn replace_ranges(
        &self,
        ranges: &HashMap<SeriesName, TimeRange>,
    ) -> Result<Timestamp, StorageError> {
        let deleted_at = self.store_tombstones(ranges, true).await?;
        for name in ranges.keys() {
            self.purge_tombstones(name).await?;
        }
        Ok(deleted_at)
    }

    /// Makes a time range of each event series a gap, without deleting any event.
    pub async fn add_gaps(&self, ranges: &HashMap<SeriesName, TimeRange>) -> Result<(), StorageError> {
        let add_gap = |series: &mut SeriesMetadata| {
            series.mutations.add_gaps(&[ranges[&series.name]]);
            true
        };
        self.catalog.update_series(ranges.keys(), add_gap).await?;
        self.invalidate_catalog_caches().await
    }

    /// As [`Mutator::delete_ranges`], but leaves the purge to a later call or to another process.
    pub async fn add_tombstones(
        &self,
        ranges: &HashMap<SeriesName, TimeRange>,
    ) -> Result<Timestamp, StorageError> {
        self.store_tombstones(ranges, false).await
    }

    async fn store_tombstones(
        &self,
        ranges: &HashMap<SeriesName, TimeRange>,
        is_replacement: bool,
    ) -> Result<Timestamp, StorageError> {
        self.catalog.database().release_disk_reserve();
        let timing = TombstoneTiming::read(&self.catalog, ranges.keys().collect()).await?;
        let add_tombstone = |series: &mut SeriesMetadata| {
            series.mutations.add_tombstone(ranges[&series.name], timing.get_min_position(&series.name), None);
            series.mutations.set_deletion_time(timing.deletion_time);
            if is_replacement {
                series.mutations.close_gaps(ranges[&series.name]);
            }
            true
        };
        let mutated_series = self.catalog.update_series(ranges.keys(), add_tombstone).await?;
        self.invalidate_catalog_caches().await?;
        let new_tombstones = mutated_series.iter().filter_map(|series| series.mutations.tombstones.last());
        let now = timing.deletion_time.stated;
        Ok(new_tombstones.map(|tombstone| tombstone.get_cutoff(now)).fold(now, Timestamp::max))
    }

    /// Corrects the time of each tombstone of `series_list` that a clock that was ahead has made. Writers
    /// disregard such a time only while it lies in the future.
    pub async fn redate_future_tombstones(&self, series_list: &[SeriesMetadata]) -> Result<(), StorageError> {
        let wall_time = self.catalog.database().now();
        if !series_list.iter().any(|series| series.mutations.has_future_tombstones(wall_time)) {
            return Ok(());
        }
        // This process's clock may be the wrong one.
        let reading = StoreClock::new(self.catalog.database()).read().await?;
        let now = reading.ingest_time().max(reading.known_time);
        let misdated_series = series_list.iter().filter(|series| series.mutations.has_future_tombstones(now));
        let names = Vec::from_iter(misdated_series.map(|series| &series.name));
        let redate = |series: &mut SeriesMetadata| series.mutations.redate_future_tombstones(now);
        if !self.catalog.update_series(names, redate).await?.is_empty() {
            self.invalidate_catalog_caches().await?;
        }
        Ok(())
    }

    /// Replaces each series' samples before its watermark, which must be a whole minute, with minute rollups.
    pub async fn downsample(&self, watermarks: &HashMap<SeriesName, Timestamp>) -> Result<(), StorageError> {
        downsample_series(&self.catalog, watermarks).await
    }

    /// Checks that `from` can be renamed to `to`. Returns whether `to` exists, which makes it a merge.
    pub async fn validate_rename(&self, from: &SeriesName, to: &SeriesName) -> Result<bool, RenameError> {
        validate_rename(&self.catalog, from, to).await
    }

    /// Renames `from` to `to`, or merges it into `to`. Batches that were accepted under the old name until
    /// now are redirected, however late they arrive. The stored records reach the target's journal when
    /// `from` is purged and compacted.
    pub async fn rename_series(&self, from: &SeriesName, to: &SeriesName) -> Result<(), RenameError> {
        rename_series(&self.catalog, from, to).await
    }

    /// Removes from the documents of series `name` all records that its mutations cover.
    pub async fn purge_tombstones(&self, name: &SeriesName) -> Result<(), StorageError> {
        purge::purge_tombstones(&self.catalog, name).await
    }

    /// Does one step of [`Mutator::purge_tombstones`], and returns whether work may remain.
    pub async fn purge_next_page(&self, name: &SeriesName) -> Result<bool, StorageError> {
        purge::purge_next_page(&self.catalog, name).await
    }

    /// Stores `policy` for all services.
    pub async fn publish_policy(&self, policy: &Policy) -> Result<(), StorageError> {
        metadata::publish_policy(self.catalog.database(), policy, None).await
    }

    /// As [`Mutator::publish_policy`], and records when the policy's file was last modified.
    pub async fn publish_dated_policy(
        &self,
        policy: &Policy,
        modified_at: Timestamp,
    ) -> Result<(), StorageError> {
        metadata::publish_policy(self.catalog.database(), policy, Some(modified_at)).await
    }

    /// Returns the time that [`Mutator::publish_dated_policy`] recorded for the stored policy.
    pub async fn get_policy_modification_time(&self) -> Result<Option<Timestamp>, StorageError> {
        metadata::get_policy_modification_time(self.catalog.database()).await
    }

    /// Makes all writers read their cached catalog entries again. Each mutation does this itself, so it is
    /// needed only to complete the mutation of a process that died.
    pub async fn invalidate_catalog_caches(&self) -> Result<(), StorageError> {
        metadata::invalidate_catalog_caches(self.catalog.database()).await
    }
}
