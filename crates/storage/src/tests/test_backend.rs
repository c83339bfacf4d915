//! A SQLite backend that injects faults, and that also stores the collections of the views.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use bson::RawDocumentBuf;
use futures_util::future::BoxFuture;
use tidemill_policy::ViewKind;
use tidemill_runtime::lock_mutex;

use crate::{
    backend::{
        Backend, Collection, ConditionalWrite, DiskUsage, DocumentQuery, Projection, Revision,
        sqlite::{Access, SqliteBackend},
    },
    error::StorageError,
};

pub enum Fault {
    /// Every conditional write reports a conflict.
    AlwaysConflict,
    /// The next write fails without effect.
    FailOnce,
    /// The future runs just before the next write, as a concurrent process could.
    RunBeforeWrite(BoxFuture<'static, ()>),
}

pub type FaultSlot = Arc<Mutex<Option<(Collection, Fault)>>>;

pub struct TestBackend {
    primary: SqliteBackend,
    /// Holds each collection of the views in the table of some other collection.
    view_tables: SqliteBackend,
    fault: FaultSlot,
}

impl TestBackend {
    pub fn open(directory: &Path, fault: FaultSlot) -> TestBackend {
        let view_directory = directory.join("views");
        std::fs::create_dir_all(&view_directory).unwrap();
        TestBackend {
            primary: SqliteBackend::open(directory, Access::ReadWrite).unwrap(),
            view_tables: SqliteBackend::open(&view_directory, Access::ReadWrite).unwrap(),
            fault,
        }
    }

    fn select_table(&self, collection: Collection) -> (&SqliteBackend, Collection) {
        let table = match collection {
            Collection::Invalidations => Collection::Alerts,
            Collection::AppliedViewSettings => Collection::Metadata,
            Collection::View(ViewKind::Hours) => Collection::Blocks,
            Collection::View(ViewKind::Bins) => Collection::Rollups,
            Collection::View(ViewKind::Fleet) => Collection::Buckets,
            Collection::View(ViewKind::Changes) => Collection::Series,
            _ => return (&self.primary, collection),
        };
        (&self.view_tables, table)
    }

    /// Triggers the fault for `collection`, if any. Returns whether the write must report a conflict.
    async fn trigger_fault(&self, collection: Collection) -> Result<bool, StorageError> {
        let fault = lock_mutex(&self.fault).take_if(|(target, _)| *target == collection);
        match fault {
            None => {}
            Some((_, Fault::RunBeforeWrite(future))) => future.await,
            Some((_, Fault::FailOnce)) => {
                return Err(StorageError::Unavailable {
                    store: "test store".into(),
                    cause: "injected fault".into(),
                });
            }
            Some((_, Fault::AlwaysConflict)) => {
                *lock_mutex(&self.fault) = Some((collection, Fault::AlwaysConflict));
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[async_trait]
impl Backend for TestBackend {
    async fn find(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        let (backend, table) = self.select_table(collection);
        backend.find(table, query, projection).await
    }

    async fn insert(
        &self,
        collection: Collection,
        documents: Vec<RawDocumentBuf>,
    ) -> Result<bool, StorageError> {
        let (backend, table) = self.select_table(collection);
        Ok(!self.trigger_fault(collection).await? && backend.insert(table, documents).await?)
    }

    async fn compare_and_swap(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError> {
        if self.trigger_fault(collection).await? {
            return Ok(vec![false; writes.len()]);
        }
        let (backend, table) = self.select_table(collection);
        backend.compare_and_swap(table, writes).await
    }

    async fn patch(
        &self,
        collection: Collection,
        patches: Vec<ConditionalWrite>,
    ) -> Result<bool, StorageError> {
        // SQLite cannot apply the paths of a view's patch.
        let (backend, table) = self.select_table(collection);
        Ok(collection.has_checksums()
            && !self.trigger_fault(collection).await?
            && backend.patch(table, patches).await?)
    }

    async fn delete(&self, collection: Collection, keys: Vec<String>) -> Result<(), StorageError> {
        self.trigger_fault(collection).await?;
        let (backend, table) = self.select_table(collection);
        backend.delete(table, keys).await
    }

    async fn delete_if_revision(
        &self,
        collection: Collection,
        versions: Vec<(String, Revision)>,
    ) -> Result<bool, StorageError> {
        let (backend, table) = self.select_table(collection);
        Ok(!self.trigger_fault(collection).await? && backend.delete_if_revision(table, versions).await?)
    }

    async fn get_disk_usage(&self) -> Result<DiskUsage, StorageError> {
        self.primary.get_disk_usage().await
    }
}
