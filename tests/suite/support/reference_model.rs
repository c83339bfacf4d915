//! The test oracle: query results computed directly from the raw points, without the query engine.

use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, Point, SECOND, TimeRange, Timestamp};

/// A value and the time range during which it is held.
pub type ValueInterval = (TimeRange, f64);

pub struct ReferenceModel {
    pub samples: Vec<(Timestamp, f64)>,
    /// Sorted by time. No interval is empty.
    pub intervals: Vec<ValueInterval>,
    first_point_time: Option<Timestamp>,
    now: Timestamp,
}

#[derive(Debug)]
pub struct ExpectedAggregate {
    pub count: usize,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    pub time_mean: Option<f64>,
    pub covered_ms: DurationMs,
}

/// Returns the hold timeout of `points[index]`. If the point states none, it is three times the second
/// largest of the last five spacings and at least 5 minutes, or one hour for the first point. A stated timeout
/// of over a day that the next sample does not confirm is inferred too, from the spacings between reports.
fn resolve_hold_timeout(points: &[Point], index: usize) -> DurationMs {
    let stated_timeout = DurationMs::from(points[index].hold_timeout);
    let is_confirmed = points
        .get(index + 1)
        .is_some_and(|next| next.value().is_some() && next.time - points[index].time <= stated_timeout);
    if stated_timeout != 0 && (stated_timeout <= DAY || is_confirmed) {
        return stated_timeout;
    }
    let is_between_reports = |pair: &&[Point]| {
        pair.iter().all(|point| point.value().is_some()) && pair[1].time - pair[0].time >= SECOND
    };
    let pairs = points[index.saturating_sub(5)..=index]
        .windows(2)
        .filter(|pair| stated_timeout == 0 || is_between_reports(pair));
    let mut spacings: Vec<_> = pairs.map(|pair| pair[1].time - pair[0].time).collect();
    spacings.sort_unstable_by(|left, right| right.cmp(left));
    let timeout = spacings.get(1).or(spacings.first()).map_or(HOUR, |spacing| (3 * spacing).max(5 * MINUTE));
    if stated_timeout == 0 { timeout } else { timeout.min(stated_timeout) }
}

/// Ends the value that holds at `deleted_from`, unless one of the sorted `points` has that very time.
pub fn insert_deletion_gap(points: &mut Vec<Point>, deleted_from: Timestamp) {
    let index = points.partition_point(|point| point.time <= deleted_from);
    if points[..index].last().is_some_and(|point| point.value().is_some() && point.time < deleted_from) {
        points.insert(index, Point::gap(deleted_from));
    }
}

impl ReferenceModel {
    /// `points` must be sorted and free of duplicates.
    pub fn new(points: &[Point], now: Timestamp) -> ReferenceModel {
        let build_interval = |(index, point): (usize, &Point)| {
            let next_time = points.get(index + 1).map_or(now, |next_point| next_point.time);
            let to = (point.time + resolve_hold_timeout(points, index)).min(next_time);
            Some((TimeRange { from: point.time, to }, point.value().filter(|_| to > point.time)?))
        };
        ReferenceModel {
            samples: points.iter().filter_map(|point| Some((point.time, point.value()?))).collect(),
            intervals: points.iter().enumerate().filter_map(build_interval).collect(),
            first_point_time: points.first().map(|point| point.time),
            now,
        }
    }

    /// Drops the data before `time`, as downsampling does for the materialized views.
    pub fn truncate_before(&mut self, time: Timestamp) {
        let retained_range = TimeRange { from: time, to: self.now };
        self.samples = self.get_samples(retained_range).to_vec();
        self.intervals = self.clip_intervals(retained_range);
    }

    pub fn get_samples(&self, range: TimeRange) -> &[(Timestamp, f64)] {
        let find_index = |bound| self.samples.partition_point(|(time, _)| *time < bound);
        &self.samples[find_index(range.from)..find_index(range.to)]
    }

    pub fn clip_intervals(&self, range: TimeRange) -> Vec<ValueInterval> {
        let first_index = self.intervals.partition_point(|(interval, _)| interval.to <= range.from);
        self.intervals[first_index..]
            .iter()
            .map_while(|(interval, value)| Some((interval.intersect(range)?, *value)))
            .collect()
    }

    pub fn get_held_value(&self, time: Timestamp) -> Option<f64> {
        self.clip_intervals(TimeRange { from: time, to: time + 1 }).first().map(|(_, value)| *value)
    }

    fn find_uncovered_ranges(&self, range: TimeRange) -> Vec<TimeRange> {
        let intervals = self.clip_intervals(range);
        let starts = [range.from].into_iter().chain(intervals.iter().map(|(interval, _)| interval.to));
        let ends = intervals.iter().map(|(interval, _)| interval.from).chain([range.to.min(self.now)]);
        starts.zip(ends).filter(|(from, to)| from < to).map(|(from, to)| TimeRange { from, to }).collect()
    }

    /// Returns the uncovered ranges after the first point of the series.
    pub fn find_gaps(&self, range: TimeRange) -> Vec<TimeRange> {
        self.first_point_time
            .and_then(|from| range.intersect(TimeRange { from, ..range }))
            .map_or(Vec::new(), |range| self.find_uncovered_ranges(range))
    }

    pub fn aggregate_range(&self, range: TimeRange) -> ExpectedAggregate {
        let values = self.get_samples(range).iter().map(|(_, value)| *value);
        let count = values.len();
        let intervals = self.clip_intervals(range);
        let covered_ms = intervals.iter().map(|(interval, _)| interval.duration()).sum();
        let integral: f64 =
            intervals.iter().map(|(interval, value)| value * interval.duration() as f64).sum();
        ExpectedAggregate {
            count,
            min: values.clone().reduce(f64::min),
            max: values.clone().reduce(f64::max),
            mean: (count > 0).then(|| values.sum::<f64>() / count as f64),
            time_mean: (covered_ms > 0).then(|| integral / covered_ms as f64),
            covered_ms,
        }
    }

    /// Returns each excursion with its peak value, and each uncovered range with `None`, in order of time.
    pub fn find_excursions(&self, range: TimeRange, below: f64, above: f64) -> Vec<(TimeRange, Option<f64>)> {
        let mut violations = self.clip_intervals(range);
        violations.retain(|(_, value)| *value < below || *value > above);
        let runs = violations.chunk_by(|(left_range, left_value), (right_range, right_value)| {
            left_range.to == right_range.from && (*left_value > above) == (*right_value > above)
        });
        let build_excursion = |run: &[ValueInterval]| {
            let select_peak = if run[0].1 > above { f64::max } else { f64::min };
            (run[0].0.hull(run[run.len() - 1].0), run.iter().map(|(_, value)| *value).reduce(select_peak))
        };
        let uncovered_ranges = self.find_uncovered_ranges(range).into_iter().map(|gap| (gap, None));
        let mut excursions: Vec<_> = runs.map(build_excursion).chain(uncovered_ranges).collect();
        excursions.sort_by_key(|(excursion_range, _)| excursion_range.from);
        excursions
    }

    /// Returns the aligned windows of `width` that contain a sample.
    pub fn list_windows(&self, width: DurationMs) -> Vec<TimeRange> {
        let mut starts: Vec<_> = self.samples.iter().map(|(time, _)| time.floor_to(width)).collect();
        starts.dedup();
        starts.into_iter().map(|from| TimeRange { from, to: from + width }).collect()
    }
}
