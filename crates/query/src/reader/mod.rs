//! Computes results for a single series.

mod anomalies;
mod bins;
mod coverage;
mod events;
#[cfg(test)]
mod gap_tests;
mod increase;
mod latest;
mod lost_events;
mod samples;
mod series_reader;
mod visitor;

pub use anomalies::Anomalies;
pub use increase::Increase;
pub use latest::LatestValue;
pub use samples::SampleCursor;
pub use series_reader::SeriesReader;
