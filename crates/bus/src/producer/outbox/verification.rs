//! Verifies an outbox when it is opened, and migrates one of format 1.

use rusqlite::{Connection, types::Value};
use tidemill_sqlite::{build_corruption_error, check_integrity, read_rows, replace_row};

use super::{
    batch_row::{BatchHeader, advance_first_sequence, has_checksum},
    schema::{COUNTERS_TABLE, FORMAT, METADATA_TABLE, NOTES_TABLE, OPEN_EVENTS_TABLE},
    state::{Counters, Metadata, OutboxState, hash_sequence},
};

/// Reading a larger file would delay the start of recording, so its batches are verified as they are sent.
const MAX_FULLY_VERIFIED_BYTES: i64 = 64 << 20;

/// Returns the state of the outbox, or a corruption error.
pub(super) fn verify_outbox(connection: &mut Connection, version: i32) -> rusqlite::Result<OutboxState> {
    let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    let is_small = connection.query_row(query, [], |row| row.get::<_, i64>(0))? <= MAX_FULLY_VERIFIED_BYTES;
    if is_small {
        check_integrity(connection, None)?;
    }
    if version < FORMAT.version {
        migrate_format_1(connection).map_err(|error| match error {
            // The error names a missing table or column.
            rusqlite::Error::SqlInputError { .. } => build_corruption_error(error.to_string()),
            _ if error.sqlite_error_code() == Some(rusqlite::ErrorCode::Unknown) => {
                build_corruption_error(error.to_string())
            }
            _ => error,
        })?;
    }
    for table in [COUNTERS_TABLE, METADATA_TABLE, NOTES_TABLE, OPEN_EVENTS_TABLE] {
        check_integrity(connection, Some(table))?;
        read_rows(connection, table)?;
    }
    let state = OutboxState::read_rows(connection)?;
    if is_small {
        verify_batches(connection, &state.counters)?;
    }
    Ok(state)
}

fn verify_batches(connection: &Connection, expected: &Counters) -> rusqlite::Result<()> {
    let mut actual = Counters::default();
    let mut statement =
        connection.prepare("SELECT sequence, run, accepted, readings, checksum, payload FROM batches")?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        let (sequence, producer_id, accepted_at_ms, reading_count, checksum, payload): (
            i64,
            i64,
            i64,
            i64,
            i64,
            Vec<u8>,
        ) = row.try_into()?;
        let header = BatchHeader::from_payload(&payload)
            .filter(|header| {
                has_checksum(&payload, checksum)
                    && header.id.sequence == sequence as u64
                    && header.id.producer_id == producer_id as u64
                    && header.accepted_at.as_millis() == accepted_at_ms
            })
            .ok_or_else(|| build_corruption_error(format!("the batch {sequence} is corrupt")))?;
        actual.add_batch(header.id.sequence, header.accepted_at, reading_count as u64);
    }
    let get_totals =
        |counters: &Counters| (counters.batch_count, counters.reading_count, counters.sequence_digest);
    if get_totals(&actual) != get_totals(expected) {
        return Err(build_corruption_error("the batches do not match the outbox's counters"));
    }
    Ok(())
}

/// Rewrites the small tables with checksums, in one transaction. The batches stay as they are.
fn migrate_format_1(connection: &mut Connection) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    let take_table = |table: &str| -> rusqlite::Result<Vec<Vec<Value>>> {
        let mut statement = transaction.prepare(&format!("SELECT * FROM {table} ORDER BY 1"))?;
        let column_count = statement.column_count();
        let rows = statement
            .query_map([], |row| (0..column_count).map(|index| row.get(index)).collect())?
            .collect::<Result<_, _>>()?;
        transaction.execute_batch(&format!("DROP TABLE {table}"))?;
        Ok(rows)
    };
    let counters = take_table(COUNTERS_TABLE)?.first().and_then(|row| Counters::from_row(row));
    let shifts: Option<Vec<_>> = take_table("shifts")?.iter().map(|row| decode_format_1_shift(row)).collect();
    let (mut counters, shifts) =
        counters.zip(shifts).ok_or_else(|| build_corruption_error("the outbox's state is missing"))?;
    let source_tables =
        [(OPEN_EVENTS_TABLE, take_table(OPEN_EVENTS_TABLE)?), (NOTES_TABLE, take_table(NOTES_TABLE)?)];

    FORMAT.create_tables(&transaction)?;
    for (table, rows) in source_tables {
        rows.iter().try_for_each(|row| replace_row(&transaction, table, row))?;
    }
    let query = "SELECT sequence FROM batches INDEXED BY batches_by_kind";
    for sequence in transaction.prepare(query)?.query_map([], |row| row.get::<_, i64>(0))? {
        counters.sequence_digest ^= hash_sequence(sequence? as u64);
    }
    counters.first_sequence = counters.last_sequence + 1;
    advance_first_sequence(&transaction, &mut counters)?;
    counters.write_row(&transaction)?;
    Metadata { shifts, ..Metadata::default() }.write_row(&transaction)?;
    transaction.commit()
}

/// Decodes a row of the table `shifts` into an entry of [`Metadata::shifts`].
pub(super) fn decode_format_1_shift(row: &[Value]) -> Option<(u64, Option<i64>)> {
    match row {
        [Value::Integer(first_sequence), Value::Integer(shift)] => {
            Some((*first_sequence as u64, Some(*shift)))
        }
        [Value::Integer(first_sequence), Value::Null] => Some((*first_sequence as u64, None)),
        _ => None,
    }
}
