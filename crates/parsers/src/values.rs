//! Non-numeric values: on and off states, and placeholders for missing values.

const ON_WORDS: &[&str] = &["on", "true", "yes", "open", "opened", "wahr", "ja"];
const OFF_WORDS: &[&str] = &["off", "false", "no", "closed", "close", "falsch", "nein"];

#[rustfmt::skip]
const MISSING_VALUE_MARKERS: &[&str] = &[
    "", "-", "--", "---", "\u{2013}", "\u{2014}", "?", ".", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat",
    "null", "none", "nil", "unknown", "unavailable",
];

#[inline]
fn contains_ignore_case(words: &[&str], text: &str) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Parses a common word for on (`true`) or off (`false`). `0` and `1` are numbers, and give `None`.
pub fn parse_state(text: &str) -> Option<bool> {
    if contains_ignore_case(ON_WORDS, text) {
        Some(true)
    } else {
        contains_ignore_case(OFF_WORDS, text).then_some(false)
    }
}

/// Returns true if `text` is empty or a common placeholder for a missing value, such as `NA` or `null`.
pub fn is_missing_value(text: &str) -> bool {
    contains_ignore_case(MISSING_VALUE_MARKERS, text)
}
