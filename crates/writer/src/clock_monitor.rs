//! Advances the store's count of elapsed time, and warns when the wall clock disagrees with it.

use std::time::Duration;

use tidemill_core::{DurationMs, HOUR, SECOND, format_duration, format_rfc3339};
use tidemill_service::{Telemetry, host_clock};
use tidemill_storage::{ClockReading, StoreClock};
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A power failure loses up to this much of the count, which is then treated as downtime.
const MAX_WRITE_INTERVAL: Duration = Duration::from_mins(1);
const MIN_STEP: DurationMs = 2 * SECOND;
const MIN_REPORTED_STEP: DurationMs = 10 * SECOND;
/// A shorter downtime is caught up without a warning.
const MIN_REPORTED_DOWNTIME: DurationMs = HOUR;
const WARNING_KEY: &str = "store_clock";

/// Writes often after a start or a step, and less and less often while the clock runs evenly.
pub(crate) async fn monitor_clock(store_clock: StoreClock, telemetry: Telemetry) -> ! {
    let mut boot_time = telemetry.clock().read_boot_time();
    let mut stepped_at = Instant::now();
    let mut next_write_at = Instant::now();
    loop {
        let previous_boot_time = std::mem::replace(&mut boot_time, telemetry.clock().read_boot_time());
        if (boot_time - previous_boot_time).abs() >= MIN_STEP {
            (stepped_at, next_write_at) = (Instant::now(), Instant::now());
        }
        // The compaction scheduler reports an unavailable store.
        if Instant::now() >= next_write_at
            && let Ok(reading) = store_clock.advance(host_clock::is_synchronized()).await
        {
            next_write_at = Instant::now() + (stepped_at.elapsed() / 4).min(MAX_WRITE_INTERVAL);
            match describe_clock_error(&reading) {
                Some(warning) => telemetry.set_warning(WARNING_KEY, &warning),
                None => telemetry.clear_warning(WARNING_KEY),
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn describe_clock_error(reading: &ClockReading) -> Option<String> {
    let format_offset = |offset: DurationMs| {
        let direction = if offset > 0 { "ahead" } else { "behind" };
        format!("{} {direction}", format_duration(offset.abs() + SECOND / 2))
    };
    let offset = reading.wall_time - reading.known_time;
    let is_stepped = reading.get_time_before_step().is_some();
    if offset.abs() < if is_stepped || offset < 0 { MIN_REPORTED_STEP } else { MIN_REPORTED_DOWNTIME } {
        let error = format_offset(reading.corrected_error?);
        return Some(format!(
            "the server's clock had jumped {error} within the last day, and has been corrected"
        ));
    }
    let cause = if is_stepped || offset < 0 { "" } else { ", unless the server was off for that long" };
    let remedy = if reading.needs_confirmation() {
        ". If the clock is right, run `tidemill clock confirm`"
    } else {
        ", and adopts the clock if it keeps that difference"
    };
    Some(format!(
        "the server's clock has jumped {}{cause}. Retention counts from {}{remedy}",
        format_offset(offset),
        format_rfc3339(reading.retention_time().floor_to(SECOND))
    ))
}
