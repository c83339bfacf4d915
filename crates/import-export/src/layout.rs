//! Infers the role of each column of a table from its header and first rows.

use anyhow::{Context, bail, ensure};
use csv::StringRecord;
use jiff::{civil::Time, tz::TimeZone};
use tidemill_parsers::{
    datetime::{ParsedDateTime, parse_epoch, parse_utc_offset},
    normalize_unit,
    numbers::NumberLiteral,
    parse_state,
};

use crate::{
    header::{ColumnHeader, HeaderRows, SAMPLE_ROW_COUNT, contains_timestamp, find_header},
    options::ImportOptions,
    row::{Row, count_used_cells},
    unassigned_columns::UnassignedColumns,
};

const MAX_COLUMNS: usize = 10_000;

#[rustfmt::skip]
const DEVICE_HEADERS: &[&str] = &[
    "device", "deviceid", "devicename", "sensor", "sensorid", "sensorname", "node", "nodeid", "station",
    "stationid", "room", "location", "logger", "host", "entityid",
];
const METRIC_HEADERS: &[&str] =
    &["metric", "measurement", "field", "variable", "parameter", "quantity", "channel", "name", "type"];
const VALUE_HEADERS: &[&str] = &["value", "reading", "state", "wert"];
/// The headers of a first column that contains row numbers or row names.
const ROW_INDEX_HEADERS: &[&str] = &["", "index", "unnamed0", "row"];

/// The additional columns of a table in which each row is an event, and the time column is its start.
#[derive(Debug)]
pub(crate) struct IntervalColumns {
    pub end: ColumnHeader,
    pub state_column: Option<usize>,
}

/// Each `…_column` is an index into the cells of a data row.
#[derive(Debug, Default)]
pub(crate) struct TableLayout {
    /// The number of title and header rows.
    pub first_data_index: usize,
    /// Retained to recognize repeated headers in concatenated files.
    header: StringRecord,
    /// The cell of `header` above the first time column.
    time_header_cell: String,
    pub column_count: usize,
    /// One column with the entire timestamp, or two with the date and the time of day.
    pub time_columns: Vec<usize>,
    /// The headers of `time_columns`, joined with a space, for error messages.
    pub time_column_name: String,
    /// The UTC offset in the header of a time column.
    pub time_zone: Option<TimeZone>,
    pub series_column: Option<usize>,
    pub device_column: Option<usize>,
    /// InfluxDB tags, sorted by name. The measurement and the tags together form the device name.
    pub tag_columns: Vec<ColumnHeader>,
    pub metric_column: Option<usize>,
    pub unit_column: Option<usize>,
    pub hold_timeout_column: Option<usize>,
    pub interval_columns: Option<IntervalColumns>,
    /// The columns without another role. They may contain text.
    pub value_columns: Vec<ColumnHeader>,
}

impl TableLayout {
    /// `rows` are the first rows of the table, including any title and header.
    pub fn infer(rows: &[Row], options: &ImportOptions) -> anyhow::Result<TableLayout> {
        ensure!(!rows.is_empty(), "the file is empty");
        let HeaderRows { header, units, first_data_index } = find_header(rows, options);
        ensure!(
            header.is_some() || rows.iter().any(|row| contains_timestamp(&row.cells, options)),
            "found no timestamp with a value in the first {SAMPLE_ROW_COUNT} rows; if there is one, set \
             --separator or --time-format"
        );
        ensure!(
            header.is_some() || !options.columns.is_empty(),
            "the file has no header; name its columns with --columns, such as --columns time,temperature"
        );
        let flag_names = StringRecord::from(options.columns.clone());
        let names = header.filter(|_| flag_names.is_empty()).unwrap_or(&flag_names);
        ensure!(
            names.len() <= MAX_COLUMNS,
            "the file has {} columns, but the maximum is {MAX_COLUMNS}",
            names.len()
        );

        let sample_rows = &rows[first_data_index..];
        let index_offset = usize::from(flag_names.is_empty() && has_row_names(names, sample_rows));
        let mut columns =
            UnassignedColumns { headers: parse_headers(names, units, index_offset), sample_rows };
        let mut layout = TableLayout {
            first_data_index,
            header: header.cloned().unwrap_or_default(),
            column_count: names.len() + index_offset,
            ..TableLayout::default()
        };
        if !layout.assign_influx_columns(&mut columns, options) {
            layout.assign_time_columns(&mut columns, options)?;
            layout.assign_name_columns(&mut columns, options)?;
        }
        columns.headers.retain(|header| {
            let is_row_index = header.text.is_empty()
                || header.has_name_in(&["record"])
                || (header.index == 0 && header.has_name_in(ROW_INDEX_HEADERS));
            !is_row_index && !header.is_skipped(options)
        });
        layout.value_columns = columns.headers;
        let time_header_cell =
            layout.time_columns[0].checked_sub(index_offset).and_then(|index| layout.header.get(index));
        layout.time_header_cell = trim_header_cell(time_header_cell.unwrap_or_default()).to_owned();
        Ok(layout)
    }

