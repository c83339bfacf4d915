//! Appends and reads journal entries.

use std::collections::BTreeSet;

use bson::{DateTime, RawBinaryRef, RawDocument, RawDocumentBuf, spec::BinarySubtype};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tidemill_core::{
    Event, Point, Record, SeriesKind, SeriesName, TimeRange, Timestamp, mutations::SeriesMutations,
};

use super::codec::{EntryDecoder, JournalBatch, JournalRecords, get_decompressed_size};
use crate::{
    backend::{Collection, DocumentQuery, Projection, Revision, field},
    bson_time::{from_bson_time, to_bson_time},
    catalog::SeriesMetadata,
    database::{Database, MAX_WRITE_ATTEMPTS},
    document::{Stored, encode_raw_write},
    error::StorageError,
    partition::PartitionId,
};

const MAX_CONCURRENT_PARTITIONS: usize = 4;

/// Bounds the memory of a compaction and of a reader to about two million samples.
const MAX_PAGE_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
pub(crate) struct JournalEntry<'a> {
    #[serde(rename = "written")]
    pub written_at: DateTime,
    #[serde(rename = "data")]
    pub data: &'a [u8],
}

#[derive(Deserialize)]
struct EntryHeader {
    #[serde(rename = "written")]
    written_at: DateTime,
}

/// Consecutive entries of one partition, in key order.
pub(crate) struct JournalPage {
    pub documents: Vec<RawDocumentBuf>,
    pub is_last: bool,
}

impl JournalPage {
    /// Adds the page's entries to `decoder`, and returns them.
    pub fn decode_into(
        &self,
        decoder: &mut EntryDecoder,
    ) -> Result<Vec<Stored<JournalEntry<'_>>>, StorageError> {
        let entries = self.documents.iter().map(|document| {
            let entry = Stored::<JournalEntry>::decode(document)?;
            decoder.add_entry(entry.body.data).map_err(|error| StorageError::corrupt(&entry.key, error))?;
            Ok(entry)
        });
        entries.collect()
    }
}

fn format_key_prefix(partition: &PartitionId) -> String {
    format!("{partition}#")
}

/// Returns the time range of an entry's records. A key that was written in format 1 has none.
pub(crate) fn parse_key_range(key: &str) -> Option<TimeRange> {
    let mut bounds = key.split('#').skip(2).map(|bound| bound.parse().ok());
    Some(TimeRange::from_millis(bounds.next()??, bounds.next()??))
}

/// Returns the partition and the series names of an entry, or `None` if it is damaged.
pub(crate) fn list_entry_series(document: &RawDocument) -> Option<(PartitionId, Vec<String>)> {
    let mut decoder = EntryDecoder::default();
    decoder.add_entry(Stored::<JournalEntry>::decode(document).ok()?.body.data).ok()?;
    let partition = PartitionId::from_stored(document.get_str(field::PARTITION).ok()?);
    Some((partition, decoder.records_by_series.into_keys().collect()))
}

fn encode_entry(key: String, partition: &PartitionId, written_at: Timestamp, data: &[u8]) -> RawDocumentBuf {
    let mut fields = RawDocumentBuf::new();
    fields.append(field::to_cstr(field::PARTITION), partition.as_str());
    fields.append(field::to_cstr(field::WRITTEN_AT), to_bson_time(written_at));
    fields.append(field::to_cstr(field::DATA), RawBinaryRef { subtype: BinarySubtype::Generic, bytes: data });
    encode_raw_write(key, Revision::ABSENT, &fields).document
}

/// Checks that all records of an entry decode.
pub(crate) fn validate_entry(kind: SeriesKind, document: &RawDocument) -> Result<(), StorageError> {
    let Stored { key, body, .. } = Stored::<JournalEntry>::decode(document)?;
    let mut decoder = EntryDecoder::default();
    decoder.add_entry(body.data).map_err(|error| StorageError::corrupt(&key, error))?;
    let mutations = SeriesMutations::default();
    for (name, records) in &decoder.records_by_series {
        let name: SeriesName = name.parse().map_err(|error| StorageError::corrupt(&key, error))?;
        let result = match kind {
            SeriesKind::Stream => records.unpack::<Point>(&name, &mutations).map(drop),
            SeriesKind::Event => records.unpack::<Event>(&name, &mutations).map(drop),
        };
        result.map_err(|_| StorageError::corrupt(&key, format!("the records of {name} do not decode")))?;
    }
    Ok(())
}

