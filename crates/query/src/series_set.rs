//! The selected series of one query attempt: their groups, their bin limits and the merging of their results.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use tidemill_core::{
    DAY, MINUTE, Record, SeriesKind, TimeRange, Timestamp,
    boundaries::{BinBoundaries, BinningError, MAX_BINS, Step},
};
use tidemill_storage::{DamageLog, DamagedRange};

use crate::{
    engine::{BIN_BYTES, QueryEngine},
    error::QueryError,
    reader::SeriesReader,
    request::{Binning, SeriesRequest},
    rows::{MAX_ROWS, RowSink, RowSource},
    selection::SelectedSeries,
};

/// The value of `group_by` that puts all series into one group, and the name of that group.
const SINGLE_GROUP: &str = "*";

pub(crate) struct SeriesSet<'a> {
    engine: QueryEngine,
    damage_log: DamageLog,
    group_by: Option<&'a str>,
    /// In order of name.
    pub members: Vec<SelectedSeries>,
    /// The number of bins in the result of each series. It limits how many series are read concurrently.
    pub bins_per_series: usize,
}

impl<'a> SeriesSet<'a> {
    /// Fails if the series of a group differ in their unit.
    pub async fn select(
        engine: &'a QueryEngine,
        request: &'a SeriesRequest,
        kind: Option<SeriesKind>,
    ) -> Result<SeriesSet<'a>, QueryError> {
        let members = engine.select_series(&request.selector, kind).await?;
        let (engine, damage_log) = engine.configure_for_selector(&request.selector);
        let set = SeriesSet {
            engine,
            damage_log,
            group_by: request.group_by.as_deref(),
            members,
            bins_per_series: 1,
        };
        for indexes in set.split_into_groups().values() {
            SelectedSeries::validate_same_unit(indexes.iter().map(|index| &set.members[*index]))?;
        }
        Ok(set)
    }

    /// Returns the damage that the reads of member `index` have skipped. The results of an event series also
    /// depend on its device's `online` series.
    pub fn find_damage(&self, index: usize) -> Option<DamagedRange> {
        let series = &self.members[index].metadata;
        self.damage_log.summarize_series(&series.name).or_else(|| {
            (series.kind == SeriesKind::Event)
                .then(|| self.damage_log.summarize_series(&series.name.online_series()))?
        })
    }

    pub fn is_grouped(&self) -> bool {
        self.group_by.is_some()
    }

    /// Returns `None` without `group_by`, and for a series that lacks the label.
    fn get_group<'series>(&self, series: &'series SelectedSeries) -> Option<&'series str> {
        match self.group_by? {
            SINGLE_GROUP => Some(SINGLE_GROUP),
            label => series.labels.get(label).map(String::as_str),
        }
    }

    /// Returns the indexes of each group's members. The map is empty without `group_by`.
    fn split_into_groups(&self) -> BTreeMap<Option<&str>, Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        if self.is_grouped() {
            for (index, series) in self.members.iter().enumerate() {
                groups.entry(self.get_group(series)).or_default().push(index);
            }
        }
        groups
    }

    /// Resolves the bins of a query that returns one row per bin, so that all series or groups together stay
    /// within [`MAX_ROWS`]. Sets `bins_per_series`.
    pub async fn resolve_row_bins(
        &mut self,
        binning: &Binning,
        range: TimeRange,
    ) -> Result<BinBoundaries, QueryError> {
        let group_count = self.split_into_groups().len();
        let row_set_count = if self.is_grouped() { group_count } else { self.members.len() };
        let max_bins = (MAX_ROWS / row_set_count.max(1)).clamp(2, MAX_BINS);
        // A series' bins are converted to rows, and the bins of all groups are kept until the end.
        let boundaries = self.resolve_bins(binning, range, max_bins, (2 + group_count) * BIN_BYTES).await?;
        self.bins_per_series = boundaries.starts().len();
        Ok(boundaries)
    }

    /// If `binning` gives more than `max_bins` bins, the error suggests a sufficient step. Reserves the
    /// memory of the boundaries, and `bytes_per_bin` for the results.
    pub async fn resolve_bins(
        &self,
        binning: &Binning,
        range: TimeRange,
        max_bins: usize,
        bytes_per_bin: usize,
    ) -> Result<BinBoundaries, QueryError> {
        let is_downsampled =
            self.members.iter().any(|series| range.from < series.metadata.mutations.min_sample_time());
        let min_width = if is_downsampled { MINUTE } else { 1 };
        let step = match (binning.step, binning.max_points) {
            (Some(_), Some(_)) => return Err(QueryError::ConflictingBinning),
            (None, Some(max_points @ ..2)) => return Err(QueryError::TooFewPoints(max_points)),
            (None, Some(max_points)) => Step::fit_to_range(range, max_points.min(max_bins), min_width),
            (step, None) => step.unwrap_or(Step::Fixed(MINUTE)),
        };
        // Counting calendar steps at their longest keeps the estimate from exceeding the actual count by much.
        let width = match step {
            Step::Months(months) => i64::from(months) * 31 * DAY,
            _ => step.fixed_duration().unwrap_or(DAY),
        };
        let estimated_count = (range.duration() / width.max(1)) as usize;
        if estimated_count <= max_bins + 1 {
            let byte_count = estimated_count * (size_of::<Timestamp>() + bytes_per_bin);
            self.engine.reservation().reserve_working_memory(byte_count).await?;
        }
        match BinBoundaries::new(range, step, binning.time_zone.as_ref().unwrap_or(&TimeZone::UTC)) {
            Ok(boundaries) if boundaries.starts().len() <= max_bins => Ok(boundaries),
            Ok(_) | Err(BinningError::TooManyBins { .. }) => {
                let min_step = Step::fit_to_range(range, max_bins, min_width);
                Err(BinningError::TooManyBins { max_bins, min_step }.into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Runs `query` on the members whose records are of type `R`. `on_result` receives indexes of `members`.
    pub async fn for_each_member<R: Record, T, F: Future<Output = Result<T, QueryError>>>(
        &self,
        query: impl Fn(SeriesReader<R>) -> F,
        mut on_result: impl FnMut(usize, T) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let (member_indexes, series_list): (Vec<_>, Vec<_>) = self
            .members
            .iter()
            .map(|series| &series.metadata)
            .enumerate()
            .filter(|(_, metadata)| metadata.kind == R::KIND)
            .unzip();
        let on_result = |index: usize, result| on_result(member_indexes[index], result);
        self.engine.for_each_binned_series(&series_list, self.bins_per_series, query, on_result).await
    }

    /// Adds the rows of each series to `sink`, without merging groups.
    pub async fn collect_rows<
        R: Record,
        Row,
        S: RowSink<Row>,
        F: Future<Output = Result<Vec<Row>, QueryError>>,
    >(
        &self,
        mut sink: S,
        query: impl Fn(SeriesReader<R>) -> F,
    ) -> Result<S, QueryError> {
        let backpressure = &sink.get_backpressure();
        let query_when_ready = |reader| {
            let rows = query(reader);
            async move {
                if let Some(backpressure) = backpressure {
                    backpressure.wait_for_capacity().await;
                }
                rows.await
            }
        };
        let mut row_count = 0;
        let add_rows = |index: usize, rows: Vec<Row>| {
            row_count += rows.len();
            if row_count > MAX_ROWS {
                return Err(QueryError::TooManyRows(MAX_ROWS));
            }
            let series = &self.members[index];
            let damage = self.find_damage(index);
            sink.add_rows(
                RowSource::Series { series, group: self.get_group(series), damage: damage.as_slice() },
                rows,
            );
            Ok(())
        };
        self.for_each_member(query_when_ready, add_rows).await?;
        Ok(sink)
    }

    /// Adds the rows of each group to `sink`, or without `group_by` the rows of each series.
    /// `to_rows` receives a merged result and the number of series in it.
    pub async fn collect_merged_rows<
        R: Record,
        T,
        Row,
        S: RowSink<Row>,
        F: Future<Output = Result<T, QueryError>>,
    >(
        &self,
        sink: S,
        query: impl Fn(SeriesReader<R>) -> F,
        merge: impl Fn(&mut T, T),
        to_rows: impl Fn(T, usize) -> Vec<Row>,
    ) -> Result<S, QueryError> {
        if !self.is_grouped() {
            let to_rows = &to_rows;
            let query_rows = |reader| {
                let result = query(reader);
                async move { Ok(to_rows(result.await?, 1)) }
            };
            return self.collect_rows(sink, query_rows).await;
        }
        let mut results_by_group = BTreeMap::new();
        let merge_result = |index: usize, result: T| {
            let group = self.get_group(&self.members[index]);
            match results_by_group.get_mut(&group) {
                Some(merged) => merge(merged, result),
                None => drop(results_by_group.insert(group, result)),
            }
            Ok(())
        };
        self.for_each_member(query, merge_result).await?;
        Ok(self.collect_group_rows(sink, |group, member_indexes| {
            results_by_group
                .remove(&group)
                .map(|merged| to_rows(merged, member_indexes.len()))
                .unwrap_or_default()
        }))
    }

    /// Adds to `sink` the rows that `compute_rows` returns for each group and the indexes of its members.
    pub fn collect_group_rows<'set, Row, S: RowSink<Row>>(
        &'set self,
        mut sink: S,
        mut compute_rows: impl FnMut(Option<&'set str>, &[usize]) -> Vec<Row>,
    ) -> S {
        for (group, member_indexes) in self.split_into_groups() {
            let unit = &self.members[member_indexes[0]].metadata.unit;
            let damage = &Vec::from_iter(member_indexes.iter().filter_map(|index| self.find_damage(*index)));
            let source = RowSource::Group { group, unit, member_count: member_indexes.len(), damage };
            sink.add_rows(source, compute_rows(group, &member_indexes));
        }
        sink
    }
}
