//! The dispatcher's event loop: commands, periodic maintenance and shutdown.

use std::{mem::replace, pin::pin, sync::Arc, time::Duration};

use tidemill_runtime::run_blocking;
use tidemill_service::{
    CancellationToken, ReadinessCheck, STATUS_REPORT_INTERVAL, Telemetry, get_instance_name,
};
use tidemill_wire::topic::format_status_topic;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, timeout, timeout_at},
};

use crate::{
    adapter::packet::QoS,
    dispatcher::{command::Command, state::BrokerState},
    message::Message,
    persistence::Flusher,
    subscriptions::ClientKey,
};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// Leaves time for the write itself, so that a crash loses less than a second of changes.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a stopping broker waits for its connections' last changes to their sessions.
const CONNECTION_FINISH_TIMEOUT: Duration = Duration::from_secs(1);
const ROUTER_CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const COMMAND_BATCH_SIZE: usize = 64;

/// The publisher of the broker's status reports. No client has this key.
const BROKER_CLIENT_KEY: ClientKey = 0;

pub(crate) struct Dispatcher {
    commands: mpsc::Receiver<Command>,
    state: BrokerState,
    telemetry: Telemetry,
    router_check: ReadinessCheck,
    next_status_report_at: Instant,
    /// The counts in the latest warning about dropped data.
    reported_drop_counts: [u64; 3],
}

impl Dispatcher {
    pub fn new(commands: mpsc::Receiver<Command>, state: BrokerState, telemetry: &Telemetry) -> Dispatcher {
        Dispatcher {
            commands,
            state,
            telemetry: telemetry.clone(),
            router_check: telemetry.register_readiness_check("router"),
            next_status_report_at: Instant::now(),
            reported_drop_counts: [0; 3],
        }
    }

    /// Runs until `shutdown` is cancelled. Fails if the router thread terminates.
    pub async fn run(mut self, shutdown: CancellationToken) -> anyhow::Result<()> {
        let mut maintenance_timer = interval(MAINTENANCE_INTERVAL);
        maintenance_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut flush_timer = interval(FLUSH_INTERVAL);
        flush_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut command_batch = Vec::new();
        self.create_damage_report_task().await;
        loop {
            tokio::select! {
                _ = self.commands.recv_many(&mut command_batch, COMMAND_BATCH_SIZE) => {}
                _ = maintenance_timer.tick() => self.run_maintenance().await?,
                _ = flush_timer.tick() => self.start_writes().await,
                () = shutdown.cancelled() => break,
            }
            for command in command_batch.drain(..) {
                self.handle_command(command).await?;
            }
            self.state.route_pending_messages().await?;
        }
        self.shut_down().await
    }

    /// Routes every message that a connection may have acknowledged, and saves the final state.
    async fn shut_down(mut self) -> anyhow::Result<()> {
        self.commands.close();
        while let Some(command) = self.commands.recv().await {
            self.handle_command(command).await?;
        }
        self.state.route_pending_messages().await?;
        let connections = Vec::from_iter(
            self.state.clients.values().filter_map(|client| client.session.lock().get_connection()),
        );
        let deadline = Instant::now() + CONNECTION_FINISH_TIMEOUT;
        for connection in connections {
            let _ = timeout_at(deadline, connection.finished.cancelled()).await;
        }
        self.state.disconnect_all_clients();
        // The empty payload clears the retained status report.
        self.publish_status(Vec::new());
        self.state.route_pending_messages().await?;
        self.wait_for_writes().await;
        self.state.retained.start_write();
        self.state.start_session_write();
        self.wait_for_writes().await;
        Ok(())
    }

    /// Skips a file whose previous write is still running.
    async fn start_writes(&mut self) {
        if self.state.retained.flusher.is_ready().await {
            self.state.retained.start_write();
        }
        if self.state.session_flusher.is_ready().await {
            self.state.start_session_write();
        }
    }

    async fn wait_for_writes(&mut self) {
        self.state.retained.flusher.wait_for_write().await;
        self.state.session_flusher.wait_for_write().await;
    }

    /// The future updates the warnings about quarantined files.
    fn create_damage_report_task(&self) -> impl Future<Output = ()> + use<> {
        let reporters =
            [&self.state.retained.flusher, &self.state.session_flusher].map(Flusher::create_damage_reporter);
        run_blocking(move || reporters.into_iter().for_each(|report_damage| report_damage()))
    }

    async fn handle_command(&mut self, command: Command) -> anyhow::Result<()> {
        let state = &mut self.state;
        // Consecutive publishes are routed as one batch, which must precede any change of sessions or
        // subscriptions.
        if !matches!(command, Command::Publish { .. }) {
            state.route_pending_messages().await?;
        }
        match command {
            Command::Publish { client_key, messages } => {
                state
                    .pending_messages
                    .extend(messages.into_iter().map(|message| (client_key, Arc::new(message))));
            }
            Command::Connect { request, reply } => {
                let _ = reply.send(state.connect_client(*request));
            }
            Command::Disconnect { client_key, request } => state.disconnect_client(client_key, &request),
            Command::Subscribe { client_key, filter, subscription_id, reply } => {
                let _ = reply.send(state.add_subscription(client_key, &filter, subscription_id));
            }
            Command::Unsubscribe { client_key, filters, reply } => {
                let _ = reply.send(
                    filters.iter().map(|filter| state.remove_subscription(client_key, filter)).collect(),
                );
            }
        }
        Ok(())
    }

    async fn run_maintenance(&mut self) -> anyhow::Result<()> {
        self.check_router().await?;
        self.state.maintain_sessions();
        self.state.metrics.sessions.set(self.state.clients.len() as i64);
        self.update_drop_warning();
        if Instant::now() >= self.next_status_report_at {
            self.next_status_report_at = Instant::now() + STATUS_REPORT_INTERVAL;
            self.publish_status(serde_json::to_vec(&self.telemetry.build_status_report())?);
            tokio::spawn(self.create_damage_report_task());
        }
        Ok(())
    }

    fn update_drop_warning(&mut self) {
        let BrokerState { metrics, retained, .. } = &self.state;
        let counts = [
            metrics.dropped_messages.get(),
            metrics.dropped_sessions.get(),
            retained.unretained_messages.get(),
        ];
        if replace(&mut self.reported_drop_counts, counts) != counts {
            let [message_count, session_count, unretained_count] = counts;
            let warning = format!(
                "since its start, the broker has dropped {message_count} queued messages, {session_count} offline \
                 sessions and {unretained_count} retained messages"
            );
            self.telemetry.set_warning("drops", &warning);
        }
    }

    /// Sends an empty batch through the router. The broker is not ready while that round trip has timed out.
    async fn check_router(&mut self) -> anyhow::Result<()> {
        let mut round_trip = pin!(self.state.router.match_topics(std::iter::empty()));
        match timeout(ROUTER_CHECK_TIMEOUT, &mut round_trip).await {
            Ok(result) => result?,
            Err(_) => {
                self.router_check
                    .set_unhealthy(format!("the router did not respond within {ROUTER_CHECK_TIMEOUT:?}"));
                round_trip.await?
            }
        };
        self.router_check.set_healthy();
        Ok(())
    }

    fn publish_status(&mut self, payload: Vec<u8>) {
        let topic = format_status_topic(self.telemetry.service(), &get_instance_name());
        let message = Message::new(topic, payload.into(), QoS::AtMostOnce, true, None);
        self.state.pending_messages.push((BROKER_CLIENT_KEY, Arc::new(message)));
    }
}
