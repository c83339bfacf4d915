//! The deletions, renames and downsampling that have been applied to a series.
//!
//! A mutation takes effect as soon as it is in the catalog, because readers and compaction apply it. Purging
//! later removes the records from the documents, without changing any query result.
//!
//! - A batch is subject to the tombstones created after its source accepted it, so a retransmission cannot
//!   restore deleted records.
//! - A document stores the epoch at which it was written, and is subject to the mutations of later epochs.
//!
//! The serialized field names in this module are part of the storage format.

use std::mem::take;

use serde::{Deserialize, Serialize};

use crate::{
    column::Record,
    hold::LOOKBACK_POINTS,
    point::Point,
    series::SeriesName,
    stored_rollup::StoredRollup,
    time::{TimeRange, VALID_TIME_RANGE, format_rfc3339},
    timestamp::Timestamp,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SeriesMutations {
    /// Incremented by every mutation.
    #[serde(rename = "epoch")]
    pub epoch: u32,
    /// The epoch up to which deleted records have been purged from the documents.
    #[serde(rename = "tidied")]
    pub purged_epoch: u32,
    /// True if the entire series was deleted or renamed, and has not been written to since.
    #[serde(rename = "is_gone")]
    pub is_deleted: bool,
    /// In order of creation.
    #[serde(rename = "tombstones")]
    pub tombstones: Vec<Tombstone>,
    /// New samples before this time are rejected. It is ahead of the watermark while rollups are being built.
    #[serde(rename = "closed_before")]
    pub min_write_time: Option<Timestamp>,
    #[serde(rename = "seal")]
    pub downsample_watermark: Option<DownsampleWatermark>,
    /// See [`SeriesMutations::list_gaps`]. `None` while the gaps follow from `tombstones` alone.
    #[serde(rename = "gaps", default, skip_serializing_if = "Option::is_none")]
    pub stored_gaps: Option<Vec<TimeRange>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tombstone {
    #[serde(rename = "epoch")]
    pub epoch: u32,
    #[serde(rename = "range")]
    pub range: TimeRange,
    /// The tombstone applies to batches whose [position](crate::tombstone_time) is at or before this time.
    #[serde(rename = "time")]
    pub created_at: Timestamp,
    /// The target of a rename. If set, `range` is all of [`VALID_TIME_RANGE`].
    #[serde(rename = "moved_to")]
    pub renamed_to: Option<SeriesName>,
    /// `None` if it equals `created_at`.
    #[serde(rename = "dated", default, skip_serializing_if = "Option::is_none")]
    pub deletion_time: Option<DeletionTime>,
}

/// When a deletion was made, by two clocks that differ only if the first was ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeletionTime {
    /// The time according to the process that deleted.
    #[serde(rename = "stated")]
    pub stated: Timestamp,
    /// The time that was known to have been reached. It replaces `stated` if that lies in the future.
    #[serde(rename = "known")]
    pub known: Timestamp,
}

/// The time up to which retention has replaced samples with minute rollups.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DownsampleWatermark {
    #[serde(rename = "epoch")]
    pub epoch: u32,
    #[serde(rename = "before")]
    pub min_sample_time: Timestamp,
    /// The last points before `min_sample_time`, as time, value and hold timeout. They determine the value
    /// that holds at the watermark, and the inferred hold timeouts of the first samples after it.
    #[serde(rename = "carried")]
    lookback_points: Vec<(Timestamp, Option<f64>, u32)>,
}

/// Records that a rename has transferred to another series.
#[derive(Debug, PartialEq)]
pub struct RenamedRecords<R> {
    pub target: SeriesName,
    /// Determines which tombstones of `target` apply to the records.
    pub accepted_at: Timestamp,
    pub records: Vec<R>,
}

/// Returns the rejection reason for a sample before `min_write_time`.
pub fn format_retention_rejection(min_write_time: Timestamp) -> String {
    format!("retention keeps no samples before {}", format_rfc3339(min_write_time))
}

