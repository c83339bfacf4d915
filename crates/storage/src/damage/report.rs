//! Descriptions of damage, for the result of a check and for partial query results.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use tidemill_core::{SeriesName, TimeRange, VALID_TIME_RANGE, format_rfc3339};
use tidemill_runtime::lock_mutex;

/// A damaged document or file. A document that holds several series gives one of these for each.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Damage {
    /// The name of a collection, or of a file of the embedded store.
    pub collection: String,
    /// Empty for a file.
    pub key: String,
    pub series: Option<SeriesName>,
    /// `None` if the damage loses no readings.
    pub range: Option<TimeRange>,
    pub cause: String,
}

impl Damage {
    pub(crate) fn new(collection: &str, key: &str, cause: impl ToString) -> Damage {
        let [collection, key] = [collection, key].map(str::to_owned);
        Damage { collection, key, series: None, range: None, cause: cause.to_string() }
    }
}

/// A time range of a series that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DamagedRange {
    pub series: SeriesName,
    pub range: TimeRange,
    /// The key of the damaged document. Empty if the database does not say which it is.
    pub key: String,
    pub cause: String,
}

impl fmt::Display for DamagedRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let DamagedRange { series, range, cause, .. } = self;
        let range = range.intersect(VALID_TIME_RANGE).unwrap_or(*range);
        write!(
            formatter,
            "the stored data of {series} from {} to {} is corrupt ({cause}); run `tidemill check --repair`, \
             or restore a backup",
            format_rfc3339(range.from),
            format_rfc3339(range.to)
        )
    }
}

/// Collects the damaged ranges that a [tolerant reader](crate::Reader::with_damage_log) has returned as gaps.
/// Clones share their contents.
#[derive(Debug, Clone, Default)]
pub struct DamageLog(Arc<Mutex<BTreeMap<SeriesName, Vec<DamagedRange>>>>);

impl DamageLog {
    pub(crate) fn add_range(&self, damage: DamagedRange) {
        let mut ranges_by_series = lock_mutex(&self.0);
        let ranges = ranges_by_series.entry(damage.series.clone()).or_default();
        if !ranges.contains(&damage) {
            ranges.push(damage);
        }
    }

    pub fn list_ranges(&self, series: &SeriesName) -> Vec<DamagedRange> {
        lock_mutex(&self.0).get(series).cloned().unwrap_or_default()
    }

    /// Returns the first damage of `series`, with a range that covers all of its damage.
    pub fn summarize_series(&self, series: &SeriesName) -> Option<DamagedRange> {
        let widen = |first: DamagedRange, next: DamagedRange| DamagedRange {
            range: first.range.hull(next.range),
            ..first
        };
        self.list_ranges(series).into_iter().reduce(widen)
    }

    /// Returns [`DamageLog::summarize_series`] for each damaged series, in order of name.
    pub fn summarize_all(&self) -> Vec<DamagedRange> {
        let names = Vec::from_iter(lock_mutex(&self.0).keys().cloned());
        names.iter().filter_map(|name| self.summarize_series(name)).collect()
    }
}
