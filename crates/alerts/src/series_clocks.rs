//! Finds the present on the time axis of a series, whose source's clock may differ from this process's.

use std::collections::{BTreeSet, HashMap};

use tidemill_core::{DurationMs, SECOND, Timestamp};
use tidemill_storage::{ClockReading, SeriesMetadata, SourceSkew};

/// An earlier candidate wins only if the series' latest reading is this much more recent there.
const MIN_AGE_ADVANTAGE: DurationMs = 10 * SECOND;

#[derive(Default)]
pub(crate) struct SeriesClocks {
    skews: HashMap<String, SourceSkew>,
    /// The offset that undoes a recent step of this process's clock, or 0. A source may share the step or not.
    step_reversal: DurationMs,
}

impl SeriesClocks {
    pub fn new(reading: ClockReading, skews: HashMap<String, SourceSkew>) -> SeriesClocks {
        let step_reversal = reading.get_time_before_step().map_or(0, |time| time - reading.wall_time);
        SeriesClocks { skews, step_reversal }
    }

    /// Returns by how much the clock of `series` may be ahead of this process's, the greatest offset first.
    pub fn list_offsets(&self, series: &SeriesMetadata) -> Vec<DurationMs> {
        let skews = series
            .partitions
            .iter()
            .map(|partition| self.skews.get(partition.source()).map_or(0, |skew| skew.offset));
        let offsets: BTreeSet<_> = skews.flat_map(|skew| [skew, skew + self.step_reversal]).collect();
        offsets.into_iter().rev().collect()
    }
}

/// Returns the one of `offsets` at which the series has reported most recently. `find_latest_time` returns the
/// time of the last reading up to its argument, and is called only if there is a choice.
pub(crate) async fn select_offset<E, F: Future<Output = Result<Option<Timestamp>, E>>>(
    offsets: Vec<DurationMs>,
    now: Timestamp,
    find_latest_time: impl Fn(Timestamp) -> F,
) -> Result<DurationMs, E> {
    if let [offset] = offsets[..] {
        return Ok(offset);
    }
    let mut best: Option<(DurationMs, DurationMs)> = None;
    for offset in offsets {
        let age = find_latest_time(now + offset).await?.map_or(DurationMs::MAX, |time| now + offset - time);
        if best.is_none_or(|(_, best_age)| age < best_age - MIN_AGE_ADVANTAGE) {
            best = Some((offset, age));
        }
    }
    Ok(best.map_or(0, |(offset, _)| offset))
}
