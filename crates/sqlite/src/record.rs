//! Decodes the record of a b-tree cell. No byte of it is trusted.

use std::collections::HashSet;

use rusqlite::types::Value;

use crate::pages::{PageReader, read_u32};

/// A row of a table, or an entry of an index. Its values may be damaged.
#[derive(Debug)]
pub struct Record {
    pub(crate) rowid: Option<i64>,
    pub(crate) values: Vec<Value>,
    /// False if the record is malformed or cut off. It then has its leading values, the last perhaps in part.
    pub(crate) is_complete: bool,
}

impl Record {
    /// Returns the rowid of a row, or the one to which an index entry refers.
    pub fn get_rowid(&self) -> Option<i64> {
        self.rowid.or_else(|| self.get_integer(self.values.len().checked_sub(1)?))
    }

    pub fn get_integer(&self, column: usize) -> Option<i64> {
        if let Value::Integer(integer) = self.values.get(column)? { Some(*integer) } else { None }
    }

    /// Accepts text too, because the two types differ in one bit.
    pub fn get_bytes(&self, column: usize) -> Option<&[u8]> {
        match self.values.get(column)? {
            Value::Blob(bytes) => Some(bytes),
            Value::Text(text) => Some(text.as_bytes()),
            _ => None,
        }
    }

    pub fn get_text(&self, column: usize) -> Option<&str> {
        str::from_utf8(self.get_bytes(column)?).ok()
    }
}

pub(crate) fn decode_cell(reader: &PageReader, mut cell: &[u8], has_rowid: bool) -> Option<Record> {
    let record_bytes = u32::try_from(take_varint(&mut cell)?).ok()? as usize;
    let rowid = if has_rowid { Some(take_varint(&mut cell)? as i64) } else { None };
    let local_bytes = compute_local_bytes(record_bytes, reader.page_bytes, has_rowid);
    let mut bytes = cell[..local_bytes.min(cell.len())].to_vec();
    let mut overflow_pages = HashSet::new();
    let mut next_page = read_u32(cell, local_bytes);
    while bytes.len() < record_bytes
        && let Some(number) = next_page.filter(|number| overflow_pages.insert(*number))
        && let Some(page) = reader.read_page(number)
    {
        bytes.extend_from_slice(&page[4..page.len().min(4 + record_bytes - bytes.len())]);
        next_page = read_u32(&page, 0);
    }
    let mut values = Vec::new();
    let is_complete = decode_values(&bytes, &mut values).is_some() && bytes.len() == record_bytes;
    (!values.is_empty()).then_some(Record { rowid, values, is_complete })
}

/// Returns how much of a record is stored in its cell. The rest is on overflow pages.
fn compute_local_bytes(record_bytes: usize, page_bytes: usize, has_rowid: bool) -> usize {
    let max_bytes = if has_rowid { page_bytes - 35 } else { (page_bytes - 12) * 64 / 255 - 23 };
    if record_bytes <= max_bytes {
        return record_bytes;
    }
    let min_bytes = (page_bytes - 12) * 32 / 255 - 23;
    let local_bytes = min_bytes + (record_bytes - min_bytes) % (page_bytes - 4);
    if local_bytes <= max_bytes { local_bytes } else { min_bytes }
}

fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for _ in 0..8 {
        let byte = *input.split_off_first()?;
        value = value << 7 | u64::from(byte & 0x7F);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value << 8 | u64::from(*input.split_off_first()?))
}

/// Returns `None` if `record` is malformed. `values` then has those before the fault.
fn decode_values(record: &[u8], values: &mut Vec<Value>) -> Option<()> {
    let (mut header, mut body) = record.split_at_checked(take_varint(&mut { record })? as usize)?;
    take_varint(&mut header)?;
    let mut is_text_valid = true;
    while !header.is_empty() {
        let serial_type = take_varint(&mut header)? as usize;
        let content_bytes = match serial_type {
            ..12 => *[0, 1, 2, 3, 4, 6, 8, 8, 0, 0].get(serial_type)?,
            _ => (serial_type - 12) / 2,
        };
        let Some(content) = body.split_off(..content_bytes) else {
            values.extend((serial_type >= 12).then(|| Value::Blob(body.to_vec())));
            return None;
        };
        values.push(match serial_type {
            0 => Value::Null,
            1..=6 => {
                let sign_extension = i64::from(content[0] as i8) >> 7;
                Value::Integer(
                    content.iter().fold(sign_extension, |value, byte| value << 8 | i64::from(*byte)),
                )
            }
            7 => Value::Real(f64::from_be_bytes(content.try_into().ok()?)),
            8 | 9 => Value::Integer(serial_type as i64 - 8),
            _ if serial_type.is_multiple_of(2) => Value::Blob(content.to_vec()),
            _ => String::from_utf8(content.to_vec()).map(Value::Text).unwrap_or_else(|error| {
                is_text_valid = false;
                Value::Blob(error.into_bytes())
            }),
        });
    }
    (is_text_valid && body.is_empty()).then_some(())
}
