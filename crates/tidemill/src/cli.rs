//! The top-level command tree, and the dispatch to each command's module.

use clap::{CommandFactory, Parser, Subcommand};
use tidemill_runtime::run_blocking;
use tidemill_service::{Supervisor, config::CommonArgs};

use crate::{
    commands::{
        advise, alert, api, backup, broker, certs, check, clock, config, delete, demo, device, edge, export,
        gateway, import, mongodb_users, query, ready, rejects, rename, report, sim, status, tap, up, user,
        writers,
    },
    terminal::print_line,
};

/// Collects readings from bricklets and MQTT devices, stores them in MongoDB or SQLite, and charts them.
#[derive(Parser)]
#[command(version, after_help = "Try it without hardware:\n  tidemill demo")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Runs all services in one process, with a simulated office and one day of history
    #[command(after_help = "Example:\n  tidemill demo --http-listen 127.0.0.1:9090")]
    Demo(demo::DemoArgs),

    /// Runs the broker, gateway, writers and API in one process; --brickd adds an edge, and --broker selects
    /// an external broker
    #[command(
        after_help = "Example:\n  tidemill up --brickd localhost:4223 --store mongodb://localhost/tidemill"
    )]
    Up(up::UpArgs),

    /// Runs the MQTT broker with an embedded gateway
    #[command(after_help = "Example:\n  tidemill broker --mqtt-listen 127.0.0.1:1884")]
    Broker(broker::BrokerServerArgs),

    /// Records Tinkerforge bricklets and publishes their readings to the broker
    #[command(after_help = "Example:\n  tidemill edge --broker mqtt://server:1883 --site lab")]
    Edge(edge::EdgeCommandArgs),

    /// Records the messages of MQTT devices from a third-party broker
    #[command(after_help = "Example:\n  tidemill gateway --broker mqtt://mosquitto.lan:1883")]
    Gateway(gateway::GatewayArgs),

    /// Runs the writer that stores samples; multiple instances share the load
    #[command(after_help = "Example:\n  tidemill stream-writer --store mongodb://localhost/tidemill")]
    StreamWriter(writers::StreamWriterArgs),

    /// Runs the writer that stores events; multiple instances share the load
    #[command(after_help = "Example:\n  tidemill bucket-writer --store mongodb://localhost/tidemill")]
    BucketWriter(writers::BucketWriterArgs),

    /// Serves the HTTP API and the dashboard
    #[command(after_help = "Example:\n  tidemill api --store mongodb://localhost/tidemill")]
    Api(api::ApiServerArgs),

    /// Simulates sensors
    #[command(subcommand, after_help = "Example:\n  tidemill sim office")]
    Sim(sim::SimCommand),

    /// Subscribes to any broker and prints each batch and ack as one line of JSON
    #[command(after_help = "Example:\n  tidemill tap 'tidemill/v1/event/#'")]
    Tap(tap::TapArgs),

    /// Shows each source's backlog and last contact, the state of the services, and recent rejections
    #[command(after_help = "Example:\n  tidemill status --api http://127.0.0.1:8080")]
    Status(status::StatusArgs),

    /// Lists the rejected messages and readings, which are kept for a retry
    #[command(after_help = "Example:\n  tidemill rejects --series lab/fridge --json")]
    Rejects(rejects::RejectsArgs),

    /// Manages which logins may write to each device
    #[command(subcommand, after_help = "Example:\n  tidemill device share lab/fridge plug")]
    Device(device::DeviceCommand),

    /// Manages the users of the broker and the dashboard
    #[command(subcommand, after_help = "Example:\n  tidemill user add ada --role admin")]
    User(user::UserCommand),

    /// Creates a private certificate authority and a TLS server certificate
    #[command(after_help = "Example:\n  tidemill certs --host sensors.lan --host 192.0.2.7")]
    Certs(certs::CertsArgs),

    /// Queries the stored readings through the API
    #[command(
        after_help = "Example:\n  tidemill query bins 'hotel/*/temperature' --from -1d --step 1h --group floor"
    )]
    Query(query::QueryArgs),

    /// Writes a compliance report with the excursions, gaps and events of a period, as HTML, CSV or JSON
    #[command(
        after_help = "Example:\n  tidemill report 'lab/*/temperature' --below 2 --above 8 --period yesterday -o fridges.html"
    )]
    Report(report::ReportArgs),

    /// Tests the configured alert notifications
    #[command(subcommand, after_help = "Example:\n  tidemill alert test --config tidemill.toml")]
    Alert(alert::AlertCommand),

    /// Analyzes the data of a series and recommends a materialized view (model) for it
    #[command(after_help = "Example:\n  tidemill advise demo/desks/temperature")]
    Advise(advise::AdviseArgs),

    /// Imports the readings of a file through the broker
    #[command(
        after_help = "Example:\n  tidemill import log.csv --site lab --device freezer --timezone Europe/Berlin"
    )]
    Import(import::ImportArgs),

    /// Exports samples, bins or events as CSV, JSON Lines or Parquet
    #[command(
        after_help = "Example:\n  tidemill export 'hotel/*/temperature' --from -7d --step 1h --wide -o week.parquet"
    )]
    Export(export::ExportArgs),

    /// Deletes series, or a time range of their readings
    #[command(
        after_help = "Example:\n  tidemill delete office/desks --from 2026-03-01T00:00Z --to 2026-03-02T00:00Z"
    )]
    Delete(delete::DeleteArgs),

    /// Renames a series, device or site, and merges the histories if the new name exists
    #[command(after_help = "Example:\n  tidemill rename office/jS5 office/kitchen")]
    Rename(rename::RenameArgs),

    /// Verifies the store or a backup, and with --repair quarantines what is damaged
    #[command(after_help = "Example:\n  tidemill check /backups/2026-03-01")]
    Check(check::CheckArgs),

    /// Copies the store into a new directory; the services may keep running
    #[command(after_help = "Example:\n  tidemill backup /backups/2026-03-01")]
    Backup(backup::BackupArgs),

    /// Copies a backup into an empty store
    #[command(
        after_help = "Example:\n  tidemill restore /backups/2026-03-01 --store mongodb://localhost/tidemill"
    )]
    Restore(backup::RestoreArgs),

    /// Migrates the embedded store to an empty MongoDB database
    #[command(after_help = "Example:\n  tidemill migrate --store mongodb://localhost/tidemill")]
    Migrate(backup::MigrateArgs),

    /// Creates an admin and a user for Tidemill, with generated passwords, in a new MongoDB on this host
    #[command(after_help = "Example:\n  tidemill mongodb-users --secrets /etc/tidemill/secrets")]
    MongodbUsers(mongodb_users::MongodbUsersArgs),

    /// Manages the time from which retention counts
    #[command(subcommand, after_help = "Example:\n  tidemill clock confirm --config tidemill.toml")]
    Clock(clock::ClockCommand),

    /// Validates the configuration file, or stores its series rules
    #[command(subcommand, after_help = "Example:\n  tidemill config check --config tidemill.toml")]
    Config(config::ConfigCommand),

    /// Prints a shell completion script
    #[command(
        after_help = "Example:\n  tidemill completions bash > ~/.local/share/bash-completion/completions/tidemill"
    )]
    Completions {
        /// The shell to generate the script for
        shell: clap_complete::Shell,
    },

    /// Requests a local service's /readyz and fails unless the service is ready; for health checks
    #[command(after_help = "Example:\n  tidemill ready --http-listen 127.0.0.1:8080")]
    Ready(ready::ReadyArgs),
}

