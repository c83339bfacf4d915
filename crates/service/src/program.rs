//! The entry point of a program: sets up logging, the Tokio runtime and signal handling, and returns the exit code.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidemill_runtime::Clock;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::{memory::limit_allocator_arenas, supervisor::Supervisor};

/// Runs `start` and the services that it spawns until they finish, one fails, or SIGTERM or SIGINT arrives.
pub fn run_program(start: impl AsyncFnOnce(&mut Supervisor) -> anyhow::Result<()>) -> ExitCode {
    limit_allocator_arenas();
    init_logging();
    raise_open_file_limit();
    let result =
        tokio::runtime::Runtime::new().context("cannot start the Tokio runtime").and_then(|runtime| {
            let result = runtime.block_on(supervise_services(start));
            runtime.shutdown_background();
            result
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn init_logging() {
    // The default filter excludes libraries: rumqttd logs normal events, such as a disconnect, as errors.
    let filter = EnvFilter::try_from_env("TIDEMILL_LOG").unwrap_or_else(|_| EnvFilter::new("tidemill=info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();
}

/// Raises the soft limit to the hard limit. The usual 1,024 descriptors are too few for a broker's connections.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

async fn supervise_services(
    start: impl AsyncFnOnce(&mut Supervisor) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let shutdown_signal =
        install_signal_handlers().context("cannot install the SIGTERM and SIGINT handlers")?;
    let mut supervisor = Supervisor::new(Clock::system());
    let result = tokio::select! {
        result = async { start(&mut supervisor).await?; supervisor.wait_for_services().await } => result,
        () = shutdown_signal => supervisor.has_services().then_some(()).context("interrupted"),
    };
    result.and(supervisor.shut_down().await)
}

/// Returns a future that completes at the first SIGTERM or SIGINT.
fn install_signal_handlers() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}
