//! Storage errors and their classification. No message contains a password.

use std::path::{Path, PathBuf};

use tidemill_core::SeriesName;

use crate::damage::report::DamagedRange;

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("--store is not a MongoDB URI such as mongodb://HOST/DATABASE: {0}")]
    InvalidUri(String),

    /// The database could not be reached, or refused the request. A write may still have been applied.
    #[error("cannot use {store}: {cause}")]
    Unavailable { store: String, cause: String },

    /// Other processes changed the document between each read and the conditional write that followed it.
    #[error("write conflict on {collection}/{key} after {attempts} attempts")]
    WriteConflict { collection: &'static str, key: String, attempts: usize },

    /// The series was mutated after its catalog entry was read.
    #[error("series {series} changed during the operation (epoch {expected_epoch}, now {actual_epoch})")]
    StaleCatalogEntry { series: SeriesName, expected_epoch: u32, actual_epoch: u32 },

    /// A document that had been listed was purged, or was lost in a database crash before it was synced.
    #[error("document {collection}/{key} was deleted during the read")]
    DocumentDeleted { collection: &'static str, key: String },

    #[error("the catalog generation changed during each of {attempts} attempts to append to the journal")]
    CatalogChanged { attempts: usize },

    /// Concurrent mutations left a registered series without a partition for a source that writes to it.
    #[error("the catalog entry of series {series} lists no partition for source {source_name}")]
    MissingPartition { series: SeriesName, source_name: String },

    #[error("downsampling of the rename target {target} began during the rename of series {series}")]
    RenameTargetDownsampled { series: SeriesName, target: SeriesName },

    #[error(
        "the embedded store has moved to {target}; name that with --store, or with `store` in the \
         configuration. To go back to the embedded store as it was then, delete {}",
        marker_path.display()
    )]
    Moved { marker_path: PathBuf, target: String },

    /// A file of the embedded store is missing or truncated. `cause` is a predicate, such as "is missing".
    #[error(
        "the store file {} {cause}; move the directory `store` out of the data directory and then restore a \
         backup with `tidemill restore`, or run `tidemill check --repair` to continue without what the file has lost",
        path.display()
    )]
    DamagedFile { path: PathBuf, cause: String },

    #[error("{0} is an unfinished copy, and lacks readings; run its backup, restore or migrate again")]
    IncompleteCopy(String),

    #[error(
        "{subject} has format version {found}, but this build supports up to {supported}; upgrade tidemill"
    )]
    UnsupportedVersion { subject: String, found: i32, supported: i32 },

    #[error("the stored document {key:?} is corrupt: {cause}; run `tidemill check --repair`")]
    Corrupt { key: String, cause: String },

    /// A corrupt document whose series and time range are known.
    #[error("{0}")]
    Damaged(Box<DamagedRange>),
}

impl StorageError {
    /// Whether a concurrent write or mutation caused the failure. An immediate retry is likely to succeed.
    pub fn is_conflict(&self) -> bool {
        matches!(
            self,
            Self::WriteConflict { .. }
                | Self::StaleCatalogEntry { .. }
                | Self::DocumentDeleted { .. }
                | Self::CatalogChanged { .. }
                | Self::MissingPartition { .. }
                | Self::RenameTargetDownsampled { .. }
        )
    }

    /// Whether the database is unreachable or refuses requests. A retry after a delay may succeed.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable { .. })
    }

    /// Whether repeating the same call can succeed.
    pub fn is_retryable(&self) -> bool {
        self.is_conflict() || self.is_unavailable()
    }

    /// Whether stored data is corrupt or has a newer format. No retry can succeed, but other series and
    /// partitions may be unaffected.
    pub fn is_undecodable(&self) -> bool {
        matches!(self, Self::Corrupt { .. } | Self::Damaged(_) | Self::UnsupportedVersion { .. })
    }

    /// Returns the key of the document, if the error says that one is corrupt.
    pub(crate) fn corrupt_key(&self) -> Option<&str> {
        match self {
            Self::Corrupt { key, .. } => Some(key),
            Self::Damaged(damage) => Some(&damage.key),
            _ => None,
        }
    }

    pub(crate) fn corrupt(key: &str, cause: impl ToString) -> Self {
        Self::Corrupt { key: key.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn sqlite_unavailable(path: &Path, cause: impl ToString) -> Self {
        Self::Unavailable {
            store: format!("the embedded store at {}", path.display()),
            cause: cause.to_string(),
        }
    }
}
