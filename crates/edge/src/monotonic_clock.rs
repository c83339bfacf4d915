//! The edge's time, which is an *origin* (the time at uptime 0) plus the host's uptime, and decreases only
//! after it was more than a day ahead. It performs no I/O.
//!
//! A Raspberry Pi boots with a stale but plausible wall clock. The timestamps of each boot are therefore
//! *provisional*, and the outbox withholds them until a writer has answered a time sync request. The outbox then
//! adds one *correction* to all timestamps of the boot. Later adjustments change the origin instead.

use serde::{Deserialize, Serialize};
use tidemill_bus::TimeSyncResponse;
use tidemill_core::{DAY, DurationMs, MINUTE, SECOND, Timestamp};

/// The host's wall clock is trusted if it differs from a writer's by at most this.
const MAX_TRUSTED_SKEW: DurationMs = 2 * SECOND;
/// Adjustments up to this size are measurement noise, and are ignored.
const NOISE_THRESHOLD: DurationMs = 250;
/// A larger change of the wall clock relative to the uptime means that the clock was stepped.
const STEP_THRESHOLD: DurationMs = SECOND;
/// A larger backward adjustment would take days to slew. It results from a clock that was wrong.
const MAX_SLEW: DurationMs = DAY;

/// The host's clocks at one instant.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ClockSnapshot {
    pub uptime: DurationMs,
    pub wall_time: Timestamp,
    /// True if an NTP client has set the wall clock.
    pub is_synchronized: bool,
}

impl ClockSnapshot {
    fn wall_origin(self) -> Timestamp {
        self.wall_time - self.uptime
    }
}

/// The clock state of one boot of the host, which a restart of the edge or of the host needs.
///
/// It is stored as JSON in the outbox, so the serialized field names must not change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BootState {
    #[serde(rename = "id")]
    pub boot_id: String,
    /// The first provisional timestamp of the boot.
    #[serde(rename = "start")]
    pub start_time: Timestamp,
    /// The provisional time minus the uptime, once any slewing is complete.
    #[serde(rename = "offset")]
    target_origin: Timestamp,
    /// The wall-clock time minus the uptime, as of the latest step of the wall clock.
    #[serde(rename = "wall_offset")]
    wall_origin: Timestamp,
    /// The correction according to the host's wall clock. It is applied if the boot ends before a writer responds.
    #[serde(rename = "guess")]
    pub estimated_correction: DurationMs,
    /// True if the wall clock was observed to be synchronized or stepped during the boot.
    #[serde(rename = "is_clock_set")]
    pub is_wall_clock_set: bool,
    /// The last corrected timestamp of the previous boot, if it is certain.
    #[serde(rename = "earlier_end")]
    previous_end_time: Option<Timestamp>,
}

/// The last corrected timestamp of a finished boot.
#[derive(Clone, Copy, Default)]
pub(crate) struct BootEnd {
    pub time: Timestamp,
    /// False if `time` comes from a wall clock that was never set.
    pub is_certain: bool,
}

impl BootState {
    /// Starts the provisional time after `previous_end`, even if the wall clock is earlier.
    pub fn new(boot_id: String, host: ClockSnapshot, previous_end: BootEnd) -> BootState {
        let start_time = host.wall_time.max(previous_end.time + 1);
        BootState {
            boot_id,
            start_time,
            target_origin: start_time - host.uptime,
            wall_origin: host.wall_origin(),
            estimated_correction: if host.is_synchronized { host.wall_time - start_time } else { 0 },
            is_wall_clock_set: host.is_synchronized,
            previous_end_time: previous_end.is_certain.then_some(previous_end.time),
        }
    }
}

/// Estimates the true time minus the uptime. It prefers the host's wall clock if that is trusted, and otherwise
/// the value closest to `current_estimate` that is consistent with `response`.
fn estimate_true_origin(
    response: TimeSyncResponse,
    host: ClockSnapshot,
    current_estimate: Option<Timestamp>,
) -> Timestamp {
    // A writer whose clock was stepped states two times, and this host's own time decides between them.
    let own_time = current_estimate.unwrap_or(host.wall_origin()) + response.response_uptime;
    let is_stepped = (response.writer_time - response.steady_time).abs() > MAX_TRUSTED_SKEW;
    let prefers_steady_time =
        (response.steady_time - own_time).abs() < (response.writer_time - own_time).abs();
    let writer_time =
        if is_stepped && prefers_steady_time { response.steady_time } else { response.writer_time };
    // The writer read its clock at an unknown instant between the request and the response.
    let min_origin = writer_time - response.response_uptime;
    let max_origin = writer_time - response.request_uptime;
    let trusted_origins = min_origin - MAX_TRUSTED_SKEW..=max_origin + MAX_TRUSTED_SKEW;
    if host.is_synchronized || trusted_origins.contains(&host.wall_origin()) {
        host.wall_origin()
    } else {
        current_estimate.unwrap_or(min_origin).clamp(min_origin, max_origin)
    }
}

