//! The benchmark. Tidemill and its peers ingest the same seeded data, and each must return that data.

mod brokers;
mod context;
mod disk_usage;
mod ingest;
mod peers;
mod publisher;
mod queries;
mod real_time;
mod results;
mod runner;
mod system;
mod tidemill;
mod views;
mod workload;

pub use runner::{BenchmarkArgs, run};
