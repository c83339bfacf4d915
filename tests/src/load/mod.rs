//! Measurements under load. They report numbers and assert no thresholds, so they are not part of the suite.

mod backlog;
mod edge_cost;
mod ingest_cost;
mod migration;
mod scaling;
mod visibility;
mod workload;

pub use backlog::{BacklogReport, measure_backlog_drain};
pub use edge_cost::print_edge_cost;
pub use ingest_cost::{ProcessCost, measure_ingest_cost};
pub use migration::{MigrationArgs, run_migration_trial};
pub use scaling::measure_throughput;
pub use visibility::measure_visibility_latencies;
