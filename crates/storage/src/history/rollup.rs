//! Rollup documents: the per-minute aggregates that downsampling keeps, in either of two encodings.

use std::collections::HashMap;

use bson::{Binary, DateTime};
use serde::{Deserialize, Serialize};
use tidemill_core::{
    CorruptData, DAY, DurationMs, TimeRange, Timestamp,
    mutations::{RenamedRecords, SeriesMutations},
    rollup::MinuteRollup,
    sparse_rollup::SparseRollup,
    stored_rollup::StoredRollup,
};

use super::purgeable::{PendingRenames, PurgeableDocument};
use crate::{
    backend::{Collection, Projection},
    bson_time::{from_bson_time, to_bson_time},
    catalog::SeriesMetadata,
    damage::extent::decode_intact_documents,
    database::Database,
    document::{Stored, to_binary},
    error::StorageError,
};

/// Bounds the memory of a page, since a sparse document can span years.
const MAX_PAGE_DURATION: DurationMs = 366 * DAY;

#[derive(Serialize, Deserialize)]
enum Encoding {
    #[serde(rename = "points")]
    Sparse,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RollupDocument {
    #[serde(rename = "series")]
    series: String,
    #[serde(rename = "start")]
    start: DateTime,
    /// The last millisecond that the rollup covers.
    #[serde(rename = "end")]
    end: DateTime,
    #[serde(rename = "epoch")]
    pub(super) epoch: u32,
    /// `None` for the aggregates of up to a day.
    #[serde(rename = "encoding", default, skip_serializing_if = "Option::is_none")]
    encoding: Option<Encoding>,
    #[serde(rename = "data")]
    data: Binary,
}

impl RollupDocument {
    /// `bounds` must contain `rollup`, and start with it if it is dense. They never shrink, so that a
    /// concurrent scan cannot miss the document.
    pub(super) fn new(series: &SeriesMetadata, bounds: TimeRange, rollup: &StoredRollup) -> RollupDocument {
        let (encoding, data) = match rollup {
            StoredRollup::Dense(rollup) => (None, rollup.encode()),
            StoredRollup::Sparse(rollup) => (Some(Encoding::Sparse), rollup.encode()),
        };
        RollupDocument {
            series: series.name.to_string(),
            start: to_bson_time(bounds.from),
            end: to_bson_time(bounds.to - 1),
            epoch: series.mutations.epoch,
            encoding,
            data: to_binary(data),
        }
    }

    pub(super) fn bounds(&self) -> TimeRange {
        TimeRange { from: from_bson_time(self.start), to: from_bson_time(self.end) + 1 }
    }

    fn decode(&self) -> Result<StoredRollup, CorruptData> {
        match self.encoding {
            None => MinuteRollup::decode(self.bounds().from, &self.data.bytes).map(StoredRollup::Dense),
            Some(Encoding::Sparse) => SparseRollup::decode(&self.data.bytes).map(StoredRollup::Sparse),
        }
    }

    /// Checks that the minutes decode.
    pub fn validate(&self) -> Result<(), CorruptData> {
        self.decode().map(drop)
    }

    /// The inner result is the rollup without its deleted minutes, or `Err` if it was renamed.
    pub(super) fn decode_with_tombstones(
        &self,
        mutations: &SeriesMutations,
    ) -> Result<Result<StoredRollup, RenamedRecords<StoredRollup>>, CorruptData> {
        Ok(mutations.apply_tombstones_to_stored_rollup(self.epoch, self.decode()?))
    }
}

pub(super) fn format_rollup_key(series: &SeriesMetadata, start: Timestamp) -> String {
    format!("{}#{start}", series.name)
}

/// Whether a rename has transferred the document, whose minutes then add to the series' own.
pub(super) fn is_merged_rollup_key(key: &str) -> bool {
    key.matches('#').count() > 1
}

impl PurgeableDocument for RollupDocument {
    const COLLECTION: Collection = Collection::Rollups;

    fn apply_mutations(
        self,
        key: &str,
        series: &SeriesMetadata,
        renames: &mut PendingRenames,
    ) -> Result<Option<Self>, CorruptData> {
        match self.decode_with_tombstones(&series.mutations)? {
            Ok(rollup) => Ok(rollup.range().map(|_| RollupDocument::new(series, self.bounds(), &rollup))),
            Err(renamed) => {
                renames.rollups.push((key.to_owned(), renamed));
                Ok(None)
            }
        }
    }
}

/// Returns the first page of the rollups that overlap `range`, ordered by start, and the time before
/// which that page is complete.
pub(crate) async fn read_rollup_page(
    database: &Database,
    series: &SeriesMetadata,
    range: TimeRange,
    on_damage: impl FnMut(StorageError) -> Result<(), StorageError>,
) -> Result<(Vec<MinuteRollup>, Timestamp), StorageError> {
    let (documents, complete_until) =
        database.find_overlapping_page(Collection::Rollups, &series.name, range, Projection::Full).await?;
    let documents: Vec<Stored<RollupDocument>> = decode_intact_documents(
        Collection::Rollups,
        documents,
        (&series.name, range, database.now()),
        on_damage,
    )?;
    expand_documents(series, documents, TimeRange { to: complete_until, ..range })
}

/// Returns at least the minutes from the start of `range` to the returned time, ordered by start.
fn expand_documents(
    series: &SeriesMetadata,
    mut documents: Vec<Stored<RollupDocument>>,
    mut range: TimeRange,
) -> Result<(Vec<MinuteRollup>, Timestamp), StorageError> {
    documents.sort_by_key(|stored| stored.body.start);
    let mut rollups = Vec::new();
    // Two processes that downsample at once can store a day twice. Its first document counts.
    let mut own_documents_end = Timestamp::MIN;
    for Stored { key, body, .. } in documents {
        if body.bounds().from >= range.to {
            break;
        }
        let decoded = body.decode_with_tombstones(&series.mutations);
        let decoded = decoded.map_err(|error| StorageError::corrupt(&key, error))?;
        let Some(mut rollup) = decoded.ok().filter(|rollup| rollup.range().is_some()) else { continue };
        if !is_merged_rollup_key(&key) {
            if body.bounds().from < own_documents_end {
                rollup.clear_range(TimeRange { to: own_documents_end, ..body.bounds() });
            }
            own_documents_end = own_documents_end.max(body.bounds().to);
        }
        match rollup {
            StoredRollup::Dense(rollup) => rollups.push(rollup),
            StoredRollup::Sparse(rollup) => {
                for day in rollup.expand(range) {
                    if day.start >= range.to {
                        break;
                    }
                    range.to = range.to.min(day.start.floor_to(DAY) + MAX_PAGE_DURATION);
                    rollups.push(day);
                }
            }
        }
    }
    rollups.sort_by_key(|rollup| rollup.start);
    Ok((rollups, range.to))
}

/// Stores `rollups` by key. A stored document of the same or a later epoch keeps its contents, because
/// its writer knew at least the same mutations. It is still rewritten, since it may not be synced yet.
pub(crate) async fn write_rollups(
    database: &Database,
    rollups: HashMap<String, (&SeriesMetadata, TimeRange, &StoredRollup)>,
) -> Result<(), StorageError> {
    let select_newer = |key: &str, stored: Option<RollupDocument>| {
        let (series, bounds, rollup) = rollups[key];
        Some(
            stored
                .filter(|stored| stored.epoch >= series.mutations.epoch)
                .unwrap_or_else(|| RollupDocument::new(series, bounds, rollup)),
        )
    };
    database.update(Collection::Rollups, rollups.keys().cloned().collect(), select_newer).await.map(drop)
}
