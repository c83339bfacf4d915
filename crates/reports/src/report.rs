//! The contents of a report. Its serialized form is the response of `/api/v1/report`.

use jiff::tz::TimeZone;
use serde::{Serialize, Serializer};
use tidemill_core::{DurationMs, EventState, Timestamp, thresholds::ExcursionKind};

/// Ordered from worst to best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ComplianceStatus {
    Outside,
    /// No value was outside the thresholds, but the period has no data, deleted or lost data, or a gap longer
    /// than the tolerance.
    Unknown,
    Within,
}

impl ComplianceStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            ComplianceStatus::Outside => "outside",
            ComplianceStatus::Unknown => "unknown",
            ComplianceStatus::Within => "within",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IntervalKind {
    /// An interval outside the thresholds, or without data.
    Excursion(ExcursionKind),
    Event(EventState),
}

impl IntervalKind {
    pub fn as_str(self) -> &'static str {
        match self {
            IntervalKind::Excursion(kind) => kind.as_str(),
            IntervalKind::Event(state) => state.as_str(),
        }
    }
}

impl Serialize for IntervalKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// An excursion, a gap or an event.
#[derive(Debug, Serialize)]
pub struct ReportInterval {
    #[serde(rename = "state")]
    pub kind: IntervalKind,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The value that was furthest outside the thresholds. `None` for gaps and events.
    pub peak: Option<f64>,
}

#[derive(Debug, Default, Serialize)]
pub struct SeriesReport {
    pub series: String,
    pub unit: String,
    /// `None` for an event series.
    #[serde(rename = "verdict")]
    pub status: Option<ComplianceStatus>,
    /// The fraction of the period that has data.
    pub coverage: f64,
    pub min: Option<f64>,
    pub time_mean: Option<f64>,
    pub max: Option<f64>,
    /// The total time outside the thresholds or, for an event series, in events.
    pub duration: DurationMs,
    #[serde(rename = "entries")]
    pub intervals: Vec<ReportInterval>,
    /// Describes the damage for which the report has a gap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The number of further intervals, which the report is too large to list.
    #[serde(rename = "omitted")]
    pub omitted_count: usize,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub title: String,
    pub from: Timestamp,
    /// The requested end of the period, or `generated_at` if that is earlier.
    pub to: Timestamp,
    #[serde(rename = "made")]
    pub generated_at: Timestamp,
    pub below: Option<f64>,
    pub above: Option<f64>,
    pub tolerance: DurationMs,
    /// Stream series from the worst status to the best, followed by event series.
    pub series: Vec<SeriesReport>,
    #[serde(skip)]
    pub(crate) time_zone: TimeZone,
}

impl Report {
    /// Returns the number of series with each status, such as `1 outside, 2 unknown, 40 within`.
    pub fn format_headline(&self) -> String {
        let counts: Vec<_> = [ComplianceStatus::Outside, ComplianceStatus::Unknown, ComplianceStatus::Within]
            .into_iter()
            .filter_map(|status| {
                let count = self.series.iter().filter(|series| series.status == Some(status)).count();
                (count > 0).then(|| format!("{count} {}", status.as_str()))
            })
            .collect();
        if self.series.is_empty() {
            "no series matches".to_owned()
        } else if counts.is_empty() {
            "only events".to_owned()
        } else {
            counts.join(", ")
        }
    }

    /// Formats `time` in the report's time zone with a `strftime` format.
    pub(crate) fn format_local_time(&self, time: Timestamp, format: &str) -> String {
        time.to_jiff()
            .unwrap_or_default()
            .to_zoned_datetime(self.time_zone.clone())
            .strftime(format)
            .to_string()
    }
}
