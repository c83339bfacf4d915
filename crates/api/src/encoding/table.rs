//! Encodes rows as JSON or CSV, according to a table's column definitions.

use std::{mem::replace, ops::Range};

use axum::response::Response;
use serde::{Serialize, Serializer};
use tidemill_core::{Labels, Timestamp, escape_csv_formula};
use tidemill_query::{DamagedRange, RowSet, Selector, SeriesRequest};

use super::{
    damage::{ERROR_FIELD, describe_damage},
    format::Format,
    streaming::{ChunkWriter, write_json},
};
use crate::error::ApiError;

/// The number of rows, or of a column's values, that are encoded between two checks for a full chunk.
const ROWS_PER_STEP: usize = 1024;

pub(crate) struct Table<Row: 'static> {
    /// The prefix of the table's schema names in the OpenAPI document.
    pub name: &'static str,
    pub layout: JsonLayout,
    pub columns: &'static [(&'static str, Accessor<Row>)],
}

/// The layout of a table with `format=json`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum JsonLayout {
    /// One object per row.
    Rows,
    /// One object per series or group, with one array per column.
    Columns,
}

/// The type of a column, and the function that reads its value from a row.
pub(crate) enum Accessor<Row> {
    Integer(fn(&Row) -> i64),
    NullableInteger(fn(&Row) -> Option<i64>),
    /// Encoded as epoch milliseconds.
    Time(fn(&Row) -> Timestamp),
    NullableTime(fn(&Row) -> Option<Timestamp>),
    Number(fn(&Row) -> f64),
    NullableNumber(fn(&Row) -> Option<f64>),
    Text(fn(&Row) -> &str),
    /// Text that is one of the listed values.
    Enum(&'static [&'static str], fn(&Row) -> &str),
    Boolean(fn(&Row) -> bool),
    Labels(fn(&Row) -> &Labels),
}

impl<Row> Accessor<Row> {
    fn read_cell<'a>(&self, row: &'a Row) -> Cell<'a> {
        match self {
            Accessor::Integer(read) => Cell::Integer(Some(read(row))),
            Accessor::NullableInteger(read) => Cell::Integer(read(row)),
            Accessor::Time(read) => Cell::Integer(Some(read(row).as_millis())),
            Accessor::NullableTime(read) => Cell::Integer(read(row).map(Timestamp::as_millis)),
            Accessor::Number(read) => Cell::Number(Some(read(row))),
            Accessor::NullableNumber(read) => Cell::Number(read(row)),
            Accessor::Text(read) | Accessor::Enum(_, read) => Cell::Text(Some(read(row))),
            Accessor::Boolean(read) => Cell::Boolean(read(row)),
            Accessor::Labels(read) => Cell::Labels(read(row)),
        }
    }
}

/// `None` is encoded as null in JSON, and as an empty field in CSV.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(untagged)]
pub(super) enum Cell<'a> {
    Integer(Option<i64>),
    Number(Option<f64>),
    Text(Option<&'a str>),
    Boolean(bool),
    Labels(&'a Labels),
}

impl Cell<'_> {
    fn to_csv_field(self) -> String {
        match self {
            Cell::Text(text) => escape_csv_formula(text.unwrap_or_default()).into_owned(),
            Cell::Integer(integer) => integer.map(|integer| integer.to_string()).unwrap_or_default(),
            Cell::Number(number) => number.map(|number| format!("{number:?}")).unwrap_or_default(),
            Cell::Boolean(boolean) => boolean.to_string(),
            Cell::Labels(labels) => {
                let pairs: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
                escape_csv_formula(&pairs.join(",")).into_owned()
            }
        }
    }
}

/// The leading columns that identify the series or group of each row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowKey {
    None,
    Series,
    /// The series and its group, for results that are not merged.
    SeriesInGroup,
    Group,
}

