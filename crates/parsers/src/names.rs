//! Normalization of the names and units that devices and files supply.

/// Trims `text`, and replaces each character that is forbidden in a segment of a series name with `_`.
pub fn sanitize_name_segment(text: &str) -> String {
    text.trim().replace(tidemill_core::is_forbidden_in_names, "_")
}

/// Maps the notations of temperature units to `°C` and `°F`, so that imported and live readings of a series
/// have the same unit. `-` means no unit. Other units are only trimmed.
pub fn normalize_unit(text: &str) -> &str {
    let text = text.trim();
    let name = text.trim_start_matches(['°', 'º']);
    let name = name.strip_prefix("deg").unwrap_or(name).trim_start_matches([' ', '_']);
    // Single letters are case-sensitive.
    let matches_any = |aliases: &[&str]| {
        aliases.iter().any(|alias| name == *alias || (alias.len() > 1 && name.eq_ignore_ascii_case(alias)))
    };
    if matches_any(&["C", "Cel", "Celsius", "\u{2103}"]) {
        "°C"
    } else if matches_any(&["F", "Fahrenheit", "\u{2109}"]) {
        "°F"
    } else if text == "-" {
        ""
    } else {
        text
    }
}
