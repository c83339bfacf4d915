//! The statistics that one pass over a file collects.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use tidemill_core::{SeriesKind, SeriesName, TimeRange, Timestamp};

/// The maximum length of each list of examples in an [`ImportSummary`].
const MAX_EXAMPLES: usize = 20;
const MAX_REASON_CHARS: usize = 200;

#[derive(Debug, Clone, PartialEq)]
pub struct SeriesSummary {
    pub kind: SeriesKind,
    pub unit: String,
    /// The number of samples or events.
    pub record_count: u64,
    /// The time range of the rows of the series.
    pub range: TimeRange,
    /// 0 for an `online` series that the import derives.
    pub(crate) row_count: u64,
    /// Rows with the same state as the previous row.
    pub(crate) repeated_state_count: u64,
    /// Rows whose time runs against the direction of the file.
    pub(crate) out_of_order_rows: Occurrences,
    /// Rows with the same time as the previous row, but a different value.
    pub(crate) time_collisions: Occurrences,
}

/// How often a problem occurs in a series, and where it first does.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Occurrences {
    pub count: u64,
    pub first_line: u64,
}

impl Occurrences {
    pub fn record_line(&mut self, line: u64) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }
}

impl SeriesSummary {
    pub(crate) fn new(kind: SeriesKind, unit: &str) -> SeriesSummary {
        SeriesSummary {
            kind,
            unit: unit.to_owned(),
            record_count: 0,
            range: TimeRange { from: Timestamp::MAX, to: Timestamp::MIN },
            row_count: 0,
            repeated_state_count: 0,
            out_of_order_rows: Occurrences::default(),
            time_collisions: Occurrences::default(),
        }
    }

    pub(crate) fn extend_range(&mut self, time: Timestamp) {
        self.range = self.range.hull(TimeRange { from: time, to: time + 1 });
    }

    /// Returns true if the states were sampled periodically. A log of state changes rarely repeats a state.
    pub(crate) fn is_sampled(&self) -> bool {
        self.repeated_state_count * 4 > self.row_count
    }
}

/// The number of lines that have some problem, and the first examples of it.
#[derive(Debug, Clone, Default, PartialEq)]
struct LineReport<T> {
    line_count: u64,
    last_line: u64,
    examples: Vec<T>,
}

impl<T> LineReport<T> {
    /// Counts `line` and returns true, unless another value on the same line was just counted.
    fn count_line(&mut self, line: u64) -> bool {
        let is_new_line = std::mem::replace(&mut self.last_line, line) != line;
        self.line_count += u64::from(is_new_line);
        is_new_line
    }

    fn add_example(&mut self, make_example: impl FnOnce() -> T) {
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(make_example());
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ImportSummary {
    pub series: BTreeMap<SeriesName, SeriesSummary>,
    /// The number of the last line that was read.
    pub line_count: u64,
    /// The names of the columns or fields that were ignored because they contain text.
    pub text_columns: Vec<String>,
    /// The number of integers beyond 2^53 that were rounded to the nearest double.
    pub rounded_value_count: u64,
    skipped_lines: LineReport<(u64, String)>,
    out_of_order_lines: LineReport<u64>,
    /// Up to two device names from the file, which is enough to tell one device from several.
    pub(crate) devices: BTreeSet<String>,
    /// The names in `--rename`, `--unit`, `--events` and `--skip` that matched a column or metric.
    pub(crate) matched_flag_names: BTreeSet<String>,
}

impl ImportSummary {
    /// Returns the number of lines that were skipped entirely or in part.
    pub fn skipped_line_count(&self) -> u64 {
        self.skipped_lines.line_count
    }

    /// Returns the line number and the reason of the first skipped lines. A line can have several reasons.
    pub fn skipped_line_examples(&self) -> &[(u64, String)] {
        &self.skipped_lines.examples
    }

    /// Returns the number of lines whose time runs against the direction of the file.
    pub fn out_of_order_line_count(&self) -> u64 {
        self.out_of_order_lines.line_count
    }

    /// Returns the numbers of the first lines whose time runs against the direction of the file.
    pub fn out_of_order_line_examples(&self) -> &[u64] {
        &self.out_of_order_lines.examples
    }

    pub(crate) fn record_skipped_line(&mut self, line: u64, reason: fmt::Arguments) {
        self.skipped_lines.count_line(line);
        self.skipped_lines
            .add_example(|| (line, reason.to_string().chars().take(MAX_REASON_CHARS).collect()));
    }

    pub(crate) fn record_out_of_order_line(&mut self, line: u64) {
        if self.out_of_order_lines.count_line(line) {
            self.out_of_order_lines.add_example(|| line);
        }
    }

    pub(crate) fn record_text_column(&mut self, column: &str) {
        if self.text_columns.len() < MAX_EXAMPLES
            && !self.text_columns.iter().any(|recorded| recorded == column)
        {
            self.text_columns.push(column.to_owned());
        }
    }
}
