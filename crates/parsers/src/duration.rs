//! The duration grammar of every flag, configuration key and query parameter.
//!
//! A duration is one or more numbers with units, such as `500ms`, `1h 30m`, `1.5h` or `2 weeks`, or its ISO 8601
//! form, such as `PT90M`. It is never negative. The functions differ only in the values that they allow, and
//! in how they convert days and months.

use std::time::Duration;

use jiff::{SignedDuration, Span};
use tidemill_core::{DurationMs, boundaries::Step, hold::MAX_HOLD_TIMEOUT};

const NANOS_PER_MILLI: u32 = 1_000_000;

/// Each variant contains the rejected text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{0:?} is not a duration; expected a number and a unit, such as 500ms, 10s, 15m, 2h or 1d")]
    InvalidSyntax(String),
    #[error("{0:?} is negative; expected a duration such as 10s or 15m")]
    Negative(String),
    #[error("{0:?} is not a duration greater than zero, such as 500ms or 10s")]
    Zero(String),
    #[error("{0:?} is not a fixed duration, because months and years vary; use days, such as 30d")]
    VariableUnit(String),
    #[error("{0:?} is not a duration in whole milliseconds")]
    FractionalMilliseconds(String),
    #[error("{0:?} is not a hold timeout; expected a duration from 1ms to 49d, such as 90s, 15m or 2d")]
    InvalidHoldTimeout(String),
    #[error("{0:?} is not a step; expected a positive duration such as 100ms, 1s, 15m, 1h, 1d, 1w or 1mo")]
    InvalidStep(String),
}

/// A parsed duration before its calendar units are converted. No component is negative.
struct DurationComponents {
    years: i32,
    months: i32,
    /// Includes the weeks.
    days: i32,
    /// The sum of the hours and all smaller units.
    time: Duration,
}

impl DurationComponents {
    fn parse(text: &str) -> Result<DurationComponents, DurationError> {
        let to_syntax_error = |_| DurationError::InvalidSyntax(text.to_owned());
        let span: Span = text.parse().map_err(to_syntax_error)?;
        if span.is_negative() {
            return Err(DurationError::Negative(text.to_owned()));
        }
        let time =
            SignedDuration::try_from(span.years(0).months(0).weeks(0).days(0)).map_err(to_syntax_error)?;
        Ok(DurationComponents {
            years: span.get_years().into(),
            months: span.get_months(),
            days: span.get_weeks() * 7 + span.get_days(),
            time: time.unsigned_abs(),
        })
    }

    /// Converts with the longest year (366 days) and month (31 days), and a day of 24 hours.
    fn to_max_duration(&self) -> Duration {
        let days = self.years as u64 * 366 + self.months as u64 * 31 + self.days as u64;
        Duration::from_hours(24 * days) + self.time
    }
}

fn parse_fixed_duration(text: &str) -> Result<Duration, DurationError> {
    match DurationComponents::parse(text)? {
        components @ DurationComponents { years: 0, months: 0, .. } => Ok(components.to_max_duration()),
        _ => Err(DurationError::VariableUnit(text.to_owned())),
    }
}

fn to_whole_millis(duration: Duration) -> Option<DurationMs> {
    duration.subsec_nanos().is_multiple_of(NANOS_PER_MILLI).then_some(duration.as_millis() as DurationMs)
}

/// Parses a duration of zero or more whole milliseconds. A day is 24 hours. Months and years are rejected.
pub fn parse_duration(text: &str) -> Result<DurationMs, DurationError> {
    to_whole_millis(parse_fixed_duration(text)?)
        .ok_or_else(|| DurationError::FractionalMilliseconds(text.to_owned()))
}

/// Like [`parse_duration`], but rejects zero.
pub fn parse_positive_duration(text: &str) -> Result<DurationMs, DurationError> {
    match parse_duration(text)? {
        0 => Err(DurationError::Zero(text.to_owned())),
        duration => Ok(duration),
    }
}

/// Like [`parse_positive_duration`], but with nanosecond precision, for timers.
pub fn parse_std_duration(text: &str) -> Result<Duration, DurationError> {
    match parse_fixed_duration(text)? {
        Duration::ZERO => Err(DurationError::Zero(text.to_owned())),
        duration => Ok(duration),
    }
}

/// Parses a duration in which a month is 31 days and a year is 366 days, truncated to milliseconds. A
/// retention period that is converted this way never expires early.
pub fn parse_max_duration(text: &str) -> Result<DurationMs, DurationError> {
    Ok(DurationComponents::parse(text)?.to_max_duration().as_millis() as DurationMs)
}

/// Parses a hold timeout of 1 to [`MAX_HOLD_TIMEOUT`] milliseconds.
pub fn parse_hold_timeout(text: &str) -> Result<u32, DurationError> {
    let timeout = parse_positive_duration(text).ok().and_then(|timeout| u32::try_from(timeout).ok());
    timeout
        .filter(|timeout| *timeout <= MAX_HOLD_TIMEOUT)
        .ok_or_else(|| DurationError::InvalidHoldTimeout(text.to_owned()))
}

