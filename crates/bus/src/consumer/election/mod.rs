//! Elects the one store that a broker serves. If writers of two stores joined the same shared subscription,
//! each store would receive and acknowledge only a part of the readings.
//!
//! A writer subscribes to all claims, and then publishes its own as a retained message. When the broker
//! echoes that claim, the writer has received every earlier one. Of two concurrent candidates, at least one
//! therefore sees the other, and the one with lower precedence withdraws. A writer joins the shared
//! subscription only while no claim is for a different store.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, mem, time::Duration};

use rumqttc::{AsyncClient, QoS};
use tidemill_runtime::Clock;
use tidemill_service::{ReadinessCheck, STATUS_REPORT_INTERVAL, Telemetry, get_instance_name};
use tidemill_wire::topic;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::claim::{ElectionRole, OwnershipClaim};
use crate::client::{ConnectionEvent, DisconnectReason, Message, MqttConnection, SubscriptionControl};

const CLAIM_RENEWAL_INTERVAL: Duration = STATUS_REPORT_INTERVAL;
/// A claim that is not renewed for this long expires, because a crashed broker publishes no wills. Within
/// this time, a running broker has disconnected a suspended writer.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a refused candidate waits after the owner's claim disappears, so that a restart of the owning
/// writers does not transfer the ownership.
const OWNER_RESTART_DELAY: Duration = Duration::from_secs(10);
/// How long a candidate waits after a reconnection, so that the previous owners can reconnect first.
const OWNER_RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// The writers of one store read its new ID at different times. An owner that shows the same store name and a
/// different ID for longer than this writes to a different store.
const STORE_ID_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(12);
const ECHO_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Identifies the store that a writer writes to.
pub struct StoreIdentity {
    /// `None` until the store has responded.
    pub id: watch::Receiver<Option<String>>,
    pub name: String,
    /// True if the broker runs in this process. The writer then wins every election.
    pub hosts_broker: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// The local claim is not published, and will not be published before `until`.
    Withdrawn {
        until: Instant,
    },
    AwaitingEcho,
    /// The broker has echoed the local claim, so all earlier claims are known.
    Echoed,
    /// The subscription is enabled.
    Elected,
}

struct RemoteClaim {
    claim: OwnershipClaim,
    renewed_at: Instant,
}

pub(super) struct OwnershipElection {
    store_id: watch::Receiver<Option<String>>,
    local_topic: String,
    local_claim: OwnershipClaim,
    /// The claims of the other writers, by topic.
    remote_claims: HashMap<String, RemoteClaim>,
    phase: Phase,
    /// Whether the current connection has received a message on `local_topic`.
    has_received_local_topic: bool,
    /// True once a running owner of a different store has refused this writer. A fenced writer publishes no
    /// claim, so that it does not take over the readings during an outage of that owner.
    is_fenced: bool,
    /// When a running owner of a different store was first seen.
    refused_since: Option<Instant>,
    last_published_at: Instant,
    /// How long a candidate waits after connecting before it publishes its claim.
    candidacy_delay: Duration,
    client: Option<AsyncClient>,
    is_subscription_enabled: watch::Sender<bool>,
    subscribed_check: ReadinessCheck,
    clock: Clock,
}

impl OwnershipElection {
    pub fn new(store: StoreIdentity, telemetry: &Telemetry) -> (OwnershipElection, SubscriptionControl) {
        let clock = telemetry.clock();
        let (is_subscription_enabled, is_enabled) = watch::channel(store.hosts_broker);
        let subscribed_check = telemetry.register_readiness_check("claim on the broker");
        let election = OwnershipElection {
            store_id: store.id,
            local_topic: topic::format_claim_topic(rand::random()),
            local_claim: OwnershipClaim {
                role: if store.hosts_broker { ElectionRole::Host } else { ElectionRole::Candidate },
                claimed_at: clock.now(),
                store_id: None,
                store_name: store.name,
                instance_name: get_instance_name(),
            },
            remote_claims: HashMap::new(),
            phase: Phase::Withdrawn { until: Instant::now() },
            has_received_local_topic: false,
            is_fenced: false,
            refused_since: None,
            last_published_at: Instant::now(),
            candidacy_delay: Duration::ZERO,
            client: None,
            is_subscription_enabled,
            subscribed_check: subscribed_check.clone(),
            clock,
        };
        (election, SubscriptionControl { is_enabled, subscribed_check })
    }

