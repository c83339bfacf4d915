//! What a connection subscribes to, and when.

use rumqttc::{AsyncClient, QoS};
use tidemill_service::ReadinessCheck;
use tidemill_wire::topic;
use tokio::sync::watch;

/// All modes but `PersistentSession` use a clean session and acknowledge each message on arrival.
pub(super) enum SubscriptionMode {
    Fixed {
        filter: String,
    },
    /// Subscribed only while `control` is enabled. The connection stays open while it is disabled.
    Controlled {
        filter: String,
        control: SubscriptionControl,
    },
    /// Subscribed to all ownership claims, with a will that clears the claim on `local_claim_topic`.
    Claims {
        local_claim_topic: String,
    },
    /// The broker keeps the session. The connection's owner subscribes and sends the PUBACKs.
    PersistentSession {
        client_id: String,
    },
    PublishOnly,
}

impl SubscriptionMode {
    pub fn filter(&self) -> Option<&str> {
        match self {
            SubscriptionMode::Fixed { filter } | SubscriptionMode::Controlled { filter, .. } => Some(filter),
            SubscriptionMode::Claims { .. } => Some(topic::CLAIM_FILTER),
            SubscriptionMode::PersistentSession { .. } | SubscriptionMode::PublishOnly => None,
        }
    }

    pub fn is_persistent_session(&self) -> bool {
        matches!(self, SubscriptionMode::PersistentSession { .. })
    }

    /// If true, the connection is reported as established at the SUBACK instead of the CONNACK.
    pub fn subscribes_on_connect(&self) -> bool {
        match self {
            SubscriptionMode::Controlled { control, .. } => *control.is_enabled.borrow(),
            _ => self.filter().is_some(),
        }
    }
}

/// Lets the ownership election add a writer to its shared subscription and remove it again.
#[derive(Clone)]
pub(crate) struct SubscriptionControl {
    pub is_enabled: watch::Receiver<bool>,
    /// Becomes healthy when the broker confirms the subscription.
    pub subscribed_check: ReadinessCheck,
}

impl SubscriptionControl {
    /// Subscribes and unsubscribes as `is_enabled` changes. Returns only when a channel is closed.
    pub(super) async fn sync_subscription(&self, client: &AsyncClient, filter: &str) -> Option<!> {
        let mut is_enabled = self.is_enabled.clone();
        loop {
            is_enabled.wait_for(|is_enabled| *is_enabled).await.ok()?;
            client.subscribe(filter, QoS::AtLeastOnce).await.ok()?;
            // Resubscribe even if the value is already true again: the brief change has reset
            // `subscribed_check`, and only a new SUBACK makes it healthy.
            is_enabled.changed().await.ok()?;
            client.unsubscribe(filter).await.ok()?;
        }
    }
}
