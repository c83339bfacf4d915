//! The site name and the `[devices.<uid>]` tables. By default, a series is named `<site>/<uid>/<metric>`.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, anyhow};
use tidemill_core::{DurationMs, SeriesName, validate_name_segment};
use tidemill_service::{
    PositiveDuration,
    config_error::{WithKeyPath, ensure_setting},
};
use tinkerforge::base58::Base58;

use crate::{
    bricklets::{BRICKLETS, BrickletSpec, ONLINE_METRIC, THERMOCOUPLE_TYPE_KEY, THERMOCOUPLE_TYPES},
    setting_keeper::SettingValues,
};

/// The upper limit of `period` and `debounce`. A constant value is sampled once a minute in any case.
const MAX_DURATION_MS: u128 = 60_000;

/// One `[devices.<uid>]` table. The field names are public configuration keys.
#[derive(Debug, Clone, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceSettings {
    /// Replaces the UID in series names.
    pub name: Option<String>,
    /// Maps default metric names to new ones, such as `touch_0 = "coffee_machine"`.
    #[serde(default)]
    pub metrics: BTreeMap<String, String>,
    /// The minimum interval between two callbacks.
    pub period: Option<PositiveDuration>,
    /// An off period that is shorter than this does not end an event.
    pub debounce: Option<PositiveDuration>,
    pub sensitivity: Option<u8>,
    /// The settings that the edge keeps on the bricklet, such as `wire_mode = 4`.
    #[serde(default)]
    pub settings: BTreeMap<String, SettingValue>,
}

#[derive(Debug, Clone, serde::Deserialize)]
#[serde(untagged, expecting = "a setting must be an integer, or the letter of a thermocouple type")]
pub enum SettingValue {
    Number(i64),
    Name(String),
}

impl SettingValue {
    /// Returns the number that the bricklet expects for the setting `key`, or `None` for an unknown name.
    fn to_number(&self, key: &str) -> Option<i64> {
        match self {
            SettingValue::Number(number) => Some(*number),
            SettingValue::Name(name) => (0..)
                .zip(THERMOCOUPLE_TYPES)
                .find(|(_, letter)| key == THERMOCOUPLE_TYPE_KEY && name.eq_ignore_ascii_case(letter))
                .map(|(number, _)| number),
        }
    }
}

#[derive(Debug, Clone)]
pub struct SiteConfig {
    site: String,
    devices: BTreeMap<String, DeviceSettings>,
}

impl SiteConfig {
    /// Validates `site` and `devices`, which is keyed by UID. No two metrics may map to the same series.
    pub fn new(site: &str, devices: BTreeMap<String, DeviceSettings>) -> anyhow::Result<SiteConfig> {
        validate_site(site)?;
        let mut used_names = HashSet::new();
        for (uid, settings) in &devices {
            validate_device(uid, settings, &mut used_names)
                .with_context(|| format!("[devices.{uid}]"))
                .with_key_path(uid)
                .with_key_path("devices")?;
        }
        Ok(SiteConfig { site: site.to_owned(), devices })
    }

    pub fn site(&self) -> &str {
        &self.site
    }

    pub(crate) fn get_device_name<'a>(&'a self, uid: &'a str) -> &'a str {
        self.devices.get(uid).and_then(|settings| settings.name.as_deref()).unwrap_or(uid)
    }

    pub(crate) fn get_callback_period_ms(&self, uid: &str) -> Option<u32> {
        Some(self.devices.get(uid)?.period?.0.as_millis() as u32)
    }

    pub(crate) fn get_debounce(&self, uid: &str) -> DurationMs {
        let debounce = self.devices.get(uid).and_then(|settings| settings.debounce);
        debounce.map_or(0, |debounce| debounce.0.as_millis() as DurationMs)
    }

    pub(crate) fn get_settings(&self, uid: &str) -> SettingValues {
        let Some(device) = self.devices.get(uid) else { return SettingValues::new() };
        let sensitivity = device.sensitivity.map(|value| ("sensitivity".to_owned(), value.into()));
        let settings =
            device.settings.iter().filter_map(|(key, value)| Some((key.clone(), value.to_number(key)?)));
        sensitivity.into_iter().chain(settings).collect()
    }

    /// Applies the configured device and metric names. `uid` must be valid Base58.
    pub(crate) fn build_series_name(&self, uid: &str, default_metric: &str) -> SeriesName {
        let device = self.get_device_name(uid);
        let renamed_metric = self.devices.get(uid).and_then(|settings| settings.metrics.get(default_metric));
        let metric = renamed_metric.map_or(default_metric, String::as_str);
        format!("{}/{device}/{metric}", self.site).parse().expect("every name segment has been validated")
    }
}

pub(crate) fn validate_site(site: &str) -> anyhow::Result<()> {
    validate_name_segment(site).with_context(|| format!("--site {site:?}"))
}

