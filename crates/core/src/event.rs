//! The records of an event series. Both the order and the serialized names of their fields and variants are
//! part of the storage format.

use serde::{Deserialize, Serialize};

use crate::{
    column::Record,
    encoding::{CorruptData, append_postcard, decode_postcard},
    series::SeriesKind,
    time::TimeRange,
    timestamp::{DurationMs, Timestamp},
};

/// Ordered by precedence: of two updates with the same end, the one with the greater state wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EventState {
    #[serde(rename = "open")]
    Open,
    /// The end of the event was not observed, so it ends at its last observation.
    #[serde(rename = "lost")]
    Lost,
    #[serde(rename = "closed")]
    Closed,
    /// A late state showed that no event has this start. Queries never return such a record.
    #[serde(rename = "retracted")]
    Retracted,
}

impl EventState {
    pub fn as_str(self) -> &'static str {
        match self {
            EventState::Open => "open",
            EventState::Lost => "lost",
            EventState::Closed => "closed",
            EventState::Retracted => "retracted",
        }
    }
}

/// An interval during which a binary sensor was on. `start` identifies the event within its series.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event {
    #[serde(rename = "start")]
    pub start: Timestamp,
    /// For an open event, the time of its last observation.
    #[serde(rename = "end")]
    pub end: Timestamp,
    #[serde(rename = "state")]
    pub state: EventState,
    /// The milliseconds after `end` for which an open event stays open without an update. 0 in other states.
    #[serde(rename = "hold")]
    pub hold_timeout: u32,
    /// Increased by a source that corrects an earlier update. [`Record::pack`] encodes it separately.
    #[serde(skip)]
    pub revision: u32,
}

impl Event {
    /// Returns the update that withdraws the event at `start`, once it has a greater revision than that event.
    pub fn retracted(start: Timestamp) -> Event {
        Event { start, end: start, state: EventState::Retracted, hold_timeout: 0, revision: 0 }
    }

    /// Merges an `update` with the same start. The greater revision wins, then the later end, and then the
    /// greater state.
    pub fn merge(&mut self, update: Event) {
        *self = std::cmp::max_by_key(update, *self, |event| (event.revision, *event));
    }

    /// Returns the event as a reader sees it at `now`: an open event whose hold timeout has expired is lost.
    pub fn as_of(self, now: Timestamp) -> Event {
        if self.state == EventState::Open && now > self.end + DurationMs::from(self.hold_timeout) {
            self.into_lost()
        } else {
            self
        }
    }

    pub fn into_lost(self) -> Event {
        Event { state: EventState::Lost, hold_timeout: 0, ..self }
    }

    /// Returns the range of the event. An open event extends to `now`.
    pub fn time_range(&self, now: Timestamp) -> TimeRange {
        TimeRange {
            from: self.start,
            to: if self.state == EventState::Open { self.end.max(now) } else { self.end },
        }
    }

    /// Returns true if the event intersects `range`, or has zero duration and starts within it. A
    /// retracted event overlaps no range.
    pub fn overlaps(&self, range: TimeRange, now: Timestamp) -> bool {
        self.state != EventState::Retracted
            && self.start < range.to
            && (self.time_range(now).to > range.from || self.start >= range.from)
    }
}

impl Record for Event {
    const KIND: SeriesKind = SeriesKind::Event;

    fn time(&self) -> Timestamp {
        self.start
    }

    fn end_time(&self) -> Timestamp {
        self.end
    }

    fn normalize(events: &mut Vec<Event>) {
        events.sort_by_key(|event| event.start);
        events.dedup_by(|update, retained| {
            let is_same_event = update.start == retained.start;
            if is_same_event {
                retained.merge(*update);
            }
            is_same_event
        });
    }

    fn pack(events: &[Event], bytes: &mut Vec<u8>) {
        append_postcard(&events, bytes);
        if events.iter().any(|event| event.revision > 0) {
            append_postcard(&Vec::from_iter(events.iter().map(|event| event.revision)), bytes);
        }
    }

    fn unpack(bytes: &[u8], events: &mut Vec<Event>) -> Result<(), CorruptData> {
        let (mut unpacked, revision_bytes): (Vec<Event>, _) =
            postcard::take_from_bytes(bytes).map_err(CorruptData::new)?;
        if !revision_bytes.is_empty() {
            for (event, revision) in unpacked.iter_mut().zip(decode_postcard::<Vec<u32>>(revision_bytes)?) {
                event.revision = revision;
            }
        }
        events.extend(unpacked);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{EventState::*, *};

    fn make_event(start_ms: i64, end_ms: i64, state: EventState) -> Event {
        Event {
            start: Timestamp::from_millis(start_ms),
            end: Timestamp::from_millis(end_ms),
            state,
            hold_timeout: if state == Open { 100 } else { 0 },
            revision: 0,
        }
    }

    #[test]
    fn stored_names_and_order_are_stable() {
        assert_eq!(
            json!(make_event(1, 2, Open)),
            json!({ "start": 1, "end": 2, "state": "open", "hold": 100 })
        );
        assert_eq!(json!([Open, Lost, Closed]), json!(["open", "lost", "closed"]));
        let mut bytes = Vec::new();
        Event::pack(&[Open, Lost, Closed].map(|state| make_event(1, 2, state)), &mut bytes);
        assert_eq!(bytes, [3, 2, 4, 0, 100, 2, 4, 1, 0, 2, 4, 2, 0]);
    }

    #[test]
    fn late_open_update_does_not_reopen_an_event() {
        let mut updates = vec![
            make_event(0, 50, Closed),
            make_event(0, 50, Open),
            make_event(0, 0, Open),
            make_event(0, 50, Lost),
        ];
        Event::normalize(&mut updates);
        assert_eq!(updates, [make_event(0, 50, Closed)]);
    }

    #[test]
    fn greater_revision_shortens_or_retracts_an_event() {
        let shortened = Event { revision: 1, ..make_event(0, 20, Closed) };
        let retracted = Event { revision: 300, ..Event::retracted(Timestamp::from_millis(60)) };
        let mut bytes = Vec::new();
        Event::pack(
            &[shortened, make_event(0, 50, Closed), make_event(60, 70, Closed), retracted],
            &mut bytes,
        );
        let mut updates = Vec::new();
        Event::unpack(&bytes, &mut updates).unwrap();
        Event::normalize(&mut updates);
        assert_eq!(updates, [shortened, retracted]);
        assert!(!retracted.overlaps(TimeRange::from_millis(0, 99), Timestamp::from_millis(99)));
    }

    #[test]
    fn open_event_is_lost_after_its_hold_timeout() {
        assert_eq!(make_event(0, 50, Open).as_of(Timestamp::from_millis(150)).state, Open);
        assert_eq!(make_event(0, 50, Open).as_of(Timestamp::from_millis(151)), make_event(0, 50, Lost));
    }

    #[test]
    fn event_adjacent_to_a_range_does_not_overlap_it() {
        let range = TimeRange::from_millis(10, 20);
        let now = Timestamp::from_millis(99);
        assert!(!make_event(0, 10, Closed).overlaps(range, now));
        assert!(!make_event(20, 30, Closed).overlaps(range, now));
        assert!(make_event(10, 10, Closed).overlaps(range, now));
        assert!(make_event(0, 5, Open).overlaps(range, now));
    }
}
