//! Delivers pending notifications and due reports, with exponential backoff for each destination.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tidemill_core::{DAY, DurationMs, Timestamp};
use tidemill_query::QueryEngine;
use tidemill_service::{Counter, Telemetry};
use tidemill_storage::ClockReading;
use tokio::time::Instant;

use crate::{
    alert::AlertStates,
    channels::NotificationSender,
    email::Mailer,
    notification::{Channel, Notification, SendError},
    settings::{AlertSettings, ReportSchedule},
    store::AlertStore,
};

const MAX_NOTIFICATION_AGE: DurationMs = DAY;
const MAX_PENDING_NOTIFICATIONS_PER_ALERT: usize = 60;
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

pub(crate) struct Notifier<Sender> {
    sender: Sender,
    channels: Vec<Channel>,
    report_schedules: Vec<ReportSchedule>,
    mailer: Option<Mailer>,
    retries: RetryTracker,
    telemetry: Telemetry,
    dropped_notifications: Counter,
}

impl<Sender: NotificationSender> Notifier<Sender> {
    pub fn new(sender: Sender, settings: &AlertSettings, telemetry: &Telemetry) -> Notifier<Sender> {
        Notifier {
            sender,
            channels: settings.list_channels(),
            report_schedules: settings.report_schedules.clone(),
            mailer: settings.mailer.clone(),
            retries: RetryTracker { backoffs: HashMap::new(), telemetry: telemetry.clone() },
            telemetry: telemetry.clone(),
            dropped_notifications: telemetry.register_counter(
                "abandoned_notices",
                "Alert notifications that were dropped without delivery",
            ),
        }
    }

    /// Sends the pending notifications of `states`, and removes those that were delivered or dropped.
    /// Their age is counted up to `retention_time`.
    pub async fn send_pending_notifications(&mut self, states: &mut AlertStates, retention_time: Timestamp) {
        self.drop_undeliverable_notifications(states, retention_time);
        for channel in self.channels.clone() {
            self.flush_channel(channel, states).await;
        }
    }

    pub async fn send_due_reports(
        &mut self,
        engine: &QueryEngine,
        store: &AlertStore,
        reading: ClockReading,
    ) {
        let Some(mailer) = &self.mailer else { return };
        for schedule in &self.report_schedules {
            let description = format!("the report {:?}", schedule.name);
            if self.retries.is_attempt_due(&description) {
                let result = schedule.send_report_if_due(engine, store, mailer, reading).await;
                self.retries.record_attempt(&description, result);
            }
        }
    }

    /// Drops the notifications that exceed the queue limit, have expired, or whose channel was removed.
    fn drop_undeliverable_notifications(&self, states: &mut AlertStates, now: Timestamp) {
        for state in states.values_mut() {
            let pending = &mut state.pending_notifications;
            let original_count = pending.len();
            pending.drain(..original_count.saturating_sub(MAX_PENDING_NOTIFICATIONS_PER_ALERT));
            pending.retain(|(channel, notification)| {
                self.channels.contains(channel) && now - notification.created_at < MAX_NOTIFICATION_AGE
            });
            self.dropped_notifications.inc_by((original_count - pending.len()) as u64);
        }
    }

    async fn flush_channel(&mut self, channel: Channel, states: &mut AlertStates) {
        let notifications = list_pending_notifications(channel, states);
        let description = format!("alerts by {}", channel.display_name());
        if notifications.is_empty() || !self.retries.is_attempt_due(&description) {
            return;
        }
        let outcome = self.sender.send_notifications(channel, notifications.clone()).await;
        let completed_ids: HashSet<&str> = notifications[..outcome.completed_count]
            .iter()
            .map(|notification| notification.id.as_str())
            .collect();
        for state in states.values_mut() {
            state.pending_notifications.retain(|(destination, notification)| {
                *destination != channel || !completed_ids.contains(notification.id.as_str())
            });
        }
        let result = match outcome.result {
            Ok(()) => Ok(()),
            Err(SendError::Retryable(error)) => Err(error),
            Err(error @ SendError::Rejected { .. }) => {
                self.dropped_notifications.inc();
                let warning = format!("cannot send {description}: {error}; the notification was dropped");
                return self.telemetry.set_warning("rejected_notifications", &warning);
            }
        };
        self.retries.record_attempt(&description, result);
    }
}

/// Returns the notifications for `channel`, oldest first. Those of one alert keep their order even if the clock
/// was set back between them.
fn list_pending_notifications(channel: Channel, states: &AlertStates) -> Vec<Notification> {
    let mut notifications = Vec::new();
    for (key, state) in states {
        let mut sort_time = Timestamp::MIN;
        for (_, notification) in
            state.pending_notifications.iter().filter(|(destination, _)| *destination == channel)
        {
            sort_time = sort_time.max(notification.created_at);
            notifications.push(((sort_time, key), notification));
        }
    }
    notifications.sort_by_key(|(sort_key, _)| *sort_key);
    notifications.into_iter().map(|(_, notification)| notification.clone()).collect()
}

struct Backoff {
    retry_at: Instant,
    delay: Duration,
}

/// Tracks failing deliveries, and reports each as a warning until it succeeds.
struct RetryTracker {
    /// Keyed by the description of the delivery, which names a channel or a report, and is its warning's key too.
    backoffs: HashMap<String, Backoff>,
    telemetry: Telemetry,
}

impl RetryTracker {
    fn is_attempt_due(&self, description: &str) -> bool {
        self.backoffs.get(description).is_none_or(|backoff| Instant::now() >= backoff.retry_at)
    }

    fn record_attempt(&mut self, description: &str, result: anyhow::Result<()>) {
        let previous_delay = self.backoffs.remove(description).map(|backoff| backoff.delay);
        if let Err(error) = result {
            let delay = previous_delay.map_or(MIN_RETRY_DELAY, |delay| (delay * 2).min(MAX_RETRY_DELAY));
            self.backoffs.insert(description.to_owned(), Backoff { retry_at: Instant::now() + delay, delay });
            self.telemetry
                .set_warning(description, &format!("cannot send {description}: {error:#}; retrying"));
        } else if previous_delay.is_some() {
            self.telemetry.clear_warning(description);
        }
    }
}
