//! Queries over a time range that return rows for each series or group.

use axum::response::Response;
use tidemill_core::Timestamp;
use tidemill_query::{AnomaliesRequest, BinsRequest, EventsRequest, ExcursionsRequest, QueryEngine};

use crate::{
    context::RequestContext,
    encoding::{Format, table::RowKey, table_stream::TableSink},
    error::ApiError,
    parameters::{
        BinningParameters, FormatParameter, GroupParameter, RangeParameters, SelectorParameters,
        ThresholdParameters, TimeZoneParameter,
    },
    query_string::parameter_set,
    tables,
};

parameter_set!(
    struct BinsParameters {
        selector: SelectorParameters,
        group: GroupParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        binning: BinningParameters,
        format: FormatParameter,
    }
);

impl BinsParameters {
    fn into_request(self, now: Timestamp) -> Result<(BinsRequest, Format), ApiError> {
        let request = BinsRequest {
            bounds: self.range.to_bounds(&self.time_zone, now)?,
            series: self.selector.into_series_request(self.group)?,
            binning: self.binning.into_binning(self.time_zone),
        };
        Ok((request, self.format.value))
    }
}

pub(crate) async fn get_bins(
    context: RequestContext,
    parameters: BinsParameters,
) -> Result<Response, ApiError> {
    let (request, format) = parameters.into_request(context.now)?;
    let row_key = tables::BINS.select_row_key(&request.series, RowKey::Group);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_bins(&request, || sink.begin_attempt()).await
    };
    tables::BINS.stream_query(&context, format, row_key, query).await
}

pub(crate) async fn get_held_values(
    context: RequestContext,
    parameters: BinsParameters,
) -> Result<Response, ApiError> {
    let (request, format) = parameters.into_request(context.now)?;
    let table =
        if request.series.group_by.is_some() { &tables::GROUP_HELD_VALUES } else { &tables::HELD_VALUES };
    let row_key = table.select_row_key(&request.series, RowKey::Group);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_held_values(&request, || sink.begin_attempt()).await
    };
    table.stream_query(&context, format, row_key, query).await
}

pub(crate) async fn get_increases(
    context: RequestContext,
    parameters: BinsParameters,
) -> Result<Response, ApiError> {
    let (request, format) = parameters.into_request(context.now)?;
    let row_key = tables::INCREASES.select_row_key(&request.series, RowKey::Group);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_increases(&request, || sink.begin_attempt()).await
    };
    tables::INCREASES.stream_query(&context, format, row_key, query).await
}

pub(crate) async fn get_event_bins(
    context: RequestContext,
    parameters: BinsParameters,
) -> Result<Response, ApiError> {
    let (request, format) = parameters.into_request(context.now)?;
    let row_key = tables::EVENT_BINS.select_row_key(&request.series, RowKey::Group);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_event_bins(&request, || sink.begin_attempt()).await
    };
    tables::EVENT_BINS.stream_query(&context, format, row_key, query).await
}

parameter_set!(
    struct AnomaliesParameters {
        selector: SelectorParameters,
        group: GroupParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        binning: BinningParameters,
        thresholds: ThresholdParameters,
        format: FormatParameter,
    }
);

pub(crate) async fn get_anomalies(
    context: RequestContext,
    parameters: AnomaliesParameters,
) -> Result<Response, ApiError> {
    let request = AnomaliesRequest {
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
        thresholds: parameters.thresholds.to_thresholds()?,
        series: parameters.selector.into_series_request(parameters.group)?,
        binning: parameters.binning.into_binning(parameters.time_zone),
    };
    let format = parameters.format.value;
    let row_key = tables::ANOMALIES.select_row_key(&request.series, RowKey::Group);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_anomalies(&request, || sink.begin_attempt()).await
    };
    tables::ANOMALIES.stream_query(&context, format, row_key, query).await
}

parameter_set!(
    struct ExcursionsParameters {
        selector: SelectorParameters,
        group: GroupParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        thresholds: ThresholdParameters,
        format: FormatParameter,
    }
);

pub(crate) async fn list_excursions(
    context: RequestContext,
    parameters: ExcursionsParameters,
) -> Result<Response, ApiError> {
    let request = ExcursionsRequest {
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
        thresholds: parameters.thresholds.to_thresholds()?,
        series: parameters.selector.into_series_request(parameters.group)?,
    };
    let format = parameters.format.value;
    let row_key = tables::EXCURSIONS.select_row_key(&request.series, RowKey::SeriesInGroup);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_excursions(&request, || sink.begin_attempt()).await
    };
    tables::EXCURSIONS.stream_query(&context, format, row_key, query).await
}

parameter_set!(
    struct EventsParameters {
        selector: SelectorParameters,
        group: GroupParameter,
        range: RangeParameters,
        time_zone: TimeZoneParameter,
        format: FormatParameter,
    }
);

pub(crate) async fn list_events(
    context: RequestContext,
    parameters: EventsParameters,
) -> Result<Response, ApiError> {
    let request = EventsRequest {
        bounds: parameters.range.to_bounds(&parameters.time_zone, context.now)?,
        series: parameters.selector.into_series_request(parameters.group)?,
    };
    let format = parameters.format.value;
    let row_key = tables::EVENTS.select_row_key(&request.series, RowKey::SeriesInGroup);
    let query = |engine: QueryEngine, sink: TableSink<_>| async move {
        engine.query_events(&request, || sink.begin_attempt()).await
    };
    tables::EVENTS.stream_query(&context, format, row_key, query).await
}
