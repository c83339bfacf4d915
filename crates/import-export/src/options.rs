//! The flags of an import.

use jiff::tz::TimeZone;
use tidemill_core::{NameError, validate_name_segment};
use tidemill_parsers::{
    datetime::DateOrder,
    is_missing_value,
    numbers::{DecimalSeparator, NumberLiteral},
    parse_hold_timeout, parse_time_zone,
};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct ImportOptions {
    /// The site of every imported series: the first segment of its name
    #[arg(long = "site", value_name = "NAME", value_parser = parse_name_segment)]
    pub site: Option<String>,

    /// The device of every imported series, unless a column identifies several devices
    #[arg(long = "device", value_name = "NAME", value_parser = parse_name_segment)]
    pub device: Option<String>,

    /// The time zone of timestamps without a UTC offset, such as Europe/Berlin, UTC or +01:00
    #[arg(long = "timezone", visible_alias = "tz", value_name = "ZONE", value_parser = parse_time_zone, allow_hyphen_values = true)]
    pub timezone: Option<TimeZone>,

    /// A placeholder for missing values, such as -999; may be repeated
    #[arg(long = "missing", value_name = "VALUE", allow_hyphen_values = true)]
    pub missing_values: Vec<String>,

    /// The column names for a file without a header; an empty name skips its column
    #[arg(long = "columns", value_name = "NAME,…", value_delimiter = ',')]
    pub columns: Vec<String>,

    /// Import a column or metric under another metric name; may be repeated
    #[arg(long = "rename", value_name = "COLUMN=METRIC", value_parser = parse_assignment)]
    pub rename: Vec<(String, String)>,

    /// Set the unit of a column or metric; may be repeated
    #[arg(long = "unit", value_name = "COLUMN=UNIT", value_parser = parse_assignment)]
    pub unit: Vec<(String, String)>,

    /// Columns or metrics to import as events, with 1 as on and 0 as off
    #[arg(long = "events", value_name = "COLUMN,…", value_delimiter = ',')]
    pub events: Vec<String>,

    /// Columns or metrics to ignore
    #[arg(long = "skip", value_name = "COLUMN,…", value_delimiter = ',')]
    pub skip: Vec<String>,

    /// The timestamp column, or the two columns with the date and the time of day
    #[arg(long = "time-column", value_name = "COLUMN,…", value_delimiter = ',')]
    pub time_columns: Vec<String>,

    /// The column that identifies the device
    #[arg(long = "device-column", value_name = "COLUMN")]
    pub device_column: Option<String>,

    /// The order of day, month and year in dates: dmy, mdy or ymd
    #[arg(long = "date-order", value_name = "ORDER", value_parser = parse_date_order)]
    pub date_order: Option<DateOrder>,

    /// The strptime format of timestamps that are not detected, such as "%Y-%j %H.%M"
    #[arg(long = "time-format", value_name = "STRPTIME")]
    pub time_format: Option<String>,

    /// The decimal separator: point or comma
    #[arg(long = "decimal", value_name = "MARK", value_parser = parse_decimal_separator)]
    pub decimal_separator: Option<DecimalSeparator>,

    /// The CSV field separator: one character, or tab
    #[arg(long = "separator", value_name = "CHARACTER", value_parser = parse_field_separator)]
    pub separator: Option<u8>,

    /// The hold timeout: how long a value holds if no row follows [default: three times the typical row spacing]
    #[arg(long = "hold", value_name = "TIME", value_parser = parse_hold_timeout)]
    pub hold_timeout: Option<u32>,
}

impl ImportOptions {
    /// Returns true if `cell` is a common placeholder, or equals a `--missing` value as text or as a number.
    pub(crate) fn is_missing_value(&self, cell: &str) -> bool {
        let parse_number = |text| NumberLiteral::parse(text)?.to_f64_inferred();
        is_missing_value(cell)
            || self.missing_values.iter().any(|marker| {
                marker == cell
                    || parse_number(marker).is_some_and(|number| parse_number(cell) == Some(number))
            })
    }
}

// clap adds the flag and the rejected value to the errors of these parsers.

fn parse_name_segment(text: &str) -> Result<String, NameError> {
    validate_name_segment(text).map(|()| text.to_owned())
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (column, value) = text.rsplit_once('=').ok_or("expected a column or metric, an = and a value")?;
    Ok((column.to_owned(), value.to_owned()))
}

fn parse_date_order(text: &str) -> Result<DateOrder, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "ymd" => Ok(DateOrder::YearFirst),
        "dmy" => Ok(DateOrder::DayFirst),
        "mdy" => Ok(DateOrder::MonthFirst),
        _ => Err("expected dmy, mdy or ymd"),
    }
}

fn parse_decimal_separator(text: &str) -> Result<DecimalSeparator, &'static str> {
    match text {
        "point" | "." => Ok(DecimalSeparator::Point),
        "comma" | "," => Ok(DecimalSeparator::Comma),
        _ => Err("expected point or comma"),
    }
}

fn parse_field_separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => Err("expected one ASCII character, or tab"),
    }
}
