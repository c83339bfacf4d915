//! The recorder's state for one series: the records that await the next commit, and what decides the next record.

use std::mem;

use tidemill_core::{Column, DurationMs, Event, EventTracker, MINUTE, Point, SeriesName, Timestamp};

use crate::channel::ReadingOrigin;

/// An unchanged value is sampled at this interval, which distinguishes a constant sensor from an offline one.
const HEARTBEAT_INTERVAL: DurationMs = MINUTE;

/// Longer than two heartbeat intervals, so that one missed heartbeat causes no gap.
pub(crate) const HOLD_TIMEOUT_MS: u32 = 150_000;

/// Moves the records and labels of `column` into a new column. Labels are therefore sent only once.
fn drain_column<R>(column: &mut Column<R>) -> Column<R> {
    Column {
        labels: mem::take(&mut column.labels),
        ..Column::new(column.series.clone(), &column.unit, mem::take(&mut column.records))
    }
}

pub(crate) struct StreamState {
    pub column: Column<Point>,
    /// Converts a raw value to the unit of the series.
    divisor: f64,
    last_time: Timestamp,
    /// `None` if the next value must be recorded even if it is unchanged, as after a gap.
    pub last_raw_value: Option<i64>,
}

impl StreamState {
    pub fn new(series: &SeriesName, unit: &str, divisor: f64) -> StreamState {
        StreamState {
            column: Column::new(series.clone(), unit, Vec::new()),
            divisor,
            last_time: Timestamp::UNIX_EPOCH,
            last_raw_value: None,
        }
    }

    /// Records a sample for the first value, a changed callback value or a heartbeat. `None` starts a gap.
    pub fn record_value(&mut self, time: Timestamp, raw_value: Option<i64>, origin: ReadingOrigin) {
        let Some(raw_value) = raw_value else { return self.record_gap(time) };
        let is_changed = self
            .last_raw_value
            .is_none_or(|previous| previous != raw_value && origin == ReadingOrigin::Callback);
        if is_changed || time - self.last_time >= HEARTBEAT_INTERVAL {
            // Each callback of a burst gets its own millisecond, because equal timestamps would lose their order.
            self.last_time = time.max(self.last_time + 1);
            self.last_raw_value = Some(raw_value);
            self.column.records.extend(Point::sample(
                self.last_time,
                raw_value as f64 / self.divisor,
                HOLD_TIMEOUT_MS,
            ));
        }
    }

    /// Records a gap marker, unless the series is already in a gap.
    pub fn record_gap(&mut self, time: Timestamp) {
        if self.last_raw_value.take().is_some() {
            self.last_time = self.last_time.max(time);
            self.column.records.push(Point::gap(self.last_time));
        }
    }

    /// Returns the points since the previous call, or `None` if there are none.
    pub fn take_column(&mut self) -> Option<Column<Point>> {
        (!self.column.records.is_empty()).then(|| drain_column(&mut self.column))
    }

    /// Lets the next sample precede the previous one.
    pub fn forget_times(&mut self) {
        self.last_time = Timestamp::UNIX_EPOCH;
    }
}

pub(crate) struct EventSeriesState {
    pub column: Column<Event>,
    tracker: EventTracker,
    /// False until the first column has been taken, which registers the series even if it has no events.
    is_registered: bool,
    /// An off period that is shorter than this does not end the open event.
    pub debounce: DurationMs,
    /// The time of an off transition whose debounce period has not elapsed.
    pending_off_time: Option<Timestamp>,
}

impl EventSeriesState {
    /// `open_event` is the event that was open when the previous edge process stopped.
    pub fn new(series: &SeriesName, open_event: Option<Event>) -> EventSeriesState {
        EventSeriesState {
            column: Column::new(series.clone(), "", Vec::new()),
            tracker: EventTracker::new(HOLD_TIMEOUT_MS, open_event),
            is_registered: open_event.is_some(),
            debounce: 0,
            pending_off_time: None,
        }
    }

    /// Records the state of a device that has been online since the previous state.
    pub fn record_state(&mut self, time: Timestamp, is_on: bool) {
        self.commit_pending_off(time);
        if is_on || self.debounce == 0 || self.tracker.open_event().is_none() {
            self.pending_off_time = None;
            self.tracker.observe_state(time, is_on, &mut self.column.records);
        } else {
            self.pending_off_time.get_or_insert(time);
        }
    }

    /// Marks the open event as lost. The next event may then start before it.
    pub fn forget_times(&mut self) {
        self.column.records.extend(self.tracker.open_event().map(Event::into_lost));
        self.tracker = EventTracker::new(HOLD_TIMEOUT_MS, None);
    }

    /// Records the first state after the device was offline.
    pub fn resume_with_state(&mut self, time: Timestamp, is_on: bool) {
        self.tracker.resume_with_state(time, is_on, &mut self.column.records);
    }

    /// Closes the open event at the pending off transition, if its debounce period has elapsed at `now`.
    pub fn commit_pending_off(&mut self, now: Timestamp) {
        if let Some(off_time) = self.pending_off_time.take_if(|off_time| now - *off_time >= self.debounce) {
            self.tracker.observe_state(off_time, false, &mut self.column.records);
        }
    }

    /// Returns the event updates since the previous call, or `None` if there are none and the series is registered.
    pub fn take_column(&mut self, now: Timestamp) -> Option<Column<Event>> {
        self.commit_pending_off(now);
        self.tracker.expire_open_event(now, &mut self.column.records);
        let was_registered = mem::replace(&mut self.is_registered, true);
        (!was_registered || !self.column.records.is_empty()).then(|| drain_column(&mut self.column))
    }
}
