//! The benchmark's command line, and the loop that runs the selected scenarios.

use std::{fs, path::PathBuf};

use clap::ValueEnum;

use super::{
    brokers, context::BenchmarkContext, disk_usage, ingest, queries, real_time, results::ResultTable, views,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scenario {
    Live,
    Backlog,
    Hotel,
    #[value(name = "models")]
    Views,
    Events,
    Brokers,
    #[value(name = "bytes")]
    DiskUsage,
    Queries,
    /// Takes ten minutes, and runs only if it is named
    RealTime,
}

#[derive(clap::Args)]
pub struct BenchmarkArgs {
    /// The scenarios to run [default: all]
    #[arg(value_enum, value_name = "WORKS")]
    scenarios: Vec<Scenario>,
    #[arg(long = "runs", value_name = "RUNS", default_value_t = 3)]
    run_count: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run each scenario once with minimal data, as a smoke test of the benchmark
    #[arg(long = "tiny")]
    is_tiny: bool,
    /// Also write the results to FILE as JSON
    #[arg(long = "json", value_name = "FILE")]
    json_path: Option<PathBuf>,
}

/// Runs the selected scenarios, and prints the results as a Markdown table.
pub fn run(BenchmarkArgs { scenarios, run_count, seed, is_tiny, json_path }: BenchmarkArgs) {
    let mut context = BenchmarkContext { results: ResultTable::default(), seed, is_tiny };
    let is_selected = |scenario: &Scenario| {
        if scenarios.is_empty() {
            is_tiny || *scenario != Scenario::RealTime
        } else {
            scenarios.contains(scenario)
        }
    };
    let run_count = if is_tiny { 1 } else { run_count };
    for _ in 0..run_count {
        for scenario in Scenario::value_variants().iter().copied().filter(is_selected) {
            run_scenario(scenario, &mut context);
        }
    }
    print!("{}", context.results.to_markdown());
    if let Some(json_path) = json_path {
        fs::write(json_path, context.results.to_json().to_string()).unwrap();
    }
}

fn run_scenario(scenario: Scenario, context: &mut BenchmarkContext) {
    match scenario {
        Scenario::Live => ingest::measure_live(context),
        Scenario::Backlog => ingest::measure_backlog(context),
        Scenario::Hotel => ingest::measure_hotel(context),
        Scenario::Views => views::measure_views(context),
        Scenario::Events => ingest::measure_events(context),
        Scenario::Brokers => brokers::measure_brokers(context),
        Scenario::DiskUsage => disk_usage::measure_disk_usage(context),
        Scenario::Queries => queries::measure_queries(context),
        Scenario::RealTime => real_time::measure_real_time(context),
    }
}
