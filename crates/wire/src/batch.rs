//! Encodes and decodes batches.

use std::fmt;

use prost::{Message, encoding};
use tidemill_core::{Column, DurationMs, Event, PackedColumns, Point, Timestamp, reject::KeptReject};

use crate::{
    columns::WireRecord,
    kept::{convert_rejected_message, keep_invalid_column},
    login::split_login,
    proto,
    validation::{ColumnRejection, ValidatedColumns},
};

/// The highest batch version that this build decodes. It is written only if a batch has content that a writer
/// of [`BASE_VERSION`] would ignore.
pub const BATCH_VERSION: u32 = 2;
const BASE_VERSION: u32 = 1;
pub const MAX_BATCH_BYTES: usize = 1 << 20;
/// The limit for a batch that has rejected messages and no columns.
const MAX_REJECTED_MESSAGES_BYTES: usize = 10 << 20;

/// A longer payload cannot be a time request, so ordinary batches are not decoded twice.
const MAX_TIME_REQUEST_BYTES: usize = 32;
/// Likewise for a deletion request, which may contain a series name and a login.
const MAX_DELETION_REQUEST_BYTES: usize = 1500;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BatchId {
    /// A random non-zero number that a source chooses at each start: the protobuf field `outbox`.
    pub producer_id: u64,
    pub sequence: u64,
}

impl fmt::Display for BatchId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}:{}", self.producer_id, self.sequence)
    }
}

/// A decoded batch. A writer may acknowledge it once its columns and its rejections are stored.
#[derive(Debug, PartialEq)]
pub struct Batch<R> {
    pub id: BatchId,
    /// The ingest time according to the source's clock, or 0 if the source did not state it.
    pub accepted_at: Timestamp,
    /// True for a backlog, a retransmission or a backfill.
    pub is_replay: bool,
    /// The readings that passed validation.
    pub columns: PackedColumns<R>,
    /// The readings that failed validation.
    pub column_rejections: Vec<ColumnRejection>,
    /// The device messages that the source could not convert to readings.
    pub source_rejections: Vec<proto::SourceReject>,
    /// The rejected device messages and the invalid columns, in full. The writer sets `source`, and for a column
    /// also `received_at` and `topic`.
    pub kept_rejects: Vec<KeptReject>,
}

/// The reason why a payload cannot be acknowledged. The batch stays in its source's outbox.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the batch is larger than {MAX_BATCH_BYTES} bytes")]
    TooLarge,
    #[error("the payload is not a tidemill.v1.Batch")]
    InvalidProtobuf(#[from] prost::DecodeError),
    #[error("the batch has version {0} and this program knows {BATCH_VERSION}; upgrade it")]
    UnsupportedVersion(u32),
    #[error("the batch lacks its version, outbox or sequence; it may have been cut short")]
    Incomplete,
}

/// The fields that all batch versions share. They can be read without decoding the columns.
#[derive(Message)]
struct Envelope {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(bool, tag = "2")]
    replay: bool,
}

/// Adds the columns of record type `R` to `validated`, and returns a message with all other fields.
/// One column message is reused for all columns, to avoid allocations.
fn decode_fields<R: WireRecord>(
    mut payload: &[u8],
    validated: &mut ValidatedColumns<R>,
) -> Result<proto::Batch, prost::DecodeError> {
    let mut other_fields = proto::Batch::default();
    let mut column = R::Column::default();
    while !payload.is_empty() {
        let (field_number, wire_type) = encoding::decode_key(&mut payload)?;
        if field_number == R::FIELD_NUMBER {
            column.clear();
            encoding::message::merge(wire_type, &mut column, &mut payload, Default::default())?;
            let rejection_count = validated.rejections.len();
            R::validate_column(&column, validated);
            if let rejections @ [_, ..] = &validated.rejections[rejection_count..] {
                let publisher = validated.batch_publisher.as_ref();
                validated.kept_columns.push(keep_invalid_column(
                    &R::wrap_column(&column),
                    rejections,
                    publisher,
                ));
            }
        } else {
            other_fields.merge_field(field_number, wire_type, &mut payload, Default::default())?;
        }
    }
    Ok(other_fields)
}

