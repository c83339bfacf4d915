//! The contents of a rollup document, in either of its encodings.

use crate::{rollup::MinuteRollup, sparse_rollup::SparseRollup, time::TimeRange};

#[derive(Debug, Clone, PartialEq)]
pub enum StoredRollup {
    Dense(MinuteRollup),
    Sparse(SparseRollup),
}

impl StoredRollup {
    /// Returns a range that contains all data, or `None` if no minute has any.
    pub fn range(&self) -> Option<TimeRange> {
        match self {
            Self::Dense(rollup) => (!rollup.is_empty()).then(|| rollup.range()),
            Self::Sparse(rollup) => rollup.range(),
        }
    }

    /// Clears every minute that overlaps `range`, even partially.
    pub fn clear_range(&mut self, range: TimeRange) {
        match self {
            Self::Dense(rollup) => rollup.clear_range(range),
            Self::Sparse(rollup) => rollup.clear_range(range),
        }
    }
}
