//! Measures how far each source's clock is from this writer's, and translates the times of its batches.
//!
//! Transit only makes a batch look older. A clock that is ahead, or that agrees with the writer's, is therefore
//! evident from one live batch. One that is behind is told from a delay by advancing at the writer's pace.

use std::{collections::HashMap, time::Duration};

use tidemill_core::{DurationMs, MINUTE, SECOND, Timestamp};
use tidemill_storage::{ClockReading, SourceSkew, StoreClock};
use tokio::time::Instant;

/// A smaller offset cannot be told from the transit time, and counts as 0.
const MIN_SKEW: DurationMs = 10 * SECOND;
const MAX_JITTER: DurationMs = 2 * SECOND;
const MIN_MEASUREMENT_SPAN: DurationMs = 500;
/// The interval at which the other writers' measurements are read.
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct SourceSkews {
    skews: HashMap<String, SourceSkew>,
    /// For each source that seems to have fallen behind, one offset and when it was measured.
    unconfirmed_offsets: HashMap<String, (DurationMs, Instant)>,
    unstored_skews: HashMap<String, Option<SourceSkew>>,
    loaded_at: Option<Instant>,
}

impl SourceSkews {
    /// Stores the changed skews, and periodically reads all. An error only postpones that, and ingest goes on.
    pub async fn synchronize(&mut self, store_clock: &StoreClock) {
        if !self.unstored_skews.is_empty() {
            if store_clock.store_source_skews(&self.unstored_skews).await.is_err() {
                return;
            }
            self.unstored_skews.clear();
        }
        if self.loaded_at.is_none_or(|loaded_at| loaded_at.elapsed() >= RELOAD_INTERVAL)
            && let Ok(skews) = store_clock.list_source_skews().await
        {
            (self.skews, self.loaded_at) = (skews, Some(Instant::now()));
        }
    }

    /// Records that a live batch of `source`, whose clock read `source_time`, has just arrived.
    pub fn observe_batch(&mut self, source: &str, source_time: Timestamp, reading: &ClockReading) {
        let agrees_with = |time| source_time.saturating_duration_since(time).saturating_abs() < MIN_SKEW;
        let is_right = agrees_with(reading.wall_time) || agrees_with(reading.steady_time);
        let offset = if is_right { 0 } else { source_time.saturating_duration_since(reading.wall_time) };
        let change = offset - self.skews.get(source).map_or(0, |skew| skew.offset);
        if !is_right && change <= -MIN_SKEW && !self.confirm_offset(source, offset) {
            return;
        }
        self.unconfirmed_offsets.remove(source);
        if change.abs() >= MIN_SKEW {
            let skew = (!is_right).then_some(SourceSkew { offset, since: reading.wall_time });
            match skew {
                Some(skew) => self.skews.insert(source.to_owned(), skew),
                None => self.skews.remove(source),
            };
            self.unstored_skews.insert(source.to_owned(), skew);
        }
    }

    /// Returns whether an earlier batch had the same `offset`. Delayed batches arrive in a burst instead.
    fn confirm_offset(&mut self, source: &str, offset: DurationMs) -> bool {
        let measurement = (offset, Instant::now());
        let (earlier_offset, measured_at) =
            *self.unconfirmed_offsets.entry(source.to_owned()).or_insert(measurement);
        let span = measured_at.elapsed().as_millis() as DurationMs;
        let deviation = (offset - earlier_offset).abs();
        if span < MIN_MEASUREMENT_SPAN && deviation <= MAX_JITTER {
            return false;
        }
        self.unconfirmed_offsets.insert(source.to_owned(), measurement);
        deviation <= (span / 2).min(MAX_JITTER)
    }

    /// Converts `accepted_at` from the clock of `source` to [`ClockReading::ingest_time`]. 0 stays 0.
    pub fn translate_accepted_at(
        &self,
        source: &str,
        accepted_at: Timestamp,
        reading: &ClockReading,
    ) -> Timestamp {
        if accepted_at == Timestamp::UNIX_EPOCH {
            return accepted_at;
        }
        let is_in_future = |time| time >= reading.wall_time + MIN_SKEW;
        let wall_time =
            match self.skews.get(source).map(|skew| (skew, accepted_at.saturating_sub(skew.offset))) {
                // An older batch may predate the skew, unless only the skew explains its time.
                Some((skew, corrected)) if corrected >= skew.since - MINUTE || is_in_future(accepted_at) => {
                    corrected
                }
                _ => accepted_at,
            };
        // After a step back, a source that is in the future has not shared the step.
        if is_in_future(wall_time) {
            wall_time
        } else {
            wall_time.saturating_add(reading.ingest_time() - reading.wall_time)
        }
    }
}
