//! The configuration sections `[gateway]` and `[[mapping]]`. Each `rename` is a public configuration key.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use tidemill_runtime::files::write_private_file;
use tidemill_service::{config::ConfigFile, config_error::WithKeyPath};

use crate::mapping::{ConfiguredTimeZone, DecimalMark, FieldMapping, HoldTimeout, Mapping};

/// The presets of `presets.toml`, in the order in which they are matched.
const PRESET_NAMES: [&str; 8] =
    ["tidemill", "zigbee", "tasmota", "homeassistant", "tinkerforge", "telegraf", "hotel", "shelly"];

/// The file beside the outbox that holds the configuration sections of the gateway's latest start.
const SAVED_SECTIONS_FILE: &str = "settings.toml";

const DEFAULT_SERIES_PER_DEVICE: usize = 250;
const DEFAULT_SERIES_PER_SITE: usize = 125_000;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SeriesLimits {
    pub per_device: usize,
    pub per_site: usize,
}

impl SeriesLimits {
    /// The limit for all sites together.
    pub fn total(self) -> usize {
        self.per_site.saturating_mul(4)
    }
}

/// The validated configuration of a gateway.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The user's mappings, followed by those of the enabled presets.
    pub(crate) mappings: Vec<Mapping>,
    pub(crate) series_limits: SeriesLimits,
    pub(crate) outbox_path: PathBuf,
    /// The sections `[gateway]` and `[[mapping]]` of the configuration file, if there is one.
    sections: Option<toml::Table>,
}

