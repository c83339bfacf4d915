//! Gives each request a memory reservation and a deadline, and fails it early if the store does not respond.

use std::{sync::Arc, time::Instant};

use axum::{
    body::{Body, HttpBody, to_bytes},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use tidemill_core::SeriesKind;
use tidemill_runtime::run_demotable;
use tidemill_storage::DamageLog;
use tokio::time::sleep;

use crate::{
    context::{Admission, AppState},
    encoding::{damage::build_damage_header, streaming::CHUNK_BYTES},
    error::ApiError,
};

/// Operators need this route most during an overload, so it is never refused for lack of memory.
const STATUS_PATH: &str = "/api/v1/status";

pub(crate) async fn enforce_limits(
    State(app): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    tokio::select! {
        biased;
        result = run_request(&app, request, next) => result,
        message = app.store_monitor.wait_for_failure() => Err(ApiError::unavailable(message)),
        () = sleep(app.limits.timeout) => Err(app.limits.build_timeout_error()),
    }
}

async fn run_request(app: &AppState, mut request: Request, next: Next) -> Result<Response, ApiError> {
    app.store_monitor.wait_until_responsive().await;
    if !request.method().is_safe() {
        // A write that waited for a lock could be applied after its request has failed.
        app.diagnostics.create_write_probe(&SeriesKind::ALL).run_once().await?;
    }
    let reservation = if request.uri().path() == STATUS_PATH {
        app.limits.budget.create_priority_reservation()
    } else {
        app.limits.budget.admit_request().await?
    };
    let started_at = Instant::now();
    let damage_log = DamageLog::default();
    request.extensions_mut().insert(Admission { reservation, started_at, damage_log: damage_log.clone() });
    let mut response = run_demotable(started_at, next.run(request)).await;
    response.headers_mut().extend(build_damage_header(&damage_log));

    // A large body that was not streamed stays in memory until the client has read it.
    if response.body().size_hint().exact().is_none_or(|byte_count| byte_count < CHUNK_BYTES as u64) {
        return Ok(response);
    }
    let (parts, body) = response.into_parts();
    let bytes = to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    Ok(Response::from_parts(parts, Body::from(app.limits.track_buffer(bytes))))
}
