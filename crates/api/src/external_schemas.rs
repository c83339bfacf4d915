//! Schemas of the JSON bodies that other crates or the streaming encoders produce.
//!
//! Declaring them here keeps utoipa out of the lower layers. The tests validate the responses of the query
//! routes against them.
#![expect(dead_code, reason = "these types only declare schemas, and are never constructed")]

use utoipa::ToSchema;

#[derive(ToSchema)]
pub(crate) struct SampleColumns {
    time: Vec<i64>,
    value: Vec<f64>,
    gaps: Vec<Gap>,
}

/// An interval in which the stream had no held value.
#[derive(ToSchema)]
struct Gap {
    start: i64,
    end: i64,
}

#[derive(ToSchema)]
pub(crate) struct SampleRow {
    time: i64,
    value: f64,
}

#[derive(ToSchema)]
pub(crate) struct FleetDocument {
    group: String,
    start: i64,
    end: i64,
    page: u32,
    pages: u32,
    /// The number of members on all pages.
    member_count: u32,
    members: Vec<FleetMember>,
}

#[derive(ToSchema)]
struct FleetMember {
    series: String,
    unit: String,
    count: u32,
    #[schema(required)]
    min: Option<f64>,
    #[schema(required)]
    max: Option<f64>,
    #[schema(required)]
    mean: Option<f64>,
    #[schema(required)]
    time_mean: Option<f64>,
    coverage: f64,
}

#[derive(ToSchema)]
pub(crate) struct Recommendation {
    series: String,
    unit: String,
    from: i64,
    to: i64,
    readings_per_day: f64,
    changes_per_day: f64,
    /// The median interval between changes.
    #[schema(required)]
    usual_run_ms: Option<i64>,
    /// The fraction of 100 ms slots without a change.
    sparsity: f64,
    /// The widest slot with a negligible loss.
    #[schema(required)]
    rhythm_ms: Option<i64>,
    bursts_per_day: f64,
    options: Vec<ViewCandidate>,
    /// The name of one of the options.
    recommendation: String,
    reason: String,
    /// The TOML configuration that enables the recommended view.
    configuration: String,
}

#[derive(ToSchema)]
struct ViewCandidate {
    name: String,
    bytes_per_day: f64,
    documents_per_day: f64,
    writes_per_day: f64,
    /// The fraction of the changes that the view does not show.
    lost_changes: f64,
    largest_error: f64,
    lost_bursts_per_day: f64,
}

#[derive(ToSchema)]
pub(crate) struct Report {
    title: String,
    from: i64,
    to: i64,
    /// When the report was generated.
    made: i64,
    #[schema(required)]
    below: Option<f64>,
    #[schema(required)]
    above: Option<f64>,
    tolerance: i64,
    series: Vec<SeriesReport>,
}

#[derive(ToSchema)]
struct SeriesReport {
    series: String,
    unit: String,
    /// outside, unknown or within. Null for an event series.
    #[schema(required)]
    verdict: Option<String>,
    coverage: f64,
    #[schema(required)]
    min: Option<f64>,
    #[schema(required)]
    time_mean: Option<f64>,
    #[schema(required)]
    max: Option<f64>,
    /// The total duration of the excursions or events.
    duration: i64,
    entries: Vec<ReportInterval>,
    /// Present if damaged data is a gap in the report.
    #[schema(nullable = false)]
    error: Option<String>,
    /// The number of entries that are left out because the report is too large.
    omitted: i64,
}

#[derive(ToSchema)]
struct ReportInterval {
    /// above, below, unwatched, or the state of an event.
    state: String,
    start: i64,
    end: i64,
    #[schema(required)]
    peak: Option<f64>,
}

#[derive(ToSchema)]
pub(crate) struct Rejection {
    topic: String,
    /// Empty if the whole message was rejected.
    series: String,
    reason: String,
    payload: String,
    count: i64,
    time: i64,
}

/// In bytes. Null if the store does not report the value.
#[derive(ToSchema)]
pub(crate) struct DiskUsage {
    #[schema(required)]
    used: Option<u64>,
    #[schema(required)]
    free: Option<u64>,
}

#[derive(ToSchema)]
pub(crate) struct Session {
    login_needed: bool,
    #[schema(required)]
    name: Option<String>,
}

#[derive(ToSchema)]
pub(crate) struct SessionUser {
    /// Null after a logout.
    #[schema(required)]
    name: Option<String>,
}

#[derive(ToSchema)]
pub(crate) struct Credentials {
    name: String,
    password: String,
}

/// An OpenAPI 3.1 document. The OpenAPI specification defines its other properties.
#[derive(ToSchema)]
pub(crate) struct OpenApiDocument {
    openapi: String,
    info: OpenApiInfo,
}

#[derive(ToSchema)]
struct OpenApiInfo {
    title: String,
    version: String,
}
