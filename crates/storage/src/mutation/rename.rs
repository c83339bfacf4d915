//! Renames a series, or merges it into another.
//!
//! A rename is a tombstone over all time that redirects the records to the target series.

use tidemill_core::{
    Point, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE, format_rfc3339,
    mutations::{DeletionTime, DownsampleWatermark},
};

use super::{downsample::downsample_series, timing::TombstoneTiming};
use crate::{
    backend::Collection,
    catalog::{Catalog, SeriesMetadata},
    error::StorageError,
    invalidation::invalidate_history,
    metadata::invalidate_catalog_caches,
    purge::purge_tombstones,
    read::Reader,
};

#[derive(Debug, thiserror::Error)]
pub enum RenameError {
    #[error("there is no series {0}")]
    SeriesNotFound(SeriesName),
    #[error("{from} cannot be merged into {to}: {reason}")]
    Conflict { from: SeriesName, to: SeriesName, reason: String },
    #[error(transparent)]
    Storage(#[from] StorageError),
}

async fn get_source_and_target(
    catalog: &Catalog,
    from: &SeriesName,
    to: &SeriesName,
) -> Result<(SeriesMetadata, Option<SeriesMetadata>), RenameError> {
    let source = catalog.get_series(from).await?.ok_or_else(|| RenameError::SeriesNotFound(from.clone()))?;
    Ok((source, catalog.get_series(to).await?))
}

/// Returns whether the rename is a merge.
pub(super) async fn validate_rename(
    catalog: &Catalog,
    from: &SeriesName,
    to: &SeriesName,
) -> Result<bool, RenameError> {
    let build_conflict = |reason| RenameError::Conflict { from: from.clone(), to: to.clone(), reason };
    let (source, Some(target)) = get_source_and_target(catalog, from, to).await? else { return Ok(false) };
    if from == to {
        return Err(build_conflict("it is the same series".to_owned()));
    }
    if source.kind != target.kind {
        return Err(build_conflict(format!(
            "{to} is of kind {}, and {from} of kind {}",
            target.kind, source.kind
        )));
    }
    if source.unit != target.unit {
        return Err(build_conflict(format!(
            "{to} has the unit {:?}, and {from} has {:?}",
            target.unit, source.unit
        )));
    }
    // The merge downsamples both series to the later watermark, which must not discard any samples.
    let Some(watermark) = source.mutations.min_write_time.max(target.mutations.min_write_time) else {
        return Ok(true);
    };
    for series in [source, target] {
        if series.mutations.min_write_time == Some(watermark) {
            continue;
        }
        let snapshot = Reader::new(catalog.database()).open_snapshot::<Point>(series).await?;
        let range = snapshot.clamp_to_samples(TimeRange { to: watermark, ..VALID_TIME_RANGE });
        if snapshot.find_first_time(range).await?.is_some() {
            return Err(build_conflict(format!(
                "only {} keeps samples before {}; give both the same keep_samples first",
                snapshot.series().name,
                format_rfc3339(watermark)
            )));
        }
    }
    Ok(true)
}

pub(super) async fn rename_series(
    catalog: &Catalog,
    from: &SeriesName,
    to: &SeriesName,
) -> Result<(), RenameError> {
    validate_rename(catalog, from, to).await?;
    // The tombstone is added only once both series are purged and have the same downsample watermark.
    loop {
        purge_tombstones(catalog, from).await?;
        purge_tombstones(catalog, to).await?;
        let (source, target) = get_source_and_target(catalog, from, to).await?;
        let series_list: Vec<_> = [&source].into_iter().chain(&target).collect();
        let watermark = series_list.iter().filter_map(|series| series.mutations.min_write_time).max();
        match watermark
            .filter(|time| series_list.iter().any(|series| series.mutations.min_sample_time() < *time))
        {
            Some(watermark) => {
                let watermarks = series_list.iter().map(|series| (series.name.clone(), watermark)).collect();
                downsample_series(catalog, &watermarks).await?;
            }
            None => {
                let timing = TombstoneTiming::read(catalog, vec![from]).await?;
                let renamed_at = prepare_target(catalog, &source, to, timing.get_min_position(from)).await?;
                return Ok(
                    add_rename_tombstone(catalog, &source, to, renamed_at, timing.deletion_time).await?
                );
            }
        }
    }
}

/// Creates or updates the entry of `to`, so that it can receive the records of `source`. Returns the time
/// for the rename's tombstone, which is later than all of the target's tombstones.
async fn prepare_target(
    catalog: &Catalog,
    source: &SeriesMetadata,
    to: &SeriesName,
    min_time: Timestamp,
) -> Result<Timestamp, StorageError> {
    let inherit_from_source = |_: &str, target: Option<SeriesMetadata>| {
        let mut target = target.unwrap_or_else(|| SeriesMetadata::new(to, source.kind, &source.unit));
        if target.mutations.min_write_time > source.mutations.min_write_time {
            return None;
        }
        target.recreate(source.kind, &source.unit);
        if target.partitions.is_empty() {
            target.partitions.push(source.partitions[0].clone());
        }
        if target.labels.is_empty() {
            target.labels = source.labels.clone();
            target.labels_accepted_at = source.labels_accepted_at;
        }
        target.mutations.add_gaps(&source.mutations.list_gaps());
        source.list_losses().into_iter().for_each(|loss| target.add_loss(loss, None));
        if let Some(watermark) = &source.mutations.downsample_watermark {
            let mutations = &mut target.mutations;
            let lookback_points = mutations
                .downsample_watermark
                .iter()
                .chain([watermark])
                .flat_map(DownsampleWatermark::lookback_points)
                .collect();
            mutations.epoch += 1;
            mutations.min_write_time = mutations.min_write_time.max(Some(watermark.min_sample_time));
            mutations.downsample_watermark =
                Some(DownsampleWatermark::new(mutations.epoch, watermark.min_sample_time, lookback_points));
        }
        Some(target)
    };
    match catalog
        .database()
        .update(Collection::Series, vec![to.to_string()], inherit_from_source)
        .await?
        .pop()
    {
        Some(target) => {
            // An inherited gap can end a value of the target, where the source has no record.
            let gap_range = source.mutations.list_gaps().into_iter().reduce(TimeRange::hull);
            invalidate_history(catalog.database(), &target.body, gap_range).await?;
            Ok(min_time.max(target.body.mutations.min_next_tombstone_time()))
        }
        None => {
            Err(StorageError::RenameTargetDownsampled { series: source.name.clone(), target: to.clone() })
        }
    }
}

/// Fails if the series was mutated after `source` was read.
async fn add_rename_tombstone(
    catalog: &Catalog,
    source: &SeriesMetadata,
    to: &SeriesName,
    renamed_at: Timestamp,
    deletion_time: DeletionTime,
) -> Result<(), StorageError> {
    let mut actual_epoch = 0;
    let add_tombstone = |series: &mut SeriesMetadata| {
        actual_epoch = series.mutations.epoch;
        series.mutations.add_tombstone(VALID_TIME_RANGE, renamed_at, Some(to.clone()));
        series.mutations.set_deletion_time(deletion_time);
        actual_epoch == source.mutations.epoch
    };
    let updated = catalog.update_series([&source.name], add_tombstone).await?;
    // This is needed even after a failure, because the target's entry has changed.
    invalidate_catalog_caches(catalog.database()).await?;
    if updated.is_empty() { Err(source.to_stale_error(actual_epoch)) } else { Ok(()) }
}
