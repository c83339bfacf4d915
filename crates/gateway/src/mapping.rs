//! The schema of `[[mapping]]`, which the presets use too. Each `rename` is a public configuration key.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use jiff::tz::TimeZone;
use serde::Deserialize;
use tidemill_core::{DAY, DurationMs, HOUR, hold::MAX_HOLD_TIMEOUT};
use tidemill_parsers::{DurationError, TimeParseError, parse_hold_timeout, parse_time_zone};
use tidemill_service::config_error::WithKeyPath;

use crate::patterns::TopicPattern;

/// The time in milliseconds for which a value stays valid without a new reading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct HoldTimeout(pub u32);

impl HoldTimeout {
    /// The default for on/off states. It is long because most devices send a state only when it changes.
    pub const STATE_DEFAULT: HoldTimeout = HoldTimeout(DAY as u32);
    /// For a sensor that sends only changes. Like any timeout of over a day, it needs a confirmation.
    pub const CHANGE_ONLY: HoldTimeout = HoldTimeout(26 * HOUR as u32);
    /// For a device whose will reports when it goes offline.
    pub const MAX: HoldTimeout = HoldTimeout(MAX_HOLD_TIMEOUT);

    pub fn as_millis(self) -> u32 {
        self.0
    }
}

impl TryFrom<String> for HoldTimeout {
    type Error = DurationError;

