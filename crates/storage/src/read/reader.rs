//! The handle that reads series, in the order that makes every acknowledged record visible.
//!
//! A read takes the catalog entry, then the journal, then the documents: if the documents came first, a
//! compaction in between would hide records. They are accessible only through a [`SeriesSnapshot`], which
//! exists only once the journal has been read. Finally the entry's epoch is validated, because a
//! concurrent purge may have removed documents. See [`super::validation`].

use std::sync::Arc;

use bson::RawDocumentBuf;
use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tidemill_core::{Record, SeriesName, TimeRange, VALID_TIME_RANGE};
use tidemill_policy::ViewKind;

use super::validation::{ScopeHandle, ValidationScope};
use crate::{
    backend::{Collection, DocumentQuery, Projection},
    catalog::{Catalog, SeriesMetadata},
    damage::{
        extent::locate_error,
        quarantine::read_intact_journal,
        report::{DamageLog, DamagedRange},
    },
    database::Database,
    document::Stored,
    error::StorageError,
    journal::JournalRecords,
};

/// The number of series that share one read of their partitions.
const JOURNAL_READ_BATCH_SIZE: usize = 1000;

/// Read-only access to the catalog, the records of series and view documents.
#[derive(Clone)]
pub struct Reader {
    catalog: Catalog,
    scope: ScopeHandle,
    damage_log: Option<DamageLog>,
}

impl Reader {
    pub(crate) fn new(database: &Database) -> Reader {
        Reader { catalog: Catalog::new(database), scope: ScopeHandle::default(), damage_log: None }
    }

    /// With a log, the reader is tolerant: it returns a damaged range as a gap, and adds it to the log. Without
    /// one, a read of such a range fails with [`StorageError::Damaged`].
    pub fn with_damage_log(&self, damage_log: Option<DamageLog>) -> Reader {
        Reader { damage_log, ..self.clone() }
    }

    /// Passes an `error` from reading `range` of `series` to the damage log, or returns it.
    fn tolerate_damage(
        &self,
        error: StorageError,
        series: &SeriesName,
        range: TimeRange,
    ) -> Result<(), StorageError> {
        match (locate_error(error, series, || range), &self.damage_log) {
            (StorageError::Damaged(damage), Some(log)) => {
                log.add_range(DamagedRange { series: series.clone(), ..*damage });
                Ok(())
            }
            (error, _) => Err(error),
        }
    }

    /// Returns a reader whose snapshots leave their validation to the owner of `scope`.
    pub(crate) fn with_scope(&self, scope: &ValidationScope) -> Reader {
        Reader { scope: scope.create_handle(), ..self.clone() }
    }

