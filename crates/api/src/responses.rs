//! The JSON bodies that this crate defines. The public types are shared with the command-line client.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Labels, SeriesKind, Timestamp};
use tidemill_storage::{DiskUsage, Rejection};
use utoipa::ToSchema;

use crate::external_schemas;

/// The body of every response with a 4xx or 5xx status.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorResponse {
    pub error: String,
}

/// One element of the response of `/api/v1/series`, for clients.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct SeriesRow {
    pub name: String,
    pub kind: SeriesKind,
    pub unit: String,
    pub labels: Labels,
    /// Samples before this time have been downsampled.
    pub samples_from: Option<Timestamp>,
}

#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct DeleteResponse {
    /// The deletion also applies to batches that were accepted up to this time and are still in flight.
    #[serde(rename = "time")]
    #[schema(value_type = i64)]
    pub effective_at: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct StatusResponse {
    #[schema(value_type = i64)]
    pub time: Timestamp,
    /// Failures of the broker connection or the store, which make this response incomplete.
    #[serde(rename = "faults")]
    pub errors: Vec<String>,
    pub sources: Vec<ComponentStatus>,
    pub services: Vec<ComponentStatus>,
    /// The most recent rejections.
    #[serde(rename = "rejects")]
    #[schema(value_type = Vec<external_schemas::Rejection>)]
    pub rejections: Vec<Rejection>,
    #[schema(value_type = external_schemas::DiskUsage)]
    pub disk: DiskUsage,
    /// The number of rows of `/api/v1/losses`.
    #[serde(rename = "losses")]
    pub loss_count: usize,
    /// The number of damaged documents in the store's quarantine.
    #[serde(rename = "quarantined")]
    pub quarantined_count: usize,
}

/// The status of a source or a service.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ComponentStatus {
    /// `source`, or the name of a service such as `stream-writer`.
    pub kind: String,
    pub name: String,
    /// Null for a source that publishes no status.
    #[schema(required)]
    pub online: Option<bool>,
    #[schema(required, value_type = Option<i64>)]
    pub last_contact: Option<Timestamp>,
    /// How far the component's clock is ahead of the API's, minus the transit time of its status report.
    #[schema(required, value_type = Option<i64>)]
    pub skew: Option<DurationMs>,
    /// Failures that prevent the component from working.
    #[serde(rename = "faults")]
    pub errors: Vec<String>,
    /// Problems that do not prevent the component from working.
    #[serde(rename = "notices")]
    pub warnings: Vec<String>,
    pub gauges: BTreeMap<String, i64>,
}
