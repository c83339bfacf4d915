//! Reads the samples of one series to build its view documents.

use bson::RawDocumentBuf;
use tidemill_core::{Point, TimeRange, Timestamp, VALID_TIME_RANGE, hold::LOOKBACK_POINTS};
use tidemill_policy::{HoursSettings, ViewSettings};
use tidemill_query::SeriesReader;
use tidemill_storage::{SeriesMetadata, StorageError};

use crate::{
    builder::{ViewBuilder, ViewOutput},
    layout::hours::encode_patch,
};

/// Builds the documents that a change within `invalidated_range` can affect. Documents from `stop_time` on, or
/// beyond about `max_bytes`, are deferred to [`ViewOutput::remaining_range`].
pub async fn build_view_documents(
    reader: &SeriesReader<Point>,
    settings: ViewSettings,
    invalidated_range: TimeRange,
    stop_time: Timestamp,
    now: Timestamp,
    max_bytes: usize,
) -> Result<ViewOutput, StorageError> {
    let SeriesMetadata { name, unit, mutations, .. } = &*reader.series;
    let mut builder = ViewBuilder::new(
        name,
        unit,
        settings,
        invalidated_range,
        mutations.min_sample_time(),
        now,
        max_bytes,
    );
    builder.stop_at(stop_time);
    let from = builder.start_time();
    let mut scan = reader.snapshot().scan(TimeRange { from, ..VALID_TIME_RANGE }).await?;
    while let Some(item) = scan.next_item(|block| block.last_time() < from).await? {
        if !builder.add_points(item.known_points()) {
            break;
        }
    }
    Ok(builder.finish())
}

/// Builds the fields that update `minutes` in an `hours` document. Returns `None` if those minutes have no
/// sample, because the whole document may then have to be deleted.
pub(crate) async fn build_hours_patch(
    reader: &SeriesReader<Point>,
    settings: HoursSettings,
    minutes: TimeRange,
) -> Result<Option<RawDocumentBuf>, StorageError> {
    let mut cursor = reader.read_samples(minutes).await?;
    let mut samples = Vec::new();
    while let Some(chunk) = cursor.next_samples().await? {
        samples.extend(chunk);
    }
    Ok((!samples.is_empty()).then(|| encode_patch(settings, minutes, &samples)))
}

/// Returns the time until which a change before `time` can affect held values.
pub(crate) async fn find_affected_end(
    reader: &SeriesReader<Point>,
    time: Timestamp,
) -> Result<Timestamp, StorageError> {
    let mut scan = reader.snapshot().scan(TimeRange { from: time, ..VALID_TIME_RANGE }).await?;
    let mut later_times = Vec::new();
    while later_times.len() <= LOOKBACK_POINTS
        && let Some(item) = scan.next_item(|block| block.last_time() < time).await?
    {
        let later_points = item.known_points().iter().filter(|point| point.time >= time);
        later_times.extend(later_points.map(|point| point.time).take(LOOKBACK_POINTS + 1));
    }
    Ok(later_times.get(LOOKBACK_POINTS).map_or(VALID_TIME_RANGE.to, |last_time| *last_time + 1))
}
