//! Timestamps and durations, both in milliseconds.

use std::{
    fmt,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use serde::{Deserialize, Serialize};

/// A signed duration in milliseconds.
pub type DurationMs = i64;

/// An instant, in milliseconds since 1970-01-01T00:00:00Z. It is serialized and formatted as that integer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
#[serde(transparent)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const MIN: Timestamp = Timestamp(i64::MIN);
    pub const MAX: Timestamp = Timestamp(i64::MAX);
    pub const UNIX_EPOCH: Timestamp = Timestamp(0);

    #[inline]
    pub const fn from_millis(epoch_ms: i64) -> Timestamp {
        Timestamp(epoch_ms)
    }

    #[inline]
    pub const fn as_millis(self) -> i64 {
        self.0
    }

    /// Truncates `time` to milliseconds.
    #[inline]
    pub fn from_jiff(time: jiff::Timestamp) -> Timestamp {
        Timestamp(time.as_millisecond())
    }

    /// Fails if the timestamp is outside the years -9999 to 9999.
    #[inline]
    pub fn to_jiff(self) -> Result<jiff::Timestamp, jiff::Error> {
        jiff::Timestamp::from_millisecond(self.0)
    }

    /// Rounds down to a multiple of `step` since the Unix epoch.
    #[inline]
    pub const fn floor_to(self, step: DurationMs) -> Timestamp {
        Timestamp(self.0 - self.offset_within(step))
    }

    /// Rounds up to a multiple of `step` since the Unix epoch.
    #[inline]
    pub const fn ceil_to(self, step: DurationMs) -> Timestamp {
        Timestamp(self.0 + step - 1).floor_to(step)
    }

    /// Returns the duration since the last multiple of `step`, which is in `0..step`.
    #[inline]
    pub const fn offset_within(self, step: DurationMs) -> DurationMs {
        self.0.rem_euclid(step)
    }

    /// Returns true if the timestamp is a multiple of `step` since the Unix epoch.
    #[inline]
    pub const fn is_aligned_to(self, step: DurationMs) -> bool {
        self.0 % step == 0
    }

    #[inline]
    pub const fn saturating_add(self, duration: DurationMs) -> Timestamp {
        Timestamp(self.0.saturating_add(duration))
    }

    #[inline]
    pub const fn saturating_sub(self, duration: DurationMs) -> Timestamp {
        Timestamp(self.0.saturating_sub(duration))
    }

    /// Returns `self - other`, which can be negative, clamped to the range of [`DurationMs`].
    #[inline]
    pub const fn saturating_duration_since(self, other: Timestamp) -> DurationMs {
        self.0.saturating_sub(other.0)
    }
}

impl Add<DurationMs> for Timestamp {
    type Output = Timestamp;

    #[inline]
    fn add(self, duration: DurationMs) -> Timestamp {
        Timestamp(self.0 + duration)
    }
}

impl Sub<DurationMs> for Timestamp {
    type Output = Timestamp;

    #[inline]
    fn sub(self, duration: DurationMs) -> Timestamp {
        Timestamp(self.0 - duration)
    }
}

impl Sub for Timestamp {
    type Output = DurationMs;

    #[inline]
    fn sub(self, earlier: Timestamp) -> DurationMs {
        self.0 - earlier.0
    }
}

impl AddAssign<DurationMs> for Timestamp {
    #[inline]
    fn add_assign(&mut self, duration: DurationMs) {
        self.0 += duration;
    }
}

impl SubAssign<DurationMs> for Timestamp {
    #[inline]
    fn sub_assign(&mut self, duration: DurationMs) {
        self.0 -= duration;
    }
}

impl fmt::Display for Timestamp {
    #[inline]
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Timestamp {
    #[inline]
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::encode_postcard;

    #[test]
    fn timestamp_is_serialized_and_formatted_as_an_integer() {
        let time = Timestamp::from_millis(-1500);
        assert_eq!(serde_json::to_string(&time).unwrap(), "-1500");
        assert_eq!(encode_postcard(&time), encode_postcard(&-1500_i64));
        assert_eq!(format!("{time} {time:?} {time:06}"), "-1500 -1500 -01500");
    }

    #[test]
    fn rounding_has_the_same_direction_before_and_after_the_unix_epoch() {
        for (epoch_ms, expected) in [(-15, [-20, -10]), (-10, [-10, -10]), (0, [0, 0]), (11, [10, 20])] {
            let time = Timestamp::from_millis(epoch_ms);
            assert_eq!([time.floor_to(10), time.ceil_to(10)], expected.map(Timestamp::from_millis));
        }
    }
}
