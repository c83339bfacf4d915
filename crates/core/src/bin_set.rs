//! One [`Aggregate`] per bin, and the inner loop that adds points to them.

use crate::{
    aggregate::Aggregate,
    boundaries::BinBoundaries,
    hold::{StepInterpolator, ValueInterval, split_into_runs},
    point::Point,
    time::TimeRange,
    timestamp::Timestamp,
};

#[derive(Debug, Clone, Copy)]
pub struct Bin {
    pub start: Timestamp,
    /// Relative to the part of the bin within the query range, so that a partial bin does not suggest an outage.
    pub coverage: f64,
    pub aggregate: Aggregate,
}

/// The bins of one series, or of several merged ones. Input outside the range of the boundaries is ignored.
#[derive(Debug)]
pub struct Bins {
    boundaries: BinBoundaries,
    /// The part of the range in which points are aggregated. Earlier bins are filled from minute rollups.
    sample_range: TimeRange,
    aggregates: Vec<Aggregate>,
    /// The most recently used bin. Input is in time order, so this usually avoids a binary search.
    current_index: usize,
    /// The number of series that have been merged.
    series_count: i64,
}

impl Bins {
    /// Creates empty bins that ignore points and held values before `min_sample_time`.
    pub(crate) fn new(boundaries: BinBoundaries, min_sample_time: Timestamp) -> Self {
        let aggregates = vec![Aggregate::EMPTY; boundaries.starts().len()];
        let sample_range = TimeRange { from: boundaries.range.from.max(min_sample_time), ..boundaries.range };
        Bins { boundaries, sample_range, aggregates, current_index: 0, series_count: 1 }
    }

    pub fn iter(&self) -> impl Iterator<Item = Bin> {
        self.boundaries.starts().iter().zip(&self.aggregates).enumerate().map(
            |(index, (start, aggregate))| Bin {
                start: *start,
                coverage: aggregate.coverage(self.boundaries.bin_range(index).duration() * self.series_count),
                aggregate: *aggregate,
            },
        )
    }

    /// Merges the bins of another series. `other` must have the same boundaries.
    pub fn merge(&mut self, other: &Bins) {
        self.aggregates
            .iter_mut()
            .zip(&other.aggregates)
            .for_each(|(aggregate, other)| aggregate.merge(other));
        self.series_count += other.series_count;
    }

    pub fn into_aggregates(self) -> Vec<Aggregate> {
        self.aggregates
    }

    pub(crate) fn edges(&self) -> &[Timestamp] {
        self.boundaries.edges()
    }

    pub(crate) fn sample_range(&self) -> TimeRange {
        self.sample_range
    }

    /// Returns the index of the bin that contains `time`, and makes that bin the current one.
    #[inline]
    fn seek_bin(&mut self, time: Timestamp) -> usize {
        let edges = self.boundaries.edges();
        if time < edges[self.current_index] || time >= edges[self.current_index + 1] {
            self.current_index = self.boundaries.find_bin(time);
        }
        self.current_index
    }

    /// Merges `aggregate` into the bin that contains `time`.
    #[inline]
    pub(crate) fn add_aggregate(&mut self, time: Timestamp, aggregate: &Aggregate) {
        let index = self.seek_bin(time);
        self.aggregates[index].merge(aggregate);
    }

    /// Adds `point` as a sample, without the duration for which its value holds.
    #[inline]
    pub(crate) fn add_sample(&mut self, point: &Point) {
        let Some(value) = point.value().filter(|_| self.sample_range.contains(point.time)) else { return };
        let index = self.seek_bin(point.time);
        self.aggregates[index].add_sample(value);
    }

    pub(crate) fn add_points(&mut self, interpolator: &mut StepInterpolator, points: &[Point]) {
        for run in split_into_runs(points) {
            interpolator.skip_run(run, |interval| self.add_interval(interval));
            self.add_run(run);
        }
    }

    /// Adds the samples of `run` and the intervals between them. The interpolator emits the interval after
    /// the last point.
    fn add_run(&mut self, mut run: &[Point]) {
        while let Some(first) = run.first().filter(|first| first.time < self.sample_range.to) {
            if first.time >= self.sample_range.from {
                let index = self.seek_bin(first.time);
                let bin_end = self.boundaries.edges()[index + 1].min(self.sample_range.to);
                let mut aggregate = self.aggregates[index];
                while let [current, next, ..] = run
                    && let (Some(value), true) = (current.value(), next.time < bin_end)
                {
                    aggregate.add_sample(value);
                    if next.time > current.time {
                        aggregate.add_held_value(value, next.time - current.time);
                    }
                    run = &run[1..];
                }
                self.aggregates[index] = aggregate;
            } else {
                run = &run[run.partition_point(|point| point.time < self.sample_range.from) - 1..];
            }
            // `run[0]` is the last point of its bin or before the range, so its value may hold into later bins.
            self.add_sample(&run[0]);
            if let [current, next, ..] = run {
                let range = TimeRange { from: current.time, to: next.time };
                self.add_interval(ValueInterval { range, value: current.value() });
            }
            run = &run[1..];
        }
    }

    /// Adds a held value to every bin that `interval` overlaps.
    #[inline]
    pub(crate) fn add_interval(&mut self, interval: ValueInterval) {
        let (Some(value), Some(mut remaining)) =
            (interval.value, interval.range.intersect(self.sample_range))
        else {
            return;
        };
        while remaining.from < remaining.to {
            let index = self.seek_bin(remaining.from);
            let duration = remaining.to.min(self.boundaries.edges()[index + 1]) - remaining.from;
            self.aggregates[index].add_held_value(value, duration);
            remaining.from += duration;
        }
    }
}
