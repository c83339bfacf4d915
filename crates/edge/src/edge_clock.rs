//! Feeds the host's clocks and the writers' time into the [`MonotonicClock`], and persists its state in the outbox.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::Context;
use tidemill_bus::{Outbox, OutboxError, Priority, Readings, SourceClock, TimeSyncResponse};
use tidemill_core::{Column, DurationMs, MINUTE, SECOND, Timestamp, format_rfc3339};
use tidemill_runtime::{Clock, lock_mutex};
use tidemill_service::{Telemetry, host_clock};
use tidemill_wire::proto::SourceReject;

use crate::monotonic_clock::{BootEnd, BootState, ClockSnapshot, MonotonicClock};

/// The key of the [`BootState`] in the outbox's source state. It is stored.
const BOOT_STATE_KEY: &str = "boot";
/// An unchanged boot state is written again at this interval, because a full disk or a corrupt outbox can lose it.
const CHECKPOINT_INTERVAL: DurationMs = 15 * SECOND;
const TIME_SYNC_INTERVAL: DurationMs = MINUTE;

/// Keys and values for [`Readings::state_updates`].
type StateUpdates = Vec<(String, Option<Vec<u8>>)>;

struct ClockState {
    monotonic_clock: MonotonicClock,
    /// A copy of the outbox's clock correction. Reading the original can block on a disk write.
    correction: Option<DurationMs>,
    /// The boot state that was last passed to the outbox.
    checkpointed_boot: BootState,
    next_sync_uptime: DurationMs,
    next_checkpoint_uptime: DurationMs,
}

pub(crate) struct EdgeClock {
    outbox: Arc<Outbox>,
    wall_clock: Clock,
    state: Mutex<ClockState>,
    telemetry: Telemetry,
}

fn read_host_clocks(wall_clock: &Clock) -> ClockSnapshot {
    ClockSnapshot {
        is_synchronized: host_clock::is_synchronized(),
        uptime: host_clock::get_uptime_ms(),
        wall_time: wall_clock.now(),
    }
}

fn encode_boot_state(boot: &BootState) -> StateUpdates {
    vec![(BOOT_STATE_KEY.to_owned(), serde_json::to_vec(boot).ok())]
}

/// Returns `None` if the outbox has no boot state, or one that does not decode.
fn read_boot_state(outbox: &Outbox) -> Result<Option<BootState>, OutboxError> {
    let entry = outbox.read_source_state()?.into_iter().find(|(key, _)| key == BOOT_STATE_KEY);
    Ok(entry.and_then(|(_, json)| serde_json::from_slice(&json).ok()))
}

/// Finalizes the timestamps of `boot` with the best available correction, and marks its open events as lost.
/// `boot` is `None` if the outbox is new, or if damage has destroyed the boot state.
fn finish_previous_boot(
    boot: Option<&BootState>,
    outbox: &Outbox,
    telemetry: &Telemetry,
) -> Result<BootEnd, OutboxError> {
    let last_accepted_at = outbox.read_last_accepted_at()?;
    let is_certain = outbox.clock_correction().is_some() || boot.is_some_and(|boot| boot.is_wall_clock_set);
    let correction = outbox.clock_correction().unwrap_or(boot.map_or(0, |boot| boot.estimated_correction));
    // Open events cannot resume, because the host's downtime is still unknown.
    let lost_events = outbox
        .read_open_events()?
        .into_iter()
        .map(|(series, event)| Column::new(series, "", vec![event.into_lost()]));
    let mut readings = Readings { events: lost_events.collect(), ..Readings::default() };
    let reason = match boot {
        _ if is_certain => None,
        Some(boot) => (last_accepted_at > boot.start_time).then(|| {
            format!(
                "the readings from {} to {} are stored, but their times are uncertain: \
             the edge's clock was never set before its machine restarted",
                format_rfc3339(boot.start_time + correction),
                format_rfc3339(last_accepted_at + correction)
            )
        }),
        None => (outbox.last_sequence() > 0).then(|| {
            format!(
                "the readings of the boot that ended at {} are stored, but their times are uncertain: \
             the outbox has lost the state of the edge's clock",
                format_rfc3339(last_accepted_at)
            )
        }),
    };
    if let Some(reason) = reason {
        telemetry.set_warning("uncertain_timestamps", &reason);
        readings.rejections.push(SourceReject { reason, count: 1, ..SourceReject::default() });
    }
    outbox.commit(&readings, last_accepted_at, Priority::Backlog)?;
    outbox.finalize_times(correction)?;
    Ok(boot.map_or_else(BootEnd::default, |_| BootEnd { time: last_accepted_at + correction, is_certain }))
}

/// Makes all further commits provisional, and stores `boot` in the first of them.
fn begin_boot(boot: &BootState, outbox: &Outbox) -> Result<(), OutboxError> {
    outbox.make_times_provisional()?;
    let readings = Readings { state_updates: encode_boot_state(boot), ..Readings::default() };
    outbox.commit(&readings, boot.start_time, Priority::Backlog)?;
    Ok(())
}

