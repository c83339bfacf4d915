//! Provisional batches: those committed before the source knows its clock's offset. They are not sent until
//! they get a clock correction, which then never changes, so every retransmission has the same timestamps.

use tidemill_core::{DurationMs, Timestamp};

use super::{error::OutboxError, handle::Outbox};

impl Outbox {
    /// The offset that is added to the timestamps of new batches, or `None` while they are provisional.
    pub fn clock_correction(&self) -> Option<DurationMs> {
        self.lock_database().state.get_clock_correction()
    }

    /// Returns the ingest time of the latest commit, without its clock correction.
    pub fn read_last_accepted_at(&self) -> Result<Timestamp, OutboxError> {
        Ok(self.lock_database().state.counters.last_accepted_at)
    }

    /// Makes all later batches provisional, until [`Outbox::finalize_times`] is called.
    pub fn make_times_provisional(&self) -> Result<(), OutboxError> {
        self.run_with_recovery(|database| {
            let mut transaction = database.begin_transaction()?;
            let counters = transaction.state.counters;
            let metadata = transaction.state.edit_metadata();
            let (oldest_used_sequence, _) = metadata.find_shift(counters.first_sequence);
            metadata
                .shifts
                .retain(|(sequence, _)| (oldest_used_sequence..=counters.last_sequence).contains(sequence));
            metadata.shifts.push((counters.last_sequence + 1, None));
            transaction.commit()?;
            Ok(database.sync_wal(&self.path))
        })?
    }

    /// Assigns `correction` to the provisional batches and their successors. An existing correction is kept.
    pub fn finalize_times(&self, correction: DurationMs) -> Result<(), OutboxError> {
        self.run_with_recovery(|database| {
            let mut transaction = database.begin_transaction()?;
            for (_, shift) in &mut transaction.state.edit_metadata().shifts {
                shift.get_or_insert(correction);
            }
            transaction.commit()?;
            // Sync while the lock is held, because the publisher may send a batch as soon as it is released.
            Ok(database.sync_wal(&self.path))
        })?
    }
}
