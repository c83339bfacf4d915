//! Absolute and relative timestamps, calendar periods and time zones, as flags and query parameters give them.

use jiff::{
    Span, ToSpan,
    civil::{Date, DateTime},
    fmt::temporal::DateTimeParser,
    tz::TimeZone,
};
use tidemill_core::{TimeRange, Timestamp, VALID_TIME_RANGE};

/// Each variant contains the rejected text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TimeParseError {
    #[error("{0:?} is not a time; expected RFC 3339 (2026-01-31T09:30:00Z), epoch milliseconds, now, or -2h")]
    InvalidTimestamp(String),
    #[error("{0:?} has no UTC offset; add one, such as Z, or set a time zone with tz")]
    MissingTimeZone(String),
    #[error("{0:?} is neither a time zone such as Europe/Berlin nor a UTC offset such as +01:00")]
    InvalidTimeZone(String),
    #[error(
        "{0:?} is not a period; expected today, yesterday, this-week, last-week, this-month, last-month, \
         a day such as 2026-01-31, or a month such as 2026-01"
    )]
    InvalidPeriod(String),
}

/// Parses an IANA time zone name or a fixed UTC offset.
pub fn parse_time_zone(text: &str) -> Result<TimeZone, TimeParseError> {
    DateTimeParser::new().parse_time_zone(text).map_err(|_| TimeParseError::InvalidTimeZone(text.to_owned()))
}

/// Parses a day, week or month in `time_zone`. The range of a current period, such as `today`, ends after `now`.
pub fn parse_period(text: &str, now: Timestamp, time_zone: &TimeZone) -> Result<TimeRange, TimeParseError> {
    resolve_period(text, now, time_zone)
        .ok()
        .and_then(|range| range.intersect(VALID_TIME_RANGE))
        .ok_or_else(|| TimeParseError::InvalidPeriod(text.to_owned()))
}

fn resolve_period(text: &str, now: Timestamp, time_zone: &TimeZone) -> Result<TimeRange, jiff::Error> {
    let today = time_zone.to_datetime(now.to_jiff()?).date();
    let monday = today.checked_sub(today.weekday().to_monday_zero_offset().days())?;
    let (first_day, span) = match text {
        "today" => (today, 1.day()),
        "yesterday" => (today.yesterday()?, 1.day()),
        "this-week" => (monday, 1.week()),
        "last-week" => (monday.checked_sub(1.week())?, 1.week()),
        "this-month" => (today.first_of_month(), 1.month()),
        "last-month" => (today.first_of_month().checked_sub(1.month())?, 1.month()),
        month if month.len() == "YYYY-MM".len() => (Date::strptime("%F", format!("{month}-01"))?, 1.month()),
        day => (Date::strptime("%F", day)?, 1.day()),
    };
    let to_midnight = |date: Date| {
        date.to_zoned_datetime(time_zone.clone()).map(|time| Timestamp::from_jiff(time.timestamp()))
    };
    Ok(TimeRange { from: to_midnight(first_day)?, to: to_midnight(first_day.checked_add(span)?)? })
}

/// Parses epoch milliseconds, RFC 3339, a local date and time, `now`, or a signed duration relative to `now`.
///
/// A local time requires `time_zone`. It also defines the days and months of a relative time such as `-7d`,
/// for which the default is UTC.
pub fn parse_timestamp(
    text: &str,
    now: Timestamp,
    time_zone: Option<&TimeZone>,
) -> Result<Timestamp, TimeParseError> {
    let to_error = |_| TimeParseError::InvalidTimestamp(text.to_owned());
    if let Ok(epoch_ms) = text.parse() {
        return Ok(Timestamp::from_millis(epoch_ms));
    }
    let time = if let Ok(time) = text.parse::<jiff::Timestamp>() {
        time
    } else if let Ok(local_time) = text.parse::<DateTime>() {
        let time_zone = time_zone.ok_or_else(|| TimeParseError::MissingTimeZone(text.to_owned()))?;
        time_zone.to_timestamp(local_time).map_err(to_error)?
    } else {
        let offset = match text.strip_prefix("now").unwrap_or(text) {
            "" => Span::new(),
            duration if duration.starts_with(['-', '+']) => duration.parse().map_err(to_error)?,
            _ => return Err(TimeParseError::InvalidTimestamp(text.to_owned())),
        };
        let now = now.to_jiff().map_err(to_error)?;
        let local_now = now.to_zoned_datetime(time_zone.cloned().unwrap_or(TimeZone::UTC));
        local_now.checked_add(offset).map_err(to_error)?.timestamp()
    };
    // Round up, so that `from <= time < to` selects the same samples as the sub-millisecond bound would.
    Ok(Timestamp::from_millis(-(-time.as_nanosecond()).div_euclid(1_000_000) as i64))
}

#[cfg(test)]
mod tests {
    use tidemill_core::{DAY, HOUR};

    use super::*;

    #[test]
    fn absolute_and_relative_timestamps_are_parsed() {
        let berlin = parse_time_zone("Europe/Berlin").unwrap();
        for (text, expected) in [
            ("86400000", DAY),
            ("-5", -5),
            ("1970-01-02T01:00:00+01:00", DAY),
            ("1970-01-02T00:00:00.0004Z", DAY + 1),
            ("1970-01-02", DAY - HOUR),
            ("now", 9 * DAY),
            ("-2h", 9 * DAY - 2 * HOUR),
            ("now-1w", 2 * DAY),
        ] {
            assert_eq!(
                parse_timestamp(text, Timestamp::from_millis(9 * DAY), Some(&berlin)),
                Ok(Timestamp::from_millis(expected)),
                "{text}"
            );
        }
    }

    #[test]
    fn ambiguous_timestamp_is_rejected() {
        let local_time = "2026-01-31T09:30";
        assert_eq!(
            parse_timestamp(local_time, Timestamp::UNIX_EPOCH, None),
            Err(TimeParseError::MissingTimeZone(local_time.into()))
        );
        assert_eq!(
            parse_timestamp("2h", Timestamp::UNIX_EPOCH, None),
            Err(TimeParseError::InvalidTimestamp("2h".into()))
        );
    }

    #[test]
    fn periods_follow_the_calendar() {
        // 1970-01-10 was a Saturday.
        let now = Timestamp::from_millis(9 * DAY + HOUR);
        for (text, first_day, end_day) in [("yesterday", 8, 9), ("this-week", 4, 11), ("1970-02", 31, 59)] {
            let expected = TimeRange::from_millis(first_day * DAY, end_day * DAY);
            assert_eq!(parse_period(text, now, &TimeZone::UTC), Ok(expected), "{text}");
        }
        assert_eq!(
            parse_period("soon", now, &TimeZone::UTC),
            Err(TimeParseError::InvalidPeriod("soon".into()))
        );
    }
}
