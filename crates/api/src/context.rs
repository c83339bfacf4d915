//! The dependencies of the handlers.

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::{extract::FromRequestParts, http::request::Parts};
use tidemill_admin::{Actor, Admin};
use tidemill_alerts::AlertStore;
use tidemill_core::Timestamp;
use tidemill_query::{QueryEngine, Reservation};
use tidemill_runtime::Clock;
use tidemill_service::AuthenticatedUser;
use tidemill_storage::{DamageLog, Diagnostics, Storage, StoreClock};

use crate::{limits::RequestLimits, status_registry::StatusRegistry, store_monitor::StoreMonitor};

pub(crate) struct AppState {
    engine: QueryEngine,
    pub admin: Admin,
    pub alerts: AlertStore,
    pub diagnostics: Diagnostics,
    pub store_clock: StoreClock,
    pub status_registry: StatusRegistry,
    pub limits: RequestLimits,
    pub store_monitor: StoreMonitor,
}

impl AppState {
    pub fn new(
        storage: &Storage,
        status_registry: StatusRegistry,
        limits: RequestLimits,
        clock: Clock,
    ) -> AppState {
        AppState {
            engine: QueryEngine::new(storage.reader(), clock.clone()),
            admin: Admin::new(storage.clone(), clock),
            alerts: AlertStore::new(storage.alert_state()),
            diagnostics: storage.diagnostics(),
            store_clock: storage.clock(),
            status_registry,
            limits,
            store_monitor: StoreMonitor::default(),
        }
    }
}

/// The request extension that the middleware adds once the budget has room for the request.
#[derive(Clone)]
pub(crate) struct Admission {
    pub reservation: Reservation,
    pub started_at: Instant,
    pub damage_log: DamageLog,
}

pub(crate) struct RequestContext {
    pub app: Arc<AppState>,
    /// The arrival time of the request. Relative times such as `from=-1h` refer to it.
    pub now: Timestamp,
    /// Evaluates every query at `now`.
    pub engine: QueryEngine,
    pub actor: Actor,
    pub started_at: Instant,
}

impl FromRequestParts<Arc<AppState>> for RequestContext {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        app: &Arc<AppState>,
    ) -> Result<RequestContext, Infallible> {
        let now = app.engine.now();
        let Admission { reservation, started_at, damage_log } =
            parts.extensions.remove().expect("the middleware admits every request to a route");
        let user = parts.extensions.get::<AuthenticatedUser>();
        Ok(RequestContext {
            app: app.clone(),
            now,
            engine: app
                .engine
                .with_evaluation_time(now)
                .with_request_limits(reservation, started_at)
                .with_damage_log(damage_log),
            started_at,
            actor: user.map_or(Actor::Anonymous, |user| Actor::User { name: user.name.clone() }),
        })
    }
}
