//! `tidemill edge` and its subcommands.

mod enroll;

use tidemill_edge::{EdgeArgs, EdgeCommand};
use tidemill_service::{Supervisor, config::ConfigFile};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct EdgeCommandArgs {
    #[command(subcommand)]
    subcommand: Option<EdgeSubcommand>,
    #[command(flatten)]
    edge: EdgeCommand,
}

#[derive(clap::Subcommand)]
enum EdgeSubcommand {
    /// Prints the connected bricklets and their current values as a configuration template
    #[command(after_help = "Example:\n  tidemill edge discover > edge.toml")]
    Discover(EdgeArgs),

    /// Creates a user for an edge and writes the edge's configuration file; run it on the server
    #[command(after_help = "Example:\n  tidemill edge enroll kitchen-pi --host sensors.lan")]
    Enroll(enroll::EnrollArgs),
}

impl EdgeCommandArgs {
    pub async fn run(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        match self.subcommand {
            None => self.edge.start(config, supervisor).await,
            Some(EdgeSubcommand::Discover(args)) => args.discover_devices(config).await,
            Some(EdgeSubcommand::Enroll(args)) => args.run(config),
        }
    }
}
