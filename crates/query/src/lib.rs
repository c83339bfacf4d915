//! The read path: typed requests and results on top of storage's read handle.
//!
//! [`QueryEngine`] has one method per use case. It selects series, applies defaults and limits, merges the
//! results of a group, and retries a read that a concurrent mutation invalidated. [`SeriesReader`] computes
//! results for a single series.

mod analytics;
mod budget;
mod engine;
mod error;
mod reader;
mod request;
mod rows;
mod selection;
mod series_set;
#[cfg(test)]
mod tests;
mod use_cases;

pub use analytics::{ActivityCell, Correlation};
pub use budget::{MemoryBudget, Reservation};
pub use engine::QueryEngine;
pub use error::{QueryError, RetryableError, retry_stale_reads};
pub use reader::{Anomalies, Increase, LatestValue, SampleCursor, SeriesReader};
pub use request::{
    ActivityRequest, AnomaliesRequest, Binning, BinsRequest, EventsRequest, ExcursionsRequest,
    SamplesRequest, SeriesRequest, TimeBounds,
};
pub use rows::{Backpressure, MAX_ROWS, RowSet, RowSink, RowSource};
pub use selection::{SelectedSeries, Selector};
pub use tidemill_storage::DamagedRange;
pub use use_cases::{AnomalySummary, HeldValue};
