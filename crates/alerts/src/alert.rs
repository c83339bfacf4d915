//! The state of an alert and its transitions. The field names in `serde` attributes are stored.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemill_core::Timestamp;
use tracing::info;

use crate::{
    notification::{Channel, Notification, NotificationKind},
    settings::Rule,
};

/// One occurrence of an alert, from the start of its condition until its recovery.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AlertInstance {
    #[serde(rename = "rule")]
    pub rule: String,
    /// The name of a series or a source.
    #[serde(rename = "subject")]
    pub subject: String,
    /// When the rule's condition became true.
    #[serde(rename = "start")]
    pub started_at: Timestamp,
    #[serde(rename = "fired")]
    pub fired_at: Timestamp,
    /// `None` while the alert is firing.
    #[serde(rename = "end")]
    pub ended_at: Option<Timestamp>,
    #[serde(rename = "message")]
    pub message: String,
}

impl AlertInstance {
    pub(crate) fn is_firing(&self) -> bool {
        self.ended_at.is_none()
    }
}

/// The latest alert of one rule and subject.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AlertState {
    #[serde(rename = "episode")]
    pub instance: AlertInstance,
    /// Oldest first. May include notifications of earlier instances.
    #[serde(rename = "owed")]
    pub pending_notifications: Vec<(Channel, Notification)>,
    /// True if the series was already silent when the evaluator first selected it. The alert is recorded,
    /// but its firing and recovery notifications are not sent.
    #[serde(rename = "is_quiet", default)]
    pub is_suppressed: bool,
}

/// Keyed by [`format_state_key`].
pub(crate) type AlertStates = HashMap<String, AlertState>;

pub(crate) const STATE_KEY_PREFIX: &str = "state";

pub(crate) fn format_state_key(rule_name: &str, subject: &str) -> String {
    format!("{STATE_KEY_PREFIX}/{rule_name}/{subject}")
}

/// The result of evaluating a rule for one subject. A `description` is a predicate that follows the
/// subject's name in a notification, such as "has been open for 2m".
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Evaluation {
    Firing {
        since: Timestamp,
        description: String,
    },
    Normal {
        description: String,
    },
    /// The alert keeps its state. For example, a sensor that stops reporting has not recovered.
    Inconclusive,
}

/// Fires or recovers the alert of `rule` and `subject`, and queues the notifications of that transition.
/// `suppress_new_alert` applies only if the alert fires now. Returns the instance if it recovered.
pub(crate) fn apply_evaluation(
    states: &mut AlertStates,
    rule: &Rule,
    subject: &str,
    evaluation: Evaluation,
    suppress_new_alert: bool,
    now: Timestamp,
) -> Option<AlertInstance> {
    let key = format_state_key(&rule.name, subject);
    let firing_state = states.get(&key).filter(|state| state.instance.is_firing());
    let is_suppressed = firing_state.map_or(suppress_new_alert, |state| state.is_suppressed);
    let (instance, kind, description) = match (firing_state, evaluation) {
        (None, Evaluation::Firing { since, description }) => {
            let instance = AlertInstance {
                rule: rule.name.clone(),
                subject: subject.to_owned(),
                started_at: since,
                fired_at: now,
                ended_at: None,
                message: format!("{subject} {}", description.trim_end()),
            };
            (instance, NotificationKind::Firing, description)
        }
        (Some(state), Evaluation::Normal { description }) => {
            let instance = AlertInstance { ended_at: Some(now), ..state.instance.clone() };
            (instance, NotificationKind::Recovered, description)
        }
        _ => return None,
    };
    let notification = Notification {
        id: format!("{}/{subject}/{}/{}", rule.name, instance.fired_at, kind.as_str()),
        rule: rule.name.clone(),
        subject: subject.to_owned(),
        kind,
        created_at: now,
        text: format!("{}: {subject} {}", rule.name, description.trim_end()),
    };
    info!("api: {}: {}", kind.as_str(), notification.text);
    let mut pending_notifications =
        states.remove(&key).map(|state| state.pending_notifications).unwrap_or_default();
    if !is_suppressed {
        pending_notifications.extend(rule.channels.iter().map(|channel| (*channel, notification.clone())));
    }
    states.insert(key, AlertState { instance: instance.clone(), pending_notifications, is_suppressed });
    (!instance.is_firing()).then_some(instance)
}