impl EdgeClock {
    /// Resumes the stored boot state, unless the host has rebooted or that state is too far ahead to slew.
    pub fn start(outbox: Arc<Outbox>, telemetry: &Telemetry) -> anyhow::Result<EdgeClock> {
        let wall_clock = telemetry.clock();
        let boot_id = host_clock::read_boot_id().context("cannot read the host's boot ID")?.trim().to_owned();
        let exceeds_max_slew = |boot: &BootState| {
            let latest_time = outbox.read_last_accepted_at().unwrap_or(Timestamp::UNIX_EPOCH);
            MonotonicClock::new(boot.clone(), read_host_clocks(&wall_clock), latest_time).exceeds_max_slew()
        };
        let boot = match read_boot_state(&outbox)? {
            Some(boot) if boot.boot_id == boot_id && !exceeds_max_slew(&boot) => boot,
            previous_boot => {
                let previous_end = finish_previous_boot(previous_boot.as_ref(), &outbox, telemetry)?;
                let boot = BootState::new(boot_id, read_host_clocks(&wall_clock), previous_end);
                begin_boot(&boot, &outbox)?;
                boot
            }
        };
        let state = Mutex::new(ClockState {
            monotonic_clock: MonotonicClock::new(
                boot.clone(),
                read_host_clocks(&wall_clock),
                outbox.read_last_accepted_at()?,
            ),
            correction: outbox.clock_correction(),
            checkpointed_boot: boot,
            next_sync_uptime: 0,
            next_checkpoint_uptime: 0,
        });
        Ok(EdgeClock { outbox, wall_clock, state, telemetry: telemetry.clone() })
    }

    fn lock_state(&self) -> MutexGuard<'_, ClockState> {
        lock_mutex(&self.state)
    }

    /// Returns the timestamp for a reading or a commit. The outbox adds the boot's correction to it.
    pub fn provisional_time(&self) -> Timestamp {
        self.lock_state().monotonic_clock.advance_to(host_clock::get_uptime_ms())
    }

    /// Steps the time back if it is too far ahead to slew, and returns whether it did.
    pub fn step_back_if_far_ahead(&self) -> bool {
        let monotonic_clock = &mut self.lock_state().monotonic_clock;
        let is_far_ahead = monotonic_clock.exceeds_max_slew();
        if is_far_ahead {
            monotonic_clock.skip_slew();
            self.telemetry.set_warning(
                "clock_ahead",
                "the edge had received a time that was more than a day ahead, and its clock has jumped back; \
                 the readings of that period lie in the future",
            );
        }
        is_far_ahead
    }

    /// Checks the wall clock for steps, and returns the state updates that the next commit must include.
    pub fn poll_wall_clock(&self) -> StateUpdates {
        let host = read_host_clocks(&self.wall_clock);
        let state = &mut *self.lock_state();
        if state.monotonic_clock.observe_wall_clock(host, state.correction) {
            state.next_sync_uptime = 0;
        }
        let boot = &state.monotonic_clock.boot;
        let is_unchanged = mem::replace(&mut state.checkpointed_boot, boot.clone()) == *boot;
        if is_unchanged && host.uptime < state.next_checkpoint_uptime {
            return Vec::new();
        }
        state.next_checkpoint_uptime = host.uptime + CHECKPOINT_INTERVAL;
        encode_boot_state(boot)
    }
}

impl SourceClock for EdgeClock {
    fn now(&self) -> Timestamp {
        let provisional_time = self.provisional_time();
        provisional_time + self.lock_state().correction.unwrap_or(0)
    }

    fn needs_time_sync(&self) -> bool {
        host_clock::get_uptime_ms() >= self.lock_state().next_sync_uptime
    }

    fn apply_time_sync(&self, response: TimeSyncResponse) -> Result<(), OutboxError> {
        let host = read_host_clocks(&self.wall_clock);
        if self.outbox.clock_correction().is_none() {
            let correction = self.lock_state().monotonic_clock.compute_correction(response, host);
            self.outbox.finalize_times(correction)?;
            // A writer that agrees with an unsynchronized clock probably runs on the same host.
            if host_clock::is_sync_pending() && (response.writer_time - host.wall_time).abs() < MINUTE {
                self.telemetry.set_warning(
                    "unsynchronized_clock",
                    "no time server has set the edge's clock, and the writers' clock matches it, \
                     so its times are uncertain",
                );
            }
        }
        let correction = self.outbox.clock_correction().unwrap_or(0);
        let mut state = self.lock_state();
        state.monotonic_clock.apply_time_sync(response, host, correction);
        state.correction = Some(correction);
        state.next_sync_uptime = host.uptime + TIME_SYNC_INTERVAL;
        Ok(())
    }
}
