//! The handle to one series, and its access to samples and rollups.

use std::sync::Arc;

use tidemill_core::{
    DurationMs, MINUTE, Point, Record, TimeRange, Timestamp, bins::Aggregate, boundaries::BinBoundaries,
    gaps::RollupGapFilter, hold::MAX_HOLD_TIMEOUT,
};
use tidemill_storage::{SeriesMetadata, SeriesSnapshot, StorageError};

use crate::{budget::Reservation, error::QueryError};

/// Reads one series whose records are of type `R`. Cloning is cheap.
///
/// A read fails with a retryable error if the series was mutated after it was opened.
#[derive(Clone)]
pub struct SeriesReader<R> {
    /// The catalog entry at the time of opening.
    pub series: Arc<SeriesMetadata>,
    pub(super) snapshot: SeriesSnapshot<R>,
    reservation: Reservation,
}

impl<R: Record> SeriesReader<R> {
    pub fn new(snapshot: SeriesSnapshot<R>) -> SeriesReader<R> {
        SeriesReader { series: snapshot.series().clone(), snapshot, reservation: Reservation::default() }
    }

    pub(crate) fn with_reservation(self, reservation: &Reservation) -> SeriesReader<R> {
        SeriesReader { reservation: reservation.clone(), ..self }
    }

    /// Reserves the memory of a list of `T` that has grown from `old_count` to `new_count` items. A short list
    /// is part of the estimate for a scan.
    pub(super) fn reserve_rows<T>(&self, old_count: usize, new_count: usize) -> Result<(), QueryError> {
        const UNRESERVED_ROWS: usize = 4096;
        match new_count.saturating_sub(old_count.max(UNRESERVED_ROWS)) {
            0 => Ok(()),
            // A vector's capacity is up to twice its length.
            added_count => self.reservation.add_retained_memory(2 * added_count * size_of::<T>()),
        }
    }

    pub fn snapshot(&self) -> &SeriesSnapshot<R> {
        &self.snapshot
    }
}

impl SeriesReader<Point> {
    /// Returns the part of `range` that has not been downsampled.
    pub fn clamp_to_samples(&self, range: TimeRange) -> TimeRange {
        self.snapshot.clamp_to_samples(range)
    }

    /// Returns the last points before `time`: enough to determine which value holds at `time`.
    pub async fn read_points_before(&self, time: Timestamp) -> Result<Vec<Point>, StorageError> {
        self.snapshot.read_points_before(time).await
    }

    /// Returns the time of the first point within `range`.
    pub async fn find_first_timestamp(&self, range: TimeRange) -> Result<Option<Timestamp>, StorageError> {
        self.snapshot.find_first_time(range).await
    }

    /// Fails if a part of `range` has been downsampled. `hint` tells the user how to change the request.
    pub(super) fn require_samples(&self, range: TimeRange, hint: &'static str) -> Result<(), QueryError> {
        if self.clamp_to_samples(range) == range {
            return Ok(());
        }
        Err(QueryError::Downsampled {
            series: self.series.name.clone(),
            before: self.series.mutations.min_sample_time(),
            hint,
        })
    }

    /// Fails if a boundary between two bins would split a minute rollup.
    pub(super) fn validate_rollup_alignment(&self, boundaries: &BinBoundaries) -> Result<(), QueryError> {
        let min_sample_time = self.series.mutations.min_sample_time();
        let mut downsampled_starts =
            boundaries.starts().iter().skip(1).take_while(|start| **start < min_sample_time);
        if downsampled_starts.all(|start| start.is_aligned_to(MINUTE)) {
            Ok(())
        } else {
            self.require_samples(boundaries.range, "choose a step of whole minutes")
        }
    }

    /// Visits each downsampled minute that overlaps `range`, in order. A minute that crosses a bound of `range`
    /// is clipped and its covered time is prorated. Its samples count only if it starts within `range`.
    pub(super) async fn visit_rollups(
        &self,
        range: TimeRange,
        mut visitor: impl FnMut(TimeRange, &Aggregate),
    ) -> Result<(), StorageError> {
        let from = range.from.floor_to(MINUTE);
        let to = range.to.min(self.series.mutations.min_sample_time());
        if from >= to {
            return Ok(());
        }
        // A gap lasts until the next sample, so the minutes since the start of a recent gap are read too.
        let min_time = from - DurationMs::from(MAX_HOLD_TIMEOUT);
        let mut gaps = self.series.mutations.list_gaps();
        gaps.retain(|gap| gap.to > min_time);
        let last_gap_start = gaps.iter().map(|gap| gap.from).rfind(|start| *start < from);
        let mut gap_filter = RollupGapFilter::new(&gaps);
        let from = last_gap_start.map_or(from, |start| start.max(min_time).floor_to(MINUTE));
        let mut remaining_range = TimeRange { from, to };
        while remaining_range.from < remaining_range.to {
            let (rollups, page_end) = self.snapshot.read_rollups(remaining_range).await?;
            let page_range = TimeRange { to: page_end, ..remaining_range };
            let mut minutes: Vec<_> = rollups
                .iter()
                .flat_map(|rollup| rollup.iter())
                .filter(|(start, _)| page_range.contains(*start))
                .collect();
            minutes.sort_by_key(|(start, _)| *start);
            // Merging two series that had the same samples leaves identical rollups.
            minutes.dedup();
            for same_minute in minutes.chunk_by(|left, right| left.0 == right.0) {
                let mut aggregate = Aggregate::EMPTY;
                same_minute.iter().for_each(|(_, part)| aggregate.merge(part));
                let start = same_minute[0].0;
                let aggregate = gap_filter.filter_minute(start, aggregate);
                if let Some(overlap) = (TimeRange { from: start, to: start + MINUTE }).intersect(range) {
                    // The covered time exceeds a minute if two merged series each held a value.
                    let fraction = overlap.duration() as f64 / MINUTE.max(aggregate.covered_ms()) as f64;
                    visitor(overlap, &aggregate.prorate(fraction, overlap.from == start));
                }
            }
            remaining_range.from = page_end;
        }
        Ok(())
    }
}
