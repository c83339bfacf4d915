//! Implements the backend trait on three SQLite files.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bson::RawDocumentBuf;
use rusqlite::{Connection, Transaction, params};
use tidemill_runtime::{files::get_free_disk_bytes, run_blocking};
use tokio::sync::Semaphore;

use super::{
    connection::Access,
    file::{MAX_READERS, SqliteFile},
    integrity::list_damaged_files,
    layout::StoreFile,
    rows::{TableReader, patch_document, upsert_document},
    space::{PageUsage, measure_store_bytes, release_reserve_if_full, update_reserve},
};
use crate::{
    backend::{
        collection::Collection,
        interface::{Backend, ConditionalWrite, DiskUsage, DocumentQuery, Probe, Projection, Revision},
    },
    error::StorageError,
};

pub(crate) struct SqliteBackend {
    directory: PathBuf,
    catalog_file: Arc<SqliteFile>,
    stream_file: Arc<SqliteFile>,
    event_file: Arc<SqliteFile>,
    read_permits: Semaphore,
    /// For each [`Probe`], bounds the threads that a hung file can block.
    probe_permits: [Arc<Semaphore>; 2],
}

/// Waits for an exclusive lock, which is held until the result is dropped.
fn lock_directory(directory: &Path) -> Result<File, StorageError> {
    File::open(directory)
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|error| StorageError::sqlite_unavailable(directory, error))
}

impl SqliteBackend {
    /// Opens or creates the files in `directory`, which must exist. Fails if a file of an existing store is
    /// missing or truncated.
    pub fn open(directory: &Path, access: Access) -> Result<SqliteBackend, StorageError> {
        // No process may inspect the files while another creates them.
        let _lock = lock_directory(directory)?;
        SqliteBackend::open_files(directory, access).or_else(|error| {
            if access != Access::ReadWrite || !error.is_unavailable() {
                return Err(error);
            }
            // On a full disk, SQLite cannot create its shared memory files.
            release_reserve_if_full(directory);
            SqliteBackend::open_files(directory, access)
        })
    }

    fn open_files(directory: &Path, access: Access) -> Result<SqliteBackend, StorageError> {
        if let Some((path, cause)) = list_damaged_files(directory, access)?.into_iter().next() {
            return Err(StorageError::DamagedFile { path, cause });
        }
        let open_file = |file| SqliteFile::open(directory, file, access).map(Arc::new);
        Ok(SqliteBackend {
            directory: directory.to_owned(),
            catalog_file: open_file(StoreFile::Catalog)?,
            stream_file: open_file(StoreFile::Streams)?,
            event_file: open_file(StoreFile::Events)?,
            read_permits: Semaphore::new(MAX_READERS),
            probe_permits: [(); 2].map(|()| Arc::new(Semaphore::new(MAX_READERS))),
        })
    }

    fn select_file(&self, collection: Collection) -> Arc<SqliteFile> {
        Arc::clone(match StoreFile::for_collection(collection) {
            StoreFile::Catalog => &self.catalog_file,
            StoreFile::Streams => &self.stream_file,
            StoreFile::Events => &self.event_file,
        })
    }

    async fn run_transaction<T: Send + 'static>(
        &self,
        collection: Collection,
        write: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StorageError> {
        let file = self.select_file(collection);
        run_blocking(move || file.run_write(write)).await
    }

    /// As [`SqliteBackend::run_transaction`], and then returns the freed pages to the file system.
    async fn run_deletion<T: Send + 'static>(
        &self,
        collection: Collection,
        delete: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StorageError> {
        let file = self.select_file(collection);
        let directory = self.directory.clone();
        // A journal soon reuses its pages, and a file that cannot shrink must be rewritten as a whole.
        let is_due = move |usage: &PageUsage| {
            usage.is_worth_reclaiming()
                && (usage.is_mostly_free() || (usage.can_shrink && collection.has_time_index()))
        };
        run_blocking(move || {
            let value = file.run_write(delete)?;
            if file.reclaim_space(is_due) {
                let _ = update_reserve(&directory);
            }
            Ok(value)
        })
        .await
    }
}

