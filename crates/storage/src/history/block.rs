//! Block documents: indexed time bounds, precomputed aggregates and compressed points.

use std::collections::{BTreeMap, HashMap};

use bson::{Binary, DateTime, RawDocument, RawDocumentBuf};
use serde::{Deserialize, Serialize};
use tidemill_core::{
    CorruptData, Point, SeriesName, TimeRange, Timestamp,
    block::{self, BlockBounds},
    block_aggregates::BlockAggregates,
    mutations::SeriesMutations,
};

use super::purgeable::{PendingRenames, PurgeableDocument};
use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, UNLIMITED, field},
    bson_time::{from_bson_time, to_bson_time},
    catalog::SeriesMetadata,
    damage::extent::{Extent, get_bounds, locate_error},
    database::Database,
    document::{Stored, encode_write, to_binary},
    error::StorageError,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct BlockDocument {
    #[serde(rename = "series")]
    series: String,
    /// All points lie in `start..=end`. A deletion shrinks neither bound, so that a concurrent scan cannot
    /// miss the block.
    #[serde(rename = "start")]
    start: DateTime,
    #[serde(rename = "end")]
    end: DateTime,
    /// Distinguishes blocks that start in the same millisecond.
    #[serde(rename = "sequence")]
    sequence: i32,
    #[serde(rename = "epoch")]
    epoch: u32,
    /// The number of samples and gap markers.
    #[serde(rename = "points")]
    point_count: i32,
    /// The number of separately compressed segments in `data`. A block with several has no aggregates.
    #[serde(rename = "segments")]
    segment_count: u32,
    #[serde(rename = "min")]
    min: Option<f64>,
    #[serde(rename = "max")]
    max: Option<f64>,
    #[serde(rename = "summary")]
    aggregates: Option<Binary>,
    #[serde(rename = "data")]
    data: Option<Binary>,
}

impl BlockDocument {
    /// `points` must be normalized and not empty.
    fn new(series: &SeriesMetadata, sequence: i32, points: &[Point]) -> BlockDocument {
        let aggregates = BlockAggregates::from_points(points);
        let (min, max) = match aggregates.as_ref().map(BlockAggregates::merge_slots) {
            Some(total) => (total.min(), total.max()),
            None => find_extremes(points.iter().filter_map(Point::value)),
        };
        BlockDocument {
            series: series.name.to_string(),
            start: to_bson_time(points[0].time),
            end: to_bson_time(points[points.len() - 1].time),
            sequence,
            epoch: series.mutations.epoch,
            point_count: points.len() as i32,
            segment_count: 1,
            min,
            max,
            aggregates: aggregates.map(|aggregates| to_binary(aggregates.encode())),
            data: Some(to_binary(block::encode_points(points))),
        }
    }

    fn with_points(&self, series: &SeriesMetadata, points: &[Point]) -> BlockDocument {
        let document = BlockDocument::new(series, self.sequence, points);
        BlockDocument { start: self.start, end: self.end.max(document.end), ..document }
    }

    fn bounds(&self) -> BlockBounds {
        BlockBounds {
            first_time: from_bson_time(self.start),
            last_time: from_bson_time(self.end),
            point_count: self.point_count as usize,
        }
    }

    fn decode_all_points(&self) -> Result<Vec<Point>, CorruptData> {
        let data = self.data.as_ref().ok_or_else(|| CorruptData::new("the block has no data field"))?;
        block::decode_points(&data.bytes)
    }

    /// Checks that the points and the aggregates decode, and that the other fields describe the points.
    pub fn validate(&self) -> Result<(), CorruptData> {
        let points = self.decode_all_points()?;
        let extremes = find_extremes(points.iter().filter_map(Point::value));
        let range = to_time_range(self.bounds());
        if points.len() != self.point_count as usize
            || extremes != (self.min, self.max)
            || !points.iter().all(|point| range.contains(point.time))
        {
            return Err(CorruptData::new("its points contradict its fields points, min, max, start or end"));
        }
        if let Some(aggregates) = &self.aggregates {
            let total = BlockAggregates::decode(&aggregates.bytes)?.merge_slots();
            let sample_count = points.iter().filter_map(Point::value).count() as u64;
            if (total.count, (total.min(), total.max())) != (sample_count, extremes) {
                return Err(CorruptData::new("its points contradict its precomputed aggregates"));
            }
        }
        Ok(())
    }
}

fn find_extremes(values: impl Iterator<Item = f64> + Clone) -> (Option<f64>, Option<f64>) {
    (values.clone().reduce(f64::min), values.reduce(f64::max))
}

fn to_time_range(bounds: BlockBounds) -> TimeRange {
    TimeRange { from: bounds.first_time, to: bounds.last_time + 1 }
}

impl PurgeableDocument for BlockDocument {
    const COLLECTION: Collection = Collection::Blocks;

