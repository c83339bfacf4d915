//! The increase of a counter, corrected for resets and glitches.
//!
//! A drop is a glitch if the counter then returns to its previous value, and a reset if it continues from the
//! lower value. Only later samples distinguish the two, so each increase is reported once it is confirmed.

use crate::{
    time::{MINUTE, TimeRange},
    timestamp::{DurationMs, Timestamp},
};

/// A counter that continues from a lower value for longer than this has been reset.
const RESET_TIMEOUT: DurationMs = 5 * MINUTE;

/// More changes than this after a drop confirm a reset, even before `RESET_TIMEOUT`.
pub const MAX_PENDING_SAMPLES: usize = 16;

/// Two values that differ by at most this fraction are treated as the same counter level.
const RELATIVE_TOLERANCE: f64 = 0.1;

/// The maximum fraction of its value that a periodically persisted counter loses when its device restarts.
const MAX_RESTART_LOSS: f64 = 0.005;

/// Consecutive samples with the same value.
#[derive(Debug, Clone, Copy)]
struct Level {
    first_time: Timestamp,
    last_time: Timestamp,
    value: f64,
}

#[derive(Debug, Default)]
pub struct CounterIncrease {
    /// The level up to which increases have been reported.
    reported: Option<Level>,
    /// The latest level that was not a drop. It is not reported yet, because it may be a spike.
    peak: Option<Level>,
    /// The levels since `peak`, all below it, that are not yet classified as a glitch or a reset.
    pending_levels: Vec<Level>,
}

impl CounterIncrease {
    /// Consumes the next sample in time order, and calls `report` with each increase that it confirms: the range
    /// between the two samples, and the amount.
    pub fn add_sample(&mut self, time: Timestamp, value: f64, report: &mut impl FnMut(TimeRange, f64)) {
        self.add_level(Level { first_time: time, last_time: time, value }, report);
    }

    fn add_level(&mut self, level: Level, report: &mut impl FnMut(TimeRange, f64)) {
        let value = level.value;
        let Some(peak_level @ Level { value: peak, .. }) = self.peak else {
            self.peak = Some(level);
            return;
        };
        let Some((first_pending, last_pending)) =
            self.pending_levels.first().copied().zip(self.pending_levels.last().copied())
        else {
            let is_at_reported_level = self.reported.is_some_and(|Level { value: reported, .. }| {
                reported > 0.0 && (reported..=reported * (1.0 + RELATIVE_TOLERANCE)).contains(&value)
            });
            if is_at_reported_level && peak > value * (1.0 + RELATIVE_TOLERANCE) {
                // The peak was a spike.
                self.peak = Some(level);
            } else if value > peak {
                self.advance_peak(level, report);
            } else if value < peak {
                self.pending_levels.push(level);
            } else {
                self.peak = Some(Level { last_time: level.last_time, ..peak_level });
            }
            return;
        };
        let is_within_timeout = level.first_time - first_pending.first_time <= RESET_TIMEOUT;
        let has_increased =
            self.pending_levels.array_windows().any(|[current, next]| next.value > current.value);
        let max_loss = if is_within_timeout { RELATIVE_TOLERANCE } else { MAX_RESTART_LOSS };
        let is_near_zero = last_pending.value <= peak * RELATIVE_TOLERANCE;
        if value < peak && value >= peak * (1.0 - max_loss) && is_near_zero {
            // The drop was a glitch, and the counter has recovered to slightly below its peak.
            self.pending_levels = vec![level];
            return;
        } else if value >= peak {
            let is_recovery =
                !has_increased || is_near_zero || first_pending.value >= peak * (1.0 - RELATIVE_TOLERANCE);
            if is_recovery && (is_within_timeout || value <= peak * (1.0 + RELATIVE_TOLERANCE)) {
                self.pending_levels.clear();
                return self.advance_peak(level, report);
            }
        } else if self.pending_levels.len() < MAX_PENDING_SAMPLES
            && (is_within_timeout || !(has_increased || value > last_pending.value))
        {
            let same_level = self.pending_levels.pop_if(|pending| pending.value == value);
            return self
                .pending_levels
                .push(Level { first_time: same_level.unwrap_or(level).first_time, ..level });
        }
        self.apply_reset(report);
        self.add_level(level, report);
    }

