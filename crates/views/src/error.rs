//! Errors of reading views.

use tidemill_query::{QueryError, RetryableError};
use tidemill_storage::StorageError;

#[derive(Debug, thiserror::Error)]
pub enum ViewError {
    #[error("no rule defines the fleet group {0:?}; omit the parameter \"group\" to list the groups")]
    GroupNotFound(String),
    #[error("there is no document {0:?}; its window is open or has no samples")]
    DocumentNotFound(String),
    #[error("none of the selected series is in a fleet group; enable fleet in a [[series]] rule")]
    NoFleetGroup,
    #[error(transparent)]
    Query(#[from] QueryError),
}

impl From<StorageError> for ViewError {
    fn from(error: StorageError) -> ViewError {
        ViewError::Query(error.into())
    }
}

impl RetryableError for ViewError {
    fn is_retryable(&self) -> bool {
        matches!(self, ViewError::Query(error) if error.is_retryable())
    }
}
