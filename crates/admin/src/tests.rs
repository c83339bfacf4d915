//! Runs each operation on an embedded store with a simulated clock.

use std::{
    fs::{self, File},
    sync::Arc,
};

use tempfile::TempDir;
use tidemill_core::{
    DAY, Event, EventState, HOUR, MINUTE, PackedColumns, Point, Record, SeriesName, SeriesNameRef,
    SeriesPattern, TimeRange, Timestamp, VALID_TIME_RANGE, boundaries::BinBoundaries,
};
use tidemill_policy::Policy;
use tidemill_query::{QueryEngine, QueryError, SampleCursor, SamplesRequest};
use tidemill_runtime::Clock;
use tidemill_storage::{SourceBatch, Storage};

use crate::{
    actor::Actor,
    copy::{Backup, EMBEDDED_STORE_DIRECTORY, EmbeddedStorePath, Restore},
    delete::DeleteTarget,
    error::AdminError,
    executor::{Admin, Operation},
    policy::StorePolicy,
    rename::CompleteRename,
    retention::ApplyRetention,
};

const START_TIME: Timestamp = Timestamp::from_millis(100 * DAY);

struct Fixture {
    directory: TempDir,
    clock: Clock,
    storage: Storage,
    admin: Admin,
    engine: QueryEngine,
}

impl Fixture {
    fn new() -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(START_TIME);
        let storage =
            Storage::open_sqlite(&directory.path().join(EMBEDDED_STORE_DIRECTORY), clock.clone()).unwrap();
        let admin = Admin::new(storage.clone(), clock.clone());
        let engine = QueryEngine::new(storage.reader(), clock.clone());
        Fixture { directory, clock, storage, admin, engine }
    }

    async fn append<R: Record>(&self, name: &str, unit: &str, accepted_at: Timestamp, records: &[R]) {
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.push(SeriesNameRef::new(name).unwrap(), unit, None, records);
        let batch = SourceBatch { source: "lab/test", accepted_at, columns: &columns };
        self.storage.appender().append(&[batch]).await.unwrap();
    }

    async fn append_samples(&self, name: &str, times_ms: &[i64]) {
        self.append(name, "°C", self.clock.now(), &build_samples(times_ms)).await;
    }

    async fn execute<O: Operation>(&self, operation: O) -> O::Output {
        self.admin.execute(&Actor::CommandLine, operation).await.unwrap()
    }

    async fn apply_retention(&self, rule: &str) {
        let series = self.storage.catalog().list_series(&SeriesPattern::default()).await.unwrap();
        self.execute(ApplyRetention { policy: &parse_policy(rule), series: &series }).await;
    }

    async fn list_series_names(&self) -> Vec<String> {
        let series = self.storage.catalog().list_series(&SeriesPattern::default()).await.unwrap();
        series.iter().map(|series| series.name.to_string()).collect()
    }

    async fn get_epoch(&self, name: &str) -> u32 {
        self.storage.catalog().get_series(&parse_name(name)).await.unwrap().unwrap().mutations.epoch
    }

    /// Returns epoch milliseconds.
    async fn read_sample_times(&self, name: &str) -> Vec<i64> {
        let request = SamplesRequest { series: parse_name(name), bounds: VALID_TIME_RANGE.into() };
        let collect_times = async |mut cursor: SampleCursor| {
            let mut times = Vec::new();
            while let Some(samples) = cursor.next_samples().await? {
                times.extend(samples.into_iter().map(|(time, _)| time.as_millis()));
            }
            Ok::<_, QueryError>(times)
        };
        self.engine.query_samples(&request, collect_times).await.unwrap()
    }
}

fn parse_name(name: &str) -> SeriesName {
    name.parse().unwrap()
}

fn parse_policy(rule: &str) -> Policy {
    Policy::new(vec![toml::from_str(rule).unwrap()], Vec::new()).unwrap()
}

fn build_samples(times_ms: &[i64]) -> Vec<Point> {
    times_ms
        .iter()
        .map(|&epoch_ms| Point::sample(Timestamp::from_millis(epoch_ms), 1.0, MINUTE as u32).unwrap())
        .collect()
}

#[tokio::test]
async fn delete_removes_range_from_matching_series_only() {
    let fixture = Fixture::new();
    for name in ["lab/fridge/t", "lab/oven/t", "lab2/fridge/t"] {
        fixture.append_samples(name, &[HOUR, 2 * HOUR, 3 * HOUR]).await;
    }
    let range = TimeRange::from_millis(2 * HOUR, 3 * HOUR);
    let delete = fixture.admin.plan_delete(DeleteTarget::Pattern("lab".to_owned()), range).await.unwrap();
    assert_eq!(delete.series(), ["lab/fridge/t", "lab/oven/t"].map(parse_name));
    assert_eq!(fixture.read_sample_times("lab/oven/t").await.len(), 3, "planning must not delete");

    fixture.execute(delete).await;
    assert_eq!(fixture.read_sample_times("lab/fridge/t").await, [HOUR, 3 * HOUR]);
    assert_eq!(fixture.read_sample_times("lab/oven/t").await, [HOUR, 3 * HOUR]);
    assert_eq!(fixture.read_sample_times("lab2/fridge/t").await.len(), 3);
}

