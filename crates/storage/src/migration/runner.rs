//! Checks the store's format version before first use, and migrates a store with an older one.
//!
//! The version is in the metadata document `format_version`. A store without that document has
//! version 1. A migration first records its target version, which makes older builds refuse the store at startup.
//! It then works in batches and records a cursor after each, so that any process can resume it.
//!
//! There is no lock between processes. Services that start together may run the same batch, and the
//! conditional write of the cursor decides which of them advances it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI32, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spawn_detached;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::{
    backend::{Backend, Collection, DocumentQuery, Probe, Projection, Revision, field},
    checksum::is_bit_flip,
    document::{Stored, encode_write},
    error::StorageError,
};

pub(crate) const FORMAT_VERSION_KEY: &str = "format_version";
const INITIAL_VERSION: i32 = 1;

/// How long a readiness check waits for a migration before it reports it.
const READINESS_TIMEOUT: Duration = Duration::from_millis(500);
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Converts a store from one format version to the next.
#[async_trait]
pub(crate) trait Migration: Sync {
    /// Converts a bounded part of the store, starting at `cursor`, which is empty for the first batch.
    /// Returns the cursor of the next batch, or `None` if the migration is complete.
    ///
    /// A batch may be interrupted, repeated, or still be running in a slow process after the migration
    /// has completed. It must therefore use conditional writes and skip documents that are converted.
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError>;
}

#[derive(Serialize, Deserialize)]
struct FormatVersionDocument {
    #[serde(rename = "version")]
    version: i32,
    /// Present while the migration to `version` is incomplete.
    #[serde(rename = "cursor")]
    cursor: Option<String>,
}

/// A backend that is accessible only once its store has the current format version.
pub(crate) struct VersionedBackend {
    backend: Box<dyn Backend>,
    store_name: String,
    migrations: &'static [&'static dyn Migration],
    /// A read-only store is not migrated. This build reads the documents of every earlier version.
    pub is_read_only: bool,
    /// A flag rather than a `OnceCell`: while the database is down, concurrent callers must time out
    /// together, not one after another.
    is_current: AtomicBool,
    /// Held by this process's migration task.
    migration_lock: Arc<Mutex<()>>,
    /// The version to which that task is converting documents, or 0.
    target_version: AtomicI32,
}

