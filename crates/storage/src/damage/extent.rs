//! Estimates which series and which time range a damaged document held. An estimate errs on the wide side.

use bson::{RawDocument, RawDocumentBuf};
use serde::de::DeserializeOwned;
use tidemill_core::{Event, Point, SeriesKind, SeriesName, TimeRange, Timestamp, VALID_TIME_RANGE, block};

use super::report::DamagedRange;
use crate::{
    backend::{Collection, Placeholder, field, prefix_upper_bound},
    bson_time::from_bson_time,
    checksum::{is_data_intact, verify_header},
    document::Stored,
    error::StorageError,
    journal::{EntryDecoder, parse_key_range},
};

pub(crate) struct Extent {
    /// The names that the document's series, or a journal entry's partition, may have.
    owners: Vec<String>,
    /// Set if all documents between two keys are lost.
    key_range: Option<(String, String)>,
    pub range: TimeRange,
    /// The epoch of a history document whose header is intact.
    pub epoch: Option<u32>,
}

impl Extent {
    /// `document` is a block, a bucket, a rollup or a journal entry. An unknown end is taken to be `now`.
    pub fn estimate(collection: Collection, document: &RawDocument, now: Timestamp) -> Extent {
        let placeholder = Placeholder::decode(document).unwrap_or_default();
        let head = placeholder.head.and_then(|head| RawDocumentBuf::from_bytes(head.bytes).ok());
        let verified_header = [head.as_deref(), Some(document)]
            .into_iter()
            .flatten()
            .find(|header| verify_header(header).is_ok());
        let header = verified_header.unwrap_or(document);
        let key = header.get_str(field::ID).unwrap_or_default();
        let owners = [
            key.split('#').next(),
            header.get_str(field::SERIES).ok(),
            header.get_str(field::PARTITION).ok(),
        ];
        let stated_range = match collection {
            Collection::Journal(_) => parse_key_range(key),
            _ => get_bounds(header),
        };
        let stated_range =
            stated_range.filter(|range| VALID_TIME_RANGE.covers(*range) && range.from < range.to);
        // The bounds of a placeholder are copies from outside the damaged header.
        let is_trusted = verified_header.is_some() || !placeholder.cause.is_empty();
        let range = match stated_range {
            Some(range) if is_trusted => Some(range),
            _ => match decode_content_range(collection, document) {
                Some(range) if is_data_intact(document) => Some(range),
                Some(range) if !is_trusted => {
                    Some(merge_estimates(range, stated_range.unwrap_or(range), now))
                }
                _ => None,
            },
        };
        let key_start =
            key.split('#').nth(1).and_then(|start| start.parse().ok()).map(Timestamp::from_millis);
        let key_start = key_start.filter(|_| matches!(collection, Collection::Blocks | Collection::Rollups));
        let open_range = || {
            let from = key_start.into_iter().chain(stated_range.map(|range| range.from)).min();
            let from = from.filter(|time| VALID_TIME_RANGE.contains(*time)).unwrap_or(VALID_TIME_RANGE.from);
            TimeRange { from, to: now.max(from) + 1 }
        };
        Extent {
            owners: owners.into_iter().flatten().map(str::to_owned).collect(),
            key_range: placeholder.key_range,
            range: range.unwrap_or_else(open_range),
            epoch: verified_header.and_then(get_epoch),
        }
    }

    /// Whether the document may belong to the series or the partition named `owner`.
    pub fn includes_owner(&self, owner: &str) -> bool {
        match &self.key_range {
            Some((from, to)) => {
                let prefix = format!("{owner}#");
                *from < prefix_upper_bound(&prefix) && prefix <= *to
            }
            None => self.owners.iter().any(|candidate| candidate == owner),
        }
    }
}

/// Adds `series` and the range of `document` to an `error` that says that the document is corrupt.
pub(crate) fn locate_error(
    error: StorageError,
    series: &SeriesName,
    get_range: impl FnOnce() -> TimeRange,
) -> StorageError {
    match error {
        StorageError::Corrupt { key, cause } => StorageError::Damaged(Box::new(DamagedRange {
            series: series.clone(),
            range: get_range(),
            key,
            cause,
        })),
        error => error,
    }
}

/// Returns the unverified `start` and `end` of a history document or of an event.
pub(crate) fn get_bounds(document: &RawDocument) -> Option<TimeRange> {
    let get_time = |name| {
        let time = from_bson_time(document.get_datetime(name).ok()?);
        Some(time.clamp(VALID_TIME_RANGE.from - 1, VALID_TIME_RANGE.to))
    };
    Some(TimeRange { from: get_time(field::START)?, to: get_time(field::END)? + 1 })
}

/// Returns the epoch at which a history document was written.
pub(crate) fn get_epoch(document: &RawDocument) -> Option<u32> {
    document.get_i64(field::EPOCH).or(document.get_i32(field::EPOCH).map(i64::from)).ok()?.try_into().ok()
}

/// Decodes the history `documents` of `series`. Each damaged one that overlaps `range` is passed to `on_damage`.
pub(crate) fn decode_intact_documents<T: DeserializeOwned>(
    collection: Collection,
    documents: Vec<RawDocumentBuf>,
    (series, range, now): (&SeriesName, TimeRange, Timestamp),
    mut on_damage: impl FnMut(StorageError) -> Result<(), StorageError>,
) -> Result<Vec<Stored<T>>, StorageError> {
    let mut decoded = Vec::with_capacity(documents.len());
    for document in documents {
        match Stored::decode(&document) {
            Err(error @ StorageError::Corrupt { .. }) => {
                let damaged_range = Extent::estimate(collection, &document, now).range;
                if damaged_range.intersect(range).is_some() {
                    on_damage(locate_error(error, series, || damaged_range))?;
                }
            }
            result => decoded.push(result?),
        }
    }
    Ok(decoded)
}

/// One of the two estimates is wrong. An end in the future would hide readings that have not arrived yet, so it
/// counts only if both agree on it.
fn merge_estimates(left: TimeRange, right: TimeRange, now: Timestamp) -> TimeRange {
    let hull = left.hull(right);
    TimeRange { to: hull.to.min(left.to.min(right.to).max(now + 1)), ..hull }
}

fn decode_content_range(collection: Collection, document: &RawDocument) -> Option<TimeRange> {
    let data = || document.get_binary(field::DATA).ok().map(|data| data.bytes);
    // The decoders are not given damaged bytes, from which they could derive any length.
    let verified_data = || data().filter(|_| is_data_intact(document));
    let range = match collection {
        Collection::Blocks => {
            let points = block::decode_points(verified_data()?).ok()?;
            TimeRange { from: points.first()?.time, to: points.last()?.time + 1 }
        }
        Collection::Journal(kind) => {
            let mut decoder = EntryDecoder::default();
            decoder.add_entry(verified_data()?).ok()?;
            match kind {
                SeriesKind::Stream => decoder.find_time_range::<Point>()?,
                SeriesKind::Event => decoder.find_time_range::<Event>()?,
            }
        }
        Collection::Buckets => {
            let events = document.get_array("values").ok()?.into_iter().flatten();
            let ranges = events.filter_map(|event| get_bounds(event.as_document()?));
            ranges.reduce(TimeRange::hull)?
        }
        _ => return None,
    };
    range.intersect(VALID_TIME_RANGE)
}
