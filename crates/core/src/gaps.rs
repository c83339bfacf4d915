//! The ranges in which a series is unknown because its readings were deleted.
//!
//! Readers apply them, so no stored record depends on them, and readings that are stored later count again.
//! In a stream, the value that held at the start of a gap ends there, and the next sample ends the gap.

use std::collections::VecDeque;

use crate::{
    aggregate::Aggregate,
    mutations::{RenamedRecords, SeriesMutations, Tombstone},
    point::Point,
    time::{MINUTE, TimeRange, VALID_TIME_RANGE},
    timestamp::Timestamp,
};

impl SeriesMutations {
    /// Returns the gaps, ordered by start. They can overlap.
    pub fn list_gaps(&self) -> Vec<TimeRange> {
        let mut gaps = self.stored_gaps.clone().unwrap_or_else(|| {
            let mut gaps = Vec::new();
            self.tombstones.iter().for_each(|tombstone| tombstone.update_gaps(&mut gaps));
            gaps
        });
        gaps.sort_unstable();
        gaps.dedup();
        gaps
    }

    /// Adds `gaps` in a new epoch, without deleting any record. Does nothing if `gaps` is empty.
    pub fn add_gaps(&mut self, gaps: &[TimeRange]) {
        if !gaps.is_empty() {
            self.stored_gaps = Some([&self.list_gaps(), gaps].concat());
            self.epoch += 1;
        }
    }

    /// Returns for each rename of this series the gaps that its tombstones had made until then, if any.
    pub fn list_renamed_gaps(&self) -> Vec<RenamedRecords<TimeRange>> {
        let mut gaps = Vec::new();
        let mut renames = Vec::new();
        for tombstone in &self.tombstones {
            renames.extend(tombstone.transfer_gaps(&gaps));
            tombstone.update_gaps(&mut gaps);
        }
        renames
    }

    /// Adds the `gaps` of a series that was renamed to this one at `accepted_at`, as far as later deletions
    /// have left them. If this series was renamed too, returns them with their next target instead.
    pub fn inherit_gaps(
        &mut self,
        accepted_at: Timestamp,
        gaps: &[TimeRange],
    ) -> Option<RenamedRecords<TimeRange>> {
        let mut gaps = gaps.to_vec();
        for tombstone in self.tombstones.iter().filter(|tombstone| accepted_at <= tombstone.created_at) {
            if let Some(rename) = tombstone.transfer_gaps(&gaps) {
                return Some(rename);
            }
            gaps.retain(|gap| !tombstone.range.covers(*gap));
        }
        self.add_gaps(&gaps);
        None
    }

    /// Removes `range` from the gaps that start within it, because new readings replace all of it. Must be
    /// part of the mutation that adds the tombstone for `range`.
    pub fn close_gaps(&mut self, range: TimeRange) {
        let clip_gap = |gap: TimeRange| {
            if range.contains(gap.from) {
                gap.intersect(TimeRange { from: range.to, ..gap })
            } else {
                Some(gap)
            }
        };
        self.stored_gaps = Some(self.list_gaps().into_iter().filter_map(clip_gap).collect());
    }
}

impl Tombstone {
    fn transfer_gaps(&self, gaps: &[TimeRange]) -> Option<RenamedRecords<TimeRange>> {
        let target = self.renamed_to.clone().filter(|_| !gaps.is_empty())?;
        Some(RenamedRecords { target, accepted_at: self.created_at + 1, records: gaps.to_vec() })
    }

    /// Replaces the `gaps` that the tombstone covers with its own. A series that was deleted entirely starts
    /// again without gaps.
    pub(crate) fn update_gaps(&self, gaps: &mut Vec<TimeRange>) {
        if self.range.covers(VALID_TIME_RANGE) {
            return gaps.clear();
        }
        gaps.retain(|gap| !self.range.covers(*gap));
        // A range without an end must not make the future unknown.
        let past_range = self.range.intersect(TimeRange {
            to: self.deletion_time.map_or(self.created_at, |time| time.stated),
            ..self.range
        });
        gaps.extend(past_range.unwrap_or(self.range).intersect(VALID_TIME_RANGE));
    }
}

/// Sorts `ranges`, and replaces those that overlap or touch with their union.
pub fn join_overlapping_ranges(ranges: &mut Vec<TimeRange>) {
    ranges.sort_unstable();
    ranges.dedup_by(|range, previous| {
        let is_connected = range.from <= previous.to;
        if is_connected {
            *previous = previous.hull(*range);
        }
        is_connected
    });
}

/// Consumes the points of a stream in time order, and produces a gap marker for each gap that starts after a
/// sample. A point at the very start of a gap was stored after the deletion, and takes the marker's place.
#[derive(Debug)]
pub struct GapMarkers {
    /// The starts of the gaps that are not before `last_point`, in order.
    gap_starts: VecDeque<Timestamp>,
    last_point: Option<Point>,
}

impl GapMarkers {
    /// `gaps` must be ordered by start.
    pub fn new(gaps: &[TimeRange]) -> GapMarkers {
        GapMarkers { gap_starts: gaps.iter().map(|gap| gap.from).collect(), last_point: None }
    }

    /// Returns true if a gap starts after `first_time` and before `last_time`.
    pub fn has_start_between(&self, first_time: Timestamp, last_time: Timestamp) -> bool {
        let index = self.gap_starts.partition_point(|start| *start <= first_time);
        self.gap_starts.get(index).is_some_and(|start| *start < last_time)
    }

