//! Bounds the intervals that a report lists. Its verdicts and totals always cover all of them.

use std::sync::atomic::{AtomicUsize, Ordering};

use tidemill_query::{QueryError, Reservation};

use crate::report::{ReportInterval, SeriesReport};

/// A report with more intervals than this lists only an equal share of them for each series.
pub(crate) const MAX_INTERVALS: usize = 200_000;

/// An estimate for an interval and its rendered text.
const INTERVAL_BYTES: usize = 256;

/// Shared by the series of one report, which are evaluated concurrently.
pub(crate) struct IntervalLimit {
    series_share: usize,
    total_count: AtomicUsize,
    reservation: Reservation,
}

impl IntervalLimit {
    pub fn new(series_count: usize, reservation: Reservation) -> IntervalLimit {
        let series_share = (MAX_INTERVALS / series_count.max(1)).max(1);
        IntervalLimit { series_share, total_count: AtomicUsize::new(0), reservation }
    }

    /// Adds `intervals`, which must be in order of start, to `report`, or counts them as omitted.
    pub fn add_intervals(
        &self,
        report: &mut SeriesReport,
        intervals: impl ExactSizeIterator<Item = ReportInterval>,
    ) -> Result<(), QueryError> {
        let count = intervals.len();
        let is_exceeded = self.total_count.fetch_add(count, Ordering::Relaxed) + count > MAX_INTERVALS;
        let free_count =
            if is_exceeded { self.series_share.saturating_sub(report.intervals.len()) } else { count };
        let listed_count = count.min(free_count);
        self.reservation.add_retained_memory(listed_count * INTERVAL_BYTES)?;
        report.intervals.extend(intervals.take(listed_count));
        report.omitted_count += count - listed_count;
        Ok(())
    }

    /// Applies the limit to the series that were added before it was reached, so that their order has no effect.
    pub fn finish(&self, reports: &mut [SeriesReport]) {
        if self.total_count.load(Ordering::Relaxed) > MAX_INTERVALS {
            for report in reports {
                report.omitted_count += report.intervals.len().saturating_sub(self.series_share);
                report.intervals.truncate(self.series_share);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{EventState, Timestamp};

    use super::*;
    use crate::report::IntervalKind;

    fn count_listed_and_omitted(interval_counts: [usize; 2]) -> [(usize, usize); 2] {
        let limit = IntervalLimit::new(2, Reservation::default());
        let create_interval = |_| ReportInterval {
            kind: IntervalKind::Event(EventState::Closed),
            start: Timestamp::UNIX_EPOCH,
            end: Timestamp::UNIX_EPOCH,
            peak: None,
        };
        let mut reports = interval_counts.map(|count| {
            let mut report = SeriesReport::default();
            limit.add_intervals(&mut report, (0..count).map(create_interval)).unwrap();
            report
        });
        limit.finish(&mut reports);
        reports.map(|report| (report.intervals.len(), report.omitted_count))
    }

    #[test]
    fn series_are_truncated_to_equal_shares_only_if_their_total_exceeds_the_limit() {
        assert_eq!(count_listed_and_omitted([150_000, 50_000]), [(150_000, 0), (50_000, 0)]);
        assert_eq!(count_listed_and_omitted([150_000, 2_100_000]), [(100_000, 50_000), (100_000, 2_000_000)]);
    }
}
