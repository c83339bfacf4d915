//! The clock by which sessions and messages expire.

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Timestamp};
use tidemill_runtime::{Clock, Uptime};

/// Starts at the wall-clock time of the broker's first start, and then advances only by time that is known to
/// have passed. A step of the wall clock therefore expires nothing.
#[derive(Debug, Clone)]
pub(crate) struct ExpiryClock {
    clock: Clock,
    time_at_boot: Timestamp,
}

/// Simultaneous readings of all clocks. It is stored as JSON.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ClockCheckpoint {
    pub time: Timestamp,
    wall_time: Timestamp,
    boot_id: i64,
    uptime_ms: DurationMs,
}

impl ExpiryClock {
    /// Continues from `checkpoint`. The time for which the host was switched off is unknown, and does not count.
    pub fn resume(clock: Clock, checkpoint: Option<ClockCheckpoint>) -> ExpiryClock {
        let uptime = clock.read_uptime();
        let now = checkpoint.map_or(clock.now(), |checkpoint| {
            let earlier = Uptime { boot_id: checkpoint.boot_id, elapsed_ms: checkpoint.uptime_ms };
            // The wall clock bounds the uptime of another host, to which the files may have been copied.
            let since_boot = (clock.now() - checkpoint.wall_time).clamp(0, uptime.elapsed_ms);
            checkpoint.time + uptime.duration_since(earlier).unwrap_or(since_boot)
        });
        ExpiryClock { clock, time_at_boot: now - uptime.elapsed_ms }
    }

    pub fn now(&self) -> Timestamp {
        self.time_at_boot + self.clock.read_uptime().elapsed_ms
    }

    pub fn create_checkpoint(&self) -> ClockCheckpoint {
        let Uptime { boot_id, elapsed_ms } = self.clock.read_uptime();
        ClockCheckpoint {
            time: self.time_at_boot + elapsed_ms,
            wall_time: self.clock.now(),
            boot_id,
            uptime_ms: elapsed_ms,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidemill_core::{DAY, SECOND};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_time_that_is_known_to_have_passed_counts() {
        let start_time = Timestamp::from_millis(1_800_000_000_000);
        let clock = Clock::simulated(start_time);
        let checkpoint = ExpiryClock::resume(clock.clone(), None).create_checkpoint();
        clock.step(365 * DAY);
        tokio::time::advance(Duration::from_secs(7)).await;
        assert_eq!(ExpiryClock::resume(clock, Some(checkpoint)).now(), start_time + 7 * SECOND);

        let clock_after_reboot = Clock::simulated(start_time + 365 * DAY);
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(ExpiryClock::resume(clock_after_reboot, Some(checkpoint)).now(), start_time + 2 * SECOND);
    }
}
