//! Replaces damaged journal entries, blocks, buckets and rollups with losses in the catalog.

use std::collections::{BTreeSet, HashMap, HashSet};

use tidemill_core::{SeriesKind, SeriesName, SeriesPattern};

use super::{extent::Extent, loss::Loss};
use crate::{
    backend::{Collection, DocumentQuery, Projection, UNLIMITED, field},
    catalog::{Catalog, SeriesMetadata},
    database::DamagedDocument,
    error::StorageError,
    invalidation::invalidate_compacted_ranges,
    journal::{JournalRecords, read_journal, read_page},
    metadata::invalidate_catalog_caches,
    partition::PartitionId,
    validation::validate_document,
};

/// Returns the series that lose readings with a document of `collection`, in order of name.
pub(super) fn find_affected_series(
    series_list: &[SeriesMetadata],
    collection: Collection,
    extent: &Extent,
) -> Vec<SeriesName> {
    let is_journal = matches!(collection, Collection::Journal(_));
    let is_affected = |series: &&SeriesMetadata| match collection {
        // A rebuilt entry lists only the partitions in which records were found.
        Collection::Journal(kind) => {
            series.kind == kind
                && (series.is_rebuilt
                    || series.partitions.iter().any(|partition| extent.includes_owner(partition.as_str())))
        }
        _ => {
            (series.kind == SeriesKind::Event) == (collection == Collection::Buckets)
                && extent.includes_owner(series.name.as_str())
        }
    };
    let series_by_name: HashMap<_, _> = series_list.iter().map(|series| (&series.name, series)).collect();
    let mut pending = Vec::from_iter(series_list.iter().filter(is_affected));
    let mut names = BTreeSet::new();
    while let Some(series) = pending.pop() {
        if names.insert(&series.name) {
            // The lost records may have been on their way to the target of a rename.
            let moved_epoch = if is_journal { 0 } else { series.mutations.purged_epoch };
            let tombstones = series.mutations.tombstones_after_epoch(moved_epoch);
            pending.extend(
                tombstones.filter_map(|tombstone| series_by_name.get(tombstone.renamed_to.as_ref()?)),
            );
        }
    }
    names.into_iter().filter(|name| !series_by_name[name].mutations.is_deleted).cloned().collect()
}

/// Records the losses of `damaged`, which holds readings, and then moves it to the quarantine. Returns
/// whether this call removed it.
pub(super) async fn quarantine_readings(
    catalog: &Catalog,
    damaged: &DamagedDocument,
    names: Vec<SeriesName>,
    extent: &Extent,
) -> Result<bool, StorageError> {
    let database = catalog.database();
    let now = database.now();
    let range = extent.range;
    let cause = format!("a document of {} was corrupt: {}", damaged.collection.name(), damaged.cause);
    let add_loss = |series: &mut SeriesMetadata| {
        // The new epoch restarts each read that began without the loss, and would miss the document.
        let mutations = &mut series.mutations;
        let was_purged = mutations.is_purged();
        mutations.epoch += 1;
        if was_purged {
            mutations.purged_epoch = mutations.epoch;
        }
        let document_epoch = extent.epoch.filter(|_| extent.includes_owner(series.name.as_str()));
        series.add_loss(Loss { range, recorded_at: now, cause: cause.clone(), epoch: 0 }, document_epoch);
        true
    };
    let series_list = catalog.update_series(&names, add_loss).await?;
    invalidate_catalog_caches(database).await?;
    let ranges = [range];
    for chunk in series_list.chunk_by(|left, right| left.partitions[0] == right.partitions[0]) {
        let changes = Vec::from_iter(chunk.iter().map(|series| (series, &ranges[..])));
        invalidate_compacted_ranges(database, &chunk[0].partitions[0], &changes).await?;
    }
    let backend = database.get_backend().await?;
    damaged.copy_to_quarantine(backend, names, Some(range), now).await?;
    damaged.delete(backend).await
}

/// Quarantines those of `documents` that are damaged, and returns whether one was removed.
async fn quarantine_damaged(
    catalog: &Catalog,
    collection: Collection,
    documents: &[bson::RawDocumentBuf],
) -> Result<bool, StorageError> {
    let mut has_removed = false;
    for document in documents {
        let Err(error) = validate_document(collection, document) else { continue };
        let damaged = DamagedDocument::from_error(collection, document, error)?;
        let extent = Extent::estimate(collection, document, catalog.database().now());
        let series_list = catalog.list_series_including_deleted(&SeriesPattern::default()).await?;
        let names = find_affected_series(&series_list, collection, &extent);
        has_removed |= quarantine_readings(catalog, &damaged, names, &extent).await?;
    }
    Ok(has_removed)
}

