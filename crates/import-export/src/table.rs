//! Converts the rows of a table into readings.

use std::{borrow::Cow, path::Path};

use anyhow::{Context, bail, ensure};
use csv::StringRecord;
use tidemill_core::{EventState, Timestamp, VALID_TIME_RANGE, unescape_csv_formula};
use tidemill_parsers::{
    datetime::resolve_local_time,
    numbers::{NumberLiteral, is_rounded_integer},
    parse_state,
};

use crate::{
    assembler::SeriesAssembler,
    file_format::TableFormat,
    header::{ColumnHeader, SAMPLE_ROW_COUNT},
    inference::{InferredColumnFormat, InferredFormat},
    layout::{IntervalColumns, TableLayout},
    options::ImportOptions,
    row::{Row, count_used_cells},
    row_time::{RowOrder, RowTime, TimeCandidates},
    series_buffer::CellValue,
    series_registry::SeriesDescriptor,
};

/// The metric of a row with a start and an end that names no metric.
const DEFAULT_EVENT_METRIC: &str = "event";

/// The state that Home Assistant logs at the start of an outage.
const OUTAGE_MARKER: &str = "unavailable";

type ValueColumn<'a> = (&'a ColumnHeader, &'a InferredColumnFormat);

/// A tabular file whose layout and formats have been inferred.
pub(crate) struct Table {
    table_format: TableFormat,
    layout: TableLayout,
    inferred_format: InferredFormat,
}

/// A row with a valid timestamp.
struct DataRow<'a> {
    line: u64,
    cells: &'a StringRecord,
    times: TimeCandidates,
    /// The parts of the series that all readings of the row share.
    descriptor: SeriesDescriptor<'a>,
}

impl Table {
    /// Infers the layout from the first rows, and the formats in one pass over all rows.
    pub fn analyze(
        path: &Path,
        table_format: TableFormat,
        options: &ImportOptions,
        now: Timestamp,
    ) -> anyhow::Result<Table> {
        let sample_rows = table_format.read_rows(path)?.take(SAMPLE_ROW_COUNT);
        let layout = TableLayout::infer(&sample_rows.collect::<Result<Vec<_>, _>>()?, options)?;
        let rows = read_data_rows(path, table_format, &layout)?;
        let inferred_format = InferredFormat::infer(rows, &layout, table_format, options, now)?;
        Ok(Table { table_format, layout, inferred_format })
    }

    pub fn row_order(&self) -> RowOrder {
        self.inferred_format.row_order
    }

    pub fn has_device_column(&self) -> bool {
        self.layout.device_column.or(self.layout.series_column).is_some()
    }

