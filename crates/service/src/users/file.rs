//! The file `users.toml`, which stores each user's role and password hash.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use anyhow::{Context, anyhow, ensure};
use argon2::{Argon2, PasswordHasher};
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use tidemill_runtime::files::{create_private_directory, write_private_file};

pub const USERS_FILE: &str = "users.toml";
const FORMAT_VERSION: u32 = 1;
const GENERATED_PASSWORD_LENGTH: usize = 32;

// The variant names are stored in `users.toml`, and are the values of `--role`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Publishes its own batches and subscribes to its own acks
    Edge,
    /// Publishes to tidemill/in/<site>/<name>, and uses the topic filters granted to it
    Device,
    /// A stream-writer or bucket-writer: consumes batches and acknowledges them
    Writer,
    /// The API service: subscribes to the status topics and publishes alerts
    Api,
    /// Reads everything, on the dashboard and the broker
    Viewer,
    /// Reads everything, deletes through the API, and publishes anything except acks and ownership claims
    Admin,
}

impl Role {
    pub fn has_http_access(self) -> bool {
        matches!(self, Role::Viewer | Role::Admin)
    }
}

/// One account in `users.toml`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub role: Role,
    /// The only site under which an edge or a device may publish. `None` allows all sites.
    pub site: Option<String>,
    /// The topic filters outside `tidemill/` that a device may use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topics: Vec<String>,
    /// An Argon2id hash in PHC string format.
    #[serde(rename = "hash")]
    pub(super) password_hash: String,
}

impl User {
    pub fn new(
        role: Role,
        site: Option<String>,
        topics: Vec<String>,
        password: &str,
    ) -> anyhow::Result<User> {
        let password_hash = Argon2::default()
            .hash_password(password.as_bytes())
            .map_err(|error| anyhow!("cannot hash the password: {error}"))?;
        Ok(User { role, site, topics, password_hash: password_hash.to_string() })
    }
}

/// All accounts, by user name.
pub type UserTable = BTreeMap<String, User>;

/// `U` is generic so that a reader can check `format_version` before it interprets `users`.
#[derive(Serialize, Deserialize)]
struct UsersDocument<U> {
    #[serde(rename = "format")]
    format_version: u32,
    #[serde(default)]
    users: U,
}

pub fn generate_password() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), GENERATED_PASSWORD_LENGTH)
}

fn parse_users(text: &str) -> anyhow::Result<UserTable> {
    // The parser's full message quotes the source line, which may contain a password hash.
    let redact_error = |error: toml::de::Error| anyhow!("{}", error.message());
    let UsersDocument { format_version, users } =
        toml::from_str::<UsersDocument<Option<toml::Value>>>(text).map_err(redact_error)?;
    ensure!(
        format_version <= FORMAT_VERSION,
        "the file has format version {format_version}, but this build supports up to {FORMAT_VERSION}; \
         upgrade tidemill"
    );
    users.map_or(Ok(UserTable::new()), |users| users.try_into().map_err(redact_error))
}

/// Reads `users.toml` in `directory`. A missing file yields an empty table.
pub fn read_users(directory: &Path) -> anyhow::Result<UserTable> {
    let path = directory.join(USERS_FILE);
    let result = match fs::read_to_string(&path) {
        Ok(text) => parse_users(&text),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(UserTable::new()),
        Err(error) => Err(error.into()),
    };
    result.with_context(|| format!("cannot read {}", path.display()))
}

/// Creates `directory` if necessary, and locks it exclusively until the returned file is dropped.
fn lock_directory(directory: &Path) -> io::Result<File> {
    create_private_directory(directory)?;
    let lock = File::open(directory)?;
    lock.lock()?;
    Ok(lock)
}

/// Applies `update` to `users.toml` in `directory` under a lock, so that concurrent updates are not lost.
pub fn update_users(
    directory: &Path,
    update: impl FnOnce(&mut UserTable) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let _lock = lock_directory(directory)
        .with_context(|| format!("cannot create or lock the security directory {}", directory.display()))?;
    let mut users = read_users(directory)?;
    update(&mut users)?;
    let document = UsersDocument { format_version: FORMAT_VERSION, users };
    write_private_file(&directory.join(USERS_FILE), &toml::to_string(&document)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_form_is_stable() {
        let text = "format = 1\n\n[users.plug]\nrole = \"device\"\nsite = \"lab\"\ntopics = [\"a/#\"]\nhash = \"x\"\n";
        let document = UsersDocument { format_version: FORMAT_VERSION, users: parse_users(text).unwrap() };
        assert_eq!(toml::to_string(&document).unwrap(), text);
    }

    #[test]
    fn newer_format_version_is_rejected_before_users_are_parsed() {
        let error = parse_users("format = 2\nusers = 7").unwrap_err().to_string();
        assert!(error.contains("format version 2"), "{error}");
    }
}
