//! The columns of a table that layout inference has not yet assigned a role to.

use anyhow::Context;
use tidemill_parsers::is_missing_value;

use crate::{header::ColumnHeader, row::Row};

pub(crate) struct UnassignedColumns<'a> {
    pub headers: Vec<ColumnHeader>,
    /// The first data rows of the table.
    pub sample_rows: &'a [Row],
}

impl<'a> UnassignedColumns<'a> {
    /// Yields the line number and the text of each sampled cell of the column at `index`, except missing values.
    pub fn iter_cells(&self, index: usize) -> impl Iterator<Item = (u64, &'a str)> + use<'a> {
        self.sample_rows
            .iter()
            .filter_map(move |row| Some((row.line, row.cells.get(index)?)))
            .filter(|(_, cell)| !is_missing_value(cell))
    }

    /// Removes and returns the first column whose header satisfies `matches_header`, and at least half of whose
    /// sampled cells satisfy `matches_cell`.
    pub fn take_column(
        &mut self,
        matches_header: impl Fn(&ColumnHeader) -> bool,
        matches_cell: impl Fn(&str) -> bool,
    ) -> Option<ColumnHeader> {
        let has_matching_cells = |header: &ColumnHeader| match self.iter_cells(header.index).count() {
            // An empty column only matches a predicate that accepts any cell.
            0 => matches_cell("") && matches_cell("0.5"),
            cell_count => {
                2 * self.iter_cells(header.index).filter(|(_, cell)| matches_cell(cell)).count() >= cell_count
            }
        };
        let index =
            self.headers.iter().position(|header| matches_header(header) && has_matching_cells(header))?;
        Some(self.headers.remove(index))
    }

    /// Removes and returns the column that `flag` refers to as `name`.
    pub fn take_named_column(&mut self, flag: &str, name: &str) -> anyhow::Result<ColumnHeader> {
        self.take_column(|header| header.matches_name(name), |_| true)
            .with_context(|| format!("{flag} {name:?} matches no column"))
    }
}
