//! A lenient parser for the date and time formats that devices and files use.

mod parts;
mod zones;

use jiff::{
    civil::{Date, DateTime, Time},
    fmt::strtime,
    tz::Offset,
};
use parts::{parse_date_candidates, parse_time_of_day};
use tidemill_core::{DAY, Timestamp, VALID_TIME_RANGE};
pub use zones::{parse_utc_offset, resolve_local_time};

const MAX_TEXT_BYTES: usize = 80;

/// The spreadsheet serial number of 1970-01-01.
const UNIX_EPOCH_SERIAL: f64 = 25_569.0;

/// The field order of a numeric date. The discriminant is its index in [`DateOrder::ALL`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    YearFirst,
    DayFirst,
    MonthFirst,
}

impl DateOrder {
    pub const ALL: [DateOrder; 3] = [DateOrder::YearFirst, DateOrder::DayFirst, DateOrder::MonthFirst];
}

/// A date, a time of day, or both, before the date order and the time zone are resolved.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ParsedDateTime {
    /// The date in each [`DateOrder`], where it is valid. A four-digit leading year or a month name gives the
    /// same date in all three.
    dates: [Option<Date>; 3],
    pub time_of_day: Option<Time>,
    pub offset: Option<Offset>,
}

/// Parses a Unix time in seconds, milliseconds, microseconds or nanoseconds. The unit is the one that gives a
/// time after March 1973.
pub fn parse_epoch(text: &str) -> Option<Timestamp> {
    let (integer, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    if !integer.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        // Scientific notation is accepted only if its mantissa is precise to the second.
        let mantissa_length = text.split(['e', 'E']).next()?.len();
        let number = text
            .parse::<f64>()
            .ok()
            .filter(|number| *number > 0.0 && number.is_finite() && mantissa_length > 10)?;
        return parse_epoch(&number.to_string());
    }
    let integer: i64 = integer.parse().ok()?;
    let epoch_ms = match integer {
        ..100_000_000 => return None,
        100_000_000..100_000_000_000 => {
            integer * 1000 + (format!("0.{fraction}0").parse::<f64>().ok()? * 1000.0).round() as i64
        }
        100_000_000_000..100_000_000_000_000 => integer,
        100_000_000_000_000..100_000_000_000_000_000 => integer / 1000,
        _ => integer / 1_000_000,
    };
    let time = Timestamp::from_millis(epoch_ms);
    VALID_TIME_RANGE.contains(time).then_some(time)
}

