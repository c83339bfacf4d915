//! The protocol of one run of a refresh job.
//!
//! 1. Read the job's invalidations.
//! 2. List the revisions of the view documents, and only then read the samples.
//! 3. Write each document if its revision is unchanged.
//! 4. Check for concurrent changes, store invalidations for what remains, and only then delete the
//!    invalidations that were read.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::IgnoredAny;
use tidemill_core::{SeriesName, TimeRange, Timestamp};
use tidemill_policy::{Policy, ViewKind};

use super::rewrite::{ViewRewrite, write_rewrites};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    catalog::{Catalog, SeriesMetadata},
    damage::report::DamageLog,
    database::Database,
    error::StorageError,
    invalidation::{
        InvalidatedRange, Invalidation, InvalidationBatch, RefreshJob, add_invalidations, read_invalidations,
    },
    read::{PendingSnapshot, Reader, ValidationScope},
};

pub struct SeriesRewriteRequest<'a> {
    pub series: &'a SeriesMetadata,
    pub view: ViewKind,
    /// All documents that start in this range are listed. Later ones are listed up to a limit.
    pub required_range: TimeRange,
}

/// Concurrent changes that may have made the written documents wrong.
#[derive(Debug)]
pub struct RefreshConflicts {
    /// The policy changed, or another process handled the same invalidations, and this refresh may have
    /// recreated a document that the other had deleted. This affects every refreshed range.
    pub is_superseded: bool,
    /// The series that were mutated after their catalog entries were read.
    pub mutated_series: Vec<SeriesName>,
}

/// One run of a refresh job. If it is dropped before [`Refresh::finish`], the invalidations stay stored.
pub struct Refresh {
    catalog: Catalog,
    policy: Arc<Policy>,
    invalidation_keys: Vec<String>,
    opened_series: Vec<Arc<SeriesMetadata>>,
    /// Defers the validation of `opened_series` to [`Refresh::finish`].
    scope: ValidationScope,
}

impl Refresh {
    pub(super) async fn begin(
        catalog: &Catalog,
        job: &RefreshJob,
    ) -> Result<(Refresh, Vec<(InvalidatedRange, Timestamp)>), StorageError> {
        let InvalidationBatch { keys, ranges } = read_invalidations(catalog.database(), job).await?;
        let policy = catalog.get_policy().await?;
        Ok((
            Refresh {
                catalog: catalog.clone(),
                policy,
                invalidation_keys: keys,
                opened_series: Vec::new(),
                scope: ValidationScope::open(),
            },
            ranges,
        ))
    }

    /// The policy as of the start of the refresh.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Returns a rewrite and a snapshot for each of `requests`, in order, and lists up to `concurrency`
    /// rewrites at a time. There is no rewrite for [`ViewKind::Fleet`], whose documents belong to groups.
    pub async fn open_series(
        &mut self,
        requests: Vec<SeriesRewriteRequest<'_>>,
        concurrency: usize,
    ) -> Result<Vec<(Option<ViewRewrite>, PendingSnapshot)>, StorageError> {
        let database = &self.catalog.database().with_read_batching();
        let list_revisions = |index: usize| {
            let SeriesRewriteRequest { series, view, required_range } = requests[index];
            async move {
                if view == ViewKind::Fleet {
                    return Ok(None);
                }
                ViewRewrite::list_revisions(database, view, series.name.as_str(), required_range)
                    .await
                    .map(Some)
            }
        };
        let rewrites: Vec<_> =
            stream::iter(0..requests.len()).map(list_revisions).buffered(concurrency).try_collect().await?;

        let series_by_name: BTreeMap<_, _> =
            requests.iter().map(|request| (&request.series.name, request.series)).collect();
        let series_list = Vec::from_iter(series_by_name.values().copied());
        let snapshots = create_tolerant_reader(database)
            .with_scope(&self.scope)
            .open_pending_snapshots(&series_list)
            .await?;
        self.opened_series.extend(snapshots.iter().map(|snapshot| Arc::clone(&snapshot.series)));
        let snapshots_by_name: BTreeMap<_, _> = series_by_name.into_keys().zip(snapshots).collect();
        let snapshots = requests.iter().map(|request| snapshots_by_name[&request.series.name].clone());
        Ok(rewrites.into_iter().zip(snapshots).collect())
    }

    /// Returns the rewrite of the `fleet` documents of `group` that start at or after `from`, and the
    /// reader with which to read the group's series afterwards.
    pub async fn open_group(
        &self,
        group: &str,
        from: Timestamp,
    ) -> Result<(ViewRewrite, Reader), StorageError> {
        let database = self.catalog.database();
        let rewrite =
            ViewRewrite::list_revisions(database, ViewKind::Fleet, group, TimeRange { from, to: from })
                .await?;
        Ok((rewrite, create_tolerant_reader(database)))
    }

    /// Executes the planned writes, and returns for each rewrite whether it had no conflict.
    pub async fn write_rewrites(&self, rewrites: Vec<ViewRewrite>) -> Result<Vec<bool>, StorageError> {
        write_rewrites(self.catalog.database(), rewrites).await
    }

    /// Replaces the invalidations that were read with those that `list_remaining` returns. These must
    /// cover all ranges that were not refreshed, or that the conflicts affect.
    pub async fn finish(
        self,
        list_remaining: impl FnOnce(RefreshConflicts) -> Vec<Invalidation>,
    ) -> Result<(), StorageError> {
        drop(self.scope);
        let database = self.catalog.database();
        let opened_series: Vec<&SeriesMetadata> = self.opened_series.iter().map(Arc::as_ref).collect();
        let mutated_series = self.catalog.find_stale_series(&opened_series).await?;
        let query = DocumentQuery::Keys(self.invalidation_keys.clone());
        let stored_count =
            database.find::<IgnoredAny>(Collection::Invalidations, query, Projection::Header).await?.len();
        let is_superseded =
            stored_count != self.invalidation_keys.len() || self.catalog.get_policy().await? != self.policy;
        add_invalidations(database, list_remaining(RefreshConflicts { is_superseded, mutated_series }))
            .await?;
        database.delete(Collection::Invalidations, self.invalidation_keys).await
    }
}

/// A damaged range becomes a gap in the views, so that it does not stop the other series of a job.
fn create_tolerant_reader(database: &Database) -> Reader {
    Reader::new(database).with_damage_log(Some(DamageLog::default()))
}
