//! The interface that points and events share, so that delivery and the journal are generic over both.

use std::{fmt::Debug, sync::Arc};

use crate::{
    encoding::CorruptData,
    labels::Labels,
    publisher::Attribution,
    series::{SeriesKind, SeriesName},
    timestamp::Timestamp,
};

/// A point of a stream series or an event of an event series.
pub trait Record: Copy + Debug + Send + Sync + 'static {
    const KIND: SeriesKind;

    /// Returns the timestamp that determines whether a deleted range includes the record.
    fn time(&self) -> Timestamp;

    /// Returns the last timestamp that the record covers.
    #[inline]
    fn end_time(&self) -> Timestamp {
        self.time()
    }

    /// Whether the record only ends a held value. It then has no value that could depend on a unit.
    fn is_gap_marker(&self) -> bool {
        false
    }

    /// Sorts `records` and merges duplicates. The result does not depend on the order or number of deliveries.
    fn normalize(records: &mut Vec<Self>);

    /// Appends `records` to `bytes` in the journal encoding, which favors speed over size.
    fn pack(records: &[Self], bytes: &mut Vec<u8>);

    /// Decodes the output of [`Record::pack`] and appends it to `records`.
    fn unpack(bytes: &[u8], records: &mut Vec<Self>) -> Result<(), CorruptData>;
}

/// Records of one series, with the metadata of that series.
#[derive(Debug, Clone, PartialEq)]
pub struct Column<R> {
    pub series: SeriesName,
    pub unit: String,
    /// If empty, the stored labels of the series are left unchanged.
    pub labels: Labels,
    /// `None` if the sender may write to any device, or if the broker states the login of the whole batch.
    pub attribution: Option<Arc<Attribution>>,
    pub records: Vec<R>,
}

impl<R> Column<R> {
    pub fn new(series: SeriesName, unit: &str, records: Vec<R>) -> Self {
        Column { series, unit: unit.to_owned(), labels: Labels::new(), attribution: None, records }
    }
}
