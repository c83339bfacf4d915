//! Queries that combine several series: correlation and weekly activity.

use axum::response::Response;
use tidemill_query::{ActivityRequest, BinsRequest};

use crate::{
    context::RequestContext,
    error::ApiError,
    parameters::{
        BinningParameters, FormatParameter, RangeParameters, SelectorParameters, TimeZoneParameter,
    },
    query_string::parameter_set,
    tables,
};

parameter_set!(
    struct CorrelationParameters {
        selector: SelectorParameters,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        binning: BinningParameters,
        format: FormatParameter,
    }
);

pub(crate) async fn get_correlation(
    context: RequestContext,
    parameters: CorrelationParameters,
) -> Result<Response, ApiError> {
    let request = BinsRequest {
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
        series: parameters.selector.into_selector()?.into(),
        binning: parameters.binning.into_binning(parameters.time_zone),
    };
    let correlations = context.engine.query_correlation(&request).await?;
    Ok(tables::CORRELATIONS.encode_rows(parameters.format.value, &correlations))
}

parameter_set!(
    struct ActivityParameters {
        selector: SelectorParameters,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        format: FormatParameter,
    }
);

pub(crate) async fn get_activity(
    context: RequestContext,
    parameters: ActivityParameters,
) -> Result<Response, ApiError> {
    let request = ActivityRequest {
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
        series: parameters.selector.into_selector()?.into(),
        time_zone: parameters.time_zone.zone,
    };
    let cells = context.engine.query_activity(&request).await?;
    Ok(tables::ACTIVITY.encode_rows(parameters.format.value, &cells))
}
