//! Reads a labels file: a CSV table with one column of series patterns, and one column for each label.

use std::path::Path;

use anyhow::{Context, ensure};
use tidemill_core::{Labels, unescape_csv_formula, validate_labels};

use crate::{
    csv_reader,
    row::{Row, count_used_cells},
};

const MAX_ROWS: usize = 200_000;

fn is_pattern_header(cell: &str) -> bool {
    ["series", "match"].iter().any(|name| cell.eq_ignore_ascii_case(name))
}

/// Returns the series pattern and the labels of each row that has labels, in the order of the file.
pub fn read_labels(path: &Path) -> anyhow::Result<Vec<(String, Labels)>> {
    read_label_rows(path).with_context(|| format!("cannot read the labels in {}", path.display()))
}

fn read_label_rows(path: &Path) -> anyhow::Result<Vec<(String, Labels)>> {
    let mut rows = csv_reader::read_rows(path, csv_reader::detect_separator(path)?)?;
    // Skip any title rows, but stop at a read error.
    let header = rows.find(|row| row.as_ref().map_or(true, |row| row.cells.iter().any(is_pattern_header)));
    let header = header.context("no column has the header \"series\" or \"match\"")??.cells;
    let pattern_column = header.iter().position(is_pattern_header).unwrap_or_default();
    let mut labeled_patterns = Vec::new();
    for row in rows {
        let Row { line, cells } = row?;
        let labels: Labels = (header.iter().zip(&cells).enumerate())
            .filter(|(index, (name, value))| {
                *index != pattern_column && !name.is_empty() && !value.is_empty()
            })
            .map(|(_, (name, value))| (name.to_owned(), unescape_csv_formula(value).to_owned()))
            .collect();
        if cells == header || labels.is_empty() {
            continue;
        }
        let cell_count = count_used_cells(&cells);
        ensure!(
            cell_count <= header.len(),
            "line {line} has {cell_count} fields, but the header has {}",
            header.len()
        );
        let pattern = unescape_csv_formula(cells.get(pattern_column).unwrap_or_default());
        ensure!(
            !pattern.is_empty(),
            "line {line} has labels, but its column {:?} is empty",
            &header[pattern_column]
        );
        validate_labels(&labels)
            .with_context(|| format!("line {line} has invalid labels for {pattern:?}"))?;
        labeled_patterns.push((pattern.to_owned(), labels));
        ensure!(
            labeled_patterns.len() <= MAX_ROWS,
            "the file has more than {MAX_ROWS} rows; combine them with * patterns"
        );
    }
    Ok(labeled_patterns)
}
