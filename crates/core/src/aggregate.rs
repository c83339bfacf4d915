//! The mergeable state from which every aggregate function of a stream series is computed.

use serde::{Deserialize, Serialize};

use crate::timestamp::DurationMs;

/// Aggregates the samples of a time range, and separately the values that held during it.
///
/// Stored with postcard, so the field order is part of the storage format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Aggregate {
    /// The number of samples.
    pub count: u64,
    sum: f64,
    sample_extremes: Extremes,
    covered_ms: DurationMs,
    /// The sum of each value multiplied by the milliseconds for which it held.
    time_weighted_sum: f64,
    held_extremes: Extremes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Extremes {
    min: f64,
    max: f64,
}

impl Extremes {
    const EMPTY: Extremes = Extremes { min: f64::INFINITY, max: f64::NEG_INFINITY };

    #[inline]
    fn include(&mut self, min: f64, max: f64) {
        // Values are never NaN, so plain comparisons suffice. They are faster than `f64::min` and `f64::max`.
        *self = Extremes {
            min: if min < self.min { min } else { self.min },
            max: if max > self.max { max } else { self.max },
        };
    }

    /// Clamps `mean` to `[min, max]`, so that despite rounding errors the mean of a constant is that constant.
    fn clamp(self, mean: f64) -> f64 {
        mean.max(self.min).min(self.max)
    }
}

impl Aggregate {
    pub const EMPTY: Aggregate = Aggregate {
        count: 0,
        sum: 0.0,
        sample_extremes: Extremes::EMPTY,
        covered_ms: 0,
        time_weighted_sum: 0.0,
        held_extremes: Extremes::EMPTY,
    };

    pub fn min(&self) -> Option<f64> {
        (self.count > 0).then_some(self.sample_extremes.min)
    }

    pub fn max(&self) -> Option<f64> {
        (self.count > 0).then_some(self.sample_extremes.max)
    }

    /// Returns the unweighted mean of the samples.
    pub fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sample_extremes.clamp(self.sum / self.count as f64))
    }

    /// Returns the mean weighted by the duration for which each value held.
    pub fn time_mean(&self) -> Option<f64> {
        (self.covered_ms > 0)
            .then(|| self.held_extremes.clamp(self.time_weighted_sum / self.covered_ms as f64))
    }

    /// Returns the total duration for which a value held.
    pub fn covered_ms(&self) -> DurationMs {
        self.covered_ms
    }

    /// Returns the minimum and maximum of the values that held, which can stem from earlier samples.
    pub fn held_extremes(&self) -> Option<(f64, f64)> {
        (self.covered_ms > 0).then_some((self.held_extremes.min, self.held_extremes.max))
    }

    /// Returns the fraction of `duration` for which a value held. It is capped at 1, because merged histories
    /// can overlap.
    pub fn coverage(&self, duration: DurationMs) -> f64 {
        (self.covered_ms as f64 / duration.max(1) as f64).min(1.0)
    }

    /// For the aggregate of an `online` series, returns the time for which its value was 1.
    pub fn online_ms(&self) -> DurationMs {
        (self.time_mean().unwrap_or(0.0).clamp(0.0, 1.0) * self.covered_ms as f64).round() as DurationMs
    }

    /// Removes the held values if any of them stems from a sample before the time range. They cannot be
    /// separated from the others.
    pub(crate) fn remove_earlier_values(self) -> Aggregate {
        let Extremes { min, max } = self.sample_extremes;
        if min <= self.held_extremes.min && self.held_extremes.max <= max {
            return self;
        }
        Aggregate { covered_ms: 0, time_weighted_sum: 0.0, held_extremes: Extremes::EMPTY, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.covered_ms == 0
    }

    #[inline]
    pub fn add_sample(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
        self.sample_extremes.include(value, value);
    }

    #[inline]
    pub fn add_held_value(&mut self, value: f64, duration: DurationMs) {
        self.covered_ms += duration;
        self.time_weighted_sum += value * duration as f64;
        self.held_extremes.include(value, value);
    }

    /// Estimates the aggregate of a `fraction` of the time range. The time-weighted state is scaled.
    /// Samples cannot be divided, so the result has all of them if `include_samples` is true, and else none.
    pub fn prorate(&self, fraction: f64, include_samples: bool) -> Aggregate {
        let covered_ms = (self.covered_ms as f64 * fraction).round() as DurationMs;
        let time_weighted_sum = self.time_weighted_sum * (covered_ms as f64 / self.covered_ms.max(1) as f64);
        let samples = if include_samples { *self } else { Aggregate::EMPTY };
        Aggregate { covered_ms, time_weighted_sum, held_extremes: self.held_extremes, ..samples }
    }

    /// Returns the fields in the column order of a stored rollup.
    pub(crate) fn to_array(self) -> [f64; 8] {
        [
            self.count as f64,
            self.sum,
            self.sample_extremes.min,
            self.sample_extremes.max,
            self.covered_ms as f64,
            self.time_weighted_sum,
            self.held_extremes.min,
            self.held_extremes.max,
        ]
    }

    /// The inverse of [`Aggregate::to_array`].
    pub(crate) fn from_array(fields: [f64; 8]) -> Aggregate {
        let [count, sum, min, max, covered_ms, time_weighted_sum, held_min, held_max] = fields;
        Aggregate {
            count: count as u64,
            sum,
            sample_extremes: Extremes { min, max },
            covered_ms: covered_ms as DurationMs,
            time_weighted_sum,
            held_extremes: Extremes { min: held_min, max: held_max },
        }
    }

    pub fn merge(&mut self, other: &Aggregate) {
        self.count += other.count;
        self.sum += other.sum;
        self.sample_extremes.include(other.sample_extremes.min, other.sample_extremes.max);
        self.covered_ms += other.covered_ms;
        self.time_weighted_sum += other.time_weighted_sum;
        self.held_extremes.include(other.held_extremes.min, other.held_extremes.max);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::encode_postcard;

    #[test]
    fn stored_field_order_is_stable() {
        let fields = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
        let aggregate = Aggregate::from_array(fields);
        assert_eq!(aggregate.to_array(), fields);
        assert_eq!(
            encode_postcard(&aggregate),
            encode_postcard(&(1_u64, 2.0, 3.0, 4.0, 5_i64, 6.0, 7.0, 8.0))
        );
    }
}
