//! Ingest throughput and CPU time per reading, at maximum speed.

use std::time::Instant;

use tidemill_core::{SECOND, SeriesKind};

use super::{
    context::BenchmarkContext,
    peers::{InfluxDb, MongoDb, VictoriaMetrics},
    results::{CPU_MICROS_UNIT, ResultTable},
    system::{EncodedWorkload, SystemUnderTest, verify_stored_samples},
    tidemill::Tidemill,
    workload::{DataPattern, Workload},
};
use crate::Topology;

type PeerFactory = fn(DataPattern) -> Box<dyn SystemUnderTest>;

const VICTORIA_METRICS: PeerFactory = |_| Box::new(VictoriaMetrics::start());
const INFLUXDB: PeerFactory = |_| Box::new(InfluxDb::start());
const MONGODB: PeerFactory = |pattern| Box::new(MongoDb::start(pattern));

struct IngestCase {
    label: &'static str,
    workload: Workload,
    peers: &'static [PeerFactory],
    /// Tidemill ingests this multiple of the workload's rounds, so that the data of its one compaction spans a
    /// realistic compaction interval.
    tidemill_round_multiplier: usize,
    reports_peak_memory: bool,
}

/// The workload lasts ten minutes, which is the compaction interval for 10,000 series.
pub fn measure_live(context: &mut BenchmarkContext) {
    let workload = context.build_workload("live", DataPattern::Sound, 10_000, SECOND, 600);
    let case = IngestCase::new("Live sound", workload, &[VICTORIA_METRICS, INFLUXDB, MONGODB]);
    IngestCase { reports_peak_memory: true, ..case }.run(&mut context.results);
}

pub fn measure_backlog(context: &mut BenchmarkContext) {
    let workload = context.build_workload("backlog", DataPattern::Sound, 400, 100 * SECOND, 200);
    IngestCase::new("Backlog", workload, &[VICTORIA_METRICS]).run(&mut context.results);
}

/// The workload lasts ten minutes, and the compaction interval for 100,000 series is one hour.
pub fn measure_hotel(context: &mut BenchmarkContext) {
    let workload = context.build_workload("hotel", DataPattern::Hotel, 100_000, 5 * SECOND, 120);
    let case = IngestCase::new("Hotel", workload, &[VICTORIA_METRICS, INFLUXDB, MONGODB]);
    IngestCase { tidemill_round_multiplier: 6, ..case }.run(&mut context.results);
}

pub fn measure_events(context: &mut BenchmarkContext) {
    for (label, round_duration, round_count) in
        [("Events, open and then closed", 20 * SECOND, 200), ("Events, backlog", 2000 * SECOND, 8)]
    {
        let workload =
            context.build_workload("events", DataPattern::Events, 1000, round_duration, round_count);
        IngestCase::new(label, workload, &[MONGODB]).run(&mut context.results);
    }
}

impl IngestCase {
    fn new(label: &'static str, workload: Workload, peers: &'static [PeerFactory]) -> IngestCase {
        IngestCase { label, workload, peers, tidemill_round_multiplier: 1, reports_peak_memory: false }
    }

    fn run(&self, results: &mut ResultTable) {
        self.measure_tidemill(results);
        for start_peer in self.peers {
            let mut peer = start_peer(self.workload.pattern);
            let encoded = EncodedWorkload::new(&*peer, &self.workload);
            self.measure_system(&mut *peer, &encoded, results);
        }
    }

    fn measure_tidemill(&self, results: &mut ResultTable) {
        let kind =
            if self.workload.pattern == DataPattern::Events { SeriesKind::Event } else { SeriesKind::Stream };
        let round_count = self.workload.round_count * self.tidemill_round_multiplier;
        let workload = Workload { round_count, ..self.workload };
        // Both topologies receive the same requests.
        let mut encoded = None;
        for topology in [Topology::Standalone, Topology::Embedded] {
            let mut tidemill = Tidemill::start(topology, kind);
            let encoded = encoded.get_or_insert_with(|| EncodedWorkload::new(&tidemill, &workload));
            self.measure_system(&mut tidemill, encoded, results);
            if self.reports_peak_memory {
                let unit = "peak MB of broker, writers and API";
                results.record(self.label, unit, tidemill.name(), tidemill.peak_megabytes_including_flush());
            }
        }
    }

    fn measure_system(
        &self,
        system: &mut dyn SystemUnderTest,
        encoded: &EncodedWorkload,
        results: &mut ResultTable,
    ) {
        encoded.send_warm_up(system);
        let started_at = Instant::now();
        let initial_cpu_seconds = system.cpu_seconds();
        system.send_requests(&encoded.measured_requests);
        system.flush();
        let elapsed_seconds = started_at.elapsed().as_secs_f64();
        let cpu_seconds = system.cpu_seconds() - initial_cpu_seconds;

        verify_stored_samples(system, &encoded.workload);
        let sample_count = encoded.measured_sample_count;
        results.record(self.label, "readings/s", system.name(), sample_count / elapsed_seconds);
        results.record(self.label, CPU_MICROS_UNIT, system.name(), cpu_seconds * 1e6 / sample_count);
    }
}
