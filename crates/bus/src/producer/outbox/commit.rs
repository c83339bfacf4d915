//! The source's operations: committing readings, and reloading its state after a restart.

use rusqlite::{Transaction, params, types::Value};
use tidemill_core::{Column, Event, EventState, SeriesName, Timestamp};
use tidemill_sqlite::{read_rows, replace_row};
use tidemill_wire::BatchId;

use super::{
    batch::{Priority, Readings, encode_readings},
    batch_row::BatchHeader,
    error::OutboxError,
    eviction::enforce_size_limit,
    handle::Outbox,
    schema::{NOTES_TABLE, OPEN_EVENTS_TABLE},
};

impl Outbox {
    /// Durably stores `readings` in one transaction, together with the state updates and the open events.
    pub fn commit(
        &self,
        readings: &Readings,
        accepted_at: Timestamp,
        priority: Priority,
    ) -> Result<(), OutboxError> {
        if readings.has_nothing_to_commit() {
            return Ok(());
        }
        let (sendable_batches, sync_result) = self.run_with_recovery(|database| {
            let is_fully_acknowledged = database.is_fully_acknowledged;
            let mut transaction = database.begin_transaction()?;
            if is_fully_acknowledged {
                transaction.delete_all_batches()?;
            }
            let mut sequence = transaction.state.counters.last_sequence;
            let batches = encode_readings(readings, accepted_at, || {
                sequence += 1;
                BatchId { producer_id: self.producer_id, sequence }
            });
            update_source_state(&transaction.sql, &readings.state_updates)?;
            for (batch, reading_count) in &batches {
                let id = BatchId { producer_id: self.producer_id, sequence: batch.sequence };
                let header =
                    BatchHeader { id, kind: batch.kind, accepted_at, reading_count: *reading_count as u64 };
                transaction.insert_batch(&header, &batch.payload)?;
            }
            transaction.state.counters.last_accepted_at = accepted_at;
            transaction.state.counters.revision += 1;
            update_open_events(&transaction.sql, &readings.events)?;
            if let Some(limit) = self.limit {
                enforce_size_limit(&mut transaction, limit, &self.path)?;
            }
            transaction.commit()?;
            database.is_fully_acknowledged = false;
            // A provisional batch cannot be sent until its clock correction is known.
            let correction = database.state.get_clock_correction();
            let sendable_batches =
                batches.into_iter().filter_map(|(batch, _)| Some(batch.with_clock_correction(correction?)));
            Ok((Vec::from_iter(sendable_batches), database.sync_wal(&self.path)))
        })?;
        // The batches are in the file even if the sync fails, so the publisher is notified in either case.
        for batch in sendable_batches {
            let _ = self.commit_sender.send((batch, priority));
        }
        sync_result
    }

    /// Returns the events that were open at the latest commit.
    pub fn read_open_events(&self) -> Result<Vec<(SeriesName, Event)>, OutboxError> {
        let decode_row = |row: Vec<Value>| {
            let [Value::Text(series), Value::Integer(start), Value::Integer(end), Value::Integer(hold)] =
                &row[..]
            else {
                return None;
            };
            let event = Event {
                start: Timestamp::from_millis(*start),
                end: Timestamp::from_millis(*end),
                state: EventState::Open,
                hold_timeout: (*hold).try_into().ok()?,
                revision: 0,
            };
            Some((series.parse().ok()?, event))
        };
        let rows = self.run_with_recovery(|database| read_rows(&database.connection, OPEN_EVENTS_TABLE))?;
        Ok(rows.into_iter().filter_map(decode_row).collect())
    }

    /// Returns the keys and values that were committed through [`Readings::state_updates`].
    pub fn read_source_state(&self) -> Result<Vec<(String, Vec<u8>)>, OutboxError> {
        let decode_row = |row: Vec<Value>| match <[Value; 2]>::try_from(row) {
            Ok([Value::Text(key), Value::Blob(value)]) => Some((key, value)),
            _ => None,
        };
        let rows = self.run_with_recovery(|database| read_rows(&database.connection, NOTES_TABLE))?;
        Ok(rows.into_iter().filter_map(decode_row).collect())
    }
}

fn update_source_state(
    transaction: &Transaction,
    updates: &[(String, Option<Vec<u8>>)],
) -> rusqlite::Result<()> {
    for (key, value) in updates {
        match value {
            Some(value) => {
                replace_row(transaction, NOTES_TABLE, &[key.clone().into(), value.clone().into()])?
            }
            None => _ = transaction.prepare_cached("DELETE FROM notes WHERE key = ?")?.execute([key])?,
        }
    }
    Ok(())
}

fn update_open_events(transaction: &Transaction, columns: &[Column<Event>]) -> rusqlite::Result<()> {
    for column in columns {
        let series = column.series.as_str();
        let Some(latest_event) = column.records.iter().max() else { continue };
        if latest_event.state == EventState::Open {
            let row = [
                series.to_owned().into(),
                latest_event.start.as_millis().into(),
                latest_event.end.as_millis().into(),
                latest_event.hold_timeout.into(),
            ];
            replace_row(transaction, OPEN_EVENTS_TABLE, &row)?;
        } else {
            transaction
                .prepare_cached("DELETE FROM open_events WHERE series = ? AND start <= ?")?
                .execute(params![series, latest_event.start.as_millis()])?;
        }
    }
    Ok(())
}
