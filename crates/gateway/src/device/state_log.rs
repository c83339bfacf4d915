//! The recent on/off states of one event series in order of time.
//!
//! The events are a function of this log alone, so they do not depend on the order in which states arrive.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Event, EventState, MINUTE, TimeRange, Timestamp};

/// The number of states that a series keeps. It bounds how late a state may arrive.
pub(super) const MAX_STATES: usize = 500;

/// From this length on, undated repetitions of a state share one entry, so that a device that repeats its
/// state does not fill the log.
const MIN_COALESCING_LENGTH: usize = 32;
const MAX_COALESCING_INTERVAL: DurationMs = MINUTE;

/// The discriminants are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StateKind {
    Off = 0,
    On = 1,
    /// The device was observed until this time. An open event is extended to it, and is lost.
    Offline = 2,
    /// An open event is lost at its last observation.
    Unknown = 3,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct LoggedState {
    pub time: Timestamp,
    pub kind: StateKind,
    /// For an on state, the milliseconds for which its event stays open without another state. Otherwise 0.
    pub hold_timeout: u32,
    /// Whether the entry stands for repetitions of the previous entry's state up to `time`.
    pub is_coalesced: bool,
}

impl LoggedState {
    pub fn new(time: Timestamp, kind: StateKind, hold_timeout: u32) -> LoggedState {
        let hold_timeout = if kind == StateKind::On { hold_timeout } else { 0 };
        LoggedState { time, kind, hold_timeout, is_coalesced: false }
    }

    /// Whether an event that is open at this entry has not timed out at `next`.
    fn holds_until(&self, next: &LoggedState) -> bool {
        next.is_coalesced || next.time - self.time <= DurationMs::from(self.hold_timeout)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LateStateError {
    #[error(
        "the state is older than the oldest state that the gateway keeps of its series (at most {MAX_STATES})"
    )]
    BeforeLog,
    #[error("the state is late, and the device repeatedly reported the opposite state at that time")]
    Contradicted,
}

/// The new version of each event that an insertion changed.
#[derive(Debug, Default)]
pub(super) struct EventChanges {
    pub events: Vec<Event>,
    /// Whether an event was shortened or retracted, which takes effect only with a greater revision.
    pub is_correction: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "StoredLog", try_from = "StoredLog")]
pub(super) struct StateLog {
    states: Vec<LoggedState>,
    /// Whether states before the first were dropped.
    is_truncated: bool,
    /// The start of the event that the first state continues.
    first_event_start: Option<Timestamp>,
}

impl StateLog {
    /// Creates a log that ends with `last_state`, and whose earlier states are unknown.
    pub fn from_last_state(last_state: LoggedState, event_start: Option<Timestamp>) -> StateLog {
        StateLog { states: vec![last_state], is_truncated: true, first_event_start: event_start }
    }

    pub fn last(&self) -> Option<LoggedState> {
        self.states.last().copied()
    }

    pub fn derive_all_events(&self) -> Vec<Event> {
        self.derive_events(0..self.states.len())
    }

    /// Adds `state`, unless it is a duplicate. States with the same time count in their order of arrival.
    pub fn insert(&mut self, mut state: LoggedState, is_dated: bool) -> Result<EventChanges, LateStateError> {
        let length = self.states.len();
        let first_tie = self.states.partition_point(|other| other.time < state.time);
        let index = self.states.partition_point(|other| other.time <= state.time);
        let duplicate = (first_tie..index).find(|tie| self.states[*tie].kind == state.kind);
        // Only among the latest states can a duplicate be a state that changed back within one timestamp.
        if duplicate.is_some_and(|duplicate| {
            index < length || duplicate + 1 == length || (duplicate == 0 && self.is_truncated)
        }) {
            return Ok(EventChanges::default());
        }
        if index == 0 && self.is_truncated {
            return Err(LateStateError::BeforeLog);
        }
        if let Some(next) = self.states.get(index).filter(|next| next.is_coalesced) {
            return (next.kind == state.kind).then(EventChanges::default).ok_or(LateStateError::Contradicted);
        }

        let window = self.expand_to_whole_events(first_tie..index);
        let old_events = self.derive_events(window.clone());
        state.is_coalesced = !is_dated && index == length && self.can_coalesce(&state);
        let replaced = duplicate
            .or_else(|| (state.is_coalesced && self.states[length - 1].is_coalesced).then(|| length - 1));
        self.states.insert(index, state);
        if let Some(replaced) = replaced {
            self.states.remove(replaced);
        }
        let new_events = self.derive_events(window.start..window.end + self.states.len() - length);
        if self.states.len() > MAX_STATES {
            self.drop_oldest_state();
        }
        Ok(compare_events(&old_events, new_events))
    }

