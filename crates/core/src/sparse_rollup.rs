//! Minute rollups that are stored as the points from which they are computed.
//!
//! One sample changes the aggregate of every minute for which it holds, so the aggregates of a sparse series
//! take far more space than its points.

use crate::{
    bins::BinAggregator,
    block::{decode_points, encode_points},
    boundaries::BinBoundaries,
    encoding::{CorruptData, decode_postcard, encode_postcard},
    hold::{LOOKBACK_POINTS, StepInterpolator},
    point::Point,
    rollup::MinuteRollup,
    time::{DAY, MINUTE, TimeRange, VALID_TIME_RANGE},
    timestamp::Timestamp,
};

/// Consecutive minutes, with their points and the lookback points that precede them.
#[derive(Debug, Clone, PartialEq)]
struct Run {
    range: TimeRange,
    points: Vec<Point>,
}

/// Returns the points that determine the aggregates of `range`.
fn select_points(points: &[Point], range: TimeRange) -> &[Point] {
    let count_before = |time| points.partition_point(|point| point.time < time);
    &points[count_before(range.from).saturating_sub(LOOKBACK_POINTS + 1)..count_before(range.to)]
}

/// Returns the points that determine the value that holds at `time`.
fn select_lookback_points(points: &[Point], time: Timestamp) -> &[Point] {
    select_points(points, TimeRange { from: time, to: time })
}

/// Returns when the last of `points` stops holding, but at most `max_time`.
fn find_expiry(points: &[Point], max_time: Timestamp) -> Timestamp {
    let mut expires_at = Timestamp::MIN;
    StepInterpolator::from_points(points).emit_until(max_time, |interval| {
        if interval.value.is_some() {
            expires_at = interval.range.to;
        }
    });
    expires_at
}

impl Run {
    /// Returns the first time in `range`, which must lie within the run, that has a sample or a held value.
    fn find_first_data(&self, range: TimeRange) -> Option<Timestamp> {
        if find_expiry(select_lookback_points(&self.points, range.from), range.to) > range.from {
            return Some(range.from);
        }
        let mut points = select_points(&self.points, range).iter();
        points.find(|point| point.time >= range.from && point.value().is_some()).map(|point| point.time)
    }

    /// Returns the part within `range`, unless it has no data. It keeps no value that its minutes do not need.
    fn slice(&self, range: TimeRange) -> Option<Run> {
        let range = range.intersect(self.range).filter(|range| self.find_first_data(*range).is_some())?;
        let mut points = select_points(&self.points, range).to_vec();
        let lookback_points = select_lookback_points(&points, range.from);
        let is_holding = find_expiry(lookback_points, range.to) > range.from;
        let min_needed_time =
            lookback_points.last().filter(|_| is_holding).map_or(range.from, |point| point.time);
        for (index, point) in
            points.iter_mut().enumerate().take_while(|(_, point)| point.time < min_needed_time)
        {
            // Only the times of these points matter. Ascending values keep the points normalized.
            if point.value().is_some() {
                *point = Point::new_unchecked(point.time, index as f64, point.hold_timeout);
            }
        }
        Some(Run { range, points })
    }

    /// Extends the run to the end of the later run `next`, unless that would change or add an aggregate.
    fn try_extend(&mut self, next: &Run) -> bool {
        let own_points = select_lookback_points(&self.points, self.range.to);
        let next_points = select_lookback_points(&next.points, next.range.from);
        if !own_points.iter().map(|point| point.time).eq(next_points.iter().map(|point| point.time)) {
            return false;
        }
        // The last sample may have two hold timeouts, because each was resolved only for its run's range.
        let own_expiry = find_expiry(own_points, next.range.to);
        if find_expiry(next_points, next.range.to) > next.range.from {
            let (Some(own_point), Some(next_point)) = (self.points.last_mut(), next_points.last()) else {
                return false;
            };
            if self.range.to != next.range.from
                || own_expiry < self.range.to
                || own_point.value().map(f64::to_bits) != next_point.value().map(f64::to_bits)
            {
                return false;
            }
            *own_point = *next_point;
        } else if own_expiry > self.range.to {
            return false;
        }
        self.points.extend_from_slice(&next.points[next_points.len()..]);
        self.range.to = next.range.to;
        true
    }

