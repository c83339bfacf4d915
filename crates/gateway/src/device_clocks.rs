//! Decides the time of each update: the device's timestamp, that timestamp corrected for the skew of the
//! device's clock, or the receive time. Rejects the elements of a list for which none of these is right.

use std::{
    collections::{BTreeMap, HashMap},
    mem::take,
};

use tidemill_core::{DurationMs, HOUR, MINUTE, TimeRange, Timestamp, format_duration};
use tidemill_service::Telemetry;

use crate::{
    server_clock::{CLOCK_TOLERANCE, ServerTime},
    skew::SkewEstimator,
    state_keys::{self, StateUpdate},
    update::{DeviceUpdate, MappingResult, TimeError},
};

const MAX_TRACKED_DEVICES: usize = 100_000;

/// The number of devices that get a warning of their own in the status report.
const MAX_NAMED_DEVICES: usize = 100;

const CLOCK_AHEAD: &str = "the device's clock is more than a minute ahead";
const CLOCK_BEHIND: &str = "the device's clock is more than a minute behind";

#[derive(Default)]
pub(crate) struct DeviceClocks {
    /// Contains only the devices whose clock is or may be wrong. The key is `<site>/<device>`.
    estimators: HashMap<String, SkewEstimator>,
    state_updates: Vec<StateUpdate>,
    /// How far each device that sent a message since the last report is behind, or `None` if it was set.
    unreported_lags: BTreeMap<String, Option<DurationMs>>,
    /// The running time at which each warning was last set.
    named_devices: BTreeMap<String, DurationMs>,
}

impl DeviceClocks {
    /// Restores a state entry of [`DeviceClocks::take_state_updates`]. If `json` does not decode, the skew is
    /// estimated again.
    pub fn restore_correction(&mut self, device_key: &str, json: &[u8]) {
        if let Ok(correction) = serde_json::from_slice(json) {
            self.estimators.insert(device_key.to_owned(), SkewEstimator::with_correction(correction));
        }
    }

    pub fn take_state_updates(&mut self) -> Vec<StateUpdate> {
        take(&mut self.state_updates)
    }

    /// Sets the final `device_time` of the updates in `result`, and sorts those of each device by it.
    pub fn date_updates(
        &mut self,
        result: &mut MappingResult,
        received_at: Timestamp,
        server_time: ServerTime,
    ) {
        if result.updates.iter().all(|update| update.device_time.is_none() && update.time_error.is_none()) {
            return;
        }
        let mut updates = take(&mut result.updates);
        updates.sort_by(|left, right| (&left.site, &left.device).cmp(&(&right.site, &right.device)));
        for group in
            updates.chunk_by_mut(|left, right| left.site == right.site && left.device == right.device)
        {
            self.date_device_updates(group, received_at, server_time, result);
        }
        updates.retain(|update| update.time_error.is_none());
        result.updates = updates;
    }

    /// Sets a warning for each skewed device that sent a message since the last call.
    pub fn report_skews(&mut self, telemetry: &Telemetry, running_time: DurationMs) {
        self.named_devices.retain(|_, reported_at| running_time - *reported_at <= HOUR);
        for (device_key, lag) in take(&mut self.unreported_lags) {
            let warning_key = format!("device clock {device_key}");
            let Some(lag) = lag else {
                self.named_devices.remove(&device_key);
                telemetry.clear_warning(&warning_key);
                continue;
            };
            if self.named_devices.len() >= MAX_NAMED_DEVICES && !self.named_devices.contains_key(&device_key)
            {
                let warning =
                    format!("more than {MAX_NAMED_DEVICES} devices have a wrong clock; check the gateway's");
                telemetry.set_warning("device clocks", &warning);
                continue;
            }
            let skew = format_duration((lag.abs() + MINUTE / 2) / MINUTE * MINUTE);
            let direction = if lag > 0 { "behind" } else { "ahead of" };
            let warning = format!(
                "the clock of {device_key} is {skew} {direction} the gateway's; its timestamps are corrected for this skew"
            );
            telemetry.set_warning(&warning_key, &warning);
            self.named_devices.insert(device_key, running_time);
        }
    }

