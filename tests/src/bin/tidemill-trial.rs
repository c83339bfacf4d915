//! Long fault tests, benchmarks and load measurements. `tests/trial` installs the servers and runs this binary.

use clap::Parser;
use tidemill_core::SeriesKind;
use tidemill_tests::{Topology, bench, compose, faults, load};

#[derive(Parser)]
enum Command {
    /// Benchmark Tidemill against VictoriaMetrics, InfluxDB, MongoDB and Mosquitto
    Bench(bench::BenchmarkArgs),
    /// Inject overlapping faults into the real processes, and verify the data against the sources' ledgers
    Faults(faults::Plan),
    /// Measure the sustained throughput of one and of four writers of each kind, each with a CPU quota
    Scaling {
        /// CPU quota of each writer, in percent of one core
        #[arg(long, default_value_t = 5)]
        cpu_percent: u32,
        #[arg(long, default_value_t = 40)]
        seconds: u64,
    },
    /// Measure CPU time per sample and peak memory of broker, stream-writer and mongod, for 10,000 live series
    Cost {
        /// Samples of each series in a batch, from 1 to 10
        #[arg(long, default_value_t = 10)]
        per_batch: usize,
        #[arg(long, default_value_t = 60)]
        seconds: i64,
    },
    /// Measure how long a backlog of 100 series at 10 Hz takes to drain while live readings continue
    Backlog {
        #[arg(long, value_enum)]
        store: Topology,
        #[arg(long, default_value_t = 3600)]
        seconds: i64,
    },
    /// Measure the latency from a bricklet's callback until the API returns the sample
    Visibility {
        #[arg(long, value_enum)]
        store: Topology,
        #[arg(long, default_value_t = 60)]
        seconds: u64,
    },
    /// Measure the edge's CPU, memory and disk writes, and the CPU of a Python script for the same callbacks
    Edge {
        #[arg(long, default_value_t = 180)]
        seconds: u64,
    },
    /// Migrate a year of history that a format 1 release has written, and measure the time and the memory
    Migration(load::MigrationArgs),
    /// Test the Docker Compose deployment; run this through tests/compose
    Compose,
    /// Run one generated source of the fault suite
    #[command(hide = true)]
    Source(faults::SourceArgs),
}

fn main() {
    match Command::parse() {
        Command::Bench(arguments) => bench::run(arguments),
        Command::Faults(plan) => println!("{:#?}", faults::run(plan)),
        Command::Scaling { cpu_percent, seconds } => {
            for kind in SeriesKind::ALL {
                let [one_writer_rate, four_writer_rate] = [1, 4]
                    .map(|writer_count| load::measure_throughput(kind, writer_count, cpu_percent, seconds));
                let ratio = four_writer_rate / one_writer_rate;
                println!(
                    "{kind}: one writer {one_writer_rate:.0}/s, four {four_writer_rate:.0}/s, ratio {ratio:.2}"
                );
            }
        }
        Command::Cost { per_batch, seconds } => {
            for cost in load::measure_ingest_cost(per_batch, seconds) {
                let load::ProcessCost { name, cpu_micros_per_sample, peak_megabytes } = cost;
                println!("{name}: {cpu_micros_per_sample:.2} µs a sample, {peak_megabytes:.0} MB");
            }
        }
        Command::Backlog { store, seconds } => println!("{:?}", load::measure_backlog_drain(store, seconds)),
        Command::Visibility { store, seconds } => {
            let latencies = load::measure_visibility_latencies(store, seconds);
            let sample_count = latencies.len();
            println!(
                "{sample_count} samples: median {} ms, slowest {} ms",
                latencies[sample_count / 2],
                latencies[sample_count - 1]
            );
        }
        Command::Edge { seconds } => load::print_edge_cost(seconds),
        Command::Migration(arguments) => load::run_migration_trial(arguments),
        Command::Compose => compose::run(),
        Command::Source(arguments) => arguments.run_source(),
    }
}
