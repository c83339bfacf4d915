//! Starts the edge's tasks: the outbox publisher, one recording thread per brickd, and the flusher.

use std::{sync::Arc, time::Duration};

use tidemill_bus::{Outbox, OutboxPublisher};
use tidemill_service::{ShutdownStage, Supervisor, address::BrokerUrl};
use tidemill_wire::Source;
use tokio::{task::JoinSet, time::timeout};

use crate::{
    edge_clock::EdgeClock,
    flusher::Flusher,
    recorder::{Recorder, SharedRecorder},
    session::{BrickdClient, RecordingContext},
    settings::EdgeSettings,
};

const SERVICE_NAME: &str = "edge";

/// A recording thread may be blocked in a connection attempt, which cannot be cancelled.
const CLIENT_SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// An edge that is publishing its outbox but is not recording yet.
pub struct Edge {
    pub outbox: Arc<Outbox>,
    clock: Arc<EdgeClock>,
    settings: EdgeSettings,
}

impl Edge {
    /// Opens the outbox and starts publishing it to `broker`.
    pub fn open(
        settings: EdgeSettings,
        broker: BrokerUrl,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Edge> {
        let outbox = Arc::new(Outbox::open_with_limit(&settings.outbox_path, Some(settings.outbox_limit))?);
        let telemetry = supervisor.telemetry(SERVICE_NAME);
        let clock = Arc::new(EdgeClock::start(outbox.clone(), &telemetry)?);
        let source_name = settings
            .source_name
            .clone()
            .or(broker.source_name())
            .unwrap_or_else(|| outbox.default_source_name(SERVICE_NAME));
        let source = Source::new(settings.site_config.site(), &source_name)?;
        let publisher =
            OutboxPublisher::new(outbox.clone(), source, broker, &telemetry).with_source_clock(clock.clone());
        supervisor.spawn_infallible(ShutdownStage::Delivery, |cancellation| publisher.run(cancellation));
        Ok(Edge { outbox, clock, settings })
    }

    /// Starts recording from every configured brickd.
    pub fn start_recording(self, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let Edge { outbox, clock, settings } = self;
        let telemetry = supervisor.telemetry(SERVICE_NAME);
        let recorder =
            SharedRecorder::new(Recorder::new(settings.site_config.clone(), outbox.read_open_events()?));
        recorder.lock().load_settings(&outbox.read_source_state()?);
        let mut flusher = Flusher::new(recorder.clone(), outbox, clock.clone(), &telemetry);
        let context = RecordingContext {
            site_config: settings.site_config,
            recorder,
            clock,
            bricklet_count: telemetry.register_gauge("bricklets", "Bricklets that are being recorded"),
            telemetry: telemetry.clone(),
        };
        let brickds = Vec::from_iter(
            settings
                .brickd_addresses
                .into_iter()
                .map(|address| (address, telemetry.register_readiness_check("connection to brickd"))),
        );
        supervisor.spawn(ShutdownStage::Source, async move |cancellation| {
            let mut clients = JoinSet::new();
            for (address, connection_check) in brickds {
                let context = context.clone();
                let cancellation = cancellation.clone();
                // A client is not `Send`, so it is created on its own thread.
                clients.spawn_blocking(move || {
                    BrickdClient::new(address, connection_check, context).run(&cancellation)
                });
            }
            cancellation.run_until_cancelled(flusher.run(settings.flush_interval)).await;
            let _ = timeout(CLIENT_SHUTDOWN_TIMEOUT, clients.join_all()).await;
            flusher.shut_down().await
        });
        Ok(())
    }
}