/// Only the gateway sends a batch beyond [`MAX_BATCH_BYTES`], for one large rejected message. It has no login.
fn decode_large_batch<R>(payload: &[u8], validated: &ValidatedColumns<R>) -> Option<proto::Batch> {
    if payload.len() > MAX_REJECTED_MESSAGES_BYTES || validated.batch_publisher.is_some() {
        return None;
    }
    let message = proto::Batch::decode(payload).ok()?;
    (message.rejected_messages.len() == 1 && message.streams.is_empty() && message.events.is_empty())
        .then_some(message)
}

impl<R: WireRecord> Batch<R> {
    /// Decodes and validates `payload`. Invalid readings become rejections and do not cause an error.
    pub fn decode(payload: &[u8]) -> Result<Self, DecodeError> {
        let (publisher, payload) = split_login(payload);
        let mut validated = ValidatedColumns::new(payload.len().min(MAX_BATCH_BYTES), publisher);
        let result = match payload.len() {
            ..=MAX_BATCH_BYTES => decode_fields(payload, &mut validated).map_err(DecodeError::from),
            _ => decode_large_batch(payload, &validated).ok_or(DecodeError::TooLarge),
        };
        // A later version may change other fields or the size limit, so the version is checked first.
        let version = match &result {
            Ok(message) => message.version,
            Err(_) => Envelope::decode(payload)?.version,
        };
        if version > BATCH_VERSION {
            return Err(DecodeError::UnsupportedVersion(version));
        }
        let message = result?;
        if version == 0 || message.outbox == 0 || message.sequence == 0 {
            return Err(DecodeError::Incomplete);
        }

        // Any column that is still in `message` is of the other series kind.
        let ValidatedColumns {
            columns, mut rejections, kept_columns: mut kept_rejects, batch_publisher, ..
        } = validated;
        let publisher = batch_publisher.as_ref();
        let streams = message
            .streams
            .iter()
            .map(|column| (&column.series, column.values.len(), Point::wrap_column(column)));
        let events = message
            .events
            .iter()
            .map(|column| (&column.series, column.starts_ms.len(), Event::wrap_column(column)));
        for (series, reading_count, column) in streams.chain(events) {
            let reason = format!("only {} columns belong on this topic", R::KIND);
            let rejection = ColumnRejection { series: series.clone(), reading_count, reason };
            kept_rejects.push(keep_invalid_column(&column, std::slice::from_ref(&rejection), publisher));
            rejections.push(rejection);
        }
        kept_rejects.extend(
            message.rejected_messages.into_iter().map(|message| convert_rejected_message(message, publisher)),
        );
        Ok(Batch {
            id: BatchId { producer_id: message.outbox, sequence: message.sequence },
            accepted_at: Timestamp::from_millis(message.accepted_ms),
            is_replay: message.replay,
            columns,
            column_rejections: rejections,
            source_rejections: message.rejects,
            kept_rejects,
        })
    }
}

fn build_empty_batch(id: BatchId) -> proto::Batch {
    proto::Batch {
        version: BASE_VERSION,
        outbox: id.producer_id,
        sequence: id.sequence,
        ..Default::default()
    }
}

pub fn encode_batch<R: WireRecord>(id: BatchId, accepted_at: Timestamp, columns: &[Column<R>]) -> Vec<u8> {
    let mut message = proto::Batch { accepted_ms: accepted_at.as_millis(), ..build_empty_batch(id) };
    for column in columns {
        R::add_column(&mut message, column);
        if column.attribution.is_some() {
            message.version = BATCH_VERSION;
        }
    }
    if message.events.iter().any(|column| !column.revisions.is_empty()) {
        message.version = BATCH_VERSION;
    }
    message.encode_to_vec()
}

/// Encodes a batch that contains `rejections` and no readings.
pub fn encode_rejections(
    id: BatchId,
    accepted_at: Timestamp,
    rejections: Vec<proto::SourceReject>,
) -> Vec<u8> {
    proto::Batch { accepted_ms: accepted_at.as_millis(), rejects: rejections, ..build_empty_batch(id) }
        .encode_to_vec()
}

/// Encodes a batch that contains `rejected_messages` and no readings.
pub fn encode_rejected_messages(
    id: BatchId,
    accepted_at: Timestamp,
    rejected_messages: Vec<proto::RejectedMessage>,
) -> Vec<u8> {
    let accepted_ms = accepted_at.as_millis();
    proto::Batch { version: BATCH_VERSION, accepted_ms, rejected_messages, ..build_empty_batch(id) }
        .encode_to_vec()
}

