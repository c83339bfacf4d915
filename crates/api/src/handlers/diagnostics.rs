//! The status of the system, and the data that it rejected.

use axum::{Json, response::Response};

use crate::{
    context::RequestContext, error::ApiError, parameters::FormatParameter, query_string::parameter_set,
    responses::StatusResponse, tables,
};

pub(crate) async fn get_status(context: RequestContext) -> Json<StatusResponse> {
    Json(context.app.status_registry.collect_status(&context.app.diagnostics, &context.app.store_clock).await)
}

parameter_set!(
    struct RejectionsParameters {
        format: FormatParameter,
    }
);

pub(crate) async fn list_rejections(
    context: RequestContext,
    parameters: RejectionsParameters,
) -> Result<Response, ApiError> {
    let rejections = context.app.diagnostics.list_rejections().await?;
    Ok(tables::REJECTIONS.encode_rows(parameters.format.value, &rejections))
}

parameter_set!(
    struct LossesParameters {
        format: FormatParameter,
    }
);

pub(crate) async fn list_losses(
    context: RequestContext,
    parameters: LossesParameters,
) -> Result<Response, ApiError> {
    let losses = context.app.diagnostics.list_losses().await?;
    tables::LOSSES.stream_rows(&context, parameters.format.value, losses).await
}
