//! Finds the header among the first rows of a table, and parses the name and unit of each column.

use std::collections::HashMap;

use csv::StringRecord;
use jiff::fmt::strtime::BrokenDownTime;
use tidemill_core::unescape_csv_formula;
use tidemill_parsers::{
    datetime::{ParsedDateTime, parse_epoch, parse_utc_offset},
    is_missing_value, normalize_unit,
    numbers::NumberLiteral,
};

use crate::{
    options::ImportOptions,
    row::{Row, count_used_cells},
};

/// The number of initial rows from which the layout is inferred. The header must be among them.
pub(crate) const SAMPLE_ROW_COUNT: usize = 300;

/// The words that indicate a time column, in English, German, Spanish and French.
#[rustfmt::skip]
const TIME_WORDS: &[&str] = &[
    "time", "timestamp", "datetime", "date", "ts", "epoch", "unix", "utc", "start",
    "datum", "zeit", "uhrzeit", "zeitstempel", "fecha", "hora", "heure",
];

#[derive(Debug, Clone, Default)]
pub(crate) struct ColumnHeader {
    /// The index of the column's cell in a data row.
    pub index: usize,
    /// The entire header cell.
    pub text: String,
    /// `text` without the unit.
    pub name: String,
    pub unit: String,
}

impl ColumnHeader {
    /// Splits a header cell such as `Temp (°C)`, `Temp [°C]` or `Temp, °C` into name and unit.
    pub fn parse(index: usize, text: &str) -> ColumnHeader {
        let text = unescape_csv_formula(text);
        let bracketed = [('(', ')'), ('[', ']'), ('（', '）')]
            .into_iter()
            .find_map(|(opening, closing)| text.strip_suffix(closing)?.rsplit_once(opening));
        let (name, unit) = match bracketed.filter(|(name, _)| !name.trim().is_empty()) {
            // Data loggers append their serial number after the unit, as in `Temp, °C (S/N: 1)`.
            Some((name, comment)) if comment.contains(':') && parse_utc_offset(comment).is_none() => {
                name.rsplit_once(", ").unwrap_or((name, ""))
            }
            Some(name_and_unit) => name_and_unit,
            None => {
                text.rsplit_once(", ").filter(|(_, unit)| unit.chars().count() <= 9).unwrap_or((text, ""))
            }
        };
        ColumnHeader {
            index,
            text: text.to_owned(),
            name: name.trim().to_owned(),
            unit: normalize_unit(unit).to_owned(),
        }
    }

    /// Returns true if `names` contains the name in lowercase and without non-alphanumeric characters.
    pub fn has_name_in(&self, names: &[&str]) -> bool {
        names.contains(&self.name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "").as_str())
    }

    pub fn has_time_name(&self) -> bool {
        let name = self.name.to_lowercase();
        name.ends_with("timestamp")
            || name == "t"
            || name.split(|c: char| !c.is_alphabetic()).any(|word| TIME_WORDS.contains(&word))
    }

    /// Returns true if `name`, from a flag, refers to this column with or without its unit.
    pub fn matches_name(&self, name: &str) -> bool {
        self.text == name || self.name == name
    }

    pub fn is_skipped(&self, options: &ImportOptions) -> bool {
        options.skip.iter().any(|name| self.matches_name(name))
    }
}

/// Returns true if the row has at least two `cells`, and one of them could be a timestamp.
pub(crate) fn contains_timestamp(cells: &StringRecord, options: &ImportOptions) -> bool {
    let is_timestamp = |cell: &str| {
        ParsedDateTime::parse(cell).is_some()
            || parse_epoch(cell).is_some()
            || (cell.contains(['.', ',']) && ParsedDateTime::parse_spreadsheet_serial(cell).is_some())
    };
    let matches_time_format = |cell: &str| {
        options.time_format.as_ref().is_some_and(|format| BrokenDownTime::parse_prefix(format, cell).is_ok())
    };
    cells.len() > 1 && cells.iter().any(|cell| is_timestamp(cell) || matches_time_format(cell))
}

pub(crate) struct HeaderRows<'a> {
    pub header: Option<&'a StringRecord>,
    /// A row of units directly below the header.
    pub units: Option<&'a StringRecord>,
    pub first_data_index: usize,
}

pub(crate) fn find_header<'a>(rows: &'a [Row], options: &ImportOptions) -> HeaderRows<'a> {
    let has_timestamp = |row: &Row| contains_timestamp(&row.cells, options);
    let is_text_row = |row: &Row| {
        !has_timestamp(row)
            && row.cells.iter().any(|cell| cell.contains(char::is_alphabetic) && !is_missing_value(cell))
    };
    let mut width_counts: HashMap<usize, usize> = HashMap::new();
    for row in rows.iter().filter(|row| !is_text_row(row)) {
        *width_counts.entry(count_used_cells(&row.cells)).or_default() += 1;
    }
    let modal_width =
        width_counts.into_iter().max_by_key(|(width, count)| (*count, *width)).map_or(0, |(width, _)| width);
    // A title row can contain a date too, but it is narrower than the table, or a wider header follows it.
    let is_full_width = |row: &Row| count_used_cells(&row.cells) >= modal_width.saturating_sub(1).max(2);
    let is_data_row = |row: &Row| has_timestamp(row) && is_full_width(row);
    let has_time_header = |row: &Row| {
        row.cells.iter().any(|cell| {
            ColumnHeader::parse(0, cell).has_time_name()
                || options.time_columns.iter().any(|name| name == cell)
        })
    };
    let is_followed_by_data = |index: usize| rows[index + 1..].iter().take(4).any(|row| !is_text_row(row));
    let iter_candidates = || {
        (0..rows.len()).filter(|index| {
            is_text_row(&rows[*index]) && is_full_width(&rows[*index]) && is_followed_by_data(*index)
        })
    };
    let precedes_data = |index: &usize| rows[..*index].iter().filter(|row| is_data_row(row)).count() < 3;
    // Prefer the first candidate that names a time column. Otherwise use the last one before the data.
    let header_index =
        iter_candidates().find(|index| has_time_header(&rows[*index])).filter(precedes_data).or_else(|| {
            let first_data_index = rows.iter().position(is_data_row)?;
            iter_candidates().take_while(|index| *index < first_data_index).last()
        });
    let Some(header_index) = header_index else {
        return HeaderRows {
            header: None,
            units: None,
            first_data_index: rows.iter().position(has_timestamp).unwrap_or(0),
        };
    };
    let has_number = |row: &Row| {
        row.cells.iter().any(|cell| NumberLiteral::parse(cell).is_some_and(|number| number.unit.is_empty()))
    };
    let subheader_count = rows[header_index + 1..]
        .iter()
        .take(3)
        .take_while(|row| !has_timestamp(row) && !has_number(row))
        .count();
    HeaderRows {
        header: Some(&rows[header_index].cells),
        units: (subheader_count > 0).then(|| &rows[header_index + 1].cells),
        first_data_index: header_index + 1 + subheader_count,
    }
}
