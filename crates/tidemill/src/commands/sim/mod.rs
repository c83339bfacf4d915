//! `tidemill sim` and its subcommands.

mod hotel;
mod office;

use tidemill_service::{Supervisor, config::ConfigFile};

#[derive(clap::Subcommand)]
pub enum SimCommand {
    /// Simulates a Brick Daemon with the bricklets of a small office, or replays a recording
    #[command(after_help = "Example:\n  tidemill sim office --replay room.csv --speed 1000")]
    Office(office::OfficeArgs),

    /// Simulates a hotel in which each room publishes its temperature every 5 s
    #[command(after_help = "Example:\n  tidemill sim hotel --rooms 1000 --span 1h")]
    Hotel(hotel::HotelArgs),
}

impl SimCommand {
    pub async fn run(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        match self {
            SimCommand::Office(args) => args.start(config, supervisor).await,
            SimCommand::Hotel(args) => args.run(config, supervisor).await,
        }
    }
}
