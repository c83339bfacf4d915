//! The compaction protocol for one journal page, shared by blocks and buckets.
//!
//! 1. Write a document for every record, conditional on the revision that was read.
//! 2. Read the catalog entries again, and repeat step 1 for each series that was mutated meanwhile.
//! 3. Invalidate the affected views.
//! 4. Delete exactly the journal entries that were read.

use std::{
    collections::{BTreeMap, HashMap},
    mem::take,
    sync::Arc,
};

use tidemill_core::{DurationMs, HOUR, Record, SeriesName, TimeRange, Timestamp};
use tidemill_runtime::run_blocking;

use crate::{
    backend::Collection,
    bson_time::from_bson_time,
    catalog::{Catalog, SeriesMetadata},
    damage::quarantine::{quarantine_history_document, quarantine_journal_entries},
    database::{Database, MAX_WRITE_ATTEMPTS},
    error::StorageError,
    invalidation::invalidate_compacted_ranges,
    journal::{EntryDecoder, JournalPage, JournalRecords, get_decompressed_size, read_page},
    partition::PartitionId,
    purge::{append_to_rename_targets, purge_tombstones},
};

const MAX_CHANGED_RANGES: i64 = 8;

/// The packed size that is merged in one step. Unpacked records take about ten times as much memory.
const MERGE_BATCH_BYTES: usize = 384 << 10;

/// Normalized records by series. No list is empty.
pub(super) type RecordsBySeries<R> = Vec<(SeriesMetadata, Vec<R>)>;

/// Merges records of one kind into their documents.
pub(super) trait DocumentCompactor: Sync {
    type Record: Record;

    const COLLECTION: Collection;

    /// Durably writes a document for each record. This includes a record that is already stored, because
    /// its document may not be synced yet. Returns the series with a write conflict, to be merged again.
    fn merge_records(
        &self,
        database: &Database,
        records: RecordsBySeries<Self::Record>,
    ) -> impl Future<Output = Result<Vec<SeriesName>, StorageError>> + Send;
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CompactionStats {
    /// The uncompressed size of the compacted journal entries.
    pub byte_count: usize,
    pub record_count: usize,
    /// When the oldest compacted entry was written.
    pub first_written_at: Option<Timestamp>,
    /// When the newest compacted entry was written.
    pub last_written_at: Option<Timestamp>,
    /// Whether the partition held more than one page.
    pub has_more: bool,
    /// The shortest interval at which a view document of the compacted series closes, if they have views.
    pub view_interval: Option<DurationMs>,
}

struct DecodedPage {
    records_by_series: BTreeMap<SeriesName, JournalRecords>,
    entry_keys: Vec<String>,
    /// Without `record_count` and `view_interval`.
    stats: CompactionStats,
}

/// What was merged into a series, and the catalog entry on which the merge relied.
struct MergedSeries {
    series: SeriesMetadata,
    record_count: usize,
    changed_ranges: Vec<TimeRange>,
}

struct PageCompaction<'a, C> {
    catalog: &'a Catalog,
    compactor: &'a C,
    records_by_series: Arc<BTreeMap<SeriesName, JournalRecords>>,
    merged: HashMap<SeriesName, MergedSeries>,
}

/// Quarantines each damaged document that the compaction needs, so that the partition cannot get stuck.
pub(super) async fn compact_page<C: DocumentCompactor>(
    catalog: &Catalog,
    compactor: &C,
    partition: &PartitionId,
) -> Result<CompactionStats, StorageError> {
    loop {
        let error = match try_compact_page(catalog, compactor, partition).await {
            Ok(stats) => return Ok(stats),
            Err(error) => error,
        };
        let has_quarantined = quarantine_history_document(catalog, &error).await?
            || (error.corrupt_key().is_some()
                && quarantine_journal_entries(catalog, C::Record::KIND, partition).await?);
        if !has_quarantined {
            return Err(error);
        }
    }
}

async fn try_compact_page<C: DocumentCompactor>(
    catalog: &Catalog,
    compactor: &C,
    partition: &PartitionId,
) -> Result<CompactionStats, StorageError> {
    let database = catalog.database();
    let page = read_page(database, C::Record::KIND, partition, None).await?;
    let DecodedPage { records_by_series, entry_keys, stats } =
        run_blocking(move || decode_page(&page)).await?;
    if entry_keys.is_empty() {
        return Ok(stats);
    }
    let mut compaction = PageCompaction {
        catalog,
        compactor,
        records_by_series: Arc::new(records_by_series),
        merged: HashMap::new(),
    };
    compaction.merge_until_stable().await?;

    let changes: Vec<_> =
        compaction.merged.values().map(|merged| (&merged.series, merged.changed_ranges.as_slice())).collect();
    let view_interval = invalidate_compacted_ranges(database, partition, &changes).await?;
    database.delete(Collection::Journal(C::Record::KIND), entry_keys).await?;
    let record_count = compaction.merged.values().map(|merged| merged.record_count).sum();
    Ok(CompactionStats { record_count, view_interval, ..stats })
}

