//! Sample-and-hold interpolation: a value holds until the next point or its hold timeout, whichever is first.

use crate::{
    point::Point,
    time::{DAY, HOUR, MINUTE, TimeRange},
    timestamp::{DurationMs, Timestamp},
};

/// The number of preceding points from which a hold timeout is inferred if the source specified none.
pub const LOOKBACK_POINTS: usize = 5;

/// The inferred hold timeout of the first sample of a series.
pub(crate) const FIRST_SAMPLE_TIMEOUT: DurationMs = HOUR;
pub(crate) const MIN_INFERRED_TIMEOUT: DurationMs = 5 * MINUTE;

/// The maximum hold timeout that a source can specify, in milliseconds.
pub const MAX_HOLD_TIMEOUT: u32 = 49 * DAY as u32;

/// A time range and the value that held during it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ValueInterval {
    pub range: TimeRange,
    /// `None` for a gap.
    pub value: Option<f64>,
}

/// Splits `points` into runs in which each value holds until the next point, regardless of earlier points.
/// Only the last point of a run can be a gap marker.
pub fn split_into_runs(points: &[Point]) -> impl Iterator<Item = &[Point]> {
    points.chunk_by(|current, next| {
        let min_timeout =
            if current.hold_timeout == 0 { MIN_INFERRED_TIMEOUT } else { current.hold_timeout.into() };
        current.value().is_some() && next.time - current.time <= min_timeout
    })
}

/// Consumes the points of a series in time order, and emits the intervals between them.
#[derive(Debug, Default)]
pub struct StepInterpolator {
    last_point: Option<Point>,
    /// A ring buffer of the time differences between the most recent points.
    spacings: [DurationMs; LOOKBACK_POINTS],
    /// The total number of spacings written to the ring buffer.
    spacing_count: usize,
}

impl StepInterpolator {
    /// Creates an interpolator that has already consumed `points`.
    pub fn from_points(points: &[Point]) -> Self {
        let mut interpolator = StepInterpolator::default();
        points.iter().for_each(|point| interpolator.advance(*point, |_| {}));
        interpolator
    }

    /// Consumes `point`, and emits the intervals between the previous point and `point`.
    #[inline]
    pub fn advance(&mut self, point: Point, emit: impl FnMut(ValueInterval)) {
        self.emit_until(point.time, emit);
        if let Some(previous) = self.last_point.replace(point) {
            self.spacings[self.spacing_count % LOOKBACK_POINTS] = point.time - previous.time;
            self.spacing_count += 1;
        }
    }

    /// Consumes a `run` from [`split_into_runs`], and emits only the intervals before its first point.
    #[inline]
    pub fn skip_run(&mut self, run: &[Point], emit: impl FnMut(ValueInterval)) {
        self.advance(run[0], emit);
        // The last `LOOKBACK_POINTS + 1` points overwrite the entire ring buffer, so earlier ones can be skipped.
        let tail = &run[run.len().saturating_sub(LOOKBACK_POINTS + 1).max(1)..];
        tail.iter().for_each(|point| self.advance(*point, |_| {}));
    }

    /// Emits the intervals from the last consumed point to `end`: its value, and a gap after its hold timeout.
    #[inline]
    pub fn emit_until(&self, end: Timestamp, mut emit: impl FnMut(ValueInterval)) {
        let Some(point) = self.last_point else { return };
        let expires_at = match (point.value(), point.hold_timeout) {
            (None, _) => point.time,
            (Some(_), 0) if end - point.time <= MIN_INFERRED_TIMEOUT => end,
            (Some(_), 0) => end.min(point.time + self.infer_hold_timeout()),
            (Some(_), hold_timeout) => end.min(point.time + DurationMs::from(hold_timeout)),
        };
        if point.time < expires_at {
            emit(ValueInterval {
                range: TimeRange { from: point.time, to: expires_at },
                value: point.value(),
            });
        }
        if expires_at < end {
            emit(ValueInterval { range: TimeRange { from: expires_at, to: end }, value: None });
        }
    }

    /// Returns three times the second largest recent spacing. The largest is ignored, so that one outage does
    /// not mask the next. Only earlier points are used, so new samples never change an inferred timeout.
    fn infer_hold_timeout(&self) -> DurationMs {
        let mut spacings = self.spacings;
        spacings.sort_unstable();
        match self.spacing_count {
            0 => FIRST_SAMPLE_TIMEOUT,
            1 => MIN_INFERRED_TIMEOUT.max(3 * spacings[LOOKBACK_POINTS - 1]),
            _ => MIN_INFERRED_TIMEOUT.max(3 * spacings[LOOKBACK_POINTS - 2]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the duration for which the last of the samples at `times` holds.
    fn measure_hold_timeout(times: &[i64]) -> DurationMs {
        let points: Vec<_> = times
            .iter()
            .filter_map(|&epoch_ms| Point::sample(Timestamp::from_millis(epoch_ms), 1.0, 0))
            .collect();
        let mut intervals = Vec::new();
        StepInterpolator::from_points(&points)
            .emit_until(Timestamp::from_millis(1000 * DAY), |interval| intervals.push(interval));
        assert_eq!((intervals[0].value, intervals[1].value), (Some(1.0), None));
        intervals[0].range.duration()
    }

    #[test]
    fn hold_timeout_is_inferred_from_the_sample_spacing() {
        assert_eq!(measure_hold_timeout(&[0]), HOUR);
        assert_eq!(measure_hold_timeout(&[0, 100, 200]), 5 * MINUTE);
        assert_eq!(measure_hold_timeout(&[0, HOUR, 2 * HOUR]), 3 * HOUR);
    }

    #[test]
    fn single_outage_does_not_increase_the_inferred_timeout() {
        assert_eq!(measure_hold_timeout(&[0, HOUR, 2 * HOUR, 30 * DAY]), 3 * HOUR);
    }
}
