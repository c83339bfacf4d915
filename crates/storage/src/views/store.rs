//! The handle for view maintenance.

use std::collections::BTreeMap;

use tidemill_core::Timestamp;
use tidemill_policy::ViewKind;

use super::{document::format_view_key, refresh::Refresh};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    catalog::{Catalog, SeriesMetadata},
    database::Database,
    error::StorageError,
    invalidation::{self, InvalidatedRange, Invalidation, RefreshJob},
};

/// Manages invalidations, and refreshes view documents.
#[derive(Clone)]
pub struct ViewStore {
    catalog: Catalog,
}

impl ViewStore {
    pub(crate) fn new(database: &Database) -> ViewStore {
        ViewStore { catalog: Catalog::new(database) }
    }

    /// Whether the store materializes views. If not, it has no collections for them or for invalidations.
    pub fn is_enabled(&self) -> bool {
        self.catalog.database().materializes_views()
    }

    /// Returns each job that has invalidations, with the earliest time at which one is due.
    pub async fn list_jobs(&self) -> Result<BTreeMap<RefreshJob, Timestamp>, StorageError> {
        invalidation::list_jobs(self.catalog.database()).await
    }

    /// Returns the invalidated ranges of `job`, each with the time at which it is due.
    pub async fn list_invalidated_ranges(
        &self,
        job: &RefreshJob,
    ) -> Result<Vec<(InvalidatedRange, Timestamp)>, StorageError> {
        Ok(invalidation::read_invalidations(self.catalog.database(), job).await?.ranges)
    }

    pub async fn add_invalidations(&self, invalidations: Vec<Invalidation>) -> Result<(), StorageError> {
        invalidation::add_invalidations(self.catalog.database(), invalidations).await
    }

    /// Invalidates the whole history of each view of `series_list` whose settings have changed.
    pub async fn schedule_backfill(&self, series_list: &[&SeriesMetadata]) -> Result<(), StorageError> {
        invalidation::schedule_backfill(self.catalog.database(), series_list, |_| false).await
    }

    /// Returns whether series or group `target` has a document of `view` that starts before `time`.
    pub async fn has_documents_before(
        &self,
        view: ViewKind,
        target: &str,
        time: Timestamp,
    ) -> Result<bool, StorageError> {
        let to = format_view_key(target, time, view == ViewKind::Changes);
        let query = DocumentQuery::KeyRange { from: format!("{target}#"), to, limit: 1 };
        Ok(!self
            .catalog
            .database()
            .find_raw(Collection::View(view), query, Projection::Header)
            .await?
            .is_empty())
    }

    /// Starts a run of `job`, and returns it with the job's invalidated ranges and their due times.
    pub async fn begin_refresh(
        &self,
        job: &RefreshJob,
    ) -> Result<(Refresh, Vec<(InvalidatedRange, Timestamp)>), StorageError> {
        Refresh::begin(&self.catalog, job).await
    }
}
