//! Reads secrets that are given either inline or as the path of a file.

use std::{env, fs, path::PathBuf};

use anyhow::Context;

/// Returns `value` if it is set, and otherwise the content of `path` without a byte order mark or surrounding
/// whitespace.
pub fn read_secret(value: &Option<String>, path: &Option<PathBuf>) -> anyhow::Result<Option<String>> {
    let (None, Some(path)) = (value, path) else { return Ok(value.clone()) };
    let content = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some(content.trim_start_matches('\u{feff}').trim().to_owned()))
}

/// Like [`read_secret`], for two flags that default to the environment variables `<variable>` and
/// `<variable>_FILE`. Either flag takes precedence over both variables.
pub fn read_secret_from_flags(
    variable: &str,
    value: &Option<String>,
    path: &Option<PathBuf>,
) -> anyhow::Result<Option<String>> {
    let is_path_from_flag =
        path.is_some() && *path != env::var_os(format!("{variable}_FILE")).map(PathBuf::from);
    let is_value_from_environment = *value == env::var(variable).ok();
    read_secret(if is_path_from_flag && is_value_from_environment { &None } else { value }, path)
}