/// Returns `payload` with its `replay` flag set. Protobuf merges concatenated messages, so the batch is not
/// re-encoded.
pub fn mark_as_replay(payload: &[u8]) -> Vec<u8> {
    [&Envelope { version: 0, replay: true }.encode_to_vec(), payload].concat()
}

pub fn is_replay(payload: &[u8]) -> bool {
    Envelope::decode(payload).is_ok_and(|envelope| envelope.replay)
}

/// Adds `offset` to every timestamp of an encoded batch. A payload that does not decode is returned
/// unchanged.
pub fn shift_timestamps(payload: Vec<u8>, offset: DurationMs) -> Vec<u8> {
    if offset == 0 {
        return payload;
    }
    let Ok(mut message) = proto::Batch::decode(payload.as_slice()) else { return payload };
    let point_times = message
        .streams
        .iter_mut()
        .flat_map(|column| column.time_deltas_ms.first_mut().into_iter().chain(&mut column.gaps_ms));
    let event_starts = message.events.iter_mut().flat_map(|column| &mut column.starts_ms);
    let arrival_times = message.rejected_messages.iter_mut().map(|rejected| &mut rejected.received_ms);
    for time in point_times.chain(event_starts).chain(arrival_times).chain([&mut message.accepted_ms]) {
        *time += offset;
    }
    message.encode_to_vec()
}

/// Encodes a request for a writer's wall-clock time. The response is an `Ack` of `id` with `time_ms` set.
pub fn encode_time_request(id: BatchId) -> Vec<u8> {
    proto::Batch { asks_time: true, ..build_empty_batch(id) }.encode_to_vec()
}

/// Returns the request's ID, or `None` if `payload` is not a time request.
pub fn decode_time_request(payload: &[u8]) -> Option<BatchId> {
    let (_, payload) = split_login(payload);
    if payload.len() > MAX_TIME_REQUEST_BYTES {
        return None;
    }
    let message = proto::Batch::decode(payload).ok()?;
    let is_request = message.asks_time && message.streams.is_empty() && message.events.is_empty();
    is_request.then_some(BatchId { producer_id: message.outbox, sequence: message.sequence })
}

/// Encodes a request for the series of a source that were deleted. The response is an `Ack` with `deletions`.
pub fn encode_deletion_request(request: proto::DeletionRequest) -> Vec<u8> {
    proto::Batch { version: BATCH_VERSION, asks_deletions: Some(request), ..Default::default() }
        .encode_to_vec()
}

/// Returns `None` if `payload` is not a deletion request.
pub fn decode_deletion_request(payload: &[u8]) -> Option<proto::DeletionRequest> {
    /// Skips the columns of an ordinary batch without decoding them.
    #[derive(Message)]
    struct RequestFields {
        #[prost(message, optional, tag = "11")]
        asks_deletions: Option<proto::DeletionRequest>,
    }
    (payload.len() <= MAX_DELETION_REQUEST_BYTES)
        .then(|| RequestFields::decode(payload).ok()?.asks_deletions)?
}

#[cfg(test)]
mod tests {
    use tidemill_core::EventState;

    use super::*;

    const BATCH_ID: BatchId = BatchId { producer_id: 7, sequence: 300 };

    fn build_column<R>(records: Vec<R>) -> Column<R> {
        Column::new("a/b/c".parse().unwrap(), "", records)
    }

    fn build_sample_columns() -> Vec<Column<Point>> {
        vec![build_column(vec![
            Point::sample(Timestamp::from_millis(9), -5.0, 60).unwrap(),
            Point::sample(Timestamp::from_millis(4), 0.1, 60).unwrap(),
            Point::gap(Timestamp::from_millis(11)),
        ])]
    }

