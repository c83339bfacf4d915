//! Time units, time ranges, and the text formats of timestamps and durations.

use serde::{Deserialize, Serialize};

use crate::timestamp::{DurationMs, Timestamp};

pub const SECOND: DurationMs = 1000;
pub const MINUTE: DurationMs = 60 * SECOND;
pub const HOUR: DurationMs = 60 * MINUTE;
pub const DAY: DurationMs = 24 * HOUR;

/// The timestamps that can be stored: the years 1900 to 2199. Arithmetic on them cannot overflow.
pub const VALID_TIME_RANGE: TimeRange = TimeRange::from_millis(-25_567 * DAY, 84_006 * DAY);

/// The half-open interval `[from, to)`. The serialized field names are part of the storage format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimeRange {
    #[serde(rename = "from")]
    pub from: Timestamp,
    #[serde(rename = "to")]
    pub to: Timestamp,
}

impl TimeRange {
    /// Creates a range from bounds in milliseconds since the Unix epoch.
    #[inline]
    pub const fn from_millis(from: i64, to: i64) -> TimeRange {
        TimeRange { from: Timestamp::from_millis(from), to: Timestamp::from_millis(to) }
    }

    #[inline]
    pub fn contains(self, time: Timestamp) -> bool {
        self.from <= time && time < self.to
    }

    #[inline]
    pub fn duration(self) -> DurationMs {
        self.to - self.from
    }

    /// Yields `from`, `from + step` and so on, while they are before `to`. `step` must be positive.
    #[inline]
    pub fn step_by(self, step: DurationMs) -> impl Iterator<Item = Timestamp> + Clone {
        (self.from.as_millis()..self.to.as_millis()).step_by(step as usize).map(Timestamp::from_millis)
    }

    /// Returns the smallest range that covers both `self` and `other`.
    pub fn hull(self, other: TimeRange) -> TimeRange {
        TimeRange { from: self.from.min(other.from), to: self.to.max(other.to) }
    }

    /// Returns true if `other` lies entirely within `self`.
    pub fn covers(self, other: TimeRange) -> bool {
        self.from <= other.from && other.to <= self.to
    }

    /// Returns the intersection of `self` and `other`, or `None` if it is empty.
    #[inline]
    pub fn intersect(self, other: TimeRange) -> Option<TimeRange> {
        let intersection = TimeRange { from: self.from.max(other.from), to: self.to.min(other.to) };
        (intersection.from < intersection.to).then_some(intersection)
    }
}

/// Formats `time` in UTC, omitting a zero fraction. A time beyond the calendar is formatted as an integer.
pub fn format_rfc3339(time: Timestamp) -> String {
    time.to_jiff().map_or_else(|_| time.to_string(), |time| time.to_string())
}

/// Decodes an RFC 3339 timestamp from a stored key. `tidemill_parsers` handles user input.
pub fn parse_rfc3339(text: &str) -> Option<Timestamp> {
    text.parse().ok().map(Timestamp::from_jiff)
}

/// Formats `duration` like `2h 5m`, rounded down to seconds unless it is shorter than one second.
pub fn format_duration(duration: DurationMs) -> String {
    let rounded = if duration.abs() < SECOND { duration } else { duration - duration.rem_euclid(SECOND) };
    let days = rounded / DAY;
    let remainder = format!("{:#}", jiff::SignedDuration::from_millis(rounded % DAY));
    if days == 0 { remainder } else { format!("{days}d {remainder}").replace(" 0s", "") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rfc3339_round_trips_with_and_without_a_fraction() {
        let times = [-1, 0, DAY + 120].map(Timestamp::from_millis);
        for time in times.into_iter().chain([VALID_TIME_RANGE.from, VALID_TIME_RANGE.to]) {
            assert_eq!(parse_rfc3339(&format_rfc3339(time)), Some(time));
        }
        assert_eq!(parse_rfc3339("1970-01-01T00:00:01.000Z"), Some(Timestamp::from_millis(SECOND)));
        assert_eq!(parse_rfc3339("1970-01-01T00:00:01"), None);
    }
}
