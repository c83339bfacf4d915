//! Maps documents to rows, and document queries to SQL.
//!
//! The column `head` holds a document without its `data` field, which has its own column. The other
//! columns are copies of fields, for the indexes. A row whose columns disagree is read as a document that
//! fails verification, so that the damage affects only that document.

use bson::{DateTime, RawBinaryRef, RawDocument, RawDocumentBuf, spec::BinarySubtype};
use rusqlite::{Connection, OptionalExtension, Params, Row, Transaction, params, types::ValueRef};

use crate::backend::{
    collection::{Collection, field},
    interface::{ConditionalWrite, DocumentQuery, Projection, Revision, prefix_upper_bound},
    patch::apply_patch,
};

/// Writes `document` unless its key exists with a revision other than `expected_revision`. Returns
/// whether it was written.
pub(super) fn upsert_document(
    transaction: &Transaction,
    collection: Collection,
    document: &RawDocument,
    expected_revision: Revision,
) -> rusqlite::Result<bool> {
    let mut head = RawDocumentBuf::new();
    let mut data = None;
    for (name, value) in document.iter().flatten() {
        match value.as_binary().filter(|_| name.as_str() == field::DATA) {
            Some(binary) => data = Some(binary.bytes),
            None => head.append(name, value),
        }
    }
    let get_time = |name| head.get_datetime(name).ok().map(|time| time.timestamp_millis());
    let mut statement = transaction.prepare_cached(&format!(
        "INSERT INTO {} VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (key)
         DO UPDATE SET revision = ?2, series = ?3, start = ?4, end = ?5, head = ?6, data = ?7 WHERE revision = ?8",
        collection.name()
    ))?;
    let row_count = statement.execute(params![
        head.get_str(field::ID).ok(),
        head.get_i64(field::REVISION).ok(),
        head.get_str(field::SERIES).ok(),
        get_time(field::START),
        get_time(field::END),
        head.as_bytes(),
        data,
        expected_revision.0
    ])?;
    Ok(row_count == 1)
}

/// Sets the fields of `patch`, none of which may have a column of its own except `_id` and `revision`.
/// Returns whether the document exists with the expected revision.
pub(super) fn patch_document(
    transaction: &Transaction,
    collection: Collection,
    patch: &ConditionalWrite,
) -> rusqlite::Result<bool> {
    let table = collection.name();
    let patched_head = transaction
        .prepare_cached(&format!("SELECT head FROM {table} WHERE key = ? AND revision = ?"))?
        .query_row(params![patch.key, patch.expected_revision.0], |row| {
            let head = RawDocument::from_bytes(get_bytes(row.get_ref(0)?)).ok();
            Ok(head.and_then(|head| apply_patch(head, &patch.document)))
        })
        .optional()?;
    let Some(head) = patched_head.flatten() else { return Ok(false) };
    transaction
        .prepare_cached(&format!("UPDATE {table} SET revision = ?, head = ? WHERE key = ?"))?
        .execute(params![patch.new_revision.0, head.as_bytes(), patch.key])?;
    Ok(true)
}

/// A damaged value can have any type.
fn get_bytes(value: ValueRef<'_>) -> &[u8] {
    value.as_bytes().unwrap_or_default()
}

fn append_binary(document: &mut RawDocumentBuf, name: &'static str, bytes: &[u8]) {
    document.append(field::to_cstr(name), RawBinaryRef { subtype: BinarySubtype::Generic, bytes });
}

/// The columns that copy fields of `head`.
struct IndexColumns<'a> {
    key: ValueRef<'a>,
    revision: ValueRef<'a>,
    series: ValueRef<'a>,
    start: ValueRef<'a>,
    end: ValueRef<'a>,
}

