//! The time in which the events of a series are unknown, although its device was not reported offline.

use tidemill_core::{
    DurationMs, Event, EventState, HOUR, TimeRange, Timestamp,
    boundaries::BinBoundaries,
    confirmation::{MAX_UNCONDITIONAL_TIMEOUT, MIN_ONLINE_TIMEOUT},
    event_bins::EventBin,
    gaps::join_overlapping_ranges,
    hold::StepInterpolator,
};
use tidemill_storage::StorageError;

use super::series_reader::SeriesReader;
use crate::error::QueryError;

/// The search for the first event of a gap starts with this window, and multiplies it by the factor, so that
/// it does not read all of a long gap that has been filled again.
const FIRST_SEARCH_WINDOW: DurationMs = HOUR;
const SEARCH_WINDOW_FACTOR: i64 = 16;

impl SeriesReader<Event> {
    /// Returns the parts of `range` whose events were deleted or lost, in order and without overlap. An event that
    /// starts in a deleted range was stored later, and ends the gap.
    pub async fn read_gaps(&self, range: TimeRange, now: Timestamp) -> Result<Vec<TimeRange>, QueryError> {
        let past_range = TimeRange { to: range.to.min(now), ..range };
        let mut gaps = self.read_gaps_after_lost_events(past_range, now).await?;
        for gap in self.series.mutations.list_gaps() {
            if let Some(overlap) = gap.intersect(past_range) {
                let unknown_range = self.exclude_events(TimeRange { to: overlap.to, ..gap }, now).await?;
                gaps.extend(unknown_range.intersect(past_range));
            }
        }
        gaps.extend(
            self.snapshot.list_incomplete_ranges().iter().filter_map(|lost| lost.intersect(past_range)),
        );
        join_overlapping_ranges(&mut gaps);
        Ok(gaps)
    }

    /// Returns the part of `gap` after the events that extend into it, and before the first that starts in it.
    async fn exclude_events(&self, gap: TimeRange, now: Timestamp) -> Result<TimeRange, QueryError> {
        let mut unknown_range = gap;
        let (mut from, mut window) = (gap.from, FIRST_SEARCH_WINDOW);
        while from < unknown_range.to {
            let to = gap.to.min(from + window);
            let exclude_page = |events: &[Event]| {
                for event in events {
                    if event.start < gap.from {
                        unknown_range.from = unknown_range.from.max(event.time_range(now).to);
                    } else {
                        unknown_range.to = unknown_range.to.min(event.start);
                    }
                }
                Ok(())
            };
            self.visit_events(TimeRange { from, to }, now, exclude_page).await?;
            (from, window) = (to, window * SEARCH_WINDOW_FACTOR);
        }
        Ok(unknown_range)
    }

    /// Removes the gaps of the series from the covered time of `bins`.
    pub(super) async fn subtract_gaps(
        &self,
        bins: &mut [EventBin],
        boundaries: &BinBoundaries,
        now: Timestamp,
    ) -> Result<(), QueryError> {
        let gaps = self.read_gaps(boundaries.range, now).await?;
        let online_reader = if gaps.is_empty() { None } else { self.open_online_series().await? };
        for gap in gaps {
            let gap_boundaries = boundaries.clip_to(gap);
            let online_bins = match &online_reader {
                Some(reader) => Some(reader.read_bins(&gap_boundaries, now).await?.into_aggregates()),
                None => None,
            };
            for (offset, (index, duration)) in boundaries.split_range(gap).enumerate() {
                let online_ms = online_bins.as_ref().map_or(duration, |bins| bins[offset].online_ms());
                bins[index].covered_ms = (bins[index].covered_ms - online_ms).max(bins[index].duration);
            }
        }
        Ok(())
    }

    /// Marks each open event as lost whose hold timeout needs a confirmation that its device has not given. It
    /// ends at the device's last sign of life.
    pub(super) async fn expire_unconfirmed_events(
        &self,
        events: &mut [Event],
        now: Timestamp,
    ) -> Result<(), StorageError> {
        for event in events {
            if event.state != EventState::Open
                || event.hold_timeout <= MAX_UNCONDITIONAL_TIMEOUT
                || now - event.end <= MIN_ONLINE_TIMEOUT
            {
                continue;
            }
            let online_points = match self.open_online_series().await? {
                Some(online_reader) => online_reader.read_points_before(now + 1).await?,
                None => Vec::new(),
            };
            let mut is_online = false;
            StepInterpolator::from_points(&online_points)
                .emit_until(now + 1, |interval| is_online = interval.value.is_some_and(|value| value != 0.0));
            if !is_online {
                let last_online =
                    online_points.iter().rfind(|point| point.value().is_some_and(|value| value != 0.0));
                let end = last_online.map_or(event.end, |point| point.time.max(event.end));
                *event = Event { end, ..event.into_lost() };
            }
        }
        Ok(())
    }
}
