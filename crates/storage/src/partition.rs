//! Journal partitions, and the assignment of a source's series to them.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Range,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tidemill_core::{SeriesKind, SeriesName};

use crate::{
    backend::{Collection, DocumentQuery, Projection},
    database::Database,
    document::Stored,
    error::StorageError,
    lease::{Leases, PartitionState},
};

/// Reading one series decodes its whole partition, and a compaction writes a document per series in it.
const SERIES_PER_PARTITION: u32 = 100;

/// `<site>/<source>/<number>`: a part of the journal that holds up to about 100 series of one source.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PartitionId(Arc<str>);

impl PartitionId {
    fn new(source: &str, number: u32) -> PartitionId {
        PartitionId(format!("{source}/{number}").into())
    }

    pub(crate) fn from_stored(id: &str) -> PartitionId {
        PartitionId(id.into())
    }

    pub(crate) fn belongs_to(&self, source: &str) -> bool {
        self.0.strip_prefix(source).is_some_and(|suffix| suffix.starts_with('/'))
    }

    pub fn source(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(source, _)| source)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Serialize, Deserialize)]
struct SourceDocument {
    /// The number of series slots that have been reserved in the source's partitions.
    #[serde(rename = "places")]
    slot_count: u32,
}

fn format_source_key(kind: SeriesKind, source: &str) -> String {
    format!("{kind}#{source}")
}

/// The series slots that one registration has reserved, by source.
pub(crate) struct PartitionAllocator(HashMap<String, Range<u32>>);

impl PartitionAllocator {
    /// Reserves the given number of slots for each source. A count of 0 still records the source, so
    /// that its first partition is listed.
    pub async fn reserve_slots(
        database: &Database,
        kind: SeriesKind,
        slot_counts: Vec<(&str, u32)>,
    ) -> Result<PartitionAllocator, StorageError> {
        let requests: HashMap<String, (&str, u32)> = slot_counts
            .into_iter()
            .map(|(source, count)| (format_source_key(kind, source), (source, count)))
            .collect();
        let reserve = |key: &str, document: Option<SourceDocument>| {
            let (_, count) = requests[key];
            Some(SourceDocument { slot_count: document.map_or(0, |document| document.slot_count) + count })
        };
        read_slot_counts(database, kind, DocumentQuery::Keys(requests.keys().cloned().collect())).await?;
        let written =
            database.update(Collection::Sources(kind), requests.keys().cloned().collect(), reserve).await?;
        let slots = written.into_iter().map(|stored| {
            let (source, count) = requests[&stored.key];
            (source.to_owned(), stored.body.slot_count - count..stored.body.slot_count)
        });
        Ok(PartitionAllocator(slots.collect()))
    }

    /// Returns the partition of the next slot reserved for `source`, or its partition 0 if no slot is
    /// left. The choice affects only the distribution of load.
    pub fn allocate_partition(&mut self, source: &str) -> PartitionId {
        let slot = self.0.get_mut(source).and_then(Iterator::next).unwrap_or(0);
        PartitionId::new(source, slot / SERIES_PER_PARTITION)
    }
}

/// Lists every partition that may hold journal entries of `kind`.
pub(crate) async fn list_partitions(
    database: &Database,
    kind: SeriesKind,
) -> Result<Vec<(PartitionId, PartitionState)>, StorageError> {
    let states = Leases::new(database, kind).list_states().await?;
    let prefix = format_source_key(kind, "");
    let mut partitions = Vec::new();
    for (key, slot_count) in read_slot_counts(database, kind, DocumentQuery::for_prefix(&prefix)).await? {
        for number in 0..count_partitions(slot_count) {
            let partition = PartitionId::new(&key[prefix.len()..], number);
            let state = states.get(partition.as_str()).copied().unwrap_or_default();
            partitions.push((partition, state));
        }
    }
    Ok(partitions)
}

fn count_partitions(slot_count: u32) -> u32 {
    slot_count.div_ceil(SERIES_PER_PARTITION).max(1)
}