    /// Yields the minutes of each day of `range` that has data.
    fn expand(&self, range: TimeRange) -> impl Iterator<Item = MinuteRollup> {
        let mut remaining_range = range.intersect(self.range);
        std::iter::from_fn(move || {
            let range = remaining_range?;
            let day_start = self.find_first_data(range)?.floor_to(DAY);
            let day = range.intersect(TimeRange { from: day_start, to: day_start + DAY })?;
            remaining_range = range.intersect(TimeRange { from: day.to, ..range });
            let mut aggregator = BinAggregator::new(BinBoundaries::with_fixed_width(day, MINUTE), day.from);
            aggregator.add_points(select_points(&self.points, day));
            Some(MinuteRollup { start: day.from, aggregates: aggregator.finish(day.to).into_aggregates() })
        })
    }
}

/// Returns the whole minutes that `range` overlaps.
fn extend_to_minutes(range: TimeRange) -> Option<TimeRange> {
    let range = range.intersect(VALID_TIME_RANGE)?;
    Some(TimeRange { from: range.from.floor_to(MINUTE), to: (range.to - 1).floor_to(MINUTE) + MINUTE })
}

/// The minute rollups of any number of days.
#[derive(Debug, Clone, PartialEq)]
pub struct SparseRollup {
    /// In time order. Each has data.
    runs: Vec<Run>,
}

impl SparseRollup {
    /// `range` must consist of whole minutes. `points` must be normalized, and may extend beyond it.
    pub fn new(range: TimeRange, points: &[Point]) -> SparseRollup {
        let run = Run { range, points: select_points(points, range).to_vec() };
        SparseRollup { runs: Vec::from_iter(run.find_first_data(range).map(|_| run)) }
    }

    /// Returns `None` if no minute has data.
    pub fn range(&self) -> Option<TimeRange> {
        self.runs.iter().map(|run| run.range).reduce(TimeRange::hull)
    }

    pub fn point_count(&self) -> usize {
        self.runs.iter().map(|run| run.points.len()).sum()
    }

    /// Adds the minutes of `later`, which must all follow those of this rollup.
    pub fn append(&mut self, later: &SparseRollup) {
        for run in &later.runs {
            if !self.runs.last_mut().is_some_and(|last_run| last_run.try_extend(run)) {
                self.runs.push(run.clone());
            }
        }
    }

    /// Clears every minute that overlaps `range`, even partially.
    pub fn clear_range(&mut self, range: TimeRange) {
        let Some(range) = extend_to_minutes(range) else { return };
        let kept_ranges = [
            TimeRange { to: range.from, ..VALID_TIME_RANGE },
            TimeRange { from: range.to, ..VALID_TIME_RANGE },
        ];
        self.runs = self
            .runs
            .iter()
            .flat_map(|run| kept_ranges.map(|kept_range| run.slice(kept_range)))
            .flatten()
            .collect();
    }

    /// Yields the minutes that overlap `range`, in order and at most a day at a time.
    pub fn expand(&self, range: TimeRange) -> impl Iterator<Item = MinuteRollup> {
        let ranges = extend_to_minutes(range).into_iter();
        ranges.flat_map(|range| self.runs.iter().flat_map(move |run| run.expand(range)))
    }

    pub fn encode(&self) -> Vec<u8> {
        let runs = self.runs.iter().map(|run| (run.range.from, run.range.to, encode_points(&run.points)));
        encode_postcard(&Vec::from_iter(runs))
    }

