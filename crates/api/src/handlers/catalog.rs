//! The series and their latest values.

use axum::response::Response;
use serde::Deserialize;
use tidemill_query::QueryEngine;
use utoipa::{IntoParams, ToSchema};

use crate::{
    context::RequestContext,
    encoding::{Format, prometheus, table::RowKey, table_stream::TableSink},
    error::ApiError,
    parameters::{FormatParameter, GroupParameter, SelectorParameters},
    query_string::parameter_set,
    tables,
};

parameter_set!(
    struct ListSeriesParameters {
        selector: SelectorParameters,
        format: FormatParameter,
    }
);

pub(crate) async fn list_series(
    context: RequestContext,
    parameters: ListSeriesParameters,
) -> Result<Response, ApiError> {
    let selected = context.engine.select_series(&parameters.selector.into_selector()?, None).await?;
    tables::SERIES.stream_rows(&context, parameters.format.value, selected).await
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum LatestFormat {
    #[default]
    Json,
    Rows,
    Csv,
    Prometheus,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct LatestFormatParameter {
    /// The response format. prometheus is the Prometheus text format.
    #[serde(default, rename = "format")]
    #[param(inline)]
    value: LatestFormat,
}

parameter_set!(
    struct LatestParameters {
        selector: SelectorParameters,
        group: GroupParameter,
        format: LatestFormatParameter,
    }
);

pub(crate) async fn get_latest(
    context: RequestContext,
    parameters: LatestParameters,
) -> Result<Response, ApiError> {
    let request = parameters.selector.into_series_request(parameters.group)?;
    let format = match parameters.format.value {
        LatestFormat::Json => Format::Json,
        LatestFormat::Rows => Format::Rows,
        LatestFormat::Csv => Format::Csv,
        LatestFormat::Prometheus => {
            return prometheus::stream_latest_values(&context, context.engine.query_latest(&request).await?)
                .await;
        }
    };
    if request.group_by.is_none() {
        let rows = context.engine.query_latest(&request).await?;
        return tables::LATEST
            .stream_rows_with_damage(&context, format, rows, |(series, _)| series.damage.as_ref())
            .await;
    }
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_latest_by_group(&request, || sink.begin_attempt()).await
    };
    tables::GROUP_LATEST.stream_query(&context, format, RowKey::Group, query).await
}
