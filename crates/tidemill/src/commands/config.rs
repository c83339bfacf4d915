//! `tidemill config`.

use anyhow::Context;
use clap::{Args, FromArgMatches};
use tidemill_admin::{Actor, StorePolicy};
use tidemill_alerts::AlertSettings;
use tidemill_edge::EdgeArgs;
use tidemill_runtime::Clock;
use tidemill_service::{config::ConfigFile, config_error::WithKeyPath, flags::BrokerArgs};
use tidemill_storage::validate_mongodb_uri;

use crate::{
    args::{BucketArgs, StorageArgs},
    policy::read_policy,
    terminal::print_line,
};

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Validates the --config file for all services, and reports the line of the first error
    #[command(after_help = "Example:\n  tidemill config check --config tidemill.toml")]
    Check,

    /// Replaces the stored series rules and labels with those of the --config file, even if it has none
    #[command(after_help = "Example:\n  tidemill config apply --config tidemill.toml")]
    Apply(StorageArgs),
}

impl ConfigCommand {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let policy = read_policy(config)?.context("specify the configuration file with --config")?.policy;
        if let ConfigCommand::Apply(storage) = self {
            storage
                .open_admin(config, clock)?
                .execute(&Actor::CommandLine, StorePolicy { policy: &policy })
                .await?;
            return print_line(&format!("Stored {}.", policy.describe_size()));
        }
        tidemill_gateway::Settings::read(config)?;
        AlertSettings::read(config)?;
        parse_empty_command_line::<EdgeArgs>()?.resolve(config)?;
        parse_empty_command_line::<BrokerArgs>()?.resolve(config)?;
        parse_empty_command_line::<BucketArgs>()?.resolve_bucket_size(config)?;
        if let Some(uri) = &config.store {
            validate_mongodb_uri(uri)
                .with_key_path("store")
                .map_err(|error| config.add_error_location(error))?;
        }
        print_line("The configuration is valid.")
    }
}

/// Builds the argument group `T` with no flags set. Its environment variables still apply.
fn parse_empty_command_line<T: Args + FromArgMatches>() -> Result<T, clap::Error> {
    T::from_arg_matches(&T::augment_args(clap::Command::new("")).try_get_matches_from([""])?)
}
