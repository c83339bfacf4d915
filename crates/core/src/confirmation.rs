//! A hold timeout of more than a day is only an upper limit: it suits a sensor that reports changes, but would
//! hide a dead one. Such a value holds as far as a later sign of life confirms it, and otherwise for a few of its
//! series' usual intervals.

use crate::{
    hold::{FIRST_SAMPLE_TIMEOUT, LOOKBACK_POINTS, MIN_INFERRED_TIMEOUT},
    point::Point,
    time::{DAY, HOUR, SECOND},
    timestamp::DurationMs,
};

/// A hold timeout up to this duration applies as it was stated.
pub const MAX_UNCONDITIONAL_TIMEOUT: u32 = DAY as u32;

/// A device with states counts as online for at least this long after a sign of life, however active it was
/// before. A door may stay shut all night, and a battery device may report only every 25 h.
pub const MIN_ONLINE_TIMEOUT: DurationMs = 26 * HOUR;

/// Messages that are closer together belong to one report of a device.
pub const MIN_REPORT_INTERVAL: DurationMs = SECOND;

/// Returns true if the hold timeout of `point` is only an upper limit.
#[inline]
pub fn needs_confirmation(point: &Point) -> bool {
    point.hold_timeout > MAX_UNCONDITIONAL_TIMEOUT
}

/// Returns true if `next_point` is a sample within the hold timeout of `point`.
#[inline]
pub fn is_confirmed_by(point: &Point, next_point: &Point) -> bool {
    next_point.value().is_some() && next_point.time - point.time <= DurationMs::from(point.hold_timeout)
}

/// Returns true if one of `points` needs a confirmation that the next one does not give. The last is ignored.
pub fn has_unconfirmed_point(points: &[Point]) -> bool {
    points.array_windows().any(|[point, next]| needs_confirmation(point) && !is_confirmed_by(point, next))
}

/// Returns how long the last of `points` holds without a confirmation: three usual intervals. The usual interval
/// is the second longest between the preceding reports, so that one outage does not mask the next.
pub fn estimate_unconfirmed_timeout(points: &[Point]) -> DurationMs {
    let mut intervals: Vec<_> = points[points.len().saturating_sub(LOOKBACK_POINTS + 1)..]
        .array_windows()
        .filter(|pair: &&[Point; 2]| pair.iter().all(|point| point.value().is_some()))
        .map(|[point, next]| next.time - point.time)
        .filter(|interval| *interval >= MIN_REPORT_INTERVAL)
        .collect();
    intervals.sort_unstable();
    match intervals[..] {
        [] => FIRST_SAMPLE_TIMEOUT,
        [interval] | [.., interval, _] => MIN_INFERRED_TIMEOUT.max(3 * interval),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{time::MINUTE, timestamp::Timestamp};

    fn estimate_timeout(times: &[i64]) -> DurationMs {
        let to_sample = |time_ms: &i64| Point::sample(Timestamp::from_millis(*time_ms), 1.0, u32::MAX);
        estimate_unconfirmed_timeout(&Vec::from_iter(times.iter().filter_map(to_sample)))
    }

    #[test]
    fn neither_a_burst_nor_one_outage_changes_the_usual_interval() {
        assert_eq!(estimate_timeout(&[0]), HOUR);
        assert_eq!(estimate_timeout(&[0, 10 * MINUTE, 20 * MINUTE, DAY]), 30 * MINUTE);
        assert_eq!(estimate_timeout(&[0, 20, 40, 2 * HOUR + 40, 2 * HOUR + 60, 2 * HOUR + 80]), 6 * HOUR);
    }
}