/// Parses a positive bin width. Months, days and smaller units cannot be combined, because each has its own
/// alignment.
pub fn parse_step(text: &str) -> Result<Step, DurationError> {
    let make_error = || DurationError::InvalidStep(text.to_owned());
    let DurationComponents { years, months, days, time } =
        DurationComponents::parse(text).map_err(|_| make_error())?;
    match (years * 12 + months, days, to_whole_millis(time)) {
        (months @ 1.., 0, Some(0)) => Ok(Step::Months(months)),
        (0, 1.., Some(0)) => Ok(Step::Days(days)),
        (0, 0, Some(width @ 1..)) => Ok(Step::Fixed(width)),
        _ => Err(make_error()),
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{DAY, HOUR, MINUTE, SECOND};

    use super::*;

    #[test]
    fn all_functions_agree_on_fixed_durations() {
        for (text, expected) in [
            ("1ms", 1),
            ("1000us", 1),
            ("0.5s", 500),
            ("90s", 90 * SECOND),
            ("15m", 15 * MINUTE),
            ("15min", 15 * MINUTE),
            ("1h 30m", 90 * MINUTE),
            ("1.5h", 90 * MINUTE),
            ("01:30:00", 90 * MINUTE),
            ("PT90M", 90 * MINUTE),
            ("36 hours", 36 * HOUR),
            ("2d", 2 * DAY),
            ("1w 2d", 9 * DAY),
            ("P7W", 49 * DAY),
        ] {
            assert_eq!(parse_duration(text), Ok(expected), "{text}");
            assert_eq!(parse_positive_duration(text), Ok(expected), "{text}");
            assert_eq!(parse_max_duration(text), Ok(expected), "{text}");
            assert_eq!(parse_std_duration(text), Ok(Duration::from_millis(expected as u64)), "{text}");
            assert_eq!(parse_hold_timeout(text), Ok(expected as u32), "{text}");
            assert_eq!(parse_step(text).map(Step::fixed_duration), Ok(Some(expected)), "{text}");
        }
    }

    #[test]
    fn invalid_duration_reports_its_cause() {
        assert_eq!(parse_duration("soon"), Err(DurationError::InvalidSyntax("soon".into())));
        assert_eq!(parse_duration("10"), Err(DurationError::InvalidSyntax("10".into())));
        assert_eq!(parse_duration("-1m"), Err(DurationError::Negative("-1m".into())));
        assert_eq!(parse_max_duration("1y ago"), Err(DurationError::Negative("1y ago".into())));
        assert_eq!(parse_duration("1mo"), Err(DurationError::VariableUnit("1mo".into())));
        assert_eq!(parse_duration("10us"), Err(DurationError::FractionalMilliseconds("10us".into())));
    }

    #[test]
    fn zero_is_rejected_where_a_positive_duration_is_required() {
        assert_eq!(parse_duration("0s"), Ok(0));
        assert_eq!(parse_positive_duration("0s"), Err(DurationError::Zero("0s".into())));
        assert_eq!(parse_std_duration("0s"), Err(DurationError::Zero("0s".into())));
    }

    #[test]
    fn std_duration_has_sub_millisecond_precision() {
        assert_eq!(parse_std_duration("500us"), Ok(Duration::from_micros(500)));
    }

    #[test]
    fn max_duration_uses_the_longest_month_and_year() {
        assert_eq!(parse_max_duration("6mo"), Ok(6 * 31 * DAY));
        assert_eq!(parse_max_duration("5y 1d 12h"), Ok((5 * 366 + 1) * DAY + 12 * HOUR));
    }

    #[test]
    fn hold_timeout_must_be_within_its_bounds() {
        for text in ["0s", "49d 1ms", "50d", "1mo", "soon"] {
            assert_eq!(parse_hold_timeout(text), Err(DurationError::InvalidHoldTimeout(text.into())));
        }
    }

    #[test]
    fn step_preserves_calendar_units() {
        for (text, expected) in [
            ("24h", Step::Fixed(DAY)),
            ("1d", Step::Days(1)),
            ("1w", Step::Days(7)),
            ("3mo", Step::Months(3)),
            ("1y 6mo", Step::Months(18)),
        ] {
            assert_eq!(parse_step(text), Ok(expected));
            assert_eq!(parse_step(&expected.to_string()), Ok(expected));
        }
    }

    #[test]
    fn step_must_be_positive_and_of_one_kind() {
        for text in ["", "0s", "-1m", "1", "1d 1h", "1mo 1d", "10us", "soon"] {
            assert_eq!(parse_step(text), Err(DurationError::InvalidStep(text.into())));
        }
    }
}