impl IndexColumns<'_> {
    /// Returns the document in `head`, or `None` if it is malformed or contradicts the columns.
    fn decode_head(&self, head: &[u8]) -> Option<RawDocumentBuf> {
        let head = RawDocument::from_bytes(head).ok()?;
        let [mut key, mut revision, mut series, mut start, mut end] = [ValueRef::Null; 5];
        for element in head.iter_elements() {
            let element = element.ok()?;
            let get_text = || element.value().ok()?.as_str().map(ValueRef::from);
            let get_time =
                || Some(ValueRef::Integer(element.value().ok()?.as_datetime()?.timestamp_millis()));
            match element.key().as_str() {
                field::ID => key = get_text()?,
                field::REVISION => revision = ValueRef::Integer(element.value().ok()?.as_i64()?),
                field::SERIES => series = get_text().unwrap_or(ValueRef::Null),
                field::START => start = get_time().unwrap_or(ValueRef::Null),
                field::END => end = get_time().unwrap_or(ValueRef::Null),
                _ => {}
            }
        }
        if [key, series, start, end] != [self.key, self.series, self.start, self.end] {
            return None;
        }
        if revision == self.revision {
            return Some(head.to_owned());
        }
        // Any revision is valid, provided that it is the one with which a conditional write is compared.
        let mut fields = RawDocumentBuf::new();
        fields.append(field::to_cstr(field::REVISION), self.revision.as_i64().ok()?);
        apply_patch(head, &fields)
    }

    /// Returns a document that fails verification, has the row's key and bounds, and preserves `head`.
    fn build_damaged_document(&self, head: &[u8]) -> RawDocumentBuf {
        let mut document = RawDocumentBuf::new();
        document.append(field::to_cstr(field::ID), &*String::from_utf8_lossy(get_bytes(self.key)));
        if let Ok(revision) = self.revision.as_i64() {
            document.append(field::to_cstr(field::REVISION), revision);
        }
        if let Ok(series) = self.series.as_str() {
            document.append(field::to_cstr(field::SERIES), series);
        }
        for (name, time) in [(field::START, self.start), (field::END, self.end)] {
            if let Ok(epoch_ms) = time.as_i64() {
                document.append(field::to_cstr(name), DateTime::from_millis(epoch_ms));
            }
        }
        let cause = "its header is malformed, or contradicts the indexed columns of its row";
        document.append(field::to_cstr(field::DAMAGE), cause);
        append_binary(&mut document, "head", head);
        document
    }
}

/// The columns that [`decode_row`] expects after `head` and `data`.
const INDEX_COLUMNS: &str = "key, revision, series, start, end";

fn read_index_columns<'a>(row: &'a Row) -> rusqlite::Result<IndexColumns<'a>> {
    Ok(IndexColumns {
        key: row.get_ref(2)?,
        revision: row.get_ref(3)?,
        series: row.get_ref(4)?,
        start: row.get_ref(5)?,
        end: row.get_ref(6)?,
    })
}

pub(super) fn join_document(mut head: RawDocumentBuf, data: Option<&[u8]>) -> RawDocumentBuf {
    if let Some(data) = data {
        append_binary(&mut head, field::DATA, data);
    }
    head
}

fn decode_row(row: &Row) -> rusqlite::Result<RawDocumentBuf> {
    let head = get_bytes(row.get_ref(0)?);
    let columns = read_index_columns(row)?;
    let head = columns.decode_head(head).unwrap_or_else(|| columns.build_damaged_document(head));
    let data = row.get_ref(1)?;
    Ok(join_document(head, (data != ValueRef::Null).then(|| get_bytes(data))))
}

/// Counts the rows whose `head` is malformed or contradicts the other columns.
pub(super) fn count_inconsistent_rows(
    connection: &Connection,
    collection: Collection,
) -> rusqlite::Result<usize> {
    let sql = format!("SELECT head, typeof(data), {INDEX_COLUMNS} FROM {}", collection.name());
    let is_inconsistent =
        |row: &Row| Ok(read_index_columns(row)?.decode_head(get_bytes(row.get_ref(0)?)).is_none());
    let mut statement = connection.prepare(&sql)?;
    let results = statement.query_map([], is_inconsistent)?;
    results.map(|result| result.map(usize::from)).sum()
}

/// Runs queries on one table.
pub(super) struct TableReader<'a> {
    connection: &'a Connection,
    select_clause: String,
}

