//! Evaluates the condition of one rule for each of its subjects.

use tidemill_core::{
    DurationMs, Event, ONLINE_METRIC, Point, SeriesKind, TimeRange, Timestamp, format_duration,
    hold::StepInterpolator,
    thresholds::{ExcursionKind, Thresholds},
};
use tidemill_query::{LatestValue, QueryEngine, QueryError, SelectedSeries, Selector, SeriesReader};
use tidemill_service::Telemetry;

use crate::{
    alert::{AlertInstance, AlertStates, Evaluation, format_state_key},
    series_clocks::{SeriesClocks, select_offset},
    settings::{Condition, Rule},
};

/// A `backlog` alert recovers when the backlog's age is at most the rule's duration divided by this.
const BACKLOG_RECOVERY_DIVISOR: i64 = 4;

/// The interval for which the oldest undelivered reading of a source has been queued.
#[derive(Debug, Clone)]
pub struct SourceBacklog {
    pub source: String,
    pub queued_since: Timestamp,
    /// The time of the latest status report. For an offline source, which delivers nothing, the current time.
    pub queued_until: Timestamp,
    pub is_online: bool,
}

/// The inputs for evaluating one rule in one cycle.
#[derive(Clone, Copy)]
pub(crate) struct RuleContext<'a> {
    pub engine: &'a QueryEngine,
    pub telemetry: &'a Telemetry,
    pub rule: &'a Rule,
    pub states: &'a AlertStates,
    pub backlogs: &'a [SourceBacklog],
    pub clocks: &'a SeriesClocks,
    /// By how much the following times have been shifted, to the clock of the series that is evaluated.
    pub clock_offset: DurationMs,
    pub now: Timestamp,
    /// Excursions and events that ended before this time do not fire.
    pub lookback_start: Timestamp,
    /// The time since which cycles have run without interruption.
    pub first_cycle_at: Timestamp,
}

