//! Starts the API service and its background tasks.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tidemill_alerts::AlertSettings;
use tidemill_service::{HttpConfig, ReadinessCheck, ShutdownStage, Supervisor, address::BrokerUrl};
use tidemill_storage::{Diagnostics, Storage};
use tokio::time::sleep;

use crate::{
    context::AppState, limits::RequestLimits, router::build_router, status_registry::StatusRegistry,
};

pub const DEFAULT_HTTP_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);

const READINESS_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct ApiSettings {
    pub store: Storage,
    pub broker: BrokerUrl,
    /// The plaintext listener defaults to [`DEFAULT_HTTP_ADDRESS`].
    pub http: HttpConfig,
    /// `None` disables alerting.
    pub alerts: Option<AlertSettings>,
    pub limits: RequestLimits,
}

/// Starts the HTTP server, the status subscriber and alerting. Returns the URL of each listener.
pub async fn start(settings: ApiSettings, supervisor: &mut Supervisor) -> anyhow::Result<Vec<String>> {
    let ApiSettings { store, broker, mut http, alerts, limits } = settings;
    let telemetry = supervisor.telemetry("api");

    let diagnostics = store.diagnostics();
    supervisor.spawn(ShutdownStage::Server, async move |shutdown| {
        let incomplete_copy = diagnostics.wait_for_incomplete_copy();
        shutdown.run_until_cancelled(incomplete_copy).await.map_or(Ok(()), |error| Err(error.into()))
    });

    let store_check = telemetry.register_readiness_check("store");
    let registry = StatusRegistry::new(&telemetry);
    tidemill_alerts::start_missing_rules_check(alerts.as_ref(), &store, &telemetry, supervisor);
    if let Some(alerts) = alerts {
        let registry = registry.clone();
        let list_backlogs = move || registry.list_backlogs();
        tidemill_alerts::start(
            &alerts,
            &store,
            broker.clone(),
            limits.budget.clone(),
            list_backlogs,
            &telemetry,
            supervisor,
        );
    }

    http.http_address.get_or_insert(DEFAULT_HTTP_ADDRESS);
    let app = Arc::new(AppState::new(&store, registry.clone(), limits, supervisor.clock()));
    let store_monitor = app.store_monitor.clone();
    let response_check = telemetry.register_readiness_check("connection to the store");
    response_check.set_healthy();
    let record_probe = move |result| {
        store_monitor.record_probe(&result);
        response_check.record_result(result);
    };
    let probe = store.diagnostics().create_read_probe();
    supervisor.spawn_interruptible(ShutdownStage::Server, probe.run_forever(record_probe));
    let router = build_router(app);
    let urls = supervisor.serve_http(&http, router).await?;
    supervisor.spawn_interruptible(ShutdownStage::Server, monitor_store(store.diagnostics(), store_check));
    supervisor.spawn_interruptible(ShutdownStage::Server, registry.run_subscriber(broker, telemetry));
    Ok(urls)
}

async fn monitor_store(diagnostics: Diagnostics, store_check: ReadinessCheck) {
    loop {
        store_check.record_result(diagnostics.check_readable().await);
        sleep(READINESS_CHECK_INTERVAL).await;
    }
}
