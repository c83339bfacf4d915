//! Converts the states of one event series to event updates, including the corrections that a late state or
//! a reverted clock jump requires.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Event, EventState, MINUTE, SECOND, TimeRange, Timestamp};

use crate::{
    device::state_log::{LateStateError, LoggedState, MAX_STATES, StateKind, StateLog},
    server_clock::{MAX_CLOCK_LEAD, ServerTime},
};

/// The minimum interval between two updates with which undated states extend an open event.
const MIN_UPDATE_INTERVAL: DurationMs = 4 * SECOND;

/// A dated state that arrives within this time counts as live.
const MAX_LIVE_DELAY: DurationMs = MINUTE;

#[derive(Default, Serialize, Deserialize)]
#[serde(from = "StoredEventSeries")]
pub(super) struct EventSeriesState {
    #[serde(rename = "log")]
    log: StateLog,
    /// The revision of the latest update. It stays 0 until the first correction.
    #[serde(rename = "revision")]
    revision: u32,
    /// The time and the arrival time of each state that was dated after its arrival, until that time passes.
    #[serde(rename = "future_states", skip_serializing_if = "Vec::is_empty")]
    future_states: Vec<(Timestamp, Timestamp)>,
    /// The time after an on state at which the event closes without an off state.
    #[serde(skip)]
    pub off_delay: Option<DurationMs>,
    /// The time of the latest state that produced an update.
    #[serde(skip)]
    pub last_update_time: Timestamp,
    #[serde(skip)]
    checkpoint: Option<Box<Checkpoint>>,
}

/// A series has either a `log`, or only its open event and the time of its latest state, as in format 1.
#[derive(Deserialize)]
struct StoredEventSeries {
    #[serde(rename = "log")]
    log: Option<StateLog>,
    #[serde(rename = "revision", default)]
    revision: u32,
    #[serde(rename = "future_states", default)]
    future_states: Vec<(Timestamp, Timestamp)>,
    #[serde(rename = "open")]
    open_event: Option<Event>,
    #[serde(rename = "seen", default)]
    last_state_time: Timestamp,
}

impl From<StoredEventSeries> for EventSeriesState {
    fn from(
        StoredEventSeries { log, revision, future_states, open_event, last_state_time }: StoredEventSeries,
    ) -> Self {
        let log = log.unwrap_or_else(|| {
            let last_state = match open_event {
                Some(event) => {
                    LoggedState::new(last_state_time.max(event.end), StateKind::On, event.hold_timeout)
                }
                None => LoggedState::new(last_state_time, StateKind::Off, 0),
            };
            StateLog::from_last_state(last_state, open_event.map(|event| event.start))
        });
        EventSeriesState { log, revision, future_states, ..EventSeriesState::default() }
    }
}

/// What is needed to record the states since a clock jump again, if the jump is reverted.
struct Checkpoint {
    log: StateLog,
    /// Each state with the time that it would have had without the jump, and whether the device dated it.
    states: Vec<(LoggedState, bool)>,
    /// The starts of the events that were updated since the jump.
    updated_starts: BTreeSet<Timestamp>,
}

impl EventSeriesState {
    /// The time of the latest state.
    pub fn last_state_time(&self) -> Timestamp {
        self.log.last().map_or(Timestamp::UNIX_EPOCH, |state| state.time)
    }

    pub fn is_last_state_coalesced(&self) -> bool {
        self.log.last().is_some_and(|state| state.is_coalesced)
    }

    fn has_open_event(&self) -> bool {
        self.log.last().is_some_and(|state| state.kind == StateKind::On)
    }

    /// When the off delay closes the open event.
    pub fn off_deadline(&self) -> Option<Timestamp> {
        self.off_delay.filter(|_| self.has_open_event()).map(|delay| self.last_state_time() + delay)
    }

    /// Records `state`, and appends the resulting updates to `updates`. The time of a state that is not
    /// `is_dated` is its receive time.
    pub fn record_state(
        &mut self,
        mut state: LoggedState,
        is_dated: bool,
        server_time: ServerTime,
        updates: &mut Vec<Event>,
    ) -> Result<(), LateStateError> {
        self.add_to_checkpoint(state, is_dated, server_time);
        let mut events = Vec::new();
        // A dated state is ahead of the gateway's clock if that has jumped back and the device's has not.
        if server_time.advance_to(state.time).is_in_future(self.last_state_time()) {
            events.extend(self.log.drop_states_after(server_time.now).map(Event::into_lost));
        }
        let is_reading = matches!(state.kind, StateKind::On | StateKind::Off);
        if is_dated {
            self.track_future_state(state.time, server_time);
        } else if is_reading {
            self.backdate_future_states(state.time, updates);
        }
        let last_state = self.log.last();
        if let Some(last) = last_state.filter(|last| last.time >= state.time) {
            // A will has the gateway's timestamp, so the first state after a reconnect may have a slightly
            // earlier one.
            let follows_will =
                last.kind == StateKind::Offline && server_time.now - state.time <= MAX_LIVE_DELAY;
            if (!is_dated && is_reading && last.time - state.time <= MAX_CLOCK_LEAD)
                || (follows_will && state.kind == StateKind::On)
            {
                state.time = last.time + 1;
            }
        }
        let result = self.log.insert(state, is_dated);
        let mut is_correction = false;
        if let Ok(changes) = &result {
            let is_frequent_extension = !is_dated
                && matches!(changes.events[..], [event] if event.state == EventState::Open && event.start < event.end)
                && (0..MIN_UPDATE_INTERVAL).contains(&(state.time - self.last_update_time));
            if !is_frequent_extension {
                events.extend(&changes.events);
                is_correction = changes.is_correction;
            }
        }
        if !events.is_empty() {
            self.last_update_time = state.time;
            self.append_updates(events, is_correction, updates);
        }
        result.map(drop)
    }

