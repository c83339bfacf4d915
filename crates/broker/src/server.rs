//! Starts the broker and accepts connections.

use std::{net::Ipv4Addr, path::Path, sync::Arc};

use futures_util::future::select_all;
use tidemill_service::{
    CancellationToken, Listener, SecurityContext, ShutdownStage, Supervisor, Telemetry, address::BrokerUrl,
    config::ConfigFile, host_clock, users::UserRegistry,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Semaphore, mpsc},
};

use crate::{
    connection::{self, ConnectionContext, ConnectionMetrics},
    dispatcher::{BrokerState, Dispatcher},
    hook::PublishHook,
    live::LiveFilters,
};

const MAX_CONNECTIONS: usize = 20_000;

/// When the dispatcher's queue is full, connections stop reading, and TCP flow control slows the publishers.
const COMMAND_QUEUE_CAPACITY: usize = 64;

/// Starts a broker under `supervisor`, and returns the URL at which the services of this process reach it.
///
/// `start_hook` receives that URL and creates the publish hook.
pub fn start<Hook: PublishHook + 'static>(
    mut listeners: Vec<Listener>,
    security: &SecurityContext,
    config_file: &ConfigFile,
    supervisor: &mut Supervisor,
    start_hook: impl FnOnce(BrokerUrl, &mut Supervisor) -> anyhow::Result<Hook>,
) -> anyhow::Result<BrokerUrl> {
    // The services of this process have no credentials, so they need a loopback listener.
    if !listeners.first().is_some_and(|listener| listener.is_loopback_only) {
        listeners.insert(0, security.bind_plaintext((Ipv4Addr::LOCALHOST, 0).into(), "--mqtt-listen")?);
    }
    let local_url: BrokerUrl =
        format!("mqtt://{}", listeners[0].local_connect_address()).parse().map_err(anyhow::Error::msg)?;
    let hook = Arc::new(start_hook(local_url.clone(), supervisor)?);
    let data_directory = config_file.resolve_data_dir()?.join("broker");
    let broker =
        Broker::open(&data_directory, security.users.clone(), hook, &supervisor.telemetry("broker"))?;
    // The hook timestamps messages with the wall clock, so clients must not connect before the clock is set.
    // The warning about this delay belongs to the status report of the gateway, which is the hook.
    let gateway_telemetry = supervisor.telemetry("gateway");
    supervisor.spawn(ShutdownStage::Broker, async move |shutdown| {
        shutdown.run_until_cancelled(host_clock::wait_for_initial_sync(&gateway_telemetry)).await;
        broker.serve(listeners, shutdown).await
    });
    Ok(local_url)
}

/// A broker that has loaded its retained messages and sessions, but does not serve clients yet.
pub struct Broker {
    pub(crate) dispatcher: Dispatcher,
    pub(crate) acceptor: Acceptor,
}

impl Broker {
    /// Opens or creates the broker's files in `data_directory`. Uses the clock of `telemetry`.
    pub fn open(
        data_directory: &Path,
        users: UserRegistry,
        hook: Arc<dyn PublishHook>,
        telemetry: &Telemetry,
    ) -> anyhow::Result<Broker> {
        let (command_sender, command_receiver) = mpsc::channel(COMMAND_QUEUE_CAPACITY);
        let live_filters = LiveFilters::default();
        let state =
            BrokerState::open(data_directory, live_filters.clone(), hook.clone(), users.clone(), telemetry)?;
        let clock = state.clock.clone();
        let dispatcher = Dispatcher::new(command_receiver, state, telemetry);
        let context = ConnectionContext {
            commands: command_sender,
            live_filters,
            hook,
            users,
            clock,
            connection_permits: Semaphore::new(MAX_CONNECTIONS),
            metrics: ConnectionMetrics::register(telemetry),
        };
        Ok(Broker { dispatcher, acceptor: Acceptor { context: Arc::new(context) } })
    }

    pub fn acceptor(&self) -> Acceptor {
        self.acceptor.clone()
    }

    /// Serves clients until `shutdown` is cancelled. `listeners` must not be empty.
    ///
    /// Fails if the router thread terminates, so that the process exits and can be restarted.
    pub async fn serve(self, listeners: Vec<Listener>, shutdown: CancellationToken) -> anyhow::Result<()> {
        let accept_loops = select_all(
            listeners.into_iter().map(|listener| Box::pin(accept_connections(listener, self.acceptor()))),
        );
        tokio::select! {
            result = self.dispatcher.run(shutdown) => result,
            (never, ..) = accept_loops => never,
        }
    }
}

/// A handle that connects byte streams to a [`Broker`].
#[derive(Clone)]
pub struct Acceptor {
    context: Arc<ConnectionContext>,
}

impl Acceptor {
    /// Serves one client until its connection closes. With `is_loopback`, the client needs no credentials.
    pub async fn serve_connection(self, stream: impl AsyncRead + AsyncWrite + Unpin, is_loopback: bool) {
        let metrics = &self.context.metrics;
        let Ok(_permit) = self.context.connection_permits.try_acquire() else {
            metrics.refused_connections.inc();
            return;
        };
        metrics.open_connections.inc();
        connection::serve_client(stream, is_loopback, &self.context).await;
        metrics.open_connections.dec();
    }
}

async fn accept_connections(mut listener: Listener, acceptor: Acceptor) -> ! {
    loop {
        tokio::spawn(acceptor.clone().serve_connection(listener.accept().await, listener.is_loopback_only));
    }
}
