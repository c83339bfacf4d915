//! Records the states of a device's event series.

use tidemill_core::{DurationMs, Event, SECOND, TimeRange, Timestamp};

use crate::{
    device::{
        event_series::EventSeriesState,
        state_log::{LateStateError, LoggedState, StateKind},
        writer::DeviceWriter,
    },
    mapping::HoldTimeout,
    server_clock::JumpOutcome,
    update::Reading,
};

/// An event's hold timeout exceeds its off delay by this much, so that it does not appear lost while the
/// update that closes it is in transit.
const OFF_DELAY_GRACE_PERIOD: DurationMs = 15 * SECOND;

impl DeviceWriter<'_> {
    /// `time` is the device's timestamp if the state `is_dated`, and otherwise the receive time.
    pub(super) fn record_state(
        &mut self,
        reading: &Reading,
        is_on: bool,
        time: Timestamp,
        is_dated: bool,
    ) -> Result<(), LateStateError> {
        let Reading { metric, off_delay, .. } = reading;
        let hold_timeout = reading.hold_timeout.unwrap_or(HoldTimeout::STATE_DEFAULT).as_millis();
        let event_hold_timeout = off_delay.map_or(hold_timeout, |delay| {
            (delay + OFF_DELAY_GRACE_PERIOD).min(HoldTimeout::MAX.as_millis().into()) as u32
        });
        let is_new_series = !self.device.event_series.contains_key(metric);
        let series = self.device.event_series.entry(metric.to_owned()).or_default();
        series.off_delay = *off_delay;
        let state =
            LoggedState::new(time, if is_on { StateKind::On } else { StateKind::Off }, event_hold_timeout);
        let mut updates = Vec::new();
        series.record_state(state, is_dated, self.server_time, &mut updates)?;
        // A state that changes no event can still bound a late one or move an off deadline. Only frequent
        // undated repetitions wait for the next write of the device's state.
        let must_be_stored = is_dated || series.off_deadline().is_some() || !series.is_last_state_coalesced();
        self.device.raise_online_hold_timeout(hold_timeout);
        if is_new_series || !updates.is_empty() {
            self.append_events(metric, updates);
        } else if must_be_stored {
            self.mark_dirty();
        }
        Ok(())
    }

    /// Ends the events whose off deadline is at or before `time`. They are closed if the gateway
    /// `was_receiving` until then, and otherwise lost, because a missed on state could have extended them.
    pub fn expire_off_delays(&mut self, time: Timestamp, was_receiving: bool) {
        let kind = if was_receiving { StateKind::Off } else { StateKind::Unknown };
        let server_time = self.server_time;
        self.update_event_series(|series, updates| {
            if let Some(deadline) = series.off_deadline().filter(|deadline| *deadline <= time) {
                series.end_open_event(deadline, kind, server_time, updates);
            }
        });
    }

    /// Ends the open event of `metric` as lost. It is extended to `last_seen_at` if its hold timeout reaches
    /// that time.
    pub(super) fn mark_event_lost(&mut self, metric: &str, last_seen_at: Option<Timestamp>) {
        let Some(series) = self.device.event_series.get_mut(metric) else { return };
        let kind = if last_seen_at.is_some() { StateKind::Offline } else { StateKind::Unknown };
        let mut updates = Vec::new();
        let time = last_seen_at.unwrap_or(series.last_state_time());
        series.end_open_event(time, kind, self.server_time, &mut updates);
        if !updates.is_empty() {
            self.append_events(metric, updates);
        }
    }

    /// Corrects the states in `range`, which were recorded before the skew of the device's clock was known.
    pub(super) fn shift_states(&mut self, range: TimeRange, correction: DurationMs) {
        self.update_event_series(|series, updates| series.shift_states(range, correction, updates));
        self.mark_dirty();
    }

    pub fn end_clock_jump(&mut self, outcome: JumpOutcome) {
        self.update_event_series(|series, updates| match outcome {
            JumpOutcome::Reverted => series.revert_clock_jump(updates),
            JumpOutcome::Accepted => series.accept_clock_jump(),
        });
    }

    fn update_event_series(&mut self, mut update: impl FnMut(&mut EventSeriesState, &mut Vec<Event>)) {
        let mut updates_by_metric = Vec::new();
        for (metric, series) in &mut self.device.event_series {
            let mut updates = Vec::new();
            update(series, &mut updates);
            if !updates.is_empty() {
                updates_by_metric.push((metric.clone(), updates));
            }
        }
        for (metric, updates) in updates_by_metric {
            self.append_events(&metric, updates);
        }
    }
}