    pub fn decode(bytes: &[u8]) -> Result<SparseRollup, CorruptData> {
        let decode_run =
            |(from, to, bytes)| Ok(Run { range: TimeRange { from, to }, points: decode_points(bytes)? });
        let runs = decode_postcard::<Vec<(Timestamp, Timestamp, &[u8])>>(bytes)?;
        Ok(SparseRollup { runs: runs.into_iter().map(decode_run).collect::<Result<_, CorruptData>>()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{aggregate::Aggregate, column::Record, time::HOUR};

    const DAY_COUNT: i64 = 5;
    const RANGE: TimeRange = TimeRange::from_millis(DAY, (1 + DAY_COUNT) * DAY);

    fn list_minutes(rollups: impl IntoIterator<Item = MinuteRollup>) -> Vec<(Timestamp, Aggregate)> {
        let list_day = |day: MinuteRollup| Vec::from_iter(day.iter().map(|(start, minute)| (start, *minute)));
        rollups.into_iter().flat_map(list_day).collect()
    }

    fn build_daily_rollup(points: &[Point]) -> SparseRollup {
        let mut rollup = SparseRollup { runs: Vec::new() };
        for from in RANGE.step_by(DAY) {
            rollup.append(&SparseRollup::new(TimeRange { from, to: from + DAY }, points));
        }
        rollup
    }

    #[test]
    fn deleted_values_are_not_stored() {
        let build_sample = |time: Timestamp| Point::sample(time, time.as_millis() as f64, 1000).unwrap();
        let mut rollup = build_daily_rollup(&Vec::from_iter(RANGE.step_by(HOUR).map(build_sample)));
        rollup.clear_range(TimeRange::from_millis(0, 3 * DAY));
        let mut values = rollup.runs[0].points.iter().filter_map(Point::value);
        assert!(values.all(|value| value <= LOOKBACK_POINTS as f64 || value >= (3 * DAY) as f64));
    }

    #[test]
    fn hold_timeouts_that_were_resolved_differently_keep_both_days_unchanged() {
        let [first_day, second_day] = [1, 2].map(|day| TimeRange::from_millis(day * DAY, (day + 1) * DAY));
        let timeouts = [0, HOUR, 2 * HOUR, 5 * HOUR];
        for (first_timeout, second_timeout) in
            timeouts.into_iter().flat_map(|first| timeouts.map(|second| (first, second)))
        {
            let build_day = |day, timeout| {
                let samples = [(2 * DAY - 2 * HOUR, timeout), (2 * DAY + 9 * HOUR, 0)];
                let build_sample = |(time, timeout)| {
                    Point::sample(Timestamp::from_millis(time), 7.0, timeout as u32).unwrap()
                };
                SparseRollup::new(day, &samples.map(build_sample))
            };
            let mut rollup = build_day(first_day, first_timeout);
            let later = build_day(second_day, second_timeout);
            let expected = list_minutes(rollup.expand(RANGE).chain(later.expand(RANGE)));
            rollup.append(&later);
            assert_eq!(list_minutes(rollup.expand(RANGE)), expected, "{first_timeout} {second_timeout}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn minutes_equal_those_computed_from_all_points(
            rows in prop::collection::vec(
                (0..7 * 24 * 4_i64, 0..3_i64, prop::option::weighted(0.9, -99..99), prop::sample::select(&[0, 90_000, DAY as u32][..])),
                1..90,
            ),
            cleared_from in 0..7 * DAY,
            cleared_duration in 1..2 * DAY,
        ) {
            let mut points = Vec::from_iter(rows.into_iter().map(|(quarter_hour, offset, value, hold_timeout)| {
                let time = Timestamp::from_millis(quarter_hour * 15 * MINUTE + offset * 777);
                value.and_then(|value| Point::sample(time, f64::from(value) / 10.0, hold_timeout)).unwrap_or(Point::gap(time))
            }));
            Point::normalize(&mut points);
            let mut aggregator = BinAggregator::new(BinBoundaries::with_fixed_width(RANGE, MINUTE), RANGE.from);
            aggregator.add_points(&points);
            let mut expected = MinuteRollup { start: RANGE.from, aggregates: aggregator.finish(RANGE.to).into_aggregates() };
            let mut rollup = build_daily_rollup(&points);
            prop_assert_eq!(list_minutes(rollup.expand(VALID_TIME_RANGE)), list_minutes([expected.clone()]));

            let cleared_range = TimeRange::from_millis(cleared_from, cleared_from + cleared_duration);
            expected.clear_range(cleared_range);
            rollup.clear_range(cleared_range);
            let rollup = SparseRollup::decode(&rollup.encode()).unwrap();
            prop_assert_eq!(rollup.range().is_none(), expected.is_empty());
            prop_assert_eq!(list_minutes(rollup.expand(RANGE)), list_minutes([expected]));
        }
    }
}
