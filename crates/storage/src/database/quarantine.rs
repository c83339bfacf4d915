//! The collection `quarantine`, which keeps the bytes of each damaged document that was removed.

use bson::{Binary, DateTime, RawDocument};
use serde::{Deserialize, Serialize};
use tidemill_core::{SeriesName, TimeRange, Timestamp};
use tracing::warn;

use crate::{
    backend::{Backend, Collection, DocumentQuery, Projection, Revision, field},
    bson_time::to_bson_time,
    document::{encode_write, to_binary},
    error::StorageError,
};

/// Leaves room for the other fields within MongoDB's limit of 16 MB per document.
const MAX_DATA_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct QuarantineDocument {
    #[serde(rename = "collection")]
    collection: String,
    #[serde(rename = "cause")]
    pub cause: String,
    #[serde(rename = "time")]
    pub time: DateTime,
    /// A copy of the losses, from which a damaged catalog entry regains them.
    #[serde(rename = "affected")]
    pub affected_series: Vec<SeriesName>,
    #[serde(rename = "range")]
    pub range: Option<TimeRange>,
    /// The BSON of the damaged document. `None` only if the projection omits it.
    #[serde(rename = "data")]
    data: Option<Binary>,
}

/// A document that has failed verification.
pub(crate) struct DamagedDocument {
    pub collection: Collection,
    pub document: bson::RawDocumentBuf,
    pub cause: String,
}

impl DamagedDocument {
    /// Returns `error` unless it says that `document` is corrupt.
    pub fn from_error(
        collection: Collection,
        document: &RawDocument,
        error: StorageError,
    ) -> Result<Self, StorageError> {
        match error {
            StorageError::Corrupt { cause, .. } => {
                Ok(DamagedDocument { collection, document: document.to_owned(), cause })
            }
            error => Err(error),
        }
    }

    pub fn key(&self) -> &str {
        self.document.get_str(field::ID).unwrap_or_default()
    }

    pub fn revision(&self) -> Option<Revision> {
        self.document.get_i64(field::REVISION).ok().map(Revision)
    }

    /// Stores a copy, once for each version of the document.
    pub async fn copy_to_quarantine(
        &self,
        backend: &dyn Backend,
        affected_series: Vec<SeriesName>,
        range: Option<TimeRange>,
        now: Timestamp,
    ) -> Result<(), StorageError> {
        let collection = self.collection.name();
        let bytes = self.document.as_bytes();
        let series_count = affected_series.len();
        let body = QuarantineDocument {
            collection: collection.to_owned(),
            cause: self.cause.clone(),
            time: to_bson_time(now),
            affected_series,
            range,
            data: Some(to_binary(bytes[..bytes.len().min(MAX_DATA_BYTES)].to_vec())),
        };
        let key = format!("{collection}#{}#{}", self.key(), self.revision().unwrap_or(Revision::ABSENT).0);
        backend
            .compare_and_swap(Collection::Quarantine, vec![encode_write(key, Revision::ABSENT, &body)])
            .await?;
        warn!(
            "quarantined the corrupt document {:?} of {collection} ({}); {series_count} series lost readings",
            self.key(),
            self.cause
        );
        Ok(())
    }

    /// Deletes the document, unless another process has replaced it. Returns whether it did.
    pub async fn delete(&self, backend: &dyn Backend) -> Result<bool, StorageError> {
        let key = self.key().to_owned();
        match self.revision() {
            Some(revision) => backend.delete_if_revision(self.collection, vec![(key, revision)]).await,
            None => {
                let query = DocumentQuery::for_key(&key);
                let exists = !backend.find(self.collection, query, Projection::Header).await?.is_empty();
                backend.delete(self.collection, vec![key]).await.map(|()| exists)
            }
        }
    }

    /// Quarantines a document that holds no readings.
    pub async fn discard(&self, backend: &dyn Backend, now: Timestamp) -> Result<(), StorageError> {
        self.copy_to_quarantine(backend, Vec::new(), None, now).await?;
        if matches!(self.collection, Collection::Invalidations | Collection::View(_)) {
            // Without their applied settings, a stream-writer backfills all views.
            let collection = Collection::AppliedViewSettings;
            let settings =
                backend.find(collection, DocumentQuery::for_prefix(""), Projection::Header).await?;
            let keys = settings.iter().filter_map(|document| document.get_str(field::ID).ok());
            backend.delete(collection, keys.map(str::to_owned).collect()).await?;
        }
        self.delete(backend).await.map(drop)
    }
}
