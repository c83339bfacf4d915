//! The [`Outbox`] type: exclusive access to the file, and recovery from corruption and a full disk.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use rusqlite::ErrorCode;
use tidemill_runtime::{files::create_private_directory, lock_mutex};
use tidemill_sqlite::is_corruption;
use tokio::sync::broadcast;

use super::{
    batch::{PendingBatch, Priority},
    database::Database,
    disk_reserve::release_disk_reserve,
    error::OutboxError,
    limit::OutboxLimit,
    loss::OutboxLoss,
};

const COMMIT_CHANNEL_CAPACITY: usize = 64;

/// A source's durable queue of batches. Its methods block on disk I/O.
pub struct Outbox {
    pub(super) path: PathBuf,
    pub(super) limit: Option<OutboxLimit>,
    /// Identifies the batches committed since the file was opened. A copy of the file, for example on a
    /// cloned SD card, uses the same sequence numbers, and must not mistake the original's acks for its own.
    pub(super) producer_id: u64,
    /// Saves the publisher a disk read for each new batch. A publisher that lags reads from the file instead.
    pub(super) commit_sender: broadcast::Sender<(PendingBatch, Priority)>,
    database: Mutex<Database>,
    _lock_file: File,
}

impl Outbox {
    /// Opens or creates an outbox that never evicts a reading. Only one process can have the file open.
    pub fn open(path: &Path) -> Result<Outbox, OutboxError> {
        Outbox::open_with_limit(path, None)
    }

    /// With a `limit`, the oldest readings are evicted when the limit is exceeded or the disk is full.
    pub fn open_with_limit(path: &Path, limit: Option<OutboxLimit>) -> Result<Outbox, OutboxError> {
        let lock_file = acquire_file_lock(path)?;
        Ok(Outbox {
            path: path.to_owned(),
            limit,
            producer_id: rand::random_range(1..i64::MAX as u64),
            commit_sender: broadcast::Sender::new(COMMIT_CHANNEL_CAPACITY),
            database: Mutex::new(Database::open(path, limit.is_some())?),
            _lock_file: lock_file,
        })
    }

    /// The name of a source that has no configured name. It is random, and stable while the file exists.
    pub fn default_source_name(&self, service: &str) -> String {
        format!("{service}-{:06x}", self.lock_database().state.counters.outbox_id & 0xff_ffff)
    }

    /// Only an edge sets a limit, and an edge runs on a host with little memory.
    pub(crate) fn is_low_memory(&self) -> bool {
        self.limit.is_some()
    }

    pub(crate) fn subscribe_to_commits(&self) -> broadcast::Receiver<(PendingBatch, Priority)> {
        self.commit_sender.subscribe()
    }

    /// Returns the latest incidents of damage, oldest first. They remain listed after a restart.
    pub fn list_losses(&self) -> Vec<OutboxLoss> {
        self.lock_database().state.metadata.losses.clone()
    }

    /// The sequence number of the latest batch, or 0 before the first.
    pub fn last_sequence(&self) -> u64 {
        self.lock_database().state.counters.last_sequence
    }

    pub(super) fn lock_database(&self) -> MutexGuard<'_, Database> {
        lock_mutex(&self.database)
    }

    /// Runs `operation`, and retries it once after replacing a corrupt file or freeing space on a full disk.
    pub(super) fn run_with_recovery<T>(
        &self,
        mut operation: impl FnMut(&mut Database) -> rusqlite::Result<T>,
    ) -> Result<T, OutboxError> {
        let mut database = self.lock_database();
        if !database.is_connected {
            *database = Database::open(&self.path, self.is_low_memory())?;
        }
        let result = match operation(&mut database) {
            Err(error) if is_corruption(&error) => {
                database
                    .replace_corrupt_file(&self.path, self.is_low_memory())
                    .map_err(|error| OutboxError::from_file_error(&self.path, error))?;
                operation(&mut database)
            }
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                release_disk_reserve(&self.path);
                // After a checkpoint, the write-ahead log restarts in the space that it already occupies.
                let checkpoint_result = database.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
                checkpoint_result.and_then(|()| operation(&mut database))
            }
            result => result,
        };
        result.map_err(|error| OutboxError::Sqlite(self.path.clone(), error))
    }
}

/// Creates the outbox's directory if necessary. The lock is held until the returned file is closed.
fn acquire_file_lock(outbox_path: &Path) -> Result<File, OutboxError> {
    let to_open_error = |error| OutboxError::Open(outbox_path.to_owned(), error);
    if let Some(directory) = outbox_path.parent() {
        create_private_directory(directory).map_err(to_open_error)?;
    }
    let lock_file = File::create(outbox_path.with_extension("lock")).map_err(to_open_error)?;
    match lock_file.try_lock() {
        Ok(()) => Ok(lock_file),
        Err(TryLockError::WouldBlock) => Err(OutboxError::InUse(outbox_path.to_owned())),
        Err(TryLockError::Error(error)) => Err(to_open_error(error)),
    }
}
