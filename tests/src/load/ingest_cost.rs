//! The CPU time and memory that real-time ingestion needs.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};
use tidemill_core::SeriesKind;

use super::workload::generate_one_second;
use crate::{ChildProcess, Pipeline, TestProducer, Topology, now, wait_until};

const SOURCE_COUNT: usize = 100;

pub struct ProcessCost {
    pub name: String,
    pub cpu_micros_per_sample: f64,
    pub peak_megabytes: f64,
}

/// Measures the broker, the stream writer and `mongod` until every sample is compacted. For `seconds`, each of
/// 100 sources publishes one batch per second with `samples_per_series` samples of 100 series.
pub fn measure_ingest_cost(samples_per_series: usize, seconds: i64) -> Vec<ProcessCost> {
    let mut pipeline = Pipeline::start_with_default_compaction(Topology::Standalone);
    pipeline.writer_flags.push(format!("--fold-interval={seconds}s"));
    pipeline.add_writer(SeriesKind::Stream).http.wait_until_ready();
    let producers: Vec<_> =
        (0..SOURCE_COUNT).map(|source_index| pipeline.start_producer(&format!("s{source_index}"))).collect();
    let mut rng = StdRng::seed_from_u64(1);
    let writer = &pipeline.writers[0];
    let processes = [pipeline.broker.as_ref().unwrap(), &writer.process, &pipeline.database.servers[0].0];
    let get_compacted_count = || writer.http.get_metric("tidemill_stream_writer_folded_readings_total");

    // The warm-up excludes the one-time cost of registering the series.
    let warm_up_count = publish_in_real_time(&producers, samples_per_series, 1, &mut rng);
    wait_until("the warm-up samples are compacted", || get_compacted_count() >= warm_up_count);
    let initial_cpu_seconds = processes.map(ChildProcess::cpu_seconds);
    let sample_count = publish_in_real_time(&producers, samples_per_series, seconds, &mut rng);
    wait_until("all samples are compacted", || get_compacted_count() >= warm_up_count + sample_count);
    processes
        .into_iter()
        .zip(initial_cpu_seconds)
        .map(|(process, initial_cpu_seconds)| ProcessCost {
            name: process.name.clone(),
            cpu_micros_per_sample: (process.cpu_seconds() - initial_cpu_seconds) * 1e6 / sample_count,
            peak_megabytes: process.peak_megabytes(),
        })
        .collect()
}

/// Commits one batch per producer and second, evenly spaced. Returns the number of samples once all are
/// acknowledged.
fn publish_in_real_time(
    producers: &[TestProducer],
    samples_per_series: usize,
    seconds: i64,
    rng: &mut StdRng,
) -> f64 {
    let started_at = Instant::now();
    let mut sample_count = 0;
    for batch_index in 0..seconds as usize * producers.len() {
        let due_at = started_at + Duration::from_secs(batch_index as u64) / producers.len() as u32;
        sleep(due_at.saturating_duration_since(Instant::now()));
        let source_index = batch_index % producers.len();
        let mut readings = generate_one_second(SeriesKind::Stream, source_index, now(), rng);
        for column in &mut readings.streams {
            column.records.truncate(samples_per_series);
        }
        producers[source_index].commit(&readings);
        sample_count += readings.reading_count();
    }
    producers.iter().for_each(TestProducer::wait_until_acknowledged);
    sample_count as f64
}
