//! The time that a backlog takes to drain, and its effect on live readings.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};
use tidemill_bus::Priority;
use tidemill_core::{DurationMs, SECOND, SeriesKind};

use super::workload::generate_one_second;
use crate::{Pipeline, TestProducer, Topology, build_samples, now};

const LIVE_SERIES: &str = "load/fresh/temperature";

#[derive(Debug)]
pub struct BacklogReport {
    pub sample_count: usize,
    pub duration: Duration,
    /// The maximum age of the latest live sample that the API returned.
    pub max_staleness_ms: DurationMs,
    /// The name and the peak memory of each service.
    pub peak_megabytes: Vec<(String, f64)>,
}

/// Drains a backlog of `backlog_seconds` of 100 series at 10 Hz, while its source also commits live samples.
pub fn measure_backlog_drain(topology: Topology, backlog_seconds: i64) -> BacklogReport {
    let mut pipeline = Pipeline::start_with_default_compaction(topology);
    pipeline.add_writer(SeriesKind::Stream).http.wait_until_ready();
    let producer = TestProducer::offline(pipeline.path(), "late");
    let mut rng = StdRng::seed_from_u64(1);
    let mut sample_count = 0;
    for remaining_batches in (1..=backlog_seconds).rev() {
        let start = now().floor_to(SECOND) - remaining_batches * 2 * SECOND;
        let readings = generate_one_second(SeriesKind::Stream, 0, start, &mut rng);
        producer.outbox.commit(&readings, now(), Priority::Backlog).unwrap();
        sample_count += readings.reading_count();
    }

    let started_at = Instant::now();
    let connected_at = now();
    let mut max_staleness_ms = 0;
    producer.connect(pipeline.mqtt_port);
    while producer.count_pending_batches() > 1 {
        producer.commit(&build_samples(LIVE_SERIES, [(now(), 1.0)]));
        sleep(Duration::from_millis(100));
        let latest_time =
            pipeline.api.get_samples(LIVE_SERIES).ok().and_then(|samples| samples.time.last().copied());
        max_staleness_ms = max_staleness_ms.max(now() - latest_time.unwrap_or(connected_at));
    }
    let services = pipeline.broker.iter().chain([&pipeline.writers[0].process, &pipeline.api_server]);
    let peak_megabytes =
        services.map(|service| (service.name.clone(), service.peak_megabytes().round())).collect();
    BacklogReport { sample_count, duration: started_at.elapsed(), max_staleness_ms, peak_megabytes }
}
