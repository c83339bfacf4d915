//! Reads and optimistic updates of typed documents.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use bson::RawDocumentBuf;
use serde::{Serialize, de::DeserializeOwned};
use tidemill_core::{SeriesName, TimeRange, Timestamp};
use tidemill_policy::Policy;
use tidemill_runtime::Clock;

use super::{
    batching::{ReadBatcher, read_detached},
    quarantine::DamagedDocument,
};
use crate::{
    backend::{
        Backend, Collection, ConditionalWrite, DocumentQuery, Probe, Projection, Revision, UNLIMITED, field,
        sqlite::{LockedDirectory, release_reserve_if_full},
    },
    bson_time::from_bson_time,
    document::{Stored, encode_write},
    error::StorageError,
    migration::VersionedBackend,
};

/// How often an operation is attempted before a conflict is returned to the caller.
pub(crate) const MAX_WRITE_ATTEMPTS: usize = 32;

const SCAN_PAGE_BYTES: usize = 4 << 20;

/// A connection to the store. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Database {
    shared: Arc<SharedState>,
    read_batcher: Option<Arc<ReadBatcher>>,
}

struct SharedState {
    backend: Arc<VersionedBackend>,
    clock: Clock,
    directory: Option<LockedDirectory>,
    policy_cache: PolicyCache,
}

/// The decoded policy, with the revision of its document.
type PolicyCache = Mutex<Option<(Revision, Arc<Policy>)>>;

impl Database {
    /// `directory` is `None` for MongoDB. It stays locked until the last clone is dropped.
    pub fn new(backend: VersionedBackend, directory: Option<LockedDirectory>, clock: Clock) -> Database {
        let shared =
            SharedState { backend: Arc::new(backend), clock, directory, policy_cache: Mutex::default() };
        Database { shared: Arc::new(shared), read_batcher: None }
    }

    /// Returns a clone that merges the reads of concurrent futures, such as one per series of a query.
    pub fn with_read_batching(&self) -> Database {
        let read_batcher = ReadBatcher::new(Arc::clone(&self.shared.backend));
        Database { shared: Arc::clone(&self.shared), read_batcher: Some(Arc::new(read_batcher)) }
    }

    pub fn name(&self) -> &str {
        self.shared.backend.store_name()
    }

    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    pub fn now(&self) -> Timestamp {
        self.clock().now()
    }

    /// Views are materialized in MongoDB, and not in the embedded store.
    pub fn materializes_views(&self) -> bool {
        self.shared.directory.is_none()
    }

    pub fn is_read_only(&self) -> bool {
        self.shared.backend.is_read_only
    }

    pub fn directory(&self) -> Option<&LockedDirectory> {
        self.shared.directory.as_ref()
    }

    /// Lets the writes of a deletion use the embedded store's reserve, if the disk is full.
    pub fn release_disk_reserve(&self) {
        if let Some(directory) = self.directory().filter(|_| !self.is_read_only()) {
            release_reserve_if_full(&directory.path);
        }
    }

    pub fn policy_cache(&self) -> &PolicyCache {
        &self.shared.policy_cache
    }

    /// Returns the backend for an operation other than a query, which must use [`Database::find_raw`].
    pub async fn get_backend(&self) -> Result<&dyn Backend, StorageError> {
        self.shared.backend.get_migrated().await
    }

    /// As [`Database::get_backend`], but fails instead of waiting for a long migration, which continues.
    pub async fn check_migrated(&self) -> Result<(), StorageError> {
        self.shared.backend.check_migrated().await
    }

    /// See [`Backend::wait_for_response`]. It does not wait for a migration.
    pub async fn wait_for_response(&self, probe: Probe, collections: &[Collection]) {
        self.shared.backend.wait_for_response(probe, collections).await;
    }

    /// Reads documents without batching or decoding.
    pub async fn find_raw(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        read_detached(Arc::clone(&self.shared.backend), collection, query, projection).await
    }

    /// Reads the page of `collection` that follows `last_key`, and advances `last_key`. Returns `None` at the end.
    pub async fn read_next_page(
        &self,
        collection: Collection,
        last_key: &mut String,
    ) -> Result<Option<Vec<RawDocumentBuf>>, StorageError> {
        // In MongoDB, one collection holds the sources or the leases of both kinds.
        let prefix = match collection {
            Collection::Sources(kind) | Collection::Leases(kind) => format!("{kind}#"),
            _ => String::new(),
        };
        let after_key = last_key.as_str().max(&prefix).to_owned();
        let query = DocumentQuery::PrefixAfter { prefix, after_key, max_bytes: SCAN_PAGE_BYTES };
        let page = self.find_raw(collection, query, Projection::Full).await?;
        let keys = page.iter().filter_map(|document| document.get_str(field::ID).ok());
        let Some(key) = keys.max().filter(|key| *key > last_key.as_str()) else { return Ok(None) };
        key.clone_into(last_key);
        Ok(Some(page))
    }

    /// Reads documents without decoding them.
    pub async fn find_raw_batched(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        if let Some(batcher) = &self.read_batcher
            && let Some(result) = batcher.try_read(collection, &query, projection).await
        {
            return result;
        }
        self.find_raw(collection, query, projection).await
    }

