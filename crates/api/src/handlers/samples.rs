//! The raw data of one stream, as a streamed response.

use axum::response::Response;
use tidemill_query::SamplesRequest;

use crate::{
    context::RequestContext,
    encoding::{
        Format,
        samples::{write_points, write_samples},
        streaming::stream_body,
    },
    error::ApiError,
    parameters::{FormatParameter, RangeParameters, SeriesParameter, TimeZoneParameter},
    query_string::parameter_set,
};

parameter_set!(
    struct SamplesParameters {
        series: SeriesParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        format: FormatParameter,
    }
);

pub(crate) async fn get_samples(
    context: RequestContext,
    parameters: SamplesParameters,
) -> Result<Response, ApiError> {
    let now = context.now;
    let format = parameters.format.value;
    let bounds = parameters.range.to_bounds(&parameters.time_zone, now)?;
    let request = SamplesRequest { series: parameters.series.name, bounds };
    let encode = |cursor| stream_body(&context, move |writer| write_samples(cursor, format, now, writer));
    Ok(format.build_response(context.engine.query_samples(&request, encode).await?))
}

parameter_set!(
    struct PointsParameters {
        series: SeriesParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
    }
);

/// Returns the points as they are stored, for a lossless export.
pub(crate) async fn get_points(
    context: RequestContext,
    parameters: PointsParameters,
) -> Result<Response, ApiError> {
    let now = context.now;
    let bounds = parameters.range.to_bounds(&parameters.time_zone, now)?;
    let request = SamplesRequest { series: parameters.series.name, bounds };
    let encode = |cursor| stream_body(&context, move |writer| write_points(cursor, writer));
    Ok(Format::Csv.build_response(context.engine.query_samples(&request, encode).await?))
}
