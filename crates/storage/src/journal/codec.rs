//! The encoding of a journal entry's data: a list of series names, then parts of packed records, all
//! compressed with Snappy.

use std::marker::PhantomData;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use tidemill_core::{
    CorruptData, DurationMs, PackedColumn, Record, SeriesName, TimeRange, Timestamp, append_postcard,
    mutations::{RenamedRecords, SeriesMutations},
};

use crate::{error::StorageError, partition::PartitionId};

/// A new entry is started once the parts of the current one reach this size.
const TARGET_ENTRY_BYTES: usize = 64 << 10;
const MAX_RECORDS_PER_PART: usize = 8192;

/// A series name cannot contain a control character.
const NAME_TERMINATOR: char = '\n';

/// Precedes the packed records of a part. Stored with postcard, so the field order is part of the format.
#[derive(Serialize, Deserialize)]
struct PartHeader {
    /// An index into the entry's list of names.
    name_index: u32,
    /// When the source accepted the batch, relative to the previous part.
    accepted_at_delta: DurationMs,
    byte_count: u32,
}

struct EntryEncoder<'a> {
    names: Vec<&'a str>,
    parts: Vec<u8>,
    last_name_index: usize,
    last_accepted_at: Timestamp,
    /// The bounds of the times of all records.
    min_time: Timestamp,
    max_time: Timestamp,
}

impl<'a> EntryEncoder<'a> {
    fn new() -> Self {
        EntryEncoder {
            names: Vec::with_capacity(128),
            parts: Vec::with_capacity(4096),
            last_name_index: 0,
            last_accepted_at: Timestamp::UNIX_EPOCH,
            min_time: Timestamp::MAX,
            max_time: Timestamp::MIN,
        }
    }

    fn include_times(&mut self, min_time: Timestamp, max_time: Timestamp) {
        self.min_time = self.min_time.min(min_time);
        self.max_time = self.max_time.max(max_time);
    }

    fn add_part(&mut self, series: &'a str, accepted_at: Timestamp, packed_records: &[u8]) {
        // A name may be listed twice, so only the indexes at which the next batch would have it are searched.
        let known_index =
            [self.last_name_index + 1, 0].into_iter().find(|index| self.names.get(*index) == Some(&series));
        self.last_name_index = known_index.unwrap_or(self.names.len());
        self.names.extend(known_index.is_none().then_some(series));
        let previous_accepted_at = std::mem::replace(&mut self.last_accepted_at, accepted_at);
        let header = PartHeader {
            name_index: self.last_name_index as u32,
            accepted_at_delta: accepted_at.as_millis().wrapping_sub(previous_accepted_at.as_millis()),
            byte_count: packed_records.len() as u32,
        };
        append_postcard(&header, &mut self.parts);
        self.parts.extend_from_slice(packed_records);
    }

    fn write_uncompressed(&self, output: &mut Vec<u8>) {
        append_postcard(&self.names.iter().map(|name| name.len() + 1).sum::<usize>(), output);
        for name in &self.names {
            output.extend_from_slice(name.as_bytes());
            output.push(NAME_TERMINATOR as u8);
        }
        output.extend_from_slice(&self.parts);
    }
}

/// Returns 0 for corrupt data, which is reported when the entry is decoded.
pub(crate) fn get_decompressed_size(data: &[u8]) -> usize {
    snap::raw::decompress_len(data).unwrap_or(0)
}

/// The records of one commit, packed by partition. The catalog must list each partition for its series
/// before the batch is appended.
pub(crate) struct JournalBatch<'a, R> {
    encoders: IndexMap<PartitionId, Vec<EntryEncoder<'a>>, RandomState>,
    /// The index of the partition that was used last, which is the most likely to be used next.
    last_partition_index: usize,
    record_type: PhantomData<R>,
}

impl<R> Default for JournalBatch<'_, R> {
    fn default() -> Self {
        JournalBatch { encoders: IndexMap::default(), last_partition_index: 0, record_type: PhantomData }
    }
}

