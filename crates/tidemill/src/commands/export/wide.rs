//! `tidemill export --wide`: merges the series by timestamp into a table with one column for each.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
};

use csv::StringRecordsIntoIter;
use tidemill_api::SeriesRow;
use tidemill_core::Timestamp;
use tidemill_import_export::{Cell, TableWriter};

/// Returns `name (unit)`. An empty unit is omitted, unless `tidemill import` would then parse the end of the
/// name as a unit.
pub fn format_column_header(SeriesRow { name, unit, .. }: &SeriesRow) -> String {
    let has_unit_suffix = name.ends_with([')', ']']) || name.contains(", ");
    if unit.is_empty() && !has_unit_suffix { name.clone() } else { format!("{name} ({unit})") }
}

/// A cursor over the CSV response for one series. The response is spooled to a temporary file, so that memory
/// use is bounded and only one request is open at a time.
pub struct SpooledColumn {
    records: StringRecordsIntoIter<BufReader<File>>,
    /// The index of the CSV field to export. Field 0 is the timestamp.
    value_index: usize,
    keeps_empty_rows: bool,
    /// `None` after the last row.
    current_row: Option<(Timestamp, Option<f64>)>,
}

impl SpooledColumn {
    pub fn new(
        mut response: impl Read,
        value_index: usize,
        keeps_empty_rows: bool,
    ) -> anyhow::Result<SpooledColumn> {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut response, &mut file)?;
        file.rewind()?;
        let records = csv::Reader::from_reader(BufReader::new(file)).into_records();
        let mut column = SpooledColumn { records, value_index, keeps_empty_rows, current_row: None };
        column.read_next_row()?;
        Ok(column)
    }

    fn read_next_row(&mut self) -> anyhow::Result<()> {
        self.current_row = None;
        while self.current_row.is_none()
            && let Some(record) = self.records.next().transpose()?
        {
            let time = Timestamp::from_millis(record[0].parse()?);
            let value = record[self.value_index].parse().ok();
            self.current_row = (value.is_some() || self.keeps_empty_rows).then_some((time, value));
        }
        Ok(())
    }

    fn current_time(&self) -> Option<Timestamp> {
        self.current_row.map(|(time, _)| time)
    }
}

/// Writes one row for each distinct timestamp. Two samples of a series in one millisecond produce two rows.
pub fn write_aligned_rows(
    mut writer: TableWriter<impl Write + Send>,
    mut columns: Vec<SpooledColumn>,
) -> anyhow::Result<()> {
    while let Some(row_time) = columns.iter().filter_map(SpooledColumn::current_time).min() {
        let cells = columns.iter().map(|column| match column.current_row {
            Some((time, Some(value))) if time == row_time => Cell::Number(value),
            _ => Cell::Empty,
        });
        writer.write_row([Cell::Time(row_time)].into_iter().chain(cells))?;
        for column in columns.iter_mut().filter(|column| column.current_time() == Some(row_time)) {
            column.read_next_row()?;
        }
    }
    writer.finish()
}
