//! The documents that hold kept rejects, and the handle that adds, lists and replaces them.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use bson::{Binary, RawDocumentBuf};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_core::{Timestamp, reject::KeptReject};

use super::eviction::{
    EVICTION_INTERVAL_BYTES, EVICTION_TARGET_BYTES, Evictions, MAX_KEPT_BYTES, build_sender_path,
    select_evicted,
};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::Database,
    document::{Stored, to_binary},
    error::StorageError,
    rejection::{Rejection, record_rejections, remove_rejections},
};

const EVICTIONS_KEY: &str = "evicted_rejects";
/// A document is closed once it has this size.
const TARGET_DOCUMENT_BYTES: usize = 256 << 10;
/// Each document counts as at least this much, which bounds their number.
const MIN_DOCUMENT_BYTES: usize = 1 << 10;

#[derive(Clone, Serialize, Deserialize)]
struct RejectsDocument {
    #[serde(rename = "sender")]
    sender_path: Vec<String>,
    #[serde(rename = "time")]
    written_at: Timestamp,
    #[serde(rename = "count")]
    count: i64,
    /// The size that counts towards the bound.
    #[serde(rename = "size")]
    size: i64,
    /// Absent from a projection.
    #[serde(rename = "data", default)]
    data: Option<Binary>,
}

impl RejectsDocument {
    fn hash_data(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.data.as_ref().map(|data| &data.bytes).hash(&mut hasher);
        hasher.finish()
    }

    fn new(sender_path: Vec<String>, written_at: Timestamp, rejects: &[KeptReject]) -> RejectsDocument {
        let bytes = KeptReject::encode_list(rejects);
        let size = (bytes.len() + sender_path.iter().map(String::len).sum::<usize>()).max(MIN_DOCUMENT_BYTES);
        let data = Some(to_binary(bytes));
        RejectsDocument { sender_path, written_at, count: rejects.len() as i64, size: size as i64, data }
    }
}

/// Some rejects of one sender and one batch, in order of arrival.
#[derive(Debug, Clone)]
pub struct KeptDocument {
    pub rejects: Vec<KeptReject>,
    key: String,
    /// Identifies the stored content. The revision would not do, because a retransmission changes only that.
    data_hash: u64,
    sender_path: Vec<String>,
    written_at: Timestamp,
}

impl KeptDocument {
    pub fn key(&self) -> &str {
        &self.key
    }
}

/// Adds, lists and replaces kept rejects. A writer should keep one instance, because it counts what it adds.
pub struct KeptRejects {
    database: Database,
    /// The bytes added since the bound was last enforced.
    added_bytes: u64,
}

impl KeptRejects {
    pub(crate) fn new(database: &Database) -> KeptRejects {
        // The first addition enforces the bound, or a writer that restarts often never would.
        KeptRejects { database: database.clone(), added_bytes: EVICTION_INTERVAL_BYTES }
    }

    /// Durably stores the rejects of each `(batch ID, rejects)` pair. A retransmitted batch adds nothing.
    /// Returns the number of rejects that were evicted.
    pub async fn add_rejects(
        &mut self,
        batches: Vec<(String, Vec<KeptReject>)>,
    ) -> Result<u64, StorageError> {
        let now = self.database.now();
        let mut documents = BTreeMap::new();
        for (batch_id, rejects) in batches {
            let mut counts_by_hash: BTreeMap<u64, u32> = BTreeMap::new();
            for (sender_path, rejects) in split_into_documents(rejects) {
                let mut hasher = DefaultHasher::new();
                rejects.iter().for_each(|reject| reject.hash_input(&mut hasher));
                let hash = hasher.finish();
                let count = counts_by_hash.entry(hash).or_default();
                *count += 1;
                documents.insert(
                    format!("{batch_id}#{hash:016x}#{count}"),
                    RejectsDocument::new(sender_path, now, &rejects),
                );
            }
        }
        if documents.is_empty() {
            return Ok(0);
        }
        self.added_bytes += documents.values().map(|document| document.size as u64).sum::<u64>();
        // An existing document is written again, because it may be visible but not yet synced.
        let insert =
            |key: &str, stored: Option<RejectsDocument>| stored.or_else(|| documents.get(key).cloned());
        self.database.update(Collection::KeptRejects, documents.keys().cloned().collect(), insert).await?;
        if self.added_bytes < EVICTION_INTERVAL_BYTES {
            return Ok(0);
        }
        let evicted_count = self.enforce_bound(now).await?;
        self.added_bytes = 0;
        Ok(evicted_count)
    }

