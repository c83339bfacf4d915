//! Writes a table row by row as CSV, TSV, JSON Lines or Parquet.

use std::{io::Write, sync::Arc};

use jiff::tz::TimeZone;
use parquet::{
    basic::{Compression, ConvertedType, Repetition, Type as PhysicalType},
    column::writer::ColumnWriter,
    data_type::ByteArray,
    file::{properties::WriterProperties, writer::SerializedFileWriter},
    schema::types::Type,
};
use serde_json::{Map, Value};
use tidemill_core::{Timestamp, escape_csv_formula, unescape_csv_formula};

/// Bounds the memory that a buffered Parquet row group needs.
const CELLS_PER_ROW_GROUP: usize = 2_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ExportFormat {
    #[value(name = "csv")]
    Csv,
    #[value(name = "tsv")]
    Tsv,
    #[value(name = "jsonl")]
    Jsonl,
    #[value(name = "parquet")]
    Parquet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ColumnType {
    Time,
    Integer,
    Number,
    Text,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Empty,
    Time(Timestamp),
    Integer(i64),
    Number(f64),
    Text(&'a str),
}

impl ColumnType {
    /// Parses a field of a CSV response from the API. A time or number that does not parse gives `Cell::Empty`.
    pub fn parse_cell(self, text: &str) -> Cell<'_> {
        match self {
            ColumnType::Time => text.parse().map(Timestamp::from_millis).map_or(Cell::Empty, Cell::Time),
            ColumnType::Integer => text.parse().map_or(Cell::Empty, Cell::Integer),
            ColumnType::Number => text.parse().map_or(Cell::Empty, Cell::Number),
            ColumnType::Text => Cell::Text(unescape_csv_formula(text)),
        }
    }
}

enum FormatWriter<W: Write + Send> {
    Csv(Box<csv::Writer<W>>),
    Jsonl { output: W, keys: Vec<String> },
    Parquet { writer: Box<SerializedFileWriter<W>>, buffers: Vec<ColumnBuffer> },
}

pub struct TableWriter<W: Write + Send> {
    format_writer: FormatWriter<W>,
    time_zone: TimeZone,
    /// The number of rows written, excluding the header.
    pub row_count: u64,
}

impl<W: Write + Send> TableWriter<W> {
    /// CSV and JSON Lines get RFC 3339 timestamps with the offset of `time_zone`. Parquet has a UTC timestamp type.
    pub fn new(
        output: W,
        format: ExportFormat,
        columns: &[(String, ColumnType)],
        time_zone: TimeZone,
    ) -> anyhow::Result<TableWriter<W>> {
        let format_writer = match format {
            ExportFormat::Csv | ExportFormat::Tsv => {
                let delimiter = if format == ExportFormat::Tsv { b'\t' } else { b',' };
                let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(output);
                writer.write_record(columns.iter().map(|(name, _)| escape_csv_formula(name).into_owned()))?;
                FormatWriter::Csv(Box::new(writer))
            }
            ExportFormat::Jsonl => {
                FormatWriter::Jsonl { output, keys: columns.iter().map(|(name, _)| name.clone()).collect() }
            }
            ExportFormat::Parquet => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                let writer = SerializedFileWriter::new(
                    output,
                    Arc::new(build_parquet_schema(columns)?),
                    Arc::new(properties),
                )?;
                let buffers = columns.iter().map(|_| ColumnBuffer::default()).collect();
                FormatWriter::Parquet { writer: Box::new(writer), buffers }
            }
        };
        Ok(TableWriter { format_writer, time_zone, row_count: 0 })
    }

    /// `cells` must match the number and the types of the columns.
    pub fn write_row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> anyhow::Result<()> {
        self.row_count += 1;
        match &mut self.format_writer {
            FormatWriter::Csv(writer) => writer.write_record(cells.into_iter().map(|cell| match cell {
                Cell::Empty => String::new(),
                Cell::Time(time) => format_time(time, &self.time_zone),
                Cell::Integer(integer) => integer.to_string(),
                Cell::Number(number) => format!("{number:?}"),
                Cell::Text(text) => escape_csv_formula(text).into_owned(),
            }))?,
            FormatWriter::Jsonl { output, keys } => {
                let values = cells.into_iter().map(|cell| match cell {
                    Cell::Empty => Value::Null,
                    Cell::Time(time) => format_time(time, &self.time_zone).into(),
                    Cell::Integer(integer) => integer.into(),
                    Cell::Number(number) => number.into(),
                    Cell::Text(text) => text.into(),
                });
                writeln!(output, "{}", Value::Object(Map::from_iter(keys.iter().cloned().zip(values))))?;
            }
            FormatWriter::Parquet { writer, buffers } => {
                buffers.iter_mut().zip(cells).for_each(|(buffer, cell)| buffer.push(cell));
                if buffers[0].definition_levels.len() * buffers.len() >= CELLS_PER_ROW_GROUP {
                    write_row_group(writer, buffers)?;
                }
            }
        }
        Ok(())
    }

    /// Flushes the buffered rows. A Parquet file is invalid until this has written its footer.
    pub fn finish(self) -> anyhow::Result<()> {
        match self.format_writer {
            FormatWriter::Csv(mut writer) => writer.flush()?,
            FormatWriter::Jsonl { mut output, .. } => output.flush()?,
            FormatWriter::Parquet { mut writer, mut buffers } => {
                write_row_group(&mut writer, &mut buffers)?;
                writer.into_inner()?.flush()?;
            }
        }
        Ok(())
    }
}

