//! Terminal output and confirmation prompts.

use std::io::{self, IsTerminal, Write};

use anyhow::ensure;
use bytesize::ByteSize;
use comfy_table::{Table, presets};
use tidemill_runtime::run_blocking;

/// The number of spaces between table columns.
const COLUMN_GAP: u16 = 2;

/// Treats a write to a closed pipe as a success: a consumer such as `head` may exit before the output ends.
pub fn ignore_broken_pipe<T>(result: io::Result<T>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(()),
    }
}

/// Writes `text` to standard output, with one newline in place of its trailing whitespace.
pub fn print_line(text: &str) -> anyhow::Result<()> {
    Ok(ignore_broken_pipe(writeln!(io::stdout(), "{}", text.trim_end()))?)
}

/// Prompts for confirmation of `action`. Fails unless standard input is a terminal and the user types `yes`.
pub async fn confirm_action(action: &str) -> anyhow::Result<()> {
    let mut response = None;
    if io::stdin().is_terminal() {
        eprint!("Type yes to {action}: ");
        response = run_blocking(|| io::stdin().lines().next()).await.transpose()?;
    }
    let is_confirmed = response.is_some_and(|response| response.trim() == "yes");
    ensure!(is_confirmed, "nothing was changed; add --yes to {action}");
    Ok(())
}

/// Replaces control characters with U+FFFD, so that text from a device cannot inject escape sequences.
pub fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Formats a size in decimal units, such as `1.4 MB`.
pub fn format_bytes(byte_count: u64) -> String {
    ByteSize::b(byte_count).display().si().to_string()
}

/// Formats a borderless, left-aligned table with sanitized cells, or `empty_message` if there are no rows.
/// The result ends with a newline.
pub fn format_table(
    headers: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    empty_message: &str,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headers.iter().map(|header| sanitize_text(header)));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| sanitize_text(&cell))));
    if table.is_empty() {
        return format!("{empty_message}\n");
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table.trim_fmt() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_aligns_columns_and_sanitizes_cells() {
        let rows =
            [["lab/fridge/t", "°C", "a\u{1b}b"], ["x", "", ""]].map(|row| row.map(str::to_owned).to_vec());
        let expected = "SERIES        UNIT  NOTE\nlab/fridge/t  °C    a\u{fffd}b\nx\n";
        assert_eq!(format_table(&["SERIES", "UNIT", "NOTE"], rows, "None."), expected);
    }

    #[test]
    fn table_without_rows_is_replaced_by_message() {
        assert_eq!(format_table(&["SERIES"], [], "None."), "None.\n");
    }

    #[test]
    fn byte_sizes_use_decimal_units() {
        assert_eq!([999, 12_000, 1_440_000].map(format_bytes), ["999 B", "12.0 kB", "1.4 MB"]);
    }
}
