//! Compliance reports.

use axum::{
    Json,
    http::header::CONTENT_SECURITY_POLICY,
    response::{Html, IntoResponse, Response},
};
use jiff::tz::TimeZone;
use serde::Deserialize;
use tidemill_core::{SeriesPattern, TimeRange, Timestamp};
use tidemill_parsers::{parse_duration, parse_period};
use tidemill_query::{Selector, TimeBounds};
use tidemill_reports::{Report, ReportRequest};
use utoipa::{IntoParams, ToSchema};

use crate::{
    context::RequestContext,
    encoding::Format,
    error::ApiError,
    parameters::{RangeParameters, SelectorParameters, ThresholdParameters, TimeZoneParameter},
    query_string::parameter_set,
};

const REPORT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'";

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ReportFormat {
    #[default]
    Json,
    Rows,
    Csv,
    Html,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ReportOptions {
    /// Instead of from and to: today, yesterday, this-week, last-week, this-month, last-month, a date or a month
    period: Option<String>,
    /// The longest gap that does not affect a verdict, such as 5m
    tolerance: Option<String>,
    /// The title of the report
    title: Option<String>,
    /// The response format. rows is the same as json.
    #[serde(default)]
    #[param(inline)]
    format: ReportFormat,
}

parameter_set!(
    struct ReportParameters {
        selector: SelectorParameters,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        thresholds: ThresholdParameters,
        options: ReportOptions,
    }
);

impl ReportParameters {
    fn into_request(self, now: Timestamp) -> Result<ReportRequest, ApiError> {
        let selector = self.selector.into_selector()?;
        let bounds = self.range.to_bounds(&self.time_zone, now)?;
        let time_zone = self.time_zone.zone.unwrap_or(TimeZone::UTC);
        let tolerance = self.options.tolerance.as_deref().map_or(Ok(0), parse_duration);
        Ok(ReportRequest {
            range: resolve_range(self.options.period.as_deref(), bounds, &time_zone, now)?,
            thresholds: self.thresholds.to_thresholds_or_unbounded()?,
            tolerance: tolerance.map_err(|error| ApiError::invalid_parameter("tolerance", error))?,
            title: self.options.title.unwrap_or_else(|| format_default_title(&selector)),
            selector,
            time_zone,
        })
    }
}

pub(crate) async fn get_report(
    context: RequestContext,
    parameters: ReportParameters,
) -> Result<Response, ApiError> {
    let format = parameters.options.format;
    let report = Report::generate(&context.engine, &parameters.into_request(context.now)?).await?;
    Ok(match format {
        ReportFormat::Json | ReportFormat::Rows => Json(report).into_response(),
        ReportFormat::Csv => Format::Csv.build_response(report.render_csv()),
        ReportFormat::Html => {
            ([(CONTENT_SECURITY_POLICY, REPORT_SECURITY_POLICY)], Html(report.render_html())).into_response()
        }
    })
}

fn resolve_range(
    period: Option<&str>,
    bounds: TimeBounds,
    time_zone: &TimeZone,
    now: Timestamp,
) -> Result<TimeRange, ApiError> {
    let range = match (period, bounds.from, bounds.to) {
        (_, None, Some(_)) => {
            return Err(ApiError::bad_request(r#"parameter "to" requires the parameter "from""#));
        }
        (Some(_), Some(_), _) => {
            return Err(ApiError::bad_request(r#"specify the parameter "period" or "from", not both"#));
        }
        (period, None, None) => parse_period(period.unwrap_or("yesterday"), now, time_zone)
            .map_err(|error| ApiError::invalid_parameter("period", error))?,
        (None, Some(from), to) => TimeRange { from, to: to.unwrap_or(now) },
    };
    if range.from >= now.min(range.to) {
        let TimeRange { from, to } = range;
        let message =
            format!("the report's range has not begun or is empty (from={from}, to={to}, now={now})");
        return Err(ApiError::bad_request(message));
    }
    Ok(range)
}

fn format_default_title(selector: &Selector) -> String {
    match selector {
        Selector::Exact(name) => name.to_string(),
        Selector::Matching(patterns, _) => {
            format!("Report {}", Vec::from_iter(patterns.iter().map(SeriesPattern::as_str)).join(", "))
        }
    }
}