impl RowKey {
    fn column_names(self) -> &'static [&'static str] {
        match self {
            RowKey::None => &[],
            RowKey::Series => &["series", "unit"],
            RowKey::SeriesInGroup => &["series", "unit", "group"],
            RowKey::Group => &["group", "unit", "members"],
        }
    }
}

impl<Row> Table<Row> {
    /// Returns the row key for the result of `request`, which is `grouped_key` if the request has `group_by`.
    pub fn select_row_key(&self, request: &SeriesRequest, grouped_key: RowKey) -> RowKey {
        match (&request.group_by, &request.selector) {
            (Some(_), _) => grouped_key,
            (None, Selector::Exact(_)) if self.layout == JsonLayout::Columns => RowKey::None,
            (None, _) => RowKey::Series,
        }
    }

    /// Encodes a short list of `rows` without key columns.
    pub fn encode_rows(&'static self, format: Format, rows: &[Row]) -> Response {
        let mut encoder = TableEncoder::new(self, format, RowKey::None);
        let mut body = Vec::new();
        encoder.write_header(&mut body);
        for step in encoder.list_steps(rows.len()) {
            encoder.write_step(&[], rows, step, &mut body);
        }
        encoder.write_footer(&mut body);
        format.build_response(body)
    }
}

/// A bounded part of the encoding of one series or group.
struct Step {
    /// Always 0 unless the layout is columnar.
    column_index: usize,
    row_indexes: Range<usize>,
}

/// Encodes a response incrementally, one series or group at a time.
pub(crate) struct TableEncoder<Row: 'static> {
    table: &'static Table<Row>,
    format: Format,
    row_key: RowKey,
    /// The text before the next element of the top-level JSON array.
    separator: &'static str,
    /// The `error` field of the JSON objects that are being written.
    pub error: Option<String>,
}

impl<Row> TableEncoder<Row> {
    pub fn new(table: &'static Table<Row>, format: Format, row_key: RowKey) -> TableEncoder<Row> {
        TableEncoder { table, format, row_key, separator: "", error: None }
    }

    pub fn write_header(&mut self, buffer: &mut Vec<u8>) {
        self.separator = "";
        if self.format == Format::Csv {
            let names =
                self.row_key.column_names().iter().chain(self.table.columns.iter().map(|(name, _)| name));
            write_csv_records(buffer, [names.map(|name| Cell::Text(Some(name)))].into_iter());
        } else if self.is_json_array() {
            buffer.push(b'[');
        }
    }

    pub fn write_footer(&self, buffer: &mut Vec<u8>) {
        if self.is_json_array() {
            buffer.push(b']');
        }
    }

    pub async fn stream_row_set(
        &mut self,
        row_set: &RowSet<Row>,
        writer: &mut ChunkWriter,
    ) -> Result<(), ApiError> {
        let RowSet { series, group, unit, member_count, damage, rows } = row_set;
        self.set_damage(damage, !rows.is_empty() || self.is_columnar(), writer)?;
        let (group, unit) = (Cell::Text(group.as_deref()), Cell::Text(Some(unit)));
        let key_cells = match series {
            Some(series) => [Cell::Text(Some(series.as_str())), unit, group],
            None => [group, unit, Cell::Integer(Some(*member_count as i64))],
        };
        self.stream_rows(&key_cells, rows, writer).await
    }

