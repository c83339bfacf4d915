//! Collects the records that an append rejects.

use std::borrow::Cow;

use tidemill_core::{
    Column, Record, Timestamp,
    mutations::{RenamedRecords, SeriesMutations, format_retention_rejection},
    reject::{KeptColumn, KeptReject, RejectCause, RejectContent},
};

/// Contains no varying values, because the reason is part of a rejection's key.
const DELETED_RANGE_REASON: &str = "the readings are in a deleted range, and the batch's accepted_ms \
                                    precedes the deletion; check the source's clock";

/// Records of one column that were rejected for the same reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RejectedColumn {
    pub series: String,
    pub record_count: usize,
    pub reason: String,
}

#[derive(Clone, Default)]
pub(super) struct BatchRejects {
    pub counted: Vec<RejectedColumn>,
    pub kept: Vec<KeptReject>,
}

/// Adds the rejected records of one column to [`BatchRejects`].
pub(super) struct ColumnRejects<'a, R> {
    batch_rejects: &'a mut BatchRejects,
    source: &'a str,
    accepted_at: Timestamp,
    column: &'a Column<R>,
}

impl BatchRejects {
    pub fn for_column<'a, R>(
        &'a mut self,
        source: &'a str,
        accepted_at: Timestamp,
        column: &'a Column<R>,
    ) -> ColumnRejects<'a, R> {
        ColumnRejects { batch_rejects: self, source, accepted_at, column }
    }
}

impl<R: Record> ColumnRejects<'_, R> {
    pub fn reject(&mut self, reason: String, records: &[R]) {
        self.add_reject(reason, records, false);
    }

    /// Rejects `records` because their series has another kind or unit.
    pub fn reject_conflict(&mut self, reason: String, records: &[R]) {
        self.add_reject(reason, records, true);
    }

    fn add_reject(&mut self, reason: String, records: &[R], has_conflict: bool) {
        let series = self.column.series.to_string();
        let attribution = self.column.attribution.as_deref();
        let mut kept_column = KeptColumn::new(self.column, records, self.accepted_at);
        kept_column.has_conflict = has_conflict;
        self.batch_rejects.kept.push(KeptReject {
            received_at: self.accepted_at,
            source: self.source.to_owned(),
            topic: attribution.and_then(|attribution| attribution.foreign_topic.clone()).unwrap_or_default(),
            publisher: attribution.map(|attribution| attribution.publisher.clone()),
            causes: vec![RejectCause { series: series.clone(), reason: reason.clone() }],
            content: RejectContent::Column(kept_column),
        });
        self.batch_rejects.counted.push(RejectedColumn { series, record_count: records.len(), reason });
    }
}

/// Returns the records that `mutations` admit, and those that a rename redirects. Adds the others to `rejects`.
pub(super) fn apply_mutations<'a, R: Record>(
    mutations: &SeriesMutations,
    accepted_at: Timestamp,
    records: &'a [R],
    rejects: &mut ColumnRejects<'_, R>,
) -> (Cow<'a, [R]>, Option<RenamedRecords<R>>) {
    if mutations.is_empty() {
        return (Cow::Borrowed(records), None);
    }
    let mut admitted = records.to_vec();
    if let Some(min_write_time) = mutations.min_write_time {
        let expired = Vec::from_iter(admitted.extract_if(.., |record| record.time() < min_write_time));
        if !expired.is_empty() {
            rejects.reject(format_retention_rejection(min_write_time), &expired);
        }
    }
    let mut deleted = admitted.clone();
    let renamed = mutations.apply_tombstones_to_batch(accepted_at, &mut admitted);
    // Tombstones select by time and keep the order, so one pass finds the records that they removed.
    let mut surviving = renamed.as_ref().map_or(&admitted, |renamed| &renamed.records).iter().peekable();
    deleted.retain(|record| surviving.next_if(|survivor| survivor.time() == record.time()).is_none());
    if !deleted.is_empty() {
        rejects.reject(DELETED_RANGE_REASON.to_owned(), &deleted);
    }
    (Cow::Owned(admitted), renamed)
}
