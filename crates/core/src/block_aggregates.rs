//! The precomputed aggregates of a block, which let queries over long ranges skip decoding its samples.

use crate::{
    aggregate::Aggregate,
    bin_set::Bins,
    boundaries::BinBoundaries,
    column::Record,
    confirmation::{has_unconfirmed_point, needs_confirmation},
    encoding::{CorruptData, decode_postcard, encode_postcard},
    hold::{LOOKBACK_POINTS, StepInterpolator, ValueInterval},
    point::Point,
    time::{DAY, HOUR, MINUTE, SECOND, TimeRange},
    timestamp::{DurationMs, Timestamp},
};

/// The possible slot widths. Each divides the next.
const SLOT_WIDTHS: [DurationMs; 5] = [SECOND, MINUTE, 15 * MINUTE, HOUR, DAY];

/// With fewer points per slot on average, the aggregates would be large relative to the block and save little.
const MIN_POINTS_PER_SLOT: i64 = 250;

/// The number of points retained from each end of the block.
const EDGE_POINTS: usize = LOOKBACK_POINTS + 1;

/// The aggregates of the samples of one block, in slots of equal width.
///
/// The durations for which the first few values and the last value hold depend on the adjacent blocks. The
/// slots omit those intervals, and a reader computes them from [`Self::head`] and [`Self::tail`].
#[derive(Debug, Clone, PartialEq)]
pub struct BlockAggregates {
    slot_width: DurationMs,
    /// The first `EDGE_POINTS` points of the block, followed by the last `EDGE_POINTS`.
    edge_points: Vec<Point>,
    slots: Vec<Aggregate>,
}

impl BlockAggregates {
    /// Returns `None` if `points` are so few or so sparse that decoding them is equally fast, or if the
    /// time for which one of them holds depends on a confirmation from another series.
    pub fn from_points(points: &[Point]) -> Option<BlockAggregates> {
        let (first_time, last_time) = (points.first()?.time, points.last()?.time);
        let count_slots = |width| (last_time.floor_to(width) - first_time.floor_to(width)) / width + 1;
        let slot_width = SLOT_WIDTHS
            .into_iter()
            .find(|width| count_slots(*width) * MIN_POINTS_PER_SLOT <= points.len() as i64)?;
        if has_unconfirmed_point(points) {
            return None;
        }

        let first_edge = first_time.floor_to(slot_width);
        let edges = (0..=count_slots(slot_width)).map(|index| first_edge + index * slot_width).collect();
        let range = TimeRange { from: first_time, to: last_time + 1 };
        let mut slots = Bins::new(BinBoundaries::from_edges(range, edges), first_time);
        let (head, remaining_points) = points.split_at(EDGE_POINTS);
        head.iter().for_each(|point| slots.add_sample(point));
        slots.add_points(&mut StepInterpolator::from_points(head), remaining_points);
        let edge_points = [head, &points[points.len() - EDGE_POINTS..]].concat();
        Some(BlockAggregates { slot_width, edge_points, slots: slots.into_aggregates() })
    }

    pub fn slot_width(&self) -> DurationMs {
        self.slot_width
    }

    /// Returns the first points of the block.
    pub fn head(&self) -> &[Point] {
        &self.edge_points[..EDGE_POINTS]
    }

    /// Returns the last points of the block.
    pub fn tail(&self) -> &[Point] {
        &self.edge_points[EDGE_POINTS..]
    }

    /// Returns the last points of the block, to change their hold timeouts.
    pub fn tail_mut(&mut self) -> &mut [Point] {
        &mut self.edge_points[EDGE_POINTS..]
    }

    pub fn last_point(&self) -> Point {
        self.edge_points[self.edge_points.len() - 1]
    }

    /// Returns true if the slots may include a value for all of a hold timeout that needs a confirmation, as
    /// those of format 1 do. Such a value is always followed by a gap.
    pub fn may_have_unconfirmed_point(&self) -> bool {
        self.edge_points.iter().any(needs_confirmation)
            && (has_unconfirmed_point(self.head())
                || has_unconfirmed_point(self.tail())
                || self.merge_slots().covered_ms() < self.inner_range().duration())
    }

    pub fn first_time(&self) -> Timestamp {
        self.edge_points[0].time
    }

    pub fn last_time(&self) -> Timestamp {
        self.last_point().time
    }

    /// Yields the start of each slot, clipped to the start of the block, and its aggregate.
    pub fn slots(&self) -> impl Iterator<Item = (Timestamp, &Aggregate)> {
        let first_edge = self.first_time().floor_to(self.slot_width);
        (0..).zip(&self.slots).map(move |(index, aggregate)| {
            (self.first_time().max(first_edge + index * self.slot_width), aggregate)
        })
    }

    pub fn merge_slots(&self) -> Aggregate {
        let mut merged = Aggregate::EMPTY;
        self.slots.iter().for_each(|slot| merged.merge(slot));
        merged
    }

    /// Returns the range whose held values the slots include.
    pub fn inner_range(&self) -> TimeRange {
        TimeRange { from: self.edge_points[EDGE_POINTS - 1].time, to: self.last_time() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut packed_points = Vec::new();
        Point::pack(&self.edge_points, &mut packed_points);
        encode_postcard(&(self.slot_width, packed_points, &self.slots))
    }

    pub fn decode(bytes: &[u8]) -> Result<BlockAggregates, CorruptData> {
        let (slot_width, packed_points, slots): (DurationMs, &[u8], Vec<Aggregate>) = decode_postcard(bytes)?;
        let mut aggregates = BlockAggregates { slot_width, edge_points: Vec::new(), slots };
        Point::unpack(packed_points, &mut aggregates.edge_points)?;
        let is_consistent = SLOT_WIDTHS.contains(&slot_width)
            && aggregates.edge_points.len() == 2 * EDGE_POINTS
            && aggregates.slots().last().is_some_and(|(start, _)| {
                start.floor_to(slot_width) == aggregates.last_time().floor_to(slot_width)
            });
        if !is_consistent {
            return Err(CorruptData::new(format!(
                "block aggregates are inconsistent: {} slots of {slot_width} ms do not match their {} edge points",
                aggregates.slots.len(),
                aggregates.edge_points.len()
            )));
        }
        Ok(aggregates)
    }
}

impl StepInterpolator {
    /// Consumes a block without decoding it, and emits the intervals before [`BlockAggregates::inner_range`].
    pub fn skip_block(&mut self, aggregates: &BlockAggregates, mut emit: impl FnMut(ValueInterval)) {
        aggregates.head().iter().for_each(|point| self.advance(*point, &mut emit));
        *self = StepInterpolator::from_points(aggregates.tail());
    }
}
