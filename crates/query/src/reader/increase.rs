//! The increase of a counter per bin.

use tidemill_core::{
    DurationMs, HOUR, Point, TimeRange, Timestamp, VALID_TIME_RANGE,
    boundaries::BinBoundaries,
    counter::{CounterIncrease, MAX_PENDING_SAMPLES},
    hold::ValueInterval,
};
use tidemill_storage::StorageError;

use super::{bins::USE_BINS_HINT, series_reader::SeriesReader, visitor::ScanEvent};
use crate::error::QueryError;

/// At least this much time and this many samples are read after the range, to distinguish a counter's glitches
/// from its resets. The same time is read before it.
const MARGIN: DurationMs = HOUR;
const MARGIN_SAMPLES: usize = MAX_PENDING_SAMPLES + 2;

/// The increase of a counter in one bin.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Increase {
    pub start: Timestamp,
    /// `None` if the bin has no data, and does not lie between two samples.
    pub increase: Option<f64>,
    /// The fraction of the bin that was measured. The rest lies between two samples that a gap separates, where
    /// the increase is an estimate, or has no data.
    pub coverage: f64,
}

impl SeriesReader<Point> {
    /// Treats the series as a counter. The increase between two samples is spread evenly over the time between them.
    pub async fn read_increases(
        &self,
        boundaries: &BinBoundaries,
        now: Timestamp,
    ) -> Result<Vec<Increase>, QueryError> {
        let range = boundaries.range;
        self.require_samples(range, USE_BINS_HINT)?;
        let bin_count = boundaries.starts().len();
        let mut increases = vec![None; bin_count];
        let mut add_increase = |rise: TimeRange, increase: f64| {
            if rise.duration() == 0 && range.contains(rise.to) {
                *increases[boundaries.find_bin(rise.to)].get_or_insert(0.0) += increase;
            }
            for (index, duration) in boundaries.split_range(rise) {
                *increases[index].get_or_insert(0.0) += increase * (duration as f64 / rise.duration() as f64);
            }
        };
        let mut counter = CounterIncrease::default();
        let mut coverage = MeasuredTime::new(boundaries);
        let visitor = |event: ScanEvent| {
            for (time, value) in event.samples() {
                counter.add_sample(time, value, &mut add_increase);
                coverage.add_sample(time);
            }
            if let ScanEvent::Interval(interval) = event {
                coverage.add_interval(interval);
            }
            if let ScanEvent::Run([.., last_point]) = event {
                coverage.extend_held_time(last_point.time);
            }
        };
        let extended_range = self.extend_to_adjacent_samples(range).await?;
        self.visit_range(extended_range, now, |_| false, visitor).await?;
        counter.finish(&mut add_increase);
        let (covered_ms, sampled_range) = coverage.finish();
        let to_bin = |(index, start): (usize, &Timestamp)| {
            let bin_range = boundaries.bin_range(index);
            let has_data = covered_ms[index] > 0
                || sampled_range.is_some_and(|range| range.intersect(bin_range).is_some());
            Increase {
                start: *start,
                increase: increases[index].or(has_data.then_some(0.0)),
                coverage: covered_ms[index] as f64 / bin_range.duration() as f64,
            }
        };
        Ok(boundaries.starts().iter().enumerate().map(to_bin).collect())
    }

    /// Extends `range` by the margins, and to the samples on both sides however far away they are.
    async fn extend_to_adjacent_samples(&self, range: TimeRange) -> Result<TimeRange, StorageError> {
        let previous_time =
            self.snapshot.find_last_sample(range.from - MARGIN).await?.map(|sample| sample.time);
        let mut to = range.to + MARGIN;
        let mut scan =
            self.snapshot.scan(TimeRange { from: range.to, to: VALID_TIME_RANGE.to.max(to) }).await?;
        scan.keep_stated_timeouts();
        let mut missing_count = MARGIN_SAMPLES;
        while missing_count > 0
            && let Some(item) =
                scan.next_item(|block| block.last_time() < range.to || block.first_time() >= to).await?
        {
            let later_samples =
                item.known_points().iter().filter(|point| point.time >= range.to && point.value().is_some());
            for point in later_samples.take(missing_count) {
                to = to.max(point.time + 1);
                missing_count -= 1;
            }
        }
        Ok(TimeRange { from: previous_time.map_or(range.from - MARGIN, |time| time + 1), to })
    }
}

/// Sums per bin the time between consecutive samples that no gap separates, and the time for which the last holds.
struct MeasuredTime<'a> {
    boundaries: &'a BinBoundaries,
    covered_ms: Vec<DurationMs>,
    first_sample_time: Option<Timestamp>,
    /// From the last sample for as long as it is known to hold.
    held_range: Option<TimeRange>,
    is_in_gap: bool,
}

impl<'a> MeasuredTime<'a> {
    fn new(boundaries: &'a BinBoundaries) -> Self {
        let covered_ms = vec![0; boundaries.starts().len()];
        MeasuredTime { boundaries, covered_ms, first_sample_time: None, held_range: None, is_in_gap: false }
    }

    fn add_sample(&mut self, time: Timestamp) {
        if let Some(held_range) = self.held_range.filter(|_| !self.is_in_gap) {
            self.add_covered_range(TimeRange { to: time, ..held_range });
        }
        self.first_sample_time.get_or_insert(time);
        self.held_range = Some(TimeRange { from: time, to: time });
        self.is_in_gap = false;
    }

    fn add_interval(&mut self, interval: ValueInterval) {
        match interval.value {
            Some(_) => self.extend_held_time(interval.range.to),
            None => self.is_in_gap = true,
        }
    }

    fn extend_held_time(&mut self, time: Timestamp) {
        if let Some(held_range) = self.held_range.as_mut().filter(|_| !self.is_in_gap) {
            held_range.to = time;
        }
    }

    fn add_covered_range(&mut self, range: TimeRange) {
        for (index, duration) in self.boundaries.split_range(range) {
            self.covered_ms[index] += duration;
        }
    }

    /// Returns the covered time of each bin, and the range that contains all samples.
    fn finish(mut self) -> (Vec<DurationMs>, Option<TimeRange>) {
        let Some((from, held_range)) = self.first_sample_time.zip(self.held_range) else {
            return (self.covered_ms, None);
        };
        self.add_covered_range(held_range);
        (self.covered_ms, Some(TimeRange { from, to: held_range.from + 1 }))
    }
}
