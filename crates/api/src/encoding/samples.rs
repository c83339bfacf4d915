//! Encodes any number of samples in constant memory.

use core::fmt::NumBuffer;
use std::{
    io::{self, Read, Seek, Write},
    mem::replace,
};

use tempfile::SpooledTempFile;
use tidemill_core::{TimeRange, Timestamp};
use tidemill_query::SampleCursor;

use super::{
    format::Format,
    streaming::{CHUNK_BYTES, ChunkWriter, write_json},
};
use crate::error::ApiError;

const MAX_BUFFERED_BYTES: usize = 8 << 20;

/// The literal text around the times and values of a row-oriented format.
struct RowSyntax {
    header: &'static str,
    time_prefix: &'static str,
    value_prefix: &'static str,
    row_suffix: &'static str,
    row_separator: &'static str,
    footer: &'static str,
}

const JSON_ROWS: RowSyntax = RowSyntax {
    header: "[",
    time_prefix: r#"{"time":"#,
    value_prefix: r#","value":"#,
    row_suffix: "}",
    row_separator: ",",
    footer: "]",
};

const CSV_ROWS: RowSyntax = RowSyntax {
    header: "time,value\n",
    time_prefix: "",
    value_prefix: ",",
    row_suffix: "\n",
    row_separator: "",
    footer: "",
};

pub(crate) async fn write_samples(
    cursor: SampleCursor,
    format: Format,
    now: Timestamp,
    mut writer: ChunkWriter,
) -> Result<ChunkWriter, ApiError> {
    match format {
        Format::Json => write_columns(cursor, now, &mut writer).await?,
        Format::Rows => write_rows(cursor, JSON_ROWS, &mut writer).await?,
        Format::Csv => write_rows(cursor, CSV_ROWS, &mut writer).await?,
    }
    Ok(writer)
}

/// Writes CSV with the hold timeout of each sample. A gap marker has an empty value.
pub(crate) async fn write_points(
    mut cursor: SampleCursor,
    mut writer: ChunkWriter,
) -> Result<ChunkWriter, ApiError> {
    cursor.keep_stated_timeouts();
    writer.buffer.extend(b"time,value,hold_ms");
    while let Some(points) = cursor.next_points().await? {
        for point in points {
            write_integer(&mut writer.buffer, "\n", point.time.as_millis());
            match point.value() {
                Some(value) => write_float(&mut writer.buffer, ",", value),
                None => writer.buffer.push(b','),
            }
            write_integer(&mut writer.buffer, ",", point.hold_timeout.into());
        }
        cursor.take_gaps();
        writer.flush_if_full().await?;
    }
    writer.buffer.push(b'\n');
    Ok(writer)
}

/// A later part of the response, which is spooled to a temporary file if it is large.
struct DeferredText {
    buffer: Vec<u8>,
    spool_file: SpooledTempFile,
}

impl DeferredText {
    fn new() -> DeferredText {
        DeferredText { buffer: Vec::new(), spool_file: SpooledTempFile::new(0) }
    }

    fn spool_if_full(&mut self) -> io::Result<()> {
        if self.buffer.len() >= MAX_BUFFERED_BYTES {
            self.spool_file.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    async fn copy_to(mut self, writer: &mut ChunkWriter) -> Result<(), ApiError> {
        self.spool_file.rewind()?;
        while Read::by_ref(&mut self.spool_file).take(CHUNK_BYTES as u64).read_to_end(&mut writer.buffer)? > 0
        {
            writer.flush_if_full().await?;
        }
        writer.buffer.append(&mut self.buffer);
        Ok(())
    }
}

/// All times precede the first value, so the values and the gaps are deferred.
async fn write_columns(
    mut cursor: SampleCursor,
    now: Timestamp,
    writer: &mut ChunkWriter,
) -> Result<(), ApiError> {
    let mut values = DeferredText::new();
    let mut gaps = DeferredText::new();
    let mut separator = "";
    let mut gap_prefix = r#"{"start":"#;
    let mut write_gaps = |buffer: &mut Vec<u8>, ranges: Vec<TimeRange>| {
        for range in ranges {
            write_integer(buffer, replace(&mut gap_prefix, r#",{"start":"#), range.from.as_millis());
            write_integer(buffer, r#","end":"#, range.to.as_millis());
            buffer.push(b'}');
        }
    };
    writer.buffer.reserve(CHUNK_BYTES);
    writer.buffer.extend(br#"{"time":["#);
    while let Some(points) = cursor.next_points().await? {
        values.buffer.reserve(8 * points.len());
        for point in points {
            let Some(value) = point.value() else { continue };
            write_integer(&mut writer.buffer, separator, point.time.as_millis());
            write_float(&mut values.buffer, separator, value);
            separator = ",";
        }
        write_gaps(&mut gaps.buffer, cursor.take_gaps());
        values.spool_if_full()?;
        gaps.spool_if_full()?;
        writer.flush_if_full().await?;
    }
    write_gaps(&mut gaps.buffer, cursor.finish(now));
    writer.buffer.extend(br#"],"value":["#);
    values.copy_to(writer).await?;
    writer.buffer.extend(br#"],"gaps":["#);
    gaps.copy_to(writer).await?;
    writer.buffer.extend(b"]}");
    Ok(())
}

async fn write_rows(
    mut cursor: SampleCursor,
    syntax: RowSyntax,
    writer: &mut ChunkWriter,
) -> Result<(), ApiError> {
    let mut separator = "";
    writer.buffer.extend(syntax.header.bytes());
    while let Some(samples) = cursor.next_samples().await? {
        for (time, value) in samples {
            writer.buffer.extend(replace(&mut separator, syntax.row_separator).bytes());
            write_integer(&mut writer.buffer, syntax.time_prefix, time.as_millis());
            write_float(&mut writer.buffer, syntax.value_prefix, value);
            writer.buffer.extend(syntax.row_suffix.bytes());
        }
        cursor.take_gaps();
        writer.flush_if_full().await?;
    }
    writer.buffer.extend(syntax.footer.bytes());
    Ok(())
}

#[inline]
fn write_integer(buffer: &mut Vec<u8>, prefix: &str, integer: i64) {
    prefix.bytes().for_each(|byte| buffer.push(byte));
    buffer.extend_from_slice(integer.format_into(&mut NumBuffer::new()).as_bytes());
}

/// Writes the same text as [`write_json`], with a fast path for the integral values that many sensors report.
#[inline]
fn write_float(buffer: &mut Vec<u8>, prefix: &str, value: f64) {
    if f64::from(value as i32).to_bits() == value.to_bits() {
        write_integer(buffer, prefix, value as i64);
        buffer.extend_from_slice(b".0");
    } else {
        write_json(buffer, prefix, value);
    }
}
