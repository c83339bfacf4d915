//! Detects jumps of the gateway's own clock, by comparing it with the host's uptime.
//!
//! The gateway always follows its clock, because most jumps are corrections. For an hour after a jump, it
//! also remembers the time that the clock would have shown, in case the jump was the error.

use tidemill_core::{DurationMs, HOUR, MINUTE, Timestamp};

/// Two clocks that differ by at most this much agree.
pub(crate) const CLOCK_TOLERANCE: DurationMs = MINUTE;

/// How far a recorded time can be ahead of the clock, unless the clock has jumped back: the tolerance for a
/// device's clock, and as much again for the consecutive timestamps of undated readings.
pub(crate) const MAX_CLOCK_LEAD: DurationMs = 2 * CLOCK_TOLERANCE;

/// A jump that lasts this long is accepted as a correction.
const JUMP_ACCEPTANCE_DELAY: DurationMs = HOUR;

/// One reading of the gateway's clock.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ServerTime {
    pub now: Timestamp,
    /// The size of the jump that is neither reverted nor accepted yet, or 0.
    pub jump: DurationMs,
    /// During the first hour: how far the clock moved between the previous run's last heartbeat and the
    /// start. That is either downtime or a jump.
    restart_jump: DurationMs,
}

impl ServerTime {
    /// Returns the reading at a message's `received_at`, which a test or a reverted jump can put after `now`.
    pub fn advance_to(self, received_at: Timestamp) -> ServerTime {
        ServerTime { now: self.now.max(received_at), ..self }
    }

    /// Whether `time` can only have been recorded before the clock jumped back.
    pub fn is_in_future(self, time: Timestamp) -> bool {
        time > self.now + MAX_CLOCK_LEAD
    }

    /// Returns what the clock would have shown instead of `time`, which may be from before or after the jump.
    pub fn remove_jump(self, time: Timestamp) -> Timestamp {
        let is_after_jump = (time - self.now).abs() < (time - (self.now - self.jump)).abs();
        if is_after_jump { time - self.jump } else { time }
    }

    /// Whether a recent jump explains why a device's clock is `lag` behind this one.
    pub fn explains_lag(self, lag: DurationMs) -> bool {
        [self.jump, self.jump + self.restart_jump].iter().any(|jump| (lag - jump).abs() <= CLOCK_TOLERANCE)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum JumpOutcome {
    Reverted,
    Accepted,
}

#[derive(Clone)]
pub(crate) struct ServerClock {
    time: ServerTime,
    /// The uptime of the first reading and of the latest one.
    uptimes: Option<(DurationMs, DurationMs)>,
    /// The uptime at which the current jump was detected.
    jump_uptime: DurationMs,
    /// The total time for which this gateway has run, over all its starts. No jump changes it.
    running_time: DurationMs,
}

impl ServerClock {
    pub fn new(now: Timestamp) -> ServerClock {
        let time = ServerTime { now, jump: 0, restart_jump: 0 };
        ServerClock { time, uptimes: None, jump_uptime: 0, running_time: 0 }
    }

    /// Continues from the previous run.
    pub fn restore(&mut self, last_heartbeat: Option<Timestamp>, running_time: DurationMs) {
        self.time.restart_jump = last_heartbeat.map_or(0, |heartbeat| self.time.now - heartbeat);
        self.running_time = running_time;
    }

    pub fn time(&self) -> ServerTime {
        self.time
    }

    pub fn running_time(&self) -> DurationMs {
        self.running_time
    }

    /// Takes a reading of the wall clock and of the monotonic `uptime`. Returns the outcome of a jump that
    /// has just ended.
    pub fn observe_time(&mut self, now: Timestamp, uptime: DurationMs) -> Option<JumpOutcome> {
        let previous = self.time;
        self.time.now = now;
        let first_uptime = self.uptimes.map_or(uptime, |(first_uptime, _)| first_uptime);
        let (_, previous_uptime) = self.uptimes.replace((first_uptime, uptime))?;
        let elapsed = uptime - previous_uptime;
        self.running_time += elapsed;
        if uptime - first_uptime >= JUMP_ACCEPTANCE_DELAY {
            self.time.restart_jump = 0;
        }
        let jump = previous.jump + (now - previous.now) - elapsed;
        if jump.abs() <= CLOCK_TOLERANCE {
            self.time.jump = 0;
            return (previous.jump != 0).then_some(JumpOutcome::Reverted);
        }
        if previous.jump == 0 {
            self.jump_uptime = uptime;
        }
        let is_accepted = uptime - self.jump_uptime >= JUMP_ACCEPTANCE_DELAY;
        self.time.jump = if is_accepted { 0 } else { jump };
        is_accepted.then_some(JumpOutcome::Accepted)
    }
}
