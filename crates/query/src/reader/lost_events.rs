//! The time after a device died with an event open. Its `online` value holds on for a while, during which the
//! series would otherwise look as if it were off.

use tidemill_core::{
    DurationMs, Event, EventState, MINUTE, Point, TimeRange, Timestamp, block_aggregates::BlockAggregates,
    confirmation::MIN_ONLINE_TIMEOUT,
};
use tidemill_storage::StorageError;

use super::{series_reader::SeriesReader, visitor::ScanEvent};
use crate::error::QueryError;

/// A source that stops for less time before an outage was observing until then.
const MIN_SILENCE: DurationMs = 5 * MINUTE;

/// The last update of an event and the `online` sample of the same message differ by less than this.
const MAX_UPDATE_LEAD: DurationMs = MINUTE;

impl SeriesReader<Event> {
    /// Returns the parts of `range` between an event that was lost at its device's last message, and the outage
    /// that followed.
    pub(super) async fn read_gaps_after_lost_events(
        &self,
        range: TimeRange,
        now: Timestamp,
    ) -> Result<Vec<TimeRange>, QueryError> {
        let Some(online_reader) = self.open_online_series().await? else { return Ok(Vec::new()) };
        let mut gaps = Vec::new();
        for silence in online_reader.find_final_silences(range, now).await? {
            let events =
                self.read_events(TimeRange { from: silence.from - MAX_UPDATE_LEAD, ..silence }, now).await?;
            let last_event = events.iter().max_by_key(|event| event.time_range(now).to);
            if let Some(event) = last_event.filter(|event| event.state == EventState::Lost) {
                gaps.extend(TimeRange { from: event.end, ..silence }.intersect(range));
            }
        }
        Ok(gaps)
    }
}

impl SeriesReader<Point> {
    /// Returns the long intervals of an `online` series that overlap `range`, and last from a sign of life until
    /// an outage.
    async fn find_final_silences(
        &self,
        range: TimeRange,
        now: Timestamp,
    ) -> Result<Vec<TimeRange>, StorageError> {
        let mut silences = Vec::new();
        let mut candidate = None;
        let visitor = |event: ScanEvent| {
            if let ScanEvent::Aggregates(_) = event {
                candidate = None;
            }
            for interval in event.intervals() {
                if interval.value.is_some_and(|value| value != 0.0) {
                    candidate = Some(interval.range).filter(|silence| silence.duration() > MIN_SILENCE);
                } else {
                    silences.extend(candidate.take().filter(|silence| silence.intersect(range).is_some()));
                }
            }
        };
        let has_no_outage =
            |block: &BlockAggregates| block.merge_slots().online_ms() == block.inner_range().duration();
        let scan_range = self.clamp_to_samples(TimeRange { to: range.to + MIN_ONLINE_TIMEOUT + 1, ..range });
        self.visit_range(scan_range, now, has_no_outage, visitor).await?;
        Ok(silences)
    }
}
