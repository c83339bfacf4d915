//! Current and past alerts.

use axum::response::Response;
use tidemill_core::DAY;

use crate::{
    context::RequestContext,
    error::ApiError,
    parameters::{FormatParameter, RangeParameters, TimeZoneParameter},
    query_string::parameter_set,
    tables,
};

parameter_set!(
    struct AlertsParameters {
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        format: FormatParameter,
    }
);

pub(crate) async fn list_alerts(
    context: RequestContext,
    parameters: AlertsParameters,
) -> Result<Response, ApiError> {
    let bounds = parameters.range.to_bounds(&parameters.time_zone, context.now)?;
    let alerts = context.app.alerts.list_alerts(bounds.resolve_recent(context.now, DAY)?).await?;
    Ok(tables::ALERTS.encode_rows(parameters.format.value, &alerts))
}
