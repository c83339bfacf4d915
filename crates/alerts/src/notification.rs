//! Notifications, and the channels that deliver them. Both are stored, and notifications are public JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidemill_core::Timestamp;

/// Timeout of one delivery attempt, on every channel.
pub(crate) const SEND_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Channel {
    #[serde(rename = "mqtt")]
    Mqtt,
    #[serde(rename = "webhook")]
    Webhook,
    #[serde(rename = "email")]
    Email,
}

impl Channel {
    /// The channel's name within a sentence, as in "Sent by the webhook".
    pub fn display_name(self) -> &'static str {
        match self {
            Channel::Mqtt => "MQTT",
            Channel::Webhook => "the webhook",
            Channel::Email => "email",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NotificationKind {
    #[serde(rename = "firing")]
    Firing,
    #[serde(rename = "recovered")]
    Recovered,
    #[serde(rename = "test")]
    Test,
}

impl NotificationKind {
    pub fn as_str(self) -> &'static str {
        match self {
            NotificationKind::Firing => "firing",
            NotificationKind::Recovered => "recovered",
            NotificationKind::Test => "test",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notification {
    /// Identical in every delivery attempt, so that receivers can deduplicate.
    #[serde(rename = "id")]
    pub id: String,
    #[serde(rename = "rule")]
    pub rule: String,
    #[serde(rename = "subject")]
    pub subject: String,
    #[serde(rename = "state")]
    pub kind: NotificationKind,
    #[serde(rename = "time")]
    pub created_at: Timestamp,
    #[serde(rename = "text")]
    pub text: String,
}

/// The result of sending a list of notifications through one channel.
pub(crate) struct SendOutcome {
    /// The number of leading notifications that must not be sent again.
    pub completed_count: usize,
    pub result: Result<(), SendError>,
}

impl SendOutcome {
    /// The outcome on a channel that delivers either all `notification_count` notifications or none.
    pub fn from_batch_result(notification_count: usize, result: anyhow::Result<()>) -> SendOutcome {
        let completed_count = if result.is_ok() { notification_count } else { 0 };
        SendOutcome { completed_count, result: result.map_err(SendError::Retryable) }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// The receiver rejected the content of the last completed notification, so a retry would fail too.
    #[error("the webhook rejected a notification with HTTP status {status}")]
    Rejected { status: u16 },
    #[error(transparent)]
    Retryable(#[from] anyhow::Error),
}
