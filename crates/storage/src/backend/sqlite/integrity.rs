//! Detects missing and truncated files, which SQLite would treat as empty or fail on only later.
//!
//! Database files are accessed only through SQLite and `stat`, because closing any other descriptor of such a
//! file would release the locks that this process holds on it.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, ErrorCode, config::DbConfig};

use super::{
    connection::{Access, build_wal_path, connect},
    layout::{SCHEMA_VERSION, StoreFile, list_tables, read_pragma, read_schema_version},
};
use crate::error::StorageError;

const WAL_HEADER_BYTES: u64 = 32;
const WAL_FRAME_HEADER_BYTES: u64 = 24;
/// SQLite never writes the page at this offset, which it uses for locks.
const LOCK_PAGE_OFFSET: u64 = 1 << 30;

#[derive(Debug, PartialEq)]
enum FileState {
    Missing,
    /// The file exists, but has no schema.
    Uninitialized,
    Damaged(String),
    Intact {
        has_rows: bool,
    },
}

/// Returns each file that cannot be opened without a loss, with a predicate such as "is missing".
///
/// The list is empty for a new store, and for one whose creation was interrupted. The caller must keep other
/// processes from creating files meanwhile.
pub(crate) fn list_damaged_files(
    directory: &Path,
    access: Access,
) -> Result<Vec<(PathBuf, String)>, StorageError> {
    let paths = StoreFile::ALL.map(|file| directory.join(file.name()));
    let states = StoreFile::ALL.iter().zip(&paths).map(|(file, path)| inspect_file(*file, path, access));
    let states: Vec<FileState> = states.collect::<Result<_, _>>()?;
    if is_being_created(&states) {
        return Ok(Vec::new());
    }
    let describe_damage = |state| match state {
        FileState::Missing => Some("is missing".to_owned()),
        FileState::Uninitialized => Some("is empty".to_owned()),
        FileState::Damaged(cause) => Some(cause),
        FileState::Intact { .. } => None,
    };
    Ok(paths
        .into_iter()
        .zip(states)
        .filter_map(|(path, state)| Some((path, describe_damage(state)?)))
        .collect())
}

/// Files are created one after another, and no row is written before the last one is complete.
fn is_being_created(states: &[FileState]) -> bool {
    let created_count =
        states.iter().take_while(|state| **state == FileState::Intact { has_rows: false }).count();
    let remaining = &states[created_count..];
    let remaining = remaining.strip_prefix(&[FileState::Uninitialized]).unwrap_or(remaining);
    remaining.iter().all(|state| *state == FileState::Missing)
}

fn inspect_file(file: StoreFile, path: &Path, access: Access) -> Result<FileState, StorageError> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(FileState::Missing),
        Err(error) => return Err(StorageError::sqlite_unavailable(path, error)),
        // Opening it would delete its write-ahead log. SQLite takes a file of one byte for an empty one.
        Ok(metadata) if metadata.len() <= 1 => return Ok(FileState::Uninitialized),
        Ok(_) => {}
    }
    let inspect = || {
        let connection = connect(path, access)?;
        // A checkpoint would pad a truncated file with zeros, and so hide the truncation from the next start.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // The snapshot keeps other processes from truncating the file or resetting its log.
        let transaction = connection.unchecked_transaction()?;
        let version = read_schema_version(&transaction)?;
        Ok((
            version,
            (version <= SCHEMA_VERSION)
                .then(|| inspect_contents(file, path, &transaction, version))
                .transpose()?,
        ))
    };
    match inspect() {
        Ok((_, Some(state))) => Ok(state),
        Ok((found, None)) => Err(StorageError::UnsupportedVersion {
            subject: path.display().to_string(),
            found,
            supported: SCHEMA_VERSION,
        }),
        Err(rusqlite::Error::SqliteFailure(error, _))
            if matches!(error.code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) =>
        {
            Ok(FileState::Damaged("is truncated, or its header or schema is corrupt".to_owned()))
        }
        Err(error) => Err(StorageError::sqlite_unavailable(path, error)),
    }
}

fn inspect_contents(
    file: StoreFile,
    path: &Path,
    connection: &Connection,
    version: i32,
) -> rusqlite::Result<FileState> {
    let tables = list_tables(connection)?;
    if version <= 0 {
        let damaged = || FileState::Damaged(format!("has the invalid schema version {version}"));
        return Ok(if tables.is_empty() { FileState::Uninitialized } else { damaged() });
    }
    if let Some(table) = file.list_initial_tables().find(|table| !tables.contains(*table)) {
        return Ok(FileState::Damaged(format!("lacks the table {table}")));
    }
    if let lost_count @ 1.. = count_lost_pages(path, connection)? {
        return Ok(FileState::Damaged(format!("is truncated by {lost_count} pages")));
    }
    // A table that cannot be read is not known to be empty. Its damage affects only its own documents.
    let is_empty = |table| {
        connection.query_row(&format!("SELECT NOT EXISTS (SELECT 1 FROM {table})"), [], |row| row.get(0))
    };
    Ok(FileState::Intact {
        has_rows: !file.list_initial_tables().all(|table| is_empty(table).unwrap_or(false)),
    })
}

/// Counts the pages that are neither wholly in the file nor in its write-ahead log.
fn count_lost_pages(path: &Path, connection: &Connection) -> rusqlite::Result<u64> {
    let page_bytes = read_pragma(connection, "page_size")?;
    let page_count = read_pragma(connection, "page_count")?;
    let count_file_pages = || fs::metadata(path).map_or(0, |metadata| metadata.len() / page_bytes);
    if count_file_pages() >= page_count {
        return Ok(0);
    }
    let logged_pages = list_logged_pages(path, page_bytes).unwrap_or_default();
    let lock_page = LOCK_PAGE_OFFSET / page_bytes + 1;
    let absent_count = (count_file_pages() + 1..=page_count)
        .filter(|page| *page != lock_page && !logged_pages.contains(page))
        .count() as u64;
    // A page that one transaction allocates and frees is not logged, and exists only after a checkpoint.
    let unwritten_count =
        if logged_pages.is_empty() { 0 } else { read_pragma(connection, "freelist_count")? };
    Ok(if absent_count > unwritten_count { absent_count } else { 0 })
}

/// Returns the page numbers of the frames in the write-ahead log. See <https://sqlite.org/fileformat2.html>.
fn list_logged_pages(path: &Path, page_bytes: u64) -> io::Result<HashSet<u64>> {
    let wal = File::open(build_wal_path(path))?;
    let mut salt = [0; 8];
    wal.read_exact_at(&mut salt, 16)?;
    let mut pages = HashSet::new();
    let mut offset = WAL_HEADER_BYTES;
    let mut frame_header = [0; 16];
    // A frame with another salt precedes the last reset of the log.
    while wal.read_exact_at(&mut frame_header, offset).is_ok() && frame_header[8..] == salt {
        let [first, second, third, fourth, ..] = frame_header;
        pages.insert(u32::from_be_bytes([first, second, third, fourth]).into());
        offset += WAL_FRAME_HEADER_BYTES + page_bytes;
    }
    Ok(pages)
}
