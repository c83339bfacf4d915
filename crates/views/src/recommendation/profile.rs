//! Statistics of a series' samples, and the cost and losses of a view for them.

use std::cmp::Ordering;

use tidemill_core::{
    DAY, DurationMs, MINUTE, Point, SECOND, SeriesName, Timestamp, VALID_TIME_RANGE, hold::StepInterpolator,
};
use tidemill_policy::{HoursSettings, ViewSettings};

use super::result::ViewCandidate;
use crate::builder::ViewBuilder;

/// A burst deviates from the preceding value by more than this fraction of the value range, and by more than
/// `MIN_BURST_STEPS` times the median change.
const MIN_BURST_RANGE_FRACTION: f64 = 0.2;
const MIN_BURST_STEPS: f64 = 6.0;

/// A burst ends within this many median sample intervals, or within `MAX_BURST_DURATION` if that is longer.
const MAX_BURST_INTERVALS: DurationMs = 3;
const MAX_BURST_DURATION: DurationMs = 15 * SECOND;

/// Bounds the search for the end of one burst.
const MAX_BURST_SAMPLES: usize = 2000;

/// The error of a slot is tolerable up to this fraction of the value range, or twice the median change.
const TOLERABLE_RANGE_FRACTION: f64 = 0.1;

/// The size of the fields that storage adds to each document, without the key.
const ENVELOPE_BYTES: usize = 40;

/// Documents are built and measured in batches of about this size, to bound memory.
const BATCH_BYTES: usize = 8 << 20;

type Sample = (Timestamp, f64);

pub(super) struct SampleProfile {
    pub samples: Vec<Sample>,
    /// The first sample, and each sample whose value differs from the previous one.
    pub changes: Vec<Sample>,
    pub burst_peaks: Vec<Sample>,
    min_burst_height: f64,
    tolerable_error: f64,
    pub covered_days: f64,
}

impl SampleProfile {
    /// Returns `None` if there are fewer than two samples, or if no value ever held.
    pub fn from_points(points: &[Point]) -> Option<SampleProfile> {
        let samples: Vec<Sample> =
            points.iter().filter_map(|point| Some((point.time, point.value()?))).collect();
        let mut interpolator = StepInterpolator::default();
        let mut covered_ms = 0;
        for point in points {
            interpolator.advance(*point, |interval| {
                covered_ms += interval.value.map_or(0, |_| interval.range.duration())
            });
        }
        let mut changes = samples.clone();
        changes.dedup_by_key(|(_, value)| *value);
        let values = samples.iter().map(|(_, value)| *value);
        let value_range = values.clone().reduce(f64::max)? - values.reduce(f64::min)?;
        let change_sizes =
            changes.array_windows().map(|[(_, value), (_, next_value)]| (next_value - value).abs());
        let median_change = compute_median(change_sizes.collect()).unwrap_or(0.0);
        let median_interval = compute_median_interval(&samples)?;
        let min_burst_height = (value_range * MIN_BURST_RANGE_FRACTION).max(median_change * MIN_BURST_STEPS);
        let max_burst_duration = MAX_BURST_DURATION.max(median_interval * MAX_BURST_INTERVALS);
        Some(SampleProfile {
            burst_peaks: find_burst_peaks(&samples, min_burst_height, max_burst_duration),
            min_burst_height,
            tolerable_error: (value_range * TOLERABLE_RANGE_FRACTION)
                .max(2.0 * median_change)
                .min(value_range / 2.0),
            covered_days: Some(covered_ms as f64 / DAY as f64).filter(|days| *days > 0.0)?,
            samples,
            changes,
        })
    }

    /// Returns the number of windows of `width` that contain a sample.
    pub fn count_sample_windows(&self, width: DurationMs) -> f64 {
        count_windows(self.samples.iter().map(|(time, _)| *time), width)
    }

