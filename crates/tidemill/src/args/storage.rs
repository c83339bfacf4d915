//! Flags that select the store and configure its compaction.

use std::{path::PathBuf, time::Duration};

use anyhow::anyhow;
use tidemill_admin::{Admin, EMBEDDED_STORE_DIRECTORY};
use tidemill_runtime::Clock;
use tidemill_service::{
    PositiveDuration,
    config::ConfigFile,
    secrets::{read_secret, read_secret_from_flags},
};
use tidemill_storage::{DEFAULT_BUCKET_SIZE, Storage};

const MAX_BUCKET_SIZE: u16 = 10_000;

#[derive(clap::Args)]
pub struct StorageArgs {
    /// A MongoDB URI, such as mongodb://HOST/DB [default: the embedded store in the data directory]
    #[arg(long = "store", env = "TIDEMILL_STORE", value_name = "URI", hide_env_values = true)]
    store_uri: Option<String>,

    /// A file that contains the MongoDB URI, to keep its password off the command line
    #[arg(long, env = "TIDEMILL_STORE_FILE", value_name = "FILE")]
    store_file: Option<PathBuf>,
}

impl StorageArgs {
    /// Returns `None` for the embedded store.
    pub fn resolve_uri(&self, config: &ConfigFile) -> anyhow::Result<Option<String>> {
        Ok(match read_secret_from_flags("TIDEMILL_STORE", &self.store_uri, &self.store_file)? {
            None => read_secret(&config.store, &config.store_file)?,
            uri => uri,
        })
    }

    pub fn open_storage(&self, config: &ConfigFile, clock: Clock) -> anyhow::Result<Storage> {
        Ok(match self.resolve_uri(config)? {
            Some(uri) => Storage::open_mongodb(&uri, clock)?,
            None => Storage::open_sqlite(&config.resolve_data_dir()?.join(EMBEDDED_STORE_DIRECTORY), clock)?,
        })
    }

    /// Opens the store for an administrative command. Prints the store's name, since the default may not be
    /// the store that the user intended.
    pub fn open_admin(&self, config: &ConfigFile, clock: Clock) -> anyhow::Result<Admin> {
        let storage = self.open_storage(config, clock.clone())?;
        eprintln!("Using {}.", storage.name());
        Ok(Admin::new(storage, clock))
    }
}

#[derive(clap::Args)]
pub struct BucketArgs {
    /// The capacity of a new bucket, in events [default: 100]
    #[arg(long, env = "TIDEMILL_BUCKET_SIZE", value_name = "EVENTS")]
    bucket_size: Option<u16>,
}

impl BucketArgs {
    pub fn resolve_bucket_size(&self, config: &ConfigFile) -> anyhow::Result<u16> {
        let bucket_size = self.bucket_size.or(config.bucket_size).unwrap_or(DEFAULT_BUCKET_SIZE);
        if !(1..=MAX_BUCKET_SIZE).contains(&bucket_size) {
            let error = anyhow!("--bucket-size must be from 1 to {MAX_BUCKET_SIZE}, not {bucket_size}");
            return config.add_setting_location("bucket_size", self.bucket_size.is_some(), Err(error));
        }
        Ok(bucket_size)
    }
}

#[derive(clap::Args)]
pub struct CompactionArgs {
    /// The interval between compactions of the journal [default: from 1m to 1h, depending on load]
    #[arg(long = "fold-interval", env = "TIDEMILL_FOLD_INTERVAL", value_name = "TIME")]
    compaction_interval: Option<PositiveDuration>,
}

impl CompactionArgs {
    pub fn resolve_interval(&self, config: &ConfigFile) -> Option<Duration> {
        self.compaction_interval.or(config.compaction_interval).map(|interval| interval.0)
    }
}
