//! Stores renamed records in their target series.

use std::{collections::BTreeSet, mem::take};

use tidemill_core::{
    Record, SeriesName, Timestamp,
    mutations::{RenamedRecords, SeriesMutations, format_retention_rejection},
    stored_rollup::StoredRollup,
};

use crate::{
    catalog::Catalog,
    error::StorageError,
    history::{PendingRenames, rollup::write_rollups},
    journal::{JournalBatch, append_batch},
    rejection::{Rejection, record_rejections},
};

/// Appends records that come from a batch or from the journal to the journals of their targets. Records
/// before a target's minimum write time are rejected.
pub(crate) async fn append_to_rename_targets<R: Record>(
    catalog: &Catalog,
    renamed: Vec<RenamedRecords<R>>,
) -> Result<(), StorageError> {
    append_with_min_time(catalog, renamed, |mutations| mutations.min_write_time.unwrap_or(Timestamp::MIN))
        .await
}

/// Stores records that come from documents. Downsampling completes the renames into a series first, so
/// these records are accepted back to the downsample watermark, even before the minimum write time.
pub(super) async fn store_pending_renames(
    catalog: &Catalog,
    renames: PendingRenames,
) -> Result<(), StorageError> {
    append_with_min_time(catalog, renames.points, SeriesMutations::min_sample_time).await?;
    append_with_min_time(catalog, renames.events, SeriesMutations::min_sample_time).await?;
    write_renamed_rollups(catalog, renames.rollups).await
}

async fn append_with_min_time<R: Record>(
    catalog: &Catalog,
    renamed: Vec<RenamedRecords<R>>,
    get_min_time: fn(&SeriesMutations) -> Timestamp,
) -> Result<(), StorageError> {
    let database = catalog.database();
    let target_names: BTreeSet<_> = renamed.iter().map(|renamed| &renamed.target).collect();
    let targets = catalog.get_series_including_deleted(target_names).await?;
    let mut batch = JournalBatch::default();
    let mut rejections = Vec::new();
    // A later tombstone of the target is placed after the write time, and must cover these records.
    let written_at = renamed.iter().map(|renamed| renamed.accepted_at).fold(database.now(), Timestamp::max);
    for RenamedRecords { target, accepted_at, mut records } in renamed {
        // A target of another kind was deleted after the rename, together with these records.
        let Some(target) = targets.get(&target).filter(|target| target.kind == R::KIND) else { continue };
        let original_count = records.len();
        let min_time = get_min_time(&target.mutations);
        records.retain(|record| record.time() >= min_time);
        if records.len() < original_count {
            rejections.push(Rejection {
                series: target.name.to_string(),
                reason: format_retention_rejection(min_time),
                count: (original_count - records.len()) as i64,
                time: database.now(),
                ..Rejection::default()
            });
        }
        batch.add(&target.partitions[0], &target.name, accepted_at, &records);
    }
    record_rejections(database, &rejections).await?;
    append_batch(database, batch, written_at).await.map(drop)
}

/// Each rollup gets a key derived from its old key. It therefore adds to the target's own rollups, and
/// a repeated attempt writes the same document.
async fn write_renamed_rollups(
    catalog: &Catalog,
    mut pending: Vec<(String, RenamedRecords<StoredRollup>)>,
) -> Result<(), StorageError> {
    // Each iteration follows one rename, since a target may have been renamed too.
    while !pending.is_empty() {
        let target_names: BTreeSet<&SeriesName> =
            pending.iter().map(|(_, renamed)| &renamed.target).collect();
        let targets = catalog.get_series_including_deleted(target_names).await?;
        let mut resolved = Vec::new();
        for (old_key, RenamedRecords { target, accepted_at, mut records }) in take(&mut pending) {
            let Some(target) = targets.get(&target) else { continue };
            let key = format!("{}#{old_key}#{accepted_at}", target.name);
            match target.mutations.apply_tombstones_to_renamed_rollup(accepted_at, records.remove(0)) {
                Ok(rollup) => resolved.extend(rollup.range().map(|bounds| (key, target, bounds, rollup))),
                Err(renamed) => pending.push((key, renamed)),
            }
        }
        let rollups = resolved
            .iter()
            .map(|(key, target, bounds, rollup)| (key.clone(), (*target, *bounds, rollup)))
            .collect();
        write_rollups(catalog.database(), rollups).await?;
        catalog.validate_epochs(&Vec::from_iter(targets.values())).await?;
    }
    Ok(())
}