fn format_time(time: Timestamp, time_zone: &TimeZone) -> String {
    let time = time.to_jiff().unwrap_or_default();
    if *time_zone == TimeZone::UTC {
        format!("{time:.3}")
    } else {
        format!("{:.3}", time.display_with_offset(time_zone.to_offset(time)))
    }
}

fn build_parquet_schema(columns: &[(String, ColumnType)]) -> parquet::errors::Result<Type> {
    let build_field = |(name, column_type): &(String, ColumnType)| {
        let (physical_type, converted_type) = match column_type {
            ColumnType::Time => (PhysicalType::INT64, ConvertedType::TIMESTAMP_MILLIS),
            ColumnType::Integer => (PhysicalType::INT64, ConvertedType::NONE),
            ColumnType::Number => (PhysicalType::DOUBLE, ConvertedType::NONE),
            ColumnType::Text => (PhysicalType::BYTE_ARRAY, ConvertedType::UTF8),
        };
        Type::primitive_type_builder(name, physical_type)
            .with_converted_type(converted_type)
            .with_repetition(Repetition::OPTIONAL)
            .build()
            .map(Arc::new)
    };
    Type::group_type_builder("readings")
        .with_fields(columns.iter().map(build_field).collect::<Result<_, _>>()?)
        .build()
}

/// One column of the current Parquet row group. Only the value vector for its physical type is used.
#[derive(Default)]
struct ColumnBuffer {
    /// One for each row: 1 if it has a value, and 0 for null.
    definition_levels: Vec<i16>,
    integers: Vec<i64>,
    numbers: Vec<f64>,
    texts: Vec<ByteArray>,
}

impl ColumnBuffer {
    fn push(&mut self, cell: Cell) {
        self.definition_levels.push(i16::from(cell != Cell::Empty));
        match cell {
            Cell::Empty => {}
            Cell::Time(time) => self.integers.push(time.as_millis()),
            Cell::Integer(integer) => self.integers.push(integer),
            Cell::Number(number) => self.numbers.push(number),
            Cell::Text(text) => {
                // Clones of a `ByteArray` share their bytes, so a repeated text is allocated once.
                let repeated =
                    self.texts.last().filter(|previous| previous.data() == text.as_bytes()).cloned();
                self.texts.push(repeated.unwrap_or_else(|| text.into()));
            }
        }
    }
}

/// Writes `buffers` as one row group, and clears them.
fn write_row_group<W: Write + Send>(
    writer: &mut SerializedFileWriter<W>,
    buffers: &mut [ColumnBuffer],
) -> anyhow::Result<()> {
    let mut row_group = writer.next_row_group()?;
    for ColumnBuffer { definition_levels, integers, numbers, texts } in buffers.iter_mut().map(std::mem::take)
    {
        let Some(mut column) = row_group.next_column()? else { break };
        let definition_levels = Some(definition_levels.as_slice());
        match column.untyped() {
            ColumnWriter::Int64ColumnWriter(writer) => {
                writer.write_batch(&integers, definition_levels, None)?
            }
            ColumnWriter::DoubleColumnWriter(writer) => {
                writer.write_batch(&numbers, definition_levels, None)?
            }
            ColumnWriter::ByteArrayColumnWriter(writer) => {
                writer.write_batch(&texts, definition_levels, None)?
            }
            // The schema has no other physical types.
            _ => 0,
        };
        column.close()?;
    }
    row_group.close()?;
    Ok(())
}
