//! Decides whether a lease has expired, without comparing wall clocks.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemill_core::DurationMs;
use tidemill_runtime::Uptime;

/// The latest acquisition or renewal of a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Holder {
    #[serde(rename = "owner")]
    pub owner_id: i64,
    #[serde(rename = "boot")]
    boot_id: i64,
    #[serde(rename = "uptime_ms")]
    renewal_uptime: DurationMs,
    #[serde(rename = "duration_ms")]
    pub duration: DurationMs,
}

impl Holder {
    pub fn new(owner_id: i64, uptime: Uptime, duration: DurationMs) -> Holder {
        Holder { owner_id, boot_id: uptime.boot_id, renewal_uptime: uptime.elapsed_ms, duration }
    }

    /// Returns `None` if `uptime` is not comparable with the holder's.
    pub fn get_remaining_time(&self, uptime: Uptime) -> Option<DurationMs> {
        let renewed_at = Uptime { boot_id: self.boot_id, elapsed_ms: self.renewal_uptime };
        uptime.duration_since(renewed_at).map(|age| self.duration - age)
    }
}

/// By lease key, a holder on another host and the local uptime at which it was first read.
#[derive(Default)]
pub(super) struct RemoteHolders(HashMap<String, (Holder, DurationMs)>);

impl RemoteHolders {
    /// A lease of another host or boot expires once it has been seen unchanged for its whole duration.
    pub fn is_expired(&mut self, key: &str, holder: Holder, uptime: Uptime) -> bool {
        if let Some(remaining_time) = holder.get_remaining_time(uptime) {
            return remaining_time <= 0;
        }
        let (seen_holder, seen_at) = self.0.entry(key.to_owned()).or_insert((holder, uptime.elapsed_ms));
        if *seen_holder != holder {
            (*seen_holder, *seen_at) = (holder, uptime.elapsed_ms);
        }
        uptime.elapsed_ms - *seen_at >= holder.duration
    }
}
