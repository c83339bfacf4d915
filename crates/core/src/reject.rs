//! Input that was rejected after its acknowledgement, in the form in which it is kept for a retry.
//!
//! These types are stored with postcard, so the order of their fields and variants is part of the format.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    column::{Column, Record},
    encoding::{CorruptData, decode_postcard, encode_postcard},
    labels::Labels,
    publisher::{Attribution, Publisher},
    series::{SeriesKind, SeriesName},
    timestamp::{DurationMs, Timestamp},
};

/// A device message or a column of a batch, of which all or a part is not stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptReject {
    /// When the gateway received the message, or when the source accepted the batch.
    pub received_at: Timestamp,
    /// The `<site>/<source>` that delivered it to a writer.
    pub source: String,
    pub topic: String,
    pub publisher: Option<Publisher>,
    pub causes: Vec<RejectCause>,
    pub content: RejectContent,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RejectCause {
    /// The name of a series or a device, which may be invalid. Empty if the cause concerns a whole message.
    pub series: String,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RejectContent {
    Message(KeptMessage),
    Column(KeptColumn),
    /// An encoded `tidemill.v1.Batch` with one column that failed validation.
    InvalidColumn(Vec<u8>),
}

/// A message that the gateway rejected.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeptMessage {
    pub payload: Vec<u8>,
    /// The positions of the payload's values that are stored, which a retry skips.
    pub stored_positions: Vec<u64>,
    /// The topic and the payload of each discovery message that defines a mapping for the message's topic.
    pub discovery_messages: Vec<(String, String)>,
    /// What the gateway added to the timestamps for the skew of the device's clock.
    pub clock_correction: DurationMs,
}

/// Valid readings that a writer rejected.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptColumn {
    pub series: SeriesName,
    pub kind: SeriesKind,
    pub unit: String,
    pub labels: Labels,
    /// See [`Attribution::is_reserved`].
    pub is_reserved: bool,
    /// Decides which tombstones apply to the readings.
    pub accepted_at: Timestamp,
    /// True if the series had another kind or unit. Deleting or renaming that series then fixes the cause, and
    /// does not apply to these readings, which were never part of it.
    pub has_conflict: bool,
    packed_records: Vec<u8>,
}

impl KeptColumn {
    /// Keeps `records` with the metadata of `column`.
    pub fn new<R: Record>(column: &Column<R>, records: &[R], accepted_at: Timestamp) -> KeptColumn {
        let mut packed_records = Vec::new();
        R::pack(records, &mut packed_records);
        KeptColumn {
            series: column.series.clone(),
            kind: R::KIND,
            unit: column.unit.clone(),
            labels: column.labels.clone(),
            is_reserved: column.attribution.as_ref().is_some_and(|attribution| attribution.is_reserved),
            accepted_at,
            has_conflict: false,
            packed_records,
        }
    }

    /// `R` must be the record type of `self.kind`.
    pub fn to_column<R: Record>(&self, publisher: Option<&Publisher>) -> Result<Column<R>, CorruptData> {
        let mut records = Vec::new();
        R::unpack(&self.packed_records, &mut records)?;
        let attribution = publisher.map(|publisher| {
            Arc::new(Attribution { is_reserved: self.is_reserved, ..Attribution::new(publisher.clone()) })
        });
        Ok(Column {
            labels: self.labels.clone(),
            attribution,
            ..Column::new(self.series.clone(), &self.unit, records)
        })
    }
}

impl KeptReject {
    /// Hashes what the source sent, but not the causes or the times that a writer assigns, which can differ between
    /// two deliveries of one batch.
    pub fn hash_input(&self, hasher: &mut impl Hasher) {
        (&self.source, &self.topic, &self.publisher).hash(hasher);
        match &self.content {
            RejectContent::Message(message) => (self.received_at.as_millis(), &message.payload).hash(hasher),
            RejectContent::Column(column) => {
                (&column.series, &column.unit, &column.packed_records).hash(hasher)
            }
            RejectContent::InvalidColumn(bytes) => bytes.hash(hasher),
        }
    }

    pub fn encode_list(rejects: &[KeptReject]) -> Vec<u8> {
        encode_postcard(&rejects)
    }

    pub fn decode_list(bytes: &[u8]) -> Result<Vec<KeptReject>, CorruptData> {
        decode_postcard(bytes)
    }
}
