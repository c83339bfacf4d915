//! The keys under which the gateway stores its state in the outbox. They are part of the stored format.

/// Followed by `<site>/<device>`. The value is a `DeviceState` as JSON.
pub(crate) const DEVICE_PREFIX: &str = "device:";

/// Followed by the topic of a discovery message, and by `#<login>` if a device login sent it. The value is that
/// message's payload.
pub(crate) const DISCOVERY_PREFIX: &str = "announcement:";

/// Followed by `<site>/<device>`. The value is the `Publisher` to which the device's state belongs, as JSON.
pub(crate) const OWNER_PREFIX: &str = "owner:";

/// Followed by `<login>/<its site>#` and another key: the login's state for a device that is not its own.
pub(crate) const FOREIGN_PREFIX: &str = "foreign:";

/// The last time at which the gateway was receiving, in decimal milliseconds since the Unix epoch.
pub(crate) const HEARTBEAT: &str = "alive";

/// What the gateway was doing at its last heartbeat: an `Activity` as JSON.
pub(crate) const ACTIVITY: &str = "activity";

/// The total time for which the gateway has run, in decimal milliseconds.
pub(crate) const RUNNING_TIME: &str = "running_time";

/// Followed by `<site>/<device>`. The value is what is added to the device's timestamps, in decimal milliseconds.
pub(crate) const SKEW_PREFIX: &str = "skew:";

/// The filters of a standalone gateway's persistent session, as a JSON array of strings.
pub(crate) const SESSION_FILTERS: &str = "filters";

/// The QoS 1 messages that a standalone gateway committed last, as a JSON array of `[packet ID, hash]`.
pub(crate) const RECENT_MESSAGES: &str = "recent";

/// A key and its new value. `None` deletes the key.
pub(crate) type StateUpdate = (String, Option<Vec<u8>>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_have_their_stored_spelling() {
        assert_eq!(
            [DEVICE_PREFIX, DISCOVERY_PREFIX, HEARTBEAT, SESSION_FILTERS, RECENT_MESSAGES],
            ["device:", "announcement:", "alive", "filters", "recent"]
        );
        assert_eq!([OWNER_PREFIX, FOREIGN_PREFIX], ["owner:", "foreign:"]);
        assert_eq!([ACTIVITY, RUNNING_TIME, SKEW_PREFIX], ["activity", "running_time", "skew:"]);
    }
}
