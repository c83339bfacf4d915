//! Blocks: compressed runs of the points of one series, and the assignment of new points to them.
//!
//! A point never moves to another block, and the start of a block never changes. A series is the set union
//! of its blocks, so overlapping blocks slow down reads but never change a query result.

use std::ops::Range;

use crate::{encoding::CorruptData, point::Point, segment::Segment, timestamp::Timestamp};

/// The maximum number of points in a block. It bounds a block to about 1.5 MB at any sample rate.
pub const MAX_POINTS: usize = 65_536;

/// A block with this many points is no longer extended at its end. The remaining capacity is for late points.
pub const TARGET_POINTS: usize = 16_384;

/// This many new points start a new block, which avoids rewriting the previous one.
const MIN_POINTS_FOR_NEW_BLOCK: usize = 4096;

/// A block with this many segments is recompressed into one, because each segment adds overhead.
const MAX_SEGMENTS: u32 = 32;

/// Encodes normalized `points` as one segment. Later points can be encoded separately and their bytes appended.
pub fn encode_points(points: &[Point]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Segment::encode(points, &mut bytes);
    bytes
}

/// Decodes one or more concatenated segments.
pub fn decode_points(mut bytes: &[u8]) -> Result<Vec<Point>, CorruptData> {
    let mut points = Vec::new();
    loop {
        let segment: Segment;
        (segment, bytes) = postcard::take_from_bytes(bytes).map_err(CorruptData::new)?;
        segment.decode(&mut points)?;
        if bytes.is_empty() {
            return Ok(points);
        }
    }
}

/// Returns true if `points` can be appended to `block` as another segment, which avoids decoding the block.
///
/// It is false for points that fill the block, so that a full block has one segment and has aggregates.
pub fn can_append_segment(block: BlockBounds, segment_count: u32, points: &[Point]) -> bool {
    let has_capacity = block.point_count + points.len() < TARGET_POINTS && segment_count < MAX_SEGMENTS;
    has_capacity && block.last_time < points[0].time && points.len() < MIN_POINTS_FOR_NEW_BLOCK / 2
}

/// The inclusive time bounds and the size of a stored block.
#[derive(Debug, Clone, Copy)]
pub struct BlockBounds {
    pub first_time: Timestamp,
    pub last_time: Timestamp,
    pub point_count: usize,
}

/// A range of the incoming points, and the block that they are written to.
#[derive(Debug, PartialEq, Eq)]
pub struct BlockAssignment {
    /// `None` if the points need a new block.
    pub block_index: Option<usize>,
    pub point_range: Range<usize>,
}

/// Assigns normalized `points` to `blocks`, which must be sorted by `first_time`.
///
/// A point is assigned to the last block that starts at or before it, if that block covers it or can be
/// extended. Otherwise it is assigned to a new block.
pub fn assign_points_to_blocks(blocks: &[BlockBounds], points: &[Point]) -> Vec<BlockAssignment> {
    let mut assignments = Vec::new();
    let mut assigned_count = 0;
    let count_before = |time: Timestamp| points.partition_point(|point| point.time < time);
    let mut assign_until = |block_index, end_index: usize| {
        if assigned_count < end_index {
            assignments.push(BlockAssignment { block_index, point_range: assigned_count..end_index });
            assigned_count = end_index;
        }
        assigned_count
    };
    for (index, block) in blocks.iter().enumerate() {
        let start_index = assign_until(None, count_before(block.first_time));
        let max_end = blocks.get(index + 1).map_or(points.len(), |next| count_before(next.first_time));
        let covered_end = count_before(block.last_time + 1).clamp(start_index, max_end);
        let can_extend =
            block.point_count < TARGET_POINTS && max_end - covered_end < MIN_POINTS_FOR_NEW_BLOCK;
        assign_until(Some(index), if can_extend { max_end } else { covered_end });
    }
    assign_until(None, points.len());
    assignments
}

