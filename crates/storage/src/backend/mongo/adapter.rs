//! Implements the backend trait for MongoDB.

use async_trait::async_trait;
use bson::RawDocumentBuf;

use super::connection::MongoBackend;
use crate::{
    backend::{
        collection::Collection,
        interface::{Backend, ConditionalWrite, DiskUsage, DocumentQuery, Probe, Projection, Revision},
    },
    error::StorageError,
};

#[async_trait]
impl Backend for MongoBackend {
    async fn find(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        self.run_query(collection, query, projection).await
    }

    async fn insert(
        &self,
        collection: Collection,
        documents: Vec<RawDocumentBuf>,
    ) -> Result<bool, StorageError> {
        self.insert_verified(collection, documents).await
    }

    async fn compare_and_swap(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError> {
        self.replace_verified(collection, writes).await
    }

    async fn patch(
        &self,
        collection: Collection,
        patches: Vec<ConditionalWrite>,
    ) -> Result<bool, StorageError> {
        self.patch_verified(collection, patches).await
    }

    async fn delete(&self, collection: Collection, keys: Vec<String>) -> Result<(), StorageError> {
        self.delete_keys(collection, &keys).await
    }

    async fn delete_if_revision(
        &self,
        collection: Collection,
        versions: Vec<(String, Revision)>,
    ) -> Result<bool, StorageError> {
        self.delete_versions(collection, &versions).await
    }

    async fn wait_for_response(&self, _: Probe, _: &[Collection]) {
        self.wait_for_ping().await;
    }

    async fn get_disk_usage(&self) -> Result<DiskUsage, StorageError> {
        self.read_disk_usage().await
    }
}
