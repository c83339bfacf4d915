//! Detection of the intervals in which a series was outside its thresholds or had no data.

use crate::{aggregate::Aggregate, hold::ValueInterval, time::TimeRange, timestamp::Timestamp};

/// The inclusive range of acceptable values: an excursion is a value less than `below` or greater than `above`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Thresholds {
    pub below: f64,
    pub above: f64,
}

impl Thresholds {
    pub const UNBOUNDED: Thresholds = Thresholds { below: f64::NEG_INFINITY, above: f64::INFINITY };

    /// Fails if neither threshold is set, or if `below` is greater than `above`.
    pub fn new(below: Option<f64>, above: Option<f64>) -> Result<Thresholds, &'static str> {
        let thresholds =
            Thresholds { below: below.unwrap_or(f64::NEG_INFINITY), above: above.unwrap_or(f64::INFINITY) };
        if below.is_none() && above.is_none() {
            Err("no threshold is set; give a limit with below, above or both")
        } else if thresholds.below <= thresholds.above {
            Ok(thresholds)
        } else {
            Err("below must not be greater than above")
        }
    }

    #[inline]
    pub fn contains(self, value: f64) -> bool {
        self.below <= value && value <= self.above
    }

    /// Returns true if every sample and every held value of `aggregate` is within the thresholds.
    pub fn contains_aggregate(self, aggregate: &Aggregate) -> bool {
        let held_extremes = aggregate.held_extremes().into_iter().flat_map(<[f64; 2]>::from);
        held_extremes.chain(aggregate.min()).chain(aggregate.max()).all(|value| self.contains(value))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExcursionKind {
    Above,
    Below,
    NoData,
}

impl ExcursionKind {
    /// Returns the name that the API uses.
    pub fn as_str(self) -> &'static str {
        match self {
            ExcursionKind::Above => "above",
            ExcursionKind::Below => "below",
            ExcursionKind::NoData => "unwatched",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Excursion {
    pub range: TimeRange,
    pub kind: ExcursionKind,
    /// The value furthest beyond the threshold, or `None` for [`ExcursionKind::NoData`].
    pub peak: Option<f64>,
}

/// Consumes value intervals in time order. Time that no interval covers is reported as `NoData`.
#[derive(Debug)]
pub struct ExcursionDetector {
    thresholds: Thresholds,
    /// The part of the query range after the last consumed value.
    remaining_range: TimeRange,
    /// The excursions detected so far. The last one can still be extended.
    pub excursions: Vec<Excursion>,
}

impl ExcursionDetector {
    pub fn new(thresholds: Thresholds, range: TimeRange) -> ExcursionDetector {
        ExcursionDetector { thresholds, remaining_range: range, excursions: Vec::new() }
    }

    #[inline]
    pub fn add_interval(&mut self, interval: ValueInterval) {
        let (Some(value), Some(range)) = (interval.value, interval.range.intersect(self.remaining_range))
        else {
            return;
        };
        let gap = TimeRange { from: self.remaining_range.from, to: range.from };
        self.record_excursion(gap, ExcursionKind::NoData, None);
        self.remaining_range.from = range.to;
        if !self.thresholds.contains(value) {
            let kind =
                if value > self.thresholds.above { ExcursionKind::Above } else { ExcursionKind::Below };
            self.record_excursion(range, kind, Some(value));
        }
    }

    /// Adds one minute of a rollup. Without its samples, the entire minute counts as an excursion if any
    /// held value was outside the thresholds, and otherwise as `NoData` if any part of it was a gap.
    pub fn add_minute_aggregate(&mut self, range: TimeRange, aggregate: &Aggregate) {
        let Some((min, max)) = aggregate.held_extremes() else { return };
        let extreme = if self.thresholds.contains(max) { min } else { max };
        if aggregate.covered_ms() >= range.duration() || !self.thresholds.contains(extreme) {
            self.add_interval(ValueInterval { range, value: Some(extreme) });
        }
    }

    /// Returns all excursions. Time after `now` is not reported as `NoData`.
    pub fn finish(mut self, now: Timestamp) -> Vec<Excursion> {
        let gap = TimeRange { to: self.remaining_range.to.min(now), ..self.remaining_range };
        self.record_excursion(gap, ExcursionKind::NoData, None);
        self.excursions
    }

    /// Appends an excursion, or extends the previous one if it is adjacent and of the same `kind`.
    #[inline]
    fn record_excursion(&mut self, range: TimeRange, kind: ExcursionKind, value: Option<f64>) {
        match self.excursions.last_mut() {
            _ if range.from >= range.to => {}
            Some(previous) if previous.kind == kind && previous.range.to == range.from => {
                previous.range.to = range.to;
                let select_peak = if kind == ExcursionKind::Above { f64::max } else { f64::min };
                previous.peak = previous.peak.zip(value).map(|(peak, value)| select_peak(peak, value));
            }
            _ => self.excursions.push(Excursion { range, kind, peak: value }),
        }
    }
}
