//! A device's `online` stream, and the gaps while the device or the gateway is offline.

use tidemill_core::{
    DurationMs, MINUTE, ONLINE_METRIC, Point, Timestamp,
    confirmation::{MAX_UNCONDITIONAL_TIMEOUT, MIN_ONLINE_TIMEOUT},
};

use crate::{
    device::writer::{DeviceWriter, MAX_TIMESTAMP_DRIFT},
    mapping::HoldTimeout,
    update::{Availability, Reading},
};

/// The interval of `online` samples that confirm the values of other streams. It is shorter than the time for
/// which any value holds without a confirmation.
const CONFIRMATION_INTERVAL: DurationMs = 2 * MINUTE;

impl DeviceWriter<'_> {
    /// Records an availability. Going offline starts a gap in every stream and marks the open events as lost.
    pub fn record_availability(&mut self, availability: Availability, time: Timestamp) {
        self.device.raise_online_hold_timeout(availability.hold_timeout.map_or(0, HoldTimeout::as_millis));
        let sample_time = self.device.last_online_sample.map_or(time, |(last_time, _)| time.max(last_time));
        self.record_online_sample(sample_time, availability.is_online);
        if availability.is_online {
            return;
        }
        self.start_stream_gaps(time);
        for metric in Vec::from_iter(self.device.event_series.keys().cloned()) {
            self.mark_event_lost(&metric, (!availability.is_delayed).then_some(time));
        }
    }

    /// Confirms the values that a message at `time` did not repeat, if its `readings` show that the device sends
    /// only changes. They hold for as long as the `online` stream has samples, so this may create that stream.
    pub(super) fn confirm_unchanged_values(&mut self, readings: &[Reading], time: Timestamp) {
        let hold_timeouts =
            readings.iter().filter_map(|reading| reading.hold_timeout).map(HoldTimeout::as_millis);
        if let Some(hold_timeout) = hold_timeouts.max().filter(|timeout| *timeout > MAX_UNCONDITIONAL_TIMEOUT)
            && self.device.streams.values().any(|stream| {
                let last_time = stream.last_assigned_time.max(stream.last_device_time);
                stream.has_value && time - last_time >= CONFIRMATION_INTERVAL
            })
        {
            self.device.raise_online_hold_timeout(hold_timeout);
            self.record_online_sample(time, true);
        }
    }

    /// Appends a sample to the `online` stream, unless it is outdated or repeats a recent one.
    pub(super) fn record_online_sample(&mut self, time: Timestamp, is_online: bool) {
        let refresh_interval = match DurationMs::from(self.device.online_hold_timeout) {
            0 => MINUTE,
            _ if self.device.online_hold_timeout > MAX_UNCONDITIONAL_TIMEOUT => CONFIRMATION_INTERVAL,
            hold_timeout => (hold_timeout / 20).max(MINUTE).min(hold_timeout / 2),
        };
        // A will has the gateway's timestamp, so the first message after a reconnect may have a slightly
        // earlier one.
        let tolerance = if self.device.is_offline() && is_online { MAX_TIMESTAMP_DRIFT } else { 1 };
        let sample_time = match self.device.last_online_sample {
            Some((last_time, _)) if time < last_time - tolerance => return,
            Some((last_time, was_online))
                if was_online == is_online
                    && time - last_time < refresh_interval
                    && !self.device.has_online_timeout_increased =>
            {
                return;
            }
            Some((last_time, _)) => time.max(last_time + 1),
            None => time,
        };
        self.device.last_online_sample = Some((sample_time, is_online));
        self.device.has_online_timeout_increased = false;
        let sample = Point::sample(sample_time, is_online.into(), self.device.online_hold_timeout);
        self.append_point(ONLINE_METRIC, "", sample.unwrap_or(Point::gap(sample_time)));
        self.mark_dirty();
    }

    /// Starts a gap in all streams, including `online`, because the gateway stopped receiving at `time`.
    pub fn start_downtime(&mut self, time: Timestamp) {
        self.start_stream_gaps(time);
        if let Some((last_time, true)) = self.device.last_online_sample {
            self.append_point(ONLINE_METRIC, "", Point::gap(time.max(last_time)));
        }
    }

    /// Ends the gap in the `online` stream at `time`, for what remains of the last sample's hold timeout. A restart
    /// is no sign of life, so it does not extend the time for which that sample holds without a confirmation.
    pub fn end_downtime(&mut self, time: Timestamp) {
        let hold_timeout = DurationMs::from(self.device.online_hold_timeout).min(MIN_ONLINE_TIMEOUT);
        if let Some((last_time, true)) = self.device.last_online_sample
            && let Ok(remaining_timeout @ 1..) = u32::try_from(last_time + hold_timeout - time)
            && let Some(sample) = Point::sample(time, 1.0, remaining_timeout)
        {
            self.append_point(ONLINE_METRIC, "", sample);
        }
    }
}
