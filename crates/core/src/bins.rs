//! Aggregation of a stream series into bins.

pub use crate::{
    aggregate::Aggregate,
    bin_set::{Bin, Bins},
};
use crate::{
    block_aggregates::BlockAggregates, boundaries::BinBoundaries, hold::StepInterpolator, point::Point,
    timestamp::Timestamp,
};

/// Fills bins from the points and block aggregates of one series. Input must be in time order and must not
/// overlap.
#[derive(Debug)]
pub struct BinAggregator {
    bins: Bins,
    interpolator: StepInterpolator,
}

impl BinAggregator {
    /// Points before `min_sample_time` are not aggregated. They only determine the value that holds at that time.
    pub fn new(boundaries: BinBoundaries, min_sample_time: Timestamp) -> Self {
        BinAggregator {
            bins: Bins::new(boundaries, min_sample_time),
            interpolator: StepInterpolator::default(),
        }
    }

    /// Adds one minute of a rollup. `start` must be within the range, and the minute must lie within one bin.
    pub fn add_minute_aggregate(&mut self, start: Timestamp, aggregate: &Aggregate) {
        self.bins.add_aggregate(start, aggregate);
    }

    pub fn add_points(&mut self, points: &[Point]) {
        self.bins.add_points(&mut self.interpolator, points);
    }

    /// Returns true if adding `aggregates` gives the same bins as adding the points of their block: the
    /// block precedes the range, or lies within it and no bin edge divides a slot.
    pub fn can_use_aggregates(&self, aggregates: &BlockAggregates) -> bool {
        let (first_time, last_time) = (aggregates.first_time(), aggregates.last_time());
        let range = self.bins.sample_range();
        let edges = self.bins.edges();
        let inner_edges = edges.partition_point(|edge| *edge <= first_time)
            ..edges.partition_point(|edge| *edge <= last_time);
        last_time < range.from
            || (range.contains(first_time)
                && range.contains(last_time)
                && edges[inner_edges].iter().all(|edge| edge.is_aligned_to(aggregates.slot_width())))
    }

    /// Adds a block without decoding it. [`BinAggregator::can_use_aggregates`] must be true for `aggregates`.
    pub fn add_block_aggregates(&mut self, aggregates: &BlockAggregates) {
        self.interpolator.skip_block(aggregates, |interval| self.bins.add_interval(interval));
        if aggregates.last_time() >= self.bins.sample_range().from {
            for (start, aggregate) in aggregates.slots() {
                self.bins.add_aggregate(start, aggregate);
            }
        }
    }

    /// Returns the bins. The last value holds no further than `now`, because the future has no data.
    pub fn finish(mut self, now: Timestamp) -> Bins {
        let end = now.min(self.bins.sample_range().to);
        self.interpolator.emit_until(end, |interval| self.bins.add_interval(interval));
        self.bins
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        time::{DAY, HOUR, MINUTE, SECOND, TimeRange},
        timestamp::DurationMs,
    };

    const HOLD_TIMEOUT: u32 = 10 * MINUTE as u32;

    fn aggregate_points(points: &[Point], step: DurationMs, bin_count: i64, now_ms: i64) -> Vec<Aggregate> {
        let range = TimeRange::from_millis(0, step * bin_count);
        let edges = (0..=bin_count).map(|index| range.from + index * step).collect();
        let mut aggregator = BinAggregator::new(BinBoundaries::from_edges(range, edges), Timestamp::MIN);
        aggregator.add_points(points);
        aggregator.finish(Timestamp::from_millis(now_ms)).into_aggregates()
    }

    fn make_sample(epoch_ms: i64, value: f64) -> Point {
        Point::sample(Timestamp::from_millis(epoch_ms), value, HOLD_TIMEOUT).unwrap()
    }

    #[test]
    fn time_mean_is_weighted_by_hold_duration() {
        let bin =
            aggregate_points(&[make_sample(0, 20.0), make_sample(54 * SECOND, 30.0)], MINUTE, 1, DAY)[0];
        assert_eq!((bin.time_mean(), bin.mean()), (Some(21.0), Some(25.0)));
    }

    #[test]
    fn value_holds_through_bins_without_samples() {
        let bins = aggregate_points(&[make_sample(-MINUTE, 18.0)], MINUTE, 5, DAY);
        let results: Vec<_> =
            bins.iter().map(|bin| (bin.count, bin.mean(), bin.time_mean(), bin.coverage(MINUTE))).collect();
        assert_eq!(results, [(0, None, Some(18.0), 1.0); 5]);
    }

    #[test]
    fn value_ends_at_hold_timeout_gap_marker_or_current_time() {
        let get_coverage =
            |points: &[Point], now_ms| aggregate_points(points, HOUR, 1, now_ms)[0].coverage(HOUR);
        assert_eq!(get_coverage(&[make_sample(0, 18.0), make_sample(HOUR, 19.0)], DAY), 1.0 / 6.0);
        assert_eq!(
            get_coverage(&[make_sample(0, 18.0), Point::gap(Timestamp::from_millis(4 * MINUTE))], DAY),
            1.0 / 15.0
        );
        assert_eq!(get_coverage(&[make_sample(0, 18.0)], 3 * MINUTE), 1.0 / 20.0);
    }

    #[test]
    fn mean_of_a_constant_has_no_rounding_error() {
        let points: Vec<_> = (0..700).map(|index| make_sample(index * 77, 21.3)).collect();
        let bin = aggregate_points(&points, MINUTE, 1, DAY)[0];
        assert_eq!((bin.mean(), bin.time_mean()), (Some(21.3), Some(21.3)));
    }
}
