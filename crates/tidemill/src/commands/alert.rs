//! `tidemill alert`.

use anyhow::{Context, ensure};
use tidemill_alerts::{AlertSettings, send_test_notifications};
use tidemill_runtime::Clock;
use tidemill_service::{config::ConfigFile, flags::BrokerArgs};

use crate::terminal::print_line;

#[derive(clap::Subcommand)]
pub enum AlertCommand {
    /// Sends a test notification by MQTT, and to the webhook and email recipients in [notify]
    #[command(after_help = "Example:\n  tidemill alert test --config tidemill.toml")]
    Test(BrokerArgs),
}

impl AlertCommand {
    pub async fn run(self, config: &ConfigFile, clock: &Clock) -> anyhow::Result<()> {
        let AlertCommand::Test(broker) = self;
        let settings =
            AlertSettings::read(config)?.context("specify the configuration file with --config")?;
        let mut failed_channels = Vec::new();
        for (channel, result) in send_test_notifications(&settings, &broker.resolve(config)?, clock).await {
            match result {
                Ok(()) => print_line(&format!("Sent by {channel}."))?,
                Err(error) => {
                    print_line(&format!("Not sent by {channel}: {error:#}"))?;
                    failed_channels.push(channel);
                }
            }
        }
        ensure!(
            failed_channels.is_empty(),
            "the test notification failed for {}",
            failed_channels.join(", ")
        );
        Ok(())
    }
}
