//! Delivery of result rows. A sink can encode the rows of one series while later series are still being read.

use tidemill_core::SeriesName;
use tidemill_storage::DamagedRange;
use tokio::sync::watch;

use crate::selection::SelectedSeries;

/// The maximum number of rows in a result that is not read page by page.
pub const MAX_ROWS: usize = 2_000_000;

const MAX_QUEUED_ROWS: usize = 16_384;

/// Counts the rows that a sink has accepted but not yet sent. Clones share the count.
#[derive(Clone, Default)]
pub struct Backpressure(watch::Sender<usize>);

impl Backpressure {
    pub fn add_queued_rows(&self, row_count: usize) {
        self.0.send_modify(|count| *count += row_count);
    }

    pub fn remove_queued_rows(&self, row_count: usize) {
        self.0.send_modify(|count| *count -= row_count);
    }

    pub(crate) async fn wait_for_capacity(&self) {
        let _ = self.0.subscribe().wait_for(|count| *count <= MAX_QUEUED_ROWS).await;
    }
}

/// The series or group to which result rows belong. `group` is the value of the `group_by` label, and is
/// `None` if the request has no `group_by` or the series lack that label. The rows have a gap for each of
/// `damage`, which has one element per damaged series.
#[derive(Debug, Clone, Copy)]
pub enum RowSource<'a> {
    Series { series: &'a SelectedSeries, group: Option<&'a str>, damage: &'a [DamagedRange] },
    Group { group: Option<&'a str>, unit: &'a str, member_count: usize, damage: &'a [DamagedRange] },
}

/// Receives the rows of each series in order of name, or of each group in order of label value.
///
/// A query creates a new sink for each attempt, and returns the sink of the successful attempt.
pub trait RowSink<Row> {
    fn add_rows(&mut self, source: RowSource<'_>, rows: Vec<Row>);

    /// If the sink queues its rows, the query starts reading a series only while that queue is short.
    fn get_backpressure(&self) -> Option<Backpressure> {
        None
    }

    /// Whether the rows of one series may arrive in several calls. Such a result needs no limit.
    fn accepts_pages(&self) -> bool {
        false
    }
}

/// The rows of one series or group. Pass `Vec::new` to a query to collect its result as row sets.
#[derive(Debug, Clone, PartialEq)]
pub struct RowSet<Row> {
    /// `None` for the merged rows of a group.
    pub series: Option<SeriesName>,
    pub group: Option<String>,
    pub unit: String,
    pub member_count: usize,
    pub damage: Vec<DamagedRange>,
    pub rows: Vec<Row>,
}

impl<Row> RowSet<Row> {
    pub fn new(source: RowSource<'_>, rows: Vec<Row>) -> RowSet<Row> {
        let (series, group, unit, member_count, damage) = match source {
            RowSource::Series { series, group, damage } => {
                (Some(series.metadata.name.clone()), group, series.metadata.unit.as_str(), 1, damage)
            }
            RowSource::Group { group, unit, member_count, damage } => {
                (None, group, unit, member_count, damage)
            }
        };
        RowSet {
            series,
            group: group.map(str::to_owned),
            unit: unit.to_owned(),
            member_count,
            damage: damage.to_vec(),
            rows,
        }
    }
}

impl<Row> RowSink<Row> for Vec<RowSet<Row>> {
    fn add_rows(&mut self, source: RowSource<'_>, rows: Vec<Row>) {
        self.push(RowSet::new(source, rows));
    }
}
