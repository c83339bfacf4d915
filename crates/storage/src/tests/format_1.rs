//! The migration from format 1, and the use of a format 1 store without it.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, future::join_all};
use tidemill_core::{HOUR, SeriesKind};
use tokio::time::{sleep, timeout};

use super::{
    fixture::*,
    raw_rows::{connect, convert_to_format_1, modify_heads},
    test_backend::Fault,
};
use crate::{
    backend::{Backend, Collection, DocumentQuery, Projection},
    error::StorageError,
    migration::{MIGRATIONS, Migration},
    storage::Storage,
    validation::validate_document,
};

/// Returns a store with a block, a bucket and a journal entry. No operation has used the result yet.
async fn create_format_1_store() -> Fixture {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1, 2])).await;
    fixture.append(EVENTS, &build_events([1])).await;
    fixture.compact_all().await.unwrap();
    fixture.append(STREAM, &build_points([3])).await;
    convert_to_format_1(fixture.path());
    fixture.open_again(MIGRATIONS)
}

async fn assert_migrated(fixture: &Fixture) {
    assert_eq!(fixture.read_times(STREAM).await, [1, 2, 3]);
    assert_eq!(fixture.read_bucket_starts(EVENTS).await, [[1]]);
    for collection in Collection::primary() {
        let query = DocumentQuery::for_prefix("");
        for document in fixture.storage.database.find_raw(collection, query, Projection::Full).await.unwrap()
        {
            assert_eq!(document.get_i32("format").unwrap(), 2, "{collection:?}");
            validate_document(collection, &document).unwrap();
        }
    }
}

/// Reads a document's format without migrating the store.
fn read_format(directory: &Path, collection: Collection, key_pattern: &str) -> i32 {
    let sql = format!("SELECT head FROM {} WHERE key LIKE ?", collection.name());
    let head = connect(directory, collection).query_row(&sql, [key_pattern], |row| row.get(0)).unwrap();
    bson::RawDocumentBuf::from_bytes(head).unwrap().get_i32("format").unwrap()
}

/// The migration to format 2, which fails once it has run this number of batches.
struct FailAfter(AtomicUsize);

#[async_trait]
impl Migration for FailAfter {
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError> {
        // The batch is applied, but its cursor is not stored.
        let next_cursor = MIGRATIONS[0].run_batch(backend, cursor).await?;
        if self.0.fetch_sub(1, Ordering::Relaxed) == 1 {
            return Err(StorageError::Unavailable {
                store: "test store".into(),
                cause: "injected fault".into(),
            });
        }
        Ok(next_cursor)
    }
}