    #[test]
    fn replay_flag_does_not_change_the_decoded_batch() {
        let live_payload = encode_batch(BATCH_ID, Timestamp::from_millis(5), &build_sample_columns());
        let replay_payload = mark_as_replay(&live_payload);
        let batch = Batch::<Point>::decode(&replay_payload).unwrap();
        assert_eq!((batch.id, batch.accepted_at), (BATCH_ID, Timestamp::from_millis(5)));
        assert_eq!(batch.columns.to_columns(), build_sample_columns());
        assert_eq!(Batch::decode(&live_payload), Ok(Batch { is_replay: false, ..batch }));
        assert!(is_replay(&replay_payload));
        assert!(!is_replay(&live_payload));
    }

    #[test]
    fn events_round_trip() {
        let open_event = Event {
            start: Timestamp::from_millis(-3),
            end: Timestamp::from_millis(8),
            state: EventState::Open,
            hold_timeout: 60,
            revision: 0,
        };
        let columns = [build_column(vec![open_event, open_event.into_lost()])];
        let batch =
            Batch::<Event>::decode(&encode_batch(BATCH_ID, Timestamp::from_millis(5), &columns)).unwrap();
        assert_eq!(batch.columns.to_columns(), columns);
    }

    #[test]
    fn corrected_events_round_trip_in_a_version_2_batch() {
        let retracted = Event { revision: 3, ..Event::retracted(Timestamp::from_millis(8)) };
        let columns = [build_column(vec![retracted, Event { revision: 0, ..retracted.into_lost() }])];
        let payload = encode_batch(BATCH_ID, Timestamp::from_millis(5), &columns);
        assert_eq!(Envelope::decode(&payload[..]).unwrap().version, 2);
        assert_eq!(Batch::<Event>::decode(&payload).unwrap().columns.to_columns(), columns);
    }

    #[test]
    fn time_request_round_trips_and_differs_from_an_empty_batch() {
        assert_eq!(decode_time_request(&encode_time_request(BATCH_ID)), Some(BATCH_ID));
        assert_eq!(
            decode_time_request(&encode_batch::<Point>(BATCH_ID, Timestamp::from_millis(5), &[])),
            None
        );
    }

    #[test]
    fn every_truncated_payload_fails_to_decode() {
        let payload =
            mark_as_replay(&encode_batch(BATCH_ID, Timestamp::from_millis(5), &build_sample_columns()));
        for length in 0..payload.len() {
            assert!(
                Batch::<Point>::decode(&payload[..length]).is_err(),
                "a prefix of {length} bytes decoded"
            );
        }
    }

    #[test]
    fn unsupported_version_is_reported_even_if_other_fields_do_not_decode() {
        // Version 3, with a varint in field 4, where version 1 has its stream columns.
        assert_eq!(Batch::<Point>::decode(&[0x08, 3, 0x20, 1]), Err(DecodeError::UnsupportedVersion(3)));
    }

    #[test]
    fn invalid_readings_are_rejected_and_valid_readings_are_kept() {
        let build_stream = |series: &str, time_deltas_ms, values| proto::StreamColumn {
            series: series.into(),
            time_deltas_ms,
            values,
            ..Default::default()
        };
        let streams = vec![
            build_stream("a/b/c", vec![1, 1, i64::MAX], vec![f64::NAN, 2.0, 3.0]),
            build_stream("a/b", vec![1], vec![1.0]),
            build_stream("a/b/d", vec![1], vec![]),
        ];
        let payload = proto::Batch { streams, ..build_empty_batch(BATCH_ID) }.encode_to_vec();
        let batch = Batch::<Point>::decode(&payload).unwrap();
        assert_eq!(
            batch.columns.to_columns(),
            [build_column(vec![Point::sample(Timestamp::from_millis(2), 2.0, 0).unwrap()])]
        );
        assert_eq!(
            Vec::from_iter(batch.column_rejections.iter().map(|rejection| rejection.reason.as_str())),
            [
                "the value is not a finite number",
                "the time is outside the years 1900 to 2199; it must be in milliseconds",
                "a series name has three parts, site/device/metric",
                "the column's lists differ in length",
            ]
        );
    }

    #[test]
    fn stream_columns_in_an_event_batch_are_rejected() {
        let batch = Batch::<Event>::decode(&encode_batch(
            BATCH_ID,
            Timestamp::from_millis(5),
            &build_sample_columns(),
        ))
        .unwrap();
        assert_eq!(batch.columns.iter().count(), 0);
        assert_eq!(batch.column_rejections[0].reading_count, 2);
    }
}