impl RuleContext<'_> {
    /// Returns the name and the evaluation of each subject that the rule selects.
    pub async fn evaluate_subjects(&self) -> Result<Vec<(String, Evaluation)>, QueryError> {
        let required_kind = match self.rule.condition {
            Condition::OutOfRange { .. } => Some(SeriesKind::Stream),
            Condition::Open => Some(SeriesKind::Event),
            Condition::Silent => None,
            Condition::Backlog => return Ok(self.evaluate_sources()),
        };
        let mut selected = self.engine.select_series(&self.rule.selector, required_kind).await?;
        // An `online` stream is 0 while its device is offline. That is neither a measurement nor a heartbeat.
        selected.retain(|series| series.metadata.name.metric() != ONLINE_METRIC);
        // Mixed units are only a warning: one new series with another unit must not disable the whole rule.
        if let Condition::OutOfRange { .. } = self.rule.condition
            && let Err(error) = SelectedSeries::validate_same_unit(selected.iter())
        {
            let warning = format!("the alert rule {:?} mixes units: {error}", self.rule.name);
            self.telemetry.set_warning("units", &warning);
        }
        let [streams, event_series] = SeriesKind::ALL.map(|kind| {
            Vec::from_iter(
                selected.iter().map(|series| &series.metadata).filter(|series| series.kind == kind),
            )
        });
        let mut evaluations = Vec::new();
        let (engine, damage_log) = self.engine.tolerate_damage();
        let mut collect = |_, evaluation| {
            evaluations.push(evaluation);
            Ok(())
        };
        engine
            .for_each_series(&streams, |reader| self.evaluate_stream_by_its_clock(reader), &mut collect)
            .await?;
        engine
            .for_each_series(
                &event_series,
                |reader| self.evaluate_event_series_by_its_clock(reader),
                &mut collect,
            )
            .await?;
        // Damage is a gap, in which no alert recovers. It may also hide a reason to fire.
        let warning_key = format!("damage/{}", self.rule.name);
        match damage_log.summarize_all().as_slice() {
            [] => self.telemetry.clear_warning(&warning_key),
            damage @ [first, ..] => {
                let warning = format!(
                    "the alert rule {:?} cannot check {} series: {first}",
                    self.rule.name,
                    damage.len()
                );
                self.telemetry.set_warning(&warning_key, &warning);
            }
        }
        Ok(evaluations)
    }

    fn shift_clock(&self, clock_offset: DurationMs) -> Self {
        RuleContext {
            clock_offset,
            now: self.now + clock_offset,
            lookback_start: self.lookback_start + clock_offset,
            first_cycle_at: self.first_cycle_at + clock_offset,
            ..*self
        }
    }

    async fn evaluate_stream_by_its_clock(
        &self,
        reader: SeriesReader<Point>,
    ) -> Result<(String, Evaluation), QueryError> {
        let borrowed_reader = &reader;
        let find_latest_time =
            |time| async move { borrowed_reader.read_latest(time).await.map(|latest| latest.time) };
        let offset =
            select_offset(self.clocks.list_offsets(&reader.series), self.now, find_latest_time).await?;
        self.shift_clock(offset).evaluate_stream(reader).await
    }

    async fn evaluate_event_series_by_its_clock(
        &self,
        reader: SeriesReader<Event>,
    ) -> Result<(String, Evaluation), QueryError> {
        let borrowed_reader = &reader;
        let find_latest_time =
            |time| async move { borrowed_reader.read_latest(time).await.map(|latest| latest.time) };
        let offset =
            select_offset(self.clocks.list_offsets(&reader.series), self.now, find_latest_time).await?;
        self.shift_clock(offset).evaluate_event_series(reader).await
    }

    /// Returns the latest alert of `subject`, if it is firing or ended recently.
    fn get_latest_alert(&self, subject: &str) -> Option<&AlertInstance> {
        self.states.get(&format_state_key(&self.rule.name, subject)).map(|state| &state.instance)
    }

    fn evaluate_sources(&self) -> Vec<(String, Evaluation)> {
        let Selector::Matching(patterns, _) = &self.rule.selector else { return Vec::new() };
        self.backlogs
            .iter()
            .filter(|backlog| patterns.iter().any(|pattern| pattern.matches(&backlog.source)))
            .map(|backlog| (backlog.source.clone(), self.evaluate_backlog(backlog)))
            .collect()
    }

    fn evaluate_backlog(&self, backlog: &SourceBacklog) -> Evaluation {
        let age = backlog.queued_until - backlog.queued_since;
        if age >= self.rule.duration {
            let description = if backlog.is_online {
                format!("has readings that have waited for {}", format_duration(age))
            } else {
                format!("is offline, and has delivered nothing for {}", format_duration(age))
            };
            Evaluation::Firing { since: backlog.queued_since, description }
        } else if backlog.is_online && age <= self.rule.duration / BACKLOG_RECOVERY_DIVISOR {
            Evaluation::Normal { description: "has caught up".to_owned() }
        } else {
            Evaluation::Inconclusive
        }
    }

    async fn evaluate_stream(&self, reader: SeriesReader<Point>) -> Result<(String, Evaluation), QueryError> {
        let evaluation = match self.rule.condition {
            Condition::OutOfRange { thresholds, recovery_thresholds } => {
                match self.get_latest_alert(reader.series.name.as_str()) {
                    Some(alert) if alert.is_firing() => {
                        self.detect_recovery(&reader, recovery_thresholds).await?
                    }
                    ended_alert => {
                        let previous_end =
                            ended_alert.and_then(|alert| Some(alert.ended_at? + self.clock_offset));
                        self.detect_excursion(&reader, thresholds, previous_end).await?
                    }
                }
            }
            _ => self.evaluate_stream_silence(&reader).await?,
        };
        Ok((reader.series.name.to_string(), evaluation))
    }

    /// Fires for the latest excursion after `previous_alert_end` that lasted for the rule's duration.
    async fn detect_excursion(
        &self,
        reader: &SeriesReader<Point>,
        thresholds: Thresholds,
        previous_alert_end: Option<Timestamp>,
    ) -> Result<Evaluation, QueryError> {
        let min_duration = self.rule.duration.max(1);
        let from = (self.lookback_start - min_duration).max(previous_alert_end.unwrap_or(Timestamp::MIN));
        let range = TimeRange { from: from.min(self.now), to: self.now };
        let excursions = reader.read_excursions(range, thresholds, self.now).await?;
        let firing = excursions.iter().rev().find_map(|excursion| {
            let peak = excursion.peak.filter(|_| excursion.range.duration() >= min_duration)?;
            let (direction, threshold) = match excursion.kind {
                ExcursionKind::Above => ("above", thresholds.above),
                _ => ("below", thresholds.below),
            };
            let qualifier = if excursion.range.from == range.from { "at least " } else { "" };
            let description = format!(
                "has been {direction} {threshold} for {qualifier}{}, and reached {peak} {}",
                format_duration(excursion.range.duration()),
                reader.series.unit,
            );
            Some(Evaluation::Firing { since: excursion.range.from - self.clock_offset, description })
        });
        Ok(firing.unwrap_or(Evaluation::Inconclusive))
    }

    /// Recovers once the stream has been within `recovery_thresholds`, without a gap, for the rule's duration.
    async fn detect_recovery(
        &self,
        reader: &SeriesReader<Point>,
        recovery_thresholds: Thresholds,
    ) -> Result<Evaluation, QueryError> {
        let range = TimeRange { from: self.now - self.rule.duration.max(1), to: self.now };
        if !reader.read_excursions(range, recovery_thresholds, self.now).await?.is_empty() {
            return Ok(Evaluation::Inconclusive);
        }
        Ok(reader.read_latest(self.now).await?.value.map_or(Evaluation::Inconclusive, |value| {
            Evaluation::Normal {
                description: format!("is back within its limits, at {value} {}", reader.series.unit),
            }
        }))
    }

    async fn evaluate_stream_silence(&self, reader: &SeriesReader<Point>) -> Result<Evaluation, QueryError> {
        let latest = reader.read_latest(self.now).await?;
        // A sensor may report only changes, so a silence begins at the hold timeout of its last value.
        if !latest.is_live
            && (reader.read_latest(self.now - self.rule.duration).await?.is_live
                || self.is_gap_from_gateway_downtime(reader).await?)
        {
            return Ok(Evaluation::Inconclusive);
        }
        Ok(self.evaluate_silence(latest.time, latest.is_live))
    }

    /// A gateway that stops ends every held value with a gap marker, which says nothing about the sensor.
    /// Such a gap counts as silence only from the value's hold timeout, and only from the first cycle.
    async fn is_gap_from_gateway_downtime(&self, reader: &SeriesReader<Point>) -> Result<bool, QueryError> {
        let points = reader.read_points_before(self.now + 1).await?;
        let Some(last_sample_index) = points.iter().rposition(|point| point.value().is_some()) else {
            return Ok(false);
        };
        let (samples, [gap_marker, ..]) = points.split_at(last_sample_index + 1) else { return Ok(false) };
        let would_hold_at = |time: Timestamp| {
            let mut is_held = true;
            StepInterpolator::from_points(samples)
                .emit_until(time, |interval| is_held = interval.value.is_some());
            is_held
        };
        let window_start = self.now - self.rule.duration;
        if !would_hold_at(gap_marker.time)
            || (!would_hold_at(window_start) && self.first_cycle_at <= window_start)
        {
            return Ok(false);
        }
        let online_series =
            self.engine.storage().catalog().get_series(&reader.series.name.online_series()).await?;
        let Some(online_series) = online_series.filter(|series| series.kind == SeriesKind::Stream) else {
            return Ok(true);
        };
        let online_reader =
            SeriesReader::new(reader.snapshot().reader().open_snapshot::<Point>(online_series).await?);
        // If the `online` stream had a value at the marker, the gateway was running. The device caused the
        // marker: it went offline, or could not read its sensor.
        let was_gateway_running = online_reader.read_latest(gap_marker.time).await?.is_live;
        let is_device_offline = online_reader.read_latest(window_start).await?.value == Some(0.0)
            && online_reader.read_latest(self.now).await?.value == Some(0.0);
        Ok(!was_gateway_running && !is_device_offline)
    }

    fn evaluate_silence(&self, last_seen_at: Option<Timestamp>, is_live: bool) -> Evaluation {
        match last_seen_at {
            _ if is_live => Evaluation::Normal { description: "reports again".to_owned() },
            Some(since) if self.now - since >= self.rule.duration => {
                let description = format!("has been silent for {}", format_duration(self.now - since));
                Evaluation::Firing { since: since - self.clock_offset, description }
            }
            _ => Evaluation::Inconclusive,
        }
    }

    async fn evaluate_event_series(
        &self,
        reader: SeriesReader<Event>,
    ) -> Result<(String, Evaluation), QueryError> {
        let latest = reader.read_latest(self.now).await?;
        let evaluation = match self.rule.condition {
            Condition::Open => self.evaluate_open_event(&reader, latest).await?,
            // An event series without new events is not silent while its device is online.
            _ => match reader.open_online_series().await? {
                Some(online_reader)
                    if !latest.is_live && self.was_recently_online(&online_reader).await? =>
                {
                    Evaluation::Inconclusive
                }
                Some(online_reader) => {
                    self.evaluate_silence(online_reader.read_latest(self.now).await?.time, latest.is_live)
                }
                None => self.evaluate_silence(latest.time, latest.is_live),
            },
        };
        Ok((reader.series.name.to_string(), evaluation))
    }

    async fn was_recently_online(&self, online_reader: &SeriesReader<Point>) -> Result<bool, QueryError> {
        let at_window_start = online_reader.read_latest(self.now - self.rule.duration).await?;
        Ok((at_window_start.is_live && at_window_start.value != Some(0.0))
            || self.is_gap_from_gateway_downtime(online_reader).await?)
    }

    async fn evaluate_open_event(
        &self,
        reader: &SeriesReader<Event>,
        latest: LatestValue,
    ) -> Result<Evaluation, QueryError> {
        let latest_alert = self.get_latest_alert(reader.series.name.as_str());
        let open_since = latest.time.filter(|_| latest.value == Some(1.0));
        if let Some(alert) = latest_alert.filter(|alert| alert.is_firing()) {
            let description = match open_since {
                Some(start) if start != alert.started_at => "was closed",
                None if latest.is_live && latest.is_lost => "may still be open; its end was not seen",
                None if latest.is_live => "is closed again",
                _ => return Ok(Evaluation::Inconclusive),
            };
            return Ok(Evaluation::Normal { description: description.to_owned() });
        }
        if let Some(since) = open_since.filter(|start| self.now - *start >= self.rule.duration) {
            let description = format!("has been open for {}", format_duration(self.now - since));
            return Ok(Evaluation::Firing { since, description });
        }
        if latest.time.is_none_or(|changed_at| changed_at < self.lookback_start) {
            return Ok(Evaluation::Inconclusive);
        }
        // A complete event can arrive between two cycles, for example from a source that was disconnected.
        let lookback_range = TimeRange { from: self.lookback_start.min(self.now), to: self.now };
        let recent_events = reader.read_events(lookback_range, self.now).await?;
        let unreported_event = recent_events.iter().rfind(|event| {
            event.end.min(self.now) - event.start >= self.rule.duration
                && latest_alert.is_none_or(|alert| alert.started_at < event.start)
        });
        Ok(unreported_event.map_or(Evaluation::Inconclusive, |event| Evaluation::Firing {
            since: event.start,
            description: format!("was open for {}", format_duration(event.end - event.start)),
        }))
    }
}
