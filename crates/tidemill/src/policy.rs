//! Builds the series policy from the configuration's `[[series]]` rules and its `labels_file`.

use std::{fs, path::Path, time::UNIX_EPOCH};

use serde::Deserialize;
use tidemill_admin::PolicyFile;
use tidemill_core::Timestamp;
use tidemill_import_export::read_labels;
use tidemill_policy::{InvalidRule, Policy, Rule};
use tidemill_service::{config::ConfigFile, config_error::WithKeyPath};

#[derive(Deserialize)]
struct PolicySections {
    #[serde(default, rename = "series")]
    rules: Vec<Rule>,
}

/// Returns `None` if no configuration file was specified.
pub fn read_policy(config: &ConfigFile) -> anyhow::Result<Option<PolicyFile>> {
    let Some(PolicySections { rules }) = config.parse_sections()? else { return Ok(None) };
    let policy = build_policy(rules, config).map_err(|error| config.add_error_location(error))?;
    let labels_path = config.labels_file.as_ref().map(|path| config.resolve_relative_path(path));
    let modified_at =
        config.get_path().into_iter().chain(labels_path.as_deref()).map(read_modification_time).max();
    Ok(Some(PolicyFile { policy, modified_at: modified_at.unwrap_or(Timestamp::MAX) }))
}

/// A file without a modification time counts as new.
fn read_modification_time(path: &Path) -> Timestamp {
    let modified_at = fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let since_epoch = modified_at.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_epoch.map_or(Timestamp::MAX, |duration| Timestamp::from_millis(duration.as_millis() as i64))
}

fn build_policy(rules: Vec<Rule>, config: &ConfigFile) -> anyhow::Result<Policy> {
    let labels = config.labels_file.as_ref().map(|path| read_labels(&config.resolve_relative_path(path)));
    let labels = labels.transpose().with_key_path("labels_file")?;
    Policy::new(rules, labels.unwrap_or_default()).or_else(|InvalidRule { index, key, message }| {
        Err(anyhow::Error::msg(message)).with_key_path(key).with_key_path(index).with_key_path("series")
    })
}
