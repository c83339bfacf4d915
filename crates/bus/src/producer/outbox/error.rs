//! The errors of an outbox.

use std::{
    io,
    path::{Path, PathBuf},
};

use tidemill_sqlite::FileError;

/// The first field of each variant is the path of the outbox file.
#[derive(Debug, thiserror::Error)]
pub enum OutboxError {
    #[error("cannot open the outbox {0}: {1}")]
    Open(PathBuf, io::Error),
    #[error("another process is using the outbox {0}; give each process its own --data-dir")]
    InUse(PathBuf),
    #[error(
        "the outbox {path} has format version {found}, but this build supports up to {supported}; upgrade tidemill"
    )]
    UnsupportedVersion { path: PathBuf, found: i32, supported: i32 },
    #[error("cannot sync the outbox {0} to disk: {1}")]
    Sync(PathBuf, io::Error),
    #[error("cannot use the outbox {0}: {1}")]
    Sqlite(PathBuf, rusqlite::Error),
}

impl OutboxError {
    pub(super) fn from_file_error(path: &Path, error: FileError) -> OutboxError {
        let path = path.to_owned();
        match error {
            FileError::Io(error) => OutboxError::Open(path, error),
            FileError::Sqlite(error) => OutboxError::Sqlite(path, error),
            FileError::UnsupportedVersion { found, supported } => {
                OutboxError::UnsupportedVersion { path, found, supported }
            }
        }
    }
}
