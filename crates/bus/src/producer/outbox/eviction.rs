//! Evicts the oldest batches of a full outbox, and leaves gap markers where the evicted readings began.

use std::{collections::BTreeMap, path::Path};

use rusqlite::OptionalExtension;
use rustix::fs::statvfs;
use tidemill_core::{Column, Event, Point, SeriesKind, SeriesName};
use tidemill_wire::encode_batch;

use super::{
    batch_row::{BatchHeader, OutboxTransaction, advance_first_sequence, has_checksum},
    corrupt_batch::drop_corrupt_batch,
    disk_reserve::allocate_disk_reserve,
    gap_markers::decode_columns,
    limit::OutboxLimit,
};

/// The disk space that stays free for the write-ahead log and for other programs.
const MIN_FREE_DISK_BYTES: u64 = 16 << 20;
/// The size of the free pages that are kept inside the file for the next commit.
const HEADROOM_BYTES: u64 = 128 << 10;
/// The file may always grow to this size, since evicting from a smaller one would not relieve a full disk.
const MIN_FILE_BYTES: u64 = 1 << 20;
/// Bounds the size of a transaction after the limit was lowered.
const MAX_EVICTIONS_PER_COMMIT: usize = 500;

/// Evicts batches until the outbox at `path` is within `limit` and within the available disk space.
pub(super) fn enforce_size_limit(
    transaction: &mut OutboxTransaction,
    limit: OutboxLimit,
    path: &Path,
) -> rusqlite::Result<()> {
    let page_bytes = query_integer(transaction, "PRAGMA page_size")?;
    let page_count = query_integer(transaction, "PRAGMA page_count")?;
    let free_disk_bytes = statvfs(path).map_or(u64::from(u32::MAX), |stats| stats.f_bavail * stats.f_frsize);
    let max_file_bytes = if free_disk_bytes >= MIN_FREE_DISK_BYTES {
        allocate_disk_reserve(path);
        u64::MAX
    } else {
        // On a full disk, the file stops growing and reuses its pages.
        (page_bytes * page_count).max(MIN_FILE_BYTES)
    };
    let (max_bytes, max_readings) = match limit {
        OutboxLimit::Bytes(byte_count) => (byte_count.min(max_file_bytes), u64::MAX),
        OutboxLimit::Readings(reading_count) => (max_file_bytes, reading_count),
    };
    for _ in 0..MAX_EVICTIONS_PER_COMMIT {
        let used_bytes =
            page_count.saturating_sub(query_integer(transaction, "PRAGMA freelist_count")?) * page_bytes;
        let is_full = used_bytes + HEADROOM_BYTES > max_bytes
            || transaction.state.counters.reading_count > max_readings;
        if !is_full || !evict_oldest_batch(transaction, path)? {
            break;
        }
    }
    Ok(())
}

fn query_integer(transaction: &OutboxTransaction, query: &str) -> rusqlite::Result<u64> {
    transaction.sql.prepare_cached(query)?.query_row([], |row| row.get::<_, i64>(0).map(|value| value as u64))
}

/// Replaces the oldest batch that has readings with a batch of gap markers, and returns false if there is
/// none. The markers do not count as readings. The next eviction merges them into its own.
fn evict_oldest_batch(transaction: &mut OutboxTransaction, path: &Path) -> rusqlite::Result<bool> {
    let query =
        "SELECT sequence, checksum, payload FROM batches WHERE readings > 0 ORDER BY sequence LIMIT 1";
    let oldest_batch: Option<(i64, i64, Vec<u8>)> =
        transaction.sql.prepare_cached(query)?.query_row([], |row| row.try_into()).optional()?;
    let Some((sequence, checksum, payload)) = oldest_batch else { return Ok(false) };
    let sequence = sequence as u64;
    let Some(header) = BatchHeader::from_payload(&payload).filter(|_| has_checksum(&payload, checksum))
    else {
        drop_corrupt_batch(transaction, sequence, path)?;
        return Ok(true);
    };
    let markers = build_gap_markers(take_previous_markers(transaction, sequence)?, &payload);
    transaction.drop_batch(sequence)?;
    let marker_header = BatchHeader { kind: SeriesKind::Stream, reading_count: 0, ..header };
    transaction.insert_batch(&marker_header, &encode_batch(header.id, header.accepted_at, &markers))?;
    advance_first_sequence(&transaction.sql, &mut transaction.state.counters)?;
    Ok(true)
}

/// Deletes the marker batch that precedes batch `sequence` and has the same clock correction, and returns its
/// columns. Returns no columns if there is no such batch.
fn take_previous_markers(
    transaction: &mut OutboxTransaction,
    sequence: u64,
) -> rusqlite::Result<Vec<Column<Point>>> {
    let query = "SELECT sequence, checksum, payload FROM batches
        WHERE kind = 'stream' AND sequence >= ? AND sequence < ? ORDER BY sequence DESC LIMIT 1";
    let (first_sequence, _) = transaction.state.metadata.find_shift(sequence);
    let previous_batch: Option<(i64, i64, Vec<u8>)> = transaction
        .sql
        .prepare_cached(query)?
        .query_row([first_sequence as i64, sequence as i64], |row| row.try_into())
        .optional()?;
    let intact_batch = previous_batch.filter(|(_, checksum, payload)| has_checksum(payload, *checksum));
    let Some((previous_sequence, _, payload)) = intact_batch else { return Ok(Vec::new()) };
    let markers = decode_columns(&payload);
    // A batch without columns contains rejections, and is kept.
    if !markers.is_empty() {
        transaction.drop_batch(previous_sequence as u64)?;
    }
    Ok(markers)
}

/// Returns one gap marker for each series, at the start of its evicted readings. Evicted events produce a gap
/// in their device's `online` series.
fn build_gap_markers(previous_markers: Vec<Column<Point>>, evicted_payload: &[u8]) -> Vec<Column<Point>> {
    let online_gaps = decode_columns::<Event>(evicted_payload).into_iter().map(|column| {
        let gaps = Vec::from_iter(column.records.iter().map(|event| Point::gap(event.end)));
        Column::new(column.series.online_series(), "", gaps)
    });
    let mut markers = BTreeMap::<SeriesName, Column<Point>>::new();
    for column in previous_markers.into_iter().chain(decode_columns(evicted_payload)).chain(online_gaps) {
        if let Some(first_time) = column.records.iter().map(|point| point.time).min() {
            markers
                .entry(column.series.clone())
                .or_insert(Column { records: vec![Point::gap(first_time)], ..column });
        }
    }
    markers.into_values().collect()
}
