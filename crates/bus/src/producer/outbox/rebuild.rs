//! Replaces a damaged outbox with a new file that contains everything readable, and records what is missing.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use rusqlite::{Connection, types::Value};
use rustix::fs::statvfs;
use tidemill_core::{DurationMs, Timestamp};
use tidemill_sqlite::{
    FileError, NewFile, SalvagedRow, generate_quarantine_path, replace_row, salvage_rows, strip_checksum,
};

use super::{
    batch_row::{BatchHeader, OutboxTransaction, has_checksum},
    disk_reserve::release_disk_reserve,
    gap_markers::AffectedSeries,
    loss::{LostRange, OutboxLoss},
    manifest::PartialState,
    schema::{COUNTERS_TABLE, FORMAT, METADATA_TABLE, NOTES_TABLE, OPEN_EVENTS_TABLE, select_page_bytes},
    sequence_set::SequenceSet,
    state::{Counters, Metadata, OutboxState, hash_sequence},
    verification::decode_format_1_shift,
};

/// Further ranges of one loss are merged into the last.
const MAX_RANGES_PER_LOSS: usize = 64;
/// The size of a batch's other columns and of its index entry.
const ROW_OVERHEAD_BYTES: u64 = 64;

/// What the damaged file contained, apart from the batches, which are copied as they are found.
#[derive(Default)]
struct Findings {
    state: PartialState,
    source_rows: Vec<(&'static str, Vec<Value>)>,
    /// Rows without a valid checksum. They are used only if the file turns out to have format 1.
    unverified_rows: Vec<Vec<Value>>,
    /// These sets are candidates for the set of pending batches. The first two omit possibly outdated rows.
    live_sequences: SequenceSet,
    live_indexed_sequences: SequenceSet,
    salvaged_sequences: SequenceSet,
    indexed_sequences: SequenceSet,
    affected_series: AffectedSeries,
    is_format_1: bool,
    /// The disk space that is left for batches.
    available_bytes: u64,
}

/// `known_state` is the state in memory, or else that of the manifest.
pub(super) fn rebuild_outbox(
    path: &Path,
    is_low_memory: bool,
    known_state: PartialState,
) -> Result<(), FileError> {
    release_disk_reserve(path);
    let mut file = NewFile::create(path, &FORMAT, select_page_bytes(is_low_memory))?;
    file.connection.execute_batch("BEGIN")?;
    // An outbox that may evict readings must keep working, even if the disk cannot hold a second copy of them.
    let free_disk_bytes = statvfs(path.with_extension("lock"))
        .ok()
        .filter(|_| is_low_memory)
        .map(|stats| stats.f_bavail * stats.f_frsize);
    let mut findings =
        Findings { available_bytes: free_disk_bytes.unwrap_or(u64::MAX) / 3 * 2, ..Findings::default() };
    salvage_rows(path, FORMAT.schema.len() as u32, |row| findings.add_row(row, &file.connection))?;

    let PartialState { counters: expected, metadata } = findings.merge_state(known_state);
    if metadata.is_none() && is_low_memory {
        // An edge's timestamps are meaningless without their clock corrections.
        file.connection.execute_batch("DELETE FROM batches")?;
        findings = Findings::default();
    }
    let metadata = metadata.unwrap_or_default();
    // Live rows come first, and must replace any others.
    for (table, row) in findings.source_rows.iter().rev() {
        replace_row(&file.connection, table, row)?;
    }
    if let Some(expected) = expected {
        file.connection
            .execute("DELETE FROM batches WHERE sequence < ?", [expected.first_sequence as i64])?;
    }
    let quarantined_path = generate_quarantine_path(path);
    let (counters, loss) =
        findings.count_batches(&file.connection, expected, &metadata, &quarantined_path)?;

    file.connection.execute_batch("COMMIT")?;
    let mut state = OutboxState { counters, metadata: Arc::new(metadata) };
    state.counters.revision = state.counters.revision.max(state.metadata.revision);
    let mut transaction = OutboxTransaction::begin(&mut file.connection, &mut state)?;
    for range in &loss.ranges {
        findings.affected_series.insert_markers(&mut transaction, range)?;
    }
    transaction.state.counters.dropped_reading_count += loss.reading_count.unwrap_or(0);
    transaction.state.edit_metadata().add_loss(loss);
    transaction.commit()?;
    file.install(Some(&quarantined_path))
}

impl Findings {
    fn add_row(&mut self, row: SalvagedRow, target: &Connection) -> Result<(), FileError> {
        let values = &row.values[..];
        if let [_, _, _, _, stored_count, Value::Integer(checksum), Value::Blob(payload)] = values {
            let row_bytes = payload.len() as u64 + ROW_OVERHEAD_BYTES;
            if has_checksum(payload, *checksum)
                && row_bytes <= self.available_bytes
                && let Some(mut header) = BatchHeader::from_payload(payload)
            {
                // The gap markers that replace evicted or lost batches do not count as readings.
                if *stored_count == Value::Integer(0) {
                    header.reading_count = 0;
                }
                if header.insert_row(target, payload)? {
                    self.available_bytes -= row_bytes;
                    self.affected_series.add_batch(payload);
                    self.salvaged_sequences.insert(header.id.sequence);
                    if row.is_live {
                        self.live_sequences.insert(header.id.sequence);
                    }
                }
            }
        } else if let [Value::Text(_), Value::Integer(sequence)] = values {
            self.indexed_sequences.insert(*sequence as u64);
            if row.is_live {
                self.live_indexed_sequences.insert(*sequence as u64);
            }
        } else if !row.is_live {
            // Sending an outdated batch is harmless, but outdated state is not.
        } else if let Some(values) = strip_checksum(COUNTERS_TABLE, values) {
            self.state.counters = self.state.counters.or(Counters::from_row(values));
        } else if let Some(values) = strip_checksum(METADATA_TABLE, values) {
            self.state.metadata = self.state.metadata.take().or_else(|| Metadata::from_row(values));
        } else if let Some(source_row) = [NOTES_TABLE, OPEN_EVENTS_TABLE]
            .into_iter()
            .find_map(|table| Some((table, strip_checksum(table, values)?.to_vec())))
        {
            self.source_rows.push(source_row);
        } else {
            self.unverified_rows.push(row.values);
        }
        Ok(())
    }

