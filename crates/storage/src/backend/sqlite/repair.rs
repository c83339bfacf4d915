//! Finds files of the embedded store whose structure is damaged, and rebuilds them.
//!
//! Closing a file releases all of a process's SQLite locks on it, so these functions must run before the
//! process opens the store.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rusqlite::{Connection, ErrorCode, config::DbConfig};
use tempfile::TempDir;
use tidemill_core::Timestamp;
use tidemill_sqlite::{TreeReader, append_suffix};

use super::{
    connection::{Access, connect},
    integrity::list_damaged_files,
    layout::{SCHEMA_VERSION, StoreFile, list_tables, read_schema_version},
    rows::count_inconsistent_rows,
    salvage::salvage_rows,
};
use crate::{checksum::is_bit_flip, damage::report::Damage, error::StorageError};

/// The page size, the WAL mode and the constants at offset 16. SQLite opens a file with some other values, but
/// refuses to write to it.
const HEADER_SETTINGS: [u8; 8] = [16, 0, 2, 2, 0, 64, 32, 32];

/// Verifies the structure of each file, and that its indexes and copied columns agree with its documents.
pub(crate) fn find_file_damage(directory: &Path, access: Access) -> Result<Vec<Damage>, StorageError> {
    let has_newer_version = |file: &&StoreFile| {
        let version = connect_without_checkpoint(&directory.join(file.name()), access)
            .and_then(|connection| read_schema_version(&connection));
        version.is_ok_and(|version| version > SCHEMA_VERSION)
    };
    let unopenable_files = match list_damaged_files(directory, access) {
        // A newer build would have converted the other files too.
        Err(StorageError::UnsupportedVersion { found, .. })
            if (is_bit_flip(found, SCHEMA_VERSION) || is_bit_flip(found, 1))
                && StoreFile::ALL.iter().filter(has_newer_version).count() == 1 =>
        {
            None
        }
        Err(error) if error.is_unavailable() => None,
        result => Some(result?),
    };
    let mut damage = Vec::new();
    for file in StoreFile::ALL {
        let path = directory.join(file.name());
        let listed = unopenable_files.iter().flatten().find(|(listed_path, _)| *listed_path == path);
        let cause = match listed {
            Some((_, cause)) => Some(format!("the file {cause}")),
            // The creation of the store was interrupted.
            None if unopenable_files.is_some() && fs::metadata(&path).map_or(0, |file| file.len()) == 0 => {
                None
            }
            None => inspect_file(file, &path, access)?,
        };
        damage.extend(cause.map(|cause| Damage::new(file.name(), "", cause)));
    }
    Ok(damage)
}

/// A checkpoint would write to a file that may be damaged.
fn connect_without_checkpoint(path: &Path, access: Access) -> rusqlite::Result<Connection> {
    let connection = connect(path, access)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

fn inspect_file(file: StoreFile, path: &Path, access: Access) -> Result<Option<String>, StorageError> {
    let mut settings = [0; 8];
    match File::open(path).and_then(|file| file.read_exact_at(&mut settings, 16)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(StorageError::sqlite_unavailable(path, error));
        }
        // A copy that `VACUUM INTO` made is not in WAL mode.
        _ if settings != HEADER_SETTINGS && settings != [16, 0, 1, 1, 0, 64, 32, 32] => {
            return Ok(Some("the header of the file is corrupt".to_owned()));
        }
        _ => {}
    }
    let inspect = || {
        let connection = connect_without_checkpoint(path, access)?;
        let transaction = connection.unchecked_transaction()?;
        let version = read_schema_version(&transaction)?;
        if !(1..=SCHEMA_VERSION).contains(&version) {
            return Ok(Some(format!("the file has the invalid schema version {version}")));
        }
        let finding: String = transaction.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        if finding != "ok" {
            return Ok(Some(finding.lines().last().unwrap_or_default().to_owned()));
        }
        let tables = list_tables(&transaction)?;
        for collection in file.list_collections().filter(|collection| tables.contains(collection.name())) {
            if let row_count @ 1.. = count_inconsistent_rows(&transaction, collection)? {
                return Ok(Some(format!(
                    "{row_count} rows of {} contradict their documents",
                    collection.name()
                )));
            }
        }
        rusqlite::Result::Ok(None)
    };
    inspect().or_else(|error: rusqlite::Error| match error.sqlite_error_code() {
        None
        | Some(
            ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown | ErrorCode::TooBig,
        ) => Ok(Some(error.to_string())),
        Some(_) => Err(StorageError::sqlite_unavailable(path, error)),
    })
}