impl<'a, R: Record> JournalBatch<'a, R> {
    pub fn add(
        &mut self,
        partition: &PartitionId,
        series: &'a SeriesName,
        accepted_at: Timestamp,
        records: &[R],
    ) {
        let mut packed_records = Vec::new();
        for chunk in records.chunks(MAX_RECORDS_PER_PART) {
            packed_records.clear();
            R::pack(chunk, &mut packed_records);
            let encoder = self.select_encoder(partition);
            encoder.add_part(series.as_str(), accepted_at, &packed_records);
            chunk.iter().for_each(|record| encoder.include_times(record.time(), record.end_time()));
        }
    }

    pub fn add_packed(
        &mut self,
        partition: &PartitionId,
        accepted_at: Timestamp,
        column: PackedColumn<'a, R>,
    ) {
        if column.record_count > 0 {
            let encoder = self.select_encoder(partition);
            encoder.add_part(column.series.as_str(), accepted_at, column.bytes);
            encoder.include_times(column.min_time, column.max_time);
        }
    }

    fn select_encoder(&mut self, partition: &PartitionId) -> &mut EntryEncoder<'a> {
        if self
            .encoders
            .get_index(self.last_partition_index)
            .is_none_or(|(last_partition, _)| last_partition != partition)
        {
            let map_entry = self.encoders.entry(partition.clone());
            self.last_partition_index = map_entry.index();
            map_entry.or_default();
        }
        let encoders = &mut self.encoders[self.last_partition_index];
        if encoders.last().is_none_or(|encoder| encoder.parts.len() >= TARGET_ENTRY_BYTES) {
            encoders.push(EntryEncoder::new());
        }
        encoders.last_mut().expect("an empty list has just received an encoder")
    }

    /// Returns the partition, the time range of the records and the compressed data of each entry.
    pub(super) fn encode_entries(&self) -> impl Iterator<Item = (&PartitionId, TimeRange, Vec<u8>)> {
        let mut compressor = snap::raw::Encoder::new();
        let mut uncompressed = Vec::new();
        let encoders = self
            .encoders
            .iter()
            .flat_map(|(partition, encoders)| encoders.iter().map(move |encoder| (partition, encoder)));
        encoders.map(move |(partition, encoder)| {
            uncompressed.clear();
            encoder.write_uncompressed(&mut uncompressed);
            (
                partition,
                TimeRange { from: encoder.min_time, to: encoder.max_time + 1 },
                compressor.compress_vec(&uncompressed).expect("an entry is far below Snappy's limit of 4 GB"),
            )
        })
    }
}

/// Decodes entries, and groups their parts by series.
#[derive(Default)]
pub(crate) struct EntryDecoder {
    pub records_by_series: IndexMap<String, JournalRecords, RandomState>,
    /// Whether series that are not yet in `records_by_series` are skipped.
    has_series_filter: bool,
    /// The name list of the previous entry, which the next entry usually repeats.
    last_names: String,
    /// For each of `last_names`, its index in `records_by_series`.
    series_indexes: Vec<Option<usize>>,
}

impl EntryDecoder {
    pub fn with_series_filter(names: impl IntoIterator<Item = String>) -> EntryDecoder {
        let records_by_series = names.into_iter().map(|name| (name, JournalRecords::default())).collect();
        EntryDecoder { records_by_series, has_series_filter: true, ..EntryDecoder::default() }
    }

    /// Returns the range that covers all records that decode.
    pub fn find_time_range<R: Record>(&self) -> Option<TimeRange> {
        let mutations = SeriesMutations::default();
        let records = self
            .records_by_series
            .iter()
            .filter_map(|(name, records)| Some(records.unpack::<R>(&name.parse().ok()?, &mutations).ok()?.0));
        let ranges =
            records.flatten().map(|record| TimeRange { from: record.time(), to: record.end_time() + 1 });
        ranges.reduce(TimeRange::hull)
    }

