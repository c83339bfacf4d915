//! Reads the data that a recommendation is based on: the most recent part of a range.

use std::collections::VecDeque;

use tidemill_core::{DAY, DurationMs, Event, Point, SeriesKind, TimeRange, Timestamp};
use tidemill_query::{QueryEngine, QueryError, SeriesReader};
use tidemill_runtime::run_blocking;
use tidemill_storage::SeriesMetadata;

use super::{
    result::Recommendation,
    selection::{recommend_for_events, recommend_for_points},
};

/// Covers two weekly cycles.
const MAX_ANALYZED_DURATION: DurationMs = 14 * DAY;
const MAX_ANALYZED_POINTS: usize = 1_000_000;

/// Returns `None` if `series` has too few readings within `range`.
pub(crate) async fn recommend_view(
    engine: &QueryEngine,
    series: SeriesMetadata,
    range: TimeRange,
    now: Timestamp,
) -> Result<Option<Recommendation>, QueryError> {
    match series.kind {
        SeriesKind::Stream => engine.query_series(series, |reader| analyze_stream(reader, range, now)).await,
        SeriesKind::Event => engine.query_series(series, |reader| analyze_events(reader, range, now)).await,
    }
}

async fn analyze_stream(
    reader: SeriesReader<Point>,
    range: TimeRange,
    now: Timestamp,
) -> Result<Option<Recommendation>, QueryError> {
    let last_sample = reader.snapshot().find_last_sample(range.to.min(now + 1)).await?;
    let Some(last_time) = last_sample.map(|sample| sample.time) else { return Ok(None) };
    let from = range.from.max(last_time - MAX_ANALYZED_DURATION);
    let range = reader.clamp_to_samples(TimeRange { from, to: last_time + 1 });
    let mut scan = reader.snapshot().scan(range).await?;
    let mut points = VecDeque::new();
    while let Some(item) = scan.next_item(|block| block.last_time() < range.from).await? {
        points.extend(item.known_points().iter().filter(|point| range.contains(point.time)));
        points.drain(..points.len().saturating_sub(MAX_ANALYZED_POINTS));
    }
    let series = reader.series;
    Ok(run_blocking(move || recommend_for_points(&series.name, &series.unit, points.make_contiguous())).await)
}

async fn analyze_events(
    reader: SeriesReader<Event>,
    range: TimeRange,
    now: Timestamp,
) -> Result<Option<Recommendation>, QueryError> {
    let Some(last_time) = reader.read_latest(now.min(range.to)).await?.time else { return Ok(None) };
    let range = TimeRange { from: range.from.max(last_time - MAX_ANALYZED_DURATION), ..range };
    let events = reader.read_events(range, now).await?;
    let series = reader.series;
    Ok(run_blocking(move || recommend_for_events(&series.name, &events)).await)
}
