//! Protection against CSV formula injection. Devices choose their own names, and a spreadsheet application
//! evaluates a cell that looks like a formula.

use std::borrow::Cow;

/// Leading apostrophes are ignored, so that escaping is reversible for text that looks already escaped.
fn is_formula(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

/// Prefixes `text` with an apostrophe if a spreadsheet application would evaluate it.
pub fn escape_csv_formula(text: &str) -> Cow<'_, str> {
    if is_formula(text) { format!("'{text}").into() } else { text.into() }
}

/// The inverse of [`escape_csv_formula`].
pub fn unescape_csv_formula(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| is_formula(text)).unwrap_or(cell)
}
