//! Decides which invalidated ranges a job run processes, and collects those that it must store again.

use std::collections::BTreeMap;

use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, TimeRange, Timestamp};
use tidemill_policy::ViewKind;
use tidemill_storage::{InvalidatedRange, Invalidation, RefreshJob};

/// Ranges of the same target and view are merged if they are at most this far apart.
const MAX_MERGE_DISTANCE: DurationMs = 10 * MINUTE;

/// A range waits at most for a window to close, and in a backfill at most for its group's other jobs.
const MAX_CURRENT_DELAY: DurationMs = DAY + MINUTE;
const MAX_BACKFILL_DELAY: DurationMs = MINUTE;

/// A due time beyond the longest delay was written by a clock that was ahead, and counts as reached.
pub(super) fn is_due(job: &RefreshJob, due_at: Timestamp, now: Timestamp) -> bool {
    let max_delay = if job.is_backfill { MAX_BACKFILL_DELAY } else { MAX_CURRENT_DELAY };
    !(1..=max_delay).contains(&(due_at - now))
}

/// The invalidations that a job run stores before it deletes those that it read.
pub(super) struct PendingInvalidations<'a> {
    job: &'a RefreshJob,
    /// The due time of the ranges that are requeued.
    due_at: Timestamp,
    ranges: BTreeMap<(RefreshJob, Timestamp), Vec<InvalidatedRange>>,
}

impl<'a> PendingInvalidations<'a> {
    pub fn new(job: &'a RefreshJob, due_at: Timestamp) -> Self {
        PendingInvalidations { job, due_at, ranges: BTreeMap::new() }
    }

    pub fn add_range(&mut self, job: RefreshJob, due_at: Timestamp, invalidated: InvalidatedRange) {
        self.ranges.entry((job, due_at)).or_default().push(invalidated);
    }

    /// Leaves `invalidated` for the next run of the same job.
    pub fn requeue_range(&mut self, invalidated: InvalidatedRange) {
        self.add_range(self.job.clone(), self.due_at, invalidated);
    }

    /// Requeues every document that this run may have written from outdated input. Those can start before the
    /// range: a `changes` document anywhere in the same day, and an `hours` document may have been fully rebuilt.
    pub fn requeue_written_documents(&mut self, mut invalidated: InvalidatedRange) {
        match invalidated.view {
            ViewKind::Changes => invalidated.range.from = invalidated.range.from.floor_to(DAY),
            ViewKind::Hours => {
                let from = invalidated.range.from.floor_to(HOUR);
                invalidated.range = invalidated.range.hull(TimeRange { from, to: from + HOUR });
            }
            ViewKind::Bins | ViewKind::Fleet => {}
        }
        self.requeue_range(invalidated);
    }

    /// Merges nearby ranges, and returns the most overdue range of each target and view. The others stay
    /// pending, because even distant ranges can affect the same document.
    pub fn select_due_ranges(
        &mut self,
        mut ranges: Vec<(InvalidatedRange, Timestamp)>,
        now: Timestamp,
    ) -> Vec<InvalidatedRange> {
        let is_same_view = |left: &InvalidatedRange, right: &InvalidatedRange| {
            left.target == right.target && left.view == right.view
        };
        ranges.sort();
        ranges.dedup_by(|(next, next_due_at), (merged, merged_due_at)| {
            let can_merge =
                is_same_view(next, merged) && next.range.from <= merged.range.to + MAX_MERGE_DISTANCE;
            if can_merge {
                merged.range = merged.range.hull(next.range);
                *merged_due_at = (*merged_due_at).min(*next_due_at);
            }
            can_merge
        });
        ranges.sort_by(|(left, left_due_at), (right, right_due_at)| {
            (&left.target, left.view, left_due_at).cmp(&(&right.target, right.view, right_due_at))
        });
        let mut selected = Vec::new();
        for (invalidated, due_at) in ranges {
            if !is_due(self.job, due_at, now)
                || selected.last().is_some_and(|previous| is_same_view(previous, &invalidated))
            {
                self.add_range(self.job.clone(), due_at, invalidated);
            } else {
                selected.push(invalidated);
            }
        }
        selected
    }

    pub fn into_invalidations(self) -> Vec<Invalidation> {
        self.ranges.into_iter().map(|((job, due_at), ranges)| Invalidation { job, due_at, ranges }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_range(view: ViewKind, from_ms: i64, to_ms: i64) -> InvalidatedRange {
        InvalidatedRange::new("site/device/metric", view, TimeRange::from_millis(from_ms, to_ms))
    }

    fn list_pending_ranges(pending: PendingInvalidations) -> Vec<InvalidatedRange> {
        pending.into_invalidations().into_iter().flat_map(|invalidation| invalidation.ranges).collect()
    }

    #[test]
    fn nearby_ranges_are_merged_and_other_ranges_stay_pending() {
        let job = RefreshJob::for_group("group", false);
        let mut pending = PendingInvalidations::new(&job, Timestamp::UNIX_EPOCH);
        let distant = create_range(ViewKind::Bins, HOUR, 2 * HOUR);
        let not_yet_due = create_range(ViewKind::Hours, 0, MINUTE);
        let ranges = [
            (distant.clone(), 20),
            (create_range(ViewKind::Bins, 11 * MINUTE, 12 * MINUTE), 10),
            (create_range(ViewKind::Bins, 0, MINUTE), 30),
            (not_yet_due.clone(), 101),
        ]
        .map(|(range, due_at_ms)| (range, Timestamp::from_millis(due_at_ms)));
        assert_eq!(
            pending.select_due_ranges(ranges.into(), Timestamp::from_millis(100)),
            [create_range(ViewKind::Bins, 0, 12 * MINUTE)]
        );
        assert_eq!(list_pending_ranges(pending), [distant, not_yet_due]);
    }

    #[test]
    fn range_that_was_invalidated_by_a_clock_far_ahead_is_due() {
        let job = RefreshJob::for_group("group", false);
        let range = create_range(ViewKind::Bins, 0, MINUTE);
        let ranges = vec![(range.clone(), Timestamp::from_millis(400 * DAY))];
        let mut pending = PendingInvalidations::new(&job, Timestamp::UNIX_EPOCH);
        assert_eq!(pending.select_due_ranges(ranges, Timestamp::from_millis(HOUR)), [range]);
    }

    #[test]
    fn requeued_ranges_cover_every_document_that_may_have_been_written() {
        let job = RefreshJob::for_group("group", false);
        let mut pending = PendingInvalidations::new(&job, Timestamp::UNIX_EPOCH);
        for view in [ViewKind::Hours, ViewKind::Bins, ViewKind::Changes] {
            pending.requeue_written_documents(create_range(view, 70 * MINUTE, 71 * MINUTE));
        }
        let expected = [
            create_range(ViewKind::Hours, HOUR, 2 * HOUR),
            create_range(ViewKind::Bins, 70 * MINUTE, 71 * MINUTE),
            create_range(ViewKind::Changes, 0, 71 * MINUTE),
        ];
        assert_eq!(list_pending_ranges(pending), expected);
    }
}
