//! The documents of materialized views, and recommendations on which view to enable.

use axum::{
    Json,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tidemill_policy::ViewKind;
use tidemill_views::{DocumentsRequest, FleetRequest, RecommendationRequest, ViewReader};
use utoipa::IntoParams;

use crate::{
    context::RequestContext,
    encoding::{
        documents::{convert_to_json, write_documents},
        streaming::stream_body,
    },
    error::ApiError,
    parameters::{RangeParameters, SelectorParameters, TimeZoneParameter, deserialize_from_str},
    query_string::parameter_set,
};

/// An estimate for a batch of documents with its JSON, or for the points that a recommendation analyzes.
const VIEW_WORKING_BYTES: usize = 48 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FleetDocumentParameters {
    /// The name of a fleet group. Without it, the response lists the groups of the selected series.
    group: Option<String>,
    /// With group, a time within the window. The default is the latest closed window.
    #[serde(rename = "at")]
    time: Option<String>,
    /// With group, the page number, from 1
    page: Option<usize>,
}

parameter_set!(
    struct FleetParameters {
        selector: SelectorParameters,
        document: FleetDocumentParameters,
        time_zone: TimeZoneParameter,
    }
);

pub(crate) async fn get_fleet(
    context: RequestContext,
    parameters: FleetParameters,
) -> Result<Response, ApiError> {
    let FleetDocumentParameters { group, time, page } = parameters.document;
    let views = ViewReader::new(context.engine);
    let Some(group) = group else {
        if let Some(name) = time.map(|_| "at").or(page.map(|_| "page")) {
            return Err(ApiError::bad_request(format!(
                r#"parameter {name:?} requires the parameter "group""#
            )));
        }
        return Ok(
            Json(views.list_fleet_groups(&parameters.selector.into_selector()?).await?).into_response()
        );
    };
    if let Some(name) = parameters.selector.find_given_name() {
        return Err(ApiError::bad_request(format!(r#"parameter {name:?} cannot be combined with "group""#)));
    }
    let time = time.map(|text| parameters.time_zone.parse_time("at", &text, context.now)).transpose()?;
    let document = views.get_fleet_document(&FleetRequest { group, time, page }).await?;
    Ok(Json(convert_to_json(&document)?).into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ViewParameter {
    /// The materialized view: hours, bins, fleet or changes
    #[serde(rename = "model", deserialize_with = "deserialize_from_str")]
    #[param(value_type = String)]
    kind: ViewKind,
}

parameter_set!(
    struct DocumentsParameters {
        view: ViewParameter,
        selector: SelectorParameters,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
    }
);

pub(crate) async fn list_documents(
    context: RequestContext,
    parameters: DocumentsParameters,
) -> Result<Response, ApiError> {
    let request = DocumentsRequest {
        view: parameters.view.kind,
        selector: parameters.selector.into_selector()?,
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
    };
    context.engine.reservation().reserve_working_memory(VIEW_WORKING_BYTES).await?;
    let encode = |cursor| stream_body(&context, |writer| write_documents(cursor, writer));
    let body = ViewReader::new(context.engine.clone()).query_documents(&request, encode).await?;
    Ok(([(CONTENT_TYPE, "application/jsonl")], body).into_response())
}

parameter_set!(
    struct RecommendationsParameters {
        selector: SelectorParameters,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
    }
);

pub(crate) async fn list_recommendations(
    context: RequestContext,
    parameters: RecommendationsParameters,
) -> Result<Response, ApiError> {
    let request = RecommendationRequest {
        selector: parameters.selector.into_selector()?,
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
    };
    context.engine.reservation().reserve_working_memory(VIEW_WORKING_BYTES).await?;
    Ok(Json(ViewReader::new(context.engine).recommend_views(&request).await?).into_response())
}
