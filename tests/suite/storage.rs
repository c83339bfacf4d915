//! The storage contract, which MongoDB and the embedded store both implement.

use std::collections::BTreeSet;

use bson::{Document, doc};
use tempfile::TempDir;
use tidemill_core::{
    DurationMs, Event, HOUR, MINUTE, PackedColumns, Point, Record, SECOND, SeriesKind, SeriesName,
    SeriesNameRef, SeriesPattern, Timestamp, VALID_TIME_RANGE, block::MAX_POINTS,
};
use tidemill_storage::{
    PartitionId, Rejection, SourceBatch, Storage, StorageError,
    test_util::{PreparedBlockWrite, apply_block_writes},
    to_bson_time,
};
use tidemill_tests::{Database, RUNTIME, Topology};

use crate::support::{
    data::{build_closed_event, parse_series_name},
    storage_fixture::{StorageFixture, compact_partition, run_with_storage},
};

on_both_stores!(
    registration_partitions_a_large_source_and_is_idempotent,
    first_registration_fixes_kind_and_unit,
    block_write_requires_the_revision_that_was_read,
    concurrent_compactions_neither_lose_nor_duplicate_records,
    block_size_stays_bounded_when_the_sample_rate_rises,
    rejections_are_counted_and_limited_to_the_newest_thousand,
    only_one_concurrent_writer_acquires_a_partition_lease,
);

const EVENT_DURATION: DurationMs = 5207;

fn build_points(times_ms: impl IntoIterator<Item = i64>) -> Vec<Point> {
    times_ms
        .into_iter()
        .filter_map(|epoch_ms| Point::sample(Timestamp::from_millis(epoch_ms), (epoch_ms % 97) as f64, 0))
        .collect()
}

fn build_closed_events(starts_ms: impl IntoIterator<Item = i64>) -> Vec<Event> {
    starts_ms
        .into_iter()
        .map(|epoch_ms| build_closed_event(Timestamp::from_millis(epoch_ms), EVENT_DURATION))
        .collect()
}

/// Registers `names` through a new appender, whose cache is empty. Returns the partitions that gained a series.
async fn register_series<R: Record>(
    storage: &Storage,
    source: &str,
    names: &[String],
    unit: &str,
) -> BTreeSet<PartitionId> {
    let mut columns = PackedColumns::<R>::with_batch_capacity(0);
    for name in names {
        columns.push(SeriesNameRef::new(name).unwrap(), unit, None, &[]);
    }
    let batch = SourceBatch { source, accepted_at: Timestamp::UNIX_EPOCH, columns: &columns };
    storage.appender().append(&[batch]).await.unwrap().partitions_with_new_series
}

/// The names contain non-ASCII characters, and `$` and `.`, which are special in MongoDB.
fn build_room_names(room_count: usize) -> Vec<String> {
    (0..room_count).map(|room| format!("hôtel/$房{room}/t.1")).collect()
}

async fn read_sample_times(fixture: &StorageFixture, series: &SeriesName) -> Vec<Timestamp> {
    let mut cursor = fixture.open_series::<Point>(series).await.read_samples(VALID_TIME_RANGE).await.unwrap();
    let mut times = Vec::new();
    while let Some(chunk) = cursor.next_samples().await.unwrap() {
        times.extend(chunk.into_iter().map(|(time, _)| time));
    }
    times
}

fn registration_partitions_a_large_source_and_is_idempotent(topology: Topology) {
    run_with_storage(topology, async |StorageFixture { storage, .. }| {
        let names = build_room_names(250);
        let list_series =
            async |pattern| storage.catalog().list_series(&SeriesPattern::new(pattern)).await.unwrap();

        assert_eq!(register_series::<Point>(storage, "a/first", &names, "°C").await.len(), 3);
        let registered_series = list_series("hôtel").await;
        assert_eq!(registered_series.len(), 250);

        assert_eq!(register_series::<Point>(storage, "a/first", &names, "°C").await.len(), 0);
        assert_eq!(storage.block_compactor().list_partitions().await.unwrap().len(), 3);
        assert_eq!(list_series("hôtel").await, registered_series);
        assert_eq!(list_series("hôtel/$房24*").await.len(), 11);
    });
}

