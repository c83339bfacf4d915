use std::time::Duration;

use tidemill_core::{DAY, MINUTE, SECOND, Timestamp};
use tidemill_runtime::Clock;
use tokio::time::{advance, sleep};

use super::fixture::*;
use crate::storage::Storage;

#[tokio::test(start_paused = true)]
async fn lease_is_exclusive_until_it_is_released_or_expires() {
    let fixture = Fixture::new();
    let leases = fixture.storage.leases();
    let try_acquire = || leases.try_acquire("job", MINUTE);
    let results: [_; 3] = tokio::join!(try_acquire(), try_acquire(), try_acquire()).into();
    let mut acquired: Vec<_> = results.into_iter().filter_map(Result::unwrap).collect();
    assert_eq!(acquired.len(), 1);
    assert!(leases.release(acquired.remove(0)).await.unwrap());

    assert!(try_acquire().await.unwrap().is_some());
    advance(Duration::from_millis(59_999)).await;
    assert!(try_acquire().await.unwrap().is_none());
    advance(Duration::from_millis(1)).await;
    assert!(try_acquire().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn former_owner_cannot_release_a_lease() {
    let fixture = Fixture::new();
    let leases = fixture.storage.leases();
    let expired_lease = leases.try_acquire("job", MINUTE).await.unwrap().unwrap();
    advance(Duration::from_mins(1)).await;
    let preempted_lease = leases.try_acquire("job", MINUTE).await.unwrap().unwrap();
    let current_lease = leases.force_acquire("job", MINUTE).await.unwrap();
    assert!(!leases.release(expired_lease).await.unwrap());
    assert!(!leases.release(preempted_lease).await.unwrap());
    assert!(leases.try_acquire("job", MINUTE).await.unwrap().is_none());
    assert!(leases.release(current_lease).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn lease_of_another_host_expires_after_its_duration_whatever_the_clocks_say() {
    for offset in [-400 * DAY, -MINUTE, MINUTE, 400 * DAY] {
        let directory = tempfile::tempdir().unwrap();
        let [holder, contender] = [offset, 0].map(|offset| {
            Storage::open_sqlite(directory.path(), Clock::simulated(START_TIME + offset)).unwrap().leases()
        });
        holder.try_acquire("job", MINUTE).await.unwrap().unwrap();
        assert!(contender.try_acquire("job", MINUTE).await.unwrap().is_none(), "offset {offset}");
        advance(Duration::from_mins(1)).await;
        assert!(contender.try_acquire("job", MINUTE).await.unwrap().is_some(), "offset {offset}");
    }
}

#[tokio::test(start_paused = true)]
async fn single_owner_is_not_locked_out_by_its_own_lease() {
    let fixture = Fixture::new();
    let [leases, other_leases] = [(); 2].map(|()| fixture.storage.leases().with_single_owner());
    leases.try_acquire("job", MINUTE).await.unwrap().unwrap();
    assert!(other_leases.try_acquire("job", MINUTE).await.unwrap().is_none());
    assert!(leases.try_acquire("job", MINUTE).await.unwrap().is_some());
    assert!(!other_leases.release_by_name("job").await.unwrap());
    assert!(leases.release_by_name("job").await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn lease_is_renewed_during_long_work_which_ends_once_the_lease_is_lost() {
    let fixture = Fixture::new();
    let leases = fixture.storage.leases();
    let lease = leases.try_acquire("job", MINUTE).await.unwrap().unwrap();
    let long_work = async {
        sleep(Duration::from_secs(200)).await;
        leases.try_acquire("job", MINUTE).await.unwrap().is_some()
    };
    assert_eq!(leases.run_while_held(&lease, long_work).await, Some(false));

    leases.force_acquire("job", MINUTE).await.unwrap();
    assert_eq!(leases.run_while_held(&lease, sleep(Duration::from_secs(20))).await, None);
}

#[tokio::test(start_paused = true)]
async fn work_does_not_resume_after_a_suspension_that_outlasts_the_lease() {
    let fixture = Fixture::new();
    let leases = fixture.storage.leases();
    let lease = leases.try_acquire("job", MINUTE).await.unwrap().unwrap();
    assert_eq!(leases.run_while_held(&lease, advance(Duration::from_mins(2))).await, None);
}

#[tokio::test(start_paused = true)]
async fn late_release_of_a_partition_records_progress_and_keeps_the_new_lease() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    let compactor = fixture.storage.block_compactor();
    let get_state = async || compactor.list_partitions().await.unwrap()[0].1;
    let partition = &fixture.get_series(STREAM).await.partitions[0];
    assert!(compactor.try_acquire_partition(partition, SECOND, |_| false).await.unwrap().is_none());
    let expired_lease = compactor.try_acquire_partition(partition, SECOND, |_| true).await.unwrap().unwrap();
    let stats = compactor.compact_partition(partition).await.unwrap();
    advance(Duration::from_mins(1)).await;
    let current_lease = compactor.try_acquire_partition(partition, SECOND, |_| true).await.unwrap().unwrap();

    compactor.release_partition(expired_lease, START_TIME + 1, &stats).await.unwrap();
    let state = get_state().await;
    assert_eq!(state.expires_at, START_TIME + MINUTE + SECOND);
    assert_eq!(state.last_compacted_at, START_TIME + 1);
    let write_times = fixture.storage.diagnostics().get_last_write_times(|_| true).await.unwrap();
    assert_eq!(write_times, [(SOURCE.to_owned(), Some(START_TIME))].into());

    compactor.release_partition(current_lease, START_TIME + MINUTE, &stats).await.unwrap();
    assert_eq!(get_state().await.expires_at, Timestamp::UNIX_EPOCH);
}
