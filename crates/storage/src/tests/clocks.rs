use std::time::Duration;

use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, Timestamp, VALID_TIME_RANGE};
use tidemill_runtime::Clock;
use tokio::time::advance;

use super::fixture::*;
use crate::storage::Storage;

const YEAR: DurationMs = 366 * DAY;

async fn delete_stream(fixture: &Fixture, name: &str) {
    fixture.storage.mutator().delete_ranges(&[(parse_name(name), VALID_TIME_RANGE)].into()).await.unwrap();
}

async fn append_accepted_at(fixture: &Fixture, accepted_at: Timestamp, time_ms: i64) {
    append_with(&mut fixture.storage.appender(), STREAM, accepted_at, &build_points([time_ms]))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn deletion_by_a_wrong_clock_covers_exactly_the_earlier_batches() {
    for error in [-YEAR, -HOUR, -20 * SECOND, 20 * SECOND, HOUR, YEAR] {
        let fixture = Fixture::new();
        fixture.storage.clock().advance(false).await.unwrap();
        fixture.append(STREAM, &build_points([1])).await;
        advance(Duration::from_mins(1)).await;
        fixture.clock.step(error);
        fixture.append(STREAM, &build_points([2])).await;
        delete_stream(&fixture, STREAM).await;
        fixture.clock.step(-error);

        advance(Duration::from_secs(10)).await;
        append_accepted_at(&fixture, START_TIME + MINUTE - SECOND, 3).await;
        append_accepted_at(&fixture, START_TIME + MINUTE + SECOND, 4).await;
        assert_eq!(fixture.read_times(STREAM).await, [4], "error {error}");

        // The wrong time does not apply again once it is reached.
        fixture
            .storage
            .mutator()
            .redate_future_tombstones(&[fixture.get_series(STREAM).await])
            .await
            .unwrap();
        advance(Duration::from_hours(2)).await;
        append_accepted_at(&fixture, START_TIME + MINUTE + 2 * SECOND, 5).await;
        fixture.compact_all().await.unwrap();
        assert_eq!(fixture.read_times(STREAM).await, [4, 5], "error {error}");

        fixture.append(STREAM, &build_points([6])).await;
        delete_stream(&fixture, STREAM).await;
        advance(Duration::from_secs(1)).await;
        fixture.append(STREAM, &build_points([7])).await;
        assert_eq!(fixture.read_times(STREAM).await, [7], "error {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_covers_what_was_written_or_renamed_while_the_clock_was_ahead() {
    const TARGET: &str = "site/other/temperature";
    let fixture = Fixture::new();
    fixture.storage.clock().advance(false).await.unwrap();
    fixture.clock.step(YEAR);
    fixture.append(STREAM, &build_points([1])).await;
    fixture.storage.mutator().rename_series(&parse_name(STREAM), &parse_name(TARGET)).await.unwrap();
    fixture.clock.step(-YEAR);
    advance(Duration::from_secs(1)).await;
    fixture.append(STREAM, &build_points([2])).await;
    fixture
        .storage
        .block_compactor()
        .compact_partition(&fixture.get_series(STREAM).await.partitions[0])
        .await
        .unwrap();
    assert_eq!([fixture.read_times(TARGET).await, fixture.read_times(STREAM).await], [[1], [2]]);

    delete_stream(&fixture, TARGET).await;
    advance(Duration::from_secs(1)).await;
    fixture.append(TARGET, &build_points([3])).await;
    assert_eq!(fixture.read_times(TARGET).await, [3]);
}

#[tokio::test(start_paused = true)]
async fn writers_on_several_hosts_count_elapsed_time_once() {
    let directory = tempfile::tempdir().unwrap();
    let clocks = [0, 10 * YEAR, 10 * YEAR].map(|error| {
        Storage::open_sqlite(directory.path(), Clock::simulated(START_TIME + error)).unwrap().clock()
    });
    for minute in 0..5 {
        for clock in &clocks {
            assert_eq!(clock.advance(false).await.unwrap().retention_time(), START_TIME + minute * MINUTE);
        }
        advance(Duration::from_mins(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn downtime_counts_at_once_within_a_boot_and_after_a_delay_across_boots() {
    let directory = tempfile::tempdir().unwrap();
    let open_clock = |clock: &Clock| Storage::open_sqlite(directory.path(), clock.clone()).unwrap().clock();
    let first_boot = Clock::simulated(START_TIME);
    open_clock(&first_boot).advance(false).await.unwrap();
    advance(Duration::from_hours(24)).await;
    assert_eq!(open_clock(&first_boot).advance(false).await.unwrap().retention_time(), START_TIME + DAY);

    let clock = open_clock(&Clock::simulated(START_TIME + 2 * DAY));
    let reading = clock.advance(false).await.unwrap();
    assert_eq!((reading.retention_time(), reading.get_time_before_step()), (START_TIME + DAY, None));
    advance(Duration::from_hours(24)).await;
    assert_eq!(clock.advance(false).await.unwrap().retention_time(), START_TIME + 3 * DAY);
}
