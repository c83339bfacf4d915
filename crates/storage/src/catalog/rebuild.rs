//! Replaces damaged and missing catalog entries.
//!
//! An entry with one wrong bit is restored exactly, by means of its checksum. Any other is derived from the
//! series' documents, and takes its unit from the next reading. If they show that the series was mutated, its
//! entire past becomes a loss, because the deleted ranges are unknown.

use std::collections::{BTreeMap, BTreeSet};

use bson::RawDocument;
use serde::Deserialize;
use tidemill_core::{
    Labels, SeriesKind, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE, mutations::DownsampleWatermark,
};

use super::series::SeriesMetadata;
use crate::{
    backend::{Collection, DocumentQuery, Placeholder, Projection, Revision},
    bson_time::from_bson_time,
    checksum::verify_header,
    damage::{
        extent::{get_bounds, get_epoch},
        loss::{LOST_MUTATIONS_CAUSE, Loss},
    },
    database::{DamagedDocument, Database, QuarantineDocument},
    document::{Stored, encode_write},
    error::StorageError,
    journal::list_entry_series,
    metadata::invalidate_catalog_caches,
    partition::{PartitionId, find_site_partition, restore_sources},
};

/// Bounds the time of a correction, which is quadratic in the size.
const MAX_CORRECTED_BYTES: usize = 4096;

#[derive(Deserialize)]
struct LabelsField {
    #[serde(rename = "labels")]
    labels: Labels,
}

#[derive(Deserialize)]
struct KindField {
    #[serde(rename = "kind")]
    kind: SeriesKind,
}

/// For each series with journal records, their kind and partitions.
type JournalIndex = BTreeMap<String, (SeriesKind, BTreeSet<PartitionId>)>;

/// Quarantines the `damaged` entries, and rebuilds them and the entries named `missing_names`.
pub(crate) async fn rebuild_entries(
    database: &Database,
    damaged: &[&DamagedDocument],
    missing_names: &[SeriesName],
) -> Result<(), StorageError> {
    let backend = database.get_backend().await?;
    let journal_index = index_journals(database).await?;
    let mut missing_names = BTreeSet::from_iter(missing_names);
    for damaged in damaged {
        damaged.copy_to_quarantine(backend, Vec::new(), None, database.now()).await?;
        let Some(series) = recover_entry(database, damaged, &journal_index).await? else {
            damaged.delete(backend).await?;
            continue;
        };
        missing_names.remove(&series.name);
        // Replacing it in one write keeps a writer from registering the series anew in between.
        let revision = damaged.revision().filter(|_| damaged.key() == series.name.as_str());
        if revision.is_none() {
            damaged.delete(backend).await?;
        }
        let write = encode_write(series.name.to_string(), revision.unwrap_or(Revision::ABSENT), &series);
        database.compare_and_swap(Collection::Series, vec![write]).await?;
    }
    for name in missing_names {
        let Some(derived) = derive_entry(database, name, None, &journal_index).await? else { continue };
        let replace_outdated = |_: &str, stored: Option<SeriesMetadata>| match stored {
            Some(stored) if stored.mutations.epoch >= derived.mutations.epoch => None,
            Some(stored) => {
                let mut series = SeriesMetadata { mutations: derived.mutations.clone(), ..stored };
                derived.list_losses().into_iter().for_each(|loss| series.add_loss(loss, None));
                Some(series)
            }
            None => Some(derived.clone()),
        };
        database.update(Collection::Series, vec![name.to_string()], replace_outdated).await?;
    }
    for kind in SeriesKind::ALL {
        restore_sources(database, kind).await?;
    }
    invalidate_catalog_caches(database).await
}

async fn recover_entry(
    database: &Database,
    damaged: &DamagedDocument,
    journal_index: &JournalIndex,
) -> Result<Option<SeriesMetadata>, StorageError> {
    let placeholder = Placeholder::decode(&damaged.document).unwrap_or_default();
    let bytes = placeholder.head.map_or_else(|| damaged.document.as_bytes().to_vec(), |head| head.bytes);
    let corrected = correct_single_bit(bytes.clone());
    if corrected.is_some() && !placeholder.is_outdated {
        return Ok(corrected);
    }
    let Ok(name) = damaged.key().parse() else { return Ok(None) };
    // The documents of the series may be damaged too, and their losses need an entry.
    let fields = RawDocument::from_bytes(&bytes).ok();
    let is_deleted = fields.and_then(|fields| fields.get_document("edits").ok()?.get_bool("is_gone").ok());
    let stated_kind = bson::deserialize_from_slice::<KindField>(&bytes).ok().map(|field| field.kind);
    let default_kind = stated_kind.filter(|_| is_deleted != Some(true));
    let Some(mut series) = derive_entry(database, &name, default_kind, journal_index).await? else {
        return Ok(None);
    };
    series.unit = corrected.map(|outdated| outdated.unit).unwrap_or_default();
    // Without its labels, the series would silently leave its groups, reports and alert rules.
    series.labels =
        bson::deserialize_from_slice::<LabelsField>(&bytes).map(|field| field.labels).unwrap_or_default();
    Ok(Some(series))
}