    /// Returns the marker that lies between the last consumed point and `time`, if there is one.
    pub fn take_marker_before(&mut self, time: Timestamp) -> Option<Point> {
        let mut marker = None;
        while let Some(start) = self.gap_starts.pop_front_if(|start| *start < time) {
            if self.last_point.is_some_and(|point| point.value().is_some() && point.time < start) {
                marker = Some(Point::gap(start));
                self.last_point = marker;
            }
        }
        marker
    }

    /// Consumes points up to `last_point`, between which no gap starts.
    pub fn skip_to(&mut self, last_point: Point) {
        self.last_point = Some(last_point);
    }

    /// Consumes `points`, and returns them with the markers that precede each.
    pub fn insert_markers(&mut self, points: Vec<Point>) -> Vec<Point> {
        let Some(&last_point) = points.last() else { return points };
        if self.gap_starts.front().is_none_or(|start| *start >= last_point.time) {
            self.skip_to(last_point);
            return points;
        }
        let mut merged_points = Vec::with_capacity(points.len() + 1);
        for point in points {
            merged_points.extend(self.take_marker_before(point.time));
            merged_points.push(point);
            self.skip_to(point);
        }
        merged_points
    }
}

/// Consumes the minutes of rollups in time order, and removes the values that held from the start of a gap
/// until the next sample. Rollups that were built before the deletion still contain them.
#[derive(Debug)]
pub struct RollupGapFilter {
    gap_starts: VecDeque<Timestamp>,
    is_in_gap: bool,
}

impl RollupGapFilter {
    /// `gaps` must be ordered by start.
    pub fn new(gaps: &[TimeRange]) -> RollupGapFilter {
        RollupGapFilter { gap_starts: gaps.iter().map(|gap| gap.from).collect(), is_in_gap: false }
    }

    /// Returns what remains of the `aggregate` of the minute that begins at `start`.
    pub fn filter_minute(&mut self, start: Timestamp, aggregate: Aggregate) -> Aggregate {
        while self.gap_starts.pop_front_if(|gap_start| *gap_start <= start).is_some() {
            self.is_in_gap = true;
        }
        let was_in_gap = self.is_in_gap;
        while self.gap_starts.pop_front_if(|gap_start| *gap_start < start + MINUTE).is_some() {
            self.is_in_gap = true;
        }
        self.is_in_gap &= aggregate.count == 0;
        if was_in_gap { aggregate.remove_earlier_values() } else { aggregate }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::from_millis(1000);

    fn delete_ranges(ranges: &[(i64, i64)]) -> SeriesMutations {
        let mut mutations = SeriesMutations::default();
        for (from, to) in ranges {
            mutations.add_tombstone(TimeRange::from_millis(*from, *to), NOW, None);
        }
        mutations
    }

    #[test]
    fn gap_of_a_deletion_ends_at_the_time_of_the_deletion() {
        assert_eq!(delete_ranges(&[(10, 5000)]).list_gaps(), [TimeRange::from_millis(10, 1000)]);
    }

    #[test]
    fn series_that_is_deleted_entirely_has_no_gaps() {
        let mut mutations = delete_ranges(&[(10, 20)]);
        mutations.add_gaps(&[TimeRange::from_millis(30, 40)]);
        mutations.add_tombstone(VALID_TIME_RANGE, NOW, None);
        assert_eq!(mutations.list_gaps(), []);
    }

    #[test]
    fn gaps_follow_a_chain_of_renames() {
        let mut source = delete_ranges(&[(10, 20), (30, 40)]);
        source.add_tombstone(VALID_TIME_RANGE, NOW + 10, "a/b/second".parse().ok());
        let mut intermediate = SeriesMutations::default();
        intermediate.add_tombstone(TimeRange::from_millis(25, 45), NOW + 20, None);
        intermediate.add_tombstone(VALID_TIME_RANGE, NOW + 30, "a/b/third".parse().ok());
        let rename = source.list_renamed_gaps().remove(0);
        let rename = intermediate.inherit_gaps(rename.accepted_at, &rename.records).unwrap();
        assert_eq!(rename.target.as_str(), "a/b/third");
        let mut target = SeriesMutations::default();
        assert_eq!(target.inherit_gaps(rename.accepted_at, &rename.records), None);
        assert_eq!(target.list_gaps(), [TimeRange::from_millis(10, 20)]);
    }

    #[test]
    fn replacement_closes_only_the_gaps_within_its_range() {
        let mut mutations = delete_ranges(&[(1, 2), (12, 14), (18, 30), (10, 20)]);
        mutations.close_gaps(TimeRange::from_millis(10, 20));
        assert_eq!(mutations.list_gaps(), [TimeRange::from_millis(1, 2), TimeRange::from_millis(20, 30)]);
    }

    #[test]
    fn marker_is_inserted_only_where_it_ends_a_value() {
        let make_sample = |time_ms| Point::sample(Timestamp::from_millis(time_ms), 1.0, 0).unwrap();
        let gaps = delete_ranges(&[(1, 2), (12, 13), (14, 15), (30, 31)]).list_gaps();
        let points = GapMarkers::new(&gaps).insert_markers([10, 20, 30, 40].map(make_sample).into());
        let marker = Point::gap(Timestamp::from_millis(12));
        assert_eq!(points, [make_sample(10), marker, make_sample(20), make_sample(30), make_sample(40)]);
    }
}
