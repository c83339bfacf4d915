//! Tests of one writer's election, with paused time. Each test simulates the broker and the other writers.

use tidemill_core::Timestamp;
use tokio::sync::mpsc;

use super::*;
use crate::client::{
    DisconnectError,
    testing::{PublishRecorder, build_message, create_mock_connection},
};

const REMOTE_TOPIC: &str = "tidemill/claim/0000000000000001";
const OTHER_STORE_OWNER: &str =
    r#"{"standing":"holding","since":1,"store":"other-id","store_name":"other","process":"host-1"}"#;
const SAME_NAME_OWNER: &str =
    r#"{"standing":"holding","since":1,"store":"other-id","store_name":"local","process":"host-1"}"#;
const SAME_NAME_HOST_WITHOUT_ID: &str =
    r#"{"standing":"hosting","since":1,"store":null,"store_name":"local","process":"host-1"}"#;
const SAME_STORE_OWNER: &str =
    r#"{"standing":"holding","since":1,"store":"local-id","store_name":"local","process":"host-1"}"#;

/// Longer than every delay and timeout of the election.
const SETTLING_TIME: Duration = Duration::from_mins(2);

struct TestWriter {
    events: mpsc::UnboundedSender<ConnectionEvent>,
    recorder: PublishRecorder,
    control: SubscriptionControl,
}

impl TestWriter {
    /// Starts a connected writer that has published its claim and waits for the echo.
    async fn start(hosts_broker: bool) -> TestWriter {
        let (store_id_sender, id) = watch::channel(None);
        let store = StoreIdentity { id, name: "local".to_owned(), hosts_broker };
        let (election, control) =
            OwnershipElection::new(store, &Telemetry::new(Clock::simulated(Timestamp::from_millis(1000))));
        let (connection, events) = create_mock_connection();
        let (recorder, client) = PublishRecorder::new();
        tokio::spawn(election.run(connection));
        store_id_sender.send_replace(Some("local-id".to_owned()));
        let writer = TestWriter { events, recorder, control };
        writer.send_event(ConnectionEvent::Connected(client)).await;
        writer
    }

    async fn send_event(&self, event: ConnectionEvent) {
        assert!(self.events.send(event).is_ok());
        sleep(Duration::from_millis(1)).await;
    }

    async fn send_remote_claim(&self, payload: &'static str) {
        self.send_event(ConnectionEvent::Message(build_message(REMOTE_TOPIC, payload))).await;
    }

