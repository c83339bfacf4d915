//! Adds newly downsampled days to a series' rollup documents.
//!
//! Sparse days are appended to the preceding document until it is as large as a block. A document never loses
//! a day, and a day that an interrupted attempt has stored is not stored again.

use std::collections::HashMap;

use tidemill_core::{TimeRange, block::TARGET_POINTS, stored_rollup::StoredRollup};

use super::rollup::{RollupDocument, format_rollup_key, is_merged_rollup_key};
use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, UNLIMITED},
    catalog::SeriesMetadata,
    database::{Database, MAX_WRITE_ATTEMPTS},
    document::{Stored, encode_write},
    error::StorageError,
};

/// A stored or a new document, as it is to be written.
struct PlannedDocument {
    key: String,
    bounds: TimeRange,
    rollup: StoredRollup,
    /// Also true for an unchanged document that holds one of the days, since it may not be synced yet.
    needs_write: bool,
}

/// `days` must be in time order, and each must have data.
pub(crate) async fn append_rollups(
    database: &Database,
    series: &SeriesMetadata,
    days: &[StoredRollup],
) -> Result<(), StorageError> {
    let Some(range) = days.iter().filter_map(StoredRollup::range).reduce(TimeRange::hull) else {
        return Ok(());
    };
    for _ in 0..MAX_WRITE_ATTEMPTS {
        let writes = plan_writes(series, read_adjacent_documents(database, series, range).await?, days)?;
        if !database.compare_and_swap(Collection::Rollups, writes).await?.contains(&false) {
            return Ok(());
        }
    }
    Err(StorageError::WriteConflict {
        collection: Collection::Rollups.name(),
        key: format_rollup_key(series, range.from),
        attempts: MAX_WRITE_ATTEMPTS,
    })
}

/// Returns the documents that overlap `range`, and the last one before it.
async fn read_adjacent_documents(
    database: &Database,
    series: &SeriesMetadata,
    range: TimeRange,
) -> Result<Vec<Stored<RollupDocument>>, StorageError> {
    let query = DocumentQuery::EndingBefore { series: series.name.to_string(), time: range.from, limit: 1 };
    let preceding = database.find_raw(Collection::Rollups, query, Projection::Full).await?;
    // A corrupt document is not extended, so it does not stop the downsampling of later days.
    let mut documents = Vec::from_iter(preceding.iter().filter_map(|document| Stored::decode(document).ok()));
    let query = DocumentQuery::Overlapping { series: series.name.to_string(), range, limit: UNLIMITED };
    documents.extend(database.find(Collection::Rollups, query, Projection::Full).await?);
    Ok(documents)
}

fn plan_writes(
    series: &SeriesMetadata,
    documents: Vec<Stored<RollupDocument>>,
    days: &[StoredRollup],
) -> Result<Vec<ConditionalWrite>, StorageError> {
    // A document that grew between two reads was returned twice. The map keeps its later version.
    let documents: HashMap<_, _> = documents.into_iter().map(|stored| (stored.key.clone(), stored)).collect();
    let mut plan = Vec::new();
    for Stored { key, body, .. } in documents.values().filter(|stored| !is_merged_rollup_key(&stored.key)) {
        series.check_document_epoch(body.epoch)?;
        let decoded = body.decode_with_tombstones(&series.mutations);
        if let Ok(rollup) = decoded.map_err(|error| StorageError::corrupt(key, error))?
            && rollup.range().is_some()
        {
            plan.push(PlannedDocument {
                key: key.clone(),
                bounds: body.bounds(),
                rollup,
                needs_write: false,
            });
        }
    }
    plan.sort_by_key(|document| document.bounds.from);
    for (day, range) in days.iter().filter_map(|day| Some((day, day.range()?))) {
        let index = plan.partition_point(|document| document.bounds.from <= range.from);
        if !plan[..index].last_mut().is_some_and(|document| document.try_add_day(day, range)) {
            let key = format_rollup_key(series, range.from);
            plan.insert(
                index,
                PlannedDocument { key, bounds: range, rollup: day.clone(), needs_write: true },
            );
        }
    }
    let encode_document = |PlannedDocument { key, bounds, rollup, .. }| {
        let revision = documents.get(&key).map_or(Revision::ABSENT, |stored| stored.revision);
        encode_write(key, revision, &RollupDocument::new(series, bounds, &rollup))
    };
    Ok(plan.into_iter().filter(|document| document.needs_write).map(encode_document).collect())
}

impl PlannedDocument {
    /// Returns whether the document now holds `day`, which spans `range` and does not start before it.
    fn try_add_day(&mut self, day: &StoredRollup, range: TimeRange) -> bool {
        match (&mut self.rollup, day) {
            _ if self.bounds.contains(range.from) => {}
            (StoredRollup::Sparse(rollup), StoredRollup::Sparse(day))
                if rollup.point_count() < TARGET_POINTS =>
            {
                rollup.append(day);
                self.bounds.to = range.to;
            }
            _ => return false,
        }
        self.needs_write = true;
        true
    }
}