impl<C: DocumentCompactor> PageCompaction<'_, C> {
    async fn merge_until_stable(&mut self) -> Result<(), StorageError> {
        let mut pending_names = Vec::from_iter(self.records_by_series.keys().cloned());
        for _ in 0..MAX_WRITE_ATTEMPTS {
            match self.merge_series(&pending_names).await {
                Err(error) if error.is_conflict() => {}
                result => pending_names = result?,
            }
            if pending_names.is_empty() {
                // The purge of a concurrent rename may have missed the documents that were just written.
                let used_entries: Vec<_> = self.merged.values().map(|merged| &merged.series).collect();
                pending_names = self.catalog.find_stale_series(&used_entries).await?;
            }
            if pending_names.is_empty() {
                return Ok(());
            }
        }
        Err(StorageError::WriteConflict {
            collection: C::COLLECTION.name(),
            key: pending_names[0].to_string(),
            attempts: MAX_WRITE_ATTEMPTS,
        })
    }

    /// Returns the series that must be merged again.
    async fn merge_series(&mut self, names: &[SeriesName]) -> Result<Vec<SeriesName>, StorageError> {
        let mut entries = self.catalog.get_series_including_deleted(names).await?;
        // Rewriting a document drops its renamed records, so they must be in their target first.
        for series in entries.values().filter(|series| !series.mutations.is_purged()) {
            purge_tombstones(self.catalog, &series.name).await?;
        }
        let mut conflicting_names = Vec::new();
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        for (index, name) in names.iter().enumerate() {
            batch
                .push(entries.remove(name).unwrap_or_else(|| SeriesMetadata::new(name, C::Record::KIND, "")));
            batch_bytes += self.records_by_series[name].byte_count();
            if batch_bytes >= MERGE_BATCH_BYTES || index + 1 == names.len() {
                conflicting_names.extend(self.merge_batch(take(&mut batch)).await?);
                batch_bytes = 0;
            }
        }
        Ok(conflicting_names)
    }

    async fn merge_batch(
        &mut self,
        series_list: Vec<SeriesMetadata>,
    ) -> Result<Vec<SeriesName>, StorageError> {
        let records_by_series = Arc::clone(&self.records_by_series);
        let unpacked = run_blocking(move || {
            let unpack_series = |series: SeriesMetadata| {
                let (records, renamed) =
                    records_by_series[&series.name].unpack::<C::Record>(&series.name, &series.mutations)?;
                let merged = MergedSeries {
                    series,
                    record_count: records.len(),
                    changed_ranges: find_changed_ranges(&records),
                };
                Ok((merged, records, renamed))
            };
            series_list.into_iter().map(unpack_series).collect::<Result<Vec<_>, StorageError>>()
        });
        let mut mergeable_records = Vec::new();
        let mut renamed_records = Vec::new();
        for (merged, records, renamed) in unpacked.await? {
            let series = merged.series.clone();
            self.merged.insert(series.name.clone(), merged);
            renamed_records.extend(renamed);
            if !records.is_empty() && series.kind == C::Record::KIND {
                mergeable_records.push((series, records));
            }
        }
        append_to_rename_targets(self.catalog, renamed_records).await?;
        self.compactor.merge_records(self.catalog.database(), mergeable_records).await
    }
}

fn decode_page(page: &JournalPage) -> Result<DecodedPage, StorageError> {
    let mut decoder = EntryDecoder::default();
    let entries = page.decode_into(&mut decoder)?;
    let stats = CompactionStats {
        byte_count: entries.iter().map(|entry| get_decompressed_size(entry.body.data)).sum(),
        first_written_at: entries.first().map(|entry| from_bson_time(entry.body.written_at)),
        last_written_at: entries.last().map(|entry| from_bson_time(entry.body.written_at)),
        has_more: !page.is_last,
        ..CompactionStats::default()
    };
    let parse_name = |(name, records): (String, _)| {
        Ok((name.parse().map_err(|error| StorageError::corrupt(&name, error))?, records))
    };
    let records_by_series =
        decoder.records_by_series.into_iter().map(parse_name).collect::<Result<_, StorageError>>()?;
    Ok(DecodedPage {
        records_by_series,
        entry_keys: entries.into_iter().map(|entry| entry.key).collect(),
        stats,
    })
}

/// Returns time ranges that cover the sorted `records`. A late record gets its own range, so that the
/// views for the time in between stay valid.
fn find_changed_ranges<R: Record>(records: &[R]) -> Vec<TimeRange> {
    let to_range = |run: &[R]| TimeRange { from: run[0].time(), to: run[run.len() - 1].time() + 1 };
    let Some((first, last)) = records.first().zip(records.last()) else { return Vec::new() };
    let duration = last.time() - first.time();
    let max_gap = HOUR.max(duration / MAX_CHANGED_RANGES);
    if duration <= max_gap {
        return vec![to_range(records)];
    }
    records.chunk_by(|left, right| right.time() - left.time() <= max_gap).map(to_range).collect()
}