    fn try_from(text: String) -> Result<HoldTimeout, DurationError> {
        parse_hold_timeout(&text).map(HoldTimeout)
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ConfiguredTimeZone(pub TimeZone);

impl TryFrom<String> for ConfiguredTimeZone {
    type Error = TimeParseError;

    fn try_from(name: String) -> Result<ConfiguredTimeZone, TimeParseError> {
        parse_time_zone(&name).map(ConfiguredTimeZone)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum PayloadFormat {
    /// A JSON object, an array of objects, or one bare value.
    #[default]
    #[serde(rename = "json")]
    Json,
    /// InfluxDB line protocol.
    #[serde(rename = "lines")]
    LineProtocol,
    /// A Home Assistant discovery message.
    #[serde(rename = "discovery")]
    Discovery,
}

/// What the comma means in a number such as `1,234`, which does not show it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub(crate) enum DecimalMark {
    /// The comma separates thousands.
    #[serde(rename = "point")]
    Point,
    #[serde(rename = "comma")]
    Comma,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Mapping {
    #[serde(rename = "topic")]
    pub topic: TopicPattern,
    #[serde(rename = "format", default)]
    pub format: PayloadFormat,
    /// The mapping applies only if each of these captures or fields matches one of its glob patterns.
    #[serde(rename = "when", default)]
    pub required_matches: BTreeMap<String, Vec<String>>,
    /// The mapping does not apply if any of these captures or fields matches one of its glob patterns.
    #[serde(rename = "unless", default)]
    pub excluded_matches: BTreeMap<String, Vec<String>>,
    #[serde(rename = "site")]
    pub site: Option<String>,
    #[serde(rename = "device")]
    pub device: Option<String>,
    #[serde(rename = "labels", default)]
    pub labels: BTreeMap<String, String>,
    #[serde(rename = "hold")]
    pub hold_timeout: Option<HoldTimeout>,
    #[serde(rename = "time")]
    pub time: Option<TimeMapping>,
    /// The messages have right timestamps but arrive with a constant delay, which otherwise means a slow clock.
    #[serde(rename = "delayed", default)]
    pub is_delayed: bool,
    #[serde(rename = "decimal")]
    pub decimal_mark: Option<DecimalMark>,
    /// If this is empty, every number and state in the payload is recorded.
    #[serde(rename = "fields", default)]
    pub fields: Vec<FieldMapping>,
    #[serde(rename = "availability")]
    pub availability: Option<AvailabilityMapping>,
    /// A fallback is ignored for a device that has used any other mapping, which would record the same
    /// readings.
    #[serde(rename = "fallback", default)]
    pub is_fallback: bool,
}

/// The location and the format of a payload's timestamp.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TimeMapping {
    #[serde(rename = "field")]
    pub path: String,
    /// A `strptime` format.
    #[serde(rename = "format")]
    pub format: Option<String>,
    #[serde(rename = "zone")]
    pub time_zone: Option<ConfiguredTimeZone>,
    /// The zone of a device whose owner has not set one.
    #[serde(rename = "factory_zone")]
    pub factory_time_zone: Option<ConfiguredTimeZone>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FieldMapping {
    #[serde(rename = "path")]
    pub path: String,
    #[serde(rename = "skip")]
    pub is_skipped: bool,
    #[serde(rename = "metric")]
    pub metric: Option<String>,
    #[serde(rename = "unit")]
    pub unit: Option<String>,
    #[serde(rename = "decimal")]
    pub decimal_mark: Option<DecimalMark>,
    #[serde(rename = "scale")]
    pub scale: Option<f64>,
    #[serde(rename = "offset")]
    pub offset: Option<f64>,
    /// The inclusive minimum and maximum, after `scale` and `offset` are applied.
    #[serde(rename = "valid")]
    pub valid_range: Option<[f64; 2]>,
    /// Makes the field an event series, for which 1 and 0 also mean on and off.
    #[serde(rename = "event")]
    pub is_event: bool,
    #[serde(rename = "on")]
    pub on_values: Vec<String>,
    #[serde(rename = "off")]
    pub off_values: Vec<String>,
    /// Makes the field a bit mask. Names one event series for each bit, starting at the least significant.
    #[serde(rename = "bits")]
    pub bit_metrics: Vec<String>,
    /// Replaces the payload, for a topic on which the message itself signals the state.
    #[serde(rename = "value")]
    pub constant_value: Option<String>,
    #[serde(rename = "hold")]
    pub hold_timeout: Option<HoldTimeout>,
    /// A value that is neither a number nor a state is ignored instead of rejected, as for a path with `**`.
    #[serde(skip)]
    pub ignores_text: bool,
    /// The field comes from a discovery message. As in Home Assistant, a placeholder such as `None` then
    /// means a failed read, which starts a gap.
    #[serde(skip)]
    pub is_discovered: bool,
    /// For a discovered sensor that sends no off state: the time after its last on state at which it is off.
    #[serde(skip)]
    pub off_delay: Option<DurationMs>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AvailabilityMapping {
    /// The path of the value, if the payload is JSON.
    #[serde(rename = "path")]
    pub path: String,
    #[serde(rename = "online")]
    pub online_values: Vec<String>,
    #[serde(rename = "offline")]
    pub offline_values: Vec<String>,
    /// The message applies to every device of the site, as that of a bridge does.
    #[serde(rename = "whole_site")]
    pub is_site_wide: bool,
    /// The message never creates a device, because the topic pattern is too generic to identify one.
    #[serde(rename = "known_only")]
    pub known_devices_only: bool,
    /// The offline message is sent long after the device was last seen, so open events are not extended to
    /// it.
    #[serde(rename = "delayed")]
    pub is_delayed: bool,
}

impl FieldMapping {
    /// Returns whether the path contains `**`, and so selects fields of unknown type.
    pub fn has_recursive_wildcard(&self) -> bool {
        self.path.contains("**")
    }

    fn validate(&self) -> anyhow::Result<()> {
        let path = &self.path;
        for (key, number) in [("scale", self.scale), ("offset", self.offset)] {
            if let Some(number) = number {
                ensure!(
                    number.is_finite(),
                    "the field {path:?} has {key} = {number}, but needs a finite number"
                );
            }
        }
        match self.valid_range {
            None => Ok(()),
            Some([minimum, maximum]) if minimum <= maximum => Ok(()),
            Some(range) => {
                Err(anyhow!("the field {path:?} has valid = {range:?}, but needs [minimum, maximum]"))
            }
        }
    }
}

impl Mapping {
    pub fn is_site_wide_availability(&self) -> bool {
        self.availability.as_ref().is_some_and(|availability| availability.is_site_wide)
    }

    pub fn validate(&self) -> anyhow::Result<()> {
        let has_capture = |name: &str| {
            self.topic.text.contains(&format!("{{{name}}}"))
                || self.topic.text.contains(&format!("{{{name}...}}"))
        };
        let needs_device = self.format == PayloadFormat::Json && !self.is_site_wide_availability();
        ensure!(
            self.site.is_some() || has_capture("site"),
            "the site is missing; set site, or capture {{site}} in topic"
        );
        ensure!(
            !needs_device || self.device.is_some() || has_capture("device"),
            "the device is missing; set device, or capture {{device}} in topic"
        );
        for (index, field) in self.fields.iter().enumerate() {
            field.validate().with_key_path(index).with_key_path("fields")?;
        }
        Ok(())
    }
}
