//! A table row as text, independent of the file format.

use csv::StringRecord;

/// The maximum size of a line, and of a CSV row whose quoted cells span several lines.
pub(crate) const MAX_LINE_BYTES: u64 = 1 << 20;

pub(crate) struct Row {
    /// The 1-based number of the line on which the row starts. For Parquet, the row number.
    pub line: u64,
    pub cells: StringRecord,
}

/// Returns the number of `cells`, excluding trailing empty ones.
pub(crate) fn count_used_cells(cells: &StringRecord) -> usize {
    cells.len() - cells.iter().rev().take_while(|cell| cell.is_empty()).count()
}
