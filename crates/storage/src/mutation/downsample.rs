//! Replaces old samples with minute rollups.
//!
//! 1. Raise the minimum write time. A late sample would otherwise be in neither a block nor a rollup.
//! 2. Complete the renames into the series.
//! 3. Store the rollups.
//! 4. Advance the downsample watermark, and purge the samples before it.

use std::collections::HashMap;

use tidemill_core::{Point, SeriesName, SeriesPattern, TimeRange, Timestamp, mutations::DownsampleWatermark};

use super::rollups::store_rollups;
use crate::{
    catalog::{Catalog, SeriesMetadata},
    error::StorageError,
    metadata::invalidate_catalog_caches,
    purge::purge_tombstones,
    read::Reader,
};

pub(super) async fn downsample_series(
    catalog: &Catalog,
    watermarks: &HashMap<SeriesName, Timestamp>,
) -> Result<(), StorageError> {
    if watermarks.is_empty() {
        return Ok(());
    }
    raise_min_write_times(catalog, watermarks).await?;
    complete_renames_into(catalog, watermarks).await?;
    let reader = Reader::new(catalog.database());
    for series in catalog.get_series_including_deleted(watermarks.keys()).await?.into_values() {
        let from = series.mutations.min_sample_time();
        let Some(to) = series.mutations.min_write_time.filter(|time| *time > from) else { continue };
        let snapshot = reader.open_snapshot::<Point>(series).await?;
        store_rollups(&snapshot, TimeRange { from, to }).await?;
        advance_watermark(catalog, snapshot.series(), to, &snapshot.read_stated_points_before(to).await?)
            .await?;
        purge_tombstones(catalog, &snapshot.series().name).await?;
    }
    Ok(())
}

/// After this returns, no sample before a series' watermark is acknowledged. A series whose previous
/// downsampling is incomplete keeps its minimum write time, so that all processes agree on it.
async fn raise_min_write_times(
    catalog: &Catalog,
    watermarks: &HashMap<SeriesName, Timestamp>,
) -> Result<(), StorageError> {
    let raise_min_write_time = |SeriesMetadata { name, mutations, .. }: &mut SeriesMetadata| {
        let is_previous_complete =
            mutations.min_write_time.is_none_or(|time| time <= mutations.min_sample_time());
        let is_raised =
            is_previous_complete && !mutations.is_deleted && mutations.min_sample_time() < watermarks[name];
        if is_raised {
            mutations.epoch += 1;
            mutations.min_write_time = Some(watermarks[name]);
        }
        is_raised
    };
    catalog.update_series(watermarks.keys(), raise_min_write_time).await?;
    invalidate_catalog_caches(catalog.database()).await
}

async fn complete_renames_into(
    catalog: &Catalog,
    targets: &HashMap<SeriesName, Timestamp>,
) -> Result<(), StorageError> {
    for SeriesMetadata { name, mutations, .. } in
        catalog.list_series_including_deleted(&SeriesPattern::default()).await?
    {
        let has_pending_rename = mutations.tombstones_after_epoch(mutations.purged_epoch).any(|tombstone| {
            tombstone.renamed_to.as_ref().is_some_and(|target| targets.contains_key(target))
        });
        if has_pending_rename {
            purge_tombstones(catalog, &name).await?;
        }
    }
    Ok(())
}

/// Fails if the series was mutated after `series` was read. `lookback_points` must end with the last
/// points before `watermark`.
async fn advance_watermark(
    catalog: &Catalog,
    series: &SeriesMetadata,
    watermark: Timestamp,
    lookback_points: &[Point],
) -> Result<(), StorageError> {
    let mut actual_epoch = 0;
    let set_watermark = |SeriesMetadata { mutations, .. }: &mut SeriesMetadata| {
        actual_epoch = mutations.epoch;
        if actual_epoch != series.mutations.epoch || mutations.min_write_time != Some(watermark) {
            return false;
        }
        mutations.epoch += 1;
        mutations.downsample_watermark =
            Some(DownsampleWatermark::new(mutations.epoch, watermark, lookback_points.to_vec()));
        true
    };
    let updated = catalog.update_series([&series.name], set_watermark).await?;
    if updated.is_empty() { Err(series.to_stale_error(actual_epoch)) } else { Ok(()) }
}