impl DownsampleWatermark {
    /// `points` precede `min_sample_time`. Only the last few are retained, as lookback points.
    pub fn new(epoch: u32, min_sample_time: Timestamp, mut points: Vec<Point>) -> DownsampleWatermark {
        Point::normalize(&mut points);
        let lookback_points = points[points.len().saturating_sub(LOOKBACK_POINTS + 1)..]
            .iter()
            .map(|point| (point.time, point.value(), point.hold_timeout))
            .collect();
        DownsampleWatermark { epoch, min_sample_time, lookback_points }
    }

    pub fn lookback_points(&self) -> Vec<Point> {
        let to_point = |&(time, value, hold_timeout): &(Timestamp, Option<f64>, u32)| {
            value.and_then(|value| Point::sample(time, value, hold_timeout)).unwrap_or(Point::gap(time))
        };
        self.lookback_points.iter().map(to_point).collect()
    }
}

impl SeriesMutations {
    /// Returns true if the series has never been mutated.
    pub fn is_empty(&self) -> bool {
        self.epoch == 0
    }

    /// Returns true if every mutation has been applied to the documents.
    pub fn is_purged(&self) -> bool {
        self.purged_epoch >= self.epoch
    }

    /// Returns the time from which samples are retained.
    pub fn min_sample_time(&self) -> Timestamp {
        self.downsample_watermark
            .as_ref()
            .map_or(VALID_TIME_RANGE.from, |watermark| watermark.min_sample_time)
    }

    /// Returns the minimum `created_at` of the next tombstone. Renamed records count as accepted 1 ms after
    /// their rename, so a spacing of 2 ms keeps tombstones and renames strictly ordered.
    pub fn min_next_tombstone_time(&self) -> Timestamp {
        self.tombstones.last().map_or(Timestamp::MIN, |last| last.created_at + 2)
    }

    /// Records the deletion of `range`, or a rename if `renamed_to` is set, in a new epoch.
    pub fn add_tombstone(&mut self, range: TimeRange, now: Timestamp, renamed_to: Option<SeriesName>) {
        let created_at = now.max(self.min_next_tombstone_time());
        self.epoch += 1;
        if renamed_to.is_none() {
            // Drop the tombstones that `range` covers, or daily retention would grow the list without bound.
            // Tombstones up to the last rename must stay: they determine which records it transfers.
            let last_rename = self.tombstones.iter().rfind(|tombstone| tombstone.renamed_to.is_some());
            let last_rename_epoch = last_rename.map_or(0, |tombstone| tombstone.epoch);
            self.tombstones
                .retain(|tombstone| tombstone.epoch <= last_rename_epoch || !range.covers(tombstone.range));
        }
        let tombstone = Tombstone { epoch: self.epoch, range, created_at, renamed_to, deletion_time: None };
        if let Some(gaps) = &mut self.stored_gaps {
            tombstone.update_gaps(gaps);
        }
        self.tombstones.push(tombstone);
        if range.covers(VALID_TIME_RANGE) {
            self.is_deleted = true;
            self.min_write_time = None;
            self.downsample_watermark = None;
        } else if let Some(watermark) = &mut self.downsample_watermark {
            watermark.lookback_points.retain(|(time, ..)| !range.contains(*time));
        }
    }

    /// Returns true if a tombstone deletes or renames every record of a batch accepted at `accepted_at`.
    pub fn deletes_entire_batch(&self, accepted_at: Timestamp) -> bool {
        self.tombstones_for_batch(accepted_at).any(|tombstone| tombstone.range.covers(VALID_TIME_RANGE))
    }

    pub fn tombstones_after_epoch(&self, epoch: u32) -> impl Iterator<Item = &Tombstone> {
        self.tombstones.iter().filter(move |tombstone| tombstone.epoch > epoch)
    }

    /// Returns the ranges that were deleted, renamed or downsampled after `epoch`.
    pub fn deleted_ranges_since(&self, epoch: u32) -> impl Iterator<Item = TimeRange> {
        let watermark = self.downsample_watermark.as_ref().filter(|watermark| watermark.epoch > epoch);
        let downsampled_range =
            watermark.map(|watermark| TimeRange { to: watermark.min_sample_time, ..VALID_TIME_RANGE });
        self.tombstones_after_epoch(epoch).map(|tombstone| tombstone.range).chain(downsampled_range)
    }