impl Cli {
    /// Runs a one-shot command to completion, or starts a command's services under `supervisor`.
    pub async fn run(self, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let config = self.common.load_config()?;
        let clock = supervisor.clock();
        match self.command {
            Command::Demo(args) => args.start(config, supervisor).await,
            Command::Up(args) => args.start(&config, supervisor).await,
            Command::Broker(args) => args.start(&config, supervisor).await,
            Command::Edge(args) => args.run(&config, supervisor).await,
            Command::Gateway(args) => args.run(&config, supervisor).await,
            Command::StreamWriter(args) => args.start(&config, supervisor).await,
            Command::BucketWriter(args) => args.start(&config, supervisor).await,
            Command::Api(args) => args.start(&config, supervisor).await,
            Command::Sim(command) => command.run(&config, supervisor).await,
            Command::Tap(args) => args.start(&config, supervisor),

            // The API client blocks. These commands run on another thread so that Ctrl-C is still handled.
            Command::Status(args) => run_blocking(move || args.run(&config)).await,
            Command::Query(args) => run_blocking(move || args.run(&config)).await,
            Command::Report(args) => run_blocking(move || args.run(&config)).await,
            Command::Advise(args) => run_blocking(move || args.run(&config)).await,
            Command::Export(args) => run_blocking(move || args.run(&config, &clock)).await,

            Command::User(command) => command.run(&config),
            Command::Certs(args) => args.run(&config),
            Command::Alert(command) => command.run(&config, &clock).await,
            Command::Import(args) => args.run(&config, supervisor).await,
            Command::Delete(args) => args.run(&config, clock).await,
            Command::Rejects(args) => args.run(&config, clock).await,
            Command::Device(command) => command.run(&config, clock).await,
            Command::Rename(args) => args.run(&config, clock).await,
            Command::Check(args) => args.run(&config, clock).await,
            Command::Backup(args) => args.run(&config, clock).await,
            Command::Restore(args) => args.run(&config, clock).await,
            Command::Migrate(args) => args.run(&config, clock).await,
            Command::MongodbUsers(args) => args.run().await,
            Command::Clock(command) => command.run(&config, clock).await,
            Command::Config(command) => command.run(&config, clock).await,
            Command::Completions { shell } => print_completions(shell),
            Command::Ready(args) => args.run(&config),
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tidemill", &mut script);
    print_line(&String::from_utf8(script)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::public_surface::describe_command_tree;

    /// Users' scripts depend on every line of the snapshot. Add lines, but never change or remove one.
    #[test]
    fn commands_and_flags_keep_their_released_spelling() {
        insta::assert_snapshot!("public_surface", describe_command_tree(&Cli::command()));
    }
}
