//! The events of an event series, individually and per bin.

use tidemill_core::{
    Event, Point, Record, TimeRange, Timestamp,
    boundaries::BinBoundaries,
    event_bins::{EventAggregator, EventBin},
};
use tidemill_storage::StorageError;

use super::series_reader::SeriesReader;
use crate::{
    error::QueryError,
    rows::{Backpressure, MAX_ROWS},
};

impl SeriesReader<Event> {
    /// Returns every event that overlaps `range`, in order of start.
    pub async fn read_events(&self, range: TimeRange, now: Timestamp) -> Result<Vec<Event>, QueryError> {
        let mut events = Vec::new();
        let collect_page = |page: &[Event]| {
            self.reserve_rows::<Event>(events.len(), events.len() + page.len())?;
            events.extend_from_slice(page);
            if events.len() > MAX_ROWS { Err(QueryError::TooManyRows(MAX_ROWS)) } else { Ok(()) }
        };
        self.visit_events(range, now, collect_page).await?;
        Ok(events)
    }

    /// Passes every event that overlaps `range` to `visitor`, in order of start and one page of buckets at a time.
    pub async fn visit_events(
        &self,
        range: TimeRange,
        now: Timestamp,
        visitor: impl FnMut(&[Event]) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        self.visit_events_with_backpressure(range, now, None, visitor).await
    }

    pub(crate) async fn visit_events_with_backpressure(
        &self,
        range: TimeRange,
        now: Timestamp,
        backpressure: Option<Backpressure>,
        mut visitor: impl FnMut(&[Event]) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let mut journal_events = self.snapshot.journal_records();
        // Buckets before `range` are needed in two cases: an open event extends past the end of its bucket, and
        // an event in the journal may be a late duplicate of one that is closed or shortened in such a bucket.
        let previous_bucket_end = self.snapshot.find_bucket_end_before(range.from).await?;
        let journal_starts = journal_events
            .iter()
            .filter(|event| event.as_of(now).overlaps(range, now))
            .map(|event| event.start);
        let mut from = journal_starts.chain(previous_bucket_end).fold(range.from, Timestamp::min);
        let mut visited_until = Timestamp::MIN;
        loop {
            let (buckets, page_end) = self.snapshot.read_buckets(TimeRange { from, ..range }).await?;
            // A bucket can be in several pages, so each page contributes only the events that start within it.
            let starts = TimeRange { from: visited_until, to: page_end };
            let (page_events, later_events) =
                journal_events.split_at(journal_events.partition_point(|event| event.start < page_end));
            let mut events = page_events.to_vec();
            let bucket_events = buckets.into_iter().flat_map(|bucket| bucket.events);
            events.extend(bucket_events.filter(|event| starts.contains(event.start)));
            Event::normalize(&mut events);
            events.iter_mut().for_each(|event| *event = event.as_of(now));
            self.expire_unconfirmed_events(&mut events, now).await?;
            events.retain(|event| event.overlaps(range, now));
            visitor(&events)?;
            if page_end >= range.to {
                return Ok(());
            }
            if let Some(backpressure) = &backpressure {
                backpressure.wait_for_capacity().await;
            }
            (from, visited_until, journal_events) = (page_end, page_end, later_events);
        }
    }

    /// Opens the device's `online` stream series, if it exists. It records when events could be observed.
    pub async fn open_online_series(&self) -> Result<Option<SeriesReader<Point>>, StorageError> {
        let storage = self.snapshot.reader();
        match storage.catalog().get_series(&self.series.name.online_series()).await? {
            Some(metadata) if metadata.kind == Point::KIND => {
                Ok(Some(SeriesReader::new(storage.open_snapshot(metadata).await?)))
            }
            _ => Ok(None),
        }
    }

    /// Aggregates events per bin. The covered time comes from the device's `online` series, if it exists.
    pub async fn read_event_bins(
        &self,
        boundaries: &BinBoundaries,
        now: Timestamp,
    ) -> Result<Vec<EventBin>, QueryError> {
        let mut online_bins = None;
        if let Some(online_reader) = self.open_online_series().await? {
            online_bins = Some(online_reader.read_bins(boundaries, now).await?.into_aggregates());
        }
        let mut aggregator = EventAggregator::new(boundaries, now);
        let add_page = |events: &[Event]| {
            aggregator.add_events(events);
            Ok(())
        };
        self.visit_events(boundaries.range, now, add_page).await?;
        let mut bins = aggregator.finish(online_bins.as_deref());
        self.subtract_gaps(&mut bins, boundaries, now).await?;
        Ok(bins)
    }
}
