//! Tests of the maintenance task, on an SQLite store with paused time.

use tempfile::TempDir;
use tidemill_core::{Column, DAY, HOUR, Point, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_runtime::Clock;
use tidemill_storage::{SeriesSnapshot, SourceBatch};
use tidemill_wire::{Batch, BatchId, encode_batch};
use tokio::{task::JoinHandle, time::advance};

use super::*;

const START_TIME: Timestamp = Timestamp::from_millis(20_000 * DAY);
const TEN_YEARS: DurationMs = 3653 * DAY;
const OLD_TIME: Timestamp = START_TIME.saturating_sub(3 * HOUR);
const RECENT_TIME: Timestamp = START_TIME.saturating_sub(10 * MINUTE);

struct Fixture {
    storage: Storage,
    clock: Clock,
    series: SeriesName,
    directory: TempDir,
}

impl Fixture {
    /// Creates a store whose only series has samples at [`OLD_TIME`] and [`RECENT_TIME`].
    async fn new() -> Fixture {
        let clock = Clock::simulated(START_TIME);
        let directory = tempfile::tempdir().unwrap();
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        let series: SeriesName = "lab/fridge/temperature".parse().unwrap();
        let points = [OLD_TIME, RECENT_TIME].map(|time| Point::sample(time, 1.0, 1000).unwrap());
        let column = Column::new(series.clone(), "", points.into());
        let payload = encode_batch(BatchId { producer_id: 1, sequence: 1 }, Timestamp::UNIX_EPOCH, &[column]);
        let columns = Batch::<Point>::decode(&payload).unwrap().columns;
        let batch = SourceBatch { source: "lab/edge", accepted_at: START_TIME - MINUTE, columns: &columns };
        storage.appender().append(&[batch]).await.unwrap();
        Fixture { storage, clock, series, directory }
    }

    /// Starts a maintenance task, and gives it time for its first cycle.
    async fn start_task(&self, local_policy: Option<Policy>) {
        let policy_file = local_policy.map(|policy| PolicyFile { policy, modified_at: self.clock.now() });
        self.start_task_with_file(policy_file).await;
    }

    async fn start_task_with_file(&self, policy_file: Option<PolicyFile>) -> (JoinHandle<()>, Telemetry) {
        let telemetry = Telemetry::new(self.clock.clone());
        let task = tokio::spawn(MaintenanceTask::new(&self.storage, policy_file, &telemetry).run());
        sleep(POLL_INTERVAL * 3 / 2).await;
        (task, telemetry)
    }

    /// Opens the store again on a host that has booted with its clock at `time`.
    fn reboot(&mut self, time: Timestamp) {
        self.clock = Clock::simulated(time);
        self.storage = Storage::open_sqlite(self.directory.path(), self.clock.clone()).unwrap();
    }

    /// Returns whether a sample of the present is stored.
    async fn append_current_sample(&self) -> bool {
        let column =
            Column::new(self.series.clone(), "", vec![Point::sample(self.clock.now(), 1.0, 1000).unwrap()]);
        let payload = encode_batch(BatchId { producer_id: 1, sequence: 2 }, Timestamp::UNIX_EPOCH, &[column]);
        let columns = Batch::<Point>::decode(&payload).unwrap().columns;
        let batch = SourceBatch { source: "lab/edge", accepted_at: self.clock.now(), columns: &columns };
        self.storage.appender().append(&[batch]).await.unwrap().record_count == 1
    }

    async fn get_series(&self) -> SeriesMetadata {
        self.storage.catalog().get_series(&self.series).await.unwrap().unwrap()
    }

    async fn open_snapshot(&self) -> SeriesSnapshot<Point> {
        self.storage.reader().open_snapshot(self.get_series().await).await.unwrap()
    }

    async fn find_first_sample_time(&self) -> Option<Timestamp> {
        let snapshot = self.open_snapshot().await;
        let range = snapshot.clamp_to_samples(VALID_TIME_RANGE);
        let mut scan = snapshot.scan_stored(range).await.unwrap();
        while let Some(item) = scan.next_item(|_| false).await.unwrap() {
            // A scan also yields the lookback points before `range`, which downsampling retains.
            let mut points = item.known_points().iter();
            if let Some(sample) = points.find(|point| range.contains(point.time) && point.value().is_some()) {
                return Some(sample.time);
            }
        }
        None
    }
}

fn parse_policy(rule: &str) -> Policy {
    Policy::new(vec![toml::from_str(&format!("match = 'lab'\n{rule}")).unwrap()], Default::default()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn retention_deletes_samples_as_they_expire() {
    let fixture = Fixture::new().await;
    fixture.start_task(Some(parse_policy("keep = '1h'"))).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));

    advance(Duration::from_hours(1)).await;
    sleep(MIN_CYCLE_INTERVAL + POLL_INTERVAL * 2).await;
    assert_eq!(fixture.find_first_sample_time().await, None);
}

#[tokio::test(start_paused = true)]
async fn sample_retention_replaces_expired_samples_with_rollups() {
    let fixture = Fixture::new().await;
    fixture.start_task(Some(parse_policy("keep_samples = '1h'"))).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
    let (rollups, _) = fixture.open_snapshot().await.read_rollups(VALID_TIME_RANGE).await.unwrap();
    assert_eq!(
        rollups.iter().flat_map(|rollup| rollup.iter()).map(|(start, _)| start).next(),
        Some(OLD_TIME)
    );
}

#[tokio::test(start_paused = true)]
async fn writer_without_a_policy_applies_the_stored_retention() {
    let fixture = Fixture::new().await;
    let policy = parse_policy("keep = '1h'");
    fixture.storage.mutator().publish_policy(&policy).await.unwrap();
    fixture.start_task(None).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
    assert!(*fixture.storage.catalog().get_policy().await.unwrap() == policy);
}

#[tokio::test(start_paused = true)]
async fn retention_stops_when_another_writer_stores_a_different_policy() {
    let fixture = Fixture::new().await;
    fixture.start_task(Some(parse_policy("keep = '1h'"))).await;
    fixture.start_task(Some(parse_policy("keep = 'forever'"))).await;
    advance(Duration::from_hours(24)).await;
    sleep(MIN_CYCLE_INTERVAL * 2).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
}

#[tokio::test(start_paused = true)]
async fn cycle_waits_for_the_lease_of_another_writer() {
    let fixture = Fixture::new().await;
    let leases = fixture.storage.leases();
    let lease = leases.try_acquire(MAINTENANCE_LEASE, LEASE_DURATION).await.unwrap().unwrap();
    fixture.start_task(Some(parse_policy("keep = '1h'"))).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(OLD_TIME));

    assert!(leases.release(lease).await.unwrap());
    sleep(POLL_INTERVAL).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
}

