//! Decides whether the time for which the gateway was not receiving is a gap.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, MINUTE};

/// The maximum time between commits, each of which stores a heartbeat.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Values hold through an outage that is shorter than this.
const MIN_GAP_DURATION: DurationMs = MINUTE;

/// What the gateway was doing at its last heartbeat. The serialized names are part of the stored format.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Activity {
    /// A crash followed, up to [`HEARTBEAT_INTERVAL`] later.
    #[serde(rename = "recording")]
    Recording,
    #[serde(rename = "stopped")]
    Stopped,
}

/// Returns true if the `duration` since the last heartbeat is a gap. The state of format 1 has no `activity`,
/// and its gateway may have started the gap already.
pub(crate) fn is_gap(activity: Option<Activity>, duration: DurationMs) -> bool {
    match activity {
        Some(Activity::Recording) => {
            duration >= MIN_GAP_DURATION + HEARTBEAT_INTERVAL.as_millis() as DurationMs
        }
        Some(Activity::Stopped) => duration >= MIN_GAP_DURATION,
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::SECOND;

    use super::*;

    #[test]
    fn outage_of_under_a_minute_is_no_gap_even_if_the_heartbeat_is_old() {
        let classify = |activity| [59, 61, 69, 71].map(|seconds| is_gap(activity, seconds * SECOND));
        assert_eq!(classify(Some(Activity::Stopped)), [false, true, true, true]);
        assert_eq!(classify(Some(Activity::Recording)), [false, false, false, true]);
        assert_eq!(classify(None), [true; 4]);
    }
}
