//! The record of a time range in which a series has lost readings to damage.

use serde::{Deserialize, Serialize};
use tidemill_core::{TimeRange, Timestamp, mutations::SeriesMutations};

/// The `cause` of the loss that substitutes for the gaps of a series whose catalog entry was rebuilt.
pub(crate) const LOST_MUTATIONS_CAUSE: &str =
    "the catalog entry's record of deletions is lost, so any earlier range may lack readings";

/// Readings within `range` may be missing. Those that remain are valid, but hold no value up to `recorded_at`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    #[serde(rename = "range")]
    pub range: TimeRange,
    /// When the damaged document was quarantined.
    #[serde(rename = "time")]
    pub recorded_at: Timestamp,
    #[serde(rename = "cause")]
    pub cause: String,
    /// The series' epoch when the loss was recorded.
    #[serde(rename = "epoch")]
    pub(crate) epoch: u32,
}

impl Loss {
    /// Returns the part of `range` up to `recorded_at`, which readers treat as a gap. A lost sample with a future
    /// timestamp extends `range`, but must not invalidate the readings that arrive after the loss.
    pub(crate) fn get_gap_range(&self) -> Option<TimeRange> {
        self.range.intersect(TimeRange { to: self.recorded_at + 1, ..self.range })
    }

    /// Whether this loss includes both the range and the gap range of `other`.
    pub(crate) fn covers(&self, other: &Loss) -> bool {
        self.range.covers(other.range)
            && other.get_gap_range().is_none_or(|gap| gap.to <= self.recorded_at + 1)
    }

    /// Returns the parts of the loss that have not been deleted, replaced or renamed since.
    pub(crate) fn apply_tombstones(&self, mutations: &SeriesMutations) -> Vec<Loss> {
        let mut ranges = vec![self.range];
        for deleted in mutations.tombstones_after_epoch(self.epoch).map(|tombstone| tombstone.range) {
            let split_range = |range: TimeRange| {
                [TimeRange { to: deleted.from, ..range }, TimeRange { from: deleted.to, ..range }]
                    .map(|part| part.intersect(range))
            };
            ranges = ranges.into_iter().flat_map(split_range).flatten().collect();
        }
        ranges.into_iter().map(|range| Loss { range, ..self.clone() }).collect()
    }
}
