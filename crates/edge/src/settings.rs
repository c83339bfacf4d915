//! The edge's flags and configuration keys, which `tidemill` and `tidemill-edge` share.

use std::{collections::BTreeMap, io::Write, path::PathBuf, time::Duration};

use anyhow::Context;
use serde::Deserialize;
use tidemill_bus::OutboxLimit;
use tidemill_core::validate_name_segment;
use tidemill_runtime::run_blocking;
use tidemill_service::{PositiveDuration, config::ConfigFile};

use crate::{
    connection::BrickdAddress,
    discovery::{self, EnabledKeys},
    site_config::{DeviceSettings, SiteConfig, validate_site},
};

/// Holds about half a year of a small office's readings.
pub const DEFAULT_OUTBOX_LIMIT: OutboxLimit = OutboxLimit::Bytes(4_000_000_000);
const DEFAULT_BRICKD_HOST: &str = "localhost";
const DEFAULT_SITE: &str = "office";
const DEFAULT_FLUSH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct EdgeArgs {
    /// A Brick Daemon to record from; repeat the flag for several [default for edge: localhost:4223]
    // Not parsed by clap, whose errors would print an invalid address including its secret.
    #[arg(
        long = "brickd",
        env = "TIDEMILL_BRICKD",
        value_name = "[SECRET@]HOST:PORT",
        value_delimiter = ',',
        hide_env_values = true
    )]
    brickd: Vec<String>,

    /// The first segment of every series name [default: office]
    #[arg(long = "site", env = "TIDEMILL_SITE", value_name = "NAME")]
    site: Option<String>,

    /// This edge's name in MQTT topics [default: its broker user name, or else edge- and part of its outbox ID]
    #[arg(long = "source", env = "TIDEMILL_SOURCE", value_name = "NAME")]
    source: Option<String>,

    /// The interval between commits to the outbox [default: 1s]
    #[arg(long = "flush-interval", env = "TIDEMILL_FLUSH_INTERVAL", value_name = "TIME")]
    flush_interval: Option<PositiveDuration>,

    /// The size above which the outbox drops its oldest readings, such as 500MB or "100000 readings" [default: 4GB]
    #[arg(long = "outbox-limit", env = "TIDEMILL_OUTBOX_LIMIT", value_name = "SIZE")]
    outbox_limit: Option<OutboxLimit>,
}

/// The configuration keys that only the edge reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EdgeSections {
    brickd: Option<BrickdAddresses>,
    /// The settings of each bricklet, by UID.
    devices: BTreeMap<String, DeviceSettings>,
    #[serde(alias = "outbox-limit")]
    outbox_limit: Option<OutboxLimit>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "brickd must be an address or a list of addresses")]
enum BrickdAddresses {
    Single(String),
    List(Vec<String>),
}

/// The validated result of merging the flags, the configuration file and the defaults.
pub struct EdgeSettings {
    pub brickd_addresses: Vec<BrickdAddress>,
    pub site_config: SiteConfig,
    /// `None` selects the broker user name, or else a name derived from the outbox ID.
    pub source_name: Option<String>,
    pub flush_interval: Duration,
    pub outbox_path: PathBuf,
    pub outbox_limit: OutboxLimit,
}

fn has_brickd_key(config: &ConfigFile) -> anyhow::Result<bool> {
    Ok(config.parse_sections::<EdgeSections>()?.is_some_and(|sections| sections.brickd.is_some()))
}

impl EdgeArgs {
    /// Returns `None` unless a flag or the configuration file specifies a brickd.
    pub fn resolve_optional(self, config: &ConfigFile) -> anyhow::Result<Option<EdgeSettings>> {
        let has_brickd = !self.brickd.is_empty() || has_brickd_key(config)?;
        has_brickd.then(|| self.resolve(config)).transpose()
    }

    /// Prints the attached bricklets to standard output, as a configuration file.
    pub async fn discover_devices(self, config: &ConfigFile) -> anyhow::Result<()> {
        let keys = EnabledKeys {
            site: self.site.is_some() && config.site.is_none(),
            brickd: !has_brickd_key(config)?,
        };
        let settings = self.resolve(config)?;
        let toml_text = run_blocking(move || {
            discovery::generate_config(&settings.brickd_addresses, &settings.site_config, keys)
        })
        .await?;
        Ok(std::io::stdout().write_all(toml_text.as_bytes())?)
    }

    pub fn resolve(self, config: &ConfigFile) -> anyhow::Result<EdgeSettings> {
        let sections: EdgeSections = config.parse_sections()?.unwrap_or_default();

        let has_source_flag = self.source.is_some();
        let source_name = self.source.or(config.source.clone());
        if let Some(name) = &source_name {
            let result = validate_name_segment(name).with_context(|| format!("--source {name:?}"));
            config.add_setting_location("source", has_source_flag, result)?;
        }

        let site = self.site.as_deref().or(config.site.as_deref()).unwrap_or(DEFAULT_SITE);
        config.add_setting_location("site", self.site.is_some(), validate_site(site))?;

        let has_brickd_flag = !self.brickd.is_empty();
        let address_texts = match sections.brickd {
            _ if has_brickd_flag => self.brickd,
            Some(BrickdAddresses::Single(address)) => vec![address],
            Some(BrickdAddresses::List(addresses)) if !addresses.is_empty() => addresses,
            _ => vec![DEFAULT_BRICKD_HOST.to_owned()],
        };
        let brickd_addresses = address_texts
            .iter()
            .map(|text| text.parse().map_err(anyhow::Error::msg))
            .collect::<Result<_, _>>()
            .context("--brickd");

        Ok(EdgeSettings {
            brickd_addresses: config.add_setting_location("brickd", has_brickd_flag, brickd_addresses)?,
            site_config: SiteConfig::new(site, sections.devices)
                .map_err(|error| config.add_error_location(error))?,
            source_name,
            flush_interval: self
                .flush_interval
                .or(config.flush_interval)
                .map_or(DEFAULT_FLUSH_INTERVAL, |interval| interval.0),
            outbox_path: config.resolve_data_dir()?.join("edge/outbox.sqlite"),
            outbox_limit: self.outbox_limit.or(sections.outbox_limit).unwrap_or(DEFAULT_OUTBOX_LIMIT),
        })
    }
}