    /// Drops the states after `time`, and those of the event that reaches them, so that later states leave
    /// all their events unchanged. Returns the open event among them.
    pub fn drop_states_after(&mut self, time: Timestamp) -> Option<Event> {
        let open_event = self.derive_all_events().pop().filter(|event| event.state == EventState::Open);
        let index = self.states.partition_point(|state| state.time <= time);
        self.states.truncate(self.expand_to_whole_events(index..index).start);
        if self.states.is_empty() {
            *self = StateLog::default();
        }
        open_event
    }

    /// Adds the positive `offset` to the times in `range`. The first state of a truncated log stays in place.
    pub fn shift_states(&mut self, range: TimeRange, offset: DurationMs) -> EventChanges {
        let old_events = self.derive_all_events();
        let movable_states = self.states.iter_mut().skip(self.is_truncated.into());
        for state in movable_states.filter(|state| range.contains(state.time)) {
            state.time += offset;
        }
        self.states.sort_by_key(|state| state.time);
        compare_events(&old_events, self.derive_all_events())
    }

    /// Moves each state at or after `from` back to the time that `find_new_time` returns for its time, as far as
    /// the order of the states allows. The first state of a truncated log is not moved.
    pub fn backdate_states(
        &mut self,
        from: Timestamp,
        find_new_time: impl Fn(Timestamp) -> Option<Timestamp>,
    ) -> EventChanges {
        let old_events = self.derive_all_events();
        let first_index =
            self.states.partition_point(|state| state.time < from).max(self.is_truncated.into());
        for index in first_index..self.states.len() {
            let time = self.states[index].time;
            let Some(new_time) = find_new_time(time) else { continue };
            let min_time = self.states[..index].last().map_or(new_time, |previous| previous.time + 1);
            self.states[index].time = new_time.max(min_time).min(time);
        }
        compare_events(&old_events, self.derive_all_events())
    }

    fn can_coalesce(&self, state: &LoggedState) -> bool {
        self.states.len() >= MIN_COALESCING_LENGTH
            && self.states.last().is_some_and(|last| {
                last.kind == state.kind
                    && state.time - last.time <= MAX_COALESCING_INTERVAL
                    && (last.kind != StateKind::On || last.holds_until(state))
            })
    }

    /// Extends `range` over the adjacent on states and the state that ends them.
    fn expand_to_whole_events(&self, range: Range<usize>) -> Range<usize> {
        let is_boundary = |state: &LoggedState| state.kind != StateKind::On;
        let start = self.states[..range.start].iter().rposition(is_boundary).map_or(0, |index| index + 1);
        let end_offset = self.states[range.end..].iter().position(is_boundary);
        start..end_offset.map_or(self.states.len(), |offset| range.end + offset + 1)
    }

    fn derive_events(&self, range: Range<usize>) -> Vec<Event> {
        let mut events = Vec::new();
        let mut open_event: Option<Event> = None;
        for index in range {
            let state = &self.states[index];
            let expired_event = open_event.take_if(|_| !self.states[index - 1].holds_until(state));
            events.extend(expired_event.map(Event::into_lost));
            match (state.kind, open_event.take()) {
                (StateKind::On, previous) => {
                    let start =
                        previous.map(|event| event.start).or(self.first_event_start.filter(|_| index == 0));
                    open_event = Some(Event {
                        start: start.unwrap_or(state.time),
                        end: state.time,
                        state: EventState::Open,
                        hold_timeout: state.hold_timeout,
                        revision: 0,
                    });
                }
                (StateKind::Off, Some(event)) => {
                    events.push(Event {
                        end: state.time,
                        state: EventState::Closed,
                        hold_timeout: 0,
                        ..event
                    });
                }
                (StateKind::Offline, Some(event)) => {
                    events.push(Event { end: state.time, ..event.into_lost() })
                }
                (StateKind::Unknown, Some(event)) => events.push(event.into_lost()),
                (_, None) => {}
            }
        }
        events.extend(open_event);
        events
    }

