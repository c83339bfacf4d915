//! In-process access to a real store, with a simulated clock.

use tempfile::TempDir;
use tidemill_core::{Event, Point, Record, SeriesName, Timestamp, VALID_TIME_RANGE, bucket::Bucket};
use tidemill_query::{QueryEngine, SeriesReader};
use tidemill_runtime::Clock;
use tidemill_storage::{
    BlockMetadata, Compactor, PartitionId, SeriesMetadata, SeriesSnapshot, Storage,
    test_util::append_ignoring_mutations,
};
use tidemill_tests::{Database, RUNTIME, Topology, wait_until_ok};

use super::data::EVALUATION_TIME;

#[derive(Clone)]
pub struct StorageFixture {
    pub storage: Storage,
    pub engine: QueryEngine,
    pub clock: Clock,
}

/// Runs `test` against an empty store of the given topology.
pub fn run_with_storage(topology: Topology, test: impl AsyncFnOnce(&StorageFixture)) {
    let directory = TempDir::new().unwrap();
    let database = Database::start(topology, directory.path());
    RUNTIME.block_on(test(&StorageFixture::open(&database)));
}

/// The first write creates MongoDB's collections and indexes. On a busy disk that can exceed the request
/// timeout, so the write is retried, as the services do.
pub fn wait_until_writable(storage: &Storage) {
    let compactor = storage.block_compactor();
    wait_until_ok(|| RUNTIME.block_on(compactor.check_writable()).map_err(|error| error.to_string()));
}

impl StorageFixture {
    pub fn open(database: &Database) -> StorageFixture {
        let clock = Clock::simulated(EVALUATION_TIME);
        let storage = database.open_storage_with_clock(clock.clone());
        wait_until_writable(&storage);
        StorageFixture { engine: QueryEngine::new(storage.reader(), clock.clone()), storage, clock }
    }

    /// Appends `records` to the journal with the current time as their `accepted_at`.
    pub async fn append<R: Record>(&self, source: &str, series: &SeriesName, records: &[R]) -> PartitionId {
        self.append_accepted_at(source, series, self.clock.now(), records).await
    }

    /// Appends `records` to the journal as a writer would whose catalog cache predates every mutation.
    pub async fn append_accepted_at<R: Record>(
        &self,
        source: &str,
        series: &SeriesName,
        accepted_at: Timestamp,
        records: &[R],
    ) -> PartitionId {
        append_ignoring_mutations(&self.storage, source, series, accepted_at, records).await.unwrap()
    }

    pub async fn get_metadata(&self, series: &SeriesName) -> SeriesMetadata {
        self.storage.catalog().get_series_including_deleted([series]).await.unwrap().remove(series).unwrap()
    }

    pub async fn open_series<R: Record>(&self, series: &SeriesName) -> SeriesReader<R> {
        self.engine.open_series(series).await.unwrap()
    }

    pub async fn open_snapshot<R: Record>(&self, series: &SeriesName) -> SeriesSnapshot<R> {
        self.storage.reader().open_snapshot(self.get_metadata(series).await).await.unwrap()
    }

    pub async fn list_blocks(&self, series: &SeriesName) -> Vec<BlockMetadata> {
        self.open_snapshot::<Point>(series).await.list_blocks(VALID_TIME_RANGE).await.unwrap()
    }

    pub async fn read_buckets(&self, series: &SeriesName) -> Vec<Bucket> {
        let snapshot = self.open_snapshot::<Event>(series).await;
        let mut buckets_by_sequence = std::collections::BTreeMap::new();
        let mut remaining_range = VALID_TIME_RANGE;
        while remaining_range.from < remaining_range.to {
            let (page, complete_until) = snapshot.read_buckets(remaining_range).await.unwrap();
            buckets_by_sequence.extend(page.into_iter().map(|bucket| (bucket.sequence, bucket)));
            remaining_range.from = complete_until;
        }
        buckets_by_sequence.into_values().collect()
    }

    pub async fn count_compacted_events(&self, series: &SeriesName) -> usize {
        self.read_buckets(series).await.iter().map(|bucket| bucket.events.len()).sum()
    }
}

/// Compacts `partition` until its journal is empty, without a lease. Retries after a conflict.
pub async fn compact_partition(compactor: &Compactor, partition: &PartitionId) {
    while let Err(error) = compactor.compact_until_empty(partition).await {
        assert!(error.is_conflict(), "compaction of {partition:?} failed: {error}");
    }
}

pub async fn compact_all_partitions(compactor: &Compactor) {
    for (partition, _) in compactor.list_partitions().await.unwrap() {
        compact_partition(compactor, &partition).await;
    }
}
