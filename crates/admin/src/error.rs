//! The errors of planning and executing an operation.

use std::path::PathBuf;

use tidemill_core::{NameError, SeriesName, Timestamp};
use tidemill_query::QueryError;
use tidemill_storage::{RenameError, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("there is no series {0}")]
    SeriesNotFound(SeriesName),
    #[error("no series matches {pattern:?}")]
    NoMatchingSeries { pattern: String },
    #[error("the range is empty: from must be less than to (from={from}, to={to})")]
    EmptyRange { from: Timestamp, to: Timestamp },

    #[error("cannot rename {from:?} to {to:?}: specify two sites, two devices or two series, without *")]
    InvalidRenamePrefixes { from: String, to: String },
    #[error("invalid new series name {name:?}")]
    InvalidNewName { name: String, source: NameError },
    #[error("{from} cannot be merged into {to}: {reason}")]
    MergeConflict { from: SeriesName, to: SeriesName, reason: String },

    #[error("{target:?} is not a site or a site/device")]
    InvalidOwnershipTarget { target: String },
    #[error("{target} is not shared with {login}; `tidemill device list` shows the shares")]
    NotShared { target: String, login: String },
    #[error("no device of {target} is owned by {owner}")]
    NoOwnedDevices { target: String, owner: String },

    #[error("{} contains no embedded store or backup", directory.display())]
    EmbeddedStoreNotFound { directory: PathBuf },
    #[error("{store} is empty; select another store with --store or --data-dir")]
    EmptySource { store: String },
    #[error("{store} already holds series; choose an empty target")]
    TargetNotEmpty { store: String },
    #[error("the target of a migration must be MongoDB; specify it with --store mongodb://HOST/DB")]
    TargetNotMongodb,
    #[error("the copy is incomplete; run the command again")]
    CopyFailed(#[source] StorageError),

    #[error(transparent)]
    Storage(#[from] StorageError),
    /// Never contains [`QueryError::Storage`], which converts to [`AdminError::Storage`].
    #[error(transparent)]
    Query(QueryError),
}

impl From<QueryError> for AdminError {
    fn from(error: QueryError) -> AdminError {
        match error {
            QueryError::Storage(error) => AdminError::Storage(error),
            error => AdminError::Query(error),
        }
    }
}

impl From<RenameError> for AdminError {
    fn from(error: RenameError) -> AdminError {
        match error {
            RenameError::SeriesNotFound(name) => AdminError::SeriesNotFound(name),
            RenameError::Conflict { from, to, reason } => AdminError::MergeConflict { from, to, reason },
            RenameError::Storage(error) => AdminError::Storage(error),
        }
    }
}
