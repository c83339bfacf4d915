//! Tells a damaged file from a failure of its environment.

use std::io;

use rusqlite::{Error, ErrorCode, ffi};

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sqlite(#[from] Error),
    #[error(
        "the file has format version {found}, but this build supports up to {supported}; upgrade tidemill"
    )]
    UnsupportedVersion { found: i32, supported: i32 },
}

impl FileError {
    pub fn is_corruption(&self) -> bool {
        matches!(self, FileError::Sqlite(error) if is_corruption(error))
    }
}

pub fn build_corruption_error(message: impl Into<String>) -> Error {
    Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(message.into()))
}

/// A value of the wrong type, a missing row and a duplicate key also count, since the owner of an intact file
/// encounters none of them.
pub fn is_corruption(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidColumnType(..)
            | Error::IntegralValueOutOfRange(..)
            | Error::FromSqlConversionFailure(..)
            | Error::Utf8Error(..)
            | Error::QueryReturnedNoRows
    ) || matches!(
        error.sqlite_error_code(),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::ConstraintViolation)
    )
}