impl ParsedDateTime {
    /// Parses a date, a time of day, or both in either order, with an optional UTC offset.
    pub fn parse(text: &str) -> Option<ParsedDateTime> {
        let text = text.trim();
        if text.len() > MAX_TEXT_BYTES || !text.contains(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let Some(colon_index) = text.find(':').filter(|_| !starts_with_compact_date(text)) else {
            return ParsedDateTime::parse_compact(text).or_else(|| {
                Some(ParsedDateTime { dates: parse_date_candidates(text)?, ..ParsedDateTime::default() })
            });
        };
        let prefix = text[..colon_index].trim_end_matches(|c: char| c.is_ascii_digit());
        let (time_of_day, is_end_of_day, suffix) = parse_time_of_day(&text[prefix.len()..])?;
        let (offset, suffix) =
            parse_utc_offset(suffix).map_or((None, suffix), |(offset, suffix)| (Some(offset), suffix));
        // Ignore a trailing time zone name, in brackets or as an uppercase abbreviation.
        let suffix = suffix.split(['[', '(']).next().unwrap_or_default().trim();
        let is_zone_abbreviation = !prefix.is_empty()
            && (2..=5).contains(&suffix.len())
            && suffix.bytes().all(|byte| byte.is_ascii_uppercase());
        let date_text = if is_zone_abbreviation || suffix.is_empty() {
            prefix.to_owned()
        } else {
            format!("{prefix} {suffix}")
        };
        let mut dates =
            if date_text.trim().is_empty() { [None; 3] } else { parse_date_candidates(&date_text)? };
        if is_end_of_day {
            dates = dates.map(|date| date?.tomorrow().ok());
        }
        Some(ParsedDateTime { dates, time_of_day: Some(time_of_day), offset })
    }

    /// Parses a format without separators, such as `20240131`, `202401310930` or `20240131T093000Z`.
    fn parse_compact(text: &str) -> Option<ParsedDateTime> {
        let (date, after_date) = text.split_at_checked(8).filter(|_| starts_with_compact_date(text))?;
        let time_text = after_date.trim_start_matches(['T', ' ', '_', '-']);
        let suffix = time_text.trim_start_matches(|c: char| c.is_ascii_digit());
        let time_of_day = match &time_text[..time_text.len() - suffix.len()] {
            "" => String::new(),
            digits if digits.len() == 4 => format!(" {}:{}", &digits[..2], &digits[2..]),
            digits if digits.len() == 6 => format!(" {}:{}:{}", &digits[..2], &digits[2..4], &digits[4..]),
            digits if digits.len() == 2 && suffix.starts_with(':') => format!(" {digits}"),
            _ => return None,
        };
        ParsedDateTime::parse(&format!("{}-{}-{}{time_of_day}{suffix}", &date[..4], &date[4..6], &date[6..]))
    }

    /// Parses `HHMM` or `HHMMSS`. These are also numbers, so call this only where a time of day is expected.
    pub fn parse_compact_time(text: &str) -> Option<ParsedDateTime> {
        let parsed = ParsedDateTime::parse_compact(&format!("20000101{text}"))
            .filter(|_| matches!(text.len(), 4 | 6))?;
        Some(ParsedDateTime { time_of_day: parsed.time_of_day, ..ParsedDateTime::default() })
    }

    /// Parses `text` with a `strptime` format.
    pub fn parse_with_format(text: &str, format: &str) -> Option<ParsedDateTime> {
        let parsed = strtime::parse(format, text.trim()).ok()?;
        if let Some(time) = parsed.timestamp() {
            return Some(ParsedDateTime::from_civil(Offset::UTC.to_datetime(time), Some(Offset::UTC)));
        }
        Some(ParsedDateTime {
            dates: [Some(parsed.to_date().ok()?); 3],
            time_of_day: parsed.to_time().ok(),
            offset: parsed.offset(),
        })
    }

    /// Parses a spreadsheet serial number, the days since 1899-12-30, for the years 1954 to 2118.
    pub fn parse_spreadsheet_serial(text: &str) -> Option<ParsedDateTime> {
        let days =
            text.replace(',', ".").parse::<f64>().ok().filter(|days| (20_000.0..80_000.0).contains(days))?;
        // Five decimals are only precise to about a second, so short serial numbers are rounded to seconds.
        let precision_ms = if text.len() > 14 { 1.0 } else { 1000.0 };
        let epoch_ms =
            (((days - UNIX_EPOCH_SERIAL) * DAY as f64 / precision_ms).round() * precision_ms) as i64;
        Some(ParsedDateTime::from_civil(
            Offset::UTC.to_datetime(Timestamp::from_millis(epoch_ms).to_jiff().ok()?),
            None,
        ))
    }

    pub fn from_civil(local_time: DateTime, offset: Option<Offset>) -> ParsedDateTime {
        ParsedDateTime { dates: [Some(local_time.date()); 3], time_of_day: Some(local_time.time()), offset }
    }

    pub fn has_date(&self) -> bool {
        self.dates.iter().any(Option::is_some)
    }

    /// Returns the local time if the date is valid in `order`. A missing time of day means midnight.
    pub fn to_civil(&self, order: DateOrder) -> Option<DateTime> {
        Some(self.dates[order as usize]?.to_datetime(self.time_of_day.unwrap_or_default()))
    }

    /// Returns the local time if it is the same in every date order that is valid.
    pub fn to_unambiguous_civil(&self) -> Option<DateTime> {
        let mut candidates = DateOrder::ALL.into_iter().filter_map(|order| self.to_civil(order));
        candidates.next().filter(|first| candidates.all(|other| other == *first))
    }
}

fn starts_with_compact_date(text: &str) -> bool {
    text.get(..8).is_some_and(|date| {
        date.bytes().all(|byte| byte.is_ascii_digit()) && (date.starts_with("19") || date.starts_with("20"))
    })
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    /// 2024-01-31T21:30:05Z
    const EXPECTED_TIME: Timestamp = Timestamp::from_millis(1_706_736_605_000);

    #[test]
    fn common_formats_give_the_same_timestamp() {
        for text in [
            "2024-01-31T21:30:05Z",
            "2024-01-31 22:30:05.000+01:00[Europe/Berlin]",
            "2024/1/31 21:30:05",
            "31.01.2024, 22:30:05 CET",
            "31.1.24 21:30:05,0",
            "1/31/2024 9:30:05 PM",
            "31-Jan-24 21:30:05 UTC",
            "Wed, 31 Jan 2024 16:30:05 -0500",
            "Wed Jan 31 21:30:05 2024",
            "Wednesday, January 31st, 2024 at 9:30:05\u{202f}p.m.",
            "Wed Jan 31 2024 22:30:05 GMT+0100 (Central European Time)",
            "21:30:05 31/01/2024",
            "20240131T213005Z",
            "20240131213005",
            "2024年1月31日 21:30:05",
        ] {
            let parsed = ParsedDateTime::parse(text).unwrap_or_else(|| panic!("failed to parse {text:?}"));
            let local_time = parsed.to_unambiguous_civil().unwrap();
            let candidates = resolve_local_time(local_time, parsed.offset, Some(&TimeZone::UTC));
            assert_eq!(candidates, Some([EXPECTED_TIME; 2]), "{text}");
        }
    }

    #[test]
    fn epoch_unit_is_inferred_from_the_magnitude() {
        for text in [
            "1706736605",
            "1706736605.0004",
            "1706736605000",
            "1706736605000000",
            "1706736605000000999",
            "1.706736605e9",
        ] {
            assert_eq!(parse_epoch(text), Some(EXPECTED_TIME), "{text}");
        }
        assert_eq!(parse_epoch("1706736605.25"), Some(EXPECTED_TIME + 250));
    }

    #[test]
    fn small_or_imprecise_epoch_is_rejected() {
        assert_eq!(parse_epoch("430"), None);
        assert_eq!(parse_epoch("1.70674E+12"), None);
    }

    #[test]
    fn ambiguous_date_requires_a_date_order() {
        let parsed = ParsedDateTime::parse("01/02/2024").unwrap();
        assert_eq!(parsed.to_unambiguous_civil(), None);
        assert_eq!(parsed.to_civil(DateOrder::DayFirst).unwrap().month(), 2);
    }

    #[test]
    fn numbers_versions_and_invalid_dates_are_rejected() {
        for text in ["21.5", "1.2.3", "30:05.1", "room 1-2-3", "2024-13-01"] {
            assert_eq!(ParsedDateTime::parse(text), None, "{text}");
        }
    }
}
