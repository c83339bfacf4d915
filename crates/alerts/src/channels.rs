//! Dispatches notifications to the transport of each channel.

use anyhow::Context;
use tidemill_runtime::{Clock, run_blocking};
use tidemill_service::{CancellationToken, address::BrokerUrl};

use crate::{
    email::Mailer,
    mqtt,
    notification::{Channel, Notification, NotificationKind, SendOutcome},
    settings::AlertSettings,
    webhook,
};

/// Delivers notifications. Tests substitute a sender that records them.
pub(crate) trait NotificationSender: Send + Sync {
    fn send_notifications(
        &self,
        channel: Channel,
        notifications: Vec<Notification>,
    ) -> impl Future<Output = SendOutcome> + Send;
}

pub(crate) struct NetworkSender {
    broker: BrokerUrl,
    webhook_url: Option<String>,
    mailer: Option<Mailer>,
    clock: Clock,
}

impl NetworkSender {
    pub fn new(settings: &AlertSettings, broker: BrokerUrl, clock: Clock) -> NetworkSender {
        NetworkSender {
            broker,
            webhook_url: settings.webhook_url.clone(),
            mailer: settings.mailer.clone(),
            clock,
        }
    }
}

impl NotificationSender for NetworkSender {
    async fn send_notifications(&self, channel: Channel, notifications: Vec<Notification>) -> SendOutcome {
        let notification_count = notifications.len();
        match channel {
            Channel::Mqtt => {
                let result = mqtt::publish_notifications(&notifications, &self.broker, &self.clock).await;
                SendOutcome::from_batch_result(notification_count, result)
            }
            Channel::Webhook => {
                let url = self.webhook_url.clone().unwrap_or_default();
                // The thread outlives this future, which is dropped if the alerts lease is lost.
                let cancellation = CancellationToken::new();
                let _guard = cancellation.clone().drop_guard();
                run_blocking(move || webhook::post_notifications(&notifications, &url, &cancellation)).await
            }
            Channel::Email => {
                let mailer = self.mailer.clone().context("smtp is not configured in [notify]");
                let result = run_blocking(move || mailer?.send_notifications(&notifications)).await;
                SendOutcome::from_batch_result(notification_count, result)
            }
        }
    }
}

/// Sends a test notification through each configured channel. Returns each channel's name and result.
pub async fn send_test_notifications(
    settings: &AlertSettings,
    broker: &BrokerUrl,
    clock: &Clock,
) -> Vec<(&'static str, anyhow::Result<()>)> {
    let now = clock.now();
    let notification = Notification {
        id: format!("test/{now}"),
        rule: "test".to_owned(),
        subject: "test".to_owned(),
        kind: NotificationKind::Test,
        created_at: now,
        text: "This is a test of Tidemill's alerts.".to_owned(),
    };
    let sender = NetworkSender::new(settings, broker.clone(), clock.clone());
    let mut results = Vec::new();
    for channel in settings.list_channels() {
        let outcome = sender.send_notifications(channel, vec![notification.clone()]).await;
        results.push((channel.display_name(), outcome.result.map_err(anyhow::Error::from)));
    }
    results
}
