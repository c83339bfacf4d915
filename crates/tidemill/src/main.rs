//! The `tidemill` program. Each command parses its arguments, calls another crate and prints the result.

mod api_client;
mod args;
mod cli;
mod commands;
mod output_file;
mod pipeline;
mod policy;
mod progress;
#[cfg(test)]
mod public_surface;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    tidemill_service::run_program(async |supervisor| cli.run(supervisor).await)
}
