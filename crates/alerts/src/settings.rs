//! The validated settings of alerting.

use jiff::{civil::Time, tz::TimeZone};
use lettre::message::Mailbox;
use tidemill_core::{DurationMs, thresholds::Thresholds};
use tidemill_query::Selector;

use crate::{email::Mailer, notification::Channel};

#[derive(Clone)]
pub struct AlertSettings {
    pub(crate) rules: Vec<Rule>,
    pub(crate) report_schedules: Vec<ReportSchedule>,
    pub(crate) webhook_url: Option<String>,
    pub(crate) mailer: Option<Mailer>,
}

impl AlertSettings {
    /// Returns the channels that are configured. MQTT needs no configuration.
    pub(crate) fn list_channels(&self) -> Vec<Channel> {
        let has_recipients = self.mailer.as_ref().is_some_and(|mailer| !mailer.default_recipients.is_empty());
        let mut channels = vec![Channel::Mqtt];
        channels.extend(self.webhook_url.is_some().then_some(Channel::Webhook));
        channels.extend(has_recipients.then_some(Channel::Email));
        channels
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Rule {
    pub name: String,
    pub selector: Selector,
    pub condition: Condition,
    /// How long the condition must be true before the alert fires.
    pub duration: DurationMs,
    pub channels: Vec<Channel>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Condition {
    /// A stream is outside `thresholds`. `recovery_thresholds` are narrower by the hysteresis.
    OutOfRange { thresholds: Thresholds, recovery_thresholds: Thresholds },
    /// A stream has no held value, or the device of an event series is offline.
    Silent,
    /// An event is open.
    Open,
    /// A source has undelivered readings, or is offline.
    Backlog,
}

#[derive(Debug, Clone)]
pub(crate) struct ReportSchedule {
    pub name: String,
    pub selector: Selector,
    pub thresholds: Thresholds,
    pub gap_tolerance: DurationMs,
    pub time_zone: TimeZone,
    /// The local time at which the report is due, on the day after its period.
    pub send_time: Time,
    /// `yesterday`, `last-week` or `last-month`.
    pub period: String,
    pub recipients: Vec<Mailbox>,
}