    /// Returns true if a document that was written at `epoch` and spans `range` may contain deleted records.
    pub fn overlaps_deleted_range(&self, epoch: u32, range: TimeRange) -> bool {
        self.deleted_ranges_since(epoch).any(|deleted_range| deleted_range.intersect(range).is_some())
    }

    fn tombstones_for_batch(&self, accepted_at: Timestamp) -> impl Iterator<Item = &Tombstone> {
        self.tombstones.iter().filter(move |tombstone| accepted_at <= tombstone.created_at)
    }

    /// Removes the deleted, downsampled and renamed `records` of a batch, and returns the renamed ones.
    pub fn apply_tombstones_to_batch<R: Record>(
        &self,
        accepted_at: Timestamp,
        records: &mut Vec<R>,
    ) -> Option<RenamedRecords<R>> {
        self.apply_tombstones(self.tombstones_for_batch(accepted_at), records)
    }

    /// Removes the deleted, downsampled and renamed `records` of a document that was written at `epoch`, and
    /// returns the renamed ones.
    pub fn apply_tombstones_to_document<R: Record>(
        &self,
        epoch: u32,
        records: &mut Vec<R>,
    ) -> Option<RenamedRecords<R>> {
        self.apply_tombstones(self.tombstones_after_epoch(epoch), records)
    }

    fn apply_tombstones<'a, R: Record>(
        &self,
        tombstones: impl Iterator<Item = &'a Tombstone>,
        records: &mut Vec<R>,
    ) -> Option<RenamedRecords<R>> {
        let rename =
            delete_until_rename(tombstones, |range| records.retain(|record| !range.contains(record.time())));
        if let Some((target, accepted_at)) = rename.filter(|_| !records.is_empty()) {
            return Some(RenamedRecords { target, accepted_at, records: take(records) });
        }
        if let Some(watermark) = &self.downsample_watermark {
            records.retain(|record| record.time() >= watermark.min_sample_time);
        }
        None
    }

    /// Clears the deleted minutes of a `rollup` that a rename transfers to this series. Returns `Err` with the
    /// next target if this series was renamed too.
    pub fn apply_tombstones_to_renamed_rollup(
        &self,
        accepted_at: Timestamp,
        rollup: StoredRollup,
    ) -> Result<StoredRollup, RenamedRecords<StoredRollup>> {
        apply_tombstones_to_rollup(self.tombstones_for_batch(accepted_at), rollup)
    }

    /// Clears the deleted minutes of a `rollup` that was written at `epoch`. Returns `Err` with the target if
    /// the series was renamed.
    pub fn apply_tombstones_to_stored_rollup(
        &self,
        epoch: u32,
        rollup: StoredRollup,
    ) -> Result<StoredRollup, RenamedRecords<StoredRollup>> {
        apply_tombstones_to_rollup(self.tombstones_after_epoch(epoch), rollup)
    }
}

fn apply_tombstones_to_rollup<'a>(
    tombstones: impl Iterator<Item = &'a Tombstone>,
    mut rollup: StoredRollup,
) -> Result<StoredRollup, RenamedRecords<StoredRollup>> {
    match delete_until_rename(tombstones, |range| rollup.clear_range(range)) {
        Some((target, accepted_at)) => Err(RenamedRecords { target, accepted_at, records: vec![rollup] }),
        None => Ok(rollup),
    }
}

