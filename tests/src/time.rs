//! Real time in tests: the current time, polling with a timeout, and the runtime for async calls.

use std::{
    sync::LazyLock,
    thread::sleep,
    time::{Duration, Instant},
};

use tidemill_core::Timestamp;
use tidemill_runtime::Clock;
use tokio::runtime::Runtime;

/// The limit of every wait. Only a failing test reaches it.
pub const TIMEOUT: Duration = Duration::from_mins(2);

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// The system's wall-clock time, which the child processes also read.
pub fn now() -> Timestamp {
    Clock::system().now()
}

/// Parses an RFC 3339 time.
pub fn parse_time(text: &str) -> Timestamp {
    Timestamp::from_jiff(text.parse().unwrap())
}

/// Polls `check` until it returns `Ok`. Panics with its last error after [`TIMEOUT`].
#[track_caller]
pub fn wait_until_ok<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let started_at = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(last_error) if started_at.elapsed() > TIMEOUT => {
                panic!("timed out after {TIMEOUT:?}: {last_error}")
            }
            Err(_) => sleep(
                (started_at.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)),
            ),
        }
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_until_ok(|| condition().ok_or_else(|| format!("waiting until {description}")));
}
