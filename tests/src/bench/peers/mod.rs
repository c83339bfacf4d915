//! The databases that Tidemill is compared with. Each receives writes directly, without a broker.

mod client;
mod influxdb;
mod mongo;
mod victoria_metrics;

pub use influxdb::InfluxDb;
pub use mongo::MongoDb;
pub use victoria_metrics::VictoriaMetrics;