impl VersionedBackend {
    pub fn new(
        backend: Box<dyn Backend>,
        store_name: String,
        migrations: &'static [&'static dyn Migration],
    ) -> Self {
        VersionedBackend {
            backend,
            store_name,
            migrations,
            is_read_only: false,
            is_current: AtomicBool::new(false),
            migration_lock: Arc::default(),
            target_version: AtomicI32::new(0),
        }
    }

    pub fn store_name(&self) -> &str {
        &self.store_name
    }

    pub async fn wait_for_response(&self, probe: Probe, collections: &[Collection]) {
        self.backend.wait_for_response(probe, collections).await;
    }

    /// Returns the backend. Until one call has succeeded, each checks the version and migrates the store.
    /// A migration continues if the returned future is dropped.
    pub async fn get_migrated(self: &Arc<Self>) -> Result<&dyn Backend, StorageError> {
        if !self.is_current.load(Ordering::Acquire) {
            Box::pin(self.migrate_if_outdated()).await?;
            self.is_current.store(true, Ordering::Release);
        }
        Ok(&*self.backend)
    }

    /// As [`VersionedBackend::get_migrated`], but fails instead of waiting for a long migration.
    pub async fn check_migrated(self: &Arc<Self>) -> Result<(), StorageError> {
        let wait_for_target_version = async {
            loop {
                sleep(READINESS_TIMEOUT).await;
                if let version @ 1.. = self.target_version.load(Ordering::Relaxed) {
                    return version;
                }
            }
        };
        tokio::select! {
            biased;
            result = self.get_migrated() => result.map(drop),
            version = wait_for_target_version => Err(StorageError::Unavailable {
                store: self.store_name.clone(),
                cause: format!("it is being migrated to format version {version}"),
            }),
        }
    }

    fn supported_version(&self) -> i32 {
        INITIAL_VERSION + self.migrations.len() as i32
    }

    async fn migrate_if_outdated(self: &Arc<Self>) -> Result<(), StorageError> {
        let (_, FormatVersionDocument { version, cursor }) = self.read_version().await?;
        if self.is_read_only || (version == self.supported_version() && cursor.is_none()) {
            return Ok(());
        }
        let guard = Arc::clone(&self.migration_lock).lock_owned().await;
        let backend = Arc::clone(self);
        spawn_detached(async move {
            let result = backend.run_migrations().await;
            backend.target_version.store(0, Ordering::Relaxed);
            drop(guard);
            result
        })
        .await
    }

    async fn run_migrations(&self) -> Result<(), StorageError> {
        let name = &self.store_name;
        let started_at = Instant::now();
        let mut logged_at: Option<Instant> = None;
        loop {
            let (revision, FormatVersionDocument { version, cursor }) = self.read_version().await?;
            let next_state = match cursor {
                None if version == self.supported_version() => {
                    if logged_at.is_some() {
                        info!("migrated {name} to format version {version} in {:.1?}", started_at.elapsed());
                    }
                    return Ok(());
                }
                None if version >= INITIAL_VERSION => {
                    FormatVersionDocument { version: version + 1, cursor: Some(String::new()) }
                }
                Some(cursor) if version > INITIAL_VERSION => {
                    // A new store completes in its first batch, and is not reported as being migrated.
                    if !cursor.is_empty()
                        && logged_at.is_none_or(|time| time.elapsed() >= PROGRESS_LOG_INTERVAL)
                    {
                        info!(%cursor, "migrating {name} to format version {version}");
                        logged_at = Some(Instant::now());
                        self.target_version.store(version, Ordering::Relaxed);
                    }
                    let migration = self.migrations[(version - INITIAL_VERSION - 1) as usize];
                    FormatVersionDocument {
                        version,
                        cursor: migration.run_batch(&*self.backend, &cursor).await?,
                    }
                }
                _ => {
                    let cause = format!("no migration leads to format version {version}");
                    return Err(StorageError::corrupt(FORMAT_VERSION_KEY, cause));
                }
            };
            // If this write loses, another process has advanced the state, and the next iteration reads it.
            let write = encode_write(FORMAT_VERSION_KEY.to_owned(), revision, &next_state);
            self.backend.compare_and_swap(Collection::Metadata, vec![write]).await?;
        }
    }

    /// Fails for a version that is newer than this build. A corrupt document counts as the initial version,
    /// because repeating the migrations is harmless, and replaces it.
    async fn read_version(&self) -> Result<(Revision, FormatVersionDocument), StorageError> {
        let initial_state = FormatVersionDocument { version: INITIAL_VERSION, cursor: None };
        let query = DocumentQuery::for_key(FORMAT_VERSION_KEY);
        let Some(document) = self.backend.find(Collection::Metadata, query, Projection::Full).await?.pop()
        else {
            return Ok((Revision::ABSENT, initial_state));
        };
        let supported = self.supported_version();
        let build_error =
            |found| StorageError::UnsupportedVersion { subject: self.store_name.clone(), found, supported };
        match Stored::<FormatVersionDocument>::decode(&document) {
            Ok(stored) if stored.body.version > supported => Err(build_error(stored.body.version)),
            Ok(stored) => Ok((stored.revision, stored.body)),
            Err(error @ StorageError::Corrupt { .. }) => {
                match (document.get_i32("version"), document.get_i64(field::REVISION)) {
                    (Ok(found), _) if found > supported && !is_bit_flip(found, supported) => {
                        Err(build_error(found))
                    }
                    (_, Ok(revision)) => {
                        warn!("{error}; assuming format version {INITIAL_VERSION}");
                        Ok((Revision(revision), initial_state))
                    }
                    (_, Err(_)) => Err(error),
                }
            }
            Err(error) => Err(error),
        }
    }
}
