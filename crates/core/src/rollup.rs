//! Minute rollups: the aggregates that replace samples when retention downsamples a series.

use pco::{ChunkConfig, standalone};

use crate::{
    aggregate::Aggregate,
    encoding::{CorruptData, decode_postcard, encode_postcard},
    time::{MINUTE, TimeRange},
    timestamp::Timestamp,
};

#[derive(Debug, Clone, PartialEq)]
pub struct MinuteRollup {
    pub start: Timestamp,
    /// One aggregate for each consecutive minute from `start`.
    pub aggregates: Vec<Aggregate>,
}

impl MinuteRollup {
    pub fn range(&self) -> TimeRange {
        TimeRange { from: self.start, to: self.start + self.aggregates.len() as i64 * MINUTE }
    }

    /// Yields the start and the aggregate of each minute that has data.
    pub fn iter(&self) -> impl Iterator<Item = (Timestamp, &Aggregate)> {
        self.range().step_by(MINUTE).zip(&self.aggregates).filter(|(_, aggregate)| !aggregate.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Clears every minute that overlaps `range`, even partially.
    pub fn clear_range(&mut self, range: TimeRange) {
        for (from, aggregate) in self.range().step_by(MINUTE).zip(&mut self.aggregates) {
            if range.intersect(TimeRange { from, to: from + MINUTE }).is_some() {
                *aggregate = Aggregate::EMPTY;
            }
        }
    }

    /// Encodes one compressed column for each field of [`Aggregate`]. `start` is not included.
    pub fn encode(&self) -> Vec<u8> {
        let columns: [Vec<u8>; 8] = std::array::from_fn(|field_index| {
            let column: Vec<f64> =
                self.aggregates.iter().map(|aggregate| aggregate.to_array()[field_index]).collect();
            standalone::simple_compress(&column, &ChunkConfig::default())
                .expect("the default pco configuration is valid for any input")
        });
        encode_postcard(&columns)
    }

    pub fn decode(start: Timestamp, bytes: &[u8]) -> Result<MinuteRollup, CorruptData> {
        let columns =
            decode_postcard::<[&[u8]; 8]>(bytes)?.into_iter().map(standalone::simple_decompress::<f64>);
        let columns = columns.collect::<Result<Vec<_>, _>>().map_err(CorruptData::new)?;
        let minute_count = columns[0].len();
        if let Some(column) = columns.iter().find(|column| column.len() != minute_count) {
            return Err(CorruptData::new(format!(
                "rollup columns have different lengths: {minute_count} and {}",
                column.len()
            )));
        }
        let aggregates = (0..minute_count)
            .map(|index| {
                Aggregate::from_array(std::array::from_fn(|field_index| columns[field_index][index]))
            })
            .collect();
        Ok(MinuteRollup { start, aggregates })
    }
}
