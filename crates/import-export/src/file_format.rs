//! Detects the format of a file, and reads a table of any format as rows of text.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, anyhow, bail, ensure};
use parquet::{
    basic::{LogicalType, TimeUnit},
    file::reader::{FileReader, SerializedFileReader},
    record::Field,
    schema::types::Type,
};
use serde_json::{Map, Value};
use tidemill_core::{Timestamp, format_rfc3339};
use tidemill_parsers::{
    datetime::{ParsedDateTime, parse_epoch},
    line_protocol::Line,
};

use crate::{
    csv_reader,
    row::{MAX_LINE_BYTES, Row},
};

/// The columns of a JSON Lines file are the keys in this many initial lines.
const JSON_SCHEMA_LINES: usize = 1000;

/// The first cells of the metadata rows in InfluxDB's annotated CSV.
const INFLUX_ANNOTATIONS: [&str; 3] = ["#group", "#datatype", "#default"];

pub(crate) type Rows = Box<dyn Iterator<Item = anyhow::Result<Row>>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileFormat {
    Table(TableFormat),
    LineProtocol,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TableFormat {
    Csv { separator: u8 },
    JsonLines,
    Parquet,
}

/// Returns the lines of a text file with their 1-based numbers.
pub(crate) fn read_lines(
    path: &Path,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<(u64, String)>> + use<>> {
    let mut reader = BufReader::new(csv_reader::open_as_utf8(path)?);
    Ok((1..).map_while(move |line| {
        let mut bytes = Vec::new();
        match reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes) {
            Ok(0) => None,
            Ok(byte_count) if byte_count as u64 == MAX_LINE_BYTES => {
                Some(Err(anyhow!("line {line} is longer than {MAX_LINE_BYTES} bytes")))
            }
            Ok(_) => Some(Ok((line, String::from_utf8_lossy(&bytes).into_owned()))),
            Err(error) => Some(Err(error.into())),
        }
    }))
}

/// Returns true for the statements that create the database at the start of an InfluxDB export.
pub(crate) fn is_influx_statement(text: &str) -> bool {
    text.starts_with("CREATE ")
}

impl FileFormat {
    /// Detects the format from the content. `separator` is the value of `--separator`, which makes a text file CSV.
    pub fn detect(path: &Path, separator: Option<u8>) -> anyhow::Result<FileFormat> {
        ensure!(
            path.metadata()?.is_file(),
            "the path must be a regular file, because an import reads it several times"
        );
        let mut magic_bytes = Vec::new();
        File::open(path)?.take(4).read_to_end(&mut magic_bytes)?;
        match &magic_bytes[..] {
            b"PAR1" => return Ok(FileFormat::Table(TableFormat::Parquet)),
            b"PK\x03\x04" | b"\xd0\xcf\x11\xe0" => {
                bail!("the file is a workbook or an archive; save the worksheet as CSV")
            }
            [0x1f, 0x8b, ..] => bail!("the file is compressed with gzip; decompress it first"),
            _ => {}
        }
        // A file with bare CR line endings is read as one line here, and is detected as CSV.
        let first_line = read_lines(path)?
            .map_while(Result::ok)
            .map(|(_, text)| text)
            .find(|text| !text.trim().is_empty() && !text.starts_with('#') && !is_influx_statement(text))
            .unwrap_or_default();
        let is_line_protocol = Line::parse_line(&first_line)
            .and_then(Result::ok)
            .is_some_and(|line| line.fields.iter().all(|(_, value)| value.is_ok()));
        Ok(match separator {
            Some(separator) => FileFormat::Table(TableFormat::Csv { separator }),
            None if first_line.trim_start().starts_with('{') => FileFormat::Table(TableFormat::JsonLines),
            None if is_line_protocol => FileFormat::LineProtocol,
            None => FileFormat::Table(TableFormat::Csv { separator: csv_reader::detect_separator(path)? }),
        })
    }
}

impl TableFormat {
    /// Returns all rows, including any title and header. JSON Lines and Parquet get a generated header on line 0.
    pub fn read_rows(self, path: &Path) -> anyhow::Result<Rows> {
        match self {
            TableFormat::Csv { separator } => read_csv_rows(path, separator),
            TableFormat::JsonLines => read_json_rows(path),
            TableFormat::Parquet => read_parquet_rows(path),
        }
    }
}

fn read_csv_rows(path: &Path, separator: u8) -> anyhow::Result<Rows> {
    let is_data_row = move |text: &str| {
        text.contains(char::from(separator))
            && text
                .split(char::from(separator))
                .any(|cell| ParsedDateTime::parse(cell).is_some() || parse_epoch(cell).is_some())
    };
    // A multi-line cell that contains a data row results from an unclosed quotation mark.
    let validate_quotes = move |row: anyhow::Result<Row>| {
        let row = row?;
        let contains_data_row = row.cells.as_slice().split(['\n', '\r']).skip(1).any(is_data_row);
        ensure!(!contains_data_row, "line {}: a quotation mark is not closed", row.line);
        Ok(row)
    };
    let is_annotation = |row: &Row| INFLUX_ANNOTATIONS.contains(&&row.cells[0]);
    let rows = csv_reader::read_rows(path, separator)?.map(validate_quotes);
    Ok(Box::new(rows.filter(move |row| !row.as_ref().is_ok_and(is_annotation))))
}

type JsonObject = Map<String, Value>;

fn read_json_objects(
    path: &Path,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<(u64, JsonObject)>> + use<>> {
    let non_empty_lines =
        read_lines(path)?.filter(|result| !result.as_ref().is_ok_and(|(_, text)| text.trim().is_empty()));
    Ok(non_empty_lines.map(|result| {
        let (line, text) = result?;
        Ok((line, serde_json::from_str(&text).with_context(|| format!("line {line} is not a JSON object"))?))
    }))
}

fn read_json_rows(path: &Path) -> anyhow::Result<Rows> {
    // Only the keys of this map are used.
    let mut schema = JsonObject::new();
    for result in read_json_objects(path)?.take(JSON_SCHEMA_LINES) {
        schema.extend(result?.1);
    }
    let header = Row { line: 0, cells: schema.keys().collect() };
    let rows = read_json_objects(path)?.map(move |result| {
        let (line, object) = result?;
        if let Some(key) = object.keys().find(|key| !schema.contains_key(*key)) {
            bail!(
                "line {line}: the key {key:?} does not occur in the first {JSON_SCHEMA_LINES} lines, which \
                 define the columns"
            );
        }
        let format_cell = |key| match object.get(key) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.clone(),
            Some(value) => value.to_string(),
        };
        Ok(Row { line, cells: schema.keys().map(format_cell).collect() })
    });
    Ok(Box::new([Ok(header)].into_iter().chain(rows)))
}

/// The properties of a Parquet column's logical type that its decoded fields do not carry.
struct ParquetTimeType {
    /// True if the values are local times, which are formatted without a UTC offset.
    is_local: bool,
    is_nanoseconds: bool,
}

impl ParquetTimeType {
    fn from_column(column: &Type) -> ParquetTimeType {
        match column.get_basic_info().logical_type_ref() {
            Some(LogicalType::Timestamp(time_type) | LogicalType::Time(time_type)) => ParquetTimeType {
                is_local: !time_type.is_adjusted_to_u_t_c,
                is_nanoseconds: time_type.unit == TimeUnit::NANOS,
            },
            _ => ParquetTimeType { is_local: false, is_nanoseconds: false },
        }
    }

    fn format_field(&self, field: &Field) -> String {
        let format_time = |epoch_ms| {
            format_rfc3339(Timestamp::from_millis(epoch_ms))
                .replace('Z', if self.is_local { "" } else { "Z" })
        };
        match field {
            Field::Null => String::new(),
            Field::Str(text) => text.clone(),
            Field::Double(number) => format!("{number:?}"),
            Field::TimestampMillis(millis) => format_time(*millis),
            Field::TimestampMicros(micros) => format_time(micros.div_euclid(1000)),
            Field::Long(nanos) if self.is_nanoseconds => format_time(nanos.div_euclid(1_000_000)),
            other => other.to_string(),
        }
    }
}

fn read_parquet_rows(path: &Path) -> anyhow::Result<Rows> {
    let reader = SerializedFileReader::new(File::open(path)?)?;
    let columns = reader.metadata().file_metadata().schema().get_fields();
    let header = Row { line: 0, cells: columns.iter().map(|column| column.name()).collect() };
    let time_types: Vec<_> = columns.iter().map(|column| ParquetTimeType::from_column(column)).collect();
    let rows = (1..).zip(reader).map(move |(line, record)| {
        let record = record.with_context(|| format!("cannot decode Parquet row {line}"))?;
        let cells = record
            .get_column_iter()
            .zip(&time_types)
            .map(|((_, field), time_type)| time_type.format_field(field));
        Ok(Row { line, cells: cells.collect() })
    });
    Ok(Box::new([Ok(header)].into_iter().chain(rows)))
}
