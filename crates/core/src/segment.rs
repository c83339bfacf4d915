//! Segments, the unit of compression: a run of points as integer columns. A block is one or more segments.
//!
//! These types are stored with postcard, so the order of their fields and variants is part of the storage format.

use pco::{ChunkConfig, DeltaSpec, ModeSpec, data_types::Number, standalone};
use serde::{Deserialize, Serialize};

use crate::{
    column::Record,
    decimal::Scale,
    encoding::{CorruptData, append_postcard},
    point::Point,
    timestamp::{DurationMs, Timestamp},
};

/// For fewer points, the journal encoding is faster than compression and only slightly larger.
const MIN_POINTS_TO_COMPRESS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) enum Segment<'a> {
    /// Points encoded by [`Record::pack`].
    Packed(&'a [u8]),
    Compressed(#[serde(borrow)] CompressedColumns<'a>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CompressedColumns<'a> {
    #[serde(borrow)]
    times: TimeColumn<'a>,
    scale: Scale,
    values: &'a [u8],
    /// The run-length encoded hold timeouts, as (sample count, hold timeout).
    hold_timeout_runs: Vec<(u32, u32)>,
    /// The times of the gap markers, which the other columns omit.
    gap_times: Vec<Timestamp>,
}

#[derive(Serialize, Deserialize)]
enum TimeColumn<'a> {
    Even { first: Timestamp, spacing: DurationMs },
    Compressed(&'a [u8]),
}

/// Enables pco's search for the best mode and delta encoding only for long columns. For a short one the search
/// costs more than it saves, and its segment is soon recompressed with others.
fn select_compression_config(number_count: usize) -> ChunkConfig {
    ChunkConfig::default()
        .with_mode_spec(if number_count < 2048 { ModeSpec::Classic } else { ModeSpec::Auto })
        .with_delta_spec(if number_count < 8192 { DeltaSpec::TryConsecutive(1) } else { DeltaSpec::Auto })
}

fn compress_numbers<N: Number>(numbers: &[N], config: ChunkConfig) -> Vec<u8> {
    standalone::simple_compress(numbers, &config).expect("the pco configuration is valid for any input")
}

fn decompress_numbers<N: Number>(bytes: &[u8]) -> Result<Vec<N>, CorruptData> {
    standalone::simple_decompress(bytes).map_err(CorruptData::new)
}

impl Segment<'_> {
    /// Encodes normalized `points` as one segment, and appends it to `bytes`.
    pub fn encode(points: &[Point], bytes: &mut Vec<u8>) {
        if points.len() < MIN_POINTS_TO_COMPRESS {
            let mut packed = Vec::new();
            Point::pack(points, &mut packed);
            return append_postcard(&Segment::Packed(&packed), bytes);
        }
        let mut times = Vec::with_capacity(points.len());
        let mut values = Vec::with_capacity(points.len());
        let mut hold_timeout_runs = Vec::new();
        let mut gap_times = Vec::new();
        for run in points.chunk_by(|current, next| current.hold_timeout == next.hold_timeout) {
            let run_start = times.len();
            for point in run {
                match point.value() {
                    Some(value) => {
                        times.push(point.time.as_millis());
                        values.push(value);
                    }
                    None => gap_times.push(point.time),
                }
            }
            let sample_count = times.len() - run_start;
            if sample_count > 0 {
                hold_timeout_runs.push((sample_count as u32, run[0].hold_timeout));
            }
        }
        let scale = Scale::from_values(values.iter().copied());
        let compressed_values = match scale {
            Scale::Bits => compress_numbers(&values, ChunkConfig::default()),
            Scale::Decimals(_) => {
                let integers = Vec::from_iter(values.iter().map(|value| scale.to_integer(*value)));
                compress_numbers(&integers, select_compression_config(values.len()))
            }
        };
        let compressed_times;
        let times = match times[..] {
            [first, second, ..] if times.is_sorted_by(|current, next| next - current == second - first) => {
                TimeColumn::Even { first: Timestamp::from_millis(first), spacing: second - first }
            }
            _ => {
                let config =
                    select_compression_config(times.len()).with_delta_spec(DeltaSpec::TryConsecutive(1));
                compressed_times = compress_numbers(&times, config);
                TimeColumn::Compressed(&compressed_times)
            }
        };
        let columns =
            CompressedColumns { times, scale, values: &compressed_values, hold_timeout_runs, gap_times };
        append_postcard(&Segment::Compressed(columns), bytes);
    }

    /// Appends the points of the segment to `points`, in time order.
    pub fn decode(self, points: &mut Vec<Point>) -> Result<(), CorruptData> {
        match self {
            Segment::Packed(bytes) => Point::unpack(bytes, points),
            Segment::Compressed(columns) => columns.decode(points),
        }
    }
}

impl CompressedColumns<'_> {
    fn decode(self, points: &mut Vec<Point>) -> Result<(), CorruptData> {
        let scale = self.scale.validate()?;
        let integers: Vec<i64> = match scale {
            Scale::Bits => {
                decompress_numbers(self.values)?.into_iter().map(|value| scale.to_integer(value)).collect()
            }
            Scale::Decimals(_) => decompress_numbers(self.values)?,
        };
        let times = match self.times {
            TimeColumn::Even { first, spacing } => (0..integers.len() as i64)
                .map(|index| first.as_millis().wrapping_add(index.wrapping_mul(spacing)))
                .collect(),
            TimeColumn::Compressed(bytes) => decompress_numbers::<i64>(bytes)?,
        };
        let sample_count: usize =
            self.hold_timeout_runs.iter().map(|(run_length, _)| *run_length as usize).sum();
        if integers.len() != times.len() || sample_count != times.len() {
            return Err(CorruptData::new(format!(
                "segment columns have different lengths: {} times, {} values and {sample_count} hold timeouts",
                times.len(),
                integers.len()
            )));
        }
        points.reserve(sample_count + self.gap_times.len());
        let mut run_start = 0;
        for (run_length, hold_timeout) in self.hold_timeout_runs {
            let samples =
                times[run_start..run_start + run_length as usize].iter().zip(&integers[run_start..]);
            points.extend(samples.map(|(time, integer)| {
                Point::new_unchecked(Timestamp::from_millis(*time), scale.to_value(*integer), hold_timeout)
            }));
            run_start += run_length as usize;
        }
        if !self.gap_times.is_empty() {
            points.extend(self.gap_times.into_iter().map(Point::gap));
            Point::normalize(points);
        }
        Ok(())
    }
}
