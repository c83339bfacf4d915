//! Compares a stream series with thresholds.

use tidemill_core::{
    DurationMs, Point, TimeRange, Timestamp,
    bins::Aggregate,
    block_aggregates::BlockAggregates,
    boundaries::BinBoundaries,
    hold::ValueInterval,
    thresholds::{Excursion, ExcursionDetector, Thresholds},
};

use super::{series_reader::SeriesReader, visitor::ScanEvent};
use crate::{error::QueryError, rows::MAX_ROWS};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Anomalies {
    /// The number of bins that contain a sample outside the thresholds.
    pub bin_count: u64,
    /// The number of samples outside the thresholds. `None` if some of them have been downsampled.
    pub sample_count: Option<u64>,
    /// The total time in which a value held.
    pub covered_ms: DurationMs,
}

impl Anomalies {
    pub(crate) fn merge(&mut self, other: Anomalies) {
        self.bin_count += other.bin_count;
        self.sample_count = self.sample_count.zip(other.sample_count).map(|(left, right)| left + right);
        self.covered_ms += other.covered_ms;
    }
}

impl SeriesReader<Point> {
    pub async fn count_anomalies(
        &self,
        boundaries: &BinBoundaries,
        thresholds: Thresholds,
        now: Timestamp,
    ) -> Result<Anomalies, QueryError> {
        self.validate_rollup_alignment(boundaries)?;
        let mut bin_count = 0;
        let mut counted_until = Timestamp::MIN;
        let mut edges = boundaries.edges().iter();
        // Counts the bin that contains `time` once. Calls must be in order of time.
        let mut count_bin = |time: Timestamp| {
            if time >= counted_until {
                bin_count += 1;
                counted_until = edges.find(|edge| time < **edge).copied().unwrap_or(Timestamp::MAX);
            }
        };
        let mut sample_count = Some(0);
        let mut covered_ms = 0;

        let rollup_visitor = |minute: TimeRange, aggregate: &Aggregate| {
            covered_ms += aggregate.covered_ms();
            if aggregate.min().into_iter().chain(aggregate.max()).any(|value| !thresholds.contains(value)) {
                count_bin(minute.from);
                sample_count = None;
            }
        };
        self.visit_rollups(boundaries.range, rollup_visitor).await?;

        let range = self.clamp_to_samples(boundaries.range);
        let visitor = |event: ScanEvent| match event {
            ScanEvent::Run(run) => {
                let run_range = TimeRange { from: run[0].time, to: run[run.len() - 1].time };
                covered_ms += run_range.intersect(range).map_or(0, TimeRange::duration);
                let count_points_before = |time| run.partition_point(|point| point.time < time);
                let mut outside_count = 0;
                for point in &run[count_points_before(range.from)..count_points_before(range.to)] {
                    if point.value().is_some_and(|value| !thresholds.contains(value)) {
                        count_bin(point.time);
                        outside_count += 1;
                    }
                }
                sample_count = sample_count.map(|count| count + outside_count);
            }
            ScanEvent::Interval(ValueInterval { range: held_range, value: Some(_) }) => {
                covered_ms += held_range.intersect(range).map_or(0, TimeRange::duration);
            }
            ScanEvent::Aggregates(block) if block.last_time() >= range.from => {
                covered_ms += block.merge_slots().covered_ms();
            }
            _ => {}
        };
        let has_no_anomaly = |block: &BlockAggregates| {
            block.first_time() >= range.from && thresholds.contains_aggregate(&block.merge_slots())
        };
        self.visit_range(range, now, has_no_anomaly, visitor).await?;
        Ok(Anomalies { bin_count, sample_count, covered_ms: covered_ms.min(boundaries.range.duration()) })
    }

    /// Returns the intervals within `range` in which the value was outside `thresholds` or no value held.
    pub async fn read_excursions(
        &self,
        range: TimeRange,
        thresholds: Thresholds,
        now: Timestamp,
    ) -> Result<Vec<Excursion>, QueryError> {
        let mut detector = ExcursionDetector::new(thresholds, range);
        self.visit_rollups(range, |minute, aggregate| detector.add_minute_aggregate(minute, aggregate))
            .await?;

        let sample_range = self.clamp_to_samples(range);
        let has_no_excursion = |block: &BlockAggregates| {
            thresholds.contains_aggregate(&block.merge_slots())
                && block.merge_slots().covered_ms() == block.inner_range().duration()
        };
        let mut reserved_count = 0;
        let mut reservation_result = Ok(());
        let visitor = |event: ScanEvent| {
            if reservation_result.is_ok() {
                let excursion_count = detector.excursions.len();
                reservation_result = self.reserve_rows::<Excursion>(reserved_count, excursion_count);
                reserved_count = excursion_count;
            }
            // A block without excursions is equivalent to one interval with any value within the thresholds.
            let block_interval = match event {
                ScanEvent::Aggregates(block) => {
                    Some(ValueInterval { range: block.inner_range(), value: block.merge_slots().time_mean() })
                }
                _ => None,
            };
            for interval in event.intervals().chain(block_interval) {
                if let Some(range) = interval.range.intersect(sample_range)
                    && detector.excursions.len() <= MAX_ROWS
                    && reservation_result.is_ok()
                {
                    detector.add_interval(ValueInterval { range, ..interval });
                }
            }
        };
        self.visit_range(sample_range, now, has_no_excursion, visitor).await?;
        reservation_result?;
        let excursions = detector.finish(now);
        if excursions.len() > MAX_ROWS { Err(QueryError::TooManyRows(MAX_ROWS)) } else { Ok(excursions) }
    }
}
