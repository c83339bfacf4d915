//! Evaluates all rules once per cycle, and applies the results to the alert states.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tidemill_core::{DurationMs, Labels, MINUTE, SECOND, Timestamp};
use tidemill_query::{QueryEngine, QueryError, Selector};
use tidemill_service::{Gauge, Telemetry};
use tidemill_storage::StorageError;
use tokio::time::Instant;

use crate::{
    alert::{AlertInstance, AlertStates, Evaluation, apply_evaluation, format_state_key},
    conditions::{RuleContext, SourceBacklog},
    series_clocks::SeriesClocks,
    settings::{Condition, Rule},
    silence_tracker::SilenceTracker,
};

/// Rules are evaluated this far in the past, because the newest readings may still be in flight.
const EVALUATION_DELAY: DurationMs = 2 * SECOND;

/// An excursion or event does not fire if it ended longer ago than this, and before the previous cycle.
const LOOKBACK_DURATION: DurationMs = 2 * MINUTE;

/// The time that sources have after a start to deliver their backlogs, before they count as silent.
const GRACE_PERIOD: DurationMs = MINUTE;

/// The time after a start within which sources report their status and labels are published.
const UNMATCHED_WARNING_DELAY: DurationMs = 10 * SECOND;

const UNMATCHED_WARNING_KEY: &str = "unmatched";

/// A sequence of cycles without a storage failure.
#[derive(Clone, Copy)]
struct CycleTimes {
    first_cycle_at: Timestamp,
    latest_cycle_at: Timestamp,
}

pub(crate) struct RuleEvaluator {
    rules: Vec<Rule>,
    engine: QueryEngine,
    telemetry: Telemetry,
    cycle_times: Option<CycleTimes>,
    silences: SilenceTracker,
    /// By state key of a firing `backlog` alert: since when its source has had no status report.
    source_missing_since: HashMap<String, Instant>,
    /// The time from which rules that match nothing are reported.
    unmatched_warning_from: Option<Timestamp>,
    /// The quoted names of the rules in the current warning.
    unmatched_rules: Vec<String>,
    firing_alerts: Gauge,
}

impl RuleEvaluator {
    pub fn new(rules: Vec<Rule>, engine: QueryEngine, telemetry: &Telemetry) -> RuleEvaluator {
        RuleEvaluator {
            rules,
            engine,
            telemetry: telemetry.clone(),
            cycle_times: None,
            silences: SilenceTracker::default(),
            source_missing_since: HashMap::new(),
            unmatched_warning_from: None,
            unmatched_rules: Vec::new(),
            firing_alerts: telemetry.register_gauge("alerts_firing", "Alerts that are firing"),
        }
    }

    /// Treats the next cycle as the first one after a start.
    pub fn restart_grace_period(&mut self) {
        self.cycle_times = None;
    }

    /// Discards every time that was read from the wall clock before it was stepped.
    pub fn handle_clock_step(&mut self) {
        self.restart_grace_period();
        self.silences = SilenceTracker::default();
        self.unmatched_warning_from = None;
    }

