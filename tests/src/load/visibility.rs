//! The end-to-end latency from a bricklet's callback to the API.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use tidemill_core::DurationMs;

use crate::{Pipeline, Topology, allocate_port, api::Samples, format_loopback_address, now, wait_until};

const SOUND_SERIES: &str = "office/Snd/sound_intensity";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls the API for `seconds`, and returns the latency of each new sound sample in ascending order.
pub fn measure_visibility_latencies(topology: Topology, seconds: u64) -> Vec<DurationMs> {
    let mut pipeline = Pipeline::start_with_default_compaction(topology);
    pipeline.add_writers(1);
    let brickd_address = format_loopback_address(allocate_port());
    let _simulator = pipeline.spawn_tidemill(&["sim", "office", "--listen", &brickd_address]);
    let _edge =
        pipeline.spawn_tidemill(&["edge", "--brickd", &brickd_address, "--broker", &pipeline.broker_url()]);
    wait_until("the edge has published its first samples", || pipeline.api.get_samples(SOUND_SERIES).is_ok());

    let started_at = Instant::now();
    let mut latest_time = now();
    let mut latencies = Vec::new();
    while started_at.elapsed().as_secs() < seconds {
        let from = (latest_time + 1).to_string();
        let new_samples: Samples =
            pipeline.api.get("samples", &[("series", SOUND_SERIES), ("from", &from)]).unwrap();
        latencies.extend(new_samples.time.iter().map(|time| now() - *time));
        latest_time = new_samples.time.last().copied().unwrap_or(latest_time);
        sleep(POLL_INTERVAL);
    }
    latencies.sort_unstable();
    latencies
}
