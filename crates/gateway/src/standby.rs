//! Ensures that only one gateway records from a broker. A standalone gateway stands by while it receives the
//! status reports of another gateway.

use std::{collections::HashMap, time::Duration};

use tidemill_bus::{ConnectionEvent, MqttConnection};
use tidemill_runtime::Clock;
use tidemill_service::{
    ReadinessCheck, STATUS_REPORT_INTERVAL, StatusReport, Telemetry, address::BrokerUrl, get_instance_name,
};
use tidemill_wire::topic::format_status_topic;
use tokio::time::{Instant, sleep_until};
use tracing::info;

/// The public name of the gauge that identifies an embedded gateway in its status reports. An embedded
/// gateway never stands by, so a standalone one yields to it even while recording.
pub(crate) const EMBEDDED_GAUGE: &str = "built_in";

/// The time within which the retained status reports arrive, as does the report of a gateway that has just
/// taken over.
const SETTLING_DELAY: Duration = Duration::from_millis(700);

/// A gateway counts as active for this long after its last status report.
const PEER_TIMEOUT: Duration = STATUS_REPORT_INTERVAL.saturating_mul(3);

/// Another gateway that is recording.
struct Peer {
    expires_at: Instant,
    is_embedded: bool,
}

pub(crate) struct StandbyMonitor {
    /// Subscribed to the status reports of all gateways. Its events must be passed to
    /// [`StandbyMonitor::handle_event`].
    pub connection: MqttConnection,
    peers_by_status_topic: HashMap<String, Peer>,
    /// The time from which the list of peers is complete, or `None` while disconnected.
    settled_at: Option<Instant>,
}

impl StandbyMonitor {
    pub fn new(broker: BrokerUrl, clock: Clock) -> StandbyMonitor {
        // A separate registry keeps this connection's metrics out of `/metrics`.
        let telemetry = Telemetry::new(clock).for_service("gateway");
        let connection =
            MqttConnection::open_subscriber(broker, format_status_topic("gateway", "+"), None, &telemetry);
        StandbyMonitor { connection, peers_by_status_topic: HashMap::new(), settled_at: None }
    }

    pub fn handle_event(&mut self, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Connected(_) => self.settled_at = Some(Instant::now() + SETTLING_DELAY),
            ConnectionEvent::Disconnected(_) => self.settled_at = None,
            ConnectionEvent::Message(message) => {
                match serde_json::from_slice::<StatusReport>(&message.payload) {
                    Ok(report) if message.topic != format_status_topic("gateway", &get_instance_name()) => {
                        let is_embedded = report.gauges.contains_key(EMBEDDED_GAUGE);
                        let peer = Peer { expires_at: Instant::now() + PEER_TIMEOUT, is_embedded };
                        self.peers_by_status_topic.insert(message.topic, peer);
                    }
                    // This process's own report, or the empty payload with which a stopped gateway's report
                    // is cleared.
                    _ => {
                        self.peers_by_status_topic.remove(&message.topic);
                    }
                }
            }
        }
        self.peers_by_status_topic.retain(|_, peer| peer.expires_at > Instant::now());
    }

    pub fn has_embedded_peer(&self) -> bool {
        self.peers_by_status_topic.values().any(|peer| peer.is_embedded)
    }

    /// Returns once no other gateway is active. Standing by counts as ready, so it sets `subscription_check`
    /// healthy.
    pub async fn wait_until_no_peers(&mut self, subscription_check: &ReadinessCheck) {
        self.settled_at = self.settled_at.map(|_| Instant::now() + SETTLING_DELAY);
        let mut is_standing_by = false;
        loop {
            if !self.peers_by_status_topic.is_empty() && !is_standing_by {
                is_standing_by = true;
                info!("gateway: another gateway is recording from this broker; standing by");
                subscription_check.set_healthy();
            }
            let takeover_at = self.settled_at.map(|settled_at| {
                self.peers_by_status_topic.values().map(|peer| peer.expires_at).fold(settled_at, Instant::max)
            });
            tokio::select! {
                event = self.connection.next_event() => self.handle_event(event),
                () = sleep_until(takeover_at.unwrap_or_else(Instant::now)), if takeover_at.is_some() => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn embedded_gauge_has_its_public_name() {
        assert_eq!(EMBEDDED_GAUGE, "built_in");
    }
}
