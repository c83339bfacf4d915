//! The publisher's operations: reading pending batches, and deleting acknowledged ones.

use rusqlite::params;
use tidemill_core::{SeriesKind, Timestamp};
use tidemill_sqlite::build_corruption_error;
use tidemill_wire::{BatchId, proto::Ack};

use super::{
    batch::PendingBatch,
    batch_row::{advance_first_sequence, has_batch_id, has_checksum},
    corrupt_batch::drop_corrupt_batch,
    database::Database,
    error::OutboxError,
    handle::Outbox,
};

/// A low-memory outbox defers the deletion of at most this many batches, which is what one flush of an edge
/// produces. Deferring more would cause a long retransmission after a crash.
const MAX_DEFERRED_DELETES: usize = 2;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct BacklogStats {
    pub batch_count: u64,
    pub reading_count: u64,
    /// The number of readings that were evicted or lost to damage since the outbox was created.
    pub dropped_reading_count: u64,
    /// The ingest time of the oldest pending batch. Batches without readings count only if no other is
    /// pending.
    pub oldest_accepted_at: Option<Timestamp>,
}

impl Outbox {
    pub fn read_backlog_stats(&self) -> Result<BacklogStats, OutboxError> {
        self.run_with_recovery(|Database { connection, state, is_fully_acknowledged, .. }| {
            let counters = state.counters;
            let dropped_reading_count = counters.dropped_reading_count;
            if *is_fully_acknowledged || counters.batch_count == 0 {
                return Ok(BacklogStats { dropped_reading_count, ..BacklogStats::default() });
            }
            // A batch that is missing from the table or from the index would never be sent. The query then
            // returns no row, which counts as corruption.
            let query = "SELECT oldest.sequence, oldest.accepted
                FROM (SELECT sequence, accepted FROM batches WHERE readings > 0 OR ? ORDER BY sequence LIMIT 1) AS oldest
                CROSS JOIN batches INDEXED BY batches_by_kind
                WHERE batches.kind IN ('stream', 'event') AND batches.sequence = oldest.sequence";
            let (sequence, accepted_at_ms): (i64, i64) =
                connection.prepare_cached(query)?.query_row([counters.reading_count == 0], |row| row.try_into())?;
            let accepted_at = state.metadata.correct_time(sequence as u64, Timestamp::from_millis(accepted_at_ms));
            Ok(BacklogStats {
                batch_count: counters.batch_count,
                reading_count: counters.reading_count,
                dropped_reading_count,
                oldest_accepted_at: Some(accepted_at),
            })
        })
    }

    /// Returns the batches of `kind` in order from `first_sequence` on, with their clock correction applied.
    /// Stops before a provisional batch, and after a batch for which `should_continue` returns false.
    /// A batch with a wrong checksum is recorded as lost.
    pub(crate) fn read_batches(
        &self,
        kind: SeriesKind,
        first_sequence: u64,
        mut should_continue: impl FnMut(&PendingBatch) -> bool,
    ) -> Result<Vec<PendingBatch>, OutboxError> {
        self.run_with_recovery(|database| {
            let mut batches = Vec::new();
            let mut next_sequence = first_sequence;
            while let Some(corrupt_sequence) =
                read_intact_batches(database, kind, next_sequence, &mut batches, &mut should_continue)?
            {
                let mut transaction = database.begin_transaction()?;
                drop_corrupt_batch(&mut transaction, corrupt_sequence, &self.path)?;
                transaction.commit()?;
                // If the sync fails, the next commit repeats it and reports the error.
                let _ = database.sync_wal(&self.path);
                next_sequence = corrupt_sequence;
            }
            Ok(batches)
        })
    }

    /// Deletes the batches that match the producer ID and sequence numbers of `ack`, and returns their
    /// sequence numbers. The deletion is not synced, since a power failure then only causes a retransmission.
    pub(crate) fn delete_acknowledged(&self, ack: &Ack) -> Result<Vec<u64>, OutboxError> {
        self.run_with_recovery(|database| {
            let was_fully_acknowledged = database.is_fully_acknowledged;
            let mut transaction = database.begin_transaction()?;
            let mut deleted_sequences = Vec::new();
            for sequence in &ack.sequences {
                if transaction.delete_batch(*sequence, Some(ack.outbox))?.is_some() {
                    deleted_sequences.push(*sequence);
                }
            }
            if deleted_sequences.is_empty() || was_fully_acknowledged {
                return Ok(deleted_sequences);
            }
            if transaction.state.counters.batch_count == 0
                && deleted_sequences.len() <= MAX_DEFERRED_DELETES
                && self.is_low_memory()
            {
                // The rollback defers the deletion to the next commit.
                drop(transaction);
                database.is_fully_acknowledged = true;
            } else {
                advance_first_sequence(&transaction.sql, &mut transaction.state.counters)?;
                transaction.commit()?;
                database.update_manifest();
            }
            Ok(deleted_sequences)
        })
    }

    /// Called at shutdown, when no further commit will perform the deferred deletions.
    pub(crate) fn flush_deferred_deletes(&self) -> Result<(), OutboxError> {
        self.run_with_recovery(|database| {
            if database.is_fully_acknowledged {
                let mut transaction = database.begin_transaction()?;
                transaction.delete_all_batches()?;
                transaction.commit()?;
                database.update_manifest();
            }
            Ok(())
        })
    }
}

/// Appends to `batches` as [`Outbox::read_batches`] describes. Stops at a batch with a wrong checksum, and
/// returns its sequence number.
fn read_intact_batches(
    database: &Database,
    kind: SeriesKind,
    first_sequence: u64,
    batches: &mut Vec<PendingBatch>,
    should_continue: &mut impl FnMut(&PendingBatch) -> bool,
) -> rusqlite::Result<Option<u64>> {
    if database.is_fully_acknowledged {
        return Ok(None);
    }
    let mut statement = database.connection.prepare_cached(
        "SELECT sequence, run, checksum, payload FROM batches WHERE kind = ? AND sequence >= ? ORDER BY sequence",
    )?;
    let mut rows = statement.query(params![kind.as_str(), first_sequence as i64])?;
    while let Some(row) = rows.next()? {
        let (sequence, producer_id, checksum, payload): (i64, i64, i64, Vec<u8>) = row.try_into()?;
        let id = BatchId { producer_id: producer_id as u64, sequence: sequence as u64 };
        if !has_checksum(&payload, checksum) {
            return Ok(Some(id.sequence));
        }
        if !has_batch_id(&payload, id) {
            return Err(build_corruption_error(format!("the batch {id} contains the payload of another")));
        }
        let (_, Some(correction)) = database.state.metadata.find_shift(id.sequence) else { break };
        let batch = PendingBatch { kind, sequence: id.sequence, payload }.with_clock_correction(correction);
        if !should_continue(batches.push_mut(batch)) {
            break;
        }
    }
    Ok(None)
}
