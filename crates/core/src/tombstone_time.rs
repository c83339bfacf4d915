//! Orders arriving batches against tombstones whose clocks may have been wrong.
//!
//! A tombstone's `created_at` is its position in the series' order of batches and mutations, and never changes.
//! Its *cutoff* is the time of the deletion, against which an arriving batch is compared. The two differ only
//! after a clock was ahead.

use crate::{
    mutations::{DeletionTime, SeriesMutations, Tombstone},
    time::SECOND,
    timestamp::{DurationMs, Timestamp},
};

/// Two times are the same if they differ by at most this.
const TOLERANCE: DurationMs = SECOND;
/// A batch that was accepted this recently is never subject to a tombstone from the future.
const MAX_TRANSIT_TIME: DurationMs = 5 * SECOND;

impl Tombstone {
    fn get_deletion_time(&self) -> DeletionTime {
        self.deletion_time.unwrap_or(DeletionTime { stated: self.created_at, known: self.created_at })
    }

    fn is_in_future(&self, now: Timestamp) -> bool {
        self.get_deletion_time().stated > now + TOLERANCE
    }

    /// Returns the time up to which the tombstone applies to the batches that arrive at `now`.
    pub fn get_cutoff(&self, now: Timestamp) -> Timestamp {
        let DeletionTime { stated, known } = self.get_deletion_time();
        if self.is_in_future(now) { known.min(now - MAX_TRANSIT_TIME) } else { stated }
    }
}

impl SeriesMutations {
    /// Records when the latest tombstone was made, unless its `created_at` already tells that.
    pub fn set_deletion_time(&mut self, time: DeletionTime) {
        if let Some(tombstone) = self.tombstones.last_mut() {
            tombstone.deletion_time = (tombstone.created_at - time.known > TOLERANCE).then_some(time);
        }
    }

    /// Returns the position among the tombstones of a batch that arrives at `now`. It takes the place of the
    /// batch's `accepted_at`, which it equals unless a clock was ahead.
    pub fn find_batch_position(&self, accepted_at: Timestamp, now: Timestamp) -> Timestamp {
        let mut position = accepted_at;
        for tombstone in &self.tombstones {
            if accepted_at <= tombstone.get_cutoff(now) {
                return position.min(tombstone.created_at);
            }
            position = position.max(tombstone.created_at + 1);
        }
        position
    }

    pub fn has_future_tombstones(&self, now: Timestamp) -> bool {
        self.tombstones.iter().any(|tombstone| tombstone.is_in_future(now))
    }

    /// Fixes the cutoff of each tombstone from the future, which would apply again once its time is reached.
    /// Returns whether there was one.
    pub fn redate_future_tombstones(&mut self, now: Timestamp) -> bool {
        let has_future_tombstones = self.has_future_tombstones(now);
        for tombstone in self.tombstones.iter_mut().filter(|tombstone| tombstone.is_in_future(now)) {
            let cutoff = tombstone.get_cutoff(now);
            // The gap of a range without an end was cut off at the wrong time too.
            for gap in self.stored_gaps.iter_mut().flatten() {
                if gap.to == tombstone.created_at && gap.from < cutoff {
                    gap.to = cutoff;
                }
            }
            tombstone.deletion_time = Some(DeletionTime { stated: cutoff, known: cutoff });
        }
        has_future_tombstones
    }
}