    /// Assigns all columns and returns true if the table is the result of a Flux query. That has fixed headers,
    /// and all its other columns are tags.
    fn assign_influx_columns(&mut self, columns: &mut UnassignedColumns, options: &ImportOptions) -> bool {
        let find_column =
            |text| columns.headers.iter().find(|header| header.text == text).map(|header| header.index);
        let [Some(time_column), Some(value_column), Some(metric_column), Some(device_column)] =
            ["_time", "_value", "_field", "_measurement"].map(find_column)
        else {
            return false;
        };
        self.time_columns = vec![time_column];
        self.time_column_name = "_time".to_owned();
        self.metric_column = Some(metric_column);
        self.device_column = Some(device_column);
        let is_tag = |header: &ColumnHeader| {
            !header.text.starts_with('_')
                && !["", "result", "table"].contains(&header.text.as_str())
                && !options.skip.contains(&header.text)
        };
        self.tag_columns = columns.headers.iter().filter(|header| is_tag(header)).cloned().collect();
        self.tag_columns.sort_by(|left, right| left.text.cmp(&right.text));
        columns.headers.retain(|header| header.index == value_column);
        true
    }

    fn assign_time_columns(
        &mut self,
        columns: &mut UnassignedColumns,
        options: &ImportOptions,
    ) -> anyhow::Result<()> {
        let time_headers: Vec<_> = if options.time_columns.is_empty() {
            take_time_columns(columns, options)?
        } else {
            let take_named = |name: &String| columns.take_named_column("--time-column", name);
            options.time_columns.iter().map(take_named).collect::<Result<_, _>>()?
        };
        let parse_fixed_zone = |text: &str| {
            parse_utc_offset(text)
                .filter(|(_, remaining)| remaining.is_empty())
                .map(|(offset, _)| TimeZone::fixed(offset))
        };
        self.time_zone = time_headers.iter().find_map(|header| {
            parse_fixed_zone(&header.unit)
                .or_else(|| parse_fixed_zone(header.name.rsplit([' ', '_']).next()?))
        });
        self.time_columns = time_headers.iter().map(|header| header.index).collect();
        self.time_column_name =
            Vec::from_iter(time_headers.iter().map(|header| header.text.as_str())).join(" ");
        if time_headers[0].has_name_in(&["start"])
            && let Some(end) = columns.take_column(
                |header| header.has_name_in(&["end"]) && !header.is_skipped(options),
                is_any_time,
            )
        {
            let state = columns.take_column(|header| header.has_name_in(&["state"]), |_| true);
            self.interval_columns =
                Some(IntervalColumns { end, state_column: state.map(|header| header.index) });
        }
        // Further time columns repeat the timestamp in another format, and must not become series.
        let is_timestamp = |cell: &str| parse_epoch(cell).is_some() || ParsedDateTime::parse(cell).is_some();
        while columns.take_column(ColumnHeader::has_time_name, is_timestamp).is_some() {}
        Ok(())
    }