    /// Returns the latest version of each part of the state.
    fn merge_state(&mut self, mut known: PartialState) -> PartialState {
        let found = std::mem::take(&mut self.state);
        if let (Some(known_counters), Some(found_counters)) = (known.counters, found.counters) {
            if known_counters.outbox_id != found_counters.outbox_id {
                known = PartialState::default();
            } else if found_counters.revision < known_counters.revision {
                // The lost commits may have closed these events.
                self.source_rows.retain(|(table, _)| *table != OPEN_EVENTS_TABLE);
            }
        }
        // Of equal revisions, `max_by_key` returns the last, which reflects the most acknowledgements.
        let counters =
            found.counters.into_iter().chain(known.counters).max_by_key(|counters| counters.revision);
        let metadata =
            found.metadata.into_iter().chain(known.metadata).max_by_key(|metadata| metadata.revision);
        self.is_format_1 = counters.is_none() && metadata.is_none() && self.source_rows.is_empty();
        if self.is_format_1 { self.decode_format_1_rows() } else { PartialState { counters, metadata } }
    }

    /// Format 1 has no checksums besides those of the batches, so its rows are recognized by their types.
    fn decode_format_1_rows(&mut self) -> PartialState {
        let mut counters = None;
        let mut shifts = BTreeMap::<u64, Option<DurationMs>>::new();
        for row in std::mem::take(&mut self.unverified_rows) {
            match &row[..] {
                [Value::Text(_), Value::Blob(_)] => self.source_rows.push((NOTES_TABLE, row)),
                [Value::Text(_), Value::Integer(_), Value::Integer(_), Value::Integer(_)] => {
                    self.source_rows.push((OPEN_EVENTS_TABLE, row));
                }
                [_, _, _, _, _, _] => counters = counters.or(Counters::from_row(&row)),
                _ => shifts.extend(decode_format_1_shift(&row)),
            }
        }
        let has_shifts = shifts.contains_key(&0);
        PartialState {
            counters: counters.map(|counters| Counters { first_sequence: 1, ..counters }),
            metadata: has_shifts.then(|| Metadata { shifts: Vec::from_iter(shifts), ..Metadata::default() }),
        }
    }

    /// Returns whether the members of `set` in the pending range are exactly the batches that were pending.
    fn is_complete(&self, set: &SequenceSet, expected: &Counters) -> bool {
        let sequences = || set.iter_range(expected.first_sequence..=expected.last_sequence);
        let digest = sequences().fold(0, |digest, sequence| digest ^ hash_sequence(sequence));
        sequences().count() as u64 == expected.batch_count
            && (self.is_format_1 || digest == expected.sequence_digest)
    }

