//! Correlation between series, and weekly profiles.

use jiff::tz::TimeZone;

use crate::timestamp::{DurationMs, Timestamp};

/// The time-weighted mean of a series in one bin. For an event series, it is the active fraction.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct BinMean {
    /// Meaningless if `covered_ms` is 0.
    pub value: f64,
    pub covered_ms: DurationMs,
}

/// Returns Pearson's correlation coefficient over the bins in which both series have data, and the number of
/// those bins. The coefficient is `None` if either series is constant in them.
pub fn compute_correlation(left_bins: &[BinMean], right_bins: &[BinMean]) -> (Option<f64>, usize) {
    let iter_pairs = || {
        left_bins
            .iter()
            .zip(right_bins)
            .filter(|(left, right)| left.covered_ms > 0 && right.covered_ms > 0)
            .map(|(left, right)| [left.value, right.value])
    };
    // Subtracting the first pair gives a constant series a variance of exactly zero, despite rounding errors.
    let origin = iter_pairs().next().unwrap_or_default();
    let pair_count = iter_pairs().count();
    let means = [0, 1]
        .map(|axis| iter_pairs().map(|pair| pair[axis] - origin[axis]).sum::<f64>() / pair_count as f64);
    let sum_products = |first_axis: usize, second_axis: usize| {
        let center = |pair: [f64; 2], axis: usize| pair[axis] - origin[axis] - means[axis];
        iter_pairs().map(|pair| center(pair, first_axis) * center(pair, second_axis)).sum::<f64>()
    };
    let coefficient = sum_products(0, 1) / (sum_products(0, 0).sqrt() * sum_products(1, 1).sqrt());
    (coefficient.is_finite().then(|| coefficient.clamp(-1.0, 1.0)), pair_count)
}

/// The mean for each local hour of the week, weighted by covered time.
#[derive(Debug, Clone)]
pub struct WeeklyProfile([BinMean; 7 * 24]);

impl WeeklyProfile {
    /// `starts` and `means` describe the same bins. Each bin must lie within one hour in `time_zone`.
    pub fn from_bins(starts: &[Timestamp], means: &[BinMean], time_zone: &TimeZone) -> WeeklyProfile {
        let mut profile = WeeklyProfile([BinMean::default(); 7 * 24]);
        for (start, mean) in starts.iter().zip(means) {
            let local_time = time_zone.to_datetime(start.to_jiff().unwrap_or_default());
            let hour_of_week =
                local_time.weekday().to_monday_zero_offset() as usize * 24 + local_time.hour() as usize;
            profile.add_mean(hour_of_week, *mean);
        }
        profile
    }

    fn add_mean(&mut self, hour_of_week: usize, mean: BinMean) {
        let running_mean = &mut self.0[hour_of_week];
        if mean.covered_ms > 0 {
            running_mean.covered_ms += mean.covered_ms;
            let weight = mean.covered_ms as f64 / running_mean.covered_ms as f64;
            running_mean.value += (mean.value - running_mean.value) * weight;
        }
    }

    pub fn merge(&mut self, other: &WeeklyProfile) {
        other.0.iter().enumerate().for_each(|(hour_of_week, mean)| self.add_mean(hour_of_week, *mean));
    }

    /// Yields the weekday (1 is Monday), the hour of the day, and the mean.
    pub fn iter(&self) -> impl Iterator<Item = (i64, i64, BinMean)> {
        (0..).zip(self.0).map(|(hour_of_week, mean)| (hour_of_week / 24 + 1, hour_of_week % 24, mean))
    }
}
