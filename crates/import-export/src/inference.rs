//! Infers the date order, the row order and the decimal separators of a table from all its rows.

use anyhow::{bail, ensure};
use jiff::tz::Offset;
use tidemill_core::{DAY, DurationMs, Timestamp};
use tidemill_parsers::{
    datetime::{DateOrder, resolve_local_time},
    numbers::{
        DecimalSeparator::{self, Comma, Point},
        NumberLiteral, SeparatorEvidence,
    },
    parse_state,
};

use crate::{
    file_format::TableFormat,
    layout::TableLayout,
    options::ImportOptions,
    row::Row,
    row_time::{RowOrder, RowTime},
};

#[derive(Debug)]
pub(crate) struct InferredFormat {
    pub date_order: DateOrder,
    pub row_order: RowOrder,
    /// One for each of [`TableLayout::value_columns`].
    pub columns: Vec<InferredColumnFormat>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct InferredColumnFormat {
    pub decimal_separator: DecimalSeparator,
    /// True if most cells are neither numbers nor states.
    pub is_text: bool,
    /// True if all cells are missing values.
    pub is_empty: bool,
}

impl InferredFormat {
    /// Fails if the date order or a decimal separator is ambiguous, or a time has no zone. Two-digit years
    /// first are considered implausible if they give times after `now`.
    pub fn infer(
        rows: impl Iterator<Item = anyhow::Result<Row>>,
        layout: &TableLayout,
        table_format: TableFormat,
        options: &ImportOptions,
        now: Timestamp,
    ) -> anyhow::Result<InferredFormat> {
        let time_column = &layout.time_column_name;
        let mut order_stats = DateOrder::ALL.map(DateOrderStats::new);
        let mut column_stats = vec![ColumnStats::default(); layout.value_columns.len()];
        let mut first_ambiguous_date = None;
        for row in rows {
            let Row { line, cells } = row?;
            let Some(row_time) = RowTime::parse(&cells, &layout.time_columns, options.time_format.as_deref())
            else {
                continue;
            };
            if let RowTime::Calendar(parsed) = &row_time {
                ensure!(
                    parsed.offset.is_some() || options.timezone.is_some() || layout.time_zone.is_some(),
                    "line {line}, column {time_column:?}: {:?} has no UTC offset; set a time zone with \
                     --timezone, such as UTC or Europe/Berlin",
                    layout.format_time_cells(&cells)
                );
                if first_ambiguous_date.is_none() && parsed.to_unambiguous_civil().is_none() {
                    first_ambiguous_date = Some((line, layout.format_time_cells(&cells)));
                }
            }
            order_stats.iter_mut().for_each(|stats| stats.add_time(&row_time));
            for (header, stats) in layout.value_columns.iter().zip(&mut column_stats) {
                if let Some(cell) = cells.get(header.index).filter(|cell| !options.is_missing_value(cell)) {
                    stats.add_cell(line, cell);
                }
            }
        }

        let plausible_orders = find_plausible_date_orders(&order_stats, now);
        let date_order = match (options.date_order, first_ambiguous_date) {
            (Some(date_order), _) => date_order,
            (None, Some((line, text))) if plausible_orders.len() > 1 => bail!(
                "line {line}, column {time_column:?}: the order of day, month and year in {text:?} is \
                 ambiguous; set it with --date-order dmy, mdy or ymd"
            ),
            (None, _) => plausible_orders[0],
        };
        let is_descending = order_stats[date_order as usize].net_descents > 0;

        let file_separator = infer_file_separator(&column_stats, table_format);
        let columns = layout.value_columns.iter().zip(&column_stats).map(|(header, stats)| {
            let decimal_separator =
                match options.decimal_separator.or(stats.votes.majority()).or(file_separator) {
                    Some(separator) => separator,
                    None => stats.select_default_separator(&header.text, table_format)?,
                };
            let reading_count = stats.number_count + stats.state_count;
            Ok(InferredColumnFormat {
                decimal_separator,
                is_text: stats.text_count > reading_count,
                is_empty: reading_count + stats.text_count == 0,
            })
        });
        Ok(InferredFormat {
            date_order,
            row_order: if is_descending { RowOrder::Descending } else { RowOrder::Ascending },
            columns: columns.collect::<anyhow::Result<_>>()?,
        })
    }
}

/// Statistics of the row times under the assumption of one date order. Local times are treated as UTC.
struct DateOrderStats {
    order: DateOrder,
    /// The number of rows whose date is invalid in `order`.
    invalid_count: u64,
    min_time: Timestamp,
    max_time: Timestamp,
    previous_time: Option<Timestamp>,
    /// The number of rows that are earlier than their predecessor, minus the number that are later.
    net_descents: i64,
}

impl DateOrderStats {
    fn new(order: DateOrder) -> DateOrderStats {
        DateOrderStats {
            order,
            invalid_count: 0,
            min_time: Timestamp::MAX,
            max_time: Timestamp::MIN,
            previous_time: None,
            net_descents: 0,
        }
    }

