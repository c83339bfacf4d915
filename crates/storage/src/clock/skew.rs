//! The stored skews of the sources whose clocks differ from the writers'.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Timestamp};

use super::handle::StoreClock;
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    document::Stored,
    error::StorageError,
};

const KEY_PREFIX: &str = "skew/";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceSkew {
    /// The source's clock minus the writer's.
    #[serde(rename = "offset_ms")]
    pub offset: DurationMs,
    /// When the writer first measured `offset`, by its own clock.
    #[serde(rename = "since")]
    pub since: Timestamp,
}

impl StoreClock {
    /// Returns the skews by `<site>/<source>`. A damaged one is omitted, and measured again by the writers.
    pub async fn list_source_skews(&self) -> Result<HashMap<String, SourceSkew>, StorageError> {
        let query = DocumentQuery::for_prefix(KEY_PREFIX);
        let documents = self.database.find_raw(Collection::Metadata, query, Projection::Full).await?;
        let skews = documents.iter().filter_map(|document| Stored::<SourceSkew>::decode(document).ok());
        Ok(skews.map(|mut stored| (stored.key.split_off(KEY_PREFIX.len()), stored.body)).collect())
    }

    /// Stores the skew of each source, or removes it if it is `None`.
    pub async fn store_source_skews(
        &self,
        skews: &HashMap<String, Option<SourceSkew>>,
    ) -> Result<(), StorageError> {
        let list_keys = |is_stored: bool| {
            let sources = skews.iter().filter(|(_, skew)| skew.is_some() == is_stored);
            Vec::from_iter(sources.map(|(source, _)| format!("{KEY_PREFIX}{source}")))
        };
        self.database.delete(Collection::Metadata, list_keys(false)).await?;
        let replace = |key: &str, _| skews[&key[KEY_PREFIX.len()..]];
        match self.database.update(Collection::Metadata, list_keys(true), replace).await {
            // The caller's next attempt then succeeds.
            Err(StorageError::Corrupt { key, .. }) => {
                self.database.delete(Collection::Metadata, vec![key]).await
            }
            result => result.map(drop),
        }
    }
}
