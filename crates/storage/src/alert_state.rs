//! The persistent state of alerts and scheduled reports.

use std::{collections::HashMap, ops::Range};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::Database,
    error::StorageError,
};

/// An ordered key-value store whose record types belong to the alert evaluator. The last write wins, so
/// only the holder of the evaluator's lease should write.
#[derive(Clone)]
pub struct AlertStateStore {
    database: Database,
}

impl AlertStateStore {
    pub(crate) fn new(database: &Database) -> AlertStateStore {
        AlertStateStore { database: database.clone() }
    }

    /// Returns the first `limit` records within `keys`, in key order.
    pub async fn list_records<T: DeserializeOwned>(
        &self,
        keys: Range<String>,
        limit: u32,
    ) -> Result<Vec<(String, T)>, StorageError> {
        let query = DocumentQuery::KeyRange { from: keys.start, to: keys.end, limit };
        let documents = self.database.find(Collection::Alerts, query, Projection::Full).await?;
        Ok(documents.into_iter().map(|stored| (stored.key, stored.body)).collect())
    }

    pub async fn put_records<T: Clone + Serialize + DeserializeOwned>(
        &self,
        records: &HashMap<String, T>,
    ) -> Result<(), StorageError> {
        let keys = records.keys().cloned().collect();
        self.database.update(Collection::Alerts, keys, |key, _| records.get(key).cloned()).await.map(drop)
    }

    pub async fn delete_records(&self, keys: Vec<String>) -> Result<(), StorageError> {
        self.database.delete(Collection::Alerts, keys).await
    }
}
