//! Compliance reports: whether series stayed within their thresholds during a period, as JSON, HTML or CSV.

mod csv_output;
mod generation;
mod html_output;
mod interval_limit;
mod report;
#[cfg(test)]
mod tests;

pub use generation::ReportRequest;
pub use report::{ComplianceStatus, IntervalKind, Report, ReportInterval, SeriesReport};