    async fn validate_scope(&self, scope: ValidationScope) -> Result<(), StorageError> {
        let series_list = scope.close();
        self.catalog.validate_epochs(&Vec::from_iter(series_list.iter().map(Arc::as_ref))).await
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Runs `read` on a snapshot of `series`. Fails with [`StorageError::StaleCatalogEntry`] if the series,
    /// or one that was opened through [`SeriesSnapshot::reader`], was mutated before `read` completed.
    pub async fn read_series<R: Record, T, E: From<StorageError>, F: Future<Output = Result<T, E>>>(
        &self,
        series: SeriesMetadata,
        read: impl FnOnce(SeriesSnapshot<R>) -> F,
    ) -> Result<T, E> {
        let scope = ValidationScope::open();
        let snapshot = self.with_scope(&scope).open_snapshot(series).await?;
        let value = read(snapshot).await?;
        self.validate_scope(scope).await?;
        Ok(value)
    }

    /// Runs `read` on a snapshot of each of `series_list`, up to `concurrency` at a time with batched
    /// database requests. Passes each result to `consume` in order, with the index of its series.
    ///
    /// The epochs are validated after `consume` has seen the results, so these are valid only if the
    /// whole call succeeds.
    pub async fn for_each_series<R: Record, T, E: From<StorageError>, F: Future<Output = Result<T, E>>>(
        &self,
        series_list: &[&SeriesMetadata],
        concurrency: usize,
        read: impl Fn(SeriesSnapshot<R>) -> F,
        mut consume: impl FnMut(usize, T) -> Result<(), E>,
    ) -> Result<(), E> {
        let batching_reader = Reader::new(&self.catalog.database().with_read_batching())
            .with_damage_log(self.damage_log.clone());
        for chunk_start in (0..series_list.len()).step_by(JOURNAL_READ_BATCH_SIZE) {
            let chunk =
                &series_list[chunk_start..series_list.len().min(chunk_start + JOURNAL_READ_BATCH_SIZE)];
            let journal_records = read_intact_journal(&self.catalog, chunk).await?;
            let scope = ValidationScope::open();
            let reader = batching_reader.with_scope(&scope);
            let read_one = |index: usize| {
                let future = SeriesSnapshot::new(
                    reader.clone(),
                    Arc::new(chunk[index].clone()),
                    &journal_records[index],
                )
                .map(&read);
                async move { Ok::<_, E>((chunk_start + index, future?.await?)) }
            };
            let mut results = stream::iter(0..chunk.len()).map(read_one).buffered(concurrency);
            while let Some(result) = results.next().await {
                let (index, value) = result?;
                consume(index, value)?;
            }
            self.validate_scope(scope).await?;
        }
        Ok(())
    }

    /// Opens a snapshot, each of whose reads fails with [`StorageError::StaleCatalogEntry`] if `series` has
    /// been mutated. [`Reader::read_series`] validates several reads with one request.
    pub async fn open_snapshot<R: Record>(
        &self,
        series: SeriesMetadata,
    ) -> Result<SeriesSnapshot<R>, StorageError> {
        let journal_records = read_intact_journal(&self.catalog, &[&series]).await?.remove(0);
        SeriesSnapshot::new(self.clone(), Arc::new(series), &journal_records)
    }

    /// Reads the journal once for all of `series_list`, and returns their snapshots in the same order.
    pub(crate) async fn open_pending_snapshots(
        &self,
        series_list: &[&SeriesMetadata],
    ) -> Result<Vec<PendingSnapshot>, StorageError> {
        let journal_records = read_intact_journal(&self.catalog, series_list).await?;
        let snapshots = series_list.iter().zip(journal_records).map(|(series, records)| PendingSnapshot {
            reader: self.clone(),
            series: Arc::new((*series).clone()),
            journal_records: Arc::new(records),
        });
        Ok(snapshots.collect())
    }

    /// Returns the stored document of `view` with `key`, or `None` if it is not materialized.
    pub async fn get_view_document(
        &self,
        view: ViewKind,
        key: String,
    ) -> Result<Option<RawDocumentBuf>, StorageError> {
        let database = self.catalog.database();
        if !database.materializes_views() {
            return Ok(None);
        }
        let document = database
            .find_raw(Collection::View(view), DocumentQuery::Keys(vec![key]), Projection::Full)
            .await?
            .pop();
        match document.as_ref().map(|document| Stored::<IgnoredAny>::decode(document)) {
            // The caller computes a missing document from the samples.
            Some(Err(StorageError::Corrupt { .. })) => Ok(None),
            Some(Err(error)) => Err(error),
            _ => Ok(document),
        }
    }
}

/// A snapshot whose journal records are still packed, and take about a tenth of the memory.
#[derive(Clone)]
pub struct PendingSnapshot {
    reader: Reader,
    pub(crate) series: Arc<SeriesMetadata>,
    journal_records: Arc<JournalRecords>,
}

impl PendingSnapshot {
    pub fn decode<R: Record>(&self) -> Result<SeriesSnapshot<R>, StorageError> {
        SeriesSnapshot::new(self.reader.clone(), Arc::clone(&self.series), &self.journal_records)
    }
}

/// A series' catalog entry and journal records, with access to its documents. Cheap to clone.
#[derive(Clone)]
pub struct SeriesSnapshot<R> {
    reader: Reader,
    series: Arc<SeriesMetadata>,
    journal_records: Arc<Vec<R>>,
}

impl<R: Record> SeriesSnapshot<R> {
    /// `journal_records` must have been read after `series`. They are ignored if it is not of `R`'s kind.
    fn new(
        reader: Reader,
        series: Arc<SeriesMetadata>,
        journal_records: &JournalRecords,
    ) -> Result<Self, StorageError> {
        let mut records = Vec::new();
        if series.kind == R::KIND {
            match journal_records.unpack(&series.name, &series.mutations) {
                Ok((unpacked, _)) => records = unpacked,
                Err(error) => reader.tolerate_damage(error, &series.name, VALID_TIME_RANGE)?,
            }
        }
        reader.scope.register_series(&series);
        Ok(SeriesSnapshot { reader, series, journal_records: Arc::new(records) })
    }

    pub fn series(&self) -> &Arc<SeriesMetadata> {
        &self.series
    }

    /// The normalized records from the journal. The documents may hold some of them too.
    pub fn journal_records(&self) -> &[R] {
        &self.journal_records
    }

    /// Returns the ranges in which readings may be missing: the series' losses, and the damage that a tolerant
    /// reader has skipped so far.
    pub fn list_incomplete_ranges(&self) -> Vec<TimeRange> {
        let damage = self.reader.damage_log.iter().flat_map(|log| log.list_ranges(&self.series.name));
        self.series
            .list_losses()
            .iter()
            .filter_map(|loss| loss.get_gap_range())
            .chain(damage.map(|damage| damage.range))
            .collect()
    }

    /// Returns `error`, from a read of `range`, unless it is damage and the reader is tolerant.
    pub(super) fn tolerate_damage(&self, error: StorageError, range: TimeRange) -> Result<(), StorageError> {
        self.reader.tolerate_damage(error, &self.series.name, range)
    }

    /// The reader for related series, which shares this snapshot's request batching and validation.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub(crate) fn database(&self) -> &Database {
        self.reader.catalog.database()
    }

    pub(super) fn is_validation_deferred(&self) -> bool {
        self.reader.scope.is_open()
    }

    /// Returns `result` once it is validated. Every read of documents must pass through this method.
    pub(super) async fn validate_read<T>(&self, result: T) -> Result<T, StorageError> {
        if !self.is_validation_deferred() {
            self.validate_epoch().await?;
        }
        Ok(result)
    }

    /// Fails with [`StorageError::StaleCatalogEntry`] if the series was mutated after its entry was read.
    pub(crate) async fn validate_epoch(&self) -> Result<(), StorageError> {
        self.reader.catalog.validate_epochs(&[&self.series]).await
    }
}
