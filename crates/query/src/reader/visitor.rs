//! Visits the samples of a stream series together with the intervals in which their values held.

use tidemill_core::{
    Point, TimeRange, Timestamp,
    block_aggregates::BlockAggregates,
    hold::{self, StepInterpolator, ValueInterval},
};
use tidemill_storage::{ScanItem, StorageError};

use super::series_reader::SeriesReader;

/// What [`SeriesReader::visit_range`] passes to its visitor, in order of time.
pub(super) enum ScanEvent<'a> {
    /// A run from [`hold::split_into_runs`]. It replaces the intervals between its first and its last point.
    Run(&'a [Point]),
    Interval(ValueInterval),
    /// Replaces the samples of a block, and the intervals within [`BlockAggregates::inner_range`].
    Aggregates(&'a BlockAggregates),
}

impl ScanEvent<'_> {
    /// The value intervals of the event. Block aggregates have none.
    pub fn intervals(&self) -> impl Iterator<Item = ValueInterval> {
        let (run, interval) = match *self {
            ScanEvent::Run(run) => (run, None),
            ScanEvent::Interval(interval) => (&[][..], Some(interval)),
            ScanEvent::Aggregates(_) => (&[][..], None),
        };
        run.array_windows()
            .filter(|[point, next]| point.time < next.time)
            .map(|[point, next]| ValueInterval {
                range: TimeRange { from: point.time, to: next.time },
                value: point.value(),
            })
            .chain(interval)
    }

    /// The times and values of the event. Block aggregates have only the last few samples of their block.
    pub fn samples(&self) -> impl Iterator<Item = (Timestamp, f64)> {
        let points = match *self {
            ScanEvent::Run(run) => run,
            ScanEvent::Interval(_) => &[],
            ScanEvent::Aggregates(aggregates) => aggregates.tail(),
        };
        points.iter().filter_map(|point| Some((point.time, point.value()?)))
    }
}

impl SeriesReader<Point> {
    /// Visits everything within `range`, and the lookback points before it. A block is not decoded if
    /// `can_use_aggregates` accepts its aggregates.
    pub(super) async fn visit_range(
        &self,
        range: TimeRange,
        now: Timestamp,
        can_use_aggregates: impl Fn(&BlockAggregates) -> bool,
        mut visitor: impl FnMut(ScanEvent),
    ) -> Result<(), StorageError> {
        let mut scan = self.snapshot.scan(range).await?;
        let mut interpolator = StepInterpolator::default();
        while let Some(item) =
            scan.next_item(|block| block.last_time() < range.from || can_use_aggregates(block)).await?
        {
            match item {
                ScanItem::Points(points) => {
                    for run in hold::split_into_runs(&points) {
                        interpolator.skip_run(run, |interval| visitor(ScanEvent::Interval(interval)));
                        visitor(ScanEvent::Run(run));
                    }
                }
                ScanItem::Aggregates(block) => {
                    interpolator.skip_block(&block, |interval| visitor(ScanEvent::Interval(interval)));
                    visitor(ScanEvent::Aggregates(&block));
                }
            }
        }
        interpolator.emit_until(now.min(range.to), |interval| visitor(ScanEvent::Interval(interval)));
        Ok(())
    }
}
