//! The route table, from which both the router and the OpenAPI document are built.

use std::sync::Arc;

use axum::{
    extract::RawQuery,
    response::Response,
    routing::{MethodFilter, MethodRouter, get, on},
};
use utoipa::{PartialSchema, openapi::HttpMethod};

use crate::{
    context::{AppState, RequestContext},
    encoding::table::RowKey,
    error::ApiError,
    external_schemas,
    handlers::{alerts, analytics, catalog, deletion, diagnostics, reports, samples, time_series, views},
    openapi::{Endpoint, ResponseContent, SchemaRegistry, any_of, array_of},
    query_string::{ParameterSet, parse_parameters},
    responses::{DeleteResponse, StatusResponse},
    tables,
};

const PATH_PREFIX: &str = "/api/v1";

pub(crate) struct Route {
    pub endpoint: Endpoint,
    pub handler: MethodRouter<Arc<AppState>>,
}

/// Returns all routes, and registers the schemas of their responses in `schemas`.
pub(crate) fn list_routes(schemas: &mut SchemaRegistry) -> Vec<Route> {
    use RowKey::{Group, Series, SeriesInGroup};
    const NO_KEY: &[RowKey] = &[RowKey::None];
    const MERGED_KEYS: &[RowKey] = &[RowKey::None, Series, Group];
    let table_content = |variants| ResponseContent::json(any_of(variants)).with_text("text/csv");

    vec![
        Route::get(
            "series",
            "List the series, by name",
            catalog::list_series,
            table_content(schemas.register_table(&tables::SERIES, NO_KEY)),
        ),
        Route::get(
            "latest",
            "Get the latest value of each series, and whether it is still current",
            catalog::get_latest,
            table_content(
                [
                    schemas.register_table(&tables::LATEST, NO_KEY),
                    schemas.register_table(&tables::GROUP_LATEST, &[Group]),
                ]
                .concat(),
            )
            .with_text("text/plain"),
        ),
        Route::get(
            "samples",
            "Get the samples and gaps of a stream",
            samples::get_samples,
            table_content(vec![
                schemas.register::<external_schemas::SampleColumns>(),
                array_of(schemas.register::<external_schemas::SampleRow>()),
            ]),
        ),
        Route::get(
            "points",
            "Get the samples of a stream with their hold timeouts, and its gap markers",
            samples::get_points,
            ResponseContent::text("text/csv"),
        ),
        Route::get(
            "bins",
            "Get the aggregates of each bin",
            time_series::get_bins,
            table_content(schemas.register_table(&tables::BINS, MERGED_KEYS)),
        ),
        Route::get(
            "grid",
            "Get the held value at each step",
            time_series::get_held_values,
            table_content(
                [
                    schemas.register_table(&tables::HELD_VALUES, &[RowKey::None, Series]),
                    schemas.register_table(&tables::GROUP_HELD_VALUES, &[Group]),
                ]
                .concat(),
            ),
        ),
        Route::get(
            "increase",
            "Get the increase of counters in each bin",
            time_series::get_increases,
            table_content(schemas.register_table(&tables::INCREASES, MERGED_KEYS)),
        ),
        Route::get(
            "anomalies",
            "Count the bins and samples that are out of range",
            time_series::get_anomalies,
            table_content(schemas.register_table(&tables::ANOMALIES, &[Series, Group])),
        ),
        Route::get(
            "excursions",
            "List the intervals that are out of range or have no data",
            time_series::list_excursions,
            table_content(schemas.register_table(&tables::EXCURSIONS, &[Series, SeriesInGroup])),
        ),
        Route::get(
            "events",
            "List the events that overlap the range",
            time_series::list_events,
            table_content(schemas.register_table(&tables::EVENTS, &[RowKey::None, Series, SeriesInGroup])),
        ),
        Route::get(
            "event-bins",
            "Get the count and duration of the events in each bin",
            time_series::get_event_bins,
            table_content(schemas.register_table(&tables::EVENT_BINS, MERGED_KEYS)),
        ),
        Route::get(
            "fleet",
            "Get a fleet group's document for one window, or list the groups",
            views::get_fleet,
            ResponseContent::json(any_of(vec![
                array_of(String::schema()),
                schemas.register::<external_schemas::FleetDocument>(),
            ])),
        ),
        Route::get(
            "documents",
            "List the documents of a materialized view, as lines of extended JSON",
            views::list_documents,
            ResponseContent::text("application/jsonl"),
        ),
        Route::get(
            "advice",
            "Recommend a materialized view for each series that has enough readings",
            views::list_recommendations,
            ResponseContent::json(array_of(schemas.register::<external_schemas::Recommendation>())),
        ),
        Route::get(
            "correlation",
            "Get Pearson's correlation coefficient of each pair of series",
            analytics::get_correlation,
            table_content(schemas.register_table(&tables::CORRELATIONS, NO_KEY)),
        ),
        Route::get(
            "activity",
            "Get the time-weighted mean, or the active fraction of events, by weekday and hour",
            analytics::get_activity,
            table_content(schemas.register_table(&tables::ACTIVITY, NO_KEY)),
        ),
        Route::get(
            "alerts",
            "List the alerts that overlap the range, the most recent first",
            alerts::list_alerts,
            table_content(schemas.register_table(&tables::ALERTS, NO_KEY)),
        ),
        Route::get(
            "report",
            "Get the verdicts, excursions, gaps and events of a period",
            reports::get_report,
            table_content(vec![schemas.register::<external_schemas::Report>()]).with_text("text/html"),
        ),
        Route::get(
            "losses",
            "List the ranges in which a series has lost readings to damage",
            diagnostics::list_losses,
            table_content(schemas.register_table(&tables::LOSSES, NO_KEY)),
        ),
        Route::get(
            "rejects",
            "List the rejected data, the most recent first",
            diagnostics::list_rejections,
            table_content(schemas.register_table(&tables::REJECTIONS, NO_KEY)),
        ),
        Route::new(
            (HttpMethod::Delete, MethodFilter::DELETE),
            "readings",
            "Delete a time range of a series. Requires the admin role if users are configured.",
            deletion::delete_readings,
            ResponseContent::json(schemas.register::<DeleteResponse>()),
        ),
        Route {
            endpoint: Endpoint::new(
                HttpMethod::Get,
                format!("{PATH_PREFIX}/status"),
                "Get the status of the sources, the services and the store",
                ResponseContent::json(schemas.register::<StatusResponse>()),
            ),
            handler: get(diagnostics::get_status),
        },
    ]
}