    /// Blocks also lose the samples before the downsample watermark.
    fn list_deleted_ranges(mutations: &SeriesMutations, epoch: u32) -> Vec<TimeRange> {
        mutations.deleted_ranges_since(epoch).collect()
    }

    fn apply_mutations(
        self,
        _key: &str,
        series: &SeriesMetadata,
        renames: &mut PendingRenames,
    ) -> Result<Option<Self>, CorruptData> {
        let mut deletions_before_rename = series
            .mutations
            .tombstones_after_epoch(self.epoch)
            .take_while(|tombstone| tombstone.renamed_to.is_none());
        // A fully deleted block is not decoded, so that a corrupt block can be deleted.
        if deletions_before_rename.any(|tombstone| tombstone.range.covers(to_time_range(self.bounds()))) {
            return Ok(None);
        }
        let mut points = self.decode_all_points()?;
        renames.points.extend(series.mutations.apply_tombstones_to_document(self.epoch, &mut points));
        Ok((!points.is_empty()).then(|| self.with_points(series, &points)))
    }
}

/// A block without its points.
#[derive(Debug, Clone)]
pub struct BlockMetadata {
    key: String,
    pub sequence: i32,
    pub bounds: BlockBounds,
    epoch: u32,
    aggregates: Option<Vec<u8>>,
}

impl BlockMetadata {
    /// Whether no mutation has removed points from the block's time range since it was written.
    pub(crate) fn is_intact(&self, mutations: &SeriesMutations) -> bool {
        !mutations.overlaps_deleted_range(self.epoch, to_time_range(self.bounds))
    }

    pub fn decode_aggregates(&self) -> Result<Option<BlockAggregates>, StorageError> {
        self.aggregates
            .as_deref()
            .map(BlockAggregates::decode)
            .transpose()
            .map_err(|error| StorageError::corrupt(&self.key, error))
    }