fn first_registration_fixes_kind_and_unit(topology: Topology) {
    run_with_storage(topology, async |StorageFixture { storage, .. }| {
        let names = build_room_names(1);
        register_series::<Point>(storage, "a/first", &names, "°C").await;
        register_series::<Point>(storage, "a/wrong", &names, "°F").await;
        register_series::<Event>(storage, "a/wrong", &names, "°C").await;
        register_series::<Point>(storage, "a/second", &names, "°C").await;

        let metadata = storage.catalog().get_series(&parse_series_name(&names[0])).await.unwrap().unwrap();
        assert_eq!((metadata.kind, metadata.unit.as_str()), (SeriesKind::Stream, "°C"));
        assert_eq!(
            Vec::from_iter(metadata.partitions.iter().map(PartitionId::source)),
            ["a/first", "a/second"]
        );
    });
}

fn block_write_requires_the_revision_that_was_read(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let storage = &fixture.storage;
        let series = parse_series_name("a/b/c");
        fixture.append::<Point>("a/s", &series, &[]).await;
        let metadata = fixture.get_metadata(&series).await;
        let prepare_create =
            |last_time| PreparedBlockWrite::create_block(&metadata, &build_points(0..=last_time));
        assert_eq!(apply_block_writes(storage, vec![prepare_create(1)]).await.unwrap(), [true]);

        let block = fixture.list_blocks(&series).await.remove(0);
        let prepare_replace = async |last_time| {
            let points = build_points(0..=last_time);
            PreparedBlockWrite::replace_block(storage, &metadata, &block, &points).await.unwrap()
        };
        let writes = vec![prepare_create(2), prepare_replace(3).await, prepare_replace(4).await];
        assert_eq!(apply_block_writes(storage, writes).await.unwrap(), [false, true, false]);

        let mut scan = fixture.open_snapshot::<Point>(&series).await.scan(VALID_TIME_RANGE).await.unwrap();
        let mut stored_points = Vec::new();
        while let Some(item) = scan.next_item(|_| false).await.unwrap() {
            stored_points.extend_from_slice(item.known_points());
        }
        assert_eq!(stored_points, build_points(0..=3));
    });
}

/// Four sources write the same two series. Each reads its own samples back, and compacts its own and other
/// sources' partitions as if every lease had expired.
fn concurrent_compactions_neither_lose_nor_duplicate_records(topology: Topology) {
    const SOURCE_COUNT: i64 = 4;
    const ROUND_COUNT: i64 = 30;
    const BATCH_SIZE: i64 = 7;
    const BUCKET_SIZE: u16 = 10;
    const STREAM_SERIES: &str = "a/b/stream";
    const EVENT_SERIES: &str = "a/b/switch";

    async fn run_source(fixture: StorageFixture, source_index: i64) {
        let [stream_series, event_series] = [STREAM_SERIES, EVENT_SERIES].map(parse_series_name);
        let source = format!("a/s{source_index}");
        let block_compactor = fixture.storage.block_compactor();
        let bucket_compactor = fixture.storage.bucket_compactor(BUCKET_SIZE);
        for round in 0..ROUND_COUNT {
            let ticks = round * BATCH_SIZE..(round + 1) * BATCH_SIZE;
            let times = Vec::from_iter(ticks.map(|tick| tick * SOURCE_COUNT + source_index));
            let own_partition = fixture.append(&source, &stream_series, &build_points(times.clone())).await;
            fixture.append(&source, &event_series, &build_closed_events(times)).await;

            let visible_times = read_sample_times(&fixture, &stream_series).await;
            let own_count =
                visible_times.iter().filter(|time| time.as_millis() % SOURCE_COUNT == source_index).count();
            assert_eq!(own_count as i64, (round + 1) * BATCH_SIZE, "samples of {source} in round {round}");

            let partitions = bucket_compactor.list_partitions().await.unwrap();
            for partition in [&partitions[round as usize % partitions.len()].0, &own_partition] {
                compact_partition(&block_compactor, partition).await;
                compact_partition(&bucket_compactor, partition).await;
            }
        }
    }

    run_with_storage(topology, async |fixture| {
        let tasks =
            Vec::from_iter((0..SOURCE_COUNT).map(|index| tokio::spawn(run_source(fixture.clone(), index))));
        for task in tasks {
            task.await.unwrap();
        }
        let expected_times =
            Vec::from_iter((0..ROUND_COUNT * BATCH_SIZE * SOURCE_COUNT).map(Timestamp::from_millis));
        assert_eq!(read_sample_times(fixture, &parse_series_name(STREAM_SERIES)).await, expected_times);
        let buckets = fixture.read_buckets(&parse_series_name(EVENT_SERIES)).await;
        assert!(buckets.iter().all(|bucket| bucket.events.len() == usize::from(BUCKET_SIZE)));
        let mut starts =
            Vec::from_iter(buckets.iter().flat_map(|bucket| &bucket.events).map(|event| event.start));
        starts.sort_unstable();
        assert_eq!(starts, expected_times);
    });
}