    /// Assigns the columns that describe the series of a row.
    fn assign_name_columns(
        &mut self,
        columns: &mut UnassignedColumns,
        options: &ImportOptions,
    ) -> anyhow::Result<()> {
        let is_name = |cell: &str| {
            parse_state(cell).is_none()
                && NumberLiteral::parse(cell).is_none_or(|number| !number.unit.is_empty())
        };
        let is_name_or_integer = |cell: &str| is_name(cell) || cell.bytes().all(|byte| byte.is_ascii_digit());
        let flag_device = options
            .device_column
            .as_ref()
            .map(|name| columns.take_named_column("--device-column", name))
            .transpose()?;
        let is_long_format = self.interval_columns.is_some()
            || columns.headers.iter().any(|header| header.has_name_in(VALUE_HEADERS));
        let mut take_index = |matches_header: &dyn Fn(&ColumnHeader) -> bool,
                              matches_cell: &dyn Fn(&str) -> bool| {
            columns.take_column(matches_header, matches_cell).map(|header| header.index)
        };
        self.series_column =
            take_index(&|header| header.has_name_in(&["series"]), &|cell| cell.split('/').count() == 3);

        // Integers under a header such as Room or Sensor could be readings. They identify devices only if the
        // header denotes an ID, or if `--device` is not set.
        let allows_integer_ids = |header: &ColumnHeader| {
            header.has_name_in(DEVICE_HEADERS)
                && (options.device.is_none()
                    || header.name.to_lowercase().ends_with("id")
                    || header.has_name_in(&["device", "node", "station"]))
        };
        self.device_column = flag_device
            .map(|header| header.index)
            .or_else(|| take_index(&|header| header.has_name_in(DEVICE_HEADERS), &is_name))
            .or_else(|| take_index(&allows_integer_ids, &is_name_or_integer));
        if is_long_format {
            self.metric_column = take_index(
                &|header| header.has_name_in(METRIC_HEADERS) || header.has_name_in(&["series", "sensor"]),
                &is_name,
            );
            self.hold_timeout_column = take_index(&|header| header.has_name_in(&["holdms"]), &|_| true);
        }
        if is_long_format || self.series_column.is_some() {
            self.unit_column = take_index(&|header| header.has_name_in(&["unit", "units"]), &|_| true);
        }
        Ok(())
    }

    pub fn is_repeated_header(&self, cells: &StringRecord) -> bool {
        let trim_cells = |cells| {
            Vec::from_iter(StringRecord::iter(cells).take(count_used_cells(cells)).map(trim_header_cell))
        };
        cells.get(0).map(trim_header_cell) == self.header.get(0).map(trim_header_cell)
            && trim_cells(cells) == trim_cells(&self.header)
    }

    /// For `cells` that are neither data nor a repeated header, returns true if they are a header with other columns.
    pub fn is_different_header(&self, cells: &StringRecord) -> bool {
        !self.time_header_cell.is_empty()
            && count_used_cells(cells) > 1
            && cells.iter().any(|cell| trim_header_cell(cell) == self.time_header_cell)
    }

    /// Returns true if `header` is the value column of a table in long format, which has one row per reading.
    pub fn is_long_format_value(&self, header: &ColumnHeader) -> bool {
        self.series_column.or(self.metric_column).is_some() && header.has_name_in(VALUE_HEADERS)
    }

    /// Returns the time cells of a row, joined with a space, for error messages.
    pub fn format_time_cells(&self, cells: &StringRecord) -> String {
        Vec::from_iter(self.time_columns.iter().filter_map(|index| cells.get(*index))).join(" ")
    }
}

