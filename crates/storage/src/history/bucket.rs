//! Bucket documents, which hold events as plain fields that users can query directly.

use bson::DateTime;
use serde::{Deserialize, Serialize};
use tidemill_core::{
    CorruptData, Event, EventState, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE, bucket::Bucket,
    mutations::RenamedRecords,
};

use super::purgeable::{PendingRenames, PurgeableDocument};
use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, UNLIMITED},
    bson_time::{from_bson_time, to_bson_time},
    catalog::SeriesMetadata,
    damage::extent::decode_intact_documents,
    database::Database,
    document::{Stored, encode_write},
    error::StorageError,
};

/// The `start` and `end` of a bucket document.
type BucketBounds = (Timestamp, Timestamp);

#[derive(Serialize, Deserialize)]
pub(crate) struct BucketDocument {
    #[serde(rename = "series")]
    series: String,
    #[serde(rename = "type")]
    metric: String,
    #[serde(rename = "sequence")]
    sequence: i64,
    #[serde(rename = "capacity")]
    capacity: i32,
    #[serde(rename = "epoch")]
    epoch: u32,
    #[serde(rename = "start")]
    start: DateTime,
    #[serde(rename = "end")]
    end: DateTime,
    #[serde(rename = "values")]
    events: Vec<EventDocument>,
}

#[derive(Serialize, Deserialize)]
struct EventDocument {
    #[serde(rename = "start")]
    start: DateTime,
    #[serde(rename = "end")]
    end: DateTime,
    #[serde(rename = "length")]
    duration_seconds: f64,
    #[serde(rename = "state")]
    state: EventState,
    #[serde(rename = "hold_ms", default, skip_serializing_if = "Option::is_none")]
    hold_timeout: Option<u32>,
    #[serde(rename = "revision", default, skip_serializing_if = "Option::is_none")]
    revision: Option<u32>,
}

impl From<&Event> for EventDocument {
    fn from(event: &Event) -> Self {
        EventDocument {
            start: to_bson_time(event.start),
            end: to_bson_time(event.end),
            duration_seconds: (event.end - event.start) as f64 / 1000.0,
            state: event.state,
            hold_timeout: (event.hold_timeout > 0).then_some(event.hold_timeout),
            revision: (event.revision > 0).then_some(event.revision),
        }
    }
}

impl From<&EventDocument> for Event {
    fn from(document: &EventDocument) -> Event {
        Event {
            start: from_bson_time(document.start),
            end: from_bson_time(document.end),
            state: document.state,
            hold_timeout: document.hold_timeout.unwrap_or(0),
            revision: document.revision.unwrap_or(0),
        }
    }
}

impl BucketDocument {
    /// The bounds never shrink from `previous_bounds`, so that a concurrent scan cannot miss the bucket.
    fn new(
        series: &SeriesMetadata,
        bucket: &Bucket,
        previous_bounds: Option<BucketBounds>,
    ) -> BucketDocument {
        let event_bounds = (!bucket.events.is_empty()).then(|| (bucket.start(), bucket.end()));
        let (start, end) = event_bounds
            .into_iter()
            .chain(previous_bounds)
            .reduce(|left, right| (left.0.min(right.0), left.1.max(right.1)))
            .unwrap_or_default();
        BucketDocument {
            series: series.name.to_string(),
            metric: series.name.metric().to_owned(),
            sequence: bucket.sequence,
            capacity: bucket.capacity as i32,
            epoch: series.mutations.epoch,
            start: to_bson_time(start),
            end: to_bson_time(end),
            events: bucket.events.iter().map(EventDocument::from).collect(),
        }
    }

    fn bounds(&self) -> BucketBounds {
        (from_bson_time(self.start), from_bson_time(self.end))
    }

    /// Removes deleted and renamed events, and reduces `capacity` by their number. A full bucket must
    /// not accept new events, or one event could be stored in two buckets.
    fn apply_tombstones(&self, series: &SeriesMetadata) -> (Bucket, Option<RenamedRecords<Event>>) {
        let mut events: Vec<Event> = self.events.iter().map(Event::from).collect();
        let renamed = series.mutations.apply_tombstones_to_document(self.epoch, &mut events);
        let capacity = (self.capacity as usize).saturating_sub(self.events.len() - events.len());
        (Bucket { sequence: self.sequence, capacity, events }, renamed)
    }
}

impl PurgeableDocument for BucketDocument {
    const COLLECTION: Collection = Collection::Buckets;

