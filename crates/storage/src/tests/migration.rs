use std::{assert_matches, collections::HashMap};

use async_trait::async_trait;
use bson::doc;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tidemill_runtime::Clock;

use super::{fixture::*, test_backend::Fault};
use crate::{
    backend::{Backend, Collection, DocumentQuery, Projection},
    document::{Stored, encode_write},
    error::StorageError,
    migration::Migration,
    storage::Storage,
};

const RECORD_COUNT: usize = 5;

/// Lists the versions to which the record has been converted.
#[derive(Clone, Default, Serialize, Deserialize)]
struct TestRecord {
    versions: Vec<i32>,
}

/// Converts one alert record per batch to the given version.
struct ConvertTo(i32);

#[async_trait]
impl Migration for ConvertTo {
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError> {
        let query =
            DocumentQuery::PrefixAfter { prefix: String::new(), after_key: cursor.to_owned(), max_bytes: 1 };
        let Some(document) = backend.find(Collection::Alerts, query, Projection::Full).await?.pop() else {
            return Ok(None);
        };
        let Stored { key, revision, mut body } = Stored::<TestRecord>::decode(&document)?;
        if body.versions.contains(&self.0) {
            return Ok(Some(key));
        }
        body.versions.push(self.0);
        let results = backend
            .compare_and_swap(Collection::Alerts, vec![encode_write(key.clone(), revision, &body)])
            .await?;
        Ok(Some(if results[0] { key } else { cursor.to_owned() }))
    }
}

/// Fails at the batch that has the given cursor, and otherwise behaves as the migration to version 2.
struct FailAt(&'static str);

#[async_trait]
impl Migration for FailAt {
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError> {
        if cursor == self.0 {
            return Err(StorageError::corrupt(cursor, "injected fault"));
        }
        ConvertTo(2).run_batch(backend, cursor).await
    }
}

async fn create_version_1_store() -> Fixture {
    let fixture = Fixture::new().open_again(&[]);
    let records: HashMap<_, _> =
        (0..RECORD_COUNT).map(|index| (index.to_string(), TestRecord::default())).collect();
    fixture.storage.alert_state().put_records(&records).await.unwrap();
    fixture
}

async fn read_versions(fixture: &Fixture) -> Result<Vec<Vec<i32>>, StorageError> {
    let records =
        fixture.storage.alert_state().list_records::<TestRecord>("0".into().."9".into(), 100).await?;
    Ok(records.into_iter().map(|(_, record)| record.versions).collect())
}

#[tokio::test(start_paused = true)]
async fn version_1_store_gets_no_version_document() {
    let fixture = create_version_1_store().await;
    assert_eq!(fixture.read_documents(Collection::Metadata).await, []);
}

#[tokio::test(start_paused = true)]
async fn migrations_run_in_order_before_the_first_read() {
    let fixture = create_version_1_store().await.open_again(&[&ConvertTo(2), &ConvertTo(3)]);
    assert_eq!(read_versions(&fixture).await.unwrap(), [[2, 3]; RECORD_COUNT]);
    let mut document = fixture.read_documents(Collection::Metadata).await.remove(0);
    document.remove("revision");
    document.remove("checksum");
    assert_eq!(document, doc! { "_id": "format_version", "format": 2, "version": 3, "cursor": null });
}

#[tokio::test(start_paused = true)]
async fn interrupted_migration_resumes_at_its_cursor() {
    let fixture = create_version_1_store().await;
    read_versions(&fixture.open_again(&[&FailAt("2")])).await.unwrap_err();
    // The second build would fail if it started at the first batch.
    assert_eq!(read_versions(&fixture.open_again(&[&FailAt("")])).await.unwrap(), [[2]; RECORD_COUNT]);
}

#[tokio::test(start_paused = true)]
async fn migration_is_retried_by_the_next_operation() {
    let fixture = create_version_1_store().await.open_again(&[&ConvertTo(2)]);
    fixture.inject_fault(Collection::Alerts, Fault::FailOnce);
    assert!(read_versions(&fixture).await.unwrap_err().is_unavailable());
    assert_eq!(read_versions(&fixture).await.unwrap(), [[2]; RECORD_COUNT]);
}

#[tokio::test(start_paused = true)]
async fn services_that_start_together_all_see_the_migrated_store() {
    let fixture = create_version_1_store().await;
    let services = [(); 4].map(|()| fixture.open_again(&[&ConvertTo(2), &ConvertTo(3)]));
    for versions in futures_util::future::join_all(services.iter().map(read_versions)).await {
        assert_eq!(versions.unwrap(), [[2, 3]; RECORD_COUNT]);
    }
}

#[tokio::test(start_paused = true)]
async fn older_build_refuses_a_store_once_its_migration_has_begun() {
    let fixture = create_version_1_store().await;
    read_versions(&fixture.open_again(&[&FailAt("")])).await.unwrap_err();
    let older_build = fixture.open_again(&[]);
    let error = read_versions(&older_build).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "test store has format version 2, but this build supports up to 1; upgrade tidemill"
    );
    let result = older_build.storage.alert_state().delete_records(vec!["0".to_owned()]).await;
    assert_matches!(result, Err(StorageError::UnsupportedVersion { .. }));
}

#[test]
fn sqlite_file_with_a_newer_schema_is_refused() {
    let directory = TempDir::new().unwrap();
    let connection = rusqlite::Connection::open(directory.path().join("streams.sqlite")).unwrap();
    connection.execute_batch("PRAGMA user_version = 3").unwrap();
    let result = Storage::open_sqlite(directory.path(), Clock::simulated(START_TIME)).map(drop);
    assert_matches!(result, Err(StorageError::UnsupportedVersion { found: 3, supported: 2, .. }));
}