/// Quarantines the damaged entries of `partition`, and returns whether one was removed.
pub(crate) async fn quarantine_journal_entries(
    catalog: &Catalog,
    kind: SeriesKind,
    partition: &PartitionId,
) -> Result<bool, StorageError> {
    let mut has_removed = false;
    let mut last_key = None;
    loop {
        let page = read_page(catalog.database(), kind, partition, last_key).await?;
        has_removed |= quarantine_damaged(catalog, Collection::Journal(kind), &page.documents).await?;
        last_key =
            page.documents.iter().rev().find_map(|entry| entry.get_str(field::ID).ok()).map(str::to_owned);
        if page.is_last || last_key.is_none() {
            return Ok(has_removed);
        }
    }
}

/// Quarantines the block, bucket or rollup that caused `error`. Returns whether one was removed.
pub(crate) async fn quarantine_history_document(
    catalog: &Catalog,
    error: &StorageError,
) -> Result<bool, StorageError> {
    let (collections, key_range) = match (error, error.corrupt_key()) {
        (_, Some(key)) => (
            &[Collection::Blocks, Collection::Rollups, Collection::Buckets][..],
            (key.to_owned(), format!("{key} ")),
        ),
        // A bucket whose field `series` is damaged is invisible, but still occupies its key.
        (StorageError::WriteConflict { collection, key: series, .. }, _)
            if *collection == Collection::Buckets.name() =>
        {
            (&[Collection::Buckets][..], (format!("{series}#"), format!("{series}$")))
        }
        _ => return Ok(false),
    };
    let mut has_removed = false;
    for collection in collections {
        // Unlike a lookup by key, this query does not filter by the field `series`.
        let query = DocumentQuery::KeyRanges { ranges: vec![key_range.clone()], limit: UNLIMITED };
        let documents = catalog.database().find_raw(*collection, query, Projection::Full).await?;
        has_removed |= quarantine_damaged(catalog, *collection, &documents).await?;
    }
    Ok(has_removed)
}

/// As [`read_journal`]. If an entry is damaged, it is quarantined and the read fails with a conflict, because the
/// entries of `series_list` then lack a loss. If that is impossible, only the series of its partition fail.
pub(crate) async fn read_intact_journal(
    catalog: &Catalog,
    series_list: &[&SeriesMetadata],
) -> Result<Vec<JournalRecords>, StorageError> {
    match read_journal(catalog.database(), series_list).await {
        Err(StorageError::Corrupt { key, .. }) => {
            Box::pin(isolate_journal_damage(catalog, series_list, key)).await
        }
        result => result,
    }
}

async fn isolate_journal_damage(
    catalog: &Catalog,
    series_list: &[&SeriesMetadata],
    corrupt_key: String,
) -> Result<Vec<JournalRecords>, StorageError> {
    let list_partitions = |series: &SeriesMetadata| {
        Vec::from_iter(series.partitions.iter().map(|partition| (series.kind, partition.clone())))
    };
    let partitions: HashSet<_> = series_list.iter().flat_map(|series| list_partitions(series)).collect();
    let mut causes_by_partition = HashMap::new();
    for (kind, partition) in partitions {
        if let Err(error) = quarantine_journal_entries(catalog, kind, &partition).await {
            causes_by_partition.insert((kind, partition), format!("its journal is unreadable: {error}"));
        }
    }
    if causes_by_partition.is_empty() {
        // This also covers an entry that another process has quarantined first.
        let collection = Collection::Journal(series_list[0].kind).name();
        return Err(StorageError::DocumentDeleted { collection, key: corrupt_key });
    }
    let find_cause = |series: &SeriesMetadata| {
        list_partitions(series).iter().find_map(|partition| causes_by_partition.get(partition))
    };
    let readable_series =
        Vec::from_iter(series_list.iter().copied().filter(|series| find_cause(series).is_none()));
    let mut records = read_journal(catalog.database(), &readable_series).await?.into_iter();
    let take_records = |series: &&SeriesMetadata| match find_cause(series) {
        Some(cause) => JournalRecords::from_damage(cause.clone()),
        None => records.next().unwrap_or_default(),
    };
    Ok(series_list.iter().map(take_records).collect())
}
