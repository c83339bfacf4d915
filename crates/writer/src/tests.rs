//! Tests of the ingester and the scheduler together, on an SQLite store with paused time and no broker.

use std::{sync::Arc, time::Duration};

use tempfile::TempDir;
use tidemill_bus::{CommitGroup, CommitSink};
use tidemill_core::{Column, DAY, HOUR, MINUTE, Point, SECOND, SeriesName, Timestamp, VALID_TIME_RANGE};
use tidemill_runtime::Clock;
use tidemill_service::{ReadinessCheck, Telemetry};
use tidemill_storage::{PartitionId, SeriesSnapshot, Storage};
use tidemill_wire::{Batch, BatchId, ColumnRejection, Source, encode_batch};
use tokio::time::{sleep, timeout};

use crate::{
    backlog::{CompactionBacklog, MAX_URGENT_BYTES, URGENT_PARTITION_BYTES},
    clock_monitor::monitor_clock,
    ingester::Ingester,
    scheduler::{CompactionScheduler, LEASE_DURATION},
};

const START_TIME: Timestamp = Timestamp::from_millis(20_000 * DAY);
const COMPACTION_INTERVAL: Duration = Duration::from_mins(10);
const SERIES: &str = "lab/fridge/temperature";

struct TestWriter {
    storage: Storage,
    ingester: Ingester,
    backlog: Arc<CompactionBacklog>,
    store_check: ReadinessCheck,
    telemetry: Telemetry,
    directory: TempDir,
}

impl TestWriter {
    fn new() -> TestWriter {
        let clock = Clock::simulated(START_TIME);
        let directory = tempfile::tempdir().unwrap();
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        let telemetry = Telemetry::new(clock).for_service("stream-writer");
        let store_check = telemetry.register_readiness_check("store");
        let backlog = Arc::new(CompactionBacklog::default());
        let ingester = Ingester::new(
            storage.appender(),
            storage.kept_rejects(),
            backlog.clone(),
            store_check.clone(),
            &telemetry,
        );
        TestWriter { storage, ingester, backlog, store_check, telemetry, directory }
    }

    fn start_scheduler(&self) {
        let scheduler = CompactionScheduler::new(
            self.storage.block_compactor(),
            Some(COMPACTION_INTERVAL),
            self.backlog.clone(),
            self.store_check.clone(),
            &self.telemetry,
        );
        tokio::spawn(scheduler.run());
    }

    /// Returns the batch's rejections, or `None` if the batch must not be acknowledged.
    async fn ingest(&mut self, unit: &str, times_ms: &[i64]) -> Option<Vec<ColumnRejection>> {
        let points = times_ms
            .iter()
            .map(|&epoch_ms| Point::sample(Timestamp::from_millis(epoch_ms), 1.0, 0).unwrap())
            .collect();
        let column = Column::new(SERIES.parse().unwrap(), unit, points);
        let payload = encode_batch(BatchId { producer_id: 1, sequence: 1 }, Timestamp::UNIX_EPOCH, &[column]);
        let batch = (Source::new("lab", "edge").unwrap(), Batch::<Point>::decode(&payload).unwrap());
        let group = CommitGroup { batches: vec![batch], invalid_messages: Vec::new() };
        self.ingester.store_group(&group).await?.pop()
    }

    /// Ingests one sample at `time_ms`, in a batch with the given header.
    async fn ingest_accepted_at(&mut self, accepted_at: Timestamp, is_replay: bool, time_ms: i64) {
        let point = Point::sample(Timestamp::from_millis(time_ms), 1.0, 0).unwrap();
        let column = Column::new(SERIES.parse().unwrap(), "", vec![point]);
        let payload = encode_batch(BatchId { producer_id: 1, sequence: 1 }, accepted_at, &[column]);
        let batch = (
            Source::new("lab", "edge").unwrap(),
            Batch { is_replay, ..Batch::<Point>::decode(&payload).unwrap() },
        );
        let group = CommitGroup { batches: vec![batch], invalid_messages: Vec::new() };
        self.ingester.store_group(&group).await.unwrap();
    }

    async fn get_skew(&self) -> Option<i64> {
        self.storage.clock().list_source_skews().await.unwrap().get("lab/edge").map(|skew| skew.offset)
    }

    /// Runs `statement` on the database file that contains the stream journal.
    fn execute_sql(&self, statement: &str) {
        let connection = rusqlite::Connection::open(self.directory.path().join("streams.sqlite")).unwrap();
        connection.execute_batch(statement).unwrap();
    }

    async fn open_snapshot(&self) -> SeriesSnapshot<Point> {
        let name: SeriesName = SERIES.parse().unwrap();
        let series = self.storage.catalog().get_series(&name).await.unwrap().unwrap();
        self.storage.reader().open_snapshot(series).await.unwrap()
    }

