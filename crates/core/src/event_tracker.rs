//! Conversion of the on and off states of a sensor into event updates.

use crate::{
    event::{Event, EventState},
    timestamp::{DurationMs, Timestamp},
};

/// The minimum interval between two updates that extend an open event.
const MIN_UPDATE_INTERVAL: DurationMs = 4000;

/// The state of one event series at its source. Its methods append the updates to send to `updates`.
#[derive(Debug)]
pub struct EventTracker {
    hold_timeout: u32,
    open_event: Option<Event>,
    /// The start identifies an event, so each event must start later than the previous one.
    min_next_start: Timestamp,
}

impl EventTracker {
    /// `open_event` is the event that was open when the source last stopped, if any.
    pub fn new(hold_timeout: u32, open_event: Option<Event>) -> Self {
        let min_next_start = open_event.map_or(Timestamp::MIN, |event| event.end + 1);
        EventTracker { hold_timeout, open_event, min_next_start }
    }

    pub fn open_event(&self) -> Option<Event> {
        self.open_event
    }

    /// Records the state of the sensor at `time`, whether or not it changed.
    pub fn observe_state(&mut self, time: Timestamp, is_on: bool, updates: &mut Vec<Event>) {
        self.expire_open_event(time, updates);
        match (self.open_event, is_on) {
            (None, false) => {}
            (None, true) => {
                let start = time.max(self.min_next_start);
                self.min_next_start = start + 1;
                self.open_event = Some(Event {
                    start,
                    end: start,
                    state: EventState::Open,
                    hold_timeout: self.hold_timeout,
                    revision: 0,
                });
                updates.extend(self.open_event);
            }
            (Some(event), true) if time - event.end < MIN_UPDATE_INTERVAL => {}
            (Some(event), true) => {
                self.open_event = Some(Event { end: time, ..event });
                updates.extend(self.open_event);
            }
            (Some(event), false) => {
                let end = time.max(event.end);
                self.min_next_start = self.min_next_start.max(end);
                self.open_event = None;
                updates.push(Event {
                    start: event.start,
                    end,
                    state: EventState::Closed,
                    hold_timeout: 0,
                    revision: 0,
                });
            }
        }
    }

    /// Records the first state after an outage. If the sensor is off, an open event ended at an unknown time
    /// during the outage, so it becomes lost.
    pub fn resume_with_state(&mut self, time: Timestamp, is_on: bool, updates: &mut Vec<Event>) {
        if !is_on {
            updates.extend(self.open_event.take().map(Event::into_lost));
        }
        self.observe_state(time, is_on, updates);
    }

    /// Marks the open event as lost if its hold timeout has expired at `now`.
    pub fn expire_open_event(&mut self, now: Timestamp, updates: &mut Vec<Event>) {
        let expired_event = self.open_event.take_if(|event| event.as_of(now).state == EventState::Lost);
        updates.extend(expired_event.map(Event::into_lost));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{column::Record, event::EventState::*, time::MINUTE};

    const HOLD_TIMEOUT: u32 = 150_000;

    fn merge_updates(mut updates: Vec<Event>) -> Vec<(i64, i64, EventState)> {
        Event::normalize(&mut updates);
        updates.iter().map(|event| (event.start.as_millis(), event.end.as_millis(), event.state)).collect()
    }

    /// The sensor is on at 0 and after one minute. The source then restarts, observes `is_on` at `resume_offset`,
    /// and observes off one minute later.
    fn simulate_restart(resume_offset: DurationMs, is_on: bool) -> Vec<(i64, i64, EventState)> {
        let mut updates = Vec::new();
        let mut tracker = EventTracker::new(HOLD_TIMEOUT, None);
        tracker.observe_state(Timestamp::UNIX_EPOCH, true, &mut updates);
        tracker.observe_state(Timestamp::from_millis(MINUTE), true, &mut updates);
        let mut restarted_tracker = EventTracker::new(HOLD_TIMEOUT, updates.last().copied());
        let resumed_at = Timestamp::from_millis(resume_offset);
        restarted_tracker.resume_with_state(resumed_at, is_on, &mut updates);
        restarted_tracker.observe_state(resumed_at + MINUTE, false, &mut updates);
        merge_updates(updates)
    }

    #[test]
    fn event_resumes_after_an_outage_within_the_hold_timeout() {
        assert_eq!(simulate_restart(2 * MINUTE, true), [(0, 3 * MINUTE, Closed)]);
    }

    #[test]
    fn event_that_ends_during_an_outage_is_lost_at_its_last_observation() {
        assert_eq!(simulate_restart(2 * MINUTE, false), [(0, MINUTE, Lost)]);
    }

    #[test]
    fn outage_beyond_the_hold_timeout_splits_the_event() {
        assert_eq!(
            simulate_restart(9 * MINUTE, true),
            [(0, MINUTE, Lost), (9 * MINUTE, 10 * MINUTE, Closed)]
        );
    }

    #[test]
    fn events_in_the_same_millisecond_get_distinct_starts() {
        let mut tracker = EventTracker::new(HOLD_TIMEOUT, None);
        let mut updates = Vec::new();
        for is_on in [true, false, true, false] {
            tracker.observe_state(Timestamp::from_millis(7), is_on, &mut updates);
        }
        assert_eq!(merge_updates(updates), [(7, 7, Closed), (8, 8, Closed)]);
    }
}
