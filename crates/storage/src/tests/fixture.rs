//! A temporary store, and shorthands for writing to it and reading from it.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use bson::Document;
use tempfile::TempDir;
use tidemill_core::{
    DAY, Event, EventState, PackedColumns, Point, Record, SeriesName, SeriesNameRef, Timestamp,
    VALID_TIME_RANGE, bucket::Bucket,
};
use tidemill_policy::{Policy, Rule};
use tidemill_runtime::{Clock, lock_mutex};

use super::test_backend::{Fault, FaultSlot, TestBackend};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    catalog::SeriesMetadata,
    compaction::Compactor,
    database::Database,
    error::StorageError,
    ingest::{AppendOutcome, Appender, SourceBatch},
    migration::{MIGRATIONS, Migration, VersionedBackend},
    read::SeriesSnapshot,
    storage::Storage,
};

pub const START_TIME: Timestamp = Timestamp::from_millis(20_000 * DAY);
pub const SOURCE: &str = "site/edge";
pub const STREAM: &str = "site/device/temperature";
pub const EVENTS: &str = "site/device/motion";
pub const BUCKET_SIZE: u16 = 3;

#[derive(Clone)]
pub struct Fixture {
    pub storage: Storage,
    pub clock: Clock,
    fault: FaultSlot,
    directory: Arc<TempDir>,
}

impl Fixture {
    pub fn new() -> Fixture {
        Fixture::open(Arc::new(TempDir::new().unwrap()), Clock::simulated(START_TIME), MIGRATIONS)
    }

    /// Opens the same store as another process would, whose build has `migrations`.
    pub fn open_again(&self, migrations: &'static [&'static dyn Migration]) -> Fixture {
        Fixture::open(Arc::clone(&self.directory), self.clock.clone(), migrations)
    }

    fn open(directory: Arc<TempDir>, clock: Clock, migrations: &'static [&'static dyn Migration]) -> Fixture {
        let fault = FaultSlot::default();
        let backend = TestBackend::open(directory.path(), Arc::clone(&fault));
        let backend = VersionedBackend::new(Box::new(backend), "test store".to_owned(), migrations);
        let storage = Storage { database: Database::new(backend, None, clock.clone()) };
        Fixture { storage, clock, fault, directory }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn inject_fault(&self, collection: Collection, fault: Fault) {
        *lock_mutex(&self.fault) = Some((collection, fault));
    }

    pub fn clear_fault(&self) {
        *lock_mutex(&self.fault) = None;
    }

    /// Appends a batch that was accepted just now.
    pub async fn append<R: Record>(&self, series: &str, records: &[R]) -> AppendOutcome {
        append_with(&mut self.storage.appender(), series, self.clock.now(), records).await.unwrap()
    }

    pub fn compactors(&self) -> [Compactor; 2] {
        [self.storage.block_compactor(), self.storage.bucket_compactor(BUCKET_SIZE)]
    }

    pub async fn compact_all(&self) -> Result<(), StorageError> {
        for compactor in self.compactors() {
            for (partition, _) in compactor.list_partitions().await? {
                compactor.compact_until_empty(&partition).await?;
            }
        }
        Ok(())
    }

    /// Includes a deleted series.
    pub async fn get_series(&self, series: &str) -> SeriesMetadata {
        let name = parse_name(series);
        self.storage.catalog().get_series_including_deleted([&name]).await.unwrap().remove(&name).unwrap()
    }

    pub async fn open_snapshot<R: Record>(&self, series: &str) -> SeriesSnapshot<R> {
        self.storage.reader().open_snapshot(self.get_series(series).await).await.unwrap()
    }

    /// Returns the result of [`scan_times`] for `series`.
    pub async fn read_times(&self, series: &str) -> Vec<i64> {
        self.storage.reader().read_series(self.get_series(series).await, scan_times).await.unwrap()
    }

    /// Returns the start times of each bucket's events, in epoch milliseconds.
    pub async fn read_bucket_starts(&self, series: &str) -> Vec<Vec<i64>> {
        let (buckets, _) =
            self.open_snapshot::<Event>(series).await.read_buckets(VALID_TIME_RANGE).await.unwrap();
        buckets
            .iter()
            .map(|Bucket { events, .. }| events.iter().map(|event| event.start.as_millis()).collect())
            .collect()
    }

    pub async fn read_documents(&self, collection: Collection) -> Vec<Document> {
        let documents = self
            .storage
            .database
            .find_raw(collection, DocumentQuery::for_prefix(""), Projection::Full)
            .await
            .unwrap();
        documents.iter().map(|document| Document::try_from(document).unwrap()).collect()
    }

    /// Publishes a policy with one `[[series]]` rule, given as an inline TOML table.
    pub async fn publish_rule(&self, rule: &str) {
        let mut tables: BTreeMap<String, Rule> = toml::from_str(&format!("rule = {rule}")).unwrap();
        let policy = Policy::new(vec![tables.remove("rule").unwrap()], Vec::new()).unwrap();
        self.storage.mutator().publish_policy(&policy).await.unwrap();
    }
}

pub async fn append_with<R: Record>(
    appender: &mut Appender,
    series: &str,
    accepted_at: Timestamp,
    records: &[R],
) -> Result<AppendOutcome, StorageError> {
    let columns = pack_columns([series], "", records);
    appender.append(&[SourceBatch { source: SOURCE, accepted_at, columns: &columns }]).await
}

/// Returns one column of `records` for each of `series_names`.
pub fn pack_columns<'a, R: Record>(
    series_names: impl IntoIterator<Item = &'a str>,
    unit: &str,
    records: &[R],
) -> PackedColumns<R> {
    let mut columns = PackedColumns::with_batch_capacity(0);
    for name in series_names {
        columns.push(SeriesNameRef::new(name).unwrap(), unit, None, records);
    }
    columns
}

/// Returns the times of the points that have not been downsampled, in epoch milliseconds.
pub async fn scan_times(snapshot: SeriesSnapshot<Point>) -> Result<Vec<i64>, StorageError> {
    let range = snapshot.clamp_to_samples(VALID_TIME_RANGE);
    let mut scan = snapshot.scan_stored(range).await?;
    let mut times = Vec::new();
    while let Some(item) = scan.next_item(|_| false).await? {
        let points = item.known_points().iter().filter(|point| range.contains(point.time));
        times.extend(points.map(|point| point.time.as_millis()));
    }
    Ok(times)
}

pub fn parse_name(name: &str) -> SeriesName {
    name.parse().unwrap()
}

pub fn build_points(times_ms: impl IntoIterator<Item = i64>) -> Vec<Point> {
    times_ms
        .into_iter()
        .map(|epoch_ms| Point::sample(Timestamp::from_millis(epoch_ms), (epoch_ms % 97) as f64, 0).unwrap())
        .collect()
}

pub fn build_events(starts_ms: impl IntoIterator<Item = i64>) -> Vec<Event> {
    starts_ms
        .into_iter()
        .map(Timestamp::from_millis)
        .map(|start| Event { start, end: start + 1, state: EventState::Closed, hold_timeout: 0, revision: 0 })
        .collect()
}
