//! The result of applying a mapping to a message.

use std::collections::BTreeSet;

use tidemill_core::{DurationMs, Labels, ONLINE_METRIC, TimeRange, Timestamp, reject::RejectCause};

use crate::mapping::HoldTimeout;

const MAX_CAUSES_PER_MESSAGE: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ReadingValue {
    Number(f64),
    State(bool),
    /// The device could not read its sensor.
    Unknown,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Reading {
    pub metric: String,
    pub unit: String,
    pub hold_timeout: Option<HoldTimeout>,
    /// The time after an on state at which the event closes without an off state.
    pub off_delay: Option<DurationMs>,
    pub value: ReadingValue,
    /// Identifies the value within its message, whatever the mapping: see [`encode_position`].
    pub position: u64,
}

/// Combines the index of a list element or a line, the index of a field within it, and the index of a bit within
/// that. The result is stored. Positions can be combined with `|`.
pub(crate) fn encode_position(element_index: usize, field_index: usize, bit_index: u32) -> u64 {
    (element_index as u64) << 26 | (field_index as u64) << 6 | u64::from(bit_index)
}

impl Reading {
    /// Returns the state if this is the device's own `online` field, as in a will.
    pub fn as_online_state(&self) -> Option<bool> {
        match self.value {
            ReadingValue::State(is_online) if self.metric == ONLINE_METRIC => Some(is_online),
            _ => None,
        }
    }
}

/// The content of an availability message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Availability {
    pub is_online: bool,
    /// The minimum time for which the device counts as online without another message.
    pub hold_timeout: Option<HoldTimeout>,
    /// See [`crate::mapping::AvailabilityMapping::known_devices_only`].
    pub known_devices_only: bool,
    /// See [`crate::mapping::AvailabilityMapping::is_delayed`].
    pub is_delayed: bool,
}

/// A timestamp that is unusable.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TimeError {
    pub text: String,
    pub reason: &'static str,
}

/// The readings and the availability of one device at one time.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct DeviceUpdate {
    pub site: String,
    /// `None` for an availability that applies to all devices of the site.
    pub device: Option<String>,
    pub labels: Labels,
    /// The device's timestamp. If it is `None`, the receive time is used.
    pub device_time: Option<Timestamp>,
    pub time_error: Option<TimeError>,
    /// See [`crate::mapping::Mapping::is_delayed`].
    pub is_delayed: bool,
    /// If this update confirmed that the device's clock is slow: the times that were recorded uncorrected until
    /// then, and their correction.
    pub late_correction: Option<(TimeRange, DurationMs)>,
    pub readings: Vec<Reading>,
    pub availability: Option<Availability>,
    /// See [`crate::mapping::Mapping::is_fallback`].
    pub is_fallback: bool,
}

impl DeviceUpdate {
    /// Sets either `device_time` or `time_error`, from the result of parsing `text`.
    pub fn set_time(&mut self, text: &str, time: Result<Timestamp, &'static str>) {
        self.device_time = time.ok();
        self.time_error = time.err().map(|reason| TimeError { text: text.to_owned(), reason });
    }
}

/// A message or a field that cannot be recorded.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rejection {
    /// The name of the series or the device, or empty if the whole message is rejected.
    pub series: String,
    /// The reason is part of the key under which rejections are stored and counted. It may quote the
    /// configuration, but no value that varies between messages.
    pub reason: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct MappingResult {
    pub updates: Vec<DeviceUpdate>,
    pub rejections: Vec<Rejection>,
    /// Why the receive time replaced the message's timestamp, if it did.
    pub timestamp_fallback_reason: Option<&'static str>,
    /// What was added to the message's timestamps for the skew of the device's clock.
    pub clock_correction: Option<DurationMs>,
    /// The series of each integer that was rounded to the nearest double.
    pub rounded_series: Vec<String>,
    /// The positions of the readings that were recorded, which a retry of the message must skip.
    pub recorded_positions: Vec<u64>,
}

impl MappingResult {
    /// Returns the distinct rejections.
    pub fn list_causes(&self) -> Vec<RejectCause> {
        let causes = self.rejections.iter().map(|rejection| (&rejection.series, &rejection.reason));
        let to_cause = |(series, reason): (&String, &String)| RejectCause {
            series: series.clone(),
            reason: reason.clone(),
        };
        BTreeSet::from_iter(causes).into_iter().take(MAX_CAUSES_PER_MESSAGE).map(to_cause).collect()
    }

    pub fn reject_message(&mut self, reason: impl Into<String>) {
        self.reject_series(String::new(), reason);
    }

    pub fn reject_series(&mut self, series: impl Into<String>, reason: impl Into<String>) {
        self.rejections.push(Rejection { series: series.into(), reason: reason.into() });
    }
}