    /// Counts before it deletes, so that a crash can overstate the loss but not hide it.
    async fn enforce_bound(&self, now: Timestamp) -> Result<u64, StorageError> {
        let mut headers = self.read_documents(Projection::WithoutData).await?;
        // A document from the future was written under a wrong clock, and must not outlast the newer ones.
        headers.sort_by_key(|header| (header.body.written_at <= now, header.body.written_at));
        let sizes = Vec::from_iter(
            headers.iter().map(|header| (&header.body.sender_path[..], header.body.size as u64)),
        );
        let evicted = Vec::from_iter(
            select_evicted(&sizes, EVICTION_TARGET_BYTES).into_iter().map(|index| &headers[index]),
        );
        if evicted.is_empty() {
            return Ok(0);
        }
        let count: i64 = evicted.iter().map(|header| header.body.count).sum();
        let byte_count: i64 = evicted.iter().map(|header| header.body.size).sum();
        let add_to_total = |_: &str, stored: Option<Evictions>| {
            let total = stored.unwrap_or_default();
            Some(Evictions {
                count: total.count + count,
                byte_count: total.byte_count + byte_count,
                time: Some(now),
            })
        };
        match self.database.update(Collection::Metadata, vec![EVICTIONS_KEY.to_owned()], add_to_total).await {
            // A damaged total must not stop ingest. The rejections below still count the loss.
            Err(error) if !error.is_undecodable() => return Err(error),
            _ => {}
        }
        let rejections = Vec::from_iter(evicted.iter().map(|header| describe_eviction(&header.body, now)));
        record_rejections(&self.database, &rejections).await?;
        let keys = evicted.iter().map(|header| header.key.clone()).collect();
        self.database.delete(Collection::KeptRejects, keys).await?;
        Ok(count as u64)
    }

    pub async fn get_evictions(&self) -> Result<Evictions, StorageError> {
        let query = DocumentQuery::for_key(EVICTIONS_KEY);
        let mut documents = self.database.find(Collection::Metadata, query, Projection::Full).await?;
        Ok(documents.pop().map(|stored| stored.body).unwrap_or_default())
    }

    /// Returns all documents, ordered by the arrival of their first reject.
    pub async fn list_documents(&self) -> Result<Vec<KeptDocument>, StorageError> {
        let mut documents = Vec::new();
        for Stored { key, body, .. } in self.read_documents(Projection::Full).await? {
            let data_hash = body.hash_data();
            let bytes = body.data.map(|data| data.bytes).unwrap_or_default();
            let rejects =
                KeptReject::decode_list(&bytes).map_err(|error| StorageError::corrupt(&key, error))?;
            documents.push(KeptDocument {
                rejects,
                key,
                data_hash,
                sender_path: body.sender_path,
                written_at: body.written_at,
            });
        }
        documents.sort_by_key(|document| document.rejects.first().map(|reject| reject.received_at));
        Ok(documents)
    }

