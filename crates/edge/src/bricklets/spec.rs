//! The description of one bricklet type.

use std::time::Duration;

use tinkerforge::ip_connection::IpConnection;

use super::settings::{Setting, SettingGroup};
use crate::channel::Channel;

pub struct BrickletSpec {
    /// Tinkerforge's device identifier.
    pub identifier: u16,
    pub name: &'static str,
    /// In the order in which the measurement channels return their values.
    pub metrics: &'static [Metric],
    /// The minimum interval between two callbacks, unless the device's `period` key overrides it.
    pub(crate) default_period_ms: u32,
    /// How long the values are invalid after the sensor is powered on.
    pub(crate) warm_up_duration: Duration,
    /// The index of a metric, and a raw value that it has only before the bricklet's first measurement.
    pub(crate) unmeasured_value: Option<(usize, i64)>,
    pub(crate) setting_groups: &'static [SettingGroup],
    /// Takes the UID.
    pub(crate) open_channels: fn(&str, &IpConnection) -> BrickletChannels,
}

impl BrickletSpec {
    pub(super) const fn with_unmeasured_value(self, metric_index: usize, raw_value: i64) -> BrickletSpec {
        BrickletSpec { unmeasured_value: Some((metric_index, raw_value)), ..self }
    }

    pub(crate) fn find_setting(&self, key: &str) -> Option<&'static Setting> {
        self.setting_groups.iter().flat_map(|group| group.settings).find(|setting| setting.key == key)
    }
}

pub(crate) struct BrickletChannels {
    pub measurements: Vec<Channel>,
    /// Returns `[min, max]` of the raw values that are currently valid. Without this channel, all values are.
    pub valid_range: Option<Channel>,
}

pub struct Metric {
    pub name: &'static str,
    pub kind: MetricKind,
}

pub enum MetricKind {
    /// The value in `unit` is the raw integer divided by `divisor`.
    Stream { unit: &'static str, divisor: f64 },
    /// An event is open while the raw integer is not 0.
    Event,
}

impl Metric {
    pub(super) const fn stream(name: &'static str, unit: &'static str, divisor: f64) -> Metric {
        Metric { name, kind: MetricKind::Stream { unit, divisor } }
    }

    pub(super) const fn event(name: &'static str) -> Metric {
        Metric { name, kind: MetricKind::Event }
    }
}

/// Every device has this metric, which distinguishes a period without events from a period without data.
pub(crate) const ONLINE_METRIC: Metric = Metric::stream(tidemill_core::ONLINE_METRIC, "", 1.0);
