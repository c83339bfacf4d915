//! Tells a series that has fallen silent from one that is receiving old readings.

use std::collections::HashMap;

use tidemill_core::{DurationMs, SECOND, Timestamp};

use crate::alert::Evaluation;

/// The gateway and the writers need a few readings to recognize a slow clock.
const MIN_ARRIVAL_TIMEOUT: DurationMs = 5 * SECOND;

struct TrackedSeries {
    /// A silence that began before this time predates the first selection of the series, as after an import.
    suppression_cutoff: Timestamp,
    /// The start of the silence that the latest evaluation found.
    silent_since: Option<Timestamp>,
    /// When the series appeared, or last received a reading that was too old to end its silence.
    arrival_time: Option<Timestamp>,
}

/// Keyed by the state keys of `silent` rules.
#[derive(Default)]
pub(crate) struct SilenceTracker(HashMap<String, TrackedSeries>);

impl SilenceTracker {
    /// Returns `evaluation`, or an inconclusive one if readings arrived within `rule_duration`, and whether the
    /// notifications of a new alert are suppressed. `suppression_cutoff` is `None` in the first cycle, where a
    /// series may have become silent while no evaluator was running.
    pub fn review_evaluation(
        &mut self,
        key: &str,
        evaluation: Evaluation,
        rule_duration: DurationMs,
        suppression_cutoff: Option<Timestamp>,
        now: Timestamp,
    ) -> (Evaluation, bool) {
        let silent_since = if let Evaluation::Firing { since, .. } = evaluation { Some(since) } else { None };
        let series = self.0.entry(key.to_owned()).or_insert(TrackedSeries {
            suppression_cutoff: suppression_cutoff.unwrap_or(Timestamp::MIN),
            silent_since,
            arrival_time: suppression_cutoff.map(|_| now),
        });
        let previous_silent_since = std::mem::replace(&mut series.silent_since, silent_since);
        let Some(silent_since) = silent_since else {
            series.arrival_time = None;
            return (evaluation, false);
        };
        if previous_silent_since.is_some_and(|previous| previous < silent_since) {
            series.arrival_time = Some(now);
        }
        if series.arrival_time.is_some_and(|time| now - time < rule_duration.max(MIN_ARRIVAL_TIMEOUT)) {
            return (Evaluation::Inconclusive, false);
        }
        (evaluation, silent_since < series.suppression_cutoff)
    }

    pub fn retain_keys(&mut self, is_retained: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| is_retained(key));
    }
}