/// Returns true if the data rows start with a row name that has no cell in `header`, as R writes them.
fn has_row_names(header: &StringRecord, sample_rows: &[Row]) -> bool {
    let has_row_name = |row: &Row| {
        row.cells.len() == header.len() + 1
            && ParsedDateTime::parse(&row.cells[0]).is_none()
            && parse_epoch(&row.cells[0]).is_none()
    };
    sample_rows.iter().filter(|row| has_row_name(row)).count() * 10 > sample_rows.len() * 9
        && sample_rows.iter().any(|row| count_used_cells(&row.cells) > count_used_cells(header))
}

/// A unit in a header cell takes precedence over the row of `units`.
fn parse_headers(
    names: &StringRecord,
    units: Option<&StringRecord>,
    index_offset: usize,
) -> Vec<ColumnHeader> {
    let mut headers: Vec<_> = names
        .iter()
        .enumerate()
        .map(|(index, text)| ColumnHeader::parse(index + index_offset, text.trim_start_matches(['#', ' '])))
        .collect();
    for (header, unit) in headers.iter_mut().zip(units.into_iter().flatten()) {
        if header.unit.is_empty() {
            normalize_unit(unit.trim_matches(['(', ')', '[', ']'])).clone_into(&mut header.unit);
        }
    }
    headers
}

/// Detects the time column. If it contains only dates, a column with the time of day is returned after it.
fn take_time_columns(
    columns: &mut UnassignedColumns,
    options: &ImportOptions,
) -> anyhow::Result<Vec<ColumnHeader>> {
    let is_date = |cell: &str| {
        ParsedDateTime::parse(cell).is_some_and(|parsed| parsed.has_date())
            && NumberLiteral::parse(cell).is_none()
    };
    let is_time_of_day = |cell: &str| ParsedDateTime::parse(cell).is_some_and(|parsed| !parsed.has_date());
    let primary = columns
        .take_column(|header| header.has_name_in(&["time", "timestamp"]), is_date)
        .or_else(|| columns.take_column(ColumnHeader::has_time_name, is_date))
        .or_else(|| columns.take_column(|_| true, is_date))
        .or_else(|| {
            columns
                .take_column(ColumnHeader::has_time_name, |cell| is_any_time(cell) && !is_time_of_day(cell))
        })
        .or_else(|| columns.take_column(|header| header.index == 0, |cell| parse_epoch(cell).is_some()))
        .or_else(|| {
            columns.take_column(|header| header.has_time_name() && options.time_format.is_some(), |_| true)
        });
    let Some(primary) = primary else {
        let header = columns.headers.iter().find(|header| header.has_time_name());
        let example =
            header.and_then(|header| Some((&header.text, columns.iter_cells(header.index).next()?)));
        let (column, (line, cell)) =
            example.context("no column contains timestamps; select one with --time-column")?;
        bail!(
            "line {line}, column {column:?}: {cell:?} is neither a date and time such as 2024-01-31 09:30:00 \
             nor an epoch time; set its format with --time-format"
        );
    };
    let has_only_dates = columns.iter_cells(primary.index).all(|(_, cell)| {
        ParsedDateTime::parse(cell)
            .is_some_and(|parsed| parsed.time_of_day.is_none_or(|time| time == Time::MIN))
    });
    let mut time_headers = vec![primary];
    if has_only_dates {
        let is_any_time_of_day =
            |cell: &str| is_time_of_day(cell) || ParsedDateTime::parse_compact_time(cell).is_some();
        time_headers.extend(
            columns
                .take_column(ColumnHeader::has_time_name, is_any_time_of_day)
                .or_else(|| columns.take_column(|_| true, is_time_of_day)),
        );
    }
    Ok(time_headers)
}

/// Returns true for a date or time in any supported format, including those that are also numbers.
fn is_any_time(cell: &str) -> bool {
    parse_epoch(cell).is_some()
        || ParsedDateTime::parse_spreadsheet_serial(cell).is_some()
        || ParsedDateTime::parse(cell).is_some()
}

/// Each of several concatenated files can start with a byte order mark, which also prevents the CSV parser from
/// removing the quotes of the first header cell.
fn trim_header_cell(cell: &str) -> &str {
    cell.trim_matches(['\u{feff}', '"'])
}
