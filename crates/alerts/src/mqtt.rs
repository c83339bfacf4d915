//! Publishes notifications to the MQTT broker.

use anyhow::bail;
use rumqttc::QoS;
use tidemill_bus::{ConnectionEvent, MqttConnection};
use tidemill_runtime::Clock;
use tidemill_service::{Telemetry, address::BrokerUrl};
use tidemill_wire::topic;
use tokio::time::timeout;

use crate::notification::{Notification, SEND_TIMEOUT};

/// Connects, publishes `notifications` with QoS 1, and waits for every PUBACK.
pub(crate) async fn publish_notifications(
    notifications: &[Notification],
    broker: &BrokerUrl,
    clock: &Clock,
) -> anyhow::Result<()> {
    let publish = async {
        // A private registry keeps the metrics of this short-lived connection out of `/metrics`.
        let telemetry = Telemetry::new(clock.clone()).for_service("alerts");
        let mut connection = MqttConnection::open_publisher(broker.clone(), None, &telemetry);
        let client = match connection.next_event().await {
            ConnectionEvent::Connected(client) => client,
            ConnectionEvent::Disconnected(error) => bail!("{error}"),
            ConnectionEvent::Message(_) => bail!("the broker sent a message on a publish-only connection"),
        };
        for notification in notifications {
            let topic = topic::format_alert_topic(&notification.rule, &notification.subject);
            client.publish(topic, QoS::AtLeastOnce, false, serde_json::to_vec(notification)?).await?;
        }
        connection.puback_count.wait_for(|puback_count| *puback_count >= notifications.len() as u64).await?;
        Ok(())
    };
    match timeout(SEND_TIMEOUT, publish).await {
        Ok(result) => result,
        Err(_) => bail!("the broker did not acknowledge the notifications within {SEND_TIMEOUT:?}"),
    }
}
