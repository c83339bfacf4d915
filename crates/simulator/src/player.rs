//! Plays a scenario through a simulated brickd, at any speed. Callback periods are measured in scenario time.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    iter,
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use tidemill_core::{DurationMs, Timestamp};
use tidemill_service::CancellationToken;
use tokio::{
    net::TcpListener,
    time::{Instant, sleep},
};
use tracing::info;

use crate::{
    brickd::SimulatedBrickd,
    scenario::{Frame, Scenario, Sensor},
    stack::Stack,
};

const TICK_INTERVAL: Duration = Duration::from_millis(5);

/// Bounds how long the stack stays locked, so that requests are answered even if playback cannot reach its speed.
const MAX_FRAMES_PER_TICK: usize = 2000;

/// Playback starts this long after the first bricklet was configured, even if others are not.
const CLIENT_SETUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Gives the client time to read the initial values before they change.
const PLAYBACK_START_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct PlaybackOptions {
    /// The secret with which clients must authenticate. `None` disables authentication.
    pub secret: Option<String>,
    /// Scenario seconds per real second.
    pub speed: f64,
    /// Pauses at the first frame until a client has configured the bricklets, so that it misses no callback.
    pub waits_for_client: bool,
    /// A file that receives the line `<uid>,<raw value>` for each callback.
    pub callback_log_path: Option<PathBuf>,
}

/// Serves `scenario` on `listener` until `cancellation`. After the last frame, the bricklets keep their values.
pub async fn run_simulation(
    mut scenario: impl Scenario,
    options: PlaybackOptions,
    listener: TcpListener,
    cancellation: CancellationToken,
) -> anyhow::Result<()> {
    let callback_log: Box<dyn Write + Send> = match &options.callback_log_path {
        Some(path) => Box::new(BufWriter::new(
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
        )),
        None => Box::new(io::sink()),
    };
    let first_frame = scenario.next().context("the scenario has no frames")?;
    let stack = Stack::new(scenario.sensors(), &first_frame, callback_log);
    let brickd = SimulatedBrickd::new(stack, options.secret.as_deref());
    tokio::select! {
        result = brickd.accept_clients(listener) => result.context("the simulated brickd cannot accept connections"),
        result = play_frames(scenario, first_frame.time, &options, &brickd) => {
            result.context("cannot write the callback log")
        }
        () = cancellation.cancelled() => Ok(brickd.lock_stack().flush_callback_log()?),
    }
}

/// Returns a brickd without a scenario, and the future that serves it on `listener`. Its bricklets keep their
/// baseline values until [`Stack::set_values`] changes them.
pub fn create_manual_brickd(
    sensors: Vec<Sensor>,
    secret: Option<&str>,
    listener: TcpListener,
) -> (SimulatedBrickd, impl Future<Output = io::Result<()>> + use<>) {
    let first_frame = Frame { time: Timestamp::UNIX_EPOCH, values: vec![None; sensors.len()] };
    let brickd = SimulatedBrickd::new(Stack::new(sensors, &first_frame, Box::new(io::sink())), secret);
    (brickd.clone(), async move {
        let options = PlaybackOptions { speed: 1.0, ..PlaybackOptions::default() };
        tokio::try_join!(
            brickd.accept_clients(listener),
            play_frames(iter::empty(), Timestamp::UNIX_EPOCH, &options, &brickd)
        )
        .map(drop)
    })
}

/// Applies `frames` as they become due, and keeps firing callbacks afterwards. Returns only if the log fails.
async fn play_frames(
    frames: impl Iterator<Item = Frame>,
    start_time: Timestamp,
    options: &PlaybackOptions,
    brickd: &SimulatedBrickd,
) -> io::Result<()> {
    if options.waits_for_client {
        wait_for_client(brickd).await;
        brickd.lock_stack().advance_to(start_time)?;
    }
    let mut frames = frames.peekable();
    let started_at = Instant::now();
    let mut has_ended = false;
    loop {
        sleep(TICK_INTERVAL).await;
        let scenario_time =
            start_time + (started_at.elapsed().as_secs_f64() * 1000.0 * options.speed) as DurationMs;
        let mut stack = brickd.lock_stack();
        for frame in
            iter::from_fn(|| frames.next_if(|frame| frame.time <= scenario_time)).take(MAX_FRAMES_PER_TICK)
        {
            stack.apply_frame(&frame)?;
        }
        // If playback lags, the stack must not advance past a frame that has not been applied.
        stack.advance_to(frames.peek().map_or(scenario_time, |frame| scenario_time.min(frame.time - 1)))?;
        stack.flush_callback_log()?;
        if !has_ended && frames.peek().is_none() {
            has_ended = true;
            info!("sim: the recording has ended, and the bricklets keep its last values");
        }
    }
}

async fn wait_for_client(brickd: &SimulatedBrickd) {
    let mut first_configured_at = None;
    loop {
        sleep(TICK_INTERVAL).await;
        let stack = brickd.lock_stack();
        let has_timed_out = stack.is_partly_configured()
            && first_configured_at.get_or_insert_with(Instant::now).elapsed() > CLIENT_SETUP_TIMEOUT;
        if stack.is_fully_configured() || has_timed_out {
            break;
        }
    }
    sleep(PLAYBACK_START_DELAY).await;
}
