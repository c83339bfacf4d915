//! `tidemill gateway`.

use anyhow::ensure;
use tidemill_gateway::{Settings, dry_run, start_standalone};
use tidemill_service::{
    Supervisor,
    config::{ConfigFile, ServiceKind},
    flags::{BrokerArgs, HttpArgs},
};

use crate::terminal::{print_line, sanitize_text};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct GatewayArgs {
    #[command(subcommand)]
    subcommand: Option<GatewaySubcommand>,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    http: HttpArgs,
}

#[derive(clap::Subcommand)]
enum GatewaySubcommand {
    /// Prints the readings that a message maps to, or why it maps to none, without storing anything
    #[command(name = "try")]
    #[command(after_help = "Example:\n  tidemill gateway try zigbee2mqtt/desk '{\"temperature\":21.4}'")]
    DryRun {
        /// The message's MQTT topic
        topic: String,
        /// The message's payload
        #[arg(allow_hyphen_values = true)]
        payload: String,
    },
}

impl GatewayArgs {
    pub async fn run(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let settings = Settings::read(config)?;
        match self.subcommand {
            None => {
                start_standalone(&settings, self.broker.resolve(config)?, supervisor)?;
                self.http.serve_health(ServiceKind::Gateway, config, supervisor).await
            }
            Some(GatewaySubcommand::DryRun { topic, payload }) => {
                let result = dry_run(&settings, &topic, payload.as_bytes(), supervisor.clock().now());
                let (Ok(description) | Err(description)) = &result;
                print_line(&description.lines().map(sanitize_text).collect::<Vec<_>>().join("\n"))?;
                ensure!(result.is_ok(), "nothing would be recorded for the message on topic {topic:?}");
                Ok(())
            }
        }
    }
}