#[async_trait]
impl Backend for SqliteBackend {
    async fn find(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        let file = self.select_file(collection);
        if !file.has_table(collection) {
            return Ok(Vec::new());
        }
        let read = move |connection: &Connection| {
            // One transaction for all statements of the query, so that the file is locked only once.
            let _transaction = connection.unchecked_transaction()?;
            TableReader::new(connection, collection, projection).run_query(query)
        };
        let _permit = self.read_permits.acquire().await;
        run_blocking(move || file.run_read(read)).await
    }

    async fn insert(
        &self,
        collection: Collection,
        documents: Vec<RawDocumentBuf>,
    ) -> Result<bool, StorageError> {
        let file = self.select_file(collection);
        let directory = self.directory.clone();
        let insert = move |transaction: &Transaction| {
            documents.iter().try_fold(true, |all_inserted, document| {
                Ok(upsert_document(transaction, collection, document, Revision::ABSENT)? && all_inserted)
            })
        };
        run_blocking(move || {
            update_reserve(&directory)?;
            file.run_write(insert)
        })
        .await
    }

    async fn compare_and_swap(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError> {
        self.run_transaction(collection, move |transaction| {
            writes
                .iter()
                .map(|write| {
                    upsert_document(transaction, collection, &write.document, write.expected_revision)
                })
                .collect()
        })
        .await
    }

    async fn patch(
        &self,
        collection: Collection,
        patches: Vec<ConditionalWrite>,
    ) -> Result<bool, StorageError> {
        self.run_transaction(collection, move |transaction| {
            patches.iter().try_fold(true, |all_applied, patch| {
                Ok(patch_document(transaction, collection, patch)? && all_applied)
            })
        })
        .await
    }

    async fn delete(&self, collection: Collection, keys: Vec<String>) -> Result<(), StorageError> {
        self.run_deletion(collection, move |transaction| {
            let mut statement =
                transaction.prepare_cached(&format!("DELETE FROM {} WHERE key = ?", collection.name()))?;
            keys.iter().try_for_each(|key| statement.execute([key]).map(drop))
        })
        .await
    }

    async fn delete_if_revision(
        &self,
        collection: Collection,
        versions: Vec<(String, Revision)>,
    ) -> Result<bool, StorageError> {
        self.run_deletion(collection, move |transaction| {
            let sql = format!("DELETE FROM {} WHERE key = ? AND revision = ?", collection.name());
            let mut statement = transaction.prepare_cached(&sql)?;
            versions.iter().try_fold(true, |all_deleted, (key, revision)| {
                Ok(statement.execute(params![key, revision.0])? == 1 && all_deleted)
            })
        })
        .await
    }

    async fn enable_shrinking(&self) {
        let files = [&self.catalog_file, &self.stream_file, &self.event_file].map(Arc::clone);
        let directory = self.directory.clone();
        run_blocking(move || {
            // Of several services that start together, only the first rewrites the files.
            let _lock = lock_directory(&directory);
            if files.map(|file| file.reclaim_space(|usage| !usage.can_shrink)).contains(&true) {
                let _ = update_reserve(&directory);
            }
        })
        .await
    }

    async fn wait_for_response(&self, probe: Probe, collections: &[Collection]) {
        let files: Vec<_> = collections.iter().map(|collection| self.select_file(*collection)).collect();
        let permit = Arc::clone(&self.probe_permits[probe as usize]).acquire_owned().await;
        run_blocking(move || {
            for file in files {
                let _ = match probe {
                    Probe::Read => file.run_read(|connection| {
                        connection.pragma_query_value(None, "schema_version", |_| Ok(()))
                    }),
                    // An empty transaction takes the write lock, and writes nothing.
                    Probe::Write => file.run_write(|_| Ok(())),
                };
            }
            drop(permit);
        })
        .await;
    }

    async fn get_disk_usage(&self) -> Result<DiskUsage, StorageError> {
        let directory = self.directory.clone();
        let measure_usage = move || DiskUsage {
            used: Some(measure_store_bytes(&directory)),
            free: get_free_disk_bytes(&directory),
        };
        Ok(run_blocking(measure_usage).await)
    }
}
