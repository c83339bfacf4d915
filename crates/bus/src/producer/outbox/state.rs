//! The outbox's bookkeeping. It is held in memory, and stored both in the database and in the manifest.

use std::sync::Arc;

use rusqlite::{Connection, types::Value};
use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Timestamp};
use tidemill_sqlite::{build_corruption_error, read_rows, replace_row};

use super::{
    loss::OutboxLoss,
    schema::{COUNTERS_TABLE, METADATA_TABLE},
};

/// Older losses remain only in [`Counters::dropped_reading_count`].
const MAX_LOSSES: usize = 100;
pub(super) const COUNTER_COUNT: usize = 10;

/// The values that change with each commit. Times are without their clock correction.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Counters {
    /// A random ID that is chosen when the outbox is created.
    pub outbox_id: u64,
    pub last_sequence: u64,
    pub last_accepted_at: Timestamp,
    pub batch_count: u64,
    pub reading_count: u64,
    pub dropped_reading_count: u64,
    /// No pending batch has a lower sequence number.
    pub first_sequence: u64,
    pub first_accepted_at: Timestamp,
    /// The XOR of [`hash_sequence`] over the pending batches. It shows whether a set of batches is complete.
    pub sequence_digest: u64,
    /// Grows with each synced transaction.
    pub revision: u64,
}

/// The finalizer of SplitMix64. The results are stored on disk.
pub(super) fn hash_sequence(sequence: u64) -> u64 {
    let hash = (sequence ^ (sequence >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    hash ^ (hash >> 31)
}

impl Counters {
    pub fn with_random_id() -> Counters {
        Counters { outbox_id: rand::random_range(1..i64::MAX as u64), ..Counters::default() }
    }

    pub fn add_batch(&mut self, sequence: u64, accepted_at: Timestamp, reading_count: u64) {
        if self.batch_count == 0 || sequence < self.first_sequence {
            self.first_sequence = sequence;
            self.first_accepted_at = accepted_at;
        }
        self.last_sequence = self.last_sequence.max(sequence);
        self.batch_count += 1;
        self.reading_count = self.reading_count.saturating_add(reading_count);
        self.sequence_digest ^= hash_sequence(sequence);
    }

    pub fn remove_batch(&mut self, sequence: u64, reading_count: u64) {
        self.batch_count = self.batch_count.saturating_sub(1);
        self.reading_count = self.reading_count.saturating_sub(reading_count);
        self.sequence_digest ^= hash_sequence(sequence);
        if self.batch_count == 0 {
            self.remove_all_batches();
        }
    }

    pub fn remove_all_batches(&mut self) {
        self.batch_count = 0;
        self.reading_count = 0;
        self.sequence_digest = 0;
        self.first_sequence = self.last_sequence + 1;
    }

    /// Returns the values in the order of the table's columns.
    pub fn to_integers(self) -> [i64; COUNTER_COUNT] {
        [
            self.outbox_id as i64,
            self.last_sequence as i64,
            self.last_accepted_at.as_millis(),
            self.batch_count as i64,
            self.reading_count as i64,
            self.dropped_reading_count as i64,
            self.first_sequence as i64,
            self.first_accepted_at.as_millis(),
            self.sequence_digest as i64,
            self.revision as i64,
        ]
    }

    /// Missing trailing values are zero, since format 1 has only the first six columns.
    pub fn from_integers(integers: &[i64]) -> Counters {
        let get_integer = |index: usize| integers.get(index).copied().unwrap_or(0);
        Counters {
            outbox_id: get_integer(0) as u64,
            last_sequence: get_integer(1) as u64,
            last_accepted_at: Timestamp::from_millis(get_integer(2)),
            batch_count: get_integer(3) as u64,
            reading_count: get_integer(4) as u64,
            dropped_reading_count: get_integer(5) as u64,
            first_sequence: get_integer(6) as u64,
            first_accepted_at: Timestamp::from_millis(get_integer(7)),
            sequence_digest: get_integer(8) as u64,
            revision: get_integer(9) as u64,
        }
    }

    pub fn from_row(row: &[Value]) -> Option<Counters> {
        let integers =
            row.iter().map(|value| if let Value::Integer(integer) = value { Some(*integer) } else { None });
        Some(Counters::from_integers(&integers.collect::<Option<Vec<_>>>()?))
    }

    pub fn write_row(self, connection: &Connection) -> rusqlite::Result<()> {
        replace_row(connection, COUNTERS_TABLE, &self.to_integers().map(Value::Integer))
    }
}

/// The values that rarely change. They are stored as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Metadata {
    /// The [`Counters::revision`] of the last change.
    pub revision: u64,
    /// In ascending order: a sequence number, and the clock correction of the batches from there on, or `None`
    /// while they are provisional.
    pub shifts: Vec<(u64, Option<DurationMs>)>,
    pub losses: Vec<OutboxLoss>,
}

impl Default for Metadata {
    fn default() -> Metadata {
        Metadata { revision: 0, shifts: vec![(0, Some(0))], losses: Vec::new() }
    }
}

impl Metadata {
    /// Returns the entry of `shifts` that applies to the batch `sequence`.
    pub fn find_shift(&self, sequence: u64) -> (u64, Option<DurationMs>) {
        self.shifts
            .iter()
            .rfind(|(first_sequence, _)| *first_sequence <= sequence)
            .copied()
            .unwrap_or_default()
    }

    /// Applies the clock correction of the batch `sequence`, unless that batch is provisional.
    pub fn correct_time(&self, sequence: u64, time: Timestamp) -> Timestamp {
        time.saturating_add(self.find_shift(sequence).1.unwrap_or(0))
    }

    pub fn add_loss(&mut self, loss: OutboxLoss) {
        self.losses.push(loss);
        self.losses.drain(..self.losses.len().saturating_sub(MAX_LOSSES));
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("the metadata serializes to JSON")
    }

    pub fn from_row(row: &[Value]) -> Option<Metadata> {
        let [_, Value::Blob(json)] = row else { return None };
        serde_json::from_slice(json).ok()
    }

    pub fn write_row(&self, connection: &Connection) -> rusqlite::Result<()> {
        replace_row(connection, METADATA_TABLE, &[Value::Integer(1), Value::Blob(self.to_json())])
    }
}

#[derive(Debug, Clone)]
pub(super) struct OutboxState {
    pub counters: Counters,
    pub metadata: Arc<Metadata>,
}

impl OutboxState {
    pub fn read_rows(connection: &Connection) -> rusqlite::Result<OutboxState> {
        let counters = read_rows(connection, COUNTERS_TABLE)?.first().and_then(|row| Counters::from_row(row));
        let metadata = read_rows(connection, METADATA_TABLE)?.first().and_then(|row| Metadata::from_row(row));
        let (counters, metadata) =
            counters.zip(metadata).ok_or_else(|| build_corruption_error("the outbox's state is missing"))?;
        Ok(OutboxState { counters, metadata: Arc::new(metadata) })
    }

    /// The offset that is added to the timestamps of new batches, or `None` while it is unknown.
    pub fn get_clock_correction(&self) -> Option<DurationMs> {
        self.metadata.find_shift(u64::MAX).1
    }

    /// Starts a new revision, so the caller must sync its transaction.
    pub fn edit_metadata(&mut self) -> &mut Metadata {
        self.counters.revision += 1;
        let metadata = Arc::make_mut(&mut self.metadata);
        metadata.revision = self.counters.revision;
        metadata
    }
}