    /// Writes the changed `rejects` of `documents`, and deletes a document that has none left. Returns those that
    /// were written. A document that another process changed or evicted since it was read is left as it is.
    pub async fn replace_documents(
        &self,
        mut documents: Vec<KeptDocument>,
    ) -> Result<Vec<KeptDocument>, StorageError> {
        let emptied = documents.extract_if(.., |document| document.rejects.is_empty());
        let emptied = BTreeMap::from_iter(emptied.map(|document| (document.key.clone(), document)));
        let query = DocumentQuery::Keys(emptied.keys().cloned().collect());
        let mut stored_documents =
            self.database.find::<RejectsDocument>(Collection::KeptRejects, query, Projection::Full).await?;
        stored_documents.retain(|stored| stored.body.hash_data() == emptied[&stored.key].data_hash);
        let versions = stored_documents.into_iter().map(|stored| (stored.key, stored.revision)).collect();
        self.database.delete_if_revision(Collection::KeptRejects, versions).await?;

        let keys = documents.iter().map(|document| document.key.clone()).collect();
        let mut current_by_key =
            BTreeMap::from_iter(documents.into_iter().map(|document| (document.key.clone(), document)));
        let replace = |key: &str, stored: Option<RejectsDocument>| {
            let document = &current_by_key[key];
            let replacement =
                RejectsDocument::new(document.sender_path.clone(), document.written_at, &document.rejects);
            // A write whose outcome was unknown is repeated, and may then find its own result.
            [document.data_hash, replacement.hash_data()]
                .contains(&stored?.hash_data())
                .then_some(replacement)
        };
        let written = self.database.update(Collection::KeptRejects, keys, replace).await?;
        let to_document = |stored: Stored<RejectsDocument>| {
            Some(KeptDocument { data_hash: stored.body.hash_data(), ..current_by_key.remove(&stored.key)? })
        };
        Ok(written.into_iter().filter_map(to_document).collect())
    }

    /// Removes the counted rejections of the causes that only `resolved` has, and `remaining` has not.
    pub async fn remove_resolved_rejections(
        &self,
        resolved: &[KeptReject],
        remaining: &[KeptReject],
    ) -> Result<(), StorageError> {
        remove_rejections(&self.database, resolved, remaining).await
    }

    async fn read_documents(
        &self,
        projection: Projection,
    ) -> Result<Vec<Stored<RejectsDocument>>, StorageError> {
        let query = DocumentQuery::for_prefix("");
        Ok(decode_intact(self.database.find_raw(Collection::KeptRejects, query, projection).await?))
    }
}

/// Skips a damaged document, which must stop neither ingest nor a retry of the others. `tidemill check` reports it.
fn decode_intact<T: DeserializeOwned>(documents: Vec<RawDocumentBuf>) -> Vec<Stored<T>> {
    documents.into_iter().filter_map(|document| Stored::decode(&document).ok()).collect()
}

/// Returns the sender path and the rejects of each document.
fn split_into_documents(rejects: Vec<KeptReject>) -> Vec<(Vec<String>, Vec<KeptReject>)> {
    let mut documents = Vec::new();
    let mut open_documents: BTreeMap<Vec<String>, (usize, Vec<KeptReject>)> = BTreeMap::new();
    for reject in rejects {
        let sender_path = build_sender_path(&reject);
        let (byte_count, members) = open_documents.entry(sender_path.clone()).or_default();
        *byte_count += KeptReject::encode_list(std::slice::from_ref(&reject)).len();
        members.push(reject);
        if *byte_count >= TARGET_DOCUMENT_BYTES {
            documents.extend(open_documents.remove_entry(&sender_path));
        }
    }
    documents
        .into_iter()
        .chain(open_documents)
        .map(|(sender_path, (_, members))| (sender_path, members))
        .collect()
}

fn describe_eviction(document: &RejectsDocument, now: Timestamp) -> Rejection {
    Rejection {
        topic: document.sender_path.get(1..).unwrap_or_default().join("/"),
        reason: format!(
            "the oldest rejects of this sender were evicted and cannot be retried, because only {} MiB are kept",
            MAX_KEPT_BYTES >> 20
        ),
        count: document.count,
        time: now,
        ..Rejection::default()
    }
}
