//! The input of a commit, and its division into encoded batches of bounded size.

use tidemill_core::{Attribution, Column, DurationMs, Event, Point, SeriesKind, Timestamp};
use tidemill_wire::{
    BatchId, Message, WireRecord, encode_batch, encode_rejected_messages, encode_rejections,
    proto::{RejectedMessage, SourceReject},
    shift_timestamps,
};

/// The worst-case size of a batch. A typical batch has half this size, which a 40 kbit/s link transmits
/// within one MQTT keep-alive interval.
pub(super) const MAX_PAYLOAD_BYTES: usize = 64_000;
const MAX_BYTES_PER_READING: usize = 20;
const LABEL_OVERHEAD_BYTES: usize = 8;
const LOGIN_OVERHEAD_BYTES: usize = 16;
const MAX_REJECTIONS_PER_BATCH: usize = 50;

/// Everything that a source has produced since its previous commit.
#[derive(Debug, Default, Clone)]
pub struct Readings {
    pub streams: Vec<Column<Point>>,
    pub events: Vec<Column<Event>>,
    pub rejections: Vec<SourceReject>,
    /// The device messages that `rejections` counts, in full.
    pub rejected_messages: Vec<RejectedMessage>,
    /// Changes to the key-value state that the source reloads after a restart. `None` deletes the key.
    pub state_updates: Vec<(String, Option<Vec<u8>>)>,
}

impl Readings {
    pub fn reading_count(&self) -> usize {
        count_records(&self.streams) + count_records(&self.events)
    }

    pub(super) fn has_nothing_to_commit(&self) -> bool {
        self.streams.is_empty()
            && self.events.is_empty()
            && self.rejections.is_empty()
            && self.rejected_messages.is_empty()
            && self.state_updates.is_empty()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// Published immediately, ahead of any backlog, and shown on the live topics.
    Live,
    /// Published in order through the backlog window, with the `replay` flag.
    Backlog,
}

/// An encoded batch that has not been acknowledged.
#[derive(Debug, Clone)]
pub(crate) struct PendingBatch {
    pub kind: SeriesKind,
    pub sequence: u64,
    pub payload: Vec<u8>,
}

impl PendingBatch {
    pub(super) fn with_clock_correction(self, correction: DurationMs) -> PendingBatch {
        PendingBatch { payload: shift_timestamps(self.payload, correction), ..self }
    }
}

fn count_records<R>(columns: &[Column<R>]) -> usize {
    columns.iter().map(|column| column.records.len()).sum()
}

/// Returns each batch with its reading count.
pub(super) fn encode_readings(
    readings: &Readings,
    accepted_at: Timestamp,
    mut allocate_id: impl FnMut() -> BatchId,
) -> Vec<(PendingBatch, usize)> {
    let mut batches = encode_columns(&readings.streams, accepted_at, &mut allocate_id);
    batches.extend(encode_columns(&readings.events, accepted_at, &mut allocate_id));
    for rejections in readings.rejections.chunks(MAX_REJECTIONS_PER_BATCH) {
        let id = allocate_id();
        let payload = encode_rejections(id, accepted_at, rejections.to_vec());
        batches.push((PendingBatch { kind: SeriesKind::Stream, sequence: id.sequence, payload }, 0));
    }
    for messages in split_rejected_messages(&readings.rejected_messages) {
        let id = allocate_id();
        let payload = encode_rejected_messages(id, accepted_at, messages);
        batches.push((PendingBatch { kind: SeriesKind::Stream, sequence: id.sequence, payload }, 0));
    }
    batches
}

/// Returns groups of up to [`MAX_PAYLOAD_BYTES`]. A larger message is a group of its own.
fn split_rejected_messages(messages: &[RejectedMessage]) -> Vec<Vec<RejectedMessage>> {
    let mut groups: Vec<Vec<RejectedMessage>> = Vec::new();
    let mut available_bytes = 0;
    for message in messages {
        let message_bytes = message.encoded_len();
        if groups.is_empty() || message_bytes > available_bytes {
            groups.push(Vec::new());
            available_bytes = MAX_PAYLOAD_BYTES;
        }
        available_bytes = available_bytes.saturating_sub(message_bytes);
        groups.last_mut().expect("the first message starts a group").push(message.clone());
    }
    groups
}

fn count_attribution_bytes(Attribution { publisher, foreign_topic, .. }: &Attribution) -> usize {
    let optional_bytes: usize = [&publisher.site, foreign_topic].into_iter().flatten().map(String::len).sum();
    publisher.login.len() + optional_bytes + LOGIN_OVERHEAD_BYTES
}

/// Fills batches with `columns` in order, up to [`MAX_PAYLOAD_BYTES`] each. A long column is split.
fn encode_columns<R: WireRecord>(
    columns: &[Column<R>],
    accepted_at: Timestamp,
    allocate_id: &mut impl FnMut() -> BatchId,
) -> Vec<(PendingBatch, usize)> {
    let mut columns_by_batch: Vec<Vec<Column<R>>> = Vec::new();
    let mut available_bytes = 0;
    for column in columns {
        // A column without records is still sent, because it registers its series.
        let empty_chunk = column.records.is_empty().then_some(&[][..]);
        for records in column.records.chunks(MAX_PAYLOAD_BYTES / MAX_BYTES_PER_READING).chain(empty_chunk) {
            let label_bytes: usize = column
                .labels
                .iter()
                .map(|(name, value)| name.len() + value.len() + LABEL_OVERHEAD_BYTES)
                .sum();
            let chunk_bytes = column.series.as_str().len()
                + column.unit.len()
                + label_bytes
                + column.attribution.as_deref().map_or(0, count_attribution_bytes)
                + (records.len() + 1) * MAX_BYTES_PER_READING;
            if chunk_bytes > available_bytes {
                columns_by_batch.push(Vec::new());
                available_bytes = MAX_PAYLOAD_BYTES;
            }
            available_bytes = available_bytes.saturating_sub(chunk_bytes);
            columns_by_batch.last_mut().expect("the first chunk starts a batch").push(Column {
                labels: column.labels.clone(),
                attribution: column.attribution.clone(),
                series: column.series.clone(),
                unit: column.unit.clone(),
                records: records.to_vec(),
            });
        }
    }
    let build_batch = |columns: Vec<Column<R>>| {
        let id = allocate_id();
        let payload = encode_batch(id, accepted_at, &columns);
        (PendingBatch { kind: R::KIND, sequence: id.sequence, payload }, count_records(&columns))
    };
    columns_by_batch.into_iter().map(build_batch).collect()
}