#[derive(Default, Deserialize)]
struct ConfigSections {
    #[serde(rename = "gateway", default)]
    gateway: GatewaySection,
    #[serde(rename = "mapping", default)]
    mappings: Vec<Mapping>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GatewaySection {
    #[serde(rename = "timezone")]
    time_zone: Option<ConfiguredTimeZone>,
    #[serde(rename = "series_per_device")]
    max_series_per_device: Option<usize>,
    #[serde(rename = "series_per_site")]
    max_series_per_site: Option<usize>,
    #[serde(rename = "presets")]
    preset_overrides: BTreeMap<String, PresetOverrides>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PresetOverrides {
    #[serde(rename = "enabled")]
    is_enabled: Option<bool>,
    #[serde(rename = "site")]
    site: Option<String>,
    #[serde(rename = "hold")]
    hold_timeout: Option<HoldTimeout>,
    #[serde(rename = "timezone")]
    time_zone: Option<ConfiguredTimeZone>,
    #[serde(rename = "decimal")]
    decimal_mark: Option<DecimalMark>,
    #[serde(rename = "delayed")]
    is_delayed: bool,
    #[serde(rename = "prefix")]
    topic_prefix: Option<String>,
}

impl Settings {
    pub fn read(config_file: &ConfigFile) -> anyhow::Result<Settings> {
        let sections = config_file.parse_sections()?.unwrap_or_default();
        let outbox_path = config_file.resolve_data_dir()?.join("gateway/outbox.sqlite");
        let settings = Settings::from_sections(sections, outbox_path)
            .map_err(|error| config_file.add_error_location(error))?;
        let mut sections: Option<toml::Table> = config_file.parse_sections()?;
        if let Some(table) = &mut sections {
            table.retain(|key, _| key == "gateway" || key == "mapping");
        }
        Ok(Settings { sections, ..settings })
    }

    /// Returns the settings for a retry: those of `config_file` if it has any for the gateway, and otherwise those
    /// that the gateway of this data directory last started with. Returns `None` if there is neither file, because
    /// the presets might then accept what the gateway's own mappings reject.
    pub fn read_for_retry(config_file: &ConfigFile) -> anyhow::Result<Option<Settings>> {
        let settings = Settings::read(config_file)?;
        if settings.sections.as_ref().is_some_and(|sections| !sections.is_empty()) {
            return Ok(Some(settings));
        }
        let path = settings.outbox_path.with_file_name(SAVED_SECTIONS_FILE);
        let saved_settings = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(settings.sections.is_some().then_some(settings));
            }
            result => result.map_err(Into::into).and_then(|text| Settings::parse(&text)),
        };
        saved_settings.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Saves the sections for [`Settings::read_for_retry`]. After a failure, no outdated ones remain.
    pub(crate) fn save_for_retry(&self) -> anyhow::Result<()> {
        let path = self.outbox_path.with_file_name(SAVED_SECTIONS_FILE);
        let text = toml::to_string(&self.sections.clone().unwrap_or_default())?;
        if fs::read_to_string(&path).is_ok_and(|saved_text| saved_text == text) {
            return Ok(());
        }
        write_private_file(&path, &text).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Parses the text of a configuration file. The result has no outbox path, so it serves only for a dry
    /// run.
    pub fn parse(text: &str) -> anyhow::Result<Settings> {
        Settings::from_sections(toml::from_str(text)?, PathBuf::new())
    }

    fn from_sections(sections: ConfigSections, outbox_path: PathBuf) -> anyhow::Result<Settings> {
        let ConfigSections { gateway, mut mappings } = sections;
        mappings.extend(load_presets(gateway.preset_overrides)?);
        for (index, mapping) in mappings.iter_mut().enumerate() {
            mapping
                .validate()
                .with_context(|| format!("[[mapping]] for {:?}", mapping.topic.text))
                .with_key_path(index)
                .with_key_path("mapping")?;
            if let Some(time) = &mut mapping.time {
                time.time_zone = time.time_zone.take().or(gateway.time_zone.clone());
            }
        }
        let series_limits = SeriesLimits {
            per_device: gateway.max_series_per_device.unwrap_or(DEFAULT_SERIES_PER_DEVICE),
            per_site: gateway.max_series_per_site.unwrap_or(DEFAULT_SERIES_PER_SITE),
        };
        Ok(Settings { mappings, series_limits, outbox_path, sections: None })
    }
}

/// Returns the mappings of the enabled presets, with the user's overrides applied.
fn load_presets(mut overrides_by_preset: BTreeMap<String, PresetOverrides>) -> anyhow::Result<Vec<Mapping>> {
    let mut tables_by_preset: BTreeMap<String, Vec<toml::Table>> =
        toml::from_str(include_str!("presets.toml"))?;
    let mut mappings = Vec::new();
    for name in PRESET_NAMES {
        let overrides = overrides_by_preset.remove(name).unwrap_or_default();
        let Some(tables) = tables_by_preset.remove(name).filter(|_| overrides.is_enabled != Some(false))
        else {
            continue;
        };
        let mut preset = parse_preset(tables)?;
        if let Some(prefix) = &overrides.topic_prefix {
            preset = add_prefixed_mappings(name, preset, prefix)
                .with_key_path("prefix")
                .with_key_path(name)
                .with_key_path("presets")
                .with_key_path("gateway")?;
        }
        for mut mapping in preset {
            mapping.site = overrides.site.clone().or(mapping.site);
            mapping.hold_timeout = overrides.hold_timeout.or(mapping.hold_timeout);
            mapping.decimal_mark = overrides.decimal_mark.or(mapping.decimal_mark);
            mapping.is_delayed |= overrides.is_delayed;
            if let Some(time) = &mut mapping.time {
                time.time_zone = overrides.time_zone.clone().or(time.time_zone.take());
            }
            mappings.push(mapping);
        }
    }
    if let Some(unknown_name) = overrides_by_preset.keys().next() {
        let error =
            anyhow!("there is no preset {unknown_name:?}; the presets are {}", PRESET_NAMES.join(", "));
        return Err(error).with_key_path(unknown_name).with_key_path("presets").with_key_path("gateway");
    }
    Ok(mappings)
}

/// Deserializes a preset's mappings, and expands `same_fields_under`, a key that only presets may use.
fn parse_preset(tables: Vec<toml::Table>) -> anyhow::Result<Vec<Mapping>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for mut table in tables {
        let parent_path = table.remove("same_fields_under");
        let mut mapping: Mapping = table.try_into()?;
        if let (Some(toml::Value::String(parent_path)), Some(previous)) = (parent_path, mappings.last()) {
            let nest_field = |field: &FieldMapping| FieldMapping {
                path: format!("{parent_path}.{}", field.path),
                ..field.clone()
            };
            mapping.fields = previous.fields.iter().map(nest_field).collect();
        }
        mappings.push(mapping);
    }
    Ok(mappings)
}

/// For each mapping whose topic starts with `{device}`, adds a copy that matches devices at any depth below
/// `prefix`.
///
/// Matching at any depth needs a prefix, because on an external broker it would otherwise require subscribing
/// to `#`.
fn add_prefixed_mappings(
    preset_name: &str,
    preset: Vec<Mapping>,
    prefix: &str,
) -> anyhow::Result<Vec<Mapping>> {
    let mut copies = Vec::new();
    for mapping in &preset {
        if let Some(suffix) = mapping.topic.text.strip_prefix("{device}/") {
            let topic = format!("{}/{{device...}}/{suffix}", prefix.trim_end_matches('/'));
            copies.push(Mapping { topic: topic.try_into().map_err(anyhow::Error::msg)?, ..mapping.clone() });
        }
    }
    ensure!(!copies.is_empty(), "the preset {preset_name:?} does not support prefix");
    // The copies for readings go first: with the prefix `shellies`, the mappings of first-generation Shelly
    // devices would otherwise match their topics. The copies for availability go last, because the
    // first-generation mapping excludes the models that sleep.
    let (availability_copies, reading_copies) =
        copies.into_iter().partition(|mapping| mapping.availability.is_some());
    Ok([reading_copies, preset, availability_copies].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_public_configuration_key_is_accepted() {
        let settings = Settings::parse(
            r#"
            [gateway]
            timezone = "UTC"
            series_per_device = 3
            series_per_site = 7
            presets.shelly = { enabled = true, site = "plant", hold = "1h", timezone = "UTC", prefix = "home" }

            [[mapping]]
            topic = "a/{device}"
            format = "json"
            when = { kind = ["x*"] }
            unless = { kind = ["xy"] }
            site = "a"
            device = "{device}"
            labels = { floor = "1" }
            hold = "15s"
            time = { field = "t", format = "%F %T", zone = "Europe/Berlin", factory_zone = "+08:00" }
            delayed = true
            decimal = "comma"
            fallback = true
            fields = [
              { path = "a", skip = false, metric = "m", unit = "W", scale = 2.0, offset = 1.0, valid = [0, 9] },
              { event = true, on = ["up"], off = ["down"], bits = ["low"], value = "up", hold = "1d" },
            ]

            [mapping.availability]
            path = "state"
            online = ["up"]
            offline = ["down"]
            whole_site = true
            known_only = true
            delayed = true

            [[mapping]]
            topic = "b/{site}"
            format = "lines"

            [[mapping]]
            topic = "c/{site}"
            format = "discovery"
            "#,
        )
        .unwrap();
        assert_eq!(settings.series_limits.per_device, 3);
        assert_eq!(settings.series_limits.per_site, 7);
        assert_eq!(settings.mappings[0].hold_timeout, Some(HoldTimeout(15_000)));
        assert_eq!(settings.mappings.last().unwrap().site.as_deref(), Some("plant"));
    }
}