    /// Builds the view's documents from `points`, and returns a candidate with their cost and without losses.
    pub fn measure_cost(
        &self,
        name: String,
        series: &SeriesName,
        points: &[Point],
        settings: ViewSettings,
    ) -> ViewCandidate {
        // The gap marker keeps the last value from holding beyond the analyzed data.
        let points = [points, &[Point::gap(points[points.len() - 1].time)]].concat();
        let mut byte_count = 0;
        let mut document_count = 0;
        let mut remaining_range = Some(VALID_TIME_RANGE);
        while let Some(range) = remaining_range {
            let mut builder = ViewBuilder::new(
                series,
                "",
                settings,
                range,
                VALID_TIME_RANGE.from,
                VALID_TIME_RANGE.to,
                BATCH_BYTES,
            );
            builder.add_points(&points);
            let output = builder.finish();
            for document in output.documents.iter().filter(|document| document.start >= range.from) {
                byte_count += document.body.as_bytes().len() + document.key.len() + ENVELOPE_BYTES;
                document_count += 1;
            }
            remaining_range = output.remaining_range;
        }
        let documents_per_day = f64::from(document_count) / self.covered_days;
        let minutes_per_day = (DAY / MINUTE) as f64;
        let writes_per_day = match settings {
            ViewSettings::Bins(_) => documents_per_day,
            ViewSettings::Changes(_) => documents_per_day + minutes_per_day,
            ViewSettings::Hours(HoursSettings { fill: true, .. }) => minutes_per_day,
            ViewSettings::Hours(_) => self.count_sample_windows(MINUTE) / self.covered_days,
        };
        ViewCandidate {
            name,
            bytes_per_day: byte_count as f64 / self.covered_days,
            documents_per_day,
            writes_per_day,
            ..ViewCandidate::default()
        }
    }

    /// Adds to `candidate` what is lost when each slot of `slot_width` stores only its last sample.
    pub fn add_slot_losses(&self, slot_width: DurationMs, candidate: &mut ViewCandidate) {
        let mut retained_change_count = 0;
        let mut previous_value = None;
        let mut burst_peaks = self.burst_peaks.iter().peekable();
        let is_same_slot =
            |left: &Sample, right: &Sample| left.0.floor_to(slot_width) == right.0.floor_to(slot_width);
        for slot_samples in self.samples.chunk_by(is_same_slot) {
            let (last_time, slot_value) = slot_samples[slot_samples.len() - 1];
            retained_change_count += usize::from(previous_value.replace(slot_value) != Some(slot_value));
            let errors = slot_samples.iter().map(|(_, value)| (value - slot_value).abs());
            candidate.max_error = errors.fold(candidate.max_error, f64::max);
            while let Some((_, peak)) = burst_peaks.next_if(|(time, _)| *time <= last_time) {
                let is_lost = (peak - slot_value).abs() > self.min_burst_height / 2.0;
                candidate.lost_bursts_per_day += f64::from(is_lost) / self.covered_days;
            }
        }
        candidate.lost_changes = 1.0 - retained_change_count as f64 / self.changes.len() as f64;
    }

    pub fn has_tolerable_losses(&self, candidate: &ViewCandidate) -> bool {
        candidate.max_error <= self.tolerable_error && candidate.lost_bursts_per_day == 0.0
    }
}

/// Returns the lower median.
fn compute_median<T: Copy + PartialOrd>(mut values: Vec<T>) -> Option<T> {
    let middle = values.len().checked_sub(1)? / 2;
    let (_, median, _) = values
        .select_nth_unstable_by(middle, |left, right| left.partial_cmp(right).unwrap_or(Ordering::Equal));
    Some(*median)
}

/// Returns the median time between consecutive samples.
pub(super) fn compute_median_interval(samples: &[Sample]) -> Option<DurationMs> {
    compute_median(samples.array_windows().map(|[(time, _), (next_time, _)]| *next_time - *time).collect())
}

/// Returns the number of windows of `width` that contain any of the ascending `times`.
pub(super) fn count_windows(times: impl Iterator<Item = Timestamp>, width: DurationMs) -> f64 {
    let mut previous_start = None;
    let starts = times.map(|time| time.floor_to(width));
    starts.filter(|start| previous_start.replace(*start) != Some(*start)).count() as f64
}

/// Returns the peak of each jump by more than `min_height` that returns to its baseline within `max_duration`.
fn find_burst_peaks(samples: &[Sample], min_height: f64, max_duration: DurationMs) -> Vec<Sample> {
    let mut peaks = Vec::new();
    let mut index = 0;
    while let Some([(_, baseline), (start, first_value), ..]) = samples.get(index..) {
        index += 1;
        if (first_value - baseline).abs() > min_height {
            let following = samples[index..]
                .iter()
                .take(MAX_BURST_SAMPLES)
                .take_while(|(time, _)| *time - *start <= max_duration);
            let deviation = |sample: &Sample| (sample.1 - baseline).abs();
            if let Some(sample_count) =
                following.clone().position(|sample| deviation(sample) < min_height / 2.0)
            {
                let burst = following.take(sample_count);
                peaks.extend(burst.max_by(|left, right| deviation(left).total_cmp(&deviation(right))));
                index += sample_count;
            }
        }
    }
    peaks
}
