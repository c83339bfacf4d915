//! Deletion of readings, the only mutation in the API.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tidemill_admin::DeleteTarget;
use tidemill_core::TimeRange;
use utoipa::IntoParams;

use crate::{
    context::RequestContext,
    error::ApiError,
    parameters::{SeriesParameter, TimeZoneParameter},
    query_string::parameter_set,
    responses::DeleteResponse,
};

/// Neither bound has a default, so that an omission cannot delete a whole series.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RequiredRangeParameters {
    /// The start of the range: RFC 3339, epoch milliseconds, now, or relative such as -2h
    from: String,
    /// The exclusive end of the range, in the same formats as from
    to: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ReplacementParameter {
    /// True if new readings for all of the range follow, so that it does not become a gap
    replace: Option<bool>,
}

parameter_set!(
    struct DeleteParameters {
        series: SeriesParameter,
        range: RequiredRangeParameters,
        replacement: ReplacementParameter,
        time_zone: TimeZoneParameter,
    }
);

pub(crate) async fn delete_readings(
    context: RequestContext,
    parameters: DeleteParameters,
) -> Result<Response, ApiError> {
    let range = TimeRange {
        from: parameters.time_zone.parse_time("from", &parameters.range.from, context.now)?,
        to: parameters.time_zone.parse_time("to", &parameters.range.to, context.now)?,
    };
    let admin = &context.app.admin;
    let operation = admin.plan_delete(DeleteTarget::Series(parameters.series.name), range).await?;
    let operation = operation.with_replacement(parameters.replacement.replace.unwrap_or(false));
    let result = admin.execute(&context.actor, operation).await?;
    Ok(Json(DeleteResponse { effective_at: result.effective_at }).into_response())
}