#[tokio::test]
async fn delete_applies_to_batches_accepted_up_to_its_effective_time() {
    let fixture = Fixture::new();
    fixture.append_samples("lab/fridge/t", &[HOUR]).await;
    let target = DeleteTarget::Series(parse_name("lab/fridge/t"));
    let delete = fixture.admin.plan_delete(target, TimeRange::from_millis(0, DAY)).await.unwrap();
    let effective_at = fixture.execute(delete).await.effective_at;
    assert!((START_TIME..START_TIME + HOUR).contains(&effective_at), "the injected clock must be used");

    fixture.clock.step(MINUTE);
    fixture.append("lab/fridge/t", "°C", effective_at, &build_samples(&[2 * HOUR])).await;
    fixture.append("lab/fridge/t", "°C", effective_at + 1, &build_samples(&[3 * HOUR])).await;
    assert_eq!(fixture.read_sample_times("lab/fridge/t").await, [3 * HOUR]);
}

#[tokio::test]
async fn plan_delete_rejects_empty_range_and_unknown_series() {
    let fixture = Fixture::new();
    let target = DeleteTarget::Series(parse_name("lab/fridge/t"));
    let result = fixture.admin.plan_delete(target.clone(), TimeRange::from_millis(5, 5)).await;
    assert!(
        matches!(result, Err(AdminError::EmptyRange { from, to }) if [from, to] == [Timestamp::from_millis(5); 2])
    );
    let result = fixture.admin.plan_delete(target, VALID_TIME_RANGE).await;
    assert!(matches!(result, Err(AdminError::SeriesNotFound(_))));
    let result = fixture.admin.plan_delete(DeleteTarget::Pattern("lab".to_owned()), VALID_TIME_RANGE).await;
    assert!(matches!(result, Err(AdminError::NoMatchingSeries { .. })));
}

#[tokio::test]
async fn rename_moves_device_and_merges_into_existing_series() {
    let fixture = Fixture::new();
    fixture.append_samples("lab/old/a", &[HOUR]).await;
    fixture.append_samples("lab/old/b", &[HOUR]).await;
    fixture.append_samples("lab/new/b", &[2 * HOUR]).await;
    let rename = fixture.admin.plan_rename("lab/old/", "lab/new").await.unwrap();
    let preview: Vec<_> =
        rename.series().iter().map(|series| (series.to.as_str(), series.is_merge)).collect();
    assert_eq!(preview, [("lab/new/a", false), ("lab/new/b", true)]);

    fixture.execute(rename.clone()).await;
    fixture.execute(CompleteRename { rename: &rename, bucket_size: 100 }).await;
    assert_eq!(fixture.list_series_names().await, ["lab/new/a", "lab/new/b"]);
    assert_eq!(fixture.read_sample_times("lab/new/a").await, [HOUR]);
    assert_eq!(fixture.read_sample_times("lab/new/b").await, [HOUR, 2 * HOUR]);
}

#[tokio::test]
async fn plan_rename_rejects_invalid_names_and_conflicting_units() {
    let fixture = Fixture::new();
    fixture.append_samples("lab/old/t", &[HOUR]).await;
    fixture.append("lab/new/t", "°F", START_TIME, &build_samples(&[HOUR])).await;
    let get_error = async |from, to| fixture.admin.plan_rename(from, to).await.unwrap_err();
    for (from, to) in [("lab/old", "lab"), ("lab/*", "lab/new"), ("", "lab")] {
        assert!(
            matches!(get_error(from, to).await, AdminError::InvalidRenamePrefixes { .. }),
            "{from} -> {to}"
        );
    }
    assert!(matches!(get_error("lab/old", "lab/a#b").await, AdminError::InvalidNewName { .. }));
    assert!(matches!(get_error("lab/absent", "lab/new").await, AdminError::NoMatchingSeries { .. }));
    assert!(matches!(get_error("lab/old", "lab/new").await, AdminError::MergeConflict { .. }));
}