#[tokio::test(start_paused = true)]
async fn tombstones_of_a_crashed_process_are_purged() {
    let fixture = Fixture::new().await;
    let range = TimeRange { from: OLD_TIME, to: OLD_TIME + 1 };
    fixture.storage.mutator().add_tombstones(&[(fixture.series.clone(), range)].into()).await.unwrap();
    assert!(!fixture.get_series().await.mutations.is_purged());
    fixture.start_task(None).await;
    assert!(fixture.get_series().await.mutations.is_purged());
}

fn build_policy_file(rule: &str, modified_at: Timestamp) -> Option<PolicyFile> {
    Some(PolicyFile { policy: parse_policy(rule), modified_at })
}

#[tokio::test(start_paused = true)]
async fn start_with_an_empty_or_older_file_keeps_the_stored_policy() {
    let empty_file = Some(PolicyFile { policy: Policy::default(), modified_at: START_TIME });
    for policy_file in [empty_file, build_policy_file("keep = '1min'", START_TIME - 2 * DAY)] {
        let fixture = Fixture::new().await;
        fixture.start_task_with_file(build_policy_file("keep = '4h'", START_TIME - DAY)).await.0.abort();
        advance(Duration::from_hours(2)).await;
        let (_, telemetry) = fixture.start_task_with_file(policy_file).await;
        assert!(*fixture.storage.catalog().get_policy().await.unwrap() == parse_policy("keep = '4h'"));
        assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
        assert!(telemetry.build_status_report().warnings[0].contains("tidemill config apply"));
    }
}

#[tokio::test(start_paused = true)]
async fn start_with_the_clock_ten_years_ahead_deletes_nothing_until_it_is_confirmed() {
    // Without a timeline, the store is as format 1 left it.
    for (has_timeline, is_compacted) in [(true, false), (false, false), (false, true)] {
        let mut fixture = Fixture::new().await;
        if has_timeline {
            fixture.storage.clock().advance(false).await.unwrap();
        }
        if is_compacted {
            let partition = &fixture.get_series().await.partitions[0];
            fixture.storage.block_compactor().compact_until_empty(partition).await.unwrap();
        }
        fixture.reboot(START_TIME + TEN_YEARS);
        fixture.start_task(Some(parse_policy("keep_samples = '90d'\nkeep = '5y'"))).await;
        for _ in 0..3 {
            advance(Duration::from_hours(5 * 24)).await;
            fixture.storage.clock().advance(false).await.unwrap();
            sleep(POLL_INTERVAL * 2).await;
        }
        assert_eq!(fixture.find_first_sample_time().await, Some(OLD_TIME));
        assert!(fixture.get_series().await.mutations.is_empty());

        let admin = Admin::new(fixture.storage.clone(), fixture.clock.clone());
        admin.execute(&Actor::CommandLine, tidemill_admin::ConfirmClock).await.unwrap();
        sleep(POLL_INTERVAL * 2).await;
        assert_eq!(fixture.find_first_sample_time().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_keeps_its_pace_while_the_clock_is_ahead() {
    let fixture = Fixture::new().await;
    fixture.start_task(Some(parse_policy("keep = '4h'"))).await;
    fixture.clock.step(TEN_YEARS);
    sleep(MIN_CYCLE_INTERVAL * 2).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(OLD_TIME));
    advance(Duration::from_hours(2)).await;
    sleep(POLL_INTERVAL * 2).await;
    assert_eq!(fixture.find_first_sample_time().await, Some(RECENT_TIME));
}

#[tokio::test(start_paused = true)]
async fn retention_by_a_wrongly_confirmed_clock_does_not_reject_later_readings() {
    for rule in ["keep = '5y'", "keep_samples = '90d'"] {
        let mut fixture = Fixture::new().await;
        fixture.reboot(START_TIME + TEN_YEARS);
        fixture.storage.clock().confirm().await.unwrap();
        fixture.start_task_with_file(build_policy_file(rule, START_TIME)).await.0.abort();
        assert!(!fixture.get_series().await.mutations.is_empty());
        fixture.reboot(START_TIME + HOUR);
        assert!(fixture.append_current_sample().await, "{rule}");
    }
}
