//! An embedded store with known contents, which tests damage through its files.

use std::{collections::BTreeSet, path::PathBuf};

use rusqlite::{Connection, params};
use tempfile::TempDir;
use tidemill_core::{Event, Point, Record, SECOND, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_runtime::Clock;

use super::fixture::{BUCKET_SIZE, START_TIME, append_with, parse_name};
use crate::{
    error::StorageError,
    read::{Reader, SeriesSnapshot},
    storage::Storage,
};

pub struct DamagedStore {
    pub directory: TempDir,
    pub clock: Clock,
}

impl DamagedStore {
    pub fn new() -> DamagedStore {
        DamagedStore { directory: TempDir::new().unwrap(), clock: Clock::simulated(START_TIME) }
    }

    pub fn open(&self) -> Storage {
        Storage::open_sqlite(self.directory.path(), self.clock.clone()).unwrap()
    }

    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.directory.path().join(file_name)
    }

    /// Flips a bit in the middle of `column`, in the first row of `table` whose key starts with `key_prefix`.
    pub fn flip_bit(&self, file_name: &str, table: &str, column: &str, key_prefix: &str) {
        self.modify_column(file_name, table, column, key_prefix, |bytes| bytes[bytes.len() / 2] ^= 1);
    }

    pub fn modify_column(
        &self,
        file_name: &str,
        table: &str,
        column: &str,
        key_prefix: &str,
        modify: fn(&mut [u8]),
    ) {
        let connection = Connection::open(self.get_path(file_name)).unwrap();
        let select = format!("SELECT key, {column} FROM {table} WHERE instr(key, ?) = 1 ORDER BY key");
        let (key, mut bytes): (String, Vec<u8>) =
            connection.query_row(&select, [key_prefix], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        modify(&mut bytes);
        connection
            .execute(&format!("UPDATE {table} SET {column} = ? WHERE key = ?"), params![bytes, key])
            .unwrap();
    }
}

/// Returns a time `seconds` after an origin that is well before [`START_TIME`], in epoch milliseconds.
pub fn to_epoch_ms(seconds: i64) -> i64 {
    START_TIME.as_millis() + (seconds - 1_000_000) * SECOND
}

pub fn build_range(from_seconds: i64, to_seconds: i64) -> TimeRange {
    TimeRange::from_millis(to_epoch_ms(from_seconds), to_epoch_ms(to_seconds))
}

pub async fn append_records<R: Record>(storage: &Storage, series: &str, records: &[R]) {
    append_with(&mut storage.appender(), series, START_TIME, records).await.unwrap();
}

pub async fn compact_store(storage: &Storage) {
    for compactor in [storage.block_compactor(), storage.bucket_compactor(BUCKET_SIZE)] {
        for (partition, _) in compactor.list_partitions().await.unwrap() {
            compactor.compact_until_empty(&partition).await.unwrap();
        }
    }
}

/// Returns `None` if the series does not exist.
async fn open_snapshot<R: Record>(
    reader: &Reader,
    series: &str,
) -> Result<Option<SeriesSnapshot<R>>, StorageError> {
    let Some(metadata) = reader.catalog().get_series(&parse_name(series)).await? else { return Ok(None) };
    reader.open_snapshot(metadata).await.map(Some)
}

/// Returns the samples and gap markers within `range`.
pub async fn read_points(
    reader: &Reader,
    series: &str,
    range: TimeRange,
) -> Result<Vec<Point>, StorageError> {
    let Some(snapshot) = open_snapshot::<Point>(reader, series).await? else { return Ok(Vec::new()) };
    let mut scan = snapshot.scan(range).await?;
    let mut points = Vec::new();
    while let Some(item) = scan.next_item(|_| false).await? {
        points.extend(item.known_points().iter().filter(|point| range.contains(point.time)));
    }
    Ok(points)
}

pub async fn read_event_starts(reader: &Reader, series: &str) -> Result<BTreeSet<Timestamp>, StorageError> {
    let Some(snapshot) = open_snapshot::<Event>(reader, series).await? else { return Ok(BTreeSet::new()) };
    let (buckets, _) = snapshot.read_buckets(VALID_TIME_RANGE).await?;
    let events = buckets.iter().flat_map(|bucket| &bucket.events).chain(snapshot.journal_records());
    Ok(events.map(|event| event.start).collect())
}

pub async fn list_lost_ranges(storage: &Storage, series: &str) -> Vec<TimeRange> {
    let losses = storage.diagnostics().list_losses().await.unwrap();
    losses.into_iter().filter(|(name, _)| name.as_str() == series).map(|(_, loss)| loss.range).collect()
}