/// Creates `target` with the readable rows of `source`, and with placeholders for the others.
fn salvage_file(file: StoreFile, source: &Path, target: &Path) -> Result<(), StorageError> {
    let reader = TreeReader::open(source).map_err(|error| StorageError::sqlite_unavailable(source, error))?;
    let salvage = || {
        let mut connection = connect(target, Access::ReadWrite)?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        file.update_schema(&connection)?;
        let transaction = connection.transaction()?;
        salvage_rows(&reader, &Vec::from_iter(file.list_collections()), &transaction)?;
        transaction.commit()?;
        // Closing would also checkpoint, but would not report a failure.
        connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
    };
    salvage().map_err(|error| StorageError::sqlite_unavailable(target, error))
}

fn is_listed(damage: &[Damage], file: StoreFile) -> bool {
    damage.iter().any(|damage| damage.collection == file.name())
}

/// Returns a temporary copy of the store in which the files that `damage` lists are salvaged. Writers may keep
/// using the store.
pub(crate) fn copy_salvaged_store(
    directory: &Path,
    access: Access,
    damage: &[Damage],
) -> Result<TempDir, StorageError> {
    let copy = TempDir::with_prefix_in("salvage-", directory)
        .or_else(|_| TempDir::new())
        .map_err(|error| StorageError::sqlite_unavailable(directory, error))?;
    // The catalog is last, so that it lists every series of the other files.
    for file in StoreFile::ALL.into_iter().rev() {
        let [source, target] = [directory, copy.path()].map(|directory| directory.join(file.name()));
        // SQLite would delete the log of an empty file.
        let is_empty = fs::metadata(&source).map_or(0, |file| file.len()) <= 1;
        let connection = if is_empty {
            Err(rusqlite::Error::InvalidPath(source.clone()))
        } else {
            connect_without_checkpoint(&source, access)
        };
        if is_listed(damage, file) {
            // An open read keeps a checkpoint from overwriting pages that are older than the log.
            let _ =
                connection.as_ref().map(|connection| connection.execute_batch("BEGIN; PRAGMA user_version"));
            salvage_file(file, &source, &target)?;
        } else {
            let copy_file = |connection: Connection| {
                connection.pragma_update(None, "query_only", false)?;
                connection.execute("VACUUM INTO ?", [target.to_string_lossy()])
            };
            connection
                .and_then(copy_file)
                .map_err(|error| StorageError::sqlite_unavailable(&source, error))?;
        }
    }
    Ok(copy)
}

/// Replaces each file that `damage` lists with its salvaged rows, and keeps the old file under another name.
/// No other process may have the store open.
pub(crate) fn replace_damaged_files(
    directory: &Path,
    damage: &[Damage],
    now: Timestamp,
) -> Result<(), StorageError> {
    for file in StoreFile::ALL.into_iter().filter(|file| is_listed(damage, *file)) {
        let path = directory.join(file.name());
        let convert_error = |error| StorageError::sqlite_unavailable(&path, error);
        let salvaged_path = append_suffix(&path, ".salvaged");
        // Otherwise an earlier repair was interrupted after it had moved the old file.
        if path.exists() || !salvaged_path.exists() {
            let work_directory = TempDir::with_prefix_in("salvage-", directory).map_err(convert_error)?;
            let new_path = work_directory.path().join(file.name());
            salvage_file(file, &path, &new_path)?;
            fs::rename(new_path, &salvaged_path).map_err(convert_error)?;
        }
        swap_files(directory, &path, &salvaged_path, now).map_err(convert_error)?;
    }
    Ok(())
}

/// While `path` is absent, no service starts. The old log must be gone before the new file takes its name.
fn swap_files(directory: &Path, path: &Path, salvaged_path: &Path, now: Timestamp) -> io::Result<()> {
    let old_path = append_suffix(path, &format!(".damaged-{now}"));
    let sync_directory = || File::open(directory)?.sync_all();
    sync_directory()?;
    for suffix in ["", "-wal"] {
        ignore_not_found(fs::rename(append_suffix(path, suffix), append_suffix(&old_path, suffix)))?;
    }
    ignore_not_found(fs::remove_file(append_suffix(path, "-shm")))?;
    sync_directory()?;
    fs::rename(salvaged_path, path)?;
    sync_directory()
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
