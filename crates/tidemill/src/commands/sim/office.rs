//! `tidemill sim office`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::ensure;
use jiff::tz::TimeZone;
use tidemill_service::{
    ShutdownStage, Supervisor, bind_tcp_listener,
    config::{ConfigFile, ServiceKind},
    flags::HttpArgs,
};
use tidemill_simulator::{BrickletSet, Office, PlaybackOptions, Recording, Scenario, run_simulation};
use tracing::info;

const MAX_SPEED: f64 = 1e7;

#[derive(clap::Args)]
pub struct OfficeArgs {
    /// The listen address of the simulated brickd
    #[arg(
        long = "listen",
        env = "TIDEMILL_SIM_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:4223"
    )]
    listen_address: SocketAddr,

    /// The random seed; the same seed and time of day produce the same readings
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// The set of bricklet models to simulate
    #[arg(long, value_enum, default_value = "original", conflicts_with = "recording_path")]
    bricklets: BrickletSetArg,

    /// Replay the temperature, sound, motion and touch columns of a CSV file, once a client is listening
    #[arg(long = "replay", value_name = "FILE")]
    recording_path: Option<PathBuf>,

    /// The speed relative to real time; callback periods scale with it
    #[arg(long, default_value_t = 1.0, value_name = "FACTOR")]
    speed: f64,

    /// Require clients to authenticate with this secret
    #[arg(long)]
    secret: Option<String>,

    /// Log each callback to this file as a line "uid,raw value"
    #[arg(long = "log", value_name = "FILE")]
    callback_log_path: Option<PathBuf>,

    #[command(flatten)]
    http: HttpArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum BrickletSetArg {
    Original,
    Successors,
    Both,
    All,
}

impl From<BrickletSetArg> for BrickletSet {
    fn from(argument: BrickletSetArg) -> BrickletSet {
        match argument {
            BrickletSetArg::Original => BrickletSet::Original,
            BrickletSetArg::Successors => BrickletSet::Successors,
            BrickletSetArg::Both => BrickletSet::Both,
            BrickletSetArg::All => BrickletSet::All,
        }
    }
}

impl OfficeArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let speed = self.speed;
        ensure!(
            speed > 0.0 && speed <= MAX_SPEED,
            "--speed must be above 0 and at most {MAX_SPEED}, not {speed}"
        );
        let options = PlaybackOptions {
            speed,
            waits_for_client: self.recording_path.is_some(),
            callback_log_path: self.callback_log_path,
            secret: self.secret,
        };
        if let Some(path) = self.recording_path {
            start_brickd(Recording::from_file(&path)?, options, self.listen_address, supervisor)?;
        } else {
            let now = supervisor.clock().now();
            let mut office = Office::new(self.seed, self.bricklets.into(), now, TimeZone::system());
            office.schedule_coffee_trip();
            start_brickd(office, options, self.listen_address, supervisor)?;
        }
        self.http.serve_health(ServiceKind::Sim, config, supervisor).await
    }
}

fn start_brickd(
    scenario: impl Scenario,
    options: PlaybackOptions,
    listen_address: SocketAddr,
    supervisor: &mut Supervisor,
) -> anyhow::Result<()> {
    let listener = bind_tcp_listener(listen_address, "--listen")?;
    for sensor in scenario.sensors() {
        info!("sim: {} is a {:?} bricklet: {}", sensor.uid, sensor.model, sensor.label);
    }
    info!("sim: brickd is listening on {}", listener.local_addr()?);
    supervisor.spawn(ShutdownStage::Server, |shutdown| run_simulation(scenario, options, listener, shutdown));
    Ok(())
}