impl Route {
    fn get<Parameters: ParameterSet, F: Future<Output = Result<Response, ApiError>> + Send + 'static>(
        name: &str,
        summary: &'static str,
        handle: fn(RequestContext, Parameters) -> F,
        response: ResponseContent,
    ) -> Route {
        Route::new((HttpMethod::Get, MethodFilter::GET), name, summary, handle, response)
    }

    /// The handler's `Parameters` type determines both the accepted and the documented parameters.
    fn new<Parameters: ParameterSet, F: Future<Output = Result<Response, ApiError>> + Send + 'static>(
        (method, method_filter): (HttpMethod, MethodFilter),
        name: &str,
        summary: &'static str,
        handle: fn(RequestContext, Parameters) -> F,
        response: ResponseContent,
    ) -> Route {
        let mut endpoint = Endpoint::new(method, format!("{PATH_PREFIX}/{name}"), summary, response);
        endpoint.parameters = Parameters::describe_parameters();
        let declared: Arc<[_]> = endpoint.parameters.as_slice().into();
        let handler = move |context: RequestContext, RawQuery(raw_query): RawQuery| async move {
            let parameters = parse_parameters(&raw_query.unwrap_or_default(), &declared).await?;
            handle(context, parameters).await
        };
        Route { endpoint, handler: on(method_filter, handler) }
    }
}
