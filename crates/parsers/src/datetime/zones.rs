//! UTC offsets, and the conversion of local times to timestamps.

use jiff::{
    civil::DateTime,
    tz::{AmbiguousOffset, Offset, TimeZone},
};
use tidemill_core::Timestamp;

/// Time zone abbreviations with their UTC offsets in hours. Ambiguous ones, such as CST and IST, are omitted.
#[rustfmt::skip]
const ZONE_ABBREVIATIONS: [(&str, i8); 16] = [
    ("z", 0), ("utc", 0), ("gmt", 0), ("wet", 0), ("west", 1), ("cet", 1), ("cest", 2), ("eet", 2),
    ("eest", 3), ("jst", 9), ("est", -5), ("edt", -4), ("mst", -7), ("mdt", -6), ("pst", -8), ("pdt", -7),
];

/// Parses an offset such as `Z`, `+01:00`, `GMT+1` or `CET` at the start of `text`, and returns it with the
/// remaining text.
pub fn parse_utc_offset(text: &str) -> Option<(Offset, &str)> {
    let after_name = text.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    let name = &text[..text.len() - after_name.len()];
    let named_offset_seconds = ZONE_ABBREVIATIONS
        .iter()
        .find(|(abbreviation, _)| name.eq_ignore_ascii_case(abbreviation))
        .map(|(_, hours)| i32::from(*hours) * 3600);
    let Some(unsigned) =
        after_name.strip_prefix(['+', '-']).filter(|_| name.is_empty() || named_offset_seconds == Some(0))
    else {
        return Some((Offset::from_seconds(named_offset_seconds?).ok()?, after_name));
    };
    let remaining = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == ':');
    let digits = &unsigned[..unsigned.len() - remaining.len()];
    let (hours, minutes) = match digits.split_once(':') {
        Some(fields) => fields,
        None if digits.len() > 2 => digits.split_at(digits.len() - 2),
        None => (digits, "0"),
    };
    let seconds = i32::from(hours.parse::<u8>().ok()?) * 3600 + i32::from(minutes.parse::<u8>().ok()?) * 60;
    Some((
        Offset::from_seconds(if after_name.starts_with('-') { -seconds } else { seconds }).ok()?,
        remaining,
    ))
}

/// Returns the earlier and the later timestamp that `local_time` can denote. They differ only in the hour that
/// repeats when daylight saving time ends. `offset` takes precedence over `time_zone`, and one of them is required.
pub fn resolve_local_time(
    local_time: DateTime,
    offset: Option<Offset>,
    time_zone: Option<&TimeZone>,
) -> Option<[Timestamp; 2]> {
    let ambiguous_offset = match offset {
        Some(offset) => AmbiguousOffset::Unambiguous { offset },
        None => time_zone?.to_ambiguous_timestamp(local_time).offset(),
    };
    let offsets = match ambiguous_offset {
        AmbiguousOffset::Unambiguous { offset } | AmbiguousOffset::Gap { before: offset, .. } => [offset; 2],
        AmbiguousOffset::Fold { before, after } => [before, after],
    };
    let [earlier, later] =
        offsets.map(|offset| offset.to_timestamp(local_time).ok().map(Timestamp::from_jiff));
    Some([earlier?, later?])
}