    pub fn add_entry(&mut self, data: &[u8]) -> Result<(), CorruptData> {
        let uncompressed = snap::raw::Decoder::new().decompress_vec(data).map_err(CorruptData::new)?;
        let (names, mut remaining): (&str, _) =
            postcard::take_from_bytes(&uncompressed).map_err(CorruptData::new)?;
        if names != self.last_names {
            let find_or_insert = |name: &str| {
                self.records_by_series.get_index_of(name).or_else(|| {
                    (!self.has_series_filter).then(|| {
                        self.records_by_series.insert_full(name.to_owned(), JournalRecords::default()).0
                    })
                })
            };
            self.series_indexes = names.split_terminator(NAME_TERMINATOR).map(find_or_insert).collect();
            names.clone_into(&mut self.last_names);
        }
        let mut accepted_at = Timestamp::UNIX_EPOCH;
        while !remaining.is_empty() {
            let (header, after_header): (PartHeader, _) =
                postcard::take_from_bytes(remaining).map_err(CorruptData::new)?;
            let part = self
                .series_indexes
                .get(header.name_index as usize)
                .zip(after_header.split_at_checked(header.byte_count as usize));
            let Some((series_index, (packed_records, after_part))) = part else {
                return Err(CorruptData::new(format!(
                    "invalid journal part: series index {} of {}, length {} with {} bytes remaining",
                    header.name_index,
                    self.series_indexes.len(),
                    header.byte_count,
                    after_header.len()
                )));
            };
            accepted_at =
                Timestamp::from_millis(accepted_at.as_millis().wrapping_add(header.accepted_at_delta));
            remaining = after_part;
            if let Some(series_index) = *series_index {
                let JournalRecords { parts, bytes, .. } = &mut self.records_by_series[series_index];
                bytes.extend_from_slice(packed_records);
                parts.push((accepted_at, packed_records.len()));
            }
        }
        Ok(())
    }
}

/// One series' records from the journal, still packed.
#[derive(Debug, Clone, Default)]
pub(crate) struct JournalRecords {
    /// For each part, when its batch was accepted and its length in `bytes`.
    parts: Vec<(Timestamp, usize)>,
    bytes: Vec<u8>,
    /// Set if a partition of the series is unreadable, and says why.
    damage: Option<String>,
}

impl JournalRecords {
    /// Returns records that fail to unpack with `cause`.
    pub fn from_damage(cause: String) -> JournalRecords {
        JournalRecords { damage: Some(cause), ..JournalRecords::default() }
    }

    pub fn byte_count(&self) -> usize {
        self.bytes.len()
    }

    /// Unpacks the records and applies `mutations`. Returns the normalized records that remain in the
    /// series, and those that a rename transfers to another series.
    pub fn unpack<R: Record>(
        &self,
        name: &SeriesName,
        mutations: &SeriesMutations,
    ) -> Result<(Vec<R>, Vec<RenamedRecords<R>>), StorageError> {
        if let Some(cause) = &self.damage {
            return Err(StorageError::corrupt(name.as_str(), cause));
        }
        // A part has a header, followed by at least two bytes per record.
        let mut records = Vec::with_capacity(self.bytes.len().saturating_sub(8 * self.parts.len()) / 2);
        let mut renamed = Vec::new();
        let mut part_records = Vec::new();
        let mut remaining = self.bytes.as_slice();
        for (accepted_at, byte_count) in &self.parts {
            let part;
            (part, remaining) = remaining.split_at(*byte_count);
            let unpack_into =
                |output| R::unpack(part, output).map_err(|error| StorageError::corrupt(name.as_str(), error));
            if mutations.is_empty() {
                unpack_into(&mut records)?;
            } else {
                unpack_into(&mut part_records)?;
                renamed.extend(mutations.apply_tombstones_to_batch(*accepted_at, &mut part_records));
                records.append(&mut part_records);
            }
        }
        R::normalize(&mut records);
        Ok((records, renamed))
    }
}
