//! What the purge needs from each type of history document.

use serde::{Serialize, de::DeserializeOwned};
use tidemill_core::{
    CorruptData, Event, Point, TimeRange,
    mutations::{RenamedRecords, SeriesMutations},
    stored_rollup::StoredRollup,
};

use crate::{backend::Collection, catalog::SeriesMetadata};

/// Records that were taken out of documents, and must be stored in the targets of their renames.
#[derive(Default)]
pub(crate) struct PendingRenames {
    pub points: Vec<RenamedRecords<Point>>,
    pub events: Vec<RenamedRecords<Event>>,
    /// Each rollup with the key of its old document.
    pub rollups: Vec<(String, RenamedRecords<StoredRollup>)>,
}

pub(crate) trait PurgeableDocument: Serialize + DeserializeOwned + Send {
    const COLLECTION: Collection;

    /// Returns the time ranges that must be removed from a document that was written at `epoch`.
    fn list_deleted_ranges(mutations: &SeriesMutations, epoch: u32) -> Vec<TimeRange> {
        mutations.tombstones_after_epoch(epoch).map(|tombstone| tombstone.range).collect()
    }

    /// Returns the document as of the current epoch of `series`, or `None` if it must be deleted. Adds
    /// renamed records to `renames`.
    fn apply_mutations(
        self,
        key: &str,
        series: &SeriesMetadata,
        renames: &mut PendingRenames,
    ) -> Result<Option<Self>, CorruptData>;
}