    /// Echoes the writer's publishes for `duration`, as a broker does.
    async fn run_broker(&mut self, duration: Duration) {
        let deadline = Instant::now() + duration;
        while Instant::now() < deadline {
            for publish in self.recorder.take_publishes() {
                self.send_event(ConnectionEvent::Message(build_message(&publish.topic, publish.payload)))
                    .await;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn is_subscription_enabled(&self) -> bool {
        *self.control.is_enabled.borrow()
    }

    fn get_error(&self) -> Option<String> {
        self.control.subscribed_check.error_message()
    }
}

#[tokio::test(start_paused = true)]
async fn candidate_subscribes_only_after_its_claim_is_echoed() {
    let mut writer = TestWriter::start(false).await;
    sleep(SETTLING_TIME).await;
    assert!(!writer.is_subscription_enabled());
    assert!(writer.get_error().unwrap().contains("publish and subscribe to tidemill/claim/#"));
    writer.run_broker(POLL_INTERVAL).await;
    assert!(writer.is_subscription_enabled());
}

#[tokio::test(start_paused = true)]
async fn fenced_writer_stays_unsubscribed_after_the_owner_disconnects() {
    let mut writer = TestWriter::start(false).await;
    writer.send_remote_claim(OTHER_STORE_OWNER).await;
    assert!(writer.get_error().unwrap().contains("host-1 writes to other, and this writer to local."));
    writer.send_remote_claim("").await;
    writer.run_broker(SETTLING_TIME).await;
    assert!(!writer.is_subscription_enabled());
}

#[tokio::test(start_paused = true)]
async fn equal_store_name_without_an_id_does_not_unfence_a_writer() {
    let mut writer = TestWriter::start(false).await;
    writer.send_remote_claim(SAME_NAME_OWNER).await;
    writer.run_broker(STORE_ID_PROPAGATION_TIMEOUT + Duration::from_secs(1)).await;
    for payload in [SAME_NAME_OWNER, SAME_NAME_HOST_WITHOUT_ID, ""] {
        writer.send_remote_claim(payload).await;
    }
    writer.run_broker(SETTLING_TIME).await;
    assert!(!writer.is_subscription_enabled());

    writer.send_remote_claim(SAME_STORE_OWNER).await;
    writer.run_broker(POLL_INTERVAL).await;
    assert!(writer.is_subscription_enabled());
}

#[tokio::test(start_paused = true)]
async fn briefly_different_store_id_does_not_fence_a_writer() {
    let mut writer = TestWriter::start(false).await;
    writer.send_remote_claim(SAME_NAME_OWNER).await;
    writer.run_broker(STORE_ID_PROPAGATION_TIMEOUT - Duration::from_secs(1)).await;
    for payload in [SAME_NAME_OWNER, ""] {
        writer.send_remote_claim(payload).await;
    }
    assert!(!writer.is_subscription_enabled());
    writer.run_broker(SETTLING_TIME).await;
    assert!(writer.is_subscription_enabled());
}

#[tokio::test(start_paused = true)]
async fn stale_retained_claim_expires_and_does_not_fence_a_writer() {
    let mut writer = TestWriter::start(false).await;
    let mut message = build_message(REMOTE_TOPIC, OTHER_STORE_OWNER);
    message.is_retained = true;
    writer.send_event(ConnectionEvent::Message(message)).await;
    writer.run_broker(CLAIM_TIMEOUT).await;
    assert!(!writer.is_subscription_enabled());
    writer.run_broker(SETTLING_TIME).await;
    assert!(writer.is_subscription_enabled());
}

#[tokio::test(start_paused = true)]
async fn host_ignores_a_competing_owner() {
    let writer = TestWriter::start(true).await;
    writer.send_remote_claim(OTHER_STORE_OWNER).await;
    assert!(writer.is_subscription_enabled());
    assert_eq!(writer.get_error(), None);
}

#[tokio::test(start_paused = true)]
async fn refused_subscription_is_the_only_disconnect_that_the_election_reports() {
    let build_disconnect = |reason| {
        ConnectionEvent::Disconnected(DisconnectError {
            broker: "mqtt://a".to_owned(),
            was_connected: false,
            reason,
        })
    };
    let writer = TestWriter::start(false).await;
    writer.send_event(build_disconnect(DisconnectReason::Timeout)).await;
    assert_eq!(writer.get_error(), None);

    let filter = topic::CLAIM_FILTER.to_owned();
    writer.send_event(build_disconnect(DisconnectReason::SubscriptionRefused { filter })).await;
    assert_eq!(
        writer.get_error().unwrap(),
        "cannot reach the broker at mqtt://a: the broker refused the subscription to tidemill/claim/#"
    );
}

#[tokio::test(start_paused = true)]
async fn claims_count_as_live_when_they_are_renewed_with_the_retain_flag() {
    let send_flagged = async |writer: &TestWriter, topic: &str, payload: bytes::Bytes| {
        let mut message = build_message(topic, payload);
        message.is_retained = true;
        writer.send_event(ConnectionEvent::Message(message)).await;
    };
    let mut writer = TestWriter::start(false).await;
    sleep(CLAIM_RENEWAL_INTERVAL + POLL_INTERVAL).await;
    for publish in writer.recorder.take_publishes() {
        send_flagged(&writer, &publish.topic, publish.payload).await;
    }
    assert!(writer.is_subscription_enabled());

    for payload in [OTHER_STORE_OWNER, OTHER_STORE_OWNER, ""] {
        send_flagged(&writer, REMOTE_TOPIC, payload.into()).await;
    }
    writer.run_broker(SETTLING_TIME).await;
    assert!(!writer.is_subscription_enabled(), "a running owner must fence the writer");
}
