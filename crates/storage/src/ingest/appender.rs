//! The handle that stores incoming batches.

use std::{borrow::Cow, collections::BTreeSet, time::Duration};

use tidemill_core::{
    Column, PackedColumns, Record, SeriesKind, SeriesName, Timestamp, mutations::RenamedRecords,
    reject::KeptReject,
};
use tokio::time::Instant;

use super::{
    registration::register_series,
    rejects::{BatchRejects, RejectedColumn, apply_mutations},
    route_cache::RouteCache,
};
use crate::{
    catalog::{Catalog, SeriesMetadata, SeriesRegistration},
    clock::StoreClock,
    database::Database,
    error::StorageError,
    journal::{JournalBatch, append_batch},
    metadata::check_complete,
    ownership::OwnershipGuard,
    partition::PartitionId,
    purge::append_to_rename_targets,
    rejection::{Rejection, record_rejections},
};

/// Limits how long a mutation goes unnoticed if its process died before it changed the catalog generation.
const CACHE_TTL: Duration = Duration::from_mins(10);
const MAX_APPEND_ATTEMPTS: usize = 8;

/// The columns of one batch.
pub struct SourceBatch<'a, R> {
    /// `<site>/<source>`.
    pub source: &'a str,
    /// When the source accepted the batch, by its own clock, or 0 if it states no time.
    pub accepted_at: Timestamp,
    pub columns: &'a PackedColumns<R>,
}

/// All fields but `rejected_columns` and `kept_rejects` include every attempt since the previous successful append. A failed
/// attempt may have registered series and written entries, which still need compaction.
#[derive(Debug, Default)]
pub struct AppendOutcome {
    /// One list for each batch, in order.
    pub rejected_columns: Vec<Vec<RejectedColumn>>,
    /// The records that `rejected_columns` counts, for the caller to keep. A `topic` is empty unless the column
    /// stated one.
    pub kept_rejects: Vec<Vec<KeptReject>>,
    /// The number of records that were written to the journal, duplicates included.
    pub record_count: usize,
    /// The partition and the uncompressed size of each new journal entry.
    pub entry_sizes: Vec<(PartitionId, usize)>,
    pub partitions_with_new_series: BTreeSet<PartitionId>,
}

/// Returns the time that decides which tombstones apply to a batch. A source whose clock is ahead, or
/// that states no time, must not escape a later deletion.
pub fn clamp_accepted_at(accepted_at: Timestamp, now: Timestamp) -> Timestamp {
    if accepted_at == Timestamp::UNIX_EPOCH { now } else { accepted_at.min(now) }
}

/// A column whose partition is not in the `RouteCache`: its series is new or was mutated, or the column has labels.
struct CacheMiss<'a, R> {
    batch_index: usize,
    source: &'a str,
    accepted_at: Timestamp,
    arrived_at: Timestamp,
    column: Column<R>,
}

impl<R> CacheMiss<'_, R> {
    fn to_registration(&self) -> SeriesRegistration<'_> {
        let Column { series, unit, labels, .. } = &self.column;
        SeriesRegistration {
            series,
            unit,
            labels,
            source: self.source,
            accepted_at: self.accepted_at,
            arrived_at: self.arrived_at,
        }
    }
}

struct CachedSeries {
    metadata: SeriesMetadata,
    read_at: Instant,
}

/// Appends batches to the journal. It caches catalog entries, so a writer should keep one instance, for
/// one kind of record.
pub struct Appender {
    catalog: Catalog,
    store_clock: StoreClock,
    /// Only entries that this appender has written itself, and that are therefore known to be durable.
    series_cache: foldhash::HashMap<SeriesName, CachedSeries>,
    routes_by_source: foldhash::HashMap<String, RouteCache>,
    ownership_guard: OwnershipGuard,
    /// The kind of the series in `routes_by_source`.
    routed_kind: Option<SeriesKind>,
    /// The catalog generation that was last read.
    generation: Option<i64>,
    /// Entries that were read before this instant are read again.
    cache_valid_after: Instant,
    /// What failed appends have written, for the next successful one to report.
    unreported_outcome: AppendOutcome,
}

impl Appender {
    pub(crate) fn new(database: &Database) -> Appender {
        Appender {
            catalog: Catalog::new(database),
            store_clock: StoreClock::new(database),
            series_cache: Default::default(),
            routes_by_source: Default::default(),
            ownership_guard: OwnershipGuard::default(),
            routed_kind: None,
            generation: None,
            cache_valid_after: Instant::now(),
            unreported_outcome: AppendOutcome::default(),
        }
    }

    /// The handle by which arrivals are dated. Until it has been read or advanced, they are dated by the wall clock.
    pub fn clock(&self) -> &StoreClock {
        &self.store_clock
    }

