//! The lazily created MongoDB client, with a timeout on every request.

use std::time::Duration;

use bson::doc;
use mongodb::{
    Client, Database,
    error::{Error, ErrorKind},
    options::{ClientOptions, ConnectionString, HostInfo, ReadConcern, ReadPreference},
};
use tokio::{
    sync::{Mutex, OnceCell},
    time::{Instant, sleep, timeout},
};

use super::errors::{TopologyMonitor, describe_error};
use crate::error::StorageError;

pub(super) const DEFAULT_DATABASE: &str = "tidemill";

/// The driver would wait indefinitely for a frozen server, or on a link that drops packets.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const SERVER_SELECTION_TIMEOUT: Duration = Duration::from_secs(2);
const PING_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_POOL_SIZE: u32 = 32;

pub(crate) struct MongoBackend {
    uri: ConnectionString,
    topology_monitor: TopologyMonitor,
    database: OnceCell<Database>,
    /// A client with its own connections, so that a ping never waits for the pool.
    ping_client: OnceCell<Client>,
    ping_monitor: TopologyMonitor,
    is_sharded: OnceCell<bool>,
    pub(super) collections_created: OnceCell<()>,
    /// When the disk was last found to have enough free space.
    pub(super) disk_checked_at: Mutex<Option<Instant>>,
}

/// Checks the syntax of `uri` without connecting.
pub fn validate_mongodb_uri(uri: &str) -> Result<(), StorageError> {
    parse_uri(uri).map(drop)
}

fn parse_uri(uri: &str) -> Result<ConnectionString, StorageError> {
    ConnectionString::parse(uri).map_err(|error| {
        // The driver's message may quote any part of the URI, including the password.
        let hint = "check it, and percent-encode any of :/?#[]@% in the password";
        StorageError::InvalidUri(if uri.contains('@') { hint.to_owned() } else { describe_error(&error) })
    })
}

impl MongoBackend {
    pub fn new(uri: &str) -> Result<MongoBackend, StorageError> {
        Ok(MongoBackend {
            uri: parse_uri(uri)?,
            topology_monitor: TopologyMonitor::default(),
            database: OnceCell::new(),
            ping_client: OnceCell::new(),
            ping_monitor: TopologyMonitor::default(),
            is_sharded: OnceCell::new(),
            collections_created: OnceCell::new(),
            disk_checked_at: Mutex::default(),
        })
    }

    /// Names the servers and the database, without the credentials and options of the URI.
    pub fn format_name(&self) -> String {
        let database_name = self.uri.default_database.as_deref().unwrap_or(DEFAULT_DATABASE);
        format!("{}/{database_name}", self.format_servers())
    }

    fn format_servers(&self) -> String {
        let hosts = match &self.uri.host_info {
            HostInfo::HostIdentifiers(hosts) => {
                Vec::from_iter(hosts.iter().map(ToString::to_string)).join(",")
            }
            HostInfo::DnsRecord(name) => name.clone(),
            _ => "the given address".to_owned(),
        };
        format!("MongoDB at {hosts}")
    }

    pub(super) fn build_unavailable_error(&self, cause: String) -> StorageError {
        StorageError::Unavailable { store: self.format_servers(), cause }
    }

    /// Awaits a driver call for at most [`REQUEST_TIMEOUT`], and converts its error.
    pub(super) async fn run_request<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, StorageError> {
        let cause = match timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => self.topology_monitor.explain_error(&error),
            Err(_) => format!("no response within {} s", REQUEST_TIMEOUT.as_secs()),
        };
        Err(self.build_unavailable_error(cause))
    }

    pub(super) async fn get_database(&self) -> Result<&Database, StorageError> {
        self.run_request(self.database.get_or_try_init(|| self.connect())).await
    }

    async fn connect(&self) -> Result<Database, Error> {
        let mut options = ClientOptions::parse(self.uri.clone()).await?;
        // Reads are ordered only on the primary, and only for writes that cannot be rolled back.
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.read_concern = Some(ReadConcern::majority());
        options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
        options.max_pool_size.get_or_insert(MAX_POOL_SIZE);
        options.app_name.get_or_insert_with(|| "tidemill".to_owned());
        options.sdam_event_handler = Some(self.topology_monitor.create_event_handler());
        let database_name = options.default_database.clone().unwrap_or_else(|| DEFAULT_DATABASE.to_owned());
        Ok(Client::with_options(options)?.database(&database_name))
    }

    /// Returns once the primary answers a ping or the connection fails, and waits while the server is silent.
    pub(super) async fn wait_for_ping(&self) {
        let Ok(client) = self.ping_client.get_or_try_init(|| self.create_ping_client()).await else { return };
        while let Err(error) = client.database("admin").run_command(doc! { "ping": 1 }).await
            && matches!(
                *error.kind,
                ErrorKind::ServerSelection { .. } | ErrorKind::ConnectionPoolCleared { .. }
            )
            && !self.ping_monitor.has_failure_other_than_timeout()
        {
            sleep(PING_RETRY_DELAY).await;
        }
    }

    async fn create_ping_client(&self) -> Result<Client, Error> {
        let mut options = ClientOptions::parse(self.uri.clone()).await?;
        // A ping needs no login, whose key derivation could take as long as the probe's timeout.
        options.credential = None;
        options.min_pool_size = None;
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout = Some(PING_RETRY_DELAY * 5);
        options.app_name.get_or_insert_with(|| "tidemill".to_owned());
        options.sdam_event_handler = Some(self.ping_monitor.create_event_handler());
        Client::with_options(options)
    }

    pub(super) async fn is_sharded(&self) -> Result<bool, StorageError> {
        let database = self.get_database().await?;
        self.run_request(self.is_sharded.get_or_try_init(|| detect_sharding(database))).await.copied()
    }
}

/// Returns whether `database` is reached through a `mongos` router.
pub(super) async fn detect_sharding(database: &Database) -> Result<bool, Error> {
    let reply = database.run_command(doc! { "hello": 1 }).await?;
    Ok(reply.get_str("msg").is_ok_and(|role| role == "isdbgrid"))
}
