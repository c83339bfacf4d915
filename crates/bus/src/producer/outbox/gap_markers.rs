//! Gap markers for lost batches, so that the values before a loss do not appear to hold through it.

use std::collections::BTreeMap;

use tidemill_core::{Column, Event, Point, SeriesName};
use tidemill_wire::{Batch, BatchId, WireRecord};

use super::{
    batch::{Readings, encode_readings},
    batch_row::{BatchHeader, OutboxTransaction},
    loss::LostRange,
};

/// Returns no columns if `payload` is corrupt or contains the other record type.
pub(super) fn decode_columns<R: WireRecord>(payload: &[u8]) -> Vec<Column<R>> {
    Batch::<R>::decode(payload).map(|batch| batch.columns.to_columns()).unwrap_or_default()
}

/// The unit of each stream series that a lost batch may have contained, judging by the intact batches.
#[derive(Default)]
pub(super) struct AffectedSeries(BTreeMap<SeriesName, String>);

impl AffectedSeries {
    /// Lost events produce a gap in their device's `online` series.
    pub fn add_batch(&mut self, payload: &[u8]) {
        self.0
            .extend(decode_columns::<Point>(payload).into_iter().map(|column| (column.series, column.unit)));
        for column in decode_columns::<Event>(payload) {
            self.0.entry(column.series.online_series()).or_default();
        }
    }

    /// Inserts a gap marker for each series at the start of `range`. The markers take over its sequence numbers,
    /// and so its clock correction. They do not count as readings.
    pub fn insert_markers(
        &self,
        transaction: &mut OutboxTransaction,
        range: &LostRange,
    ) -> rusqlite::Result<()> {
        let Some(accepted_from) = range.accepted_from else { return Ok(()) };
        let correction = transaction.state.metadata.find_shift(range.first_sequence).1.unwrap_or(0);
        let time = accepted_from.saturating_sub(correction).saturating_add(1);
        let columns =
            self.0.iter().map(|(series, unit)| Column::new(series.clone(), unit, vec![Point::gap(time)]));
        let readings = Readings { streams: columns.collect(), ..Readings::default() };
        let producer_id = rand::random_range(1..i64::MAX as u64);
        let mut next_sequence = range.first_sequence;
        let batches = encode_readings(&readings, time, || {
            next_sequence += 1;
            BatchId { producer_id, sequence: next_sequence - 1 }
        });
        for (batch, _) in batches.iter().take_while(|(batch, _)| batch.sequence <= range.last_sequence) {
            let id = BatchId { producer_id, sequence: batch.sequence };
            let header = BatchHeader { id, kind: batch.kind, accepted_at: time, reading_count: 0 };
            // A merged range may contain salvaged batches.
            if header.insert_row(&transaction.sql, &batch.payload)? {
                transaction.state.counters.add_batch(batch.sequence, time, 0);
            }
        }
        Ok(())
    }
}