/// Calls `delete_range` for each tombstone before the first rename. If there is a rename, returns its target
/// and the `accepted_at` that the remaining records have in the target series.
fn delete_until_rename<'a>(
    tombstones: impl Iterator<Item = &'a Tombstone>,
    mut delete_range: impl FnMut(TimeRange),
) -> Option<(SeriesName, Timestamp)> {
    for tombstone in tombstones {
        if let Some(target) = &tombstone.renamed_to {
            return Some((target.clone(), tombstone.created_at + 1));
        }
        delete_range(tombstone.range);
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn make_points(times: &[i64]) -> Vec<Point> {
        times.iter().copied().map(Timestamp::from_millis).map(Point::gap).collect()
    }

    #[test]
    fn stored_field_names_are_stable() {
        let lookback_points = vec![
            Point::sample(Timestamp::from_millis(7), 1.5, 60).unwrap(),
            Point::gap(Timestamp::from_millis(8)),
        ];
        let mutations = SeriesMutations {
            epoch: 3,
            purged_epoch: 1,
            is_deleted: true,
            tombstones: vec![Tombstone {
                epoch: 2,
                range: TimeRange::from_millis(4, 5),
                created_at: Timestamp::from_millis(6),
                deletion_time: None,
                renamed_to: Some("a/b/c".parse().unwrap()),
            }],
            min_write_time: Some(Timestamp::from_millis(10)),
            downsample_watermark: Some(DownsampleWatermark::new(
                3,
                Timestamp::from_millis(9),
                lookback_points,
            )),
            stored_gaps: Some(vec![TimeRange::from_millis(11, 12)]),
        };
        let expected = json!({
            "epoch": 3,
            "tidied": 1,
            "is_gone": true,
            "tombstones": [{ "epoch": 2, "range": { "from": 4, "to": 5 }, "time": 6, "moved_to": "a/b/c" }],
            "closed_before": 10,
            "seal": { "epoch": 3, "before": 9, "carried": [[7, 1.5, 60], [8, null, 0]] },
            "gaps": [{ "from": 11, "to": 12 }],
        });
        assert_eq!(serde_json::to_value(&mutations).unwrap(), expected);
        assert_eq!(serde_json::from_value::<SeriesMutations>(expected).unwrap(), mutations);
    }

    #[test]
    fn tombstone_applies_only_to_earlier_batches_and_documents() {
        let mut mutations = SeriesMutations::default();
        mutations.add_tombstone(TimeRange::from_millis(2, 4), Timestamp::from_millis(100), None);
        let [mut old_batch, mut new_batch, mut old_document, mut new_document] =
            [(); 4].map(|()| make_points(&[1, 2, 3, 4]));
        mutations.apply_tombstones_to_batch(Timestamp::from_millis(100), &mut old_batch);
        mutations.apply_tombstones_to_batch(Timestamp::from_millis(101), &mut new_batch);
        mutations.apply_tombstones_to_document(0, &mut old_document);
        mutations.apply_tombstones_to_document(1, &mut new_document);
        assert_eq!([old_batch, old_document], [make_points(&[1, 4]), make_points(&[1, 4])]);
        assert_eq!([new_batch.len(), new_document.len()], [4, 4]);
    }

    #[test]
    fn rename_does_not_transfer_previously_deleted_records() {
        let target: SeriesName = "a/b/c".parse().unwrap();
        let mut mutations = SeriesMutations::default();
        mutations.add_tombstone(TimeRange::from_millis(2, 3), Timestamp::from_millis(100), None);
        mutations.add_tombstone(VALID_TIME_RANGE, Timestamp::from_millis(200), Some(target.clone()));
        mutations.add_tombstone(VALID_TIME_RANGE, Timestamp::from_millis(300), None);
        assert_eq!(
            mutations.apply_tombstones_to_batch(Timestamp::from_millis(50), &mut make_points(&[1, 2])),
            Some(RenamedRecords {
                target,
                accepted_at: Timestamp::from_millis(201),
                records: make_points(&[1])
            })
        );
    }

    #[test]
    fn tombstone_replaces_the_tombstones_that_it_covers() {
        let mut mutations = SeriesMutations::default();
        (1..100)
            .map(Timestamp::from_millis)
            .for_each(|time| mutations.add_tombstone(TimeRange { to: time, ..VALID_TIME_RANGE }, time, None));
        assert_eq!((mutations.epoch, mutations.tombstones.len()), (99, 1));
    }
}