    fn add_time(&mut self, row_time: &RowTime) {
        let time = match row_time {
            RowTime::Epoch(time) => Some(*time),
            RowTime::Calendar(parsed) => parsed
                .to_civil(self.order)
                .and_then(|local_time| Some(resolve_local_time(local_time, Some(Offset::UTC), None)?[0])),
        };
        let previous_time = std::mem::replace(&mut self.previous_time, time);
        let Some(time) = time else {
            self.invalid_count += 1;
            return;
        };
        self.min_time = self.min_time.min(time);
        self.max_time = self.max_time.max(time);
        self.net_descents += previous_time.map_or(0, |previous_time| (previous_time - time).signum());
    }

    fn duration(&self) -> DurationMs {
        self.max_time.saturating_duration_since(self.min_time)
    }
}

/// Returns the date orders with the fewest invalid dates, of which there is at least one.
fn find_plausible_date_orders(order_stats: &[DateOrderStats; 3], now: Timestamp) -> Vec<DateOrder> {
    let min_invalid_count = order_stats.iter().map(|stats| stats.invalid_count).min().unwrap_or(0);
    let mut candidates: Vec<_> =
        order_stats.iter().filter(|stats| stats.invalid_count == min_invalid_count).collect();
    // Misreading days as two-digit years spreads the rows over many years, or moves them into the future.
    if let [first, second, ..] = candidates[..]
        && first.order == DateOrder::YearFirst
        && (first.duration() > second.duration().saturating_add(300 * DAY) || first.max_time > now + DAY)
    {
        candidates.remove(0);
    }
    candidates.into_iter().map(|stats| stats.order).collect()
}

/// Counts the numbers that are valid with only one decimal separator.
#[derive(Debug, Clone, Copy, Default)]
struct SeparatorVotes {
    point: u64,
    comma: u64,
}

impl SeparatorVotes {
    /// Returns `None` if there are no votes. A tie goes to the point.
    fn majority(self) -> Option<DecimalSeparator> {
        (self.point + self.comma > 0).then_some(if self.point >= self.comma { Point } else { Comma })
    }
}

#[derive(Debug, Clone)]
struct AmbiguousNumber {
    separator: DecimalSeparator,
    line: u64,
    text: String,
}

#[derive(Debug, Clone, Default)]
struct ColumnStats {
    number_count: u64,
    state_count: u64,
    text_count: u64,
    votes: SeparatorVotes,
    /// True if any number in the column contains a comma.
    has_comma: bool,
    first_ambiguous_number: Option<AmbiguousNumber>,
}

impl ColumnStats {
    fn add_cell(&mut self, line: u64, cell: &str) {
        match NumberLiteral::parse(cell).filter(|number| number.to_f64_inferred().is_some()) {
            Some(number) => {
                self.number_count += 1;
                self.has_comma |= cell.contains(',');
                match number.separator_evidence() {
                    SeparatorEvidence::Certain(Point) => self.votes.point += 1,
                    SeparatorEvidence::Certain(Comma) => self.votes.comma += 1,
                    SeparatorEvidence::Ambiguous(separator) if self.first_ambiguous_number.is_none() => {
                        self.first_ambiguous_number =
                            Some(AmbiguousNumber { separator, line, text: cell.to_owned() })
                    }
                    SeparatorEvidence::Ambiguous(_) | SeparatorEvidence::None => {}
                }
            }
            None if parse_state(cell).is_some() => self.state_count += 1,
            None => self.text_count += 1,
        }
    }

    /// Returns the decimal separator if no number in the file determines it. By convention, CSV files that are
    /// separated by semicolons have a decimal comma, and all other files a decimal point. Fails if an ambiguous
    /// number in `column` has the other character.
    fn select_default_separator(
        &self,
        column: &str,
        table_format: TableFormat,
    ) -> anyhow::Result<DecimalSeparator> {
        let Some(AmbiguousNumber { separator, line, text }) = &self.first_ambiguous_number else {
            return Ok(Point);
        };
        let conventional_separator =
            if matches!(table_format, TableFormat::Csv { separator: b';' }) { Comma } else { Point };
        ensure!(
            *separator == conventional_separator,
            "line {line}, column {column:?}: {text:?} may have a decimal or a thousands separator; set the \
             decimal separator with --decimal point or --decimal comma"
        );
        Ok(conventional_separator)
    }
}

/// Returns the decimal separator that the votes of all columns indicate.
fn infer_file_separator(column_stats: &[ColumnStats], table_format: TableFormat) -> Option<DecimalSeparator> {
    // A column without any comma does not vote for it: its `192.168.178.101` is an address, not grouped thousands.
    let is_csv = matches!(table_format, TableFormat::Csv { .. });
    let comma_columns = column_stats.iter().filter(|stats| is_csv && stats.has_comma);
    let votes = SeparatorVotes {
        point: column_stats.iter().map(|stats| stats.votes.point).sum(),
        comma: comma_columns.map(|stats| stats.votes.comma).sum(),
    };
    votes.majority()
}
