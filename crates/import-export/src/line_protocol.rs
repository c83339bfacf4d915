//! Converts a file in InfluxDB line protocol into readings.

use std::path::Path;

use anyhow::Context;
use tidemill_core::{Timestamp, validate_labels};
use tidemill_parsers::line_protocol::{FieldValue, Line};

use crate::{
    assembler::SeriesAssembler,
    file_format::{is_influx_statement, read_lines},
    options::ImportOptions,
    series_buffer::CellValue,
    series_registry::SeriesDescriptor,
};

/// Passes every reading of the file to `assembler`.
pub(crate) fn read_line_protocol(
    path: &Path,
    options: &ImportOptions,
    assembler: &mut SeriesAssembler,
) -> anyhow::Result<()> {
    for result in read_lines(path)? {
        let (line_number, text) = result?;
        assembler.start_line(line_number)?;
        match Line::parse_line(&text).filter(|_| !is_influx_statement(&text)) {
            Some(Ok(line)) => read_fields(line_number, &line, options, assembler)?,
            Some(Err(reason)) => assembler.record_skipped_line(format_args!("{reason}")),
            None => {}
        }
    }
    Ok(())
}

fn read_fields(
    line_number: u64,
    line: &Line,
    options: &ImportOptions,
    assembler: &mut SeriesAssembler,
) -> anyhow::Result<()> {
    let Some(time) = line.time.filter(|time| *time > Timestamp::UNIX_EPOCH) else {
        assembler.record_skipped_line(format_args!("the timestamp is missing or earlier than 1973"));
        return Ok(());
    };
    line.text_fields.iter().for_each(|field| assembler.record_text_column(field));
    assembler.record_rounded_values(line.rounded_fields.len());
    let labels = match validate_labels(&line.labels) {
        Ok(()) => Some(&line.labels),
        Err(error) => {
            assembler.record_skipped_line(format_args!("the tags are not stored as labels: {error}"));
            None
        }
    };
    for (field, value) in &line.fields {
        let value = match *value {
            Ok(FieldValue::Number(value))
                if options.missing_values.iter().any(|marker| marker.parse() == Ok(value)) =>
            {
                continue;
            }
            Ok(FieldValue::Number(value)) => CellValue::Number { value, hold_timeout: None },
            Ok(FieldValue::State(is_on)) => CellValue::State(is_on),
            Err(reason) => {
                assembler.record_skipped_line(format_args!("field {field:?}: {reason}"));
                continue;
            }
        };
        let descriptor = SeriesDescriptor {
            device: Some(&line.device),
            metric: field,
            labels,
            ..SeriesDescriptor::default()
        };
        assembler
            .add_reading(descriptor, [time; 2], value)
            .with_context(|| format!("line {line_number}, field {field:?}"))?;
    }
    Ok(())
}
