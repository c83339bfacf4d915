//! Maps a validation error, which occurs after parsing, to a line of the configuration file.
//!
//! As the error propagates, each level adds its key with [`WithKeyPath::with_key_path`].
//! `ConfigFile::add_error_location` then resolves the key path to a line.

use std::{error::Error, fmt};

use toml::de::{DeTable, DeValue};

/// Attaches a key path to `inner` without changing its message or its source.
#[derive(Debug)]
struct ConfigError {
    /// Table keys and array indexes, outermost first.
    key_path: Vec<String>,
    inner: anyhow::Error,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.inner)
    }
}

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.inner.source()
    }
}

pub trait WithKeyPath<T> {
    /// Prepends `key`, a table key or an array index, to the key path of the error. The message is unchanged.
    fn with_key_path(self, key: impl ToString) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> WithKeyPath<T> for Result<T, E> {
    fn with_key_path(self, key: impl ToString) -> anyhow::Result<T> {
        self.map_err(|error| {
            let mut error = error.into();
            let Some(config_error) = error.downcast_mut::<ConfigError>() else {
                return ConfigError { key_path: vec![key.to_string()], inner: error }.into();
            };
            config_error.key_path.insert(0, key.to_string());
            error
        })
    }
}

/// Unless `is_valid`, returns an error with `message` and the key path `key`.
pub fn ensure_setting(is_valid: bool, key: &str, message: impl fmt::Display) -> anyhow::Result<()> {
    if is_valid { Ok(()) } else { Err(anyhow::anyhow!("{message}")).with_key_path(key) }
}

/// Returns the byte offset in `toml_text` of the innermost value on the key path of `error` that the text contains.
pub(crate) fn find_error_offset(error: &anyhow::Error, toml_text: &str) -> Option<usize> {
    let root = DeValue::Table(DeTable::parse(toml_text).ok()?.into_inner());
    let mut value = &root;
    let mut offset = None;
    for key in &error.downcast_ref::<ConfigError>()?.key_path {
        let array_element = key.parse::<usize>().ok().and_then(|index| value.get(index));
        let child = array_element.or_else(|| value.get(key)).or_else(|| value.get(key.replace('_', "-")));
        let Some(child) = child else { break };
        value = child.get_ref();
        offset = Some(child.span().start);
    }
    offset
}
