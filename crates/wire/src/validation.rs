//! Validates the columns of a batch. An invalid reading is rejected without affecting the other readings.

use std::sync::Arc;

use tidemill_core::{
    Attribution, Labels, PackedColumns, Publisher, Record, SeriesNameRef, Timestamp, VALID_TIME_RANGE,
    reject::KeptReject, validate_labels,
};

use crate::{login::decode_attribution, proto};

pub const MAX_UNIT_BYTES: usize = 64;

const INVALID_TIME_REASON: &str = "the time is outside the years 1900 to 2199; it must be in milliseconds";

/// The readings of one column that cannot be stored for the same reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnRejection {
    /// The series name as the source sent it. It may be invalid.
    pub series: String,
    pub reading_count: usize,
    pub reason: String,
}

#[inline]
pub(crate) fn validate_timestamp(epoch_ms: i64) -> Result<Timestamp, &'static str> {
    let time = Timestamp::from_millis(epoch_ms);
    if VALID_TIME_RANGE.contains(time) { Ok(time) } else { Err(INVALID_TIME_REASON) }
}

/// Accumulates the valid readings and the rejections while a batch is decoded.
pub struct ValidatedColumns<R> {
    pub(crate) columns: PackedColumns<R>,
    pub(crate) rejections: Vec<ColumnRejection>,
    pub(crate) kept_columns: Vec<KeptReject>,
    /// The login that the broker stated for the whole batch.
    pub(crate) batch_publisher: Option<Publisher>,
    /// The login of the previous column, which the next one usually repeats.
    column_login: Option<proto::Login>,
    /// The valid records of the current column. The allocation is reused for each column.
    record_buffer: Vec<R>,
}

impl<R: Record> ValidatedColumns<R> {
    pub(crate) fn new(batch_size: usize, batch_publisher: Option<Publisher>) -> Self {
        let mut columns = PackedColumns::with_batch_capacity(batch_size);
        columns
            .set_attribution(batch_publisher.clone().map(|publisher| Arc::new(Attribution::new(publisher))));
        ValidatedColumns {
            columns,
            rejections: Vec::new(),
            kept_columns: Vec::new(),
            batch_publisher,
            column_login: None,
            record_buffer: Vec::new(),
        }
    }

    /// Attributes the next column to `login`, unless the batch has a login.
    #[inline]
    pub(crate) fn set_column_login(&mut self, login: Option<&proto::Login>) {
        if login != self.column_login.as_ref() && self.batch_publisher.is_none() {
            self.column_login = login.cloned();
            self.columns.set_attribution(login.and_then(decode_attribution).map(Arc::new));
        }
    }

    /// `field_lengths` are the lengths of the column's parallel repeated fields, which must be equal.
    /// Each of `readings` is a valid record or the reason for its rejection.
    pub(crate) fn add_column(
        &mut self,
        series: &str,
        unit: &str,
        labels: &Labels,
        field_lengths: &[usize],
        readings: impl Iterator<Item = Result<R, &'static str>>,
    ) {
        let ValidatedColumns { columns, rejections, record_buffer, .. } = self;
        let max_length = field_lengths.iter().copied().max().unwrap_or(0);
        let build_rejection =
            |reading_count, reason| ColumnRejection { series: series.to_owned(), reading_count, reason };
        let name = match SeriesNameRef::new(series) {
            Err(error) => Err(error.to_string()),
            Ok(_) if unit.len() > MAX_UNIT_BYTES => {
                Err(format!("the unit is longer than {MAX_UNIT_BYTES} bytes"))
            }
            Ok(_) if field_lengths.iter().any(|length| *length != max_length) => {
                Err("the column's lists differ in length".into())
            }
            Ok(name) => Ok(name),
        };
        let name = match name {
            Ok(name) => name,
            Err(reason) => return rejections.push(build_rejection(max_length, reason)),
        };

        let mut labels = Some(labels).filter(|labels| !labels.is_empty());
        if let Some(Err(error)) = labels.map(validate_labels) {
            rejections.push(build_rejection(0, format!("its labels are ignored: {error}")));
            labels = None;
        }

        let first_index = rejections.len();
        record_buffer.clear();
        for reading in readings {
            match reading {
                Ok(record) => record_buffer.push(record),
                Err(reason) => count_rejection(rejections, first_index, series, reason),
            }
        }
        columns.push(name, unit, labels, record_buffer);
    }
}

/// Counts one rejected reading of the current column, whose rejections start at `first_index`.
#[cold]
fn count_rejection(rejections: &mut Vec<ColumnRejection>, first_index: usize, series: &str, reason: &str) {
    match rejections[first_index..].iter_mut().find(|rejection| rejection.reason == reason) {
        Some(rejection) => rejection.reading_count += 1,
        None => rejections.push(ColumnRejection {
            series: series.to_owned(),
            reading_count: 1,
            reason: reason.to_owned(),
        }),
    }
}
