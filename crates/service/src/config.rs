//! The configuration file. A flag takes precedence over its `TIDEMILL_…` variable, and that over the file.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::config_error::{WithKeyPath, find_error_offset};
use crate::duration::PositiveDuration;

/// The keys of the `[health]` table: the services whose HTTP server has only the telemetry routes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServiceKind {
    Broker,
    Edge,
    Gateway,
    #[serde(alias = "stream-writer")]
    StreamWriter,
    #[serde(alias = "bucket-writer")]
    BucketWriter,
    Sim,
}

/// The top-level keys, which are public. All commands share one file, and each uses the keys that apply to it.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigFile {
    #[serde(alias = "data-dir")]
    pub data_dir: Option<PathBuf>,
    pub store: Option<String>,
    #[serde(alias = "store-file")]
    pub store_file: Option<PathBuf>,
    #[serde(alias = "mqtt-listen")]
    pub mqtt_listen: Option<SocketAddr>,
    #[serde(alias = "http-listen")]
    pub http_listen: Option<SocketAddr>,
    #[serde(alias = "mqtts-listen")]
    pub mqtts_listen: Option<SocketAddr>,
    #[serde(alias = "https-listen")]
    pub https_listen: Option<SocketAddr>,
    /// The listen address of the telemetry routes of each service other than the API.
    #[serde(default)]
    pub health: BTreeMap<ServiceKind, SocketAddr>,
    #[serde(default, alias = "published-on-loopback")]
    pub published_on_loopback: bool,
    #[serde(alias = "security-dir")]
    pub security_dir: Option<PathBuf>,
    pub api: Option<String>,
    #[serde(alias = "api-file")]
    pub api_file: Option<PathBuf>,
    pub broker: Option<String>,
    #[serde(alias = "broker-file")]
    pub broker_file: Option<PathBuf>,
    /// The trusted root certificates, as PEM.
    pub ca: Option<String>,
    #[serde(alias = "ca-file")]
    pub ca_file: Option<PathBuf>,
    pub site: Option<String>,
    pub source: Option<String>,
    #[serde(alias = "flush-interval")]
    pub flush_interval: Option<PositiveDuration>,
    #[serde(rename = "fold_interval", alias = "fold-interval")]
    pub compaction_interval: Option<PositiveDuration>,
    #[serde(alias = "bucket-size")]
    pub bucket_size: Option<u16>,
    #[serde(alias = "labels-file")]
    pub labels_file: Option<PathBuf>,
    #[serde(alias = "query-memory")]
    pub query_memory: Option<String>,
    #[serde(alias = "query-timeout")]
    pub query_timeout: Option<PositiveDuration>,

    // Other crates read these keys with `parse_sections`. They are declared so that they are not unknown fields.
    #[serde(default, rename = "series")]
    _series: IgnoredAny,
    #[serde(default, rename = "brickd")]
    _brickd: IgnoredAny,
    #[serde(default, rename = "devices")]
    _devices: IgnoredAny,
    #[serde(default, rename = "outbox_limit", alias = "outbox-limit")]
    _outbox_limit: IgnoredAny,
    #[serde(default, rename = "gateway")]
    _gateway: IgnoredAny,
    #[serde(default, rename = "mapping")]
    _mapping: IgnoredAny,
    #[serde(default, rename = "alert")]
    _alert: IgnoredAny,
    #[serde(default, rename = "report")]
    _report: IgnoredAny,
    #[serde(default, rename = "notify")]
    _notify: IgnoredAny,

    /// `None` if the command has no `--config`.
    #[serde(skip)]
    toml_file: Option<TomlFile>,
}

#[derive(Clone)]
struct TomlFile {
    path: PathBuf,
    text: String,
}

impl TomlFile {
    /// Returns `<path>, line <number>`.
    fn format_location(&self, byte_offset: usize) -> String {
        let line_number = self.text.bytes().take(byte_offset).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}, line {line_number}", self.path.display())
    }

    fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        // The parser's full message quotes the source line, which may contain a password.
        toml::from_str(&self.text).map_err(|error| {
            let byte_offset = error.span().map_or(0, |span| span.start);
            anyhow!("{}: {}", self.format_location(byte_offset), error.message())
        })
    }
}

