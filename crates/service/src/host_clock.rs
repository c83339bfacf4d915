//! The host's uptime and boot ID, and the synchronization state of its wall clock.

use std::{fs, io, path::Path, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use tidemill_core::{DurationMs, MINUTE};

use crate::telemetry::Telemetry;

/// systemd-timesyncd, the NTP client of Raspberry Pi OS, creates this directory at startup, and the file
/// `synchronized` in it after it has set the clock.
const TIMESYNC_DIRECTORY: &str = "/run/systemd/timesync";

/// A host that is still unsynchronized at this uptime is assumed to have no reachable time server.
const INITIAL_SYNC_TIMEOUT: DurationMs = 5 * MINUTE;
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Returns the time since the host booted. It is monotonic, and includes time spent in suspend.
pub fn get_uptime_ms() -> DurationMs {
    let uptime = clock_gettime(ClockId::Boottime);
    uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000
}

/// Returns the random ID that the kernel generates at each boot.
pub fn read_boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// Returns true if systemd-timesyncd has set the wall clock since the host booted.
pub fn is_synchronized() -> bool {
    Path::new(TIMESYNC_DIRECTORY).join("synchronized").exists()
}

/// Returns true if systemd-timesyncd is running but has not set the wall clock yet.
pub fn is_sync_pending() -> bool {
    Path::new(TIMESYNC_DIRECTORY).exists() && !is_synchronized()
}

/// Returns true if the host booted recently and systemd-timesyncd may be about to step the wall clock.
pub fn is_initial_sync_pending() -> bool {
    get_uptime_ms() < INITIAL_SYNC_TIMEOUT && is_sync_pending()
}

/// Waits while [`is_initial_sync_pending`]. A service that timestamps readings with the wall clock calls it first.
pub async fn wait_for_initial_sync(telemetry: &Telemetry) {
    const WARNING_KEY: &str = "clock";
    while is_initial_sync_pending() {
        telemetry
            .set_warning(WARNING_KEY, "waiting for the time server to set the clock, for up to five minutes");
        tokio::time::sleep(SYNC_POLL_INTERVAL).await;
    }
    telemetry.clear_warning(WARNING_KEY);
}
