//! The backend trait: durable, conditional writes of BSON documents, and a fixed set of queries.

use async_trait::async_trait;
use bson::RawDocumentBuf;
use tidemill_core::{TimeRange, Timestamp};

use super::collection::Collection;
use crate::error::StorageError;

/// The largest `limit` that both backends accept.
pub(crate) const UNLIMITED: u32 = i32::MAX as u32;

/// Identifies one version of a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Revision(pub i64);

impl Revision {
    /// The expected revision of a document that does not exist yet.
    pub const ABSENT: Revision = Revision(0);

    /// Advances by a random step. A version that was read and then lost in a database crash therefore
    /// shares its revision with no later version, which its reader could otherwise overwrite.
    pub fn next(self) -> Revision {
        Revision(self.0.wrapping_add(rand::random_range(1..1 << 24)))
    }
}

/// Returns a key that sorts after every key that starts with `prefix`.
pub(crate) fn prefix_upper_bound(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}

#[derive(Debug, Clone)]
pub(crate) enum DocumentQuery {
    /// The documents with these keys, in any order.
    Keys(Vec<String>),
    /// The documents whose key starts with `prefix`, in key order, until `max_bytes` have been read.
    Prefix { prefix: String, max_bytes: usize },
    /// As `Prefix`, but only keys greater than `after_key`.
    PrefixAfter { prefix: String, after_key: String, max_bytes: usize },
    /// The first `limit` documents with a key in `from..to`. The bounds have the same shard key, or none.
    KeyRange { from: String, to: String, limit: u32 },
    /// The documents in any of several key ranges, in any order.
    KeyRanges { ranges: Vec<(String, String)>, limit: u32 },
    /// The document with the greatest key that starts with `prefix`.
    Last { prefix: String },
    /// The documents with `end >= range.from` and `start < range.to`, ordered by `end`. A document that
    /// grows during the query may be returned twice.
    Overlapping { series: String, range: TimeRange, limit: u32 },
    /// As `Overlapping` for several series, in any order.
    OverlappingAny { series: Vec<String>, range: TimeRange, limit: u32 },
    /// The documents with `end < time`, by descending `end`.
    EndingBefore { series: String, time: Timestamp, limit: u32 },
    /// The first result of `EndingBefore` for each of several series.
    LastOfEach { series: Vec<String>, time: Timestamp },
}

impl DocumentQuery {
    pub fn for_key(key: &str) -> DocumentQuery {
        DocumentQuery::Keys(vec![key.to_owned()])
    }

    /// Selects every document whose key starts with `prefix`.
    pub fn for_prefix(prefix: &str) -> DocumentQuery {
        DocumentQuery::Prefix { prefix: prefix.to_owned(), max_bytes: usize::MAX }
    }
}

/// The fields that a query must return.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Projection {
    Full,
    WithoutData,
    /// At least `_id`, `format` and `revision`, and the `slot_ms` of an `hours` document. These fields
    /// cannot be verified, so they must not determine a query result.
    Header,
}

/// The kind of operation for which a store must be responsive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    Read,
    Write,
}

/// Sizes in bytes. A field is `None` if the database does not report it.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct DiskUsage {
    #[serde(rename = "used")]
    pub used: Option<u64>,
    /// The free space on the fullest of the database's disks.
    #[serde(rename = "free")]
    pub free: Option<u64>,
}

/// A write that must not replace a version of the document other than `expected_revision`.
pub(crate) struct ConditionalWrite {
    pub key: String,
    pub expected_revision: Revision,
    /// The revision that `document` holds.
    pub new_revision: Revision,
    pub document: RawDocumentBuf,
}

/// Every write is durable when it returns, and is visible to every later read.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    async fn find(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError>;

    /// Inserts documents with new keys, and returns whether all are known to be written. After `false`,
    /// any of them may have been written.
    async fn insert(
        &self,
        collection: Collection,
        documents: Vec<RawDocumentBuf>,
    ) -> Result<bool, StorageError>;

    /// Writes each document unless its key exists with another revision than the expected one. Returns
    /// for each write whether it is known to have been applied.
    async fn compare_and_swap(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError>;

    /// Sets fields in each document that has the expected revision, and returns whether all patches are
    /// known to have been applied. It never creates a document. Only in a view may a field name be a path.
    async fn patch(
        &self,
        collection: Collection,
        patches: Vec<ConditionalWrite>,
    ) -> Result<bool, StorageError>;

    async fn delete(&self, collection: Collection, keys: Vec<String>) -> Result<(), StorageError>;

    /// Deletes each document that still has the given revision, and returns whether all were deleted.
    async fn delete_if_revision(
        &self,
        collection: Collection,
        versions: Vec<(String, Revision)>,
    ) -> Result<bool, StorageError>;

    /// Returns as soon as the store responds, even with an error, to a trivial operation on `collections`.
    /// It does not queue behind this process's queries, and it changes nothing.
    async fn wait_for_response(&self, _probe: Probe, _collections: &[Collection]) {}

    /// Converts files that keep their size after a deletion. The default suits a database that manages its files.
    async fn enable_shrinking(&self) {}

    async fn get_disk_usage(&self) -> Result<DiskUsage, StorageError>;
}