    pub fn local_topic(&self) -> &str {
        &self.local_topic
    }

    /// `connection` must be a claim subscriber for [`Self::local_topic`].
    pub async fn run(mut self, mut connection: MqttConnection) -> ! {
        let mut last_wakeup_at = Instant::now();
        let mut echo_wait_started_at = Instant::now();
        loop {
            tokio::select! {
                event = connection.next_event() => self.handle_event(event),
                Ok(()) = self.store_id.changed() => self.handle_store_id_change(),
                () = sleep(POLL_INTERVAL) => {}
            }
            // If this process was suspended, it has missed renewals, so the remote claims must not expire.
            let was_suspended = last_wakeup_at.elapsed() > CLAIM_RENEWAL_INTERVAL;
            last_wakeup_at = Instant::now();
            if was_suspended {
                for remote in self.remote_claims.values_mut() {
                    remote.renewed_at = last_wakeup_at;
                }
            }
            if self.client.is_some() {
                self.delete_expired_claims();
                self.advance_phase();
            }
            // Mosquitto reports no error when its ACL denies a publish, so the only symptom is a missing
            // echo.
            if self.phase != Phase::AwaitingEcho {
                echo_wait_started_at = last_wakeup_at;
            } else if echo_wait_started_at.elapsed() > ECHO_TIMEOUT && !self.is_host() {
                self.subscribed_check.set_unhealthy(format!(
                    "the broker must let this login publish and subscribe to {}",
                    topic::CLAIM_FILTER
                ));
            }
        }
    }

    fn is_host(&self) -> bool {
        self.local_claim.role == ElectionRole::Host
    }

    fn is_candidate(&self) -> bool {
        self.local_claim.role == ElectionRole::Candidate
    }

    fn is_withdrawn(&self) -> bool {
        matches!(self.phase, Phase::Withdrawn { .. })
    }

    fn handle_store_id_change(&mut self) {
        self.local_claim.store_id = self.store_id.borrow_and_update().clone();
        self.refused_since = None;
        if !self.is_withdrawn() {
            self.publish_local_claim();
        }
    }