    /// Reports the remaining increases. A drop that is still unclassified counts as a reset.
    pub fn finish(mut self, report: &mut impl FnMut(TimeRange, f64)) {
        while !self.pending_levels.is_empty() {
            self.apply_reset(report);
        }
        self.report_peak(report);
    }

    fn advance_peak(&mut self, level: Level, report: &mut impl FnMut(TimeRange, f64)) {
        self.report_peak(report);
        self.peak = Some(level);
    }

    fn report_peak(&mut self, report: &mut impl FnMut(TimeRange, f64)) {
        if let Some(peak) = self.peak.take()
            && let Some(previous) = self.reported.replace(peak)
        {
            report(TimeRange { from: previous.last_time, to: peak.first_time }, peak.value - previous.value);
        }
    }

    /// Replays the pending levels from a new baseline. A counter that dropped below half of its peak has
    /// restarted from 0. After a smaller drop, the baseline is the value that it dropped to.
    fn apply_reset(&mut self, report: &mut impl FnMut(TimeRange, f64)) {
        self.report_peak(report);
        let pending_levels = std::mem::take(&mut self.pending_levels);
        let first_pending = pending_levels[0].value;
        if let Some(Level { value, .. }) = &mut self.reported {
            *value = if first_pending < *value / 2.0 { first_pending.min(0.0) } else { first_pending };
        }
        pending_levels.into_iter().for_each(|level| self.add_level(level, report));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{HOUR, SECOND};

    fn compute_increase(spacing: DurationMs, values: &[f64]) -> f64 {
        let mut counter = CounterIncrease::default();
        let mut total = 0.0;
        let mut add_increase = |_, increase| total += increase;
        (0..).zip(values).for_each(|(index, value)| {
            counter.add_sample(Timestamp::from_millis(index * spacing), *value, &mut add_increase)
        });
        counter.finish(&mut add_increase);
        (total * 1e6).round() / 1e6
    }

    #[test]
    fn return_to_the_previous_value_is_a_glitch() {
        for spacing in [SECOND, HOUR] {
            assert_eq!(compute_increase(spacing, &[500.0, 0.0, 500.2]), 0.2);
            assert_eq!(compute_increase(spacing, &[500.0, 0.0, 0.0, 0.0, 500.2, 501.0]), 1.0);
            assert_eq!(compute_increase(spacing, &[499.0, 500.0, 65_535.0, 500.2]), 1.2);
            assert_eq!(compute_increase(spacing, &[499.0, 500.0, 65_535.0, 65_535.0, 500.2]), 1.2);
            assert_eq!(compute_increase(spacing, &[500.0, 499.9, 500.2]), 0.2);
            assert_eq!(compute_increase(spacing, &[500.0, 0.0, 499.9, 500.2]), 0.2);
            assert_eq!(compute_increase(spacing, &[50_000.0, 50_001.0, 65_535.0, 50_002.0, 50_003.0]), 3.0);
        }
    }

    #[test]
    fn continuation_from_a_lower_value_is_a_reset() {
        for spacing in [SECOND, HOUR] {
            assert_eq!(compute_increase(spacing, &[500.0, 0.1, 0.3]), 0.3);
            assert_eq!(compute_increase(spacing, &[0.0, 10.0, 20.0, 0.0, 10.0, 20.0, 0.0, 5.0]), 45.0);
            assert_eq!(compute_increase(spacing, &[500.0, 480.0, 481.0, 482.0]), 2.0);
        }
        assert_eq!(compute_increase(HOUR, &[3.0, 0.0, 4.0]), 4.0);
        assert_eq!(compute_increase(12 * HOUR, &[0.0, 10.0, 0.0, 9.5, 0.0, 9.2]), 28.7);
    }
}
