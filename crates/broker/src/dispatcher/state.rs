//! The state that the dispatcher owns. `lifecycle`, `routing` and `saved_sessions` implement the operations on it.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use tidemill_core::Timestamp;
use tidemill_service::{
    Counter, Gauge, Telemetry,
    users::{Login, UserRegistry},
};

use crate::{
    adapter::Router,
    dispatcher::command::Will,
    expiry_clock::ExpiryClock,
    hook::PublishHook,
    live::LiveFilters,
    message::Message,
    persistence::{Flusher, RETAINED_FILE, SESSION_FILE, StateFile, SubscriptionOptions},
    retained::RetainedStore,
    session::Session,
    subscriptions::{ClientKey, Subscriptions},
};

/// A connected client, or a disconnected one whose session has not expired.
#[derive(Default)]
pub(super) struct Client {
    pub client_id: String,
    /// `None` for an anonymous client.
    pub owner: Option<Arc<Login>>,
    pub session: Arc<Session>,
    /// The subscribed filters as the client sent them, including any `$share/<name>/`.
    pub filters: HashMap<String, SubscriptionOptions>,
    pub session_expiry: Duration,
    pub will: Option<Will>,
    pub offline_since: Option<Timestamp>,
    /// Whether the file of sessions contains this session.
    pub is_saved: bool,
    /// Whether the subscriptions or the expiry have changed since the session was saved.
    pub is_record_changed: bool,
}

pub(super) struct DispatcherMetrics {
    pub routed_messages: Counter,
    pub dropped_messages: Counter,
    pub dropped_sessions: Counter,
    pub sessions: Gauge,
}

impl DispatcherMetrics {
    fn register(telemetry: &Telemetry) -> DispatcherMetrics {
        DispatcherMetrics {
            routed_messages: telemetry
                .register_counter("routed_messages", "Published messages that were routed"),
            dropped_messages: telemetry.register_counter(
                "dropped_messages",
                "Messages dropped because a subscriber's queue was full, or because the file of sessions was corrupt",
            ),
            dropped_sessions: telemetry.register_counter(
                "dropped_sessions",
                "Offline sessions removed because of a limit, a changed account or a corrupt file",
            ),
            sessions: telemetry.register_gauge("sessions", "Sessions of connected and disconnected clients"),
        }
    }
}

pub(crate) struct BrokerState {
    pub(super) router: Router,
    pub(super) subscriptions: Subscriptions,
    pub(super) retained: RetainedStore,
    pub(super) live_filters: LiveFilters,
    pub(super) hook: Arc<dyn PublishHook>,
    pub(super) users: UserRegistry,
    pub(super) clients: HashMap<ClientKey, Client>,
    pub(super) keys_by_client_id: HashMap<String, ClientKey>,
    pub(super) last_client_key: ClientKey,
    /// Published messages that have not been routed yet, each with its publisher.
    pub(super) pending_messages: Vec<(ClientKey, Arc<Message>)>,
    pub(super) session_flusher: Flusher,
    /// The sessions that have ended but are still in the file.
    pub(super) removed_session_keys: Vec<ClientKey>,
    pub clock: ExpiryClock,
    pub(super) metrics: DispatcherMetrics,
}

impl BrokerState {
    /// Loads the retained messages and the persistent sessions from `data_directory`.
    pub fn open(
        data_directory: &Path,
        live_filters: LiveFilters,
        hook: Arc<dyn PublishHook>,
        users: UserRegistry,
        telemetry: &Telemetry,
    ) -> anyhow::Result<BrokerState> {
        let (retained_file, mut retained_tables) = StateFile::open(data_directory, &RETAINED_FILE)?;
        let (session_file, mut session_tables) = StateFile::open(data_directory, &SESSION_FILE)?;
        let checkpoints =
            retained_tables.take_checkpoint().into_iter().chain(session_tables.take_checkpoint());
        let clock =
            ExpiryClock::resume(telemetry.clock(), checkpoints.max_by_key(|checkpoint| checkpoint.time));
        let retained_flusher = Flusher::new(retained_file, clock.clone(), telemetry);
        let mut state = BrokerState {
            router: Router::start()?,
            subscriptions: Subscriptions::default(),
            retained: RetainedStore::new(retained_flusher, retained_tables, telemetry),
            live_filters,
            hook,
            users,
            clients: HashMap::new(),
            keys_by_client_id: HashMap::new(),
            last_client_key: 0,
            pending_messages: Vec::new(),
            session_flusher: Flusher::new(session_file, clock.clone(), telemetry),
            removed_session_keys: Vec::new(),
            clock,
            metrics: DispatcherMetrics::register(telemetry),
        };
        state.restore_sessions(session_tables);
        Ok(state)
    }
}
