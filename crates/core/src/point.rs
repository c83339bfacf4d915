//! The records of a stream series, and their journal encoding.

use std::cmp::Ordering;

use crate::{
    column::Record,
    decimal::Scale,
    encoding::{CorruptData, append_postcard},
    series::SeriesKind,
    timestamp::Timestamp,
};

/// Most packed points are two signed bytes: the change of the time spacing and the change of the scaled
/// value. This first byte indicates that both follow as varints instead, and then the hold timeout as an
/// `Option`, which is `None` for a gap marker.
const VARINT_MARKER: i8 = i8::MIN;

/// A sample, or a gap marker that ends the preceding value.
///
/// Points are ordered by time and then by value. A gap marker sorts after the samples with the same time.
#[derive(Debug, Clone, Copy)]
pub struct Point {
    pub time: Timestamp,
    /// Finite for a sample and NaN for a gap marker. The NaN is never exposed outside this module.
    value: f64,
    /// In milliseconds, or 0 if the source specified none and it must be inferred.
    pub hold_timeout: u32,
}

impl Point {
    /// Creates a sample, or returns `None` if `value` is not finite.
    #[inline]
    pub fn sample(time: Timestamp, value: f64, hold_timeout: u32) -> Option<Point> {
        value.is_finite().then_some(Point { time, value, hold_timeout })
    }

    /// Creates a gap marker.
    #[inline]
    pub fn gap(time: Timestamp) -> Point {
        // A fixed positive NaN, which `total_cmp` orders after every finite value.
        Point { time, value: f64::from_bits(0x7ff8 << 48), hold_timeout: 0 }
    }

    /// Creates a sample from a decoded `value`, which was checked to be finite before it was stored.
    #[inline]
    pub(crate) fn new_unchecked(time: Timestamp, value: f64, hold_timeout: u32) -> Point {
        Point { time, value, hold_timeout }
    }

    /// Returns the value of a sample, or `None` for a gap marker.
    #[inline]
    pub fn value(&self) -> Option<f64> {
        (!self.value.is_nan()).then_some(self.value)
    }

    fn compare(&self, other: &Point) -> Ordering {
        self.time.cmp(&other.time).then_with(|| self.value.total_cmp(&other.value))
    }
}

impl PartialEq for Point {
    fn eq(&self, other: &Point) -> bool {
        self.compare(other).is_eq() && self.hold_timeout == other.hold_timeout
    }
}

impl Record for Point {
    const KIND: SeriesKind = SeriesKind::Stream;

    #[inline]
    fn time(&self) -> Timestamp {
        self.time
    }

    fn is_gap_marker(&self) -> bool {
        self.value().is_none()
    }

    fn normalize(points: &mut Vec<Point>) {
        if points.is_sorted_by(|current, next| current.time < next.time) {
            return;
        }
        // The input usually consists of sorted runs, which the stable sort merges efficiently.
        points.sort_by(Point::compare);
        points.dedup_by(|candidate, retained| {
            let is_duplicate = candidate.compare(retained).is_eq();
            if is_duplicate {
                retained.hold_timeout = retained.hold_timeout.max(candidate.hold_timeout);
            }
            is_duplicate
        });
    }

    fn pack(points: &[Point], bytes: &mut Vec<u8>) {
        let Some(first) = points.first() else { return };
        let scale = Scale::from_values(points.iter().filter_map(Point::value));
        let mut previous_time = first.time;
        let mut previous_spacing = 0_i64;
        let mut previous_integer = first.value().map_or(0, |value| scale.to_integer(value));
        let mut hold_timeout = first.hold_timeout;
        append_postcard(&(scale, previous_time, previous_integer, hold_timeout), bytes);
        for point in points {
            let spacing = point.time.as_millis().wrapping_sub(previous_time.as_millis());
            let integer = point.value().map_or(previous_integer, |value| scale.to_integer(value));
            let spacing_delta = spacing.wrapping_sub(previous_spacing);
            let value_delta = integer.wrapping_sub(previous_integer);
            match (i8::try_from(spacing_delta), i8::try_from(value_delta), point.value()) {
                (Ok(spacing_delta), Ok(value_delta), Some(_))
                    if spacing_delta != VARINT_MARKER && point.hold_timeout == hold_timeout =>
                {
                    bytes.extend_from_slice(&[spacing_delta as u8, value_delta as u8])
                }
                (.., value) => {
                    let sample_timeout = value.map(|_| point.hold_timeout);
                    append_postcard(&(VARINT_MARKER, spacing_delta, value_delta, sample_timeout), bytes);
                    hold_timeout = sample_timeout.unwrap_or(hold_timeout);
                }
            }
            (previous_time, previous_spacing, previous_integer) = (point.time, spacing, integer);
        }
    }

    fn unpack(bytes: &[u8], points: &mut Vec<Point>) -> Result<(), CorruptData> {
        if bytes.is_empty() {
            return Ok(());
        }
        let ((scale, mut time, mut integer, mut hold_timeout), mut remaining) =
            postcard::take_from_bytes::<(Scale, Timestamp, i64, u32)>(bytes).map_err(CorruptData::new)?;
        let scale = scale.validate()?;
        let mut spacing = 0_i64;
        loop {
            let (spacing_delta, value_delta, sample_timeout): (i64, i64, Option<u32>);
            ((spacing_delta, value_delta, sample_timeout), remaining) = match *remaining {
                [] => return Ok(()),
                [spacing_delta, value_delta, ref tail @ ..] if spacing_delta as i8 != VARINT_MARKER => {
                    (((spacing_delta as i8).into(), (value_delta as i8).into(), Some(hold_timeout)), tail)
                }
                [_, ref varints @ ..] => postcard::take_from_bytes(varints).map_err(CorruptData::new)?,
            };
            spacing = spacing.wrapping_add(spacing_delta);
            time = Timestamp::from_millis(time.as_millis().wrapping_add(spacing));
            integer = integer.wrapping_add(value_delta);
            hold_timeout = sample_timeout.unwrap_or(hold_timeout);
            points.push(sample_timeout.map_or(Point::gap(time), |hold_timeout| Point {
                time,
                value: scale.to_value(integer),
                hold_timeout,
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_sample(epoch_ms: i64, value: f64, hold_timeout: u32) -> Point {
        Point::sample(Timestamp::from_millis(epoch_ms), value, hold_timeout).unwrap()
    }

    #[test]
    fn points_with_equal_times_are_deduplicated_and_sorted_with_the_gap_marker_last() {
        let mut points = vec![
            Point::gap(Timestamp::from_millis(5)),
            make_sample(5, 2.0, 0),
            make_sample(5, -5.0, 0),
            make_sample(5, 2.0, 9),
            Point::gap(Timestamp::from_millis(5)),
        ];
        Point::normalize(&mut points);
        assert_eq!(
            points,
            [make_sample(5, -5.0, 0), make_sample(5, 2.0, 9), Point::gap(Timestamp::from_millis(5))]
        );
    }

    #[test]
    fn non_finite_values_are_rejected() {
        assert_eq!(Point::sample(Timestamp::UNIX_EPOCH, f64::NAN, 0), None);
        assert_eq!(Point::sample(Timestamp::UNIX_EPOCH, f64::NEG_INFINITY, 0), None);
    }
}
