//! Streams the samples and gaps of a stream series.

use tidemill_core::{
    Point, TimeRange, Timestamp,
    hold::{self, StepInterpolator, ValueInterval},
};
use tidemill_storage::{ResolvedScan, ScanItem, StorageError};

use super::series_reader::SeriesReader;

/// Returns the points of a range in order of time, about one block per call.
pub struct SampleCursor {
    scan: ResolvedScan,
    range: TimeRange,
    interpolator: StepInterpolator,
    gaps: Vec<TimeRange>,
}

impl SeriesReader<Point> {
    /// Opens a cursor over the part of `range` that has not been downsampled.
    pub async fn read_samples(&self, range: TimeRange) -> Result<SampleCursor, StorageError> {
        let range = self.clamp_to_samples(range);
        Ok(SampleCursor {
            scan: self.snapshot.scan(range).await?,
            range,
            interpolator: StepInterpolator::default(),
            gaps: Vec::new(),
        })
    }
}

impl SampleCursor {
    /// Makes the cursor return hold timeouts as the source stated them, also those that were not confirmed.
    pub fn keep_stated_timeouts(&mut self) {
        self.scan.keep_stated_timeouts();
    }

    /// Returns the times and values of the next samples, or `None` at the end of the range.
    pub async fn next_samples(&mut self) -> Result<Option<Vec<(Timestamp, f64)>>, StorageError> {
        let to_sample = |point: Point| Some((point.time, point.value()?));
        Ok(self.next_points().await?.map(|points| points.into_iter().filter_map(to_sample).collect()))
    }

    /// Returns the next samples and gap markers, or `None` at the end of the range.
    pub async fn next_points(&mut self) -> Result<Option<Vec<Point>>, StorageError> {
        while let Some(item) = self.scan.next_item(|block| block.last_time() < self.range.from).await? {
            match item {
                ScanItem::Aggregates(block) => {
                    self.interpolator = StepInterpolator::from_points(block.tail())
                }
                ScanItem::Points(mut points) => {
                    for run in hold::split_into_runs(&points) {
                        self.interpolator
                            .skip_run(run, |interval| record_gap(&mut self.gaps, self.range, interval));
                    }
                    points.drain(..points.partition_point(|point| point.time < self.range.from));
                    return Ok(Some(points));
                }
            }
        }
        Ok(None)
    }

    /// Removes and returns the gaps that cannot grow any more, so that they do not accumulate in memory.
    pub fn take_gaps(&mut self) -> Vec<TimeRange> {
        self.gaps.drain(..self.gaps.len().saturating_sub(1)).collect()
    }

    /// Returns the remaining gaps: the parts of the range, between the series' first point and `now`, in which
    /// no value held.
    pub fn finish(mut self, now: Timestamp) -> Vec<TimeRange> {
        self.interpolator.emit_until(now, |interval| record_gap(&mut self.gaps, self.range, interval));
        self.gaps
    }
}

/// If `interval` has no value, appends its part within `range` to `gaps`. Adjacent gaps are joined.
fn record_gap(gaps: &mut Vec<TimeRange>, range: TimeRange, interval: ValueInterval) {
    let (None, Some(gap)) = (interval.value, interval.range.intersect(range)) else { return };
    match gaps.last_mut() {
        Some(previous) if previous.to == gap.from => previous.to = gap.to,
        _ => gaps.push(gap),
    }
}