fn block_size_stays_bounded_when_the_sample_rate_rises(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let series = parse_series_name("a/b/c");
        let sparse_points = build_points((0..100).map(|hour| hour * HOUR));
        let dense_points = build_points((0..200_000).map(|second| second * SECOND));
        for points in [&sparse_points, &dense_points, &dense_points] {
            let partition = fixture.append("a/s", &series, points).await;
            compact_partition(&fixture.storage.block_compactor(), &partition).await;
        }
        let block_sizes =
            Vec::from_iter(fixture.list_blocks(&series).await.iter().map(|block| block.bounds.point_count));
        assert!(block_sizes.iter().all(|size| *size <= MAX_POINTS), "{block_sizes:?}");
        assert!(block_sizes.iter().sum::<usize>() <= 200_100, "{block_sizes:?}");
        // 56 of the 100 sparse points are duplicates of dense ones.
        assert_eq!(read_sample_times(fixture, &series).await.len(), 200_000 + 44);
    });
}

fn rejections_are_counted_and_limited_to_the_newest_thousand(topology: Topology) {
    run_with_storage(topology, async |StorageFixture { storage, .. }| {
        let build_rejection = |series_index: i64, epoch_ms| Rejection {
            topic: "t".into(),
            series: series_index.to_string(),
            reason: "é".repeat(999),
            payload: String::new(),
            count: 2,
            time: Timestamp::from_millis(epoch_ms),
        };
        let mut appender = storage.appender();
        for indexes in [0..600, 600..1200] {
            let rejections = Vec::from_iter(indexes.map(|index| build_rejection(index, index)));
            appender.record_rejections(&rejections).await.unwrap();
        }
        appender.record_rejections(&[build_rejection(700, 5000), build_rejection(700, 5000)]).await.unwrap();

        let rejections = storage.diagnostics().list_rejections().await.unwrap();
        assert_eq!(rejections.len(), 1000);
        assert_eq!((rejections[0].series.as_str(), rejections[0].count), ("700", 6));
        assert_eq!(rejections[999].time, Timestamp::from_millis(200));
    });
}

fn only_one_concurrent_writer_acquires_a_partition_lease(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let partition = fixture.append("a/s", &parse_series_name("a/b/c"), &build_points([1])).await;
        let compactor = fixture.storage.block_compactor();
        let acquire_lease =
            async || compactor.try_acquire_partition(&partition, HOUR, |_| true).await.unwrap();
        let leases: [_; 3] = tokio::join!(acquire_lease(), acquire_lease(), acquire_lease()).into();
        assert_eq!(leases.iter().flatten().count(), 1);
    });
}

#[test]
fn mongodb_bucket_has_plain_fields_and_a_newer_format_blocks_compaction() {
    let directory = TempDir::new().unwrap();
    let database = Database::start(Topology::SharedMongod, directory.path());
    let fixture = StorageFixture::open(&database);
    let buckets = database.open_mongodb().collection::<Document>("buckets");
    RUNTIME.block_on(async {
        let series = parse_series_name("office/hallway/motion");
        let compactor = fixture.storage.bucket_compactor(100);
        let events = build_closed_events((0..101).map(|minute| minute * MINUTE));
        let partition = fixture.append("a/s", &series, &events).await;
        compact_partition(&compactor, &partition).await;
        assert_eq!(buckets.count_documents(doc! { "values": { "$size": 100 } }).await.unwrap(), 1);

        let (start, end) = (
            to_bson_time(Timestamp::from_millis(6_000_000)),
            to_bson_time(Timestamp::from_millis(6_005_207)),
        );
        let values = [doc! { "start": start, "end": end, "length": 5.207, "state": "closed" }];
        let second_bucket =
            doc! { "type": "motion", "sequence": 1, "start": start, "end": end, "values": values.as_slice() };
        let update = buckets.update_many(second_bucket, doc! { "$set": { "format": 99 } }).await.unwrap();
        assert_eq!(update.matched_count, 1);

        fixture.append("a/s", &series, &build_closed_events([7_000_000])).await;
        std::assert_matches!(
            compactor.compact_partition(&partition).await,
            Err(StorageError::UnsupportedVersion { found: 99, .. })
        );
        assert!(compactor.has_journal_entries(&partition).await.unwrap());
    });
}
