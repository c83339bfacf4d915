//! The resources that all connections share.

use std::{sync::Arc, time::Duration};

use tidemill_service::{Counter, Gauge, Telemetry, users::UserRegistry};
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::{
    adapter::{DecodeError, packet::DisconnectReasonCode},
    dispatcher::Command,
    expiry_clock::ExpiryClock,
    hook::PublishHook,
    live::LiveFilters,
};

/// Why an established connection closes.
pub(super) enum CloseReason {
    /// The client sent DISCONNECT.
    ClientDisconnect { publish_will: bool, session_expiry: Option<Duration> },
    /// The socket closed, or the dispatcher has stopped.
    ConnectionLost,
    /// The broker closes the connection, and sends this code to an MQTT 5 client.
    ServerDisconnect(DisconnectReasonCode),
    /// The client's user was removed or changed.
    LoginRevoked,
}

pub(crate) struct ConnectionMetrics {
    pub denied_operations: Counter,
    pub open_connections: Gauge,
    pub oversize_packets: Counter,
    pub connect_timeouts: Counter,
    pub malformed_packets: Counter,
    pub refused_connections: Counter,
    pub timed_out_connections: Counter,
    pub undeliverable_messages: Counter,
}

impl ConnectionMetrics {
    pub fn register(telemetry: &Telemetry) -> ConnectionMetrics {
        ConnectionMetrics {
            denied_operations: telemetry
                .register_counter("denied", "Publishes and subscriptions denied by the user's role"),
            open_connections: telemetry.register_gauge("connections", "Open client connections"),
            oversize_packets: telemetry.register_counter(
                "oversize_packets",
                "Connections closed because a packet exceeded the size limit",
            ),
            connect_timeouts: telemetry.register_counter(
                "silent_connections",
                "Connections closed because no CONNECT packet arrived within the timeout",
            ),
            malformed_packets: telemetry.register_counter(
                "malformed_packets",
                "Connections closed because of an MQTT protocol violation",
            ),
            refused_connections: telemetry.register_counter(
                "refused_connections",
                "Connections refused with a CONNACK error code or at the connection limit",
            ),
            timed_out_connections: telemetry.register_counter(
                "timed_out_connections",
                "Connections closed after a keep-alive timeout or a write timeout",
            ),
            undeliverable_messages: telemetry.register_counter(
                "undeliverable_messages",
                "Messages dropped because they expired or exceeded the subscriber's maximum packet size",
            ),
        }
    }

    pub(super) fn record_decode_error(&self, error: DecodeError) -> CloseReason {
        let (counter, reason_code) = match error {
            DecodeError::TooLarge => (&self.oversize_packets, DisconnectReasonCode::PacketTooLarge),
            DecodeError::Malformed => (&self.malformed_packets, DisconnectReasonCode::MalformedPacket),
        };
        counter.inc();
        CloseReason::ServerDisconnect(reason_code)
    }

    pub(super) fn record_protocol_violation(&self, reason_code: DisconnectReasonCode) -> CloseReason {
        self.malformed_packets.inc();
        CloseReason::ServerDisconnect(reason_code)
    }
}

pub(crate) struct ConnectionContext {
    pub commands: mpsc::Sender<Command>,
    pub live_filters: LiveFilters,
    pub hook: Arc<dyn PublishHook>,
    pub users: UserRegistry,
    pub clock: ExpiryClock,
    /// Each open connection holds one permit.
    pub connection_permits: Semaphore,
    pub metrics: ConnectionMetrics,
}

impl ConnectionContext {
    pub(super) async fn send_command(&self, command: Command) -> Result<(), CloseReason> {
        self.commands.send(command).await.map_err(|_| CloseReason::ConnectionLost)
    }

    /// Sends the command that `build_command` creates around a reply channel, and waits for the reply.
    pub(super) async fn send_request<T>(
        &self,
        build_command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, CloseReason> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.send_command(build_command(reply_sender)).await?;
        reply_receiver.await.map_err(|_| CloseReason::ConnectionLost)
    }
}
