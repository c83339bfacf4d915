//! The embedded store's directory: its lock, and the marker that it has moved to MongoDB.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use tempfile::TempDir;
use tidemill_runtime::files::{chown_files_to_directory_owner, create_private_directory, write_private_file};

use super::layout::StoreFile;
use crate::{damage::report::Damage, error::StorageError};

/// Every process that has the store open holds a lock on this file.
const LOCK_FILE_NAME: &str = "lock";
/// Contains the name of the store that replaced this one.
const MOVED_MARKER_FILE_NAME: &str = "moved";

#[derive(Clone, Copy)]
pub(crate) enum LockMode {
    Shared,
    Exclusive,
}

pub(crate) struct LockedDirectory {
    pub path: PathBuf,
    pub inode: u64,
    /// False on a read-only file system, and without the permission to write.
    pub is_writable: bool,
    /// The files that were damaged when the store was opened.
    pub file_damage: Vec<Damage>,
    /// If set, it is opened in place of the damaged files.
    pub salvaged_copy: Option<TempDir>,
    _lock_file: Option<File>,
}

fn is_store_writable(directory: &Path) -> bool {
    let paths = StoreFile::ALL.map(|file| directory.join(file.name()));
    paths.iter().map(PathBuf::as_path).chain([directory]).all(|path| {
        !matches!(rustix::fs::access(path, rustix::fs::Access::WRITE_OK), Err(Errno::ROFS | Errno::ACCESS))
    })
}

impl LockedDirectory {
    /// Creates `path` if necessary and locks it. Fails if the store has moved.
    pub fn lock(path: &Path, mode: LockMode) -> Result<LockedDirectory, StorageError> {
        let convert_error = |error: io::Error| StorageError::sqlite_unavailable(path, error);
        create_private_directory(path).map_err(convert_error)?;
        let path = path.canonicalize().map_err(convert_error)?;
        let is_writable = is_store_writable(&path);
        let mut options = File::options();
        let lock_file = match options
            .read(true)
            .append(is_writable)
            .create(is_writable)
            .open(path.join(LOCK_FILE_NAME))
        {
            Err(error) if !is_writable && error.kind() == ErrorKind::NotFound => None,
            result => Some(result.map_err(convert_error)?),
        };
        let (lock_result, conflict_cause) = match mode {
            LockMode::Shared => (
                lock_file.as_ref().map_or(Ok(()), File::try_lock_shared),
                "it is being repaired, or moved to MongoDB",
            ),
            LockMode::Exclusive => (
                lock_file.as_ref().map_or(Ok(()), File::try_lock),
                "Tidemill is running on it; stop every service that uses it first",
            ),
        };
        lock_result.map_err(|error| match error {
            TryLockError::WouldBlock => StorageError::sqlite_unavailable(&path, conflict_cause),
            TryLockError::Error(error) => convert_error(error),
        })?;
        let marker_path = path.join(MOVED_MARKER_FILE_NAME);
        match fs::read_to_string(&marker_path) {
            Ok(target) => Err(StorageError::Moved { marker_path, target: target.trim().to_owned() }),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let inode = fs::metadata(&path).map_err(convert_error)?.ino();
                Ok(LockedDirectory {
                    path,
                    inode,
                    is_writable,
                    file_damage: Vec::new(),
                    salvaged_copy: None,
                    _lock_file: lock_file,
                })
            }
            Err(error) => Err(convert_error(error)),
        }
    }

    /// Transfers the files to the directory's owner. SQLite assigns the files that it creates later to
    /// the owner of their database file.
    pub fn chown_files(&self) -> Result<(), StorageError> {
        chown_files_to_directory_owner(&self.path)
            .map_err(|error| StorageError::sqlite_unavailable(&self.path, error))
    }

    /// Makes every later [`LockedDirectory::lock`] fail with an error that names `target_name`.
    pub fn write_moved_marker(&self, target_name: &str) -> Result<(), StorageError> {
        write_private_file(&self.path.join(MOVED_MARKER_FILE_NAME), target_name)
            .map_err(|error| StorageError::sqlite_unavailable(&self.path, format!("{error:#}")))
    }
}
