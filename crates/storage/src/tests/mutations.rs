use std::assert_matches;

use futures_util::FutureExt;
use tidemill_core::{MINUTE, Point, SECOND, SeriesKind, TimeRange, Timestamp, VALID_TIME_RANGE};

use super::{fixture::*, test_backend::Fault};
use crate::{
    backend::Collection, error::StorageError, migration::MIGRATIONS, mutation::RenameError,
    test_util::append_ignoring_mutations,
};

const TARGET: &str = "site/renamed/temperature";

#[tokio::test(start_paused = true)]
async fn tombstone_hides_points_at_once_and_the_purge_removes_them() {
    let fixture = Fixture::new();
    let mutator = fixture.storage.mutator();
    let count_stored_points =
        async || fixture.read_documents(Collection::Blocks).await[0].get_i32("points").unwrap();
    fixture.append(STREAM, &build_points(1..=4)).await;
    fixture.compact_all().await.unwrap();
    mutator.add_tombstones(&[(parse_name(STREAM), TimeRange::from_millis(2, 4))].into()).await.unwrap();
    assert_eq!(fixture.read_times(STREAM).await, [1, 4]);
    assert_eq!(count_stored_points().await, 4);

    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert_eq!(count_stored_points().await, 2);
    assert!(fixture.get_series(STREAM).await.mutations.is_purged());
}

#[tokio::test(start_paused = true)]
async fn redelivery_does_not_restore_deleted_points_but_a_new_batch_does() {
    let fixture = Fixture::new();
    let name = parse_name(STREAM);
    fixture.append(STREAM, &build_points([1, 2])).await;
    fixture.storage.mutator().delete_ranges(&[(name.clone(), VALID_TIME_RANGE)].into()).await.unwrap();
    assert_eq!(fixture.storage.catalog().get_series(&name).await.unwrap(), None);
    fixture.clock.step(SECOND);
    append_ignoring_mutations(&fixture.storage, SOURCE, &name, START_TIME, &build_points([1, 2]))
        .await
        .unwrap();
    fixture.append(STREAM, &build_points([2])).await;
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_times(STREAM).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn full_bucket_stays_closed_after_a_deletion() {
    let fixture = Fixture::new();
    fixture.append(EVENTS, &build_events([10, 20, 30])).await;
    fixture.compact_all().await.unwrap();
    fixture
        .storage
        .mutator()
        .delete_ranges(&[(parse_name(EVENTS), TimeRange::from_millis(20, 21))].into())
        .await
        .unwrap();
    fixture.append(EVENTS, &build_events([40])).await;
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_bucket_starts(EVENTS).await, [vec![10, 30], vec![40]]);
}

#[tokio::test(start_paused = true)]
async fn read_fails_if_its_series_is_mutated_meanwhile() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    let series = fixture.get_series(STREAM).await;
    let mutate_and_scan = |snapshot| async {
        fixture
            .storage
            .mutator()
            .delete_ranges(&[(parse_name(STREAM), TimeRange::from_millis(0, 5))].into())
            .await?;
        scan_times(snapshot).await
    };
    let reader = fixture.storage.reader();
    let result = reader.read_series(series.clone(), mutate_and_scan).await;
    assert_matches!(result, Err(StorageError::StaleCatalogEntry { expected_epoch: 0, actual_epoch: 1, .. }));
    let result = reader.for_each_series(&[&series], 1, scan_times, |_, _| Ok(())).await;
    assert!(result.unwrap_err().is_conflict());
}

#[tokio::test(start_paused = true)]
async fn rename_transfers_stored_journaled_and_late_points() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    fixture.compact_all().await.unwrap();
    fixture.append(STREAM, &build_points([2])).await;
    fixture.storage.mutator().rename_series(&parse_name(STREAM), &parse_name(TARGET)).await.unwrap();
    append_with(&mut fixture.storage.appender(), STREAM, START_TIME, &build_points([3])).await.unwrap();
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_times(TARGET).await, [1, 2, 3]);
    assert!(fixture.read_times(STREAM).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn renamed_block_is_kept_until_its_points_are_in_the_target() {
    let fixture = Fixture::new();
    let mutator = fixture.storage.mutator();
    fixture.append(STREAM, &build_points([1])).await;
    fixture.compact_all().await.unwrap();
    mutator.rename_series(&parse_name(STREAM), &parse_name(TARGET)).await.unwrap();
    fixture.inject_fault(Collection::Journal(SeriesKind::Stream), Fault::FailOnce);
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap_err();
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert_eq!(fixture.read_times(TARGET).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn compaction_follows_a_rename_that_overtakes_it() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    let mutator = fixture.open_again(MIGRATIONS).storage.mutator();
    let rename_and_purge = async move {
        mutator.rename_series(&parse_name(STREAM), &parse_name(TARGET)).await.unwrap();
        mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    };
    fixture.inject_fault(Collection::Blocks, Fault::RunBeforeWrite(rename_and_purge.boxed()));
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_times(TARGET).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn rename_requires_a_source_and_a_compatible_target() {
    let fixture = Fixture::new();
    let mutator = fixture.storage.mutator();
    let [stream, events, target] = [STREAM, EVENTS, TARGET].map(parse_name);
    assert_matches!(mutator.rename_series(&stream, &target).await, Err(RenameError::SeriesNotFound(_)));
    fixture.append(STREAM, &build_points([1])).await;
    fixture.append(EVENTS, &build_events([1])).await;
    assert_matches!(mutator.rename_series(&stream, &events).await, Err(RenameError::Conflict { .. }));
    assert_matches!(mutator.validate_rename(&stream, &target).await, Ok(false));
    fixture.append(TARGET, &build_points([2])).await;
    assert_matches!(mutator.validate_rename(&stream, &target).await, Ok(true));
    mutator.downsample(&[(target.clone(), Timestamp::from_millis(MINUTE))].into()).await.unwrap();
    assert_matches!(mutator.validate_rename(&stream, &target).await, Err(RenameError::Conflict { .. }));
}

#[tokio::test(start_paused = true)]
async fn downsampling_replaces_old_samples_with_rollups_and_rejects_late_ones() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points((0..9).map(|index| index * 20 * SECOND))).await;
    fixture.compact_all().await.unwrap();
    fixture
        .storage
        .mutator()
        .downsample(&[(parse_name(STREAM), Timestamp::from_millis(2 * MINUTE))].into())
        .await
        .unwrap();
    assert_eq!(fixture.read_times(STREAM).await, [120 * SECOND, 140 * SECOND, 160 * SECOND]);
    let (rollups, _) =
        fixture.open_snapshot::<Point>(STREAM).await.read_rollups(VALID_TIME_RANGE).await.unwrap();
    let counts = rollups[0].iter().map(|(start, aggregate)| (start, aggregate.count));
    assert_eq!(Vec::from_iter(counts), [(Timestamp::UNIX_EPOCH, 3), (Timestamp::from_millis(MINUTE), 3)]);

    let outcome = fixture.append(STREAM, &build_points([SECOND, 3 * MINUTE])).await;
    assert_eq!(outcome.rejected_columns[0][0].record_count, 1);
    assert_eq!(outcome.record_count, 1);
}
