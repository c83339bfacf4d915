//! Many short columns in three allocations, with their records already in the journal encoding.

use std::{marker::PhantomData, sync::Arc};

use crate::{
    column::{Column, Record},
    labels::Labels,
    publisher::Attribution,
    series::SeriesNameRef,
    timestamp::Timestamp,
};

#[derive(Debug, PartialEq)]
pub struct PackedColumns<R> {
    headers: Vec<ColumnHeader>,
    /// The series name and the unit of each column, concatenated.
    text: String,
    /// The packed records of each column, concatenated.
    bytes: Vec<u8>,
    /// The index of the first column and the attribution of each run of columns. Earlier columns have none.
    attributions: Vec<(usize, Option<Arc<Attribution>>)>,
    record_type: PhantomData<R>,
}

#[derive(Debug, PartialEq)]
struct ColumnHeader {
    series_length: u32,
    unit_length: u32,
    byte_count: u32,
    record_count: u32,
    min_time: Timestamp,
    max_time: Timestamp,
    labels: Option<Box<Labels>>,
}

/// A borrowed view of one column of [`PackedColumns`].
#[derive(Debug, Clone, Copy)]
pub struct PackedColumn<'a, R> {
    pub series: SeriesNameRef<'a>,
    pub unit: &'a str,
    pub labels: Option<&'a Labels>,
    pub attribution: Option<&'a Arc<Attribution>>,
    pub record_count: usize,
    /// The minimum timestamp of the records, or `Timestamp::MAX` if there are none.
    pub min_time: Timestamp,
    /// The maximum [`Record::end_time`], or `Timestamp::MIN` if there are no records.
    pub max_time: Timestamp,
    /// The records, encoded by [`Record::pack`].
    pub bytes: &'a [u8],
    record_type: PhantomData<R>,
}

impl<R: Record> PackedColumns<R> {
    /// Preallocates for the typical contents of an encoded batch of `batch_size` bytes.
    pub fn with_batch_capacity(batch_size: usize) -> Self {
        PackedColumns {
            headers: Vec::with_capacity((batch_size / 32).min(128)),
            text: String::with_capacity(batch_size.min(4096)),
            bytes: Vec::with_capacity(batch_size / 2),
            attributions: Vec::new(),
            record_type: PhantomData,
        }
    }

    /// Sets the attribution of the columns that are pushed from now on.
    pub fn set_attribution(&mut self, attribution: Option<Arc<Attribution>>) {
        if attribution.as_ref() != self.attributions.last().and_then(|(_, current)| current.as_ref()) {
            self.attributions.push((self.headers.len(), attribution));
        }
    }

    /// Returns false only if no column has an attribution.
    pub fn has_attributions(&self) -> bool {
        !self.attributions.is_empty()
    }

    pub fn push(&mut self, series: SeriesNameRef, unit: &str, labels: Option<&Labels>, records: &[R]) {
        let start_offset = self.bytes.len();
        R::pack(records, &mut self.bytes);
        self.text.push_str(series.as_str());
        if !unit.is_empty() {
            self.text.push_str(unit);
        }
        self.headers.push(ColumnHeader {
            series_length: series.as_str().len() as u32,
            unit_length: unit.len() as u32,
            byte_count: (self.bytes.len() - start_offset) as u32,
            record_count: records.len() as u32,
            min_time: records.iter().map(R::time).min().unwrap_or(Timestamp::MAX),
            max_time: records.iter().map(R::end_time).max().unwrap_or(Timestamp::MIN),
            labels: labels.cloned().map(Box::new),
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = PackedColumn<'_, R>> {
        let mut remaining_text = self.text.as_str();
        let mut remaining_bytes = self.bytes.as_slice();
        let mut remaining_attributions = self.attributions.as_slice();
        let mut attribution = None;
        self.headers.iter().enumerate().map(move |(index, header)| {
            while let [(first_index, next_attribution), remaining @ ..] = remaining_attributions
                && *first_index == index
            {
                attribution = next_attribution.as_ref();
                remaining_attributions = remaining;
            }
            let (series, unit, bytes);
            (series, remaining_text) = remaining_text.split_at(header.series_length as usize);
            (unit, remaining_text) = remaining_text.split_at(header.unit_length as usize);
            (bytes, remaining_bytes) = remaining_bytes.split_at(header.byte_count as usize);
            PackedColumn {
                series: SeriesNameRef(series),
                unit,
                labels: header.labels.as_deref(),
                attribution,
                record_count: header.record_count as usize,
                min_time: header.min_time,
                max_time: header.max_time,
                bytes,
                record_type: PhantomData,
            }
        })
    }

    pub fn to_columns(&self) -> Vec<Column<R>> {
        self.iter().map(|column| column.to_column()).collect()
    }
}

impl<R: Record> PackedColumn<'_, R> {
    pub fn to_column(&self) -> Column<R> {
        let mut records = Vec::with_capacity(self.record_count);
        R::unpack(self.bytes, &mut records).expect("records that were packed in memory must unpack");
        Column {
            labels: self.labels.cloned().unwrap_or_default(),
            attribution: self.attribution.cloned(),
            ..Column::new(self.series.into(), self.unit, records)
        }
    }
}
