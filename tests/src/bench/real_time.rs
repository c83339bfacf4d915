//! Live sound at its real rate, which shows the memory and the CPU time that a deployment needs.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use tidemill_core::{SECOND, SeriesKind};

use super::{
    context::BenchmarkContext,
    peers::VictoriaMetrics,
    results::CPU_MICROS_UNIT,
    system::{EncodedWorkload, SystemUnderTest, verify_stored_samples},
    tidemill::Tidemill,
    workload::DataPattern,
};
use crate::Topology;

const LABEL: &str = "Live sound in real time";

/// Runs all systems concurrently, since each needs only a few percent of a core.
pub fn measure_real_time(context: &mut BenchmarkContext) {
    let workload = context.build_workload("live", DataPattern::Sound, 10_000, SECOND, 600);
    let mut on_mongodb = Tidemill::start(Topology::Standalone, SeriesKind::Stream);
    let mut embedded = Tidemill::start(Topology::Embedded, SeriesKind::Stream);
    let mut peer = VictoriaMetrics::start();
    let tidemill_workload = EncodedWorkload::new(&on_mongodb, &workload);
    let peer_workload = EncodedWorkload::new(&peer, &workload);

    let initial_cpu_seconds = thread::scope(|scope| {
        let mongodb_thread = scope.spawn(|| send_in_real_time(&tidemill_workload, &mut on_mongodb));
        let embedded_thread = scope.spawn(|| send_in_real_time(&tidemill_workload, &mut embedded));
        let peer_cpu_seconds = send_in_real_time(&peer_workload, &mut peer);
        [mongodb_thread.join().unwrap(), embedded_thread.join().unwrap(), peer_cpu_seconds]
    });

    for tidemill in [&on_mongodb, &embedded] {
        let unit = "peak MB of broker, writer and API";
        context.results.record(LABEL, unit, tidemill.name(), tidemill.peak_megabytes());
    }
    let systems: [&mut dyn SystemUnderTest; 3] = [&mut on_mongodb, &mut embedded, &mut peer];
    for (system, initial_cpu_seconds) in systems.into_iter().zip(initial_cpu_seconds) {
        system.flush();
        let cpu_micros =
            (system.cpu_seconds() - initial_cpu_seconds) * 1e6 / peer_workload.measured_sample_count;
        context.results.record(LABEL, CPU_MICROS_UNIT, system.name(), cpu_micros);
        verify_stored_samples(system, &peer_workload.workload);
    }
}

/// Sends one round per second, without a final flush. Returns the system's CPU seconds after the warm-up.
fn send_in_real_time(encoded: &EncodedWorkload, system: &mut dyn SystemUnderTest) -> f64 {
    encoded.send_warm_up(system);
    let started_at = Instant::now();
    let initial_cpu_seconds = system.cpu_seconds();
    let requests_per_round = encoded.warm_up_requests.len();
    for (round_number, requests) in (1..).zip(encoded.measured_requests.chunks(requests_per_round)) {
        system.send_requests(requests);
        sleep(Duration::from_secs(round_number).saturating_sub(started_at.elapsed()));
    }
    initial_cpu_seconds
}
