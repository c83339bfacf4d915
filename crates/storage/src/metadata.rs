//! Store-wide metadata: the catalog generation, the store ID, the policy and the incomplete copy marker.

use std::sync::Arc;

use bson::Binary;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use tidemill_core::Timestamp;
use tidemill_policy::Policy;
use tidemill_runtime::lock_mutex;

use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::Database,
    document::to_binary,
    error::StorageError,
};

pub(crate) const GENERATION_KEY: &str = "catalogue_generation";
pub(crate) const STORE_ID_KEY: &str = "store_id";
/// Exists from before the first document is copied into a store until after the last.
pub(crate) const INCOMPLETE_COPY_KEY: &str = "unfinished_copy";
const POLICY_KEY: &str = "policy";

#[derive(Serialize, Deserialize)]
struct TokenDocument {
    #[serde(rename = "value")]
    value: i64,
}

#[derive(Serialize, Deserialize)]
struct PolicyDocument {
    #[serde(rename = "data")]
    json: Binary,
    /// When the file that the policy came from was last modified.
    #[serde(rename = "modified", default, skip_serializing_if = "Option::is_none")]
    modified_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
struct MarkerDocument {}

/// Returns the random number stored under `key`, and generates it on first use.
async fn get_or_create_token(database: &Database, key: &str) -> Result<i64, StorageError> {
    let mut value = 0;
    let create_if_absent = |_: &str, stored: Option<TokenDocument>| {
        value = stored.as_ref().map_or_else(rand::random, |token| token.value);
        stored.is_none().then_some(TokenDocument { value })
    };
    database.update(Collection::Metadata, vec![key.to_owned()], create_if_absent).await?;
    Ok(value)
}

pub(crate) async fn get_catalog_generation(database: &Database) -> Result<i64, StorageError> {
    get_or_create_token(database, GENERATION_KEY).await
}

/// Changes the catalog generation. After this returns, no writer acknowledges a batch on the basis of
/// a catalog entry that it read earlier.
pub(crate) async fn invalidate_catalog_caches(database: &Database) -> Result<(), StorageError> {
    let regenerate = |_: &str, _| Some(TokenDocument { value: rand::random() });
    database.update(Collection::Metadata, vec![GENERATION_KEY.to_owned()], regenerate).await.map(drop)
}

pub(crate) async fn get_store_id(database: &Database) -> Result<String, StorageError> {
    let token = get_or_create_token(database, STORE_ID_KEY).await?;
    // A file-level copy of an embedded store has the same token, but another inode.
    let inode = database.directory().map_or(0, |directory| directory.inode);
    Ok(format!("{:016x}", token.cast_unsigned() ^ inode))
}

pub(crate) async fn get_policy(database: &Database) -> Result<Arc<Policy>, StorageError> {
    let query = DocumentQuery::for_key(POLICY_KEY);
    let Some(header) =
        database.find::<IgnoredAny>(Collection::Metadata, query, Projection::Header).await?.pop()
    else {
        return Ok(Arc::default());
    };
    if let Some((revision, policy)) = &*lock_mutex(database.policy_cache())
        && *revision == header.revision
    {
        return Ok(Arc::clone(policy));
    }
    let query = DocumentQuery::for_key(POLICY_KEY);
    let Some(stored) =
        database.find::<PolicyDocument>(Collection::Metadata, query, Projection::Full).await?.pop()
    else {
        return Err(StorageError::DocumentDeleted {
            collection: Collection::Metadata.name(),
            key: header.key,
        });
    };
    let policy: Arc<Policy> = serde_json::from_slice(&stored.body.json.bytes)
        .map_err(|error| StorageError::corrupt(POLICY_KEY, error))?;
    *lock_mutex(database.policy_cache()) = Some((stored.revision, Arc::clone(&policy)));
    Ok(policy)
}

pub(crate) async fn get_policy_modification_time(
    database: &Database,
) -> Result<Option<Timestamp>, StorageError> {
    let query = DocumentQuery::for_key(POLICY_KEY);
    let mut documents =
        database.find::<PolicyDocument>(Collection::Metadata, query, Projection::Full).await?;
    Ok(documents.pop().and_then(|stored| stored.body.modified_at))
}

pub(crate) async fn publish_policy(
    database: &Database,
    policy: &Policy,
    modified_at: Option<Timestamp>,
) -> Result<(), StorageError> {
    let json = serde_json::to_vec(policy).expect("a policy is plain data");
    let replace = |_: &str, _| Some(PolicyDocument { json: to_binary(json.clone()), modified_at });
    database.update(Collection::Metadata, vec![POLICY_KEY.to_owned()], replace).await?;
    invalidate_catalog_caches(database).await
}

/// Fails with [`StorageError::IncompleteCopy`] if a copy into the store was started and not finished.
pub(crate) async fn check_complete(database: &Database) -> Result<(), StorageError> {
    let query = DocumentQuery::for_key(INCOMPLETE_COPY_KEY);
    let markers = database.find_raw(Collection::Metadata, query, Projection::Header).await?;
    if markers.is_empty() { Ok(()) } else { Err(StorageError::IncompleteCopy(database.name().to_owned())) }
}

/// After this returns, no writer acknowledges a batch, so a later copy may replace the store's contents.
pub(crate) async fn set_incomplete_copy_marker(database: &Database) -> Result<(), StorageError> {
    database
        .update(Collection::Metadata, vec![INCOMPLETE_COPY_KEY.to_owned()], |_, _| Some(MarkerDocument {}))
        .await?;
    invalidate_catalog_caches(database).await
}

pub(crate) async fn clear_incomplete_copy_marker(database: &Database) -> Result<(), StorageError> {
    invalidate_catalog_caches(database).await?;
    database.delete(Collection::Metadata, vec![INCOMPLETE_COPY_KEY.to_owned()]).await
}
