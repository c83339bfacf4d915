//! One SQLite file: its write connection and its pool of read connections.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Mutex,
};

use rusqlite::{Connection, Transaction, TransactionBehavior};
use tidemill_runtime::lock_mutex;
use tracing::warn;

use super::{
    connection::{Access, connect},
    layout::{StoreFile, list_tables},
    space::{PageUsage, rebuild_file, run_vacuum_step, truncate_wal},
};
use crate::{backend::collection::Collection, error::StorageError};

/// Each concurrent reader needs a thread, a connection and a page cache.
pub(super) const MAX_READERS: usize = 4;

pub(super) struct SqliteFile {
    path: PathBuf,
    access: Access,
    tables: HashSet<String>,
    write_connection: Mutex<Connection>,
    idle_read_connections: Mutex<Vec<Connection>>,
}

impl SqliteFile {
    /// Opens `file` in `directory`. With write access, it creates the file and any missing table.
    pub fn open(directory: &Path, file: StoreFile, access: Access) -> Result<SqliteFile, StorageError> {
        let path = directory.join(file.name());
        let open = || -> rusqlite::Result<_> {
            let connection = connect(&path, access)?;
            if access == Access::ReadWrite {
                connection
                    .execute_batch("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216")?;
                file.update_schema(&connection)?;
            }
            Ok((list_tables(&connection)?, connection))
        };
        let (tables, connection) = open().map_err(|error| StorageError::sqlite_unavailable(&path, error))?;
        let write_connection = Mutex::new(connection);
        Ok(SqliteFile { path, access, tables, write_connection, idle_read_connections: Mutex::default() })
    }

    /// A read-only file lacks the tables of the collections that were introduced after it was written.
    pub fn has_table(&self, collection: Collection) -> bool {
        self.tables.contains(collection.name())
    }

    /// Runs `read` on a pooled connection. Blocks the thread.
    pub fn run_read<T>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, StorageError> {
        let idle_connection = lock_mutex(&self.idle_read_connections).pop();
        let result =
            idle_connection.map_or_else(|| connect(&self.path, self.access), Ok).and_then(|connection| {
                let value = read(&connection)?;
                let mut idle_connections = lock_mutex(&self.idle_read_connections);
                idle_connections.push(connection);
                idle_connections.truncate(MAX_READERS);
                Ok(value)
            });
        result.map_err(|error| match error.sqlite_error_code() {
            // Only the documents on the damaged page are affected.
            Some(rusqlite::ErrorCode::DatabaseCorrupt) => {
                StorageError::corrupt(&self.path.file_name().unwrap_or_default().to_string_lossy(), error)
            }
            _ => StorageError::sqlite_unavailable(&self.path, error),
        })
    }

    /// Returns the free pages to the file system if `is_due` holds, and returns whether it did. A failure is only
    /// logged, because the pages are reused in any case. Blocks the thread.
    pub fn reclaim_space(&self, is_due: impl Fn(&PageUsage) -> bool) -> bool {
        let reclaim = || -> rusqlite::Result<bool> {
            let usage = PageUsage::read(&lock_mutex(&self.write_connection))?;
            if !is_due(&usage) {
                return Ok(false);
            }
            if !usage.can_shrink && !rebuild_file(&lock_mutex(&self.write_connection), &self.path, &usage)? {
                return Ok(false);
            }
            // The lock is released after each step, so that other writes can proceed.
            while let connection = lock_mutex(&self.write_connection)
                && let usage = PageUsage::read(&connection)?
                && usage.can_shrink
                && usage.has_free_pages()
            {
                run_vacuum_step(&connection)?;
            }
            truncate_wal(&lock_mutex(&self.write_connection)).map(|()| true)
        };
        reclaim()
            .inspect_err(|error| warn!("cannot shrink {}: {error}", self.path.display()))
            .unwrap_or(false)
    }

    /// Runs `write` in one durable transaction. Blocks the thread.
    pub fn run_write<T>(
        &self,
        write: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, StorageError> {
        let mut connection = lock_mutex(&self.write_connection);
        let result =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).and_then(|transaction| {
                let value = write(&transaction)?;
                transaction.commit().map(|()| value)
            });
        result.map_err(|error| StorageError::sqlite_unavailable(&self.path, error))
    }
}