    /// A block whose header is damaged keeps its unverified bounds, so that only reading its points fails.
    fn decode(document: &RawDocument) -> Result<BlockMetadata, StorageError> {
        match Stored::<BlockDocument>::decode(document) {
            Ok(Stored { key, body, .. }) => Ok(BlockMetadata {
                key,
                sequence: body.sequence,
                bounds: body.bounds(),
                epoch: body.epoch,
                aggregates: body.aggregates.map(|aggregates| aggregates.bytes),
            }),
            Err(error @ StorageError::Corrupt { .. }) => {
                let Some(range) = get_bounds(document) else { return Err(error) };
                let key = document.get_str(field::ID).unwrap_or_default().to_owned();
                let last_time = range.to - 1;
                Ok(BlockMetadata {
                    sequence: key.rsplit('#').next().and_then(|sequence| sequence.parse().ok()).unwrap_or(0),
                    key,
                    bounds: BlockBounds { first_time: range.from.min(last_time), last_time, point_count: 0 },
                    epoch: 0,
                    aggregates: None,
                })
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn time_range(&self) -> TimeRange {
        to_time_range(self.bounds)
    }
}

/// A block with its compressed points. It may have grown since its metadata was read.
pub(crate) struct EncodedBlock(Stored<BlockDocument>);

impl EncodedBlock {
    /// Returns the points that the mutations of `series` leave in the block.
    pub fn decode_points(&self, series: &SeriesMetadata) -> Result<Vec<Point>, StorageError> {
        let Stored { key, body, .. } = &self.0;
        series.check_document_epoch(body.epoch)?;
        let mut points = body.decode_all_points().map_err(|error| StorageError::corrupt(key, error))?;
        series.mutations.apply_tombstones_to_document(body.epoch, &mut points);
        Ok(points)
    }

    /// Returns a write that adds `points` as a segment without decoding the block, if the block allows
    /// that. `points` must be normalized and not empty.
    pub fn try_append_segment(&self, series: &SeriesMetadata, points: &[Point]) -> Option<ConditionalWrite> {
        let Stored { key, revision, body } = &self.0;
        if body.epoch != series.mutations.epoch
            || !block::can_append_segment(body.bounds(), body.segment_count, points)
        {
            return None;
        }
        let (min, max) =
            find_extremes(points.iter().filter_map(Point::value).chain(body.min).chain(body.max));
        let document = BlockDocument {
            series: body.series.clone(),
            end: to_bson_time(points[points.len() - 1].time),
            point_count: body.point_count + points.len() as i32,
            segment_count: body.segment_count + 1,
            min,
            max,
            aggregates: None,
            data: Some(to_binary(
                [body.data.as_ref()?.bytes.as_slice(), &block::encode_points(points)].concat(),
            )),
            ..*body
        };
        Some(encode_write(key.clone(), *revision, &document))
    }

    /// Returns a write that replaces the block's points. `points` must be normalized and not empty.
    pub fn replace_points(&self, series: &SeriesMetadata, points: &[Point]) -> ConditionalWrite {
        let Stored { key, revision, body } = &self.0;
        encode_write(key.clone(), *revision, &body.with_points(series, points))
    }
}

/// Returns a write that creates a block. `points` must be normalized and not empty.
pub(crate) fn encode_new_block(series: &SeriesMetadata, sequence: i32, points: &[Point]) -> ConditionalWrite {
    let key = format!("{}#{}#{sequence}", series.name, points[0].time);
    encode_write(key, Revision::ABSENT, &BlockDocument::new(series, sequence, points))
}

/// Returns the first page of the blocks that overlap `range`, ordered by start, and the time before which
/// that page is complete.
pub(crate) async fn list_block_page(
    database: &Database,
    series: &SeriesName,
    range: TimeRange,
) -> Result<(Vec<BlockMetadata>, Timestamp), StorageError> {
    let (documents, complete_until) =
        database.find_overlapping_page(Collection::Blocks, series, range, Projection::WithoutData).await?;
    Ok((sort_by_start(documents)?, complete_until))
}

/// Returns all blocks that overlap `range`, ordered by start.
pub(crate) async fn list_blocks(
    database: &Database,
    series: &SeriesName,
    range: TimeRange,
) -> Result<Vec<BlockMetadata>, StorageError> {
    let query = DocumentQuery::Overlapping { series: series.to_string(), range, limit: UNLIMITED };
    sort_by_start(database.find_raw_batched(Collection::Blocks, query, Projection::WithoutData).await?)
}

/// Returns the last `limit` blocks that end before `time`, latest first. A block that grows during the
/// query may be missed.
pub(crate) async fn list_blocks_before(
    database: &Database,
    series: &SeriesName,
    time: Timestamp,
    limit: u32,
) -> Result<Vec<BlockMetadata>, StorageError> {
    let query = DocumentQuery::EndingBefore { series: series.to_string(), time, limit };
    let documents = database.find_raw_batched(Collection::Blocks, query, Projection::WithoutData).await?;
    documents.iter().map(|document| BlockMetadata::decode(document)).collect()
}

/// Reads the points of `blocks`, which must be distinct, and returns them in the same order.
pub(crate) async fn read_blocks(
    database: &Database,
    blocks: &[&BlockMetadata],
) -> Result<Vec<EncodedBlock>, StorageError> {
    read_each_block(database, blocks).await?.into_iter().collect()
}

/// As [`read_blocks`], but a damaged block does not fail the others.
pub(crate) async fn read_each_block(
    database: &Database,
    blocks: &[&BlockMetadata],
) -> Result<Vec<Result<EncodedBlock, StorageError>>, StorageError> {
    match read_documents(database, blocks).await {
        // The embedded store does not say to which block a damaged page belongs.
        Err(StorageError::Corrupt { .. }) => {
            let mut results = Vec::new();
            for block in blocks {
                results
                    .push(read_documents(database, &[block]).await.and_then(|mut results| results.remove(0)));
            }
            Ok(results)
        }
        result => result,
    }
}

async fn read_documents(
    database: &Database,
    blocks: &[&BlockMetadata],
) -> Result<Vec<Result<EncodedBlock, StorageError>>, StorageError> {
    if blocks.is_empty() {
        return Ok(Vec::new());
    }
    let query = DocumentQuery::Keys(blocks.iter().map(|block| block.key.clone()).collect());
    let documents = database.find_raw_batched(Collection::Blocks, query, Projection::Full).await?;
    let documents: HashMap<_, _> = documents
        .iter()
        .map(|document| (document.get_str(field::ID).unwrap_or_default(), document))
        .collect();
    let decode_block = |block: &&BlockMetadata| {
        let key = &block.key;
        let Some(document) = documents.get(key.as_str()) else {
            return Err(match block.bounds.point_count {
                0 => StorageError::corrupt(key, "its header is damaged"),
                _ => {
                    StorageError::DocumentDeleted { collection: Collection::Blocks.name(), key: key.clone() }
                }
            });
        };
        Stored::decode(document).map(EncodedBlock).map_err(|error| match extract_series(key) {
            Some(series) => locate_error(error, &series, || {
                Extent::estimate(Collection::Blocks, document, database.now()).range
            }),
            None => error,
        })
    };
    Ok(blocks.iter().map(decode_block).collect())
}

fn extract_series(key: &str) -> Option<SeriesName> {
    key.split('#').next()?.parse().ok()
}

/// Also keeps only the later version of a block that a query returned twice.
fn sort_by_start(documents: Vec<RawDocumentBuf>) -> Result<Vec<BlockMetadata>, StorageError> {
    let mut blocks = BTreeMap::new();
    for document in documents {
        let block = BlockMetadata::decode(&document)?;
        blocks.insert((block.bounds.first_time, block.sequence), block);
    }
    Ok(blocks.into_values().collect())
}