/// Returns the entry that has a valid checksum and differs from `bytes` in at most one bit. At this size, CRC-32
/// takes no error of two bits for another one of one bit.
fn correct_single_bit(mut bytes: Vec<u8>) -> Option<SeriesMetadata> {
    let decode_entry = |bytes: &[u8]| {
        let document = RawDocument::from_bytes(bytes).ok()?;
        verify_header(document).ok()?;
        Some(Stored::<SeriesMetadata>::decode(document).ok()?.body)
    };
    let bit_count = if bytes.len() <= MAX_CORRECTED_BYTES { 8 * bytes.len() } else { 0 };
    decode_entry(&bytes).or_else(|| {
        (0..bit_count).find_map(|bit| {
            bytes[bit / 8] ^= 1 << (bit % 8);
            let entry = decode_entry(&bytes);
            bytes[bit / 8] ^= 1 << (bit % 8);
            entry
        })
    })
}

async fn index_journals(database: &Database) -> Result<JournalIndex, StorageError> {
    let mut index = JournalIndex::new();
    for kind in SeriesKind::ALL {
        let mut last_key = String::new();
        while let Some(page) = database.read_next_page(Collection::Journal(kind), &mut last_key).await? {
            for (partition, names) in page.iter().filter_map(|entry| list_entry_series(entry)) {
                for name in names {
                    index.entry(name).or_insert((kind, BTreeSet::new())).1.insert(partition.clone());
                }
            }
        }
    }
    Ok(index)
}

/// Returns `None` if the series has no records and there is no `default_kind`.
async fn derive_entry(
    database: &Database,
    name: &SeriesName,
    default_kind: Option<SeriesKind>,
    journal_index: &JournalIndex,
) -> Result<Option<SeriesMetadata>, StorageError> {
    let (mut kind, mut partitions) = journal_index.get(name.as_str()).cloned().unzip();
    let mut epoch = 0;
    let mut rollup_end: Option<Timestamp> = None;
    for collection in [Collection::Blocks, Collection::Rollups, Collection::Buckets] {
        let query = DocumentQuery::for_prefix(&format!("{name}#"));
        let mut headers = database.find_raw(collection, query, Projection::WithoutData).await?;
        if !headers.is_empty() {
            kind.get_or_insert(if collection == Collection::Buckets {
                SeriesKind::Event
            } else {
                SeriesKind::Stream
            });
        }
        headers.retain(|header| verify_header(header).is_ok());
        epoch = headers.iter().filter_map(|header| get_epoch(header)).fold(epoch, u32::max);
        if collection == Collection::Rollups {
            rollup_end = headers.iter().filter_map(|header| Some(get_bounds(header)?.to)).max();
        }
    }
    let Some(kind) = kind.or(default_kind) else { return Ok(None) };
    let mut series = SeriesMetadata::new(name, kind, "");
    series.is_rebuilt = true;
    series.partitions = match partitions.take() {
        Some(partitions) => partitions.into_iter().collect(),
        None => vec![find_site_partition(database, kind, name).await?],
    };
    let mutations = &mut series.mutations;
    mutations.epoch = epoch + 1;
    mutations.purged_epoch = mutations.epoch;
    mutations.min_write_time = rollup_end;
    mutations.downsample_watermark =
        rollup_end.map(|end| DownsampleWatermark::new(epoch + 1, end, Vec::new()));
    let query = DocumentQuery::for_prefix("");
    for stored in
        database.find::<QuarantineDocument>(Collection::Quarantine, query, Projection::WithoutData).await?
    {
        let QuarantineDocument { affected_series, range, cause, time, .. } = stored.body;
        if let Some(range) = range.filter(|_| affected_series.contains(name)) {
            series.add_loss(Loss { range, recorded_at: from_bson_time(time), cause, epoch: 0 }, None);
        }
    }
    if epoch > 0 {
        // Without the gaps of its deletions, the preceding value would hold across each deleted range.
        let now = database.now();
        let range = TimeRange { to: now + 1, ..VALID_TIME_RANGE };
        series.add_loss(
            Loss { range, recorded_at: now, cause: LOST_MUTATIONS_CAUSE.to_owned(), epoch: 0 },
            None,
        );
    }
    Ok(Some(series))
}