    fn handle_event(&mut self, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Connected(client) => {
                let delay = if self.is_candidate() { self.candidacy_delay } else { Duration::ZERO };
                self.client = Some(client);
                self.phase = Phase::Withdrawn { until: Instant::now() + delay };
            }
            ConnectionEvent::Disconnected(error) => {
                self.client = None;
                self.candidacy_delay = self.candidacy_delay.max(OWNER_RECONNECT_DELAY);
                self.remote_claims.clear();
                self.has_received_local_topic = false;
                self.withdraw_candidacy();
                // Any other reason also affects the batch connection, which reports it.
                if matches!(error.reason, DisconnectReason::SubscriptionRefused { .. }) && !self.is_host() {
                    self.subscribed_check.set_unhealthy(error);
                }
            }
            ConnectionEvent::Message(message) => self.handle_message(message),
        }
    }

    fn handle_message(&mut self, Message { topic, payload, is_retained, .. }: Message) {
        // An empty payload clears a claim.
        let claim = serde_json::from_slice::<OwnershipClaim>(&payload).ok();
        // A subscription yields one stored message for each topic, so any further one is live despite its flag.
        let is_retained = is_retained && !self.remote_claims.contains_key(&topic);
        if topic == self.local_topic {
            let is_retained = !mem::replace(&mut self.has_received_local_topic, true) && is_retained;
            match (claim, self.phase) {
                (Some(_), Phase::AwaitingEcho) if !is_retained => self.phase = Phase::Echoed,
                // The will of an earlier connection has cleared the local claim.
                (None, Phase::Echoed | Phase::Elected) => self.publish_local_claim(),
                _ => {}
            }
        } else if let Some(claim) = claim {
            // A retained claim may be stale, so only a live one proves that its owner is running.
            let is_running_owner = !is_retained && claim.role != ElectionRole::Candidate;
            if is_running_owner && self.local_claim.store_id.is_some() && !self.is_host() {
                self.update_fencing(&claim);
            }
            self.remote_claims.insert(topic, RemoteClaim { claim, renewed_at: Instant::now() });
        } else {
            self.remote_claims.remove(&topic);
        }
    }

    fn update_fencing(&mut self, owner_claim: &OwnershipClaim) {
        // Only an equal store ID clears `is_fenced`. An equal name is not enough, because a host whose store
        // is down publishes just the name.
        if owner_claim.store_id == self.local_claim.store_id {
            self.is_fenced = false;
            self.refused_since = None;
        } else if owner_claim.competes_with(&self.local_claim) && *owner_claim < self.local_claim {
            let refused_since = self.refused_since.get_or_insert_with(Instant::now);
            self.is_fenced |= owner_claim.store_name != self.local_claim.store_name
                || refused_since.elapsed() > STORE_ID_PROPAGATION_TIMEOUT;
        }
    }

    fn advance_phase(&mut self) {
        if self.local_claim.store_id.is_none() && !self.is_host() {
            return;
        }
        let remote_claims = self.remote_claims.values().map(|remote| &remote.claim);
        let best_competitor =
            remote_claims.filter(|claim| claim.competes_with(&self.local_claim) && !self.is_host()).min();
        match (self.phase, best_competitor) {
            (Phase::Echoed, None) => self.acquire_ownership(),
            (_, Some(competitor)) if *competitor < self.local_claim => {
                // A candidate may itself lose, so only an owner or a host is reported as an error.
                let refusal =
                    (competitor.role != ElectionRole::Candidate).then(|| self.format_refusal(competitor));
                self.release_ownership(refusal);
            }
            // A competitor with lower precedence withdraws when it receives this claim.
            (Phase::Withdrawn { until }, _) if Instant::now() >= until && !self.is_fenced => {
                self.phase = Phase::AwaitingEcho;
                self.publish_local_claim();
            }
            (Phase::Withdrawn { .. }, _) => {}
            _ if self.last_published_at.elapsed() >= CLAIM_RENEWAL_INTERVAL => self.publish_local_claim(),
            _ => {}
        }
    }

    fn acquire_ownership(&mut self) {
        if self.is_candidate() {
            self.local_claim.role = ElectionRole::Owner;
            self.local_claim.claimed_at = self.clock.now();
        }
        self.phase = Phase::Elected;
        self.refused_since = None;
        self.publish_local_claim();
        self.is_subscription_enabled.send_if_modified(|is_enabled| !mem::replace(is_enabled, true));
    }

    fn format_refusal(&self, owner_claim: &OwnershipClaim) -> String {
        format!(
            "this broker serves another store: {owner} writes to {}, and this writer to {}. This writer accepts \
             no readings. Restart it with the --store or --data-dir of {owner}, with another --broker, or after \
             {owner} has stopped",
            owner_claim.store_name,
            self.local_claim.store_name,
            owner = owner_claim.instance_name,
        )
    }

    /// Clears the local claim after a lost election. A `refusal` becomes the error of the readiness check,
    /// and delays the next candidacy.
    fn release_ownership(&mut self, refusal: Option<String>) {
        if !self.is_withdrawn() {
            self.publish_retained(&self.local_topic, Vec::new());
            self.withdraw_candidacy();
        }
        self.local_claim.role = ElectionRole::Candidate;
        if let Some(refusal) = refusal {
            self.phase = Phase::Withdrawn { until: Instant::now() + OWNER_RESTART_DELAY };
            self.candidacy_delay = OWNER_RESTART_DELAY;
            self.subscribed_check.set_unhealthy(refusal);
        }
    }

    /// Also disables the subscription, unless this writer is the host.
    fn withdraw_candidacy(&mut self) {
        self.phase = Phase::Withdrawn { until: Instant::now() };
        if !self.is_host() && self.is_subscription_enabled.send_if_modified(mem::take) {
            self.subscribed_check.set_pending();
        }
    }

    /// Also clears the retained messages, so that a writer that starts later need not wait for them to
    /// expire.
    fn delete_expired_claims(&mut self) {
        let expired = self.remote_claims.extract_if(|_, remote| remote.renewed_at.elapsed() > CLAIM_TIMEOUT);
        for (topic, _) in Vec::from_iter(expired) {
            self.publish_retained(&topic, Vec::new());
        }
    }

    fn publish_local_claim(&mut self) {
        self.last_published_at = Instant::now();
        let payload = serde_json::to_vec(&self.local_claim).expect("a claim serializes to JSON");
        self.publish_retained(&self.local_topic, payload);
    }

    /// A failure is ignored: the next renewal repeats a lost claim, and a claim that was not cleared expires.
    fn publish_retained(&self, topic: &str, payload: Vec<u8>) {
        if let Some(client) = &self.client {
            let _ = client.try_publish(topic, QoS::AtLeastOnce, true, payload);
        }
    }
}