    /// Returns the times of all samples, both in the journal and in blocks.
    /// Returns epoch milliseconds.
    async fn read_times(&self) -> Vec<i64> {
        let snapshot = self.open_snapshot().await;
        let mut scan = snapshot.scan(VALID_TIME_RANGE).await.unwrap();
        let mut times = Vec::new();
        while let Some(item) = scan.next_item(|_| false).await.unwrap() {
            times.extend(item.known_points().iter().map(|point| point.time.as_millis()));
        }
        times
    }

    async fn count_journal_records(&self) -> usize {
        self.open_snapshot().await.journal_records().len()
    }

    async fn get_partition(&self) -> PartitionId {
        self.open_snapshot().await.series().partitions[0].clone()
    }
}

#[tokio::test(start_paused = true)]
async fn acknowledged_readings_are_readable_from_another_connection() {
    let mut writer = TestWriter::new();
    assert_eq!(writer.ingest("°C", &[1, 2]).await, Some(vec![]));
    writer.storage = Storage::open_sqlite(writer.directory.path(), writer.telemetry.clock()).unwrap();
    assert_eq!(writer.read_times().await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn batch_is_not_acknowledged_while_journal_writes_fail() {
    let mut writer = TestWriter::new();
    writer.ingest("°C", &[1]).await.unwrap();
    writer.execute_sql(
        "CREATE TRIGGER fault BEFORE INSERT ON stream_journal BEGIN SELECT raise(FAIL, 'injected'); END",
    );
    assert_eq!(writer.ingest("°C", &[2]).await, None);
    assert!(writer.store_check.error_message().unwrap().contains("injected"));
    assert_eq!(writer.read_times().await, [1]);

    writer.execute_sql("DROP TRIGGER fault");
    assert_eq!(writer.ingest("°C", &[2]).await, Some(vec![]));
    assert_eq!(writer.store_check.error_message(), None);
    assert_eq!(writer.read_times().await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn duplicate_batch_is_acknowledged_again_and_counted_once() {
    let mut writer = TestWriter::new();
    for _ in 0..2 {
        assert_eq!(writer.ingest("°C", &[1, 2]).await, Some(vec![]));
        assert_eq!(writer.read_times().await, [1, 2]);
    }
    writer.start_scheduler();
    sleep(Duration::from_secs(1)).await;
    assert_eq!(writer.count_journal_records().await, 0);
    assert_eq!(writer.ingest("°C", &[1, 2]).await, Some(vec![]));
    assert_eq!(writer.read_times().await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn rejections_are_stored_and_returned_for_the_ack() {
    let mut writer = TestWriter::new();
    let invalid_time = VALID_TIME_RANGE.to;
    let validation_rejections = writer.ingest("°C", &[1, invalid_time.as_millis()]).await.unwrap();
    let unit_rejections = writer.ingest("K", &[2, 3]).await.unwrap();
    let invalid_message = ("tidemill/v1/stream/lab".to_owned(), "invalid topic".to_owned());
    let group = CommitGroup::<Point> { batches: Vec::new(), invalid_messages: vec![invalid_message] };
    assert_eq!(writer.ingester.store_group(&group).await, Some(vec![]));

    assert_eq!(writer.read_times().await, [1]);
    assert_eq!((validation_rejections.len(), unit_rejections.len()), (1, 1));
    let stored = writer.storage.diagnostics().list_rejections().await.unwrap();
    let mut actual = Vec::from_iter(
        stored
            .iter()
            .map(|rejection| (&*rejection.topic, &*rejection.series, rejection.count, &*rejection.reason)),
    );
    actual.sort();
    assert_eq!(
        actual,
        [
            ("tidemill/v1/stream/lab", "", 1, "invalid topic"),
            ("tidemill/v1/stream/lab/edge", SERIES, 1, &*validation_rejections[0].reason),
            ("tidemill/v1/stream/lab/edge", SERIES, 2, &*unit_rejections[0].reason),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn new_series_is_compacted_immediately_and_later_readings_after_the_interval() {
    let mut writer = TestWriter::new();
    writer.start_scheduler();
    sleep(Duration::from_secs(1)).await;
    writer.ingest("°C", &[1]).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert_eq!(writer.count_journal_records().await, 0);

    writer.ingest("°C", &[2]).await.unwrap();
    sleep(COMPACTION_INTERVAL * 9 / 10).await;
    assert_eq!(writer.count_journal_records().await, 1);
    sleep(COMPACTION_INTERVAL * 3 / 10).await;
    assert_eq!(writer.count_journal_records().await, 0);
    assert_eq!(writer.read_times().await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn large_partition_is_compacted_before_the_interval() {
    let mut writer = TestWriter::new();
    writer.ingest("°C", &[1]).await.unwrap();
    writer.start_scheduler();
    sleep(Duration::from_secs(1)).await;
    writer.ingest("°C", &[2]).await.unwrap();
    writer.backlog.record_append(vec![(writer.get_partition().await, URGENT_PARTITION_BYTES)], []);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(writer.count_journal_records().await, 0);
}

#[tokio::test(start_paused = true)]
async fn partition_of_a_crashed_writer_is_compacted_when_its_lease_expires() {
    let mut writer = TestWriter::new();
    writer.ingest("°C", &[1]).await.unwrap();
    let partition = writer.get_partition().await;
    let compactor = writer.storage.block_compactor();
    let _lease =
        compactor.try_acquire_partition(&partition, LEASE_DURATION, |_| true).await.unwrap().unwrap();
    writer.start_scheduler();
    sleep(Duration::from_millis(LEASE_DURATION as u64) - Duration::from_secs(1)).await;
    assert_eq!(writer.count_journal_records().await, 1);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(writer.count_journal_records().await, 0);
}

#[tokio::test(start_paused = true)]
async fn ingestion_blocks_until_compaction_catches_up() {
    let mut writer = TestWriter::new();
    writer.ingest("°C", &[1]).await.unwrap();
    writer.backlog.record_append(vec![(writer.get_partition().await, MAX_URGENT_BYTES)], []);
    assert!(timeout(Duration::from_hours(1), writer.ingest("°C", &[2])).await.is_err());
    assert_eq!(writer.read_times().await, [1]);

    writer.start_scheduler();
    assert_eq!(timeout(Duration::from_secs(1), writer.ingest("°C", &[2])).await, Ok(Some(vec![])));
    assert_eq!(writer.read_times().await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn deletion_is_ordered_against_a_skewed_source_by_true_time() {
    // The last case steps the writer's clock instead, so its source is right.
    for (skew, writer_step) in [(-HOUR, 0), (-10 * MINUTE, 0), (HOUR, 0), (0, 400 * DAY), (0, -400 * DAY)] {
        let mut writer = TestWriter::new();
        let get_source_time = |seconds| START_TIME + skew + seconds * SECOND;
        for seconds in 0..3 {
            writer.ingest_accepted_at(get_source_time(seconds), false, 1).await;
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(writer.get_skew().await.unwrap_or(0), skew);
        let ranges = [(SERIES.parse().unwrap(), VALID_TIME_RANGE)];
        writer.storage.mutator().delete_ranges(&ranges.into()).await.unwrap();
        writer.telemetry.clock().step(writer_step);
        sleep(Duration::from_secs(2)).await;
        writer.ingest_accepted_at(get_source_time(2), true, 2).await;
        writer.ingest_accepted_at(get_source_time(4), true, 3).await;
        writer.ingest_accepted_at(get_source_time(5), false, 4).await;
        assert_eq!(writer.read_times().await, [3, 4], "skew {skew}, step {writer_step}");

        writer.ingest_accepted_at(START_TIME + 5 * SECOND, false, 5).await;
        assert_eq!((writer.read_times().await, writer.get_skew().await), (vec![3, 4, 5], None));
    }
}

#[tokio::test(start_paused = true)]
async fn backlog_is_not_mistaken_for_a_skew() {
    // A replay may drain at the pace of real time. Batches that waited in the broker arrive faster.
    for (is_replay, source_interval) in [(true, SECOND), (false, 3 * SECOND)] {
        let mut writer = TestWriter::new();
        for index in 0..5 {
            writer.ingest_accepted_at(START_TIME - HOUR + index * source_interval, is_replay, index).await;
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(writer.get_skew().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn jump_is_reported_while_it_lasts_and_afterwards_and_compaction_goes_on() {
    let mut writer = TestWriter::new();
    tokio::spawn(monitor_clock(writer.storage.clock(), writer.telemetry.clone()));
    writer.start_scheduler();
    writer.ingest("°C", &[1]).await.unwrap();
    for (step, expected_text) in
        [(3653 * DAY, "clock has jumped 3653d ahead"), (-3653 * DAY, "clock had jumped 3653d ahead")]
    {
        writer.telemetry.clock().step(step);
        sleep(Duration::from_secs(2)).await;
        writer.ingest("°C", &[2]).await.unwrap();
        sleep(COMPACTION_INTERVAL * 2).await;
        let warnings = writer.telemetry.build_status_report().warnings;
        assert!(warnings[0].contains(expected_text), "{warnings:?}");
        assert_eq!(writer.count_journal_records().await, 0);
    }
}
