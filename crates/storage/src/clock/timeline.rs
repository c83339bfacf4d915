//! The stored count of elapsed time, and the rules by which it follows the wall clock. It performs no I/O.

use serde::{Deserialize, Serialize};
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, Timestamp};
use tidemill_runtime::Uptime;

/// Two times agree if they differ by at most this.
const TOLERANCE: DurationMs = 2 * SECOND;
/// A wall clock that is further ahead of the known time needs an operator's confirmation.
const MAX_AUTOMATIC_ADVANCE: DurationMs = 31 * DAY;
/// A difference from the known time must persist for as long as it is large, or for this long.
const MAX_CONFIRMATION_DELAY: DurationMs = 7 * DAY;
/// The steady time follows a step that has persisted for as long as it is large, or for this long.
const MAX_STEP_DELAY: DurationMs = DAY;
/// The weight that a store's earlier writes have against a wall clock that is behind them.
const EVIDENCE_WEIGHT: DurationMs = HOUR;

const MIN_REPORTED_JUMP: DurationMs = MINUTE;
const JUMP_REPORT_DURATION: DurationMs = DAY;

/// Three estimates of one instant. They agree unless a clock was stepped or the host was down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClockReading {
    pub wall_time: Timestamp,
    /// Advances only by time that is known to have passed, so it lags after the host was switched off.
    pub known_time: Timestamp,
    /// What the wall clock would read without its recent steps. It trusts the clock that a host boots with.
    pub steady_time: Timestamp,
    /// By how much the wall clock was ahead, or behind if negative, if it was corrected within the last day.
    pub corrected_error: Option<DurationMs>,
}

impl ClockReading {
    /// The time from which the age of data is counted before it is removed.
    pub fn retention_time(&self) -> Timestamp {
        self.wall_time.min(self.known_time)
    }

    /// The time by which batches and tombstones are ordered. A step back does not affect it.
    pub fn ingest_time(&self) -> Timestamp {
        self.get_time_before_step().map_or(self.wall_time, |time| time.max(self.wall_time))
    }

    /// Returns the steady time if the wall clock has recently been stepped away from it.
    pub fn get_time_before_step(&self) -> Option<Timestamp> {
        Some(self.steady_time).filter(|time| (*time - self.wall_time).abs() > TOLERANCE)
    }

    /// Whether the wall clock is so far ahead that only [`StoreClock::confirm`](super::StoreClock::confirm)
    /// lets the known time catch up.
    pub fn needs_confirmation(&self) -> bool {
        self.wall_time - self.known_time > MAX_AUTOMATIC_ADVANCE
    }
}

/// The least amount by which the wall clock has been ahead of the known time, or behind it if negative, since
/// the elapsed time `since`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Difference {
    #[serde(rename = "amount_ms")]
    amount: DurationMs,
    #[serde(rename = "since_ms")]
    since: DurationMs,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Timeline {
    /// Random. Counts of elapsed time are comparable only within one timeline.
    #[serde(rename = "timeline")]
    pub id: i64,
    /// Monotonic time since the timeline began. Each writer raises it to its own count, so none counts twice.
    #[serde(rename = "elapsed_ms")]
    pub elapsed: DurationMs,
    /// The boot and the uptime of the host that wrote `elapsed`.
    #[serde(rename = "boot")]
    boot_id: i64,
    #[serde(rename = "uptime_ms")]
    uptime: DurationMs,
    /// The known time minus `elapsed`.
    #[serde(rename = "known_origin")]
    known_origin: Timestamp,
    /// The steady time minus `elapsed`.
    #[serde(rename = "steady_origin")]
    steady_origin: Timestamp,
    /// For how long the wall clock has agreed with the known time.
    #[serde(rename = "agreed_ms")]
    agreement_duration: DurationMs,
    #[serde(rename = "difference")]
    difference: Option<Difference>,
    /// The elapsed time since which the wall clock has differed from the steady time.
    #[serde(rename = "stepped_ms")]
    stepped_since: Option<DurationMs>,
    /// The latest difference that turned out to be an error of the wall clock, and when it did.
    #[serde(rename = "corrected")]
    corrected_error: Option<Difference>,
}

impl Timeline {
    /// Starts from `last_activity` if the store has been used before, because `wall_time` may be wrong.
    pub fn new(wall_time: Timestamp, uptime: Uptime, last_activity: Option<Timestamp>) -> Timeline {
        Timeline {
            id: rand::random(),
            elapsed: 0,
            boot_id: uptime.boot_id,
            uptime: uptime.elapsed_ms,
            known_origin: last_activity.unwrap_or(wall_time),
            steady_origin: wall_time,
            agreement_duration: last_activity.map_or(0, |_| EVIDENCE_WEIGHT),
            difference: None,
            stepped_since: None,
            corrected_error: None,
        }
    }

    /// Returns the elapsed time at `uptime`, or `None` if the timeline was written in another boot.
    pub fn extrapolate_elapsed(&self, uptime: Uptime) -> Option<DurationMs> {
        let written_at = Uptime { boot_id: self.boot_id, elapsed_ms: self.uptime };
        uptime.duration_since(written_at).map(|age| self.elapsed + age)
    }

