//! The result of a recommendation. Its serialized form is the response of `/api/v1/advice`.

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Timestamp};

/// Rates are per day of covered time, so gaps do not lower them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recommendation {
    pub series: String,
    pub unit: String,
    /// The time of the first analyzed sample.
    pub from: Timestamp,
    /// The time of the last analyzed sample.
    pub to: Timestamp,
    /// The rate of samples or events.
    pub readings_per_day: f64,
    pub changes_per_day: f64,
    /// The median time between two changes of the value.
    #[serde(rename = "usual_run_ms")]
    pub median_run_ms: Option<DurationMs>,
    /// The fraction of 100 ms slots that contain no change.
    pub sparsity: f64,
    /// The widest slot whose losses are tolerable.
    #[serde(rename = "rhythm_ms")]
    pub max_slot_ms: Option<DurationMs>,
    pub bursts_per_day: f64,
    #[serde(rename = "options")]
    pub candidates: Vec<ViewCandidate>,
    /// The name of one of `candidates`.
    #[serde(rename = "recommendation")]
    pub recommended_candidate: String,
    pub reason: String,
    /// The TOML that enables the recommended candidate.
    pub configuration: String,
}

/// The cost and the losses of one way to store a series.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ViewCandidate {
    pub name: String,
    /// The size as BSON, before MongoDB compresses it.
    pub bytes_per_day: f64,
    pub documents_per_day: f64,
    /// Assumes live data, for which the open document is rewritten every minute.
    pub writes_per_day: f64,
    /// The fraction of the value changes that the documents do not contain.
    pub lost_changes: f64,
    /// The maximum difference between a sample and the value of its slot.
    #[serde(rename = "largest_error")]
    pub max_error: f64,
    pub lost_bursts_per_day: f64,
}