#[tokio::test(start_paused = true)]
async fn retention_downsamples_and_then_deletes_as_clock_advances() {
    const RULE: &str = "match = 'lab'\nkeep_samples = '10d'\nkeep = '30d'";
    let fixture = Fixture::new();
    fixture.append_samples("lab/fridge/t", &[95 * DAY, 99 * DAY]).await;
    let get_aggregate_count = async || {
        let reader = fixture.engine.open_series::<Point>(&parse_name("lab/fridge/t")).await.unwrap();
        let boundaries = BinBoundaries::single_bin(TimeRange { from: Timestamp::UNIX_EPOCH, to: START_TIME });
        reader.read_bins(&boundaries, fixture.clock.now()).await.unwrap().into_aggregates()[0].count
    };
    fixture.storage.clock().advance(false).await.unwrap();
    fixture.apply_retention(RULE).await;
    assert_eq!(
        fixture.get_epoch("lab/fridge/t").await,
        0,
        "a series without expired data must not be mutated"
    );

    tokio::time::advance(std::time::Duration::from_hours(7 * 24)).await;
    fixture.apply_retention(RULE).await;
    assert_eq!(fixture.read_sample_times("lab/fridge/t").await, [99 * DAY]);
    assert_eq!(get_aggregate_count().await, 2, "the rollup must count the downsampled sample");

    tokio::time::advance(std::time::Duration::from_hours(20 * 24)).await;
    fixture.apply_retention(RULE).await;
    assert_eq!(get_aggregate_count().await, 1);
}

#[tokio::test]
async fn retention_keeps_event_that_overlaps_retained_time() {
    let fixture = Fixture::new();
    let name = parse_name("lab/door/open");
    let [expired, overlapping] =
        [(80 * DAY, 81 * DAY), (89 * DAY, 91 * DAY)].map(|(start_ms, end_ms)| Event {
            start: Timestamp::from_millis(start_ms),
            end: Timestamp::from_millis(end_ms),
            state: EventState::Closed,
            hold_timeout: 0,
            revision: 0,
        });
    fixture.append(name.as_str(), "", START_TIME, &[expired, overlapping]).await;
    let series = fixture.storage.catalog().get_series(&name).await.unwrap().unwrap();
    fixture.storage.bucket_compactor(100).compact_until_empty(&series.partitions[0]).await.unwrap();

    fixture.apply_retention("match = 'lab'\nkeep = '10d'").await;
    let reader = fixture.engine.open_series::<Event>(&name).await.unwrap();
    assert_eq!(reader.read_events(VALID_TIME_RANGE, START_TIME).await.unwrap(), [overlapping]);
}

#[tokio::test]
async fn stored_policy_is_returned_by_catalog() {
    let fixture = Fixture::new();
    let policy = parse_policy("match = 'lab'\nkeep = '10d'");
    fixture.execute(StorePolicy { policy: &policy }).await;
    assert!(*fixture.storage.catalog().get_policy().await.unwrap() == policy);
}

#[tokio::test]
async fn backup_restores_only_into_empty_store() {
    let source = Fixture::new();
    let directory = &source.directory.path().join("backup");
    let result = source.admin.execute(&Actor::CommandLine, Backup { directory, on_progress: drop }).await;
    assert!(matches!(result, Err(AdminError::EmptySource { .. })));
    assert!(matches!(EmbeddedStorePath::find(directory), Err(AdminError::EmbeddedStoreNotFound { .. })));

    source.append_samples("lab/fridge/t", &[HOUR]).await;
    source.execute(Backup { directory, on_progress: drop }).await;
    let create_restore =
        || Restore { backup: EmbeddedStorePath::find(directory).unwrap(), on_progress: drop };
    let target = Fixture::new();
    target.execute(create_restore()).await;
    assert_eq!(target.read_sample_times("lab/fridge/t").await, [HOUR]);
    let result = target.admin.execute(&Actor::CommandLine, create_restore()).await;
    assert!(matches!(result, Err(AdminError::TargetNotEmpty { .. })));
}

#[tokio::test]
async fn migration_requires_mongodb_target() {
    let fixture = Fixture::new();
    let source = EmbeddedStorePath::find(fixture.directory.path()).unwrap();
    assert!(matches!(fixture.admin.plan_migration(&source, ()), Err(AdminError::TargetNotMongodb)));
}

#[tokio::test]
async fn mutation_is_logged_with_its_actor() {
    let fixture = Fixture::new();
    fixture.append_samples("lab/fridge/t", &[HOUR]).await;
    let log_path = fixture.directory.path().join("log");
    let log_file = Arc::new(File::create(&log_path).unwrap());
    // The subscriber is global because `tracing` caches a callsite's filter result across test threads.
    tracing_subscriber::fmt().with_ansi(false).with_writer(log_file).init();

    let delete =
        fixture.admin.plan_delete(DeleteTarget::Pattern("lab".to_owned()), TimeRange::from_millis(1, 2));
    fixture.admin.execute(&Actor::User { name: "ada".to_owned() }, delete.await.unwrap()).await.unwrap();
    let log = fs::read_to_string(log_path).unwrap();
    assert!(log.contains("actor=user:ada action=\"delete\" target=lab/fridge/t from 1970-01-01T00:00:00.001Z to 1970-01-01T00:00:00.002Z"), "{log}");
}