/// Validates one device, and adds its name to `used_names`.
fn validate_device<'a>(
    uid: &'a str,
    settings: &'a DeviceSettings,
    used_names: &mut HashSet<&'a str>,
) -> anyhow::Result<()> {
    uid.base58_to_u32().map_err(|error| anyhow!("{error}"))?;
    let name = settings.name.as_deref().unwrap_or(uid);
    validate_name_segment(name)
        .with_context(|| format!("invalid device name {name:?}"))
        .with_key_path("name")?;
    ensure_setting(
        used_names.insert(name),
        "name",
        format_args!("another device is already named {name:?}"),
    )?;
    for (key, duration) in [("period", settings.period), ("debounce", settings.debounce)] {
        let Some(PositiveDuration(duration)) = duration else { continue };
        let is_in_range = (1..=MAX_DURATION_MS).contains(&duration.as_millis());
        ensure_setting(is_in_range, key, format_args!("{key} must be from 1ms to 1m, but is {duration:?}"))?;
    }
    for (key, value) in &settings.settings {
        validate_setting(key, value).with_key_path("settings")?;
    }
    validate_metric_renames(&settings.metrics).with_key_path("metrics")
}

/// The device's type is unknown until it is enumerated, so it suffices that any type accepts `value`.
fn validate_setting(key: &str, value: &SettingValue) -> anyhow::Result<()> {
    let mut settings = BRICKLETS.iter().filter_map(|bricklet| bricklet.find_setting(key)).peekable();
    ensure_setting(settings.peek().is_some(), key, format_args!("no bricklet has a setting {key:?}"))?;
    let is_accepted =
        value.to_number(key).is_some_and(|number| settings.any(|setting| setting.range.contains(&number)));
    let text = match value {
        SettingValue::Number(number) => number.to_string(),
        SettingValue::Name(name) => format!("{name:?}"),
    };
    ensure_setting(is_accepted, key, format_args!("no bricklet accepts {key} = {text}"))
}

fn has_metric(bricklet: &BrickletSpec, name: &str) -> bool {
    name == ONLINE_METRIC.name || bricklet.metrics.iter().any(|metric| metric.name == name)
}

/// The device's type is unknown until it is enumerated, so a rename must be valid for every type with that metric.
fn validate_metric_renames(renames: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let online = ONLINE_METRIC.name;
    ensure_setting(
        !renames.contains_key(online),
        online,
        format_args!("the metric {online:?} cannot be renamed"),
    )?;
    let mut new_names = HashSet::new();
    for (metric, new_name) in renames {
        let mut bricklets = BRICKLETS.iter().filter(|bricklet| has_metric(bricklet, metric)).peekable();
        ensure_setting(
            bricklets.peek().is_some(),
            metric,
            format_args!("no bricklet has a metric {metric:?}"),
        )?;
        validate_name_segment(new_name)
            .with_context(|| format!("invalid metric name {new_name:?}"))
            .with_key_path(metric)?;
        let collides_with_default =
            !renames.contains_key(new_name) && bricklets.any(|bricklet| has_metric(bricklet, new_name));
        let is_unique = new_names.insert(new_name) && !collides_with_default;
        ensure_setting(is_unique, metric, format_args!("two metrics would be named {new_name:?}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Configures the device `uid` with the name `kitchen`. The error is the message of the root cause.
    fn create_config(uid: &str, renames: &[(&str, &str)]) -> Result<SiteConfig, String> {
        let metrics =
            renames.iter().map(|(metric, new_name)| (metric.to_string(), new_name.to_string())).collect();
        let settings =
            DeviceSettings { name: Some("kitchen".to_owned()), metrics, ..DeviceSettings::default() };
        SiteConfig::new("office", [(uid.to_owned(), settings)].into())
            .map_err(|error| error.root_cause().to_string())
    }

    #[test]
    fn configured_names_replace_the_defaults() {
        let config = create_config("jS5", &[("touch_0", "coffee_machine")]).unwrap();
        assert_eq!(config.build_series_name("jS5", "touch_0").as_str(), "office/kitchen/coffee_machine");
        assert_eq!(config.build_series_name("abc", "touch_0").as_str(), "office/abc/touch_0");
    }

    #[test]
    fn invalid_uids_and_metric_renames_are_rejected() {
        assert_eq!(create_config("0O", &[]).unwrap_err(), "UID contains an invalid character");
        assert_eq!(
            create_config("jS5", &[("touch_12", "x")]).unwrap_err(),
            "no bricklet has a metric \"touch_12\""
        );
        assert_eq!(
            create_config("jS5", &[("touch_0", "touch_1")]).unwrap_err(),
            "two metrics would be named \"touch_1\""
        );
    }

    #[test]
    fn configuration_keys_are_stable() {
        let json = r#"{"name":"a","metrics":{"motion":"b"},"period":"20ms","debounce":"1s","sensitivity":7,
            "settings":{"thermocouple_type":"J","wire_mode":4}}"#;
        let config =
            SiteConfig::new("lab", [("jS5".to_owned(), serde_json::from_str(json).unwrap())].into()).unwrap();
        assert_eq!(config.build_series_name("jS5", "motion").as_str(), "lab/a/b");
        assert_eq!(config.get_callback_period_ms("jS5"), Some(20));
        assert_eq!(config.get_debounce("jS5"), 1000);
        let expected = [("sensitivity", 7), ("thermocouple_type", 2), ("wire_mode", 4)];
        assert_eq!(config.get_settings("jS5"), expected.map(|(key, value)| (key.to_owned(), value)).into());
    }

    #[test]
    fn setting_that_no_bricklet_accepts_is_rejected() {
        let get_error = |key, value| validate_setting(key, &value).unwrap_err().root_cause().to_string();
        assert_eq!(get_error("wires", SettingValue::Number(4)), "no bricklet has a setting \"wires\"");
        assert_eq!(get_error("wire_mode", SettingValue::Number(5)), "no bricklet accepts wire_mode = 5");
    }
}
