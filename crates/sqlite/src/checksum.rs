//! Rows whose last column is a CRC-32 of the table's name and all other columns. The checksum also identifies
//! the table of a salvaged row.

use rusqlite::{Connection, params_from_iter, types::Value};

use crate::error::build_corruption_error;

/// Each value is hashed as a type byte and 8 little-endian bytes: the number, or the length before the content.
fn compute_checksum(table: &str, values: &[Value]) -> i64 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(table.as_bytes());
    for value in values {
        let (type_byte, number, content): (u8, u64, &[u8]) = match value {
            Value::Null => (0, 0, &[]),
            Value::Integer(integer) => (1, *integer as u64, &[]),
            Value::Real(real) => (2, real.to_bits(), &[]),
            Value::Text(text) => (3, text.len() as u64, text.as_bytes()),
            Value::Blob(blob) => (4, blob.len() as u64, blob),
        };
        hasher.update(&[type_byte]);
        hasher.update(&number.to_le_bytes());
        hasher.update(content);
    }
    hasher.finalize().into()
}

/// Stores `values` and their checksum, replacing any row of `table` that has the same primary key.
pub fn replace_row(connection: &Connection, table: &str, values: &[Value]) -> rusqlite::Result<()> {
    let checksum = Value::Integer(compute_checksum(table, values));
    let statement = format!("REPLACE INTO {table} VALUES ({}?)", "?, ".repeat(values.len()));
    connection.prepare_cached(&statement)?.execute(params_from_iter(values.iter().chain([&checksum])))?;
    Ok(())
}

/// Returns `row` without its checksum, or `None` unless it is an intact row of `table`.
pub fn strip_checksum<'a>(table: &str, row: &'a [Value]) -> Option<&'a [Value]> {
    let (checksum, values) = row.split_last()?;
    (*checksum == Value::Integer(compute_checksum(table, values))).then_some(values)
}

/// Returns all rows of `table` without their checksums. A wrong checksum is a corruption error.
pub fn read_rows(connection: &Connection, table: &str) -> rusqlite::Result<Vec<Vec<Value>>> {
    let mut statement = connection.prepare(&format!("SELECT * FROM {table}"))?;
    let column_count = statement.column_count();
    let rows = statement.query_map([], |row| {
        let mut values = (0..column_count).map(|index| row.get(index)).collect::<Result<Vec<Value>, _>>()?;
        if strip_checksum(table, &values).is_none() {
            return Err(build_corruption_error(format!("a row of the table {table} has a wrong checksum")));
        }
        values.pop();
        Ok(values)
    })?;
    rows.collect()
}