    /// Stores `batches` durably. If this succeeds, they may be acknowledged.
    ///
    /// The catalog lists a series' partition before the journal receives its records. The catalog
    /// generation is read again afterwards, and the append is repeated if it has changed, because a
    /// mutation may already have processed the journal.
    pub async fn append<R: Record>(
        &mut self,
        batches: &[SourceBatch<'_, R>],
    ) -> Result<AppendOutcome, StorageError> {
        if self.routed_kind.replace(R::KIND) != Some(R::KIND) {
            self.routes_by_source.clear();
        }
        let mut outcome = std::mem::take(&mut self.unreported_outcome);
        if let Err(error) = self.append_until_generation_is_stable(batches, &mut outcome).await {
            self.unreported_outcome = outcome;
            self.clear_caches();
            return Err(error);
        }
        Ok(outcome)
    }

    /// Adds `rejections` to the stored dead-letter records.
    pub async fn record_rejections(&mut self, rejections: &[Rejection]) -> Result<(), StorageError> {
        let result = record_rejections(self.catalog.database(), rejections).await;
        result.inspect_err(|_| self.clear_caches())
    }

    /// Required after an error, since the database may be restored from a backup during the outage.
    fn clear_caches(&mut self) {
        self.series_cache.clear();
        self.ownership_guard = OwnershipGuard::default();
        self.routes_by_source.clear();
    }

    async fn append_until_generation_is_stable<R: Record>(
        &mut self,
        batches: &[SourceBatch<'_, R>],
        outcome: &mut AppendOutcome,
    ) -> Result<(), StorageError> {
        // A tombstone also applies to what is already in the journal, but the withdrawal of a grant does not.
        if self.generation.is_none() || batches.iter().any(|batch| batch.columns.has_attributions()) {
            self.refresh_generation().await?;
        }
        for _ in 0..MAX_APPEND_ATTEMPTS {
            self.append_once(batches, outcome).await?;
            if !self.refresh_generation().await? {
                return Ok(());
            }
        }
        Err(StorageError::CatalogChanged { attempts: MAX_APPEND_ATTEMPTS })
    }

    /// Returns whether the catalog generation has changed, in which case all cached entries expire.
    async fn refresh_generation(&mut self) -> Result<bool, StorageError> {
        let generation = self.catalog.get_generation().await?;
        let has_changed = self.generation != Some(generation);
        if has_changed {
            check_complete(self.catalog.database()).await?;
            self.generation = Some(generation);
            self.expire_cached_entries();
        }
        Ok(has_changed)
    }

    /// Two reads of the clock can be equal, so the limit is set strictly after every earlier read.
    fn expire_cached_entries(&mut self) {
        self.cache_valid_after = self.get_read_time() + Duration::from_nanos(1);
    }

    /// Returns the `read_at` of an entry that is read now. It is at least `cache_valid_after`, so that the entry is valid.
    fn get_read_time(&self) -> Instant {
        Instant::now().max(self.cache_valid_after)
    }

    async fn append_once<R: Record>(
        &mut self,
        batches: &[SourceBatch<'_, R>],
        outcome: &mut AppendOutcome,
    ) -> Result<(), StorageError> {
        let reading = self.store_clock.get_cached_reading();
        let now = reading.map_or_else(|| self.catalog.database().now(), |reading| reading.ingest_time());
        let started_at = self.get_read_time();
        if let Some(ttl_start) = started_at.checked_sub(CACHE_TTL) {
            self.cache_valid_after = self.cache_valid_after.max(ttl_start);
        }
        let sources_and_columns = batches.iter().map(|batch| (batch.source, batch.columns)).collect();
        let denials = self
            .ownership_guard
            .find_denied_columns(&self.catalog, sources_and_columns, self.cache_valid_after, started_at)
            .await?;
        let mut rejects_by_batch = vec![BatchRejects::default(); batches.len()];
        let mut journal_batch = JournalBatch::default();
        let mut misses = Vec::new();
        let mut record_count = 0;
        for (batch_index, batch) in batches.iter().enumerate() {
            let routes = self.routes_by_source.entry(batch.source.to_owned()).or_default();
            let accepted_at = clamp_accepted_at(batch.accepted_at, now);
            for (column_index, column) in batch.columns.iter().enumerate() {
                if !denials.is_empty()
                    && let Some(reason) = denials.get(&(batch_index, column_index))
                {
                    let column = column.to_column();
                    rejects_by_batch[batch_index]
                        .for_column(batch.source, accepted_at, &column)
                        .reject(reason.clone(), &column.records);
                } else if let Some(partition) =
                    routes.find_partition(&column, accepted_at, self.cache_valid_after)
                {
                    journal_batch.add_packed(partition, accepted_at, column);
                    record_count += column.record_count;
                } else {
                    misses.push(CacheMiss {
                        batch_index,
                        source: batch.source,
                        accepted_at,
                        arrived_at: now,
                        column: column.to_column(),
                    });
                }
            }
        }

        let registrations = Vec::from_iter(misses.iter().map(CacheMiss::to_registration));
        self.reload_expired_entries(&registrations, started_at).await?;
        outcome
            .partitions_with_new_series
            .extend(self.register_missing_series(R::KIND, registrations).await?);
        let mut renamed = Vec::new();
        for miss in &misses {
            let rejects = &mut rejects_by_batch[miss.batch_index];
            record_count += self.route_column(miss, &mut journal_batch, &mut renamed, rejects).await?;
        }
        (outcome.rejected_columns, outcome.kept_rejects) =
            rejects_by_batch.into_iter().map(|rejects| (rejects.counted, rejects.kept)).unzip();
        outcome.entry_sizes.extend(append_batch(self.catalog.database(), journal_batch, now).await?);
        outcome.record_count += record_count;
        append_to_rename_targets(&self.catalog, renamed).await
    }

    /// Distributes a column's records over `journal_batch`, `renamed` and `rejects`, according to
    /// the cached catalog entry. Returns the number of records added to `journal_batch`.
    async fn route_column<'a, R: Record>(
        &mut self,
        CacheMiss { source, accepted_at, arrived_at, column, .. }: &'a CacheMiss<'_, R>,
        journal_batch: &mut JournalBatch<'a, R>,
        renamed: &mut Vec<RenamedRecords<R>>,
        rejects: &mut BatchRejects,
    ) -> Result<usize, StorageError> {
        let CachedSeries { metadata: series, read_at } = &self.series_cache[&column.series];
        let mut rejects = rejects.for_column(source, *accepted_at, column);
        let position = series.mutations.find_batch_position(*accepted_at, *arrived_at);
        let partition = series.find_partition(source);
        let mut accepted_records = Cow::Borrowed(&column.records[..]);
        match (series.describe_conflict(R::KIND, &column.unit), partition) {
            (Some(conflict), _) if !series.mutations.deletes_entire_batch(position) => {
                // A source that now sends another unit must still be able to end the value that it stored.
                let accepts_gap_markers = series.kind == R::KIND && partition.is_some();
                let is_rejected = |record: &mut R| !(accepts_gap_markers && record.is_gap_marker());
                let rejected_records = Vec::from_iter(accepted_records.to_mut().extract_if(.., is_rejected));
                if accepted_records.is_empty() || !rejected_records.is_empty() {
                    rejects.reject_conflict(conflict, &rejected_records);
                }
                if accepted_records.is_empty() {
                    return Ok(0);
                }
            }
            (None, Some(partition)) => {
                self.routes_by_source
                    .entry((*source).to_owned())
                    .or_default()
                    .insert(series, partition, *read_at);
            }
            _ => {}
        }
        let (records, renamed_records) =
            apply_mutations(&series.mutations, position, &accepted_records, &mut rejects);
        if let Some(renamed_records) = renamed_records {
            let target = self.catalog.get_series(&renamed_records.target).await?;
            match target.and_then(|target| target.describe_conflict(R::KIND, &column.unit)) {
                Some(conflict) => rejects.reject_conflict(conflict, &renamed_records.records),
                None => renamed.push(renamed_records),
            }
        }
        if !records.is_empty() {
            let partition = partition.ok_or_else(|| StorageError::MissingPartition {
                series: column.series.clone(),
                source_name: (*source).to_owned(),
            })?;
            journal_batch.add(partition, &column.series, position, &records);
        }
        Ok(records.len())
    }

    /// Reads the mutations of expired entries again. An entry whose kind, unit, partitions or deletion
    /// state differs is evicted instead, so that the registration writes it again.
    async fn reload_expired_entries(
        &mut self,
        registrations: &[SeriesRegistration<'_>],
        read_at: Instant,
    ) -> Result<(), StorageError> {
        let is_expired = |name: &&SeriesName| {
            self.series_cache.get(*name).is_some_and(|cached| cached.read_at < self.cache_valid_after)
        };
        let expired_names: BTreeSet<_> =
            registrations.iter().map(|registration| registration.series).filter(is_expired).collect();
        let mut current_entries = self.catalog.get_series_including_deleted(expired_names.clone()).await?;
        for name in expired_names {
            if let Some((CachedSeries { metadata: cached, .. }, current)) =
                self.series_cache.remove(name).zip(current_entries.remove(name))
                && (cached.kind, &cached.unit, &cached.partitions, cached.mutations.is_deleted)
                    == (current.kind, &current.unit, &current.partitions, current.mutations.is_deleted)
            {
                self.series_cache.insert(name.clone(), CachedSeries { metadata: current, read_at });
            }
        }
        Ok(())
    }

    /// Writes the registrations that the cache does not satisfy, and returns the partitions that received
    /// a new series.
    async fn register_missing_series(
        &mut self,
        kind: SeriesKind,
        mut registrations: Vec<SeriesRegistration<'_>>,
    ) -> Result<BTreeSet<PartitionId>, StorageError> {
        registrations.retain(|registration| {
            self.series_cache
                .get(registration.series)
                .is_none_or(|cached| !cached.metadata.is_registered(kind, registration))
        });
        if registrations.is_empty() {
            return Ok(BTreeSet::new());
        }
        let read_at = self.get_read_time();
        let outcome = register_series(&self.catalog, kind, &registrations).await?;
        self.series_cache.extend(
            outcome
                .series_list
                .into_iter()
                .map(|metadata| (metadata.name.clone(), CachedSeries { metadata, read_at })),
        );
        Ok(outcome.partitions_with_new_series)
    }
}
