//! The typed requests of the query engine.

use jiff::tz::TimeZone;
use tidemill_core::{
    DurationMs, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE, boundaries::Step, thresholds::Thresholds,
};

use crate::{error::QueryError, selection::Selector};

/// The series of a query, and their grouping.
#[derive(Debug, Clone)]
pub struct SeriesRequest {
    pub selector: Selector,
    /// The label to group by, or `*` for a single group. The series of a group must have the same unit.
    pub group_by: Option<String>,
}

impl From<Selector> for SeriesRequest {
    fn from(selector: Selector) -> SeriesRequest {
        SeriesRequest { selector, group_by: None }
    }
}

/// A half-open time range. Each query has its own default for an omitted bound.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TimeBounds {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

impl From<TimeRange> for TimeBounds {
    fn from(range: TimeRange) -> TimeBounds {
        TimeBounds { from: Some(range.from), to: Some(range.to) }
    }
}

impl TimeBounds {
    /// `to` defaults to `now`, and `from` to `default_duration` before `to`.
    pub fn resolve_recent(
        self,
        now: Timestamp,
        default_duration: DurationMs,
    ) -> Result<TimeRange, QueryError> {
        let to = self.to.unwrap_or(now);
        validate_range(self.from.unwrap_or(to - default_duration), to)
    }

    /// The bounds default to those of [`VALID_TIME_RANGE`].
    pub fn resolve_unbounded(self) -> Result<TimeRange, QueryError> {
        validate_range(self.from.unwrap_or(VALID_TIME_RANGE.from), self.to.unwrap_or(VALID_TIME_RANGE.to))
    }
}

fn validate_range(from: Timestamp, to: Timestamp) -> Result<TimeRange, QueryError> {
    if from <= to { Ok(TimeRange { from, to }) } else { Err(QueryError::InvalidRange { from, to }) }
}

/// How a range is divided into bins. Without `step` and `max_points`, a bin is one minute wide.
#[derive(Debug, Clone, Default)]
pub struct Binning {
    pub step: Option<Step>,
    /// Selects the smallest round step that gives at most this many bins. It excludes `step`.
    pub max_points: Option<usize>,
    /// The time zone to which bins are aligned. The default is UTC.
    pub time_zone: Option<TimeZone>,
}

#[derive(Debug, Clone)]
pub struct BinsRequest {
    pub series: SeriesRequest,
    pub bounds: TimeBounds,
    pub binning: Binning,
}

#[derive(Debug, Clone)]
pub struct AnomaliesRequest {
    pub series: SeriesRequest,
    pub bounds: TimeBounds,
    pub binning: Binning,
    pub thresholds: Thresholds,
}

#[derive(Debug, Clone)]
pub struct ExcursionsRequest {
    pub series: SeriesRequest,
    pub bounds: TimeBounds,
    pub thresholds: Thresholds,
}

#[derive(Debug, Clone)]
pub struct EventsRequest {
    pub series: SeriesRequest,
    pub bounds: TimeBounds,
}

#[derive(Debug, Clone)]
pub struct ActivityRequest {
    pub series: SeriesRequest,
    pub bounds: TimeBounds,
    /// The time zone of the weekdays and hours. The default is UTC.
    pub time_zone: Option<TimeZone>,
}

#[derive(Debug, Clone)]
pub struct SamplesRequest {
    pub series: SeriesName,
    pub bounds: TimeBounds,
}
