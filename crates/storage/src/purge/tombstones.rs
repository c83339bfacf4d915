//! Rewrites or deletes the documents that a series' mutations affect.

use bson::DateTime;
use serde::Deserialize;
use tidemill_core::{SeriesName, TimeRange};

use super::renames::store_pending_renames;
use crate::{
    backend::{DocumentQuery, Projection},
    bson_time::from_bson_time,
    catalog::{Catalog, SeriesMetadata},
    damage::quarantine::quarantine_history_document,
    document::{Stored, encode_write},
    error::StorageError,
    history::{
        PendingRenames, PurgeableDocument, block::BlockDocument, bucket::BucketDocument,
        rollup::RollupDocument,
    },
    invalidation::invalidate_purged_ranges,
};

const REWRITE_BATCH_SIZE: usize = 32;

/// The fields that all history documents have.
#[derive(Deserialize)]
struct DocumentHeader {
    #[serde(rename = "start")]
    start: DateTime,
    #[serde(rename = "end")]
    end: DateTime,
    #[serde(rename = "epoch", default)]
    epoch: u32,
}

pub(crate) async fn purge_tombstones(catalog: &Catalog, name: &SeriesName) -> Result<(), StorageError> {
    while purge_next_page(catalog, name).await? {}
    Ok(())
}

/// Purges one page of documents, or records that the purge is complete. Returns whether work may remain.
pub(crate) async fn purge_next_page(catalog: &Catalog, name: &SeriesName) -> Result<bool, StorageError> {
    match try_purge_next_page(catalog, name).await {
        Err(error) if Box::pin(quarantine_history_document(catalog, &error)).await? => Ok(true),
        result => result,
    }
}

async fn try_purge_next_page(catalog: &Catalog, name: &SeriesName) -> Result<bool, StorageError> {
    let entry = catalog.get_series_including_deleted([name]).await?.remove(name);
    let Some(series) = entry.filter(|series| !series.mutations.is_purged()) else { return Ok(false) };
    if purge_documents::<BlockDocument>(catalog, &series).await?
        || purge_documents::<RollupDocument>(catalog, &series).await?
        || purge_documents::<BucketDocument>(catalog, &series).await?
    {
        return Ok(true);
    }
    invalidate_purged_ranges(catalog.database(), &series).await?;
    let advance_purged_epoch = |current: &mut SeriesMetadata| {
        current.mutations.purged_epoch = current.mutations.purged_epoch.max(series.mutations.epoch);
        true
    };
    let updated = catalog.update_series([name], advance_purged_epoch).await?;
    Ok(updated.iter().any(|current| !current.mutations.is_purged()))
}

/// Rewrites the first page of documents of type `T` that needs it. Returns whether there was one.
async fn purge_documents<T: PurgeableDocument>(
    catalog: &Catalog,
    series: &SeriesMetadata,
) -> Result<bool, StorageError> {
    let needs_purge = |header: &DocumentHeader| {
        let range = TimeRange { from: from_bson_time(header.start), to: from_bson_time(header.end) + 1 };
        T::list_deleted_ranges(&series.mutations, header.epoch)
            .iter()
            .any(|deleted| deleted.intersect(range).is_some())
    };
    let mut remaining_range = T::list_deleted_ranges(&series.mutations, series.mutations.purged_epoch)
        .into_iter()
        .reduce(TimeRange::hull);
    while let Some(range) = remaining_range {
        let (headers, complete_until) = catalog
            .database()
            .find_overlapping_page(T::COLLECTION, &series.name, range, Projection::WithoutData)
            .await?;
        let headers = headers.iter().map(|header| Stored::<DocumentHeader>::decode(header));
        let headers: Vec<_> = headers.collect::<Result<_, _>>()?;
        let mut keys: Vec<_> =
            headers.into_iter().filter(|header| needs_purge(&header.body)).map(|header| header.key).collect();
        keys.dedup();
        for chunk in keys.chunks(REWRITE_BATCH_SIZE) {
            rewrite_documents::<T>(catalog, series, chunk.to_vec()).await?;
        }
        if !keys.is_empty() {
            return Ok(true);
        }
        remaining_range = range.intersect(TimeRange { from: complete_until, ..range });
    }
    Ok(false)
}

/// A document that another process changes first is left for the next pass.
async fn rewrite_documents<T: PurgeableDocument>(
    catalog: &Catalog,
    series: &SeriesMetadata,
    keys: Vec<String>,
) -> Result<(), StorageError> {
    let database = catalog.database();
    database.release_disk_reserve();
    let mut renames = PendingRenames::default();
    let mut writes = Vec::new();
    let mut deletions = Vec::new();
    for document in database.find_raw(T::COLLECTION, DocumentQuery::Keys(keys), Projection::Full).await? {
        if Stored::<DocumentHeader>::decode(&document)?.body.epoch >= series.mutations.epoch {
            continue;
        }
        let Stored { key, revision, body } = Stored::<T>::decode(&document)?;
        match body
            .apply_mutations(&key, series, &mut renames)
            .map_err(|error| StorageError::corrupt(&key, error))?
        {
            Some(body) => writes.push(encode_write(key, revision, &body)),
            None => deletions.push((key, revision)),
        }
    }
    // The targets are written first, so that a crash cannot lose renamed records.
    store_pending_renames(catalog, renames).await?;
    database.compare_and_swap(T::COLLECTION, writes).await?;
    database.delete_if_revision(T::COLLECTION, deletions).await.map(drop)
}