    fn drop_oldest_state(&mut self) {
        let dropped = self.states.remove(0);
        let first = &self.states[0];
        let is_same_event =
            dropped.kind == StateKind::On && first.kind == StateKind::On && dropped.holds_until(first);
        self.first_event_start = is_same_event.then(|| self.first_event_start.unwrap_or(dropped.time));
        self.is_truncated = true;
    }
}

/// Both lists are sorted by start.
fn compare_events(old_events: &[Event], new_events: Vec<Event>) -> EventChanges {
    let find_event = |events: &[Event], start| {
        events.binary_search_by_key(&start, |event| event.start).ok().map(|index| events[index])
    };
    let removed_events = old_events.iter().filter(|old| find_event(&new_events, old.start).is_none());
    let mut events = Vec::from_iter(removed_events.map(|old| Event::retracted(old.start)));
    let mut is_correction = !events.is_empty();
    for new in new_events {
        let old = find_event(old_events, new.start);
        is_correction |= old > Some(new);
        events.extend((old != Some(new)).then_some(new));
    }
    EventChanges { events, is_correction }
}

/// The stored form of a [`StateLog`]. It is compact, because each new state rewrites it.
#[derive(Serialize, Deserialize)]
struct StoredLog {
    /// The time of each state, relative to that of the previous one.
    #[serde(rename = "times")]
    time_deltas: Vec<DurationMs>,
    /// One digit for each state: its kind, plus [`COALESCED_FLAG`] if it is coalesced.
    #[serde(rename = "kinds")]
    kind_digits: String,
    /// The index and the hold timeout of each on state at which the hold timeout changes.
    #[serde(rename = "holds")]
    hold_timeouts: Vec<(usize, u32)>,
    #[serde(rename = "is_truncated")]
    is_truncated: bool,
    #[serde(rename = "start", default, skip_serializing_if = "Option::is_none")]
    first_event_start: Option<Timestamp>,
}

const COALESCED_FLAG: u8 = 4;

impl From<StateLog> for StoredLog {
    fn from(StateLog { states, is_truncated, first_event_start }: StateLog) -> StoredLog {
        let mut previous_time = Timestamp::UNIX_EPOCH;
        let compute_delta =
            |state: &LoggedState| state.time - std::mem::replace(&mut previous_time, state.time);
        let encode_kind = |state: &LoggedState| {
            char::from(b'0' + state.kind as u8 + COALESCED_FLAG * u8::from(state.is_coalesced))
        };
        let on_states = states.iter().enumerate().filter(|(_, state)| state.kind == StateKind::On);
        let mut hold_timeouts = Vec::from_iter(on_states.map(|(index, state)| (index, state.hold_timeout)));
        hold_timeouts.dedup_by_key(|(_, hold_timeout)| *hold_timeout);
        StoredLog {
            time_deltas: states.iter().map(compute_delta).collect(),
            kind_digits: states.iter().map(encode_kind).collect(),
            hold_timeouts,
            is_truncated,
            first_event_start,
        }
    }
}

impl TryFrom<StoredLog> for StateLog {
    type Error = &'static str;

    fn try_from(stored: StoredLog) -> Result<StateLog, &'static str> {
        const KINDS: [StateKind; 4] = [StateKind::Off, StateKind::On, StateKind::Offline, StateKind::Unknown];
        if stored.time_deltas.len() != stored.kind_digits.len()
            || !stored.kind_digits.bytes().all(|digit| (b'0'..=b'7').contains(&digit))
            || stored.time_deltas.iter().skip(1).any(|delta| *delta < 0)
        {
            return Err("the times and kinds of a state log are inconsistent");
        }
        let mut time = Timestamp::UNIX_EPOCH;
        let decode_state = |(index, (delta, digit)): (usize, (&DurationMs, u8))| {
            time = time.saturating_add(*delta);
            let code = digit - b'0';
            let hold_change = stored.hold_timeouts.iter().rfind(|(first_index, _)| *first_index <= index);
            let hold_timeout = hold_change.map_or(0, |(_, hold_timeout)| *hold_timeout);
            let state = LoggedState::new(time, KINDS[usize::from(code % COALESCED_FLAG)], hold_timeout);
            LoggedState { is_coalesced: code >= COALESCED_FLAG, ..state }
        };
        let states = stored.time_deltas.iter().zip(stored.kind_digits.bytes()).enumerate().map(decode_state);
        Ok(StateLog {
            states: states.collect(),
            is_truncated: stored.is_truncated,
            first_event_start: stored.first_event_start,
        })
    }
}