impl<'a> TableReader<'a> {
    pub fn new(connection: &'a Connection, collection: Collection, projection: Projection) -> Self {
        let data_column = if projection == Projection::Full { "data" } else { "NULL" };
        TableReader {
            connection,
            select_clause: format!("SELECT head, {data_column}, {INDEX_COLUMNS} FROM {}", collection.name()),
        }
    }

    pub fn run_query(&self, query: DocumentQuery) -> rusqlite::Result<Vec<RawDocumentBuf>> {
        match query {
            DocumentQuery::Keys(keys) => keys.iter().try_fold(Vec::new(), |mut documents, key| {
                documents.extend(self.select_all("key = ?", [key])?);
                Ok(documents)
            }),
            DocumentQuery::Prefix { prefix, max_bytes } => self.select_rows(
                "key >= ? AND key < ? ORDER BY key",
                [&prefix, &prefix_upper_bound(&prefix)],
                max_bytes,
            ),
            DocumentQuery::PrefixAfter { prefix, after_key, max_bytes } => self.select_rows(
                "key > ? AND key < ? ORDER BY key",
                [after_key, prefix_upper_bound(&prefix)],
                max_bytes,
            ),
            DocumentQuery::Last { prefix } => self.select_all(
                "key >= ? AND key < ? ORDER BY key DESC LIMIT 1",
                [&prefix, &prefix_upper_bound(&prefix)],
            ),
            DocumentQuery::KeyRange { from, to, limit } => {
                self.select_all("key >= ? AND key < ? ORDER BY key LIMIT ?", params![from, to, limit])
            }
            DocumentQuery::Overlapping { series, range, limit } => self.select_all(
                "series = ? AND end >= ? AND start < ? ORDER BY end LIMIT ?",
                params![series, range.from.as_millis(), range.to.as_millis(), limit],
            ),
            DocumentQuery::EndingBefore { series, time, limit } => self.select_all(
                "series = ? AND end < ? ORDER BY end DESC LIMIT ?",
                params![series, time.as_millis(), limit],
            ),
            DocumentQuery::KeyRanges { ranges, limit } => {
                self.run_query_per_item(ranges, limit, |(from, to), limit| DocumentQuery::KeyRange {
                    from,
                    to,
                    limit,
                })
            }
            DocumentQuery::OverlappingAny { series, range, limit } => {
                self.run_query_per_item(series, limit, |series, limit| DocumentQuery::Overlapping {
                    series,
                    range,
                    limit,
                })
            }
            DocumentQuery::LastOfEach { series, time } => {
                self.run_query_per_item(series, u32::MAX, |series, _| DocumentQuery::EndingBefore {
                    series,
                    time,
                    limit: 1,
                })
            }
        }
    }

    /// Concatenates the results of one query per item. `build_query` receives the unused part of `limit`.
    fn run_query_per_item<T>(
        &self,
        items: Vec<T>,
        limit: u32,
        build_query: impl Fn(T, u32) -> DocumentQuery,
    ) -> rusqlite::Result<Vec<RawDocumentBuf>> {
        items.into_iter().try_fold(Vec::new(), |mut documents, item| {
            documents.extend(self.run_query(build_query(item, limit - documents.len() as u32))?);
            Ok(documents)
        })
    }

    fn select_all(&self, condition: &str, parameters: impl Params) -> rusqlite::Result<Vec<RawDocumentBuf>> {
        self.select_rows(condition, parameters, usize::MAX)
    }

    /// Stops after the row with which the documents reach `max_bytes`.
    fn select_rows(
        &self,
        condition: &str,
        parameters: impl Params,
        max_bytes: usize,
    ) -> rusqlite::Result<Vec<RawDocumentBuf>> {
        let mut statement =
            self.connection.prepare_cached(&format!("{} WHERE {condition}", self.select_clause))?;
        let mut rows = statement.query(parameters)?;
        let mut documents = Vec::new();
        let mut byte_count = 0;
        while byte_count < max_bytes
            && let Some(row) = rows.next()?
        {
            let document = decode_row(row)?;
            byte_count += document.as_bytes().len();
            documents.push(document);
        }
        Ok(documents)
    }
}
