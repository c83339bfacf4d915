//! The timestamp of a table row.

use csv::StringRecord;
use tidemill_core::Timestamp;
use tidemill_parsers::datetime::{ParsedDateTime, parse_epoch};

/// The earlier and the later timestamp that a local time can denote. They differ only in the hour that repeats
/// when daylight saving time ends.
pub(crate) type TimeCandidates = [Timestamp; 2];

/// The predominant direction of the times in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Ascending,
    Descending,
}

impl RowOrder {
    /// Returns the factor that makes the time between two consecutive rows positive.
    pub fn sign(self) -> i64 {
        match self {
            RowOrder::Ascending => 1,
            RowOrder::Descending => -1,
        }
    }
}

pub(crate) enum RowTime {
    Epoch(Timestamp),
    /// Requires a date order, and a time zone unless it has a UTC offset.
    Calendar(ParsedDateTime),
}

impl RowTime {
    /// Parses the cells at `columns`: one with the entire timestamp, or two with the date and the time of day
    /// in either order. `time_format` is the value of `--time-format`.
    pub fn parse(cells: &StringRecord, columns: &[usize], time_format: Option<&str>) -> Option<RowTime> {
        let first_cell = cells.get(*columns.first()?)?;
        let second_cell = columns.get(1).map(|index| cells.get(*index).unwrap_or_default());
        if let Some(format) = time_format {
            let text = format!("{first_cell} {}", second_cell.unwrap_or_default());
            return ParsedDateTime::parse_with_format(&text, format).map(RowTime::Calendar);
        }
        let parsed = ParsedDateTime::parse(first_cell)
            .or_else(|| ParsedDateTime::parse_spreadsheet_serial(first_cell));
        let Some(second_cell) = second_cell else {
            return parsed
                .filter(ParsedDateTime::has_date)
                .map(RowTime::Calendar)
                .or_else(|| parse_epoch(first_cell).map(RowTime::Epoch));
        };
        let mut date = parsed?;
        let mut time =
            ParsedDateTime::parse(second_cell).or_else(|| ParsedDateTime::parse_compact_time(second_cell))?;
        if !date.has_date() {
            std::mem::swap(&mut date, &mut time);
        }
        date.time_of_day = Some(time.time_of_day?);
        date.offset = time.offset.or(date.offset);
        date.has_date().then_some(RowTime::Calendar(date))
    }
}