pub(crate) struct MonotonicClock {
    pub boot: BootState,
    /// The provisional time minus the uptime. It exceeds `boot.target_origin` while the clock is slewing.
    current_origin: Timestamp,
    /// The uptime up to which slewing has been applied to `current_origin`.
    slewed_until: DurationMs,
}

impl MonotonicClock {
    /// `latest_time` is the highest provisional timestamp that has been used during `boot`.
    pub fn new(boot: BootState, host: ClockSnapshot, latest_time: Timestamp) -> MonotonicClock {
        let current_origin = boot.target_origin.max(latest_time - host.uptime);
        MonotonicClock { boot, current_origin, slewed_until: host.uptime }
    }

    fn remaining_slew(&self) -> DurationMs {
        self.current_origin - self.boot.target_origin
    }

    pub fn exceeds_max_slew(&self) -> bool {
        self.remaining_slew() > MAX_SLEW
    }

    /// Applies the remaining backward adjustment at once. This is the only way in which the time decreases.
    pub fn skip_slew(&mut self) {
        self.current_origin = self.boot.target_origin;
    }

    /// Returns the provisional time at `uptime`. A forward adjustment applies immediately. A backward adjustment
    /// is slewed: the clock runs at half speed, and at 95% for the last minute of the adjustment.
    pub fn advance_to(&mut self, uptime: DurationMs) -> Timestamp {
        let remaining_slew = self.remaining_slew();
        let uptime_per_slewed_ms = if remaining_slew > MINUTE { 2 } else { 20 };
        let slew = (uptime - self.slewed_until) / uptime_per_slewed_ms;
        self.slewed_until += slew * uptime_per_slewed_ms;
        self.current_origin -= slew.min(remaining_slew);
        self.current_origin + uptime
    }

    /// Updates the state from the host's wall clock, and returns true if that was stepped since the previous call.
    /// `correction` is `None` while the boot's timestamps are provisional.
    pub fn observe_wall_clock(&mut self, host: ClockSnapshot, correction: Option<DurationMs>) -> bool {
        let was_stepped = (host.wall_origin() - self.boot.wall_origin).abs() > STEP_THRESHOLD;
        if was_stepped {
            self.boot.wall_origin = host.wall_origin();
        }
        match correction {
            None if was_stepped || (host.is_synchronized && !self.boot.is_wall_clock_set) => {
                self.boot.estimated_correction = host.wall_origin() - self.boot.target_origin;
                self.boot.is_wall_clock_set = true;
            }
            Some(correction) if host.is_synchronized => {
                self.set_target_origin(host.wall_origin() - correction)
            }
            _ => {}
        }
        was_stepped
    }

    /// Returns the correction for a boot that has none yet. It keeps this boot's readings after those of the
    /// previous boot, unless that requires more than [`MAX_SLEW`], in which case the previous boot's clock was wrong.
    pub fn compute_correction(&self, response: TimeSyncResponse, host: ClockSnapshot) -> DurationMs {
        let difference = estimate_true_origin(response, host, None) - self.boot.target_origin;
        let correction = if difference.abs() > NOISE_THRESHOLD { difference } else { 0 };
        let min_correction = self.boot.previous_end_time.map(|end_time| end_time + 1 - self.boot.start_time);
        min_correction.filter(|minimum| (0..MAX_SLEW).contains(&(minimum - correction))).unwrap_or(correction)
    }

    /// Adjusts the origin so that the provisional time plus `correction` converges on the true time.
    pub fn apply_time_sync(
        &mut self,
        response: TimeSyncResponse,
        host: ClockSnapshot,
        correction: DurationMs,
    ) {
        // The uptime that elapsed before this adjustment must not count toward slewing it.
        self.advance_to(host.uptime);
        let true_origin = estimate_true_origin(response, host, Some(self.boot.target_origin + correction));
        self.set_target_origin(true_origin - correction);
    }