/// Returns the slot count of each intact source document by its key, and whether any other is damaged.
async fn read_intact_sources(
    database: &Database,
    kind: SeriesKind,
    query: DocumentQuery,
) -> Result<(BTreeMap<String, u32>, bool), StorageError> {
    let mut slot_counts = BTreeMap::new();
    let mut has_damage = false;
    for document in database.find_raw(Collection::Sources(kind), query, Projection::Full).await? {
        match Stored::<SourceDocument>::decode(&document) {
            Ok(stored) => drop(slot_counts.insert(stored.key, stored.body.slot_count)),
            Err(StorageError::Corrupt { .. }) => has_damage = true,
            Err(error) => return Err(error),
        }
    }
    Ok((slot_counts, has_damage))
}

/// As [`read_intact_sources`], but restores damaged documents first.
async fn read_slot_counts(
    database: &Database,
    kind: SeriesKind,
    query: DocumentQuery,
) -> Result<BTreeMap<String, u32>, StorageError> {
    let (slot_counts, has_damage) = read_intact_sources(database, kind, query.clone()).await?;
    if !has_damage || database.is_read_only() {
        return Ok(slot_counts);
    }
    // A typed read quarantines the damaged documents.
    database.find::<SourceDocument>(Collection::Sources(kind), query.clone(), Projection::Full).await?;
    Box::pin(restore_sources(database, kind)).await?;
    Ok(read_intact_sources(database, kind, query).await?.0)
}

/// The fields of a catalog entry that name its partitions.
#[derive(Deserialize)]
struct PartitionList {
    #[serde(rename = "kind")]
    kind: SeriesKind,
    #[serde(rename = "lanes")]
    partitions: Vec<PartitionId>,
}

/// Returns the key and the required slot count of each source that lacks a partition that the catalog lists.
/// Such a partition would never be compacted.
pub(crate) async fn find_unlisted_sources(
    database: &Database,
    kind: SeriesKind,
) -> Result<BTreeMap<String, u32>, StorageError> {
    // A source is written before the entries that name it, so it is read after them.
    let entries =
        database.find_raw(Collection::Series, DocumentQuery::for_prefix(""), Projection::Full).await?;
    let query = DocumentQuery::for_prefix(&format_source_key(kind, ""));
    let (slot_counts, _) = read_intact_sources(database, kind, query).await?;
    let mut required_counts = BTreeMap::new();
    let entries = entries.iter().filter_map(|entry| Stored::<PartitionList>::decode(entry).ok());
    for partition in entries.filter(|entry| entry.body.kind == kind).flat_map(|entry| entry.body.partitions) {
        let key = format_source_key(kind, partition.source());
        let number: u32 = partition.0.rsplit('/').next().and_then(|number| number.parse().ok()).unwrap_or(0);
        if slot_counts.get(&key).is_none_or(|slot_count| count_partitions(*slot_count) <= number) {
            let required_count = required_counts.entry(key).or_default();
            *required_count = (number * SERIES_PER_PARTITION + 1).max(*required_count);
        }
    }
    Ok(required_counts)
}

/// Makes the sources list every partition of the catalog.
pub(crate) async fn restore_sources(database: &Database, kind: SeriesKind) -> Result<(), StorageError> {
    let required_counts = find_unlisted_sources(database, kind).await?;
    let raise_count = |key: &str, stored: Option<SourceDocument>| {
        Some(SourceDocument {
            slot_count: stored.map_or(0, |stored| stored.slot_count).max(required_counts[key]),
        })
    };
    database
        .update(Collection::Sources(kind), required_counts.keys().cloned().collect(), raise_count)
        .await
        .map(drop)
}

/// Returns a partition for a series whose own are unknown: one of its site's, if there is any.
pub(crate) async fn find_site_partition(
    database: &Database,
    kind: SeriesKind,
    name: &SeriesName,
) -> Result<PartitionId, StorageError> {
    let site = name.as_str().split('/').next().unwrap_or_default();
    let prefix = format_source_key(kind, &format!("{site}/"));
    let (slot_counts, _) = read_intact_sources(database, kind, DocumentQuery::for_prefix(&prefix)).await?;
    let source = slot_counts.keys().next().map_or("repair", |key| &key[prefix.len()..]);
    Ok(PartitionId::new(&format!("{site}/{source}"), 0))
}