    /// Returns the counters of the salvaged batches, and the record of the others.
    ///
    /// A sequence number without a batch was either acknowledged or lost. Unless the batches or their index are
    /// complete, it is reported as lost.
    fn count_batches(
        &self,
        connection: &Connection,
        expected: Option<Counters>,
        metadata: &Metadata,
        quarantined_path: &Path,
    ) -> rusqlite::Result<(Counters, OutboxLoss)> {
        let pending_set = expected.and_then(|expected| {
            [
                &self.live_sequences,
                &self.live_indexed_sequences,
                &self.salvaged_sequences,
                &self.indexed_sequences,
            ]
            .into_iter()
            .find(|set| self.is_complete(set, &expected))
        });
        let pending_range =
            expected.map_or(1..=i64::MAX as u64, |expected| expected.first_sequence..=expected.last_sequence);
        let is_contiguous = expected.is_some_and(|expected| {
            expected.first_sequence + expected.batch_count == expected.last_sequence + 1
        });
        let mut counters = expected.unwrap_or_else(Counters::with_random_id);
        counters.remove_all_batches();

        let mut ranges: Vec<LostRange> = Vec::new();
        let mut add_range = |mut range: LostRange| {
            range.last_sequence = range.last_sequence.min(*pending_range.end());
            if range.first_sequence > range.last_sequence {
                return;
            }
            if let Some(pending_set) = pending_set {
                let mut lost_sequences = pending_set.iter_range(range.first_sequence..=range.last_sequence);
                let Some(first_sequence) = lost_sequences.next() else { return };
                range.first_sequence = first_sequence;
                range.last_sequence = lost_sequences.last().unwrap_or(first_sequence);
            }
            if ranges.len() == MAX_RANGES_PER_LOSS
                && let Some(previous) = ranges.pop()
            {
                range.first_sequence = previous.first_sequence;
                range.accepted_from = previous.accepted_from;
            }
            ranges.push(range);
        };
        let mut first_sequence = *pending_range.start();
        let mut accepted_from = expected
            .filter(|_| !self.is_format_1)
            .map(|expected| metadata.correct_time(expected.first_sequence, expected.first_accepted_at));
        let mut salvaged_reading_count = 0;
        let mut statement =
            connection.prepare("SELECT sequence, accepted, readings FROM batches ORDER BY sequence")?;
        for row in statement.query_map([], |row| <(i64, i64, i64)>::try_from(row))? {
            let (sequence, accepted_at_ms, reading_count) = row?;
            let sequence = sequence as u64;
            let accepted_at = Timestamp::from_millis(accepted_at_ms);
            let accepted_to = Some(metadata.correct_time(sequence, accepted_at));
            add_range(LostRange { first_sequence, last_sequence: sequence - 1, accepted_from, accepted_to });
            first_sequence = sequence + 1;
            accepted_from = accepted_to;
            if pending_range.contains(&sequence)
                && (is_contiguous || pending_set.unwrap_or(&self.live_sequences).contains(sequence))
            {
                salvaged_reading_count += reading_count as u64;
            }
            if sequence > counters.last_sequence {
                counters.last_accepted_at = accepted_at;
            }
            counters.add_batch(sequence, accepted_at, reading_count as u64);
        }
        let accepted_to =
            expected.map(|expected| metadata.correct_time(expected.last_sequence, expected.last_accepted_at));
        add_range(LostRange { first_sequence, last_sequence: u64::MAX, accepted_from, accepted_to });
        // Later batches must not get a sequence number to which an earlier clock correction applies.
        counters.last_sequence =
            counters.last_sequence.max(metadata.find_shift(u64::MAX).0.saturating_sub(1));
        let is_count_exact = is_contiguous || pending_set.is_some();
        // Salvaged batches that had been acknowledged lower an estimate, but must not hide the loss.
        let min_count = u64::from(!is_count_exact);
        let reading_count = expected.map(|expected| {
            if ranges.is_empty() {
                0
            } else {
                expected.reading_count.saturating_sub(salvaged_reading_count).max(min_count)
            }
        });
        Ok((
            counters,
            OutboxLoss {
                ranges,
                reading_count,
                is_count_exact,
                quarantined_path: quarantined_path.to_owned(),
            },
        ))
    }
}
