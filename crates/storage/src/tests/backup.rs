use std::assert_matches;

use futures_util::FutureExt;
use tempfile::TempDir;
use tidemill_core::{TimeRange, Timestamp};
use tidemill_runtime::Clock;

use super::{fixture::*, test_backend::Fault};
use crate::{backend::Collection, error::StorageError, storage::Storage};

#[tokio::test(start_paused = true)]
async fn copy_has_the_same_records_and_another_store_id() {
    let source = Fixture::new();
    let target = Fixture::new();
    let source_id = source.storage.diagnostics().get_store_id().await.unwrap();
    source.append(STREAM, &build_points([1])).await;
    source.compact_all().await.unwrap();
    source.append(STREAM, &build_points([2])).await;
    source.storage.backup().copy_to(&target.storage.backup(), drop).await.unwrap();
    target.storage.backup().check_complete().await.unwrap();
    assert_eq!(target.read_times(STREAM).await, [1, 2]);
    assert_ne!(target.storage.diagnostics().get_store_id().await.unwrap(), source_id);
}

#[tokio::test(start_paused = true)]
async fn mutation_during_a_copy_leaves_a_target_that_refuses_appends() {
    let source = Fixture::new();
    let target = Fixture::new();
    source.append(STREAM, &build_points([1])).await;
    let mutator = source.storage.mutator();
    let delete_range = async move {
        mutator.delete_ranges(&[(parse_name(STREAM), TimeRange::from_millis(0, 5))].into()).await.unwrap();
    };
    target.inject_fault(Collection::Series, Fault::RunBeforeWrite(delete_range.boxed()));
    let result = source.storage.backup().copy_to(&target.storage.backup(), drop).await;
    assert_matches!(result, Err(StorageError::StaleCatalogEntry { expected_epoch: 0, actual_epoch: 1, .. }));
    let result =
        append_with(&mut target.storage.appender(), STREAM, Timestamp::UNIX_EPOCH, &build_points([2])).await;
    assert_matches!(result, Err(StorageError::IncompleteCopy(_)));

    source.storage.backup().copy_to(&target.storage.backup(), drop).await.unwrap();
    assert!(target.read_times(STREAM).await.is_empty());
}

#[test]
fn embedded_store_is_locked_while_it_moves_and_refused_afterwards() {
    let directory = TempDir::new().unwrap();
    let open_shared = || Storage::open_sqlite(directory.path(), Clock::simulated(START_TIME)).map(drop);
    let source = Storage::open_sqlite_exclusive(directory.path(), Clock::simulated(START_TIME)).unwrap();
    assert!(open_shared().unwrap_err().is_unavailable());
    source.backup().mark_as_moved(&Fixture::new().storage.backup()).unwrap();
    drop(source);
    assert_matches!(open_shared(), Err(StorageError::Moved { target, .. }) if target == "test store");
}