    /// Ends the open event, if any, with a state of `kind` at `time` or else at its last observation.
    pub fn end_open_event(
        &mut self,
        time: Timestamp,
        kind: StateKind,
        server_time: ServerTime,
        updates: &mut Vec<Event>,
    ) {
        if self.has_open_event() {
            let last_time =
                Some(self.last_state_time()).filter(|last_time| !server_time.is_in_future(*last_time));
            let time = last_time.map_or(server_time.now, |last_time| time.max(last_time));
            let state = LoggedState::new(time, kind, 0);
            self.record_state(state, false, server_time, updates).unwrap_or_default();
        }
    }

    /// Adds `offset` to the times of the states in `range`, and appends the corrections to `updates`.
    pub fn shift_states(&mut self, range: TimeRange, offset: DurationMs, updates: &mut Vec<Event>) {
        let changes = self.log.shift_states(range, offset);
        self.append_updates(changes.events, changes.is_correction, updates);
    }

    /// Moves the states that were recorded during a clock jump to their true times, and appends the
    /// corrections to `updates`.
    pub fn revert_clock_jump(&mut self, updates: &mut Vec<Event>) {
        let Some(checkpoint) = self.checkpoint.take() else { return };
        let Checkpoint { mut log, states, mut updated_starts } = *checkpoint;
        if states.len() > MAX_STATES {
            return;
        }
        let mut events =
            BTreeMap::from_iter(log.derive_all_events().into_iter().map(|event| (event.start, event)));
        for (mut state, is_dated) in states {
            if let Some(last) = log.last().filter(|_| !is_dated) {
                state.time = state.time.max(last.time + 1);
            }
            for event in log.insert(state, is_dated).unwrap_or_default().events {
                updated_starts.insert(event.start);
                events.insert(event.start, event);
            }
        }
        self.log = log;
        self.last_update_time = self.last_state_time();
        let get_event = |start| events.get(&start).copied().unwrap_or(Event::retracted(start));
        self.append_updates(updated_starts.into_iter().map(get_event).collect(), true, updates);
    }

    /// Keeps the times of the states that were recorded since a clock jump.
    pub fn accept_clock_jump(&mut self) {
        self.checkpoint = None;
    }

    /// Records the arrival time of a state whose `time` is at most [`MAX_CLOCK_LEAD`] in the future.
    fn track_future_state(&mut self, time: Timestamp, server_time: ServerTime) {
        self.future_states.retain(|(state_time, _)| *state_time >= server_time.now);
        if time > server_time.now && !server_time.is_in_future(time) && self.future_states.len() < MAX_STATES
        {
            self.future_states.push((time, server_time.now));
        }
    }

    /// Moves the dated states at or after `received_at`, the time of an undated state, to their arrival times.
    /// They arrived before that state, so they must neither delay it nor override it later.
    fn backdate_future_states(&mut self, received_at: Timestamp, updates: &mut Vec<Event>) {
        let future_states = std::mem::take(&mut self.future_states);
        if future_states.is_empty() {
            return;
        }
        let changes = self.log.backdate_states(received_at, |time| {
            let (_, arrival_time) = future_states.iter().find(|(state_time, _)| *state_time == time)?;
            Some((*arrival_time).min(received_at - 1))
        });
        self.append_updates(changes.events, changes.is_correction, updates);
    }

    fn add_to_checkpoint(&mut self, mut state: LoggedState, is_dated: bool, server_time: ServerTime) {
        if server_time.jump == 0 {
            return;
        }
        let checkpoint = self.checkpoint.get_or_insert_with(|| {
            Box::new(Checkpoint {
                log: self.log.clone(),
                states: Vec::new(),
                updated_starts: BTreeSet::new(),
            })
        });
        if !is_dated {
            state.time = server_time.remove_jump(state.time);
        }
        // An off delay that expired only because of the jump is left to expire again.
        let is_premature = !is_dated && state.time > server_time.now - server_time.jump;
        if !is_premature && checkpoint.states.len() <= MAX_STATES {
            checkpoint.states.push((state, is_dated));
        }
    }

    fn append_updates(&mut self, events: Vec<Event>, is_correction: bool, updates: &mut Vec<Event>) {
        if events.is_empty() {
            return;
        }
        // After the first correction, any update may replace a corrected one.
        if is_correction || self.revision > 0 {
            self.revision = self.revision.saturating_add(1);
        }
        if let Some(checkpoint) =
            self.checkpoint.as_mut().filter(|checkpoint| checkpoint.states.len() <= MAX_STATES)
        {
            checkpoint.updated_starts.extend(events.iter().map(|event| event.start));
        }
        updates.extend(events.into_iter().map(|event| Event { revision: self.revision, ..event }));
    }
}