    /// Makes the following objects name `damage`. Fails if there is no such object and the response header, which
    /// would name it too, has been sent: the body must not look complete.
    fn set_damage(
        &mut self,
        damage: &[DamagedRange],
        has_objects: bool,
        writer: &ChunkWriter,
    ) -> Result<(), ApiError> {
        self.error = describe_damage(damage);
        match &self.error {
            Some(error) if writer.has_sent_chunk && (self.format == Format::Csv || !has_objects) => {
                Err(ApiError::internal(error))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn stream_rows(
        &mut self,
        key_cells: &[Cell<'_>],
        rows: &[Row],
        writer: &mut ChunkWriter,
    ) -> Result<(), ApiError> {
        for step in self.list_steps(rows.len()) {
            self.write_step(key_cells, rows, step, &mut writer.buffer);
            writer.flush_if_full().await?;
        }
        Ok(())
    }

    fn is_columnar(&self) -> bool {
        self.table.layout == JsonLayout::Columns && self.format == Format::Json
    }

    /// A columnar response without a row key is a single object.
    fn is_json_array(&self) -> bool {
        self.format != Format::Csv && !(self.is_columnar() && self.row_key == RowKey::None)
    }

    /// Each column has at least one step, so that an empty result still lists it.
    fn list_steps(&self, row_count: usize) -> Vec<Step> {
        let column_count = if self.is_columnar() { self.table.columns.len() } else { 1 };
        let mut steps = Vec::new();
        for column_index in 0..column_count {
            let to_step =
                |start| Step { column_index, row_indexes: start..row_count.min(start + ROWS_PER_STEP) };
            steps.extend((0..row_count.max(1)).step_by(ROWS_PER_STEP).map(to_step));
        }
        steps
    }

    /// Ignores the `key_cells` beyond the columns of the row key.
    fn write_step(&mut self, key_cells: &[Cell], rows: &[Row], step: Step, buffer: &mut Vec<u8>) {
        if self.is_columnar() {
            return self.write_column_step(key_cells, rows, step, buffer);
        }
        let columns = self.table.columns;
        let key_names = self.row_key.column_names();
        let row_fields = |row| {
            let key_fields = key_names.iter().copied().zip(key_cells.iter().copied());
            key_fields.chain(columns.iter().map(move |(name, accessor)| (*name, accessor.read_cell(row))))
        };
        let rows = &rows[step.row_indexes];
        if self.format == Format::Csv {
            write_csv_records(buffer, rows.iter().map(|row| row_fields(row).map(|(_, cell)| cell)));
        } else {
            for row in rows {
                let error_field = self.error.as_deref().map(|error| (ERROR_FIELD, Cell::Text(Some(error))));
                write_json(
                    buffer,
                    replace(&mut self.separator, ","),
                    LazyObject(|| row_fields(row).chain(error_field)),
                );
            }
        }
    }

    fn write_column_step(&mut self, key_cells: &[Cell], rows: &[Row], step: Step, buffer: &mut Vec<u8>) {
        let Step { column_index, row_indexes } = step;
        let (column_name, accessor) = &self.table.columns[column_index];
        if row_indexes.start == 0 {
            let mut field_prefix = ",";
            if column_index == 0 {
                buffer.extend(replace(&mut self.separator, ",").bytes());
                field_prefix = "{";
                for (name, cell) in self.row_key.column_names().iter().zip(key_cells) {
                    write_json(buffer, replace(&mut field_prefix, ","), name);
                    write_json(buffer, ":", cell);
                }
            }
            write_json(buffer, field_prefix, column_name);
            buffer.extend(b":[");
        }
        for index in row_indexes.clone() {
            write_json(buffer, if index == 0 { "" } else { "," }, accessor.read_cell(&rows[index]));
        }
        if row_indexes.end == rows.len() {
            buffer.push(b']');
            if column_index + 1 == self.table.columns.len() {
                if let Some(error) = &self.error {
                    write_json(buffer, ",", ERROR_FIELD);
                    write_json(buffer, ":", error);
                }
                buffer.push(b'}');
            }
        }
    }
}

fn write_csv_records<'a>(buffer: &mut Vec<u8>, records: impl Iterator<Item: Iterator<Item = Cell<'a>>>) {
    let mut writer = csv::Writer::from_writer(buffer);
    for record in records {
        writer.write_record(record.map(Cell::to_csv_field)).expect("writing CSV to a Vec cannot fail");
    }
}

/// Serializes the pairs of the closure's iterator as an object, without collecting them.
struct LazyObject<F>(F);

impl<F: Fn() -> I, I: Iterator<Item = (&'static str, V)>, V: Serialize> Serialize for LazyObject<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0())
    }
}
