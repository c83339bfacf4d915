//! `tidemill clock`.

use tidemill_admin::{Actor, ConfirmClock};
use tidemill_core::format_rfc3339;
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;

use crate::{
    args::StorageArgs,
    terminal::{confirm_action, print_line},
};

#[derive(clap::Subcommand)]
pub enum ClockCommand {
    /// Declares this machine's clock to be right, so that retention catches up after a long downtime
    #[command(after_help = "Example:\n  tidemill clock confirm --config tidemill.toml")]
    Confirm {
        /// Skip the confirmation prompt
        #[arg(long = "yes")]
        is_confirmed: bool,

        #[command(flatten)]
        storage: StorageArgs,
    },
}

impl ClockCommand {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let ClockCommand::Confirm { is_confirmed, storage } = self;
        let admin = storage.open_admin(config, clock.clone())?;
        if !is_confirmed {
            confirm_action(&format!(
                "let retention delete all that has expired by {}",
                format_rfc3339(clock.now())
            ))
            .await?;
        }
        let time = admin.execute(&Actor::CommandLine, ConfirmClock).await?;
        print_line(&format!("Retention now counts from {}.", format_rfc3339(time)))
    }
}
