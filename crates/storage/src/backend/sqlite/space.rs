//! Returns free pages to the file system, and keeps the disk space that a deletion needs.
//!
//! Even a deletion must first write to the log. Appends therefore stop while they would leave no space for a
//! reserve file, and only a deletion removes that file.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::Connection;
use tidemill_runtime::files::{get_free_disk_bytes, resize_reserve_file};

use super::{
    connection::{BUSY_TIMEOUT, build_wal_path},
    layout::{StoreFile, read_pragma},
};
use crate::error::StorageError;

const RESERVE_FILE_NAME: &str = "reserve";
/// A deletion writes no more than the store holds, and SQLite checkpoints its log at 4 MB.
const MIN_RESERVE_BYTES: u64 = 1 << 20;
const MAX_RESERVE_BYTES: u64 = 6 << 20;
/// The space that appends leave free besides the reserve, so that compaction can continue.
const MIN_FREE_BYTES: u64 = 1 << 20;

/// Fewer free pages are not worth a checkpoint.
const MIN_RECLAIMED_BYTES: u64 = 256 << 10;
/// Bounds the growth of the log, and how long other writes wait.
const PAGES_PER_STEP: u32 = 256;
/// A file with less content is rebuilt in memory, and needs no temporary directory.
const MAX_IN_MEMORY_REBUILD_BYTES: u64 = 32 << 20;
const CHECKPOINT_TIMEOUT: Duration = Duration::from_millis(250);

const AUTO_VACUUM_NONE: u64 = 0;

fn get_file_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

fn build_reserve_path(directory: &Path) -> PathBuf {
    directory.join(RESERVE_FILE_NAME)
}

/// Returns the size of the database files and their logs.
pub(super) fn measure_store_bytes(directory: &Path) -> u64 {
    let paths = StoreFile::ALL.map(|file| directory.join(file.name()));
    paths.iter().map(|path| get_file_bytes(path) + get_file_bytes(&build_wal_path(path))).sum()
}

/// Adapts the reserve to the size of the store. Fails if the disk is too full for further appends.
pub(super) fn update_reserve(directory: &Path) -> Result<(), StorageError> {
    let path = build_reserve_path(directory);
    let reserved_bytes = get_file_bytes(&path);
    let required_bytes = measure_store_bytes(directory)
        .next_multiple_of(MIN_RESERVE_BYTES)
        .clamp(MIN_RESERVE_BYTES, MAX_RESERVE_BYTES);
    let min_free_bytes = MIN_FREE_BYTES + required_bytes.saturating_sub(reserved_bytes);
    if let Some(free_bytes) = get_free_disk_bytes(directory).filter(|bytes| *bytes < min_free_bytes) {
        let cause = format!(
            "its disk is full, with {:.1} MB free; free some space, for example with `tidemill delete`",
            free_bytes as f64 / 1e6
        );
        return Err(StorageError::sqlite_unavailable(directory, cause));
    }
    if required_bytes != reserved_bytes {
        resize_reserve_file(&path, required_bytes);
    }
    Ok(())
}

/// Removes the reserve if the disk has too little space for a deletion.
pub(crate) fn release_reserve_if_full(directory: &Path) {
    if get_free_disk_bytes(directory).is_some_and(|free_bytes| free_bytes < MAX_RESERVE_BYTES) {
        let _ = fs::remove_file(build_reserve_path(directory));
    }
}

/// How the pages of a file are used.
pub(super) struct PageUsage {
    used_bytes: u64,
    free_bytes: u64,
    /// False for a file that was created in format 1, until it is rebuilt.
    pub can_shrink: bool,
}

impl PageUsage {
    pub fn read(connection: &Connection) -> rusqlite::Result<PageUsage> {
        let page_bytes = read_pragma(connection, "page_size")?;
        let free_bytes = read_pragma(connection, "freelist_count")? * page_bytes;
        Ok(PageUsage {
            used_bytes: (read_pragma(connection, "page_count")? * page_bytes).saturating_sub(free_bytes),
            free_bytes,
            can_shrink: read_pragma(connection, "auto_vacuum")? != AUTO_VACUUM_NONE,
        })
    }

    pub fn has_free_pages(&self) -> bool {
        self.free_bytes > 0
    }

    pub fn is_worth_reclaiming(&self) -> bool {
        self.free_bytes >= MIN_RECLAIMED_BYTES
    }

    pub fn is_mostly_free(&self) -> bool {
        self.free_bytes >= self.used_bytes
    }
}

/// Moves some pages from the end of the file into free ones. The file shrinks at the next checkpoint.
pub(super) fn run_vacuum_step(connection: &Connection) -> rusqlite::Result<()> {
    // A checkpoint lets this step reuse the log's space. On a full disk the step may succeed without it.
    let _ = connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
    connection.pragma(None, "incremental_vacuum", PAGES_PER_STEP, |_| Ok(()))
}

/// Rewrites the file without its free pages, and so that it can shrink from then on. Returns false, without a
/// write, if the disk lacks space for a temporary copy and for the log.
pub(super) fn rebuild_file(
    connection: &Connection,
    path: &Path,
    usage: &PageUsage,
) -> rusqlite::Result<bool> {
    if get_free_disk_bytes(path).is_some_and(|free_bytes| free_bytes < 2 * usage.used_bytes) {
        return Ok(false);
    }
    let temp_store = if usage.used_bytes <= MAX_IN_MEMORY_REBUILD_BYTES { "MEMORY" } else { "FILE" };
    connection.execute_batch(&format!(
        "PRAGMA temp_store = {temp_store}; PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
    ))?;
    Ok(true)
}

/// Shrinks the file and empties its log, unless another connection delays that. A later checkpoint does it then.
pub(super) fn truncate_wal(connection: &Connection) -> rusqlite::Result<()> {
    connection.busy_timeout(CHECKPOINT_TIMEOUT)?;
    let result = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    connection.busy_timeout(BUSY_TIMEOUT).and(result)
}