    fn iter_value_columns(&self) -> impl Iterator<Item = ValueColumn<'_>> {
        self.layout.value_columns.iter().zip(&self.inferred_format.columns)
    }

    /// Returns the headers of the columns that are ignored because they contain text.
    pub fn list_text_columns(&self) -> Vec<String> {
        self.iter_value_columns()
            .filter(|(header, format)| format.is_text && !self.layout.is_long_format_value(header))
            .map(|(header, _)| header.text.clone())
            .collect()
    }

    /// Returns the columns that contain readings. Fails if there are none, or if they cannot be told apart.
    fn select_value_columns(&self) -> anyhow::Result<Vec<ValueColumn<'_>>> {
        let columns: Vec<_> = self
            .iter_value_columns()
            .filter(|(header, format)| {
                self.layout.is_long_format_value(header) || !(format.is_text || format.is_empty)
            })
            .collect();
        match (&self.layout.interval_columns, columns.first()) {
            (None, None) => bail!("no column contains numbers or on and off states"),
            (Some(IntervalColumns { end, .. }), Some((header, _))) => bail!(
                "the rows have a start and an end, and also values in column {0:?}; add --skip {1:?} to \
                 import the values, or --skip {0:?} to import events",
                header.text,
                end.text
            ),
            _ => {}
        }
        for (index, (header, _)) in columns.iter().enumerate() {
            if let Some((duplicate, _)) = columns[..index].iter().find(|(other, _)| other.text == header.text)
            {
                bail!(
                    "columns {} and {} both have the header {:?}; give them distinct names with --columns",
                    duplicate.index + 1,
                    header.index + 1,
                    header.text
                );
            }
        }
        Ok(columns)
    }

    /// Returns `None` unless the cells at `columns` contain a timestamp that can be stored.
    fn parse_times(
        &self,
        cells: &StringRecord,
        columns: &[usize],
        options: &ImportOptions,
    ) -> Option<TimeCandidates> {
        let times = match RowTime::parse(cells, columns, options.time_format.as_deref())? {
            RowTime::Epoch(time) => [time; 2],
            RowTime::Calendar(parsed) => resolve_local_time(
                parsed.to_civil(self.inferred_format.date_order)?,
                parsed.offset,
                self.layout.time_zone.as_ref().or(options.timezone.as_ref()),
            )?,
        };
        times.iter().all(|time| VALID_TIME_RANGE.contains(*time)).then_some(times)
    }

    /// Passes every reading of the file to `assembler`.
    pub fn read_readings(
        &self,
        path: &Path,
        options: &ImportOptions,
        assembler: &mut SeriesAssembler,
    ) -> anyhow::Result<()> {
        let layout = &self.layout;
        let value_columns = self.select_value_columns()?;
        for row in read_data_rows(path, self.table_format, layout)? {
            let Row { line, cells } = row?;
            assembler.start_line(line)?;
            let Some(times) = self.parse_times(&cells, &layout.time_columns, options) else {
                ensure!(
                    !layout.is_different_header(&cells),
                    "line {line} is a header with different columns; split the file there and import each part"
                );
                assembler.record_skipped_line(format_args!(
                    "{:?} in column {:?} is not a valid timestamp",
                    layout.format_time_cells(&cells),
                    layout.time_column_name
                ));
                continue;
            };
            let cell_count = count_used_cells(&cells);
            if cell_count > layout.column_count {
                assembler.record_skipped_line(format_args!(
                    "the row has {cell_count} fields, but the header has {}",
                    layout.column_count
                ));
                continue;
            }
            let device = self.build_device_name(&cells);
            let mut descriptor = SeriesDescriptor {
                device: device.as_deref(),
                metric: get_text(&cells, layout.metric_column).unwrap_or_default(),
                unit: get_text(&cells, layout.unit_column).unwrap_or_default(),
                ..SeriesDescriptor::default()
            };
            if let Some(series) = get_text(&cells, layout.series_column) {
                descriptor = descriptor.with_series(series);
            }
            let row = DataRow { line, cells: &cells, times, descriptor };
            match &layout.interval_columns {
                Some(interval_columns) => self.read_interval(&row, interval_columns, options, assembler)?,
                None => self.read_values(&row, &value_columns, options, assembler)?,
            }
        }
        Ok(())
    }

    /// Returns the device cell, followed by the non-empty InfluxDB tags as in line protocol.
    fn build_device_name<'a>(&self, cells: &'a StringRecord) -> Option<Cow<'a, str>> {
        let device = get_text(cells, self.layout.device_column)?;
        let tags = self.layout.tag_columns.iter().filter_map(|header| {
            Some((&header.text, get_text(cells, Some(header.index)).filter(|value| !value.is_empty())?))
        });
        Some(tags.fold(Cow::from(device), |device, (name, value)| format!("{device},{name}={value}").into()))
    }

    fn read_interval(
        &self,
        row: &DataRow,
        IntervalColumns { end: end_header, state_column }: &IntervalColumns,
        options: &ImportOptions,
        assembler: &mut SeriesAssembler,
    ) -> anyhow::Result<()> {
        let Some(end) =
            self.parse_times(row.cells, &[end_header.index], options).filter(|end| end[1] >= row.times[0])
        else {
            assembler.record_skipped_line(format_args!(
                "{:?} in column {:?} is not a valid timestamp at or after the start",
                row.cells.get(end_header.index).unwrap_or_default(),
                end_header.text
            ));
            return Ok(());
        };
        let state_text = get_text(row.cells, *state_column);
        let state = [EventState::Open, EventState::Lost, EventState::Closed]
            .into_iter()
            .find(|state| state_text == Some(state.as_str()));
        let metric =
            if row.descriptor.metric.is_empty() { DEFAULT_EVENT_METRIC } else { row.descriptor.metric };
        assembler
            .add_reading(
                SeriesDescriptor { metric, ..row.descriptor },
                row.times,
                CellValue::Interval { end, state },
            )
            .with_context(|| format!("line {}", row.line))
    }

    fn read_values(
        &self,
        row: &DataRow,
        value_columns: &[ValueColumn],
        options: &ImportOptions,
        assembler: &mut SeriesAssembler,
    ) -> anyhow::Result<()> {
        let hold_timeout =
            get_text(row.cells, self.layout.hold_timeout_column).and_then(|text| text.parse().ok());
        for (header, format) in value_columns {
            let text = row.cells.get(header.index).unwrap_or_default();
            let unit = if row.descriptor.unit.is_empty() { &header.unit } else { row.descriptor.unit };
            let mut descriptor = SeriesDescriptor { column: &header.text, unit, ..row.descriptor };
            match (row.descriptor.metric, self.layout.is_long_format_value(header)) {
                (_, true) => {}
                ("", _) => descriptor = descriptor.with_series(&header.name),
                _ => descriptor.suffix = &header.name,
            }
            let number = NumberLiteral::parse(text)
                .and_then(|number| Some((number.to_f64(format.decimal_separator)?, number.unit)));
            let value = match (number, parse_state(text)) {
                // Tidemill's own export writes a gap marker as a row with a hold timeout and no value.
                _ if text.is_empty() && hold_timeout.is_some() => CellValue::Gap,
                _ if text == OUTAGE_MARKER => CellValue::Outage,
                _ if options.is_missing_value(text) => continue,
                (Some((value, cell_unit)), _) => {
                    if descriptor.unit.is_empty() {
                        descriptor.unit = cell_unit;
                    }
                    descriptor.cell_unit = cell_unit;
                    assembler.record_rounded_values(is_rounded_integer(text).into());
                    CellValue::Number { value, hold_timeout }
                }
                (_, Some(is_on)) => CellValue::State(is_on),
                _ => {
                    assembler.record_skipped_line(format_args!(
                        "{text:?} in column {:?} is not a number",
                        header.text
                    ));
                    continue;
                }
            };
            assembler
                .add_reading(descriptor, row.times, value)
                .with_context(|| format!("line {}, column {:?}", row.line, header.text))?;
        }
        Ok(())
    }
}

/// Returns the rows after the header, except for repetitions of the header.
fn read_data_rows(
    path: &Path,
    table_format: TableFormat,
    layout: &TableLayout,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Row>>> {
    Ok(table_format
        .read_rows(path)?
        .skip(layout.first_data_index)
        .filter(|row| !row.as_ref().is_ok_and(|row| layout.is_repeated_header(&row.cells))))
}

/// Returns the unescaped cell of `column`, if the table has that column. A short row has empty cells.
fn get_text(cells: &StringRecord, column: Option<usize>) -> Option<&str> {
    column.map(|index| unescape_csv_formula(cells.get(index).unwrap_or_default()))
}
