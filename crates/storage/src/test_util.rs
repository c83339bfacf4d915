//! Operations that bypass the ordering rules, so that tests can reproduce races deterministically.

use bson::{Document, RawDocumentBuf};
use tidemill_core::{Labels, Point, Record, SeriesName, Timestamp};

use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, field},
    catalog::{SeriesMetadata, SeriesRegistration},
    error::StorageError,
    history::block::{BlockMetadata, encode_new_block, read_blocks},
    ingest::registration::register_series,
    journal::{JournalBatch, append_batch},
    partition::PartitionId,
    storage::Storage,
};

/// Appends `records` to the journal as a writer with a stale catalog cache would: without applying any
/// mutation. Registers `series` with an empty unit if necessary, and returns the partition.
pub async fn append_ignoring_mutations<R: Record>(
    storage: &Storage,
    source: &str,
    series: &SeriesName,
    accepted_at: Timestamp,
    records: &[R],
) -> Result<PartitionId, StorageError> {
    let registration = SeriesRegistration {
        series,
        unit: "",
        labels: &Labels::new(),
        source,
        accepted_at,
        arrived_at: storage.database.now(),
    };
    let outcome = register_series(&storage.catalog(), R::KIND, &[registration]).await?;
    let metadata = &outcome.series_list[0];
    let partition = metadata.find_partition(source).unwrap_or(&metadata.partitions[0]);
    let mut batch = JournalBatch::default();
    batch.add(partition, series, accepted_at, records);
    append_batch(&storage.database, batch, storage.database.now()).await?;
    Ok(partition.clone())
}

/// A conditional write of one block. Its points must be normalized and not empty.
pub struct PreparedBlockWrite(ConditionalWrite);

impl PreparedBlockWrite {
    /// Expects that no block with sequence number 0 starts at the first of `points`.
    pub fn create_block(series: &SeriesMetadata, points: &[Point]) -> PreparedBlockWrite {
        PreparedBlockWrite(encode_new_block(series, 0, points))
    }

    /// Expects the revision that `block` has now.
    pub async fn replace_block(
        storage: &Storage,
        series: &SeriesMetadata,
        block: &BlockMetadata,
        points: &[Point],
    ) -> Result<PreparedBlockWrite, StorageError> {
        let encoded_blocks = read_blocks(&storage.database, &[block]).await?;
        Ok(PreparedBlockWrite(encoded_blocks[0].replace_points(series, points)))
    }
}

/// Submits `writes` in one request, and returns for each whether it was applied.
pub async fn apply_block_writes(
    storage: &Storage,
    writes: Vec<PreparedBlockWrite>,
) -> Result<Vec<bool>, StorageError> {
    storage
        .database
        .compare_and_swap(Collection::Blocks, writes.into_iter().map(|write| write.0).collect())
        .await
}

/// Flips a bit in the `data` of each document of the named collection whose key starts with `key_prefix`.
pub async fn corrupt_documents(
    storage: &Storage,
    collection_name: &str,
    key_prefix: &str,
) -> Result<(), StorageError> {
    let collection = Collection::all().find(|collection| collection.name() == collection_name);
    let collection = collection.expect("the collection exists");
    let build_write = |raw: RawDocumentBuf| {
        let mut document = Document::try_from(&raw).ok()?;
        *document.get_binary_generic_mut(field::DATA).ok()?.last_mut()? ^= 1;
        let revision = Revision(raw.get_i64(field::REVISION).ok()?);
        Some(ConditionalWrite {
            key: raw.get_str(field::ID).ok()?.to_owned(),
            expected_revision: revision,
            new_revision: revision,
            document: RawDocumentBuf::try_from(document).ok()?,
        })
    };
    let documents = storage
        .database
        .find_raw(collection, DocumentQuery::for_prefix(key_prefix), Projection::Full)
        .await?;
    let writes = Vec::from_iter(documents.into_iter().filter_map(build_write));
    assert!(!writes.is_empty(), "no document of {collection_name} with data starts with {key_prefix:?}");
    storage.database.compare_and_swap(collection, writes).await.map(drop)
}
