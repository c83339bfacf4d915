//! The store's format version, and the migrations between versions.

mod checksums;
mod renamed_gaps;
mod runner;

use async_trait::async_trait;
pub(crate) use checksums::upgrade_document;
pub(crate) use runner::{FORMAT_VERSION_KEY, Migration, VersionedBackend};

use crate::{backend::Backend, error::StorageError};

/// The migration at index `i` converts version `i + 1` to version `i + 2`. Append only.
pub(crate) const MIGRATIONS: &[&dyn Migration] = &[&ToFormat2];

struct ToFormat2;

#[async_trait]
impl Migration for ToFormat2 {
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError> {
        let next_cursor = checksums::AddChecksums.run_batch(backend, cursor).await?;
        if next_cursor.is_none() {
            renamed_gaps::transfer_renamed_gaps(backend).await?;
        }
        Ok(next_cursor)
    }
}
