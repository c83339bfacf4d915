//! Aggregation of an event series into bins.

use crate::{
    aggregate::Aggregate,
    boundaries::BinBoundaries,
    event::Event,
    time::TimeRange,
    timestamp::{DurationMs, Timestamp},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EventBin {
    pub start: Timestamp,
    /// The number of events that start in the bin.
    pub count: u64,
    /// The time in the bin during which an event was active. Overlapping events are counted once.
    pub duration: DurationMs,
    /// The time in the bin during which the device was online. It is at least `duration`.
    pub covered_ms: DurationMs,
}

impl EventBin {
    /// Returns `duration` as a fraction of `covered_ms`, or `None` if the bin has no coverage.
    pub fn active_fraction(&self) -> Option<f64> {
        (self.covered_ms > 0).then(|| self.duration as f64 / self.covered_ms as f64)
    }

    /// Merges the corresponding bin of another series.
    pub fn merge(&mut self, other: &EventBin) {
        self.count += other.count;
        self.duration += other.duration;
        self.covered_ms += other.covered_ms;
    }
}

/// Fills bins from the events of one series, without retaining the events.
pub struct EventAggregator<'a> {
    boundaries: &'a BinBoundaries,
    now: Timestamp,
    bins: Vec<EventBin>,
    /// The latest end of an added event. The time before it is not counted again.
    counted_until: Timestamp,
}

impl<'a> EventAggregator<'a> {
    pub fn new(boundaries: &'a BinBoundaries, now: Timestamp) -> EventAggregator<'a> {
        let bins = boundaries
            .starts()
            .iter()
            .map(|start| EventBin { start: *start, ..EventBin::default() })
            .collect();
        EventAggregator { boundaries, now, bins, counted_until: Timestamp::MIN }
    }

    /// `events` must be sorted by start, also across calls.
    pub fn add_events(&mut self, events: &[Event]) {
        for event in events {
            if self.boundaries.range.contains(event.start) {
                self.bins[self.boundaries.find_bin(event.start)].count += 1;
            }
            let event_range = event.time_range(self.now);
            let uncounted_range = TimeRange { from: event_range.from.max(self.counted_until), ..event_range };
            for (index, duration) in self.boundaries.split_range(uncounted_range) {
                self.bins[index].duration += duration;
            }
            self.counted_until = self.counted_until.max(event_range.to);
        }
    }

    /// `online_bins` are the aggregates of the device's `online` series for the same boundaries. If the device
    /// has no such series, all time up to `now` counts as covered.
    pub fn finish(mut self, online_bins: Option<&[Aggregate]>) -> Vec<EventBin> {
        for (index, bin) in self.bins.iter_mut().enumerate() {
            let bin_range = self.boundaries.bin_range(index);
            let online_ms = match online_bins.map(|online_bins| online_bins[index]) {
                Some(online_bin) => online_bin.online_ms(),
                None => bin_range.to.min(self.now) - bin_range.from,
            };
            bin.covered_ms = online_ms.min(bin_range.duration()).max(bin.duration);
        }
        self.bins
    }
}
