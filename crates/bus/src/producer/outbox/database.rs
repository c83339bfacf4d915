//! Opens and syncs the SQLite file, and rebuilds it when it is corrupt.

use std::{fs::File, io::ErrorKind, mem, path::Path};

use rusqlite::{Connection, ErrorCode};
use tidemill_sqlite::{FileError, NewFile, append_suffix, build_corruption_error, set_checkpoint_on_close};

use super::{
    batch_row::OutboxTransaction,
    disk_reserve::release_disk_reserve,
    error::OutboxError,
    manifest::{ManifestWriter, PartialState, read_manifest},
    rebuild::rebuild_outbox,
    schema::{FORMAT, select_page_bytes},
    state::{Counters, Metadata, OutboxState},
    verification::verify_outbox,
};

const LOW_MEMORY_CACHE_BYTES: i64 = 256 << 10;
/// A small write-ahead log leaves more of a nearly full disk for readings.
const WAL_CHECKPOINT_BYTES: i64 = 512 << 10;
const STATEMENT_CACHE_CAPACITY: usize = 32;

/// The connection, and the in-memory state that must stay consistent with the file.
pub(super) struct Database {
    pub connection: Connection,
    pub state: OutboxState,
    /// True if every batch in the file is acknowledged. Their deletion is deferred to the next commit, which
    /// saves an SD card one write per second.
    pub is_fully_acknowledged: bool,
    /// False from a failed sync until the write-ahead log has been checkpointed.
    is_wal_synced: bool,
    /// False if the file was rebuilt but then failed to open. `connection` must not be used in that state.
    pub is_connected: bool,
    manifest: ManifestWriter,
}

impl Database {
    /// Opens or creates the file. A corrupt file is quarantined, and its readable content is salvaged.
    pub fn open(path: &Path, is_low_memory: bool) -> Result<Database, OutboxError> {
        let manifest = read_manifest(path);
        let result = match Database::connect(path, is_low_memory, manifest.counters) {
            Err(error) if error.is_corruption() => rebuild_outbox(path, is_low_memory, manifest)
                .and_then(|()| Database::connect(path, is_low_memory, None)),
            Err(FileError::Sqlite(error))
                if matches!(
                    error.sqlite_error_code(),
                    Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure)
                ) =>
            {
                release_disk_reserve(path);
                Database::connect(path, is_low_memory, manifest.counters)
            }
            result => result,
        };
        result.map_err(|error| OutboxError::from_file_error(path, error))
    }

    /// Quarantines the file, and continues in a new one with its readable content. After a failure, the next
    /// operation detects the corruption again and retries.
    pub fn replace_corrupt_file(&mut self, path: &Path, is_low_memory: bool) -> Result<(), FileError> {
        set_checkpoint_on_close(&self.connection, false)?;
        let mut counters = self.state.counters;
        if self.is_fully_acknowledged {
            counters.remove_all_batches();
        }
        let metadata = Some(Metadata::clone(&self.state.metadata));
        rebuild_outbox(path, is_low_memory, PartialState { counters: Some(counters), metadata })?;
        self.is_connected = false;
        *self = Database::connect(path, is_low_memory, None)?;
        Ok(())
    }

    pub fn begin_transaction(&mut self) -> rusqlite::Result<OutboxTransaction<'_>> {
        OutboxTransaction::begin(&mut self.connection, &mut self.state)
    }

    /// Does nothing after a failed sync, since the manifest must not have a revision that is not durable.
    pub fn update_manifest(&mut self) {
        if self.is_wal_synced {
            self.manifest.write_state(&self.state);
        }
    }

    /// Makes all earlier commits durable with `fdatasync`. SQLite's `synchronous = FULL` would call `fsync`,
    /// which also writes the log's modification time and so triples the bytes that the file system writes.
    pub fn sync_wal(&mut self, path: &Path) -> Result<(), OutboxError> {
        let to_sync_error = |error| OutboxError::Sync(path.to_owned(), error);
        let was_synced = mem::replace(&mut self.is_wal_synced, false);
        File::open(append_suffix(path, "-wal")).and_then(|wal| wal.sync_data()).map_err(to_sync_error)?;
        if !was_synced {
            // Linux does not rewrite pages whose writeback failed, and the checksums of later frames depend
            // on those pages. Only a checkpoint makes the later commits recoverable.
            let is_busy: bool = self
                .connection
                .pragma_update_and_check(None, "wal_checkpoint", "TRUNCATE", |row| row.get(0))
                .map_err(|error| OutboxError::Sqlite(path.to_owned(), error))?;
            if is_busy {
                return Err(to_sync_error(ErrorKind::ResourceBusy.into()));
            }
        }
        self.is_wal_synced = true;
        self.update_manifest();
        Ok(())
    }

    /// `expected` are the counters in the manifest.
    fn connect(path: &Path, is_low_memory: bool, expected: Option<Counters>) -> Result<Database, FileError> {
        let Some((mut connection, version)) = FORMAT.open_file(path)? else {
            if expected.is_some_and(|expected| expected.batch_count > 0) {
                return Err(build_corruption_error("the file is missing").into());
            }
            let file = NewFile::create(path, &FORMAT, select_page_bytes(is_low_memory))?;
            Counters { first_sequence: 1, ..Counters::with_random_id() }.write_row(&file.connection)?;
            Metadata::default().write_row(&file.connection)?;
            file.install(None)?;
            return Database::connect(path, is_low_memory, None);
        };
        configure_connection(&connection, is_low_memory)?;
        let state = verify_outbox(&mut connection, version)?;
        if let Some(expected) = expected
            && expected.outbox_id == state.counters.outbox_id
            && expected.revision > state.counters.revision
        {
            return Err(build_corruption_error("the latest commits are missing").into());
        }
        set_checkpoint_on_close(&connection, true)?;
        // A killed process may have left a commit that is visible but not yet durable.
        File::open(append_suffix(path, "-wal"))?.sync_data()?;
        let mut manifest = ManifestWriter::new(path);
        manifest.write_state(&state);
        Ok(Database {
            connection,
            state,
            is_fully_acknowledged: false,
            is_wal_synced: true,
            is_connected: true,
            manifest,
        })
    }
}

fn configure_connection(connection: &Connection, is_low_memory: bool) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    let page_bytes: i64 = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
    connection.pragma_update(None, "wal_autocheckpoint", WAL_CHECKPOINT_BYTES / page_bytes)?;
    connection.pragma_update(None, "journal_size_limit", 2 * WAL_CHECKPOINT_BYTES)?;
    if is_low_memory {
        connection.pragma_update(None, "cache_size", LOW_MEMORY_CACHE_BYTES / page_bytes)?;
    }
    Ok(())
}