impl ConfigFile {
    fn from_file(path: &Path) -> anyhow::Result<ConfigFile> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        ConfigFile::from_toml(TomlFile { path: path.to_owned(), text })
    }

    fn from_toml(toml_file: TomlFile) -> anyhow::Result<ConfigFile> {
        let mut config: ConfigFile = toml_file.parse()?;
        let base_directory = toml_file.path.with_file_name("");
        let ConfigFile { data_dir, security_dir, store_file, broker_file, api_file, ca_file, .. } =
            &mut config;
        for path in [data_dir, security_dir, store_file, broker_file, api_file, ca_file].into_iter().flatten()
        {
            *path = base_directory.join(&path);
        }
        Ok(ConfigFile { toml_file: Some(toml_file), ..config })
    }

    /// Parses the file again as `T`, which must ignore unknown keys. Returns `None` if there is no file.
    pub fn parse_sections<T: DeserializeOwned>(&self) -> anyhow::Result<Option<T>> {
        self.toml_file.as_ref().map(TomlFile::parse).transpose()
    }

    /// Prefixes `error` with the file name and line number, if the file contains its [key path](WithKeyPath).
    pub fn add_error_location(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(toml_file) = &self.toml_file else { return error };
        let Some(byte_offset) = find_error_offset(&error, &toml_file.text) else { return error };
        error.context(toml_file.format_location(byte_offset))
    }

    /// Prefixes the error in `result` with the location of the top-level `key`, unless the value `is_from_flag`.
    pub fn add_setting_location<T>(
        &self,
        key: &str,
        is_from_flag: bool,
        result: anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if is_from_flag {
            result
        } else {
            result.with_key_path(key).map_err(|error| self.add_error_location(error))
        }
    }

    /// Returns `None` if the command has no `--config`.
    pub fn get_path(&self) -> Option<&Path> {
        self.toml_file.as_ref().map(|toml_file| toml_file.path.as_path())
    }

    /// Resolves `path` against the directory of the configuration file.
    pub fn resolve_relative_path(&self, path: &Path) -> PathBuf {
        let base_directory = self.toml_file.as_ref().and_then(|toml_file| toml_file.path.parent());
        base_directory.unwrap_or(Path::new("")).join(path)
    }

    pub fn resolve_data_dir(&self) -> anyhow::Result<PathBuf> {
        self.resolve_data_dir_or("tidemill")
    }

    /// Returns `data_dir` if it is set, and otherwise `default_name` in the user's local data directory.
    pub fn resolve_data_dir_or(&self, default_name: &str) -> anyhow::Result<PathBuf> {
        self.data_dir
            .clone()
            .or_else(|| Some(dirs::data_local_dir()?.join(default_name)))
            .context("the current user has no data directory; specify one with --data-dir")
    }
}

#[derive(clap::Args)]
pub struct CommonArgs {
    /// A TOML configuration file, whose keys are named like the flags
    #[arg(long = "config", env = "TIDEMILL_CONFIG", value_name = "FILE", global = true, display_order = 90)]
    config: Option<PathBuf>,

    /// The directory of the outbox and the embedded store [default: the user's data directory]
    #[arg(
        long = "data-dir",
        env = "TIDEMILL_DATA_DIR",
        value_name = "DIR",
        global = true,
        display_order = 91
    )]
    data_dir: Option<PathBuf>,
}

impl CommonArgs {
    /// Reads the file of `--config`, if any, and applies `--data-dir` to it.
    pub fn load_config(self) -> anyhow::Result<ConfigFile> {
        let config = self.config.as_deref().map(ConfigFile::from_file).transpose()?.unwrap_or_default();
        Ok(ConfigFile { data_dir: self.data_dir.or(config.data_dir), ..config })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config_error::ensure_setting;

    fn parse_config(text: &str) -> anyhow::Result<ConfigFile> {
        ConfigFile::from_toml(TomlFile { path: "etc/tidemill.toml".into(), text: text.to_owned() })
    }

    #[test]
    fn every_public_key_is_accepted_with_underscores_and_hyphens() {
        let address = "'127.0.0.1:1'";
        for (keys, value) in [
            ("data_dir security_dir store_file api_file broker_file ca_file labels_file", "'path'"),
            ("store api broker ca site source brickd outbox_limit", "'text'"),
            ("mqtt_listen mqtts_listen http_listen https_listen", address),
            ("health.broker health.edge health.gateway health.sim", address),
            ("health.stream_writer health.bucket_writer", address),
            ("flush_interval fold_interval", "'2s'"),
            ("bucket_size", "10"),
            ("published_on_loopback", "true"),
            ("series devices gateway mapping alert report notify", "{}"),
        ] {
            for key in keys.split(' ').flat_map(|key| [key.to_owned(), key.replace('_', "-")]) {
                assert!(parse_config(&format!("{key} = {value}")).is_ok(), "{key}");
            }
        }
    }

    #[test]
    fn relative_paths_are_resolved_against_the_directory_of_the_file() {
        let config = parse_config("data_dir = 'data'\nca_file = '/ca.pem'").unwrap();
        assert_eq!(config.data_dir.unwrap(), Path::new("etc/data"));
        assert_eq!(config.ca_file.unwrap(), Path::new("/ca.pem"));
    }

    #[test]
    fn parse_error_has_the_line_number_but_not_the_line() {
        let error = parse_config("\nbrokr = 'mqtt://me:hunter2@host'").err().unwrap().to_string();
        assert!(error.starts_with("etc/tidemill.toml, line 2: unknown field `brokr`"), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn validation_error_has_the_line_number_of_its_key_path() {
        let config = parse_config("[[alert]]\nabove = 1\n[[alert]]\nname = 'b'\nabove = 2").unwrap();
        let result = ensure_setting(false, "above", "out of range").with_key_path(1).with_key_path("alert");
        let error = config.add_error_location(result.unwrap_err());
        assert_eq!(format!("{error:#}"), "etc/tidemill.toml, line 5: out of range");
    }
}