    /// Leaves a `time_error` in exactly those `updates` that it rejects.
    fn date_device_updates(
        &mut self,
        updates: &mut [DeviceUpdate],
        received_at: Timestamp,
        server_time: ServerTime,
        result: &mut MappingResult,
    ) {
        let is_list = has_distinct_timestamps(updates);
        let mut correction = None;
        let mut max_time = received_at + CLOCK_TOLERANCE;
        if let Some(latest_time) = updates.iter().filter_map(|update| update.device_time).max() {
            let lag = received_at - latest_time;
            let is_server_suspect = server_time.explains_lag(lag);
            correction = self.estimate_correction(
                &mut updates[0],
                latest_time,
                received_at,
                is_list,
                is_server_suspect,
            );
            result.clock_correction = correction.or(result.clock_correction);
            if is_server_suspect && correction.is_none() {
                max_time = max_time.max(latest_time);
            }
        }
        for update in updates.iter_mut() {
            if let Some(device_time) = update.device_time {
                let time = device_time + correction.unwrap_or(0);
                // The receive time is more precise than the estimate of a fast clock's skew.
                let is_live_and_fast = !is_list
                    && correction.is_some_and(|correction| correction < 0)
                    && received_at - time <= CLOCK_TOLERANCE;
                update.device_time = Some(time).filter(|time| *time <= max_time && !is_live_and_fast);
                if update.device_time.is_none() {
                    update.time_error = Some(TimeError { text: String::new(), reason: CLOCK_AHEAD });
                } else if let Some(correction) = correction {
                    result.timestamp_fallback_reason =
                        Some(if correction > 0 { CLOCK_BEHIND } else { CLOCK_AHEAD });
                }
            }
            let Some(reason) = update.time_error.as_ref().map(|error| error.reason) else { continue };
            if is_list {
                let device_key = format!("{}/{}", update.site, update.device.as_deref().unwrap_or_default());
                result.reject_series(
                    device_key,
                    format!("a list cannot be dated by its arrival, and {reason}"),
                );
            } else {
                result.timestamp_fallback_reason = Some(reason);
                update.time_error = None;
            }
        }
        if is_list {
            updates.sort_by_key(|update| update.device_time.unwrap_or(received_at));
        }
    }

    /// Returns what must be added to the timestamps of the device of `update`.
    fn estimate_correction(
        &mut self,
        update: &mut DeviceUpdate,
        latest_time: Timestamp,
        received_at: Timestamp,
        is_list: bool,
        is_server_suspect: bool,
    ) -> Option<DurationMs> {
        let lag = received_at - latest_time;
        if self.estimators.is_empty() && lag.abs() <= CLOCK_TOLERANCE {
            return None;
        }
        let device_key = format!("{}/{}", update.site, update.device.as_deref()?);
        let old_estimator = self.estimators.remove(&device_key);
        let mut estimator = old_estimator.unwrap_or_default();
        let old_correction = estimator.correction;
        // A device that agrees with what the gateway's clock showed before a jump is probably the right one.
        if is_server_suspect && old_correction.is_none() && lag.abs() > CLOCK_TOLERANCE {
            return None;
        }
        estimator.correction.take_if(|correction| update.is_delayed && *correction > 0);
        let skew_start = estimator.observe_message(latest_time, received_at, is_list || update.is_delayed);
        let correction = estimator.correction;
        // The messages of a fast clock were dated by their arrival until now.
        update.late_correction = skew_start
            .map(|from| TimeRange { from, to: latest_time })
            .zip(correction.filter(|correction| *correction > 0));
        if correction != old_correction {
            let json = correction.map(|correction| correction.to_string().into_bytes());
            self.state_updates.push((format!("{}{device_key}", state_keys::SKEW_PREFIX), json));
        }
        let reported_lag = correction.or((lag < -CLOCK_TOLERANCE).then_some(lag));
        if reported_lag.is_some() || old_correction.is_some() {
            self.unreported_lags.insert(device_key.clone(), reported_lag);
        }
        if !estimator.is_empty() && self.estimators.len() < MAX_TRACKED_DEVICES {
            self.estimators.insert(device_key, estimator);
        }
        correction
    }
}

/// Whether `updates` state different times, valid or not, so that one receive time cannot stand for all.
fn has_distinct_timestamps(updates: &[DeviceUpdate]) -> bool {
    let mut timestamps = updates
        .iter()
        .map(|update| (update.device_time, update.time_error.as_ref().map(|error| &error.text)))
        .filter(|timestamp| *timestamp != (None, None));
    timestamps.next().is_some_and(|first| timestamps.any(|other| other != first))
}
