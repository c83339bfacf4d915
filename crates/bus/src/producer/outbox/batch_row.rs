//! A row of the table `batches`, and the transaction that keeps the counters consistent with that table.

use rusqlite::{Connection, OptionalExtension, Transaction, params};
use tidemill_core::{SeriesKind, Timestamp};
use tidemill_wire::{BatchId, Message as _, proto};

use super::state::{Counters, OutboxState};

/// The columns of a batch besides its payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct BatchHeader {
    pub id: BatchId,
    pub kind: SeriesKind,
    /// Without the clock correction.
    pub accepted_at: Timestamp,
    pub reading_count: u64,
}

impl BatchHeader {
    pub fn from_payload(payload: &[u8]) -> Option<BatchHeader> {
        let batch = proto::Batch::decode(payload).ok().filter(|batch| batch.sequence != 0)?;
        let point_counts = batch.streams.iter().map(|column| column.values.len() + column.gaps_ms.len());
        let event_counts = batch.events.iter().map(|column| column.starts_ms.len());
        Some(BatchHeader {
            id: BatchId { producer_id: batch.outbox, sequence: batch.sequence },
            kind: if batch.events.is_empty() { SeriesKind::Stream } else { SeriesKind::Event },
            accepted_at: Timestamp::from_millis(batch.accepted_ms),
            reading_count: point_counts.chain(event_counts).sum::<usize>() as u64,
        })
    }

    /// Returns false, and inserts nothing, if the table already has a batch with this sequence number.
    pub fn insert_row(&self, connection: &Connection, payload: &[u8]) -> rusqlite::Result<bool> {
        let mut statement =
            connection.prepare_cached("INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        let row_count = statement.execute(params![
            self.id.sequence as i64,
            self.id.producer_id as i64,
            self.kind.as_str(),
            self.accepted_at.as_millis(),
            self.reading_count as i64,
            crc32fast::hash(payload),
            payload
        ])?;
        Ok(row_count == 1)
    }
}

pub(super) fn has_checksum(payload: &[u8], checksum: i64) -> bool {
    i64::from(crc32fast::hash(payload)) == checksum
}

/// Returns whether `payload` is the batch `id`, without decoding its columns. The ID is encoded last.
pub(super) fn has_batch_id(payload: &[u8], id: BatchId) -> bool {
    let id_fields = proto::Batch { outbox: id.producer_id, sequence: id.sequence, ..Default::default() };
    payload.ends_with(&id_fields.encode_to_vec())
}

/// Changes to the tables and to the state, which take effect together or not at all.
pub(super) struct OutboxTransaction<'a> {
    pub sql: Transaction<'a>,
    pub state: OutboxState,
    committed_state: &'a mut OutboxState,
}

impl<'a> OutboxTransaction<'a> {
    pub fn begin(connection: &'a mut Connection, state: &'a mut OutboxState) -> rusqlite::Result<Self> {
        Ok(OutboxTransaction { sql: connection.transaction()?, state: state.clone(), committed_state: state })
    }

    pub fn commit(self) -> rusqlite::Result<()> {
        self.state.counters.write_row(&self.sql)?;
        if self.state.metadata.revision != self.committed_state.metadata.revision {
            self.state.metadata.write_row(&self.sql)?;
        }
        self.sql.commit()?;
        *self.committed_state = self.state;
        Ok(())
    }

    pub fn insert_batch(&mut self, header: &BatchHeader, payload: &[u8]) -> rusqlite::Result<()> {
        if !header.insert_row(&self.sql, payload)? {
            let message = format!("the batch {} already exists", header.id);
            return Err(tidemill_sqlite::build_corruption_error(message));
        }
        self.state.counters.add_batch(header.id.sequence, header.accepted_at, header.reading_count);
        Ok(())
    }

    /// Returns the batch's reading count, or `None` if no batch has `sequence` and, if given, `producer_id`.
    pub fn delete_batch(&mut self, sequence: u64, producer_id: Option<u64>) -> rusqlite::Result<Option<u64>> {
        let reading_count = self
            .sql
            .prepare_cached(
                "DELETE FROM batches WHERE sequence = ? AND run = coalesce(?, run) RETURNING readings",
            )?
            .query_row(params![sequence as i64, producer_id.map(|id| id as i64)], |row| row.get::<_, i64>(0))
            .optional()?
            .map(|reading_count| reading_count.max(0) as u64);
        if let Some(reading_count) = reading_count {
            self.state.counters.remove_batch(sequence, reading_count);
        }
        Ok(reading_count)
    }

    /// Deletes an unacknowledged batch, and counts its readings as dropped. Returns their number.
    pub fn drop_batch(&mut self, sequence: u64) -> rusqlite::Result<u64> {
        let reading_count = self.delete_batch(sequence, None)?.ok_or(rusqlite::Error::QueryReturnedNoRows)?;
        self.state.counters.dropped_reading_count += reading_count;
        Ok(reading_count)
    }

    pub fn delete_all_batches(&mut self) -> rusqlite::Result<()> {
        self.state.counters.remove_all_batches();
        self.sql.execute_batch("DELETE FROM batches")
    }
}

/// Moves the start of the pending range to the oldest batch, which keeps the range of a later loss narrow.
pub(super) fn advance_first_sequence(
    connection: &Connection,
    counters: &mut Counters,
) -> rusqlite::Result<()> {
    if counters.batch_count > 0 {
        let (sequence, accepted_at_ms): (i64, i64) = connection
            .prepare_cached("SELECT sequence, accepted FROM batches ORDER BY sequence LIMIT 1")?
            .query_row([], |row| row.try_into())?;
        counters.first_sequence = sequence as u64;
        counters.first_accepted_at = Timestamp::from_millis(accepted_at_ms);
    }
    Ok(())
}
