//! The injected wall clock, and the host's uptime.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicI64, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use rustix::time::{ClockId, clock_gettime};
use tidemill_core::{DurationMs, Timestamp};
use tokio::time::Instant;

/// Without the kernel's ID, each process counts as a boot of its own.
static SYSTEM_BOOT_ID: LazyLock<i64> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    text.map_or_else(generate_boot_id, |text| {
        text.bytes().fold(0, |hash: i64, byte| hash.wrapping_mul(0x100_0000_01b3) ^ i64::from(byte))
    })
});

fn generate_boot_id() -> i64 {
    RandomState::new().hash_one(()).cast_signed()
}

/// A reading of the host's monotonic clock, which includes suspension and which no step of the wall clock
/// affects. Readings with the same `boot_id` are comparable, even between processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Uptime {
    pub boot_id: i64,
    pub elapsed_ms: DurationMs,
}

impl Uptime {
    /// Returns the time since `earlier`, or `None` if that belongs to another host or another boot.
    pub fn duration_since(self, earlier: Uptime) -> Option<DurationMs> {
        Some(self.elapsed_ms - earlier.elapsed_ms)
            .filter(|duration| self.boot_id == earlier.boot_id && *duration >= 0)
    }
}

/// The source of wall-clock time. A program creates one and passes clones to its components.
///
/// Delays and timeouts use [`tokio::time`], which is monotonic and which tests can pause.
#[derive(Debug, Clone)]
pub struct Clock {
    /// `None` for the system clock.
    simulation: Option<Arc<Simulation>>,
}

#[derive(Debug)]
struct Simulation {
    origin: Instant,
    /// The wall-clock time at `origin`, in milliseconds since the Unix epoch.
    time_at_origin: AtomicI64,
    boot_id: i64,
}

impl Clock {
    /// The operating system's wall clock.
    pub fn system() -> Clock {
        Clock { simulation: None }
    }

    /// A clock for tests that reads `start_time` now and then follows Tokio's time. Under
    /// `#[tokio::test(start_paused = true)]`, a `sleep` therefore advances it without a real delay.
    /// Each call simulates another boot of a host.
    pub fn simulated(start_time: Timestamp) -> Clock {
        let simulation = Simulation {
            origin: Instant::now(),
            time_at_origin: start_time.as_millis().into(),
            boot_id: generate_boot_id(),
        };
        Clock { simulation: Some(Arc::new(simulation)) }
    }

    pub fn now(&self) -> Timestamp {
        match &self.simulation {
            Some(simulation) => {
                let elapsed = simulation.origin.elapsed().as_millis() as DurationMs;
                Timestamp::from_millis(simulation.time_at_origin.load(Ordering::Relaxed)) + elapsed
            }
            #[expect(clippy::disallowed_methods, reason = "the only read of the system's wall clock")]
            None => {
                let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                Timestamp::UNIX_EPOCH + elapsed.as_millis() as DurationMs
            }
        }
    }

    pub fn read_uptime(&self) -> Uptime {
        match &self.simulation {
            Some(simulation) => Uptime {
                boot_id: simulation.boot_id,
                elapsed_ms: simulation.origin.elapsed().as_millis() as DurationMs,
            },
            None => {
                let uptime = clock_gettime(ClockId::Boottime);
                Uptime {
                    boot_id: *SYSTEM_BOOT_ID,
                    elapsed_ms: uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000,
                }
            }
        }
    }

    /// Returns the wall-clock time at uptime 0. It changes only when the wall clock is stepped.
    pub fn read_boot_time(&self) -> Timestamp {
        self.now() - self.read_uptime().elapsed_ms
    }

    /// Steps a simulated clock and all its clones by `offset`, which may be negative. Timers are not affected.
    ///
    /// # Panics
    ///
    /// If this is the system clock.
    pub fn step(&self, offset: DurationMs) {
        let simulation = self.simulation.as_ref().expect("only a simulated clock can be stepped");
        simulation.time_at_origin.fetch_add(offset, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidemill_core::HOUR;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn simulated_clock_follows_paused_time_and_steps() {
        let clock = Clock::simulated(Timestamp::from_millis(5 * HOUR));
        tokio::time::sleep(Duration::from_hours(2)).await;
        assert_eq!(clock.now(), Timestamp::from_millis(7 * HOUR));
        clock.clone().step(-3 * HOUR);
        assert_eq!(clock.now(), Timestamp::from_millis(4 * HOUR));
    }

    #[tokio::test(start_paused = true)]
    async fn uptime_ignores_steps_and_is_comparable_only_within_a_boot() {
        let [clock, other_clock] = [(); 2].map(|()| Clock::simulated(Timestamp::UNIX_EPOCH));
        let start = clock.read_uptime();
        clock.step(5 * HOUR);
        tokio::time::sleep(Duration::from_hours(2)).await;
        assert_eq!(clock.read_uptime().duration_since(start), Some(2 * HOUR));
        assert_eq!(other_clock.read_uptime().duration_since(start), None);
    }
}