/// Splits `points` into new blocks of about equal size.
pub fn split_into_blocks(points: &[Point]) -> impl Iterator<Item = &[Point]> {
    let block_count = (points.len() / TARGET_POINTS).max(1);
    points.chunks(points.len().div_ceil(block_count).max(1))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{column::Record, time::VALID_TIME_RANGE};

    fn make_samples(times: impl IntoIterator<Item = i64>) -> Vec<Point> {
        times.into_iter().map(Timestamp::from_millis).filter_map(|time| Point::sample(time, 1.0, 0)).collect()
    }

    fn assign_points(blocks: &[(i64, i64, usize)], points: &[Point]) -> Vec<(Option<usize>, Range<usize>)> {
        let blocks: Vec<_> = blocks
            .iter()
            .map(|&(first_ms, last_ms, point_count)| BlockBounds {
                first_time: Timestamp::from_millis(first_ms),
                last_time: Timestamp::from_millis(last_ms),
                point_count,
            })
            .collect();
        assign_points_to_blocks(&blocks, points)
            .into_iter()
            .map(|assignment| (assignment.block_index, assignment.point_range))
            .collect()
    }

    #[test]
    fn late_points_are_assigned_to_the_block_that_covers_them() {
        let blocks = [(10, 20, TARGET_POINTS), (30, 40, 5)];
        let assignments = assign_points(&blocks, &make_samples([5, 10, 20, 25, 35, 45]));
        assert_eq!(assignments, [(None, 0..1), (Some(0), 1..3), (None, 3..4), (Some(1), 4..6)]);
    }

    #[test]
    fn large_compaction_does_not_rewrite_the_last_block() {
        assert_eq!(assign_points(&[(0, 9, 10)], &make_samples(10..6010)), [(None, 0..6000)]);
    }

    #[test]
    fn evenly_spaced_times_take_constant_space_and_jitter_is_preserved() {
        let mut points = make_samples((-50_000..50_000).step_by(10));
        assert!(encode_points(&points).len() < 50);
        assert_eq!(decode_points(&encode_points(&points)).unwrap(), points);
        points[9999].time += 1;
        assert_eq!(decode_points(&encode_points(&points)).unwrap(), points);
    }

    fn generate_points(values: impl Strategy<Value = f64>) -> impl Strategy<Value = Vec<Point>> {
        let time =
            prop_oneof![VALID_TIME_RANGE.from.as_millis()..VALID_TIME_RANGE.to.as_millis(), 0..9000_i64]
                .prop_map(Timestamp::from_millis);
        let point =
            (time, prop::option::weighted(0.9, values), 0..3_u32).prop_map(|(time, value, hold_timeout)| {
                value.and_then(|value| Point::sample(time, value, hold_timeout)).unwrap_or(Point::gap(time))
            });
        prop::collection::vec(point, 0..200)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn journal_and_block_encodings_are_lossless(
            mut points in prop_oneof![
                generate_points(prop::num::f64::ANY),
                generate_points((-130..130).prop_map(f64::from)),
                generate_points((-9000..9000).prop_map(|hundredths| f64::from(hundredths) / 100.0)),
                generate_points(prop::sample::select(vec![0.0, -0.0, -5.0, 1e18, -9.3e18, f64::MAX])),
            ]
        ) {
            Point::normalize(&mut points);
            let mut packed = Vec::new();
            Point::pack(&points, &mut packed);
            let mut unpacked = Vec::new();
            Point::unpack(&packed, &mut unpacked).unwrap();
            prop_assert_eq!(&unpacked, &points);

            let (earlier, later) = points.split_at(points.len() / 3);
            let two_segments = [encode_points(earlier), encode_points(later)].concat();
            prop_assert_eq!(&decode_points(&two_segments).unwrap(), &points);
            prop_assert_eq!(decode_points(&encode_points(&points)).unwrap(), points);
        }
    }
}