    fn set_target_origin(&mut self, origin: Timestamp) {
        if (origin - self.boot.target_origin).abs() > NOISE_THRESHOLD {
            self.boot.target_origin = origin;
        }
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::HOUR;

    use super::*;

    fn create_snapshot(uptime: DurationMs, wall_time: Timestamp) -> ClockSnapshot {
        ClockSnapshot { uptime, wall_time, is_synchronized: false }
    }

    /// Returns a response with a round-trip time of zero.
    fn create_response(uptime: DurationMs, writer_time: Timestamp) -> TimeSyncResponse {
        TimeSyncResponse {
            writer_time,
            steady_time: writer_time,
            request_uptime: uptime,
            response_uptime: uptime,
        }
    }

    /// Returns the clock of a host that booted with its wall clock at 08:00.
    fn create_clock(previous_end_time: Timestamp) -> MonotonicClock {
        let host = create_snapshot(0, Timestamp::from_millis(8 * HOUR));
        let previous_end = BootEnd { time: previous_end_time, is_certain: true };
        MonotonicClock::new(BootState::new("a".to_owned(), host, previous_end), host, Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn stored_form_of_boot_state_is_stable() {
        let json = r#"{"id":"a","start":1,"offset":2,"wall_offset":3,"guess":4,"is_clock_set":true,"earlier_end":5}"#;
        let boot = BootState {
            boot_id: "a".to_owned(),
            start_time: Timestamp::from_millis(1),
            target_origin: Timestamp::from_millis(2),
            wall_origin: Timestamp::from_millis(3),
            estimated_correction: 4,
            is_wall_clock_set: true,
            previous_end_time: Some(Timestamp::from_millis(5)),
        };
        assert_eq!(serde_json::to_string(&boot).unwrap(), json);
        assert_eq!(serde_json::from_str::<BootState>(json).unwrap(), boot);

        let first_boot = BootState { previous_end_time: None, ..boot };
        assert_eq!(serde_json::to_string(&first_boot).unwrap(), json.replace(":5", ":null"));
    }

    #[test]
    fn wall_clock_step_yields_a_correction_and_leaves_the_provisional_time() {
        let mut clock = create_clock(Timestamp::UNIX_EPOCH);
        let stepped_host = create_snapshot(30_000, Timestamp::from_millis(11 * HOUR + 30_000));
        assert!(clock.observe_wall_clock(stepped_host, None));
        assert_eq!(clock.advance_to(30_000), Timestamp::from_millis(8 * HOUR + 30_000));
        assert_eq!(clock.boot.estimated_correction, 3 * HOUR);
        let response = create_response(30_000, stepped_host.wall_time - 900);
        assert_eq!(clock.compute_correction(response, stepped_host), 3 * HOUR);
    }

    #[test]
    fn writer_time_yields_the_correction_if_the_wall_clock_is_stale() {
        let response = create_response(5, Timestamp::from_millis(11 * HOUR + 5));
        assert_eq!(
            create_clock(Timestamp::UNIX_EPOCH)
                .compute_correction(response, create_snapshot(5, Timestamp::from_millis(8 * HOUR + 5))),
            3 * HOUR
        );
    }

    #[test]
    fn wall_clock_step_after_the_correction_is_not_applied_twice() {
        let mut clock = create_clock(Timestamp::UNIX_EPOCH);
        let stepped_host = create_snapshot(9, Timestamp::from_millis(11 * HOUR + 9));
        clock.observe_wall_clock(stepped_host, Some(3 * HOUR));
        clock.apply_time_sync(create_response(9, stepped_host.wall_time), stepped_host, 3 * HOUR);
        assert_eq!(clock.advance_to(10), Timestamp::from_millis(8 * HOUR + 10));
    }

    #[test]
    fn backward_adjustment_is_slewed_monotonically() {
        let mut clock = create_clock(Timestamp::UNIX_EPOCH);
        clock.apply_time_sync(
            create_response(0, Timestamp::from_millis(7 * HOUR)),
            create_snapshot(0, Timestamp::from_millis(7 * HOUR)),
            0,
        );
        let times = Vec::from_iter((0..3 * HOUR).step_by(997).map(|uptime| clock.advance_to(uptime)));
        assert_eq!(times[0], Timestamp::from_millis(8 * HOUR));
        assert!(times.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!(clock.advance_to(3 * HOUR), Timestamp::from_millis(10 * HOUR));
    }

    #[test]
    fn step_of_the_writers_clock_is_not_followed() {
        for step in [-400 * DAY, -HOUR, HOUR, 400 * DAY] {
            let mut clock = create_clock(Timestamp::UNIX_EPOCH);
            let time = Timestamp::from_millis(8 * HOUR);
            let response = TimeSyncResponse { steady_time: time, ..create_response(0, time + step) };
            assert_eq!(clock.compute_correction(response, create_snapshot(0, time)), 0);
            clock.apply_time_sync(response, create_snapshot(0, time + step), 0);
            assert_eq!(clock.advance_to(MINUTE), time + MINUTE);
        }
    }

    #[test]
    fn time_that_was_a_year_ahead_returns_at_once() {
        let mut clock = create_clock(Timestamp::UNIX_EPOCH);
        let time = Timestamp::from_millis(8 * HOUR);
        for writer_time in [time + 366 * DAY, time] {
            clock.apply_time_sync(create_response(0, writer_time), create_snapshot(0, time), 0);
            clock.advance_to(0);
        }
        assert!(clock.exceeds_max_slew());
        clock.skip_slew();
        assert_eq!(clock.advance_to(5), time + 5);
    }

    #[test]
    fn boot_starts_after_the_end_of_the_previous_boot() {
        let mut clock = create_clock(Timestamp::from_millis(9 * HOUR));
        let host = create_snapshot(0, Timestamp::from_millis(8 * HOUR));
        assert!(!clock.observe_wall_clock(host, None));
        assert!(!clock.boot.is_wall_clock_set);
        assert_eq!(clock.advance_to(0), Timestamp::from_millis(9 * HOUR + 1));
        assert_eq!(clock.compute_correction(create_response(0, Timestamp::from_millis(8 * HOUR)), host), 0);
    }
}
