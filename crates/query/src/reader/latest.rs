//! The latest value of a series.

use tidemill_core::{
    Event, EventState, Point, TimeRange, Timestamp, VALID_TIME_RANGE, hold::StepInterpolator,
};
use tidemill_storage::StorageError;

use super::series_reader::SeriesReader;
use crate::error::QueryError;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LatestValue {
    pub time: Option<Timestamp>,
    pub value: Option<f64>,
    /// Whether `value` still holds.
    pub is_live: bool,
    /// Whether the end of the last event was not observed. Always false for a stream series.
    pub is_lost: bool,
}

impl SeriesReader<Point> {
    /// Returns the last sample at or before `now`.
    pub async fn read_latest(&self, now: Timestamp) -> Result<LatestValue, StorageError> {
        let points = self.read_points_before(now + 1).await?;
        let mut is_live = false;
        StepInterpolator::from_points(&points)
            .emit_until(now + 1, |interval| is_live = interval.value.is_some());
        let last_sample = match points.iter().rfind(|point| point.value().is_some()) {
            None if !points.is_empty() => self.snapshot.find_last_sample(now + 1).await?,
            sample => sample.copied(),
        };
        Ok(LatestValue {
            time: last_sample.map(|point| point.time),
            value: last_sample.and_then(|point| point.value()),
            is_live,
            is_lost: false,
        })
    }
}

impl SeriesReader<Event> {
    /// Returns the value 1 while an event is open and 0 otherwise, with the time at which that last changed.
    pub async fn read_latest(&self, now: Timestamp) -> Result<LatestValue, QueryError> {
        let mut journal_end =
            self.snapshot.journal_records().iter().map(|event| event.end).filter(|end| *end <= now).max();
        let mut events = Vec::new();
        let mut latest_end = Some(now + 1);
        // Neither a deletion nor a correction updates the end of a bucket, and a correction may supersede an
        // event in the journal, so the last events may end earlier.
        while let Some(upper_bound) = latest_end
            && events.is_empty()
        {
            journal_end = journal_end.filter(|end| *end < upper_bound);
            latest_end = self.snapshot.find_bucket_end_before(upper_bound).await?.max(journal_end);
            let from = latest_end.map_or(VALID_TIME_RANGE.from, |end| end - 1);
            events = self.read_events(TimeRange { from, to: now + 1 }, now).await?;
        }
        let last_event = events.into_iter().max_by_key(|event| (event.state == EventState::Open, event.end));
        let is_open = last_event.is_some_and(|event| event.state == EventState::Open);
        let is_lost = last_event.is_some_and(|event| event.state == EventState::Lost);
        let is_online = match self.open_online_series().await? {
            Some(online_reader) => {
                let online = online_reader.read_latest(now).await?;
                online.is_live && online.value != Some(0.0)
            }
            None => !is_lost,
        };
        // A lost event may have changed the state since.
        let has_later_loss = self
            .snapshot
            .list_incomplete_ranges()
            .iter()
            .any(|range| range.from <= now && last_event.is_none_or(|event| event.end + 1 < range.to));
        Ok(LatestValue {
            time: last_event.map(|event| if is_open { event.start } else { event.end }),
            value: Some(f64::from(is_open)),
            is_live: (is_open || is_online) && !has_later_loss,
            is_lost,
        })
    }
}
