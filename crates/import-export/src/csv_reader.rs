//! Reads the rows of a CSV or TSV file, detecting its encoding and separator.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
};

use anyhow::Context;
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use csv::{ReaderBuilder, Trim};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::row::{MAX_LINE_BYTES, Row};

/// The size of the prefix from which the encoding and the separator are detected.
const DETECTION_BYTES: u64 = 64 << 10;

/// Opens a text file of any common encoding, and transcodes it to UTF-8.
pub(crate) fn open_as_utf8(path: &Path) -> anyhow::Result<impl Read + use<>> {
    let mut file = File::open(path)?;
    let mut prefix = Vec::new();
    file.by_ref().take(DETECTION_BYTES).read_to_end(&mut prefix)?;
    file.rewind()?;
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&prefix, false);
    Ok(DecodeReaderBytesBuilder::new()
        .encoding(Some(detector.guess(None, Utf8Detection::Allow)))
        .bom_override(true)
        .strip_bom(true)
        .build(file))
}

pub(crate) fn detect_separator(path: &Path) -> anyhow::Result<u8> {
    let mut prefix = Vec::new();
    open_as_utf8(path)?.take(DETECTION_BYTES).read_to_end(&mut prefix)?;
    let metadata =
        csv_nose::Sniffer::new().sniff_bytes(&prefix).context("cannot detect the CSV separator")?;
    Ok(metadata.dialect.delimiter)
}

/// Passes the CSV parser at most one line per read, in order to count lines and to bound the row size. By
/// itself, the parser would buffer the rest of the file after an unclosed quotation mark, and its line numbers
/// are wrong after a CRLF or an empty line.
struct LineCountingReader<R> {
    reader: BufReader<R>,
    /// The line of the last byte that was read.
    line: u64,
    is_at_line_start: bool,
    /// The first line of the row that is being parsed, and its size in bytes so far.
    current_row: Option<(u64, u64)>,
}

impl<R: Read> Read for LineCountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut available =
            self.reader.fill_buf()?.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        let byte_count = available.read(buffer)?;
        self.reader.consume(byte_count);
        let chunk = &buffer[..byte_count];
        self.line += u64::from(self.is_at_line_start);
        self.is_at_line_start = chunk.ends_with(b"\n");
        if self.current_row.is_some() || chunk.iter().any(|byte| !b"\r\n".contains(byte)) {
            let (first_line, row_size) = self.current_row.get_or_insert((self.line, 0));
            *row_size += byte_count as u64;
            if *row_size > MAX_LINE_BYTES {
                return Err(io::Error::other(format!(
                    "line {first_line}: a quotation mark is not closed, or the row is longer than {MAX_LINE_BYTES} bytes"
                )));
            }
        }
        Ok(byte_count)
    }
}

/// Returns the non-empty rows, with their cells trimmed.
pub(crate) fn read_rows(
    path: &Path,
    separator: u8,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Row>> + use<>> {
    let reader = LineCountingReader {
        reader: BufReader::new(open_as_utf8(path)?),
        line: 0,
        is_at_line_start: true,
        current_row: None,
    };
    let mut records = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(reader)
        .into_records();
    let rows = std::iter::from_fn(move || {
        let cells = records.next()?;
        let reader = records.reader_mut().get_mut();
        let line = reader.current_row.take().map_or(reader.line, |(first_line, _)| first_line);
        Some(cells.map(|cells| Row { line, cells }).map_err(anyhow::Error::from))
    });
    Ok(rows.filter(|row| !row.as_ref().is_ok_and(|row| row.cells.iter().all(str::is_empty))))
}
