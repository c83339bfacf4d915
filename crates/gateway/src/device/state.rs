//! The state of a device, which is stored as JSON in the outbox.
//!
//! Each `rename` is part of the stored format. A state that does not decode is reported and deleted at
//! startup, together with its open events, so a field must never change its stored name or be added without a
//! default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Labels, ONLINE_METRIC, Timestamp};

use crate::{device::event_series::EventSeriesState, server_clock::ServerTime};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StreamState {
    #[serde(rename = "unit")]
    pub unit: String,
    /// Whether the stream has had a sample since its last gap marker.
    #[serde(rename = "is_live")]
    pub has_value: bool,
    /// The last timestamp that the gateway derived from its own clock.
    #[serde(skip)]
    pub last_assigned_time: Timestamp,
    /// The latest timestamp that the device sent. It is in the future if the device's clock is ahead.
    #[serde(skip)]
    pub last_device_time: Timestamp,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeviceState {
    #[serde(rename = "streams")]
    pub(super) streams: BTreeMap<String, StreamState>,
    #[serde(rename = "switches")]
    pub(super) event_series: BTreeMap<String, EventSeriesState>,
    #[serde(rename = "labels")]
    pub labels: Labels,
    /// The time and the value of the latest sample of the `online` stream. Only a device with an event series
    /// or an availability has that stream.
    #[serde(rename = "online")]
    pub(super) last_online_sample: Option<(Timestamp, bool)>,
    /// The hold timeout of `online` samples in milliseconds: the maximum over the device's states and
    /// availabilities.
    #[serde(rename = "online_hold")]
    pub(super) online_hold_timeout: u32,
    /// Whether `online_hold_timeout` has increased since the latest `online` sample.
    #[serde(skip)]
    pub(super) has_online_timeout_increased: bool,
    /// Whether the device has sent readings through a mapping that is not a fallback.
    #[serde(rename = "has_primary")]
    pub(super) has_primary_mapping: bool,
    /// The day of the device's last message, in days since the Unix epoch.
    #[serde(rename = "day")]
    pub last_seen_day: i64,
    /// The gateway's running time at the device's last message, in days. No clock jump affects it.
    #[serde(rename = "running_day", default)]
    pub last_seen_running_day: i64,
    /// The gateway's time at the last call of [`DeviceState::discard_future_times`].
    #[serde(skip)]
    last_checked_at: Option<Timestamp>,
}

impl DeviceState {
    pub fn series_count(&self) -> usize {
        self.streams.len() + self.event_series.len() + usize::from(self.last_online_sample.is_some())
    }

    /// The earliest off deadline of the device's event series.
    pub fn next_off_deadline(&self) -> Option<Timestamp> {
        self.event_series.values().filter_map(EventSeriesState::off_deadline).min()
    }

    /// Recomputes the off deadline of an open event after a restart, because deadlines are not stored.
    pub fn restore_off_deadline(&mut self, metric: &str, off_delay: DurationMs) {
        if let Some(series) = self.event_series.get_mut(metric) {
            series.off_delay = Some(off_delay);
        }
    }

    /// Forgets the times that were recorded before the clock jumped back, so that they do not make new readings
    /// look outdated. An event series does the same when it gets a state.
    pub fn discard_future_times(&mut self, server_time: ServerTime) {
        let last_checked_at = self.last_checked_at.replace(server_time.now);
        if last_checked_at.is_some_and(|checked_at| checked_at <= server_time.now) {
            return;
        }
        let stream_times = self
            .streams
            .values_mut()
            .flat_map(|stream| [&mut stream.last_assigned_time, &mut stream.last_device_time]);
        for time in stream_times.chain(self.last_online_sample.as_mut().map(|(time, _)| time)) {
            if server_time.is_in_future(*time) {
                *time = Timestamp::UNIX_EPOCH;
            }
        }
    }

    /// Forgets the series `metric`, unless a record after `deleted_at` is about to create it again.
    pub fn forget_series(&mut self, metric: &str, deleted_at: Timestamp) {
        if self
            .streams
            .get(metric)
            .is_some_and(|stream| stream.last_assigned_time.max(stream.last_device_time) <= deleted_at)
        {
            self.streams.remove(metric);
        }
        if self.event_series.get(metric).is_some_and(|series| series.last_update_time <= deleted_at) {
            self.event_series.remove(metric);
        }
        self.last_online_sample.take_if(|(time, _)| metric == ONLINE_METRIC && *time <= deleted_at);
    }

    /// The latest of the streams' device timestamps, the state times and the time of the `online` sample.
    pub(super) fn latest_time(&self) -> Timestamp {
        let stream_times = self.streams.values().map(|stream| stream.last_device_time);
        let state_times = self.event_series.values().map(EventSeriesState::last_state_time);
        stream_times
            .chain(state_times)
            .chain(self.last_online_sample.map(|(time, _)| time))
            .max()
            .unwrap_or(Timestamp::UNIX_EPOCH)
    }

    pub(super) fn is_offline(&self) -> bool {
        matches!(self.last_online_sample, Some((_, false)))
    }

    pub(super) fn raise_online_hold_timeout(&mut self, hold_timeout: u32) {
        self.has_online_timeout_increased |= hold_timeout > self.online_hold_timeout;
        self.online_hold_timeout = self.online_hold_timeout.max(hold_timeout);
    }
}