    /// Updates `states`, and returns the alerts that ended. Fails only if the store is unavailable.
    pub async fn evaluate_rules(
        &mut self,
        states: &mut AlertStates,
        backlogs: &[SourceBacklog],
        clocks: &SeriesClocks,
        now: Timestamp,
    ) -> Result<Vec<AlertInstance>, StorageError> {
        let previous_cycles = self.cycle_times;
        let first_cycle_at = previous_cycles.map_or(now, |times| times.first_cycle_at);
        let lookback_start =
            previous_cycles.map_or(now, |times| times.latest_cycle_at).min(now - LOOKBACK_DURATION);
        let suppression_cutoff = previous_cycles.map(|_| lookback_start);
        self.cycle_times = Some(CycleTimes { first_cycle_at, latest_cycle_at: now });
        if backlogs.is_empty() {
            // The broker may be unreachable, so the absence of a source does not show that it was removed.
            self.source_missing_since.clear();
        }

        let mut retained_keys = HashSet::new();
        let mut ended_alerts = Vec::new();
        let mut unmatched_rules = Vec::new();
        let mut unevaluated_key_prefixes = Vec::new();
        for rule in &self.rules {
            let context = RuleContext {
                engine: &self.engine,
                telemetry: &self.telemetry,
                rule,
                states,
                backlogs,
                clocks,
                clock_offset: 0,
                now: now - EVALUATION_DELAY,
                lookback_start,
                first_cycle_at,
            };
            let evaluations = self.evaluate_rule(&context).await?;
            if evaluations.is_none() {
                unevaluated_key_prefixes.push(format_state_key(&rule.name, ""));
            }
            if evaluations.as_ref().is_some_and(Vec::is_empty) {
                unmatched_rules.push(format!("{:?}", rule.name));
            }

            // A source has no backlog entry until its status report arrives, or permanently if it was removed.
            let missing_source_timeout =
                Duration::from_millis(rule.duration.max(GRACE_PERIOD).unsigned_abs());
            for (key, state) in states.iter().filter(|(_, state)| state.instance.rule == rule.name) {
                let is_awaiting_source = matches!(rule.condition, Condition::Backlog)
                    && state.instance.is_firing()
                    && self.source_missing_since.entry(key.clone()).or_insert_with(Instant::now).elapsed()
                        < missing_source_timeout;
                if evaluations.is_none() || is_awaiting_source {
                    retained_keys.insert(key.clone());
                }
            }

            let is_in_grace_period = matches!(rule.condition, Condition::Silent | Condition::Backlog)
                && now - first_cycle_at < GRACE_PERIOD.min(rule.duration);
            for (subject, evaluation) in evaluations.unwrap_or_default() {
                let key = format_state_key(&rule.name, &subject);
                let (evaluation, is_suppressed) = match rule.condition {
                    Condition::Silent => self.silences.review_evaluation(
                        &key,
                        evaluation,
                        rule.duration,
                        suppression_cutoff,
                        now,
                    ),
                    _ => (evaluation, false),
                };
                self.source_missing_since.remove(&key);
                retained_keys.insert(key);
                if !(is_in_grace_period && matches!(evaluation, Evaluation::Firing { .. })) {
                    ended_alerts.extend(apply_evaluation(
                        states,
                        rule,
                        &subject,
                        evaluation,
                        is_suppressed,
                        now,
                    ));
                }
            }
        }

        self.silences.retain_keys(|key| {
            retained_keys.contains(key)
                || unevaluated_key_prefixes.iter().any(|prefix| key.starts_with(prefix))
        });
        self.source_missing_since.retain(|key, _| retained_keys.contains(key));

        // An alert whose rule or subject was removed has not recovered, so it ends without a notification.
        for (key, state) in states.iter_mut() {
            if state.instance.is_firing() && !retained_keys.contains(key) {
                state.instance.ended_at = Some(now);
                ended_alerts.push(state.instance.clone());
            }
        }
        self.firing_alerts.set(states.values().filter(|state| state.instance.is_firing()).count() as i64);
        self.report_unmatched_rules(unmatched_rules, now).await;
        Ok(ended_alerts)
    }

    /// Returns `None` if the rule cannot be evaluated in this cycle. Its alerts then keep their states.
    async fn evaluate_rule(
        &self,
        context: &RuleContext<'_>,
    ) -> Result<Option<Vec<(String, Evaluation)>>, StorageError> {
        match context.evaluate_subjects().await {
            Ok(evaluations) => Ok(Some(evaluations)),
            Err(QueryError::Storage(error)) if error.is_unavailable() => Err(error),
            Err(QueryError::Storage(error)) if error.is_conflict() => Ok(None),
            Err(error) => {
                let warning = format!("cannot evaluate the alert rule {:?}: {error}", context.rule.name);
                self.telemetry.set_warning("rules", &warning);
                Ok(None)
            }
        }
    }

    /// Without this warning, a rule with a misspelled pattern looks like a rule whose condition is false.
    async fn report_unmatched_rules(&mut self, unmatched_rules: Vec<String>, now: Timestamp) {
        if self.unmatched_warning_from.is_none() {
            // In a new installation, the devices have not yet sent their first readings.
            let is_new_installation = !unmatched_rules.is_empty() && self.is_catalog_empty().await;
            let delay = if is_new_installation { GRACE_PERIOD } else { UNMATCHED_WARNING_DELAY };
            self.unmatched_warning_from = Some(now + delay);
        }
        if self.unmatched_warning_from.is_some_and(|warning_from| now < warning_from) {
            return;
        }
        if unmatched_rules != self.unmatched_rules {
            // Clearing the warning causes its replacement to be logged.
            self.telemetry.clear_warning(UNMATCHED_WARNING_KEY);
            self.unmatched_rules = unmatched_rules;
        }
        if !self.unmatched_rules.is_empty() {
            let rule_names = self.unmatched_rules.join(", ");
            let warning = format!("these alerts match nothing, and cannot fire: {rule_names}");
            self.telemetry.set_warning(UNMATCHED_WARNING_KEY, &warning);
        }
    }

    async fn is_catalog_empty(&self) -> bool {
        let all_series = Selector::from_patterns(&["*".to_owned()], &Labels::new());
        self.engine.select_series(&all_series, None).await.is_ok_and(|series_list| series_list.is_empty())
    }
}