/// Appends `batch` durably, and returns the partition and uncompressed size of each new entry.
///
/// Every entry gets a new key, so a duplicate batch is written again. Its first copy might be visible
/// without being synced.
pub(crate) async fn append_batch<R: Record>(
    database: &Database,
    batch: JournalBatch<'_, R>,
    written_at: Timestamp,
) -> Result<Vec<(PartitionId, usize)>, StorageError> {
    let collection = Collection::Journal(R::KIND);
    let mut entry_sizes = Vec::new();
    // An insert is repeated if a compaction deletes an entry before the backend has verified it.
    for _ in 0..MAX_WRITE_ATTEMPTS {
        let commit_id: u64 = rand::random();
        let mut documents = Vec::new();
        entry_sizes.clear();
        for (index, (partition, range, data)) in batch.encode_entries().enumerate() {
            // The range is in the key, because an index keeps the key of an entry that is lost.
            let TimeRange { from, to } = range;
            let key =
                format!("{partition}#{:011x}{commit_id:016x}{index:05x}#{from}#{to}", written_at.as_millis());
            documents.push(encode_entry(key, partition, written_at, &data));
            entry_sizes.push((partition.clone(), get_decompressed_size(&data)));
        }
        if documents.is_empty() || database.get_backend().await?.insert(collection, documents).await? {
            return Ok(entry_sizes);
        }
    }
    Err(StorageError::WriteConflict {
        collection: collection.name(),
        key: format_key_prefix(&entry_sizes[0].0),
        attempts: MAX_WRITE_ATTEMPTS,
    })
}

pub(crate) async fn has_entries(
    database: &Database,
    kind: SeriesKind,
    partition: &PartitionId,
) -> Result<bool, StorageError> {
    let query = DocumentQuery::Prefix { prefix: format_key_prefix(partition), max_bytes: 1 };
    Ok(!database.find_raw(Collection::Journal(kind), query, Projection::WithoutData).await?.is_empty())
}

/// Returns when the newest entry of `partition` was written, or `None` if the partition is empty.
pub(crate) async fn get_last_write_time(
    database: &Database,
    kind: SeriesKind,
    partition: &PartitionId,
) -> Result<Option<Timestamp>, StorageError> {
    let query = DocumentQuery::Last { prefix: format_key_prefix(partition) };
    let result =
        database.find::<EntryHeader>(Collection::Journal(kind), query, Projection::WithoutData).await;
    match result {
        // The status of the other sources must not depend on it.
        Err(StorageError::Corrupt { .. }) => Ok(None),
        result => Ok(result?.first().map(|entry| from_bson_time(entry.body.written_at))),
    }
}

/// Reads the entries that follow `after_key`, or the oldest ones, up to about [`MAX_PAGE_BYTES`] when
/// decompressed.
pub(crate) async fn read_page(
    database: &Database,
    kind: SeriesKind,
    partition: &PartitionId,
    after_key: Option<String>,
) -> Result<JournalPage, StorageError> {
    let prefix = format_key_prefix(partition);
    let query = match after_key {
        Some(after_key) => DocumentQuery::PrefixAfter { prefix, after_key, max_bytes: MAX_PAGE_BYTES },
        None => DocumentQuery::Prefix { prefix, max_bytes: MAX_PAGE_BYTES },
    };
    let mut documents = database.find_raw(Collection::Journal(kind), query, Projection::Full).await?;
    let mut stored_bytes = 0;
    let mut decompressed_bytes = 0;
    documents.retain(|document| {
        let has_capacity = decompressed_bytes < MAX_PAGE_BYTES;
        stored_bytes += document.as_bytes().len();
        decompressed_bytes +=
            document.get_binary(field::DATA).map_or(0, |data| get_decompressed_size(data.bytes));
        has_capacity
    });
    Ok(JournalPage { documents, is_last: stored_bytes.max(decompressed_bytes) < MAX_PAGE_BYTES })
}

/// Returns the journal records of each of `series_list`, in the same order. Each partition is read once.
pub(crate) async fn read_journal(
    database: &Database,
    series_list: &[&SeriesMetadata],
) -> Result<Vec<JournalRecords>, StorageError> {
    let mut results = vec![JournalRecords::default(); series_list.len()];
    for kind in SeriesKind::ALL {
        let series_of_kind = || series_list.iter().filter(move |series| series.kind == kind);
        let mut decoder =
            EntryDecoder::with_series_filter(series_of_kind().map(|series| series.name.to_string()));
        let partitions: BTreeSet<PartitionId> =
            series_of_kind().flat_map(|series| series.partitions.clone()).collect();
        let read_first_page = |partition| async move {
            read_page(database, kind, &partition, None).await.map(|page| (partition, page))
        };
        let mut first_pages =
            stream::iter(partitions).map(read_first_page).buffered(MAX_CONCURRENT_PARTITIONS);
        while let Some((partition, mut page)) = first_pages.try_next().await? {
            while let Some(last_key) = page.decode_into(&mut decoder)?.pop().map(|entry| entry.key)
                && !page.is_last
            {
                page = read_page(database, kind, &partition, Some(last_key)).await?;
            }
        }
        for (series, records) in
            series_list.iter().zip(&mut results).filter(|(series, _)| series.kind == kind)
        {
            records.clone_from(&decoder.records_by_series[series.name.as_str()]);
        }
    }
    Ok(results)
}
