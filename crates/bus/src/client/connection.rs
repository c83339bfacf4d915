//! The handle of a reconnecting MQTT connection.

use std::sync::Arc;

use tidemill_service::{Counter, Telemetry, address::BrokerUrl};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    task::JoinHandle,
};

use super::{
    event::ConnectionEvent,
    event_loop::{EventLoopTask, RECEIVE_BUFFER_BYTES},
    status::StatusPublisher,
    subscription::{SubscriptionControl, SubscriptionMode},
};

/// A connection to the broker that reconnects and resubscribes until it is dropped.
///
/// Received messages wait in a buffer of 32 MiB. When it is full, a persistent session stops reading, and
/// any other connection drops new messages.
pub struct MqttConnection {
    pub(super) events: mpsc::UnboundedReceiver<ConnectionEvent>,
    pub(super) event_loop_task: JoinHandle<()>,
    pub(crate) broker: BrokerUrl,
    /// The number of PUBACKs received from the broker.
    pub puback_count: watch::Receiver<u64>,
}

impl MqttConnection {
    /// Subscribes to `filter` in a clean session, and registers the counter `shed_messages`.
    pub fn open_subscriber(
        broker: BrokerUrl,
        filter: String,
        status_publisher: Option<StatusPublisher>,
        telemetry: &Telemetry,
    ) -> MqttConnection {
        let mode = SubscriptionMode::Fixed { filter };
        MqttConnection::open(mode, broker, status_publisher, telemetry, register_shed_counter(telemetry))
    }

    /// Subscribes to the shared subscription `filter` while `control` is enabled.
    pub(crate) fn open_group_subscriber(
        broker: BrokerUrl,
        filter: String,
        control: SubscriptionControl,
        telemetry: &Telemetry,
    ) -> MqttConnection {
        let mode = SubscriptionMode::Controlled { filter, control };
        let shed_messages = register_shed_counter(telemetry);
        MqttConnection::open(mode, broker, Some(StatusPublisher::Process), telemetry, shed_messages)
    }

    /// Subscribes to all ownership claims. The will clears the claim on `local_claim_topic`.
    pub(crate) fn open_claim_subscriber(
        broker: BrokerUrl,
        local_claim_topic: String,
        telemetry: &Telemetry,
    ) -> MqttConnection {
        let mode = SubscriptionMode::Claims { local_claim_topic };
        MqttConnection::open(mode, broker, None, telemetry, Counter::default())
    }

    /// Resumes or creates the session of `client_id`. The caller subscribes, and acknowledges each message
    /// with its `ack_handle`. No message is dropped.
    pub fn open_persistent_session(
        broker: BrokerUrl,
        client_id: &str,
        telemetry: &Telemetry,
    ) -> MqttConnection {
        let mode = SubscriptionMode::PersistentSession { client_id: client_id.to_owned() };
        MqttConnection::open(mode, broker, Some(StatusPublisher::Process), telemetry, Counter::default())
    }

    /// Connects without a subscription.
    pub fn open_publisher(
        broker: BrokerUrl,
        status_publisher: Option<StatusPublisher>,
        telemetry: &Telemetry,
    ) -> MqttConnection {
        MqttConnection::open(
            SubscriptionMode::PublishOnly,
            broker,
            status_publisher,
            telemetry,
            Counter::default(),
        )
    }

    fn open(
        mode: SubscriptionMode,
        broker: BrokerUrl,
        status_publisher: Option<StatusPublisher>,
        telemetry: &Telemetry,
        shed_messages: Counter,
    ) -> MqttConnection {
        let (event_sender, events) = mpsc::unbounded_channel();
        let (puback_count_sender, puback_count) = watch::channel(0);
        let client_id = match &mode {
            SubscriptionMode::PersistentSession { client_id } => client_id.clone(),
            _ => format!("tidemill-{}-{:08x}", telemetry.service(), rand::random::<u32>()),
        };
        let task = EventLoopTask {
            client_id,
            broker: broker.clone(),
            mode,
            status_publisher,
            telemetry: telemetry.clone(),
            clock: telemetry.clock(),
            events: event_sender,
            receive_buffer: Arc::new(Semaphore::new(RECEIVE_BUFFER_BYTES as usize)),
            puback_count: puback_count_sender,
            shed_messages,
        };
        MqttConnection { events, event_loop_task: tokio::spawn(task.run()), broker, puback_count }
    }

    /// Waits for the next event. This method is cancel-safe.
    pub async fn next_event(&mut self) -> ConnectionEvent {
        self.events.recv().await.expect("the event loop task runs until the connection is dropped")
    }
}

impl Drop for MqttConnection {
    fn drop(&mut self) {
        self.event_loop_task.abort();
    }
}

fn register_shed_counter(telemetry: &Telemetry) -> Counter {
    telemetry.register_counter(
        "shed_messages",
        "Messages dropped because the receive buffer was full; sources retransmit them",
    )
}
