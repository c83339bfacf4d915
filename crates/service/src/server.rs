//! The HTTP server. It uses hyper directly because `axum::serve` never closes an idle connection.

use std::{net::SocketAddr, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio_util::sync::CancellationToken;

use crate::{
    listener::Listener, security::SecurityContext, telemetry::Telemetry, write_timeout::WriteTimeout,
};

/// A connection that sends no complete request header within this timeout is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection whose client accepts no byte of a response within this timeout is closed.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// The listen addresses and the security context of an HTTP server.
pub struct HttpConfig {
    pub http_address: Option<SocketAddr>,
    pub https_address: Option<SocketAddr>,
    pub security: SecurityContext,
}

impl HttpConfig {
    pub(crate) fn bind_listeners(&self, telemetry: &Telemetry) -> anyhow::Result<Vec<Listener>> {
        let http = self.http_address.map(|address| self.security.bind_plaintext(address, "--http-listen"));
        let https =
            self.https_address.map(|address| self.security.bind_tls(address, "--https-listen", telemetry));
        http.into_iter().chain(https).collect()
    }
}

/// Serves `router` until `cancellation`, and then waits for the requests in flight.
pub(crate) async fn serve_connections(
    mut listener: Listener,
    router: Router,
    cancellation: CancellationToken,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let graceful_shutdown = GracefulShutdown::new();
    while let Some(stream) = cancellation.run_until_cancelled(listener.accept()).await {
        let stream = WriteTimeout::new(stream, WRITE_TIMEOUT);
        let connection =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(graceful_shutdown.watch(connection));
    }
    graceful_shutdown.shutdown().await;
}