    pub fn to_reading(self, wall_time: Timestamp, elapsed: DurationMs) -> ClockReading {
        let recent_error = self.corrected_error.filter(|error| elapsed - error.since < JUMP_REPORT_DURATION);
        ClockReading {
            wall_time,
            known_time: self.known_origin + elapsed,
            steady_time: self.steady_origin + elapsed,
            corrected_error: recent_error.map(|error| error.amount),
        }
    }

    /// Records that the wall clock reads `wall_time` at `elapsed`. If `accepts_step`, the steady time follows
    /// the wall clock immediately.
    pub fn advance(&mut self, wall_time: Timestamp, uptime: Uptime, elapsed: DurationMs, accepts_step: bool) {
        let interval = elapsed - self.elapsed;
        (self.elapsed, self.boot_id, self.uptime) = (elapsed, uptime.boot_id, uptime.elapsed_ms);
        let wall_origin = wall_time - elapsed;
        self.update_known_origin(wall_origin, interval);

        let step_size = (wall_origin - self.steady_origin).abs();
        let step_age = elapsed - *self.stepped_since.get_or_insert(elapsed);
        let is_confirmed = accepts_step || (wall_origin - self.known_origin).abs() <= TOLERANCE;
        if is_confirmed || step_size <= TOLERANCE || step_age >= step_size.min(MAX_STEP_DELAY) {
            (self.steady_origin, self.stepped_since) = (wall_origin, None);
        }
    }

    fn update_known_origin(&mut self, wall_origin: Timestamp, interval: DurationMs) {
        let amount = wall_origin - self.known_origin;
        if amount.abs() <= TOLERANCE {
            match self.difference.take() {
                Some(difference) => self.record_corrected_error(difference.amount),
                None => {
                    self.agreement_duration = (self.agreement_duration + interval).min(MAX_CONFIRMATION_DELAY)
                }
            }
            return;
        }
        let difference = match self.difference {
            Some(earlier)
                if earlier.amount.signum() == amount.signum() && earlier.amount <= MAX_AUTOMATIC_ADVANCE =>
            {
                Difference { amount: amount.signum() * amount.abs().min(earlier.amount.abs()), ..earlier }
            }
            _ => Difference { amount, since: self.elapsed },
        };
        // Going back deletes nothing. It waits only so that a briefly unset clock does not delay retention.
        let max_delay = if amount > 0 { MAX_CONFIRMATION_DELAY } else { self.agreement_duration };
        let has_persisted = self.elapsed - difference.since >= difference.amount.abs().min(max_delay);
        self.difference = Some(difference);
        if has_persisted && difference.amount <= MAX_AUTOMATIC_ADVANCE {
            self.known_origin += difference.amount;
            self.difference = None;
            self.record_corrected_error((-difference.amount).max(0));
        }
    }

    fn record_corrected_error(&mut self, amount: DurationMs) {
        if amount.abs() >= MIN_REPORTED_JUMP {
            self.corrected_error = Some(Difference { amount, since: self.elapsed });
        }
    }

    /// Adopts `wall_time` as the time of the latest [`Timeline::advance`].
    pub fn confirm(&mut self, wall_time: Timestamp) {
        self.known_origin = wall_time - self.elapsed;
        self.difference = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: DurationMs = 366 * DAY;
    const START_TIME: Timestamp = Timestamp::from_millis(20_000 * DAY);

    /// Runs a timeline through `(duration, wall clock offset)` phases, and returns the known time's offset.
    fn simulate(phases: &[(DurationMs, DurationMs)]) -> DurationMs {
        let uptime = Uptime { boot_id: 1, elapsed_ms: 0 };
        let mut timeline = Timeline::new(START_TIME + phases[0].1, uptime, None);
        for (duration, offset) in phases {
            for _ in 0..duration / MINUTE {
                let elapsed = timeline.elapsed + MINUTE;
                timeline.advance(START_TIME + elapsed + *offset, uptime, elapsed, false);
            }
        }
        timeline.known_origin - START_TIME
    }

    #[test]
    fn large_jump_is_never_adopted() {
        assert_eq!(simulate(&[(DAY, 0), (60 * DAY, 10 * YEAR)]), 0);
        assert_eq!(simulate(&[(DAY, 0), (8 * DAY, 10 * YEAR), (HOUR, 20 * DAY)]), 0);
    }

    #[test]
    fn small_difference_is_adopted_once_it_has_persisted() {
        assert_eq!(simulate(&[(DAY, 0), (2 * HOUR, 3 * HOUR)]), 0);
        assert_eq!(simulate(&[(DAY, 0), (4 * HOUR, 3 * HOUR)]), 3 * HOUR);
        assert_eq!(simulate(&[(DAY, 0), (8 * DAY, 20 * DAY)]), 20 * DAY);
        assert_eq!(simulate(&[(DAY, 0), (3 * HOUR, 3 * HOUR), (HOUR, 20 * DAY)]), 3 * HOUR);
    }

    #[test]
    fn clock_that_is_behind_is_adopted_only_if_it_outlasts_the_agreement() {
        assert_eq!(simulate(&[(DAY, 0), (HOUR, -50 * YEAR), (HOUR, 0)]), 0);
        assert_eq!(simulate(&[(HOUR, 10 * YEAR), (2 * HOUR, 0), (DAY, 10 * YEAR)]), 0);
    }
}
