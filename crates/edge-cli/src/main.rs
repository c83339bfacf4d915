//! The `tidemill-edge` program: `tidemill edge` without the storage, broker and dashboard code.

#[cfg(test)]
#[path = "../../tidemill/src/public_surface.rs"]
mod public_surface;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tidemill_edge::{EdgeArgs, EdgeCommand};
use tidemill_service::config::CommonArgs;

/// Records Tinkerforge bricklets and publishes their readings to a Tidemill broker.
#[derive(Parser)]
#[command(
    name = "tidemill-edge",
    version,
    args_conflicts_with_subcommands = true,
    after_help = "Example:\n  tidemill-edge --broker mqtt://server:1883 --site lab"
)]
struct Cli {
    #[command(subcommand)]
    subcommand: Option<Command>,
    #[command(flatten)]
    edge: EdgeCommand,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Prints the connected bricklets and their current values as a configuration template
    #[command(after_help = "Example:\n  tidemill-edge discover > edge.toml")]
    Discover(EdgeArgs),
}

fn main() -> ExitCode {
    let Cli { subcommand, edge, common } = Cli::parse();
    tidemill_service::run_program(async |supervisor| {
        let config = common.load_config()?;
        match subcommand {
            Some(Command::Discover(args)) => args.discover_devices(&config).await,
            None => edge.start(&config, supervisor).await,
        }
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::public_surface::describe_command_tree;

    /// Users' scripts depend on every line of the snapshot. Add lines, but never change or remove one.
    #[test]
    fn commands_and_flags_keep_their_released_spelling() {
        insta::assert_snapshot!("public_surface", describe_command_tree(&Cli::command()));
    }
}