    /// A damaged document of a [disposable](Collection::is_disposable) collection is quarantined and omitted.
    pub async fn find<T: DeserializeOwned>(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<Stored<T>>, StorageError> {
        if matches!(&query, DocumentQuery::Keys(keys) if keys.is_empty()) {
            return Ok(Vec::new());
        }
        let documents = self.find_raw_batched(collection, query, projection).await?;
        let mut decoded = Vec::with_capacity(documents.len());
        let mut damaged_documents = Vec::new();
        for document in documents {
            match Stored::decode_projected(&document, projection) {
                Err(error) if collection.is_disposable() => {
                    damaged_documents.push(DamagedDocument::from_error(collection, &document, error)?);
                }
                result => decoded.push(result?),
            }
        }
        for damaged in damaged_documents.iter().filter(|_| !self.is_read_only()) {
            Box::pin(damaged.discard(self.get_backend().await?, self.now())).await?;
        }
        Ok(decoded)
    }

    pub async fn find_by_prefix<T: DeserializeOwned>(
        &self,
        collection: Collection,
        prefix: &str,
    ) -> Result<Vec<Stored<T>>, StorageError> {
        self.find(collection, DocumentQuery::for_prefix(prefix), Projection::Full).await
    }

    /// Returns the first page of the documents of `series` that overlap `range`, and the time before
    /// which that page is complete.
    pub async fn find_overlapping_page(
        &self,
        collection: Collection,
        series: &SeriesName,
        range: TimeRange,
        projection: Projection,
    ) -> Result<(Vec<RawDocumentBuf>, Timestamp), StorageError> {
        // A decoded page takes a few megabytes.
        let page_size: u32 = match collection {
            Collection::Rollups => 16,
            Collection::Buckets => 128,
            _ => 512,
        };
        let build_query =
            |range, limit| DocumentQuery::Overlapping { series: series.to_string(), range, limit };
        let mut documents =
            self.find_raw_batched(collection, build_query(range, page_size), projection).await?;
        let mut complete_until = range.to;
        if let Some(last_document) = documents.get(page_size as usize - 1) {
            // The page is ordered by `end`, so it may lack a long document that starts within it.
            let end = last_document
                .get_datetime(field::END)
                .map_err(|error| StorageError::corrupt(series.as_str(), error))?;
            complete_until = complete_until.min(from_bson_time(end) + 1);
            let query = build_query(TimeRange { to: complete_until, ..range }, UNLIMITED);
            documents = self.find_raw(collection, query, projection).await?;
        }
        Ok((documents, complete_until))
    }

    /// Reads, modifies and conditionally writes the documents with these distinct `keys`. Returns the
    /// versions that it wrote.
    ///
    /// `modify` returns the new body, or `None` to write nothing. It is called again for each document
    /// that another process changed in between.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        collection: Collection,
        keys: Vec<String>,
        mut modify: impl FnMut(&str, Option<T>) -> Option<T>,
    ) -> Result<Vec<Stored<T>>, StorageError> {
        self.update_with_revision(collection, keys, |key, _, body| modify(key, body)).await
    }

    /// As [`Database::update`], but `modify` also receives the stored revision.
    pub async fn update_with_revision<T: Serialize + DeserializeOwned>(
        &self,
        collection: Collection,
        mut keys: Vec<String>,
        mut modify: impl FnMut(&str, Revision, Option<T>) -> Option<T>,
    ) -> Result<Vec<Stored<T>>, StorageError> {
        let mut written = Vec::new();
        for _ in 0..MAX_WRITE_ATTEMPTS {
            let current =
                self.find::<T>(collection, DocumentQuery::Keys(keys.clone()), Projection::Full).await?;
            let mut current: HashMap<_, _> = current
                .into_iter()
                .map(|stored| (stored.key, (stored.revision, Some(stored.body))))
                .collect();
            let mut writes = Vec::new();
            let mut new_versions = Vec::new();
            for key in keys.drain(..) {
                let (revision, old_body) = current.remove(&key).unwrap_or((Revision::ABSENT, None));
                if let Some(body) = modify(&key, revision, old_body) {
                    let write = encode_write(key.clone(), revision, &body);
                    new_versions.push(Stored { key, revision: write.new_revision, body });
                    writes.push(write);
                }
            }
            for (version, is_applied) in
                new_versions.into_iter().zip(self.compare_and_swap(collection, writes).await?)
            {
                if is_applied {
                    written.push(version);
                } else {
                    keys.push(version.key);
                }
            }
            if keys.is_empty() {
                return Ok(written);
            }
        }
        Err(StorageError::WriteConflict {
            collection: collection.name(),
            key: keys.swap_remove(0),
            attempts: MAX_WRITE_ATTEMPTS,
        })
    }

    /// Returns for each write whether it is known to have been applied.
    pub async fn compare_and_swap(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError> {
        if writes.is_empty() {
            return Ok(Vec::new());
        }
        self.get_backend().await?.compare_and_swap(collection, writes).await
    }

    pub async fn delete(&self, collection: Collection, keys: Vec<String>) -> Result<(), StorageError> {
        if keys.is_empty() {
            return Ok(());
        }
        self.get_backend().await?.delete(collection, keys).await
    }

    /// Deletes each document that still has the given revision, and returns whether all were deleted.
    pub async fn delete_if_revision(
        &self,
        collection: Collection,
        versions: Vec<(String, Revision)>,
    ) -> Result<bool, StorageError> {
        if versions.is_empty() {
            return Ok(true);
        }
        self.get_backend().await?.delete_if_revision(collection, versions).await
    }
}