#[tokio::test(start_paused = true)]
async fn migration_that_is_interrupted_at_any_batch_completes_later() {
    static MIGRATION: FailAfter = FailAfter(AtomicUsize::new(0));
    static FAILING_MIGRATIONS: [&dyn Migration; 1] = [&MIGRATION];
    for batch_count in 1.. {
        let fixture = create_format_1_store().await;
        MIGRATION.0.store(batch_count, Ordering::Relaxed);
        let result = fixture.open_again(&FAILING_MIGRATIONS).storage.catalog().get_policy().await;
        assert_eq!(read_format(fixture.path(), Collection::Metadata, "catalogue_generation"), 2);
        assert_migrated(&fixture).await;
        if result.is_ok() {
            assert!(batch_count > 6, "only {batch_count} batches");
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn services_that_start_together_all_see_checksums() {
    let fixture = create_format_1_store().await;
    let services = [(); 4].map(|()| fixture.open_again(MIGRATIONS));
    join_all(services.iter().map(assert_migrated)).await;
}

#[tokio::test(start_paused = true)]
async fn migration_outlasts_its_caller_and_is_reported_by_the_readiness_check() {
    let fixture = create_format_1_store().await;
    fixture.inject_fault(Collection::Blocks, Fault::RunBeforeWrite(sleep(Duration::from_secs(60)).boxed()));
    timeout(Duration::from_secs(5), fixture.storage.leases().try_acquire("job", HOUR)).await.unwrap_err();
    let error = fixture.storage.diagnostics().check_readable().await.unwrap_err();
    assert_eq!(error.to_string(), "cannot use test store: it is being migrated to format version 2");
    assert_eq!(read_format(fixture.path(), Collection::Blocks, "%"), 1);
    sleep(Duration::from_secs(120)).await;
    assert_eq!(read_format(fixture.path(), Collection::Blocks, "%"), 2);
}

#[tokio::test(start_paused = true)]
async fn slow_migration_does_not_recreate_a_deleted_document() {
    let fixture = create_format_1_store().await;
    let journal = Collection::Journal(SeriesKind::Stream);
    let other_process = fixture.open_again(MIGRATIONS);
    let migrate_and_compact = async move { other_process.compact_all().await.unwrap() };
    fixture.inject_fault(journal, Fault::RunBeforeWrite(migrate_and_compact.boxed()));
    assert_eq!(fixture.read_documents(journal).await, []);
    assert_migrated(&fixture).await;
}

#[tokio::test(start_paused = true)]
async fn block_that_contradicts_its_header_gets_no_checksum_and_does_not_stop_the_migration() {
    let fixture = create_format_1_store().await;
    modify_heads(fixture.path(), Collection::Blocks, |head| drop(head.insert("max", 20.0)));
    connect(fixture.path(), Collection::Journal(SeriesKind::Stream))
        .execute_batch("UPDATE stream_journal SET data = x'ff'")
        .unwrap();
    assert_eq!(fixture.read_bucket_starts(EVENTS).await, [[1]]);
    for collection in [Collection::Blocks, Collection::Journal(SeriesKind::Stream)] {
        let document = fixture.read_documents(collection).await.remove(0);
        assert!(document.contains_key("_damage") && !document.contains_key("checksum"), "{document}");
    }
}

#[tokio::test(start_paused = true)]
async fn zeroed_page_does_not_stop_the_migration() {
    const PAGE_BYTES: usize = 4096;
    let fixture = create_format_1_store().await;
    let connection = connect(fixture.path(), Collection::Blocks);
    connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    let sql = "SELECT rootpage FROM sqlite_schema WHERE name = 'blocks'";
    let page_number: u32 = connection.query_row(sql, [], |row| row.get(0)).unwrap();
    let file = fs::File::options().write(true).open(fixture.path().join("streams.sqlite")).unwrap();
    file.write_all_at(&[0; PAGE_BYTES], u64::from(page_number - 1) * PAGE_BYTES as u64).unwrap();
    assert_eq!(fixture.open_again(MIGRATIONS).read_bucket_starts(EVENTS).await, [[1]]);
    assert_eq!(read_format(fixture.path(), Collection::Buckets, "%"), 2);
}

#[tokio::test(start_paused = true)]
async fn corrupt_version_document_is_replaced() {
    let fixture = create_format_1_store().await;
    assert_migrated(&fixture).await;
    modify_heads(fixture.path(), Collection::Metadata, |head| {
        if head.contains_key("version") {
            head.insert("version", 3);
        }
    });
    assert_migrated(&fixture.open_again(MIGRATIONS)).await;
}

#[tokio::test(start_paused = true)]
async fn format_1_backup_is_restored_with_checksums_and_left_unchanged() {
    let backup = tempfile::TempDir::new().unwrap();
    let target = Fixture::new();
    let storage = Storage::open_sqlite(backup.path(), target.clock.clone()).unwrap();
    create_format_1_store().await.storage.backup().copy_to(&storage.backup(), drop).await.unwrap();
    drop(storage);
    convert_to_format_1(backup.path());
    let read_files = || {
        ["catalogue", "streams", "events"]
            .map(|name| fs::read(backup.path().join(format!("{name}.sqlite"))).unwrap())
    };
    let original_files = read_files();

    let storage = Storage::open_sqlite_read_only(backup.path(), target.clock.clone()).unwrap();
    storage.backup().copy_to(&target.storage.backup(), drop).await.unwrap();
    drop(storage);
    assert_migrated(&target).await;
    assert!(read_files() == original_files, "the backup was modified");
}