    fn apply_mutations(
        self,
        _key: &str,
        series: &SeriesMetadata,
        renames: &mut PendingRenames,
    ) -> Result<Option<Self>, CorruptData> {
        let (bucket, renamed) = self.apply_tombstones(series);
        renames.events.extend(renamed);
        let is_series_deleted = series
            .mutations
            .tombstones_after_epoch(self.epoch)
            .any(|tombstone| tombstone.range.covers(VALID_TIME_RANGE));
        // The newest bucket determines the next sequence number, so an empty bucket with capacity is kept.
        Ok((bucket.capacity > 0 && !is_series_deleted)
            .then(|| BucketDocument::new(series, &bucket, Some(self.bounds()))))
    }
}

/// A bucket as it was read, without the events that mutations have removed.
pub(crate) struct StoredBucket {
    pub bucket: Bucket,
    revision: Revision,
    bounds: BucketBounds,
}

/// Returns a write that replaces `previous` with `bucket`, or creates `bucket` if there is none.
pub(crate) fn encode_bucket(
    series: &SeriesMetadata,
    previous: Option<&StoredBucket>,
    bucket: &Bucket,
) -> ConditionalWrite {
    let document = BucketDocument::new(series, bucket, previous.map(|previous| previous.bounds));
    let key = format!("{}#{:010}", series.name, bucket.sequence);
    encode_write(key, previous.map_or(Revision::ABSENT, |previous| previous.revision), &document)
}

/// Orders `documents` by sequence number, keeps the latest version of each, and applies the tombstones.
fn decode_buckets(
    series: &SeriesMetadata,
    mut documents: Vec<Stored<BucketDocument>>,
) -> Result<Vec<StoredBucket>, StorageError> {
    documents.sort_by_key(|stored| (stored.body.sequence, -stored.revision.0));
    documents.dedup_by_key(|stored| stored.body.sequence);
    let decode_bucket = |Stored { revision, body, .. }: Stored<BucketDocument>| {
        series.check_document_epoch(body.epoch)?;
        Ok(StoredBucket { bucket: body.apply_tombstones(series).0, revision, bounds: body.bounds() })
    };
    documents.into_iter().map(decode_bucket).collect()
}

pub(crate) async fn read_newest_bucket(
    database: &Database,
    series: &SeriesMetadata,
) -> Result<Option<StoredBucket>, StorageError> {
    let query = DocumentQuery::Last { prefix: format!("{}#", series.name) };
    Ok(decode_buckets(series, database.find(Collection::Buckets, query, Projection::Full).await?)?.pop())
}

/// Returns all buckets that overlap `range`, ordered by sequence number.
pub(crate) async fn read_buckets(
    database: &Database,
    series: &SeriesMetadata,
    range: TimeRange,
) -> Result<Vec<StoredBucket>, StorageError> {
    let query = DocumentQuery::Overlapping { series: series.name.to_string(), range, limit: UNLIMITED };
    decode_buckets(series, database.find(Collection::Buckets, query, Projection::Full).await?)
}

/// Returns the first page of the buckets that overlap `range`, and the time before which it is complete.
pub(crate) async fn read_bucket_page(
    database: &Database,
    series: &SeriesMetadata,
    range: TimeRange,
    on_damage: impl FnMut(StorageError) -> Result<(), StorageError>,
) -> Result<(Vec<StoredBucket>, Timestamp), StorageError> {
    let (documents, complete_until) =
        database.find_overlapping_page(Collection::Buckets, &series.name, range, Projection::Full).await?;
    let documents = decode_intact_documents(
        Collection::Buckets,
        documents,
        (&series.name, range, database.now()),
        on_damage,
    )?;
    Ok((decode_buckets(series, documents)?, complete_until))
}

/// Returns the greatest `end` of a bucket that is less than `time`, or `None` if that bucket is damaged.
pub(crate) async fn find_bucket_end_before(
    database: &Database,
    series: &SeriesName,
    time: Timestamp,
) -> Result<Option<Timestamp>, StorageError> {
    let query = DocumentQuery::EndingBefore { series: series.to_string(), time, limit: 1 };
    match database.find::<BucketDocument>(Collection::Buckets, query, Projection::Full).await {
        // The damage is reported only to a read of the bucket's own range.
        Err(StorageError::Corrupt { .. }) => Ok(None),
        result => Ok(result?.first().map(|stored| from_bson_time(stored.body.end))),
    }
}
