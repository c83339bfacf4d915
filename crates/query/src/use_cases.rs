//! The engine's queries for samples, events, bins and latest values.
//!
//! Unless a method says otherwise, its range defaults to the last hour, and `group_by` merges the rows of each
//! group. Queries that decode many points spawn a task per series, so that they use all cores.

use tidemill_core::{
    DurationMs, Event, HOUR, Point, SeriesKind, Timestamp,
    bins::{Aggregate, Bin, Bins},
    boundaries::MAX_BINS,
    event_bins::EventBin,
    thresholds::Excursion,
};

use crate::{
    engine::QueryEngine,
    error::{QueryError, RetryableError, retry_stale_reads},
    reader::{Anomalies, Increase, LatestValue, SampleCursor, SeriesReader},
    request::{
        AnomaliesRequest, BinsRequest, EventsRequest, ExcursionsRequest, SamplesRequest, SeriesRequest,
    },
    rows::{RowSink, RowSource},
    selection::SelectedSeries,
    series_set::SeriesSet,
};

const DEFAULT_RANGE_DURATION: DurationMs = HOUR;

/// The values that held at `time`. The aggregate of a single series contains at most one value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HeldValue {
    pub time: Timestamp,
    pub aggregate: Aggregate,
}

/// The [`Anomalies`] of a series or a group.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AnomalySummary {
    pub bin_count: u64,
    pub sample_count: Option<u64>,
    /// The fraction of the range that has data, averaged over the series.
    pub coverage: f64,
}

impl QueryEngine {
    /// Passes a cursor over the samples of one series to `consume`, once per attempt. The range defaults to all
    /// time. An error that occurs after `consume` has returned is not retried.
    pub async fn query_samples<T, E: RetryableError, F: Future<Output = Result<T, E>>>(
        &self,
        request: &SamplesRequest,
        consume: impl Fn(SampleCursor) -> F,
    ) -> Result<T, E> {
        let range = request.bounds.resolve_unbounded()?;
        retry_stale_reads(|| async {
            let reader = self.open_series::<Point>(&request.series).await?;
            let cursor = reader.read_samples(range).await.map_err(QueryError::from)?;
            consume(cursor).await
        })
        .await
    }

    /// Returns the latest value of each series. `group_by` is validated, but nothing is merged.
    pub async fn query_latest(
        &self,
        series: &SeriesRequest,
    ) -> Result<Vec<(SelectedSeries, LatestValue)>, QueryError> {
        let now = self.now();
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, series, None).await?;
            let values = read_latest_values(&set, now).await?;
            for index in 0..set.members.len() {
                set.members[index].damage = set.find_damage(index);
            }
            Ok(set.members.into_iter().zip(values).collect())
        })
        .await
    }

    /// Returns one row per group: the aggregate of the latest values that still hold.
    pub async fn query_latest_by_group<S: RowSink<Aggregate>>(
        &self,
        series: &SeriesRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        retry_stale_reads(|| async {
            let set = SeriesSet::select(self, series, None).await?;
            let values = read_latest_values(&set, now).await?;
            Ok(set.collect_group_rows(new_sink(), |_, member_indexes| {
                let live_values =
                    member_indexes.iter().map(|index| values[*index]).filter(|latest| latest.is_live);
                vec![aggregate_values(live_values.filter_map(|latest| latest.value))]
            }))
        })
        .await
    }

    /// Returns the aggregates of stream series per bin.
    pub async fn query_bins<S: RowSink<Bin>>(
        &self,
        request: &BinsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, Some(SeriesKind::Stream)).await?;
            let boundaries = set.resolve_row_bins(&request.binning, range).await?;
            let query = |reader: SeriesReader<Point>| {
                let boundaries = boundaries.clone();
                self.spawn_task(async move { reader.read_bins(&boundaries, now).await })
            };
            let merge = |merged: &mut Bins, bins: Bins| merged.merge(&bins);
            set.collect_merged_rows(new_sink(), query, merge, |bins, _| bins.iter().collect()).await
        })
        .await
    }

    /// Returns the value that held at each bin start within the range.
    pub async fn query_held_values<S: RowSink<HeldValue>>(
        &self,
        request: &BinsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, Some(SeriesKind::Stream)).await?;
            let boundaries = &set.resolve_row_bins(&request.binning, range).await?;
            let query = |reader: SeriesReader<Point>| async move {
                let values = reader.read_held_values(boundaries, now).await?;
                let to_row = |(&time, value): (&Timestamp, Option<f64>)| {
                    range.contains(time).then(|| HeldValue { time, aggregate: aggregate_values(value) })
                };
                Ok(boundaries.starts().iter().zip(values).filter_map(to_row).collect())
            };
            let merge = |merged: &mut Vec<HeldValue>, rows: Vec<HeldValue>| {
                merged.iter_mut().zip(rows).for_each(|(total, row)| total.aggregate.merge(&row.aggregate));
            };
            set.collect_merged_rows(new_sink(), query, merge, |rows, _| rows).await
        })
        .await
    }

    /// Returns the increase of counters per bin. A group has the sum of the increases and the mean coverage.
    pub async fn query_increases<S: RowSink<Increase>>(
        &self,
        request: &BinsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, Some(SeriesKind::Stream)).await?;
            let boundaries = &set.resolve_row_bins(&request.binning, range).await?;
            let query =
                |reader: SeriesReader<Point>| async move { reader.read_increases(boundaries, now).await };
            let merge = |merged: &mut Vec<Increase>, bins: Vec<Increase>| {
                for (total, bin) in merged.iter_mut().zip(bins) {
                    total.increase =
                        total.increase.into_iter().chain(bin.increase).reduce(|left, right| left + right);
                    total.coverage += bin.coverage;
                }
            };
            let to_rows = |bins: Vec<Increase>, series_count| {
                bins.into_iter()
                    .map(|bin| Increase { coverage: bin.coverage / series_count as f64, ..bin })
                    .collect()
            };
            set.collect_merged_rows(new_sink(), query, merge, to_rows).await
        })
        .await
    }

    /// Returns one row per series or group that counts the bins and samples outside the thresholds.
    pub async fn query_anomalies<S: RowSink<AnomalySummary>>(
        &self,
        request: &AnomaliesRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        let thresholds = request.thresholds;
        retry_stale_reads(|| async {
            let set = SeriesSet::select(self, &request.series, Some(SeriesKind::Stream)).await?;
            let boundaries = set.resolve_bins(&request.binning, range, MAX_BINS, 0).await?;
            SelectedSeries::validate_same_unit(set.members.iter())?;
            let query = |reader: SeriesReader<Point>| {
                let boundaries = boundaries.clone();
                self.spawn_task(async move { reader.count_anomalies(&boundaries, thresholds, now).await })
            };
            let to_rows = |total: Anomalies, series_count| {
                let coverage = total.covered_ms as f64 / range.duration().max(1) as f64 / series_count as f64;
                vec![AnomalySummary {
                    bin_count: total.bin_count,
                    sample_count: total.sample_count,
                    coverage,
                }]
            };
            set.collect_merged_rows(new_sink(), query, Anomalies::merge, to_rows).await
        })
        .await
    }

    /// Returns each interval in which a series was outside the thresholds or had no data. Nothing is merged.
    pub async fn query_excursions<S: RowSink<Excursion>>(
        &self,
        request: &ExcursionsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        let thresholds = request.thresholds;
        retry_stale_reads(|| async {
            let set = SeriesSet::select(self, &request.series, Some(SeriesKind::Stream)).await?;
            SelectedSeries::validate_same_unit(set.members.iter())?;
            let query = |reader: SeriesReader<Point>| {
                self.spawn_task(async move { reader.read_excursions(range, thresholds, now).await })
            };
            set.collect_rows(new_sink(), query).await
        })
        .await
    }

    /// Returns the events that overlap the range, which defaults to all time. Nothing is merged.
    pub async fn query_events<S: RowSink<Event>>(
        &self,
        request: &EventsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_unbounded()?;
        retry_stale_reads(|| async {
            let set = SeriesSet::select(self, &request.series, Some(SeriesKind::Event)).await?;
            let mut sink = new_sink();
            if let [series] = &set.members[..]
                && sink.accepts_pages()
                && !set.is_grouped()
            {
                let query_pages = |reader: SeriesReader<Event>| async move {
                    let backpressure = sink.get_backpressure();
                    let add_page = |events: &[Event]| {
                        sink.add_rows(
                            RowSource::Series { series, group: None, damage: &[] },
                            events.to_vec(),
                        );
                        Ok(())
                    };
                    reader.visit_events_with_backpressure(range, now, backpressure, add_page).await?;
                    Ok(sink)
                };
                return self.query_series(series.metadata.clone(), query_pages).await;
            }
            let query = |reader: SeriesReader<Event>| async move { reader.read_events(range, now).await };
            set.collect_rows(sink, query).await
        })
        .await
    }

    /// Returns the number and the duration of events per bin.
    pub async fn query_event_bins<S: RowSink<EventBin>>(
        &self,
        request: &BinsRequest,
        new_sink: impl Fn() -> S,
    ) -> Result<S, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DEFAULT_RANGE_DURATION)?;
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, Some(SeriesKind::Event)).await?;
            let boundaries = &set.resolve_row_bins(&request.binning, range).await?;
            let query =
                |reader: SeriesReader<Event>| async move { reader.read_event_bins(boundaries, now).await };
            let merge = |merged: &mut Vec<EventBin>, bins: Vec<EventBin>| {
                merged.iter_mut().zip(&bins).for_each(|(total, bin)| total.merge(bin));
            };
            set.collect_merged_rows(new_sink(), query, merge, |bins, _| bins).await
        })
        .await
    }
}

/// Returns the latest value of each member of `set`, in the same order.
async fn read_latest_values(set: &SeriesSet<'_>, now: Timestamp) -> Result<Vec<LatestValue>, QueryError> {
    let mut values = vec![LatestValue::default(); set.members.len()];
    let mut store_value = |index: usize, latest| {
        // An earlier value would pass for the latest.
        values[index] = if set.find_damage(index).is_some() { LatestValue::default() } else { latest };
        Ok(())
    };
    let query_stream = |reader: SeriesReader<Point>| async move { Ok(reader.read_latest(now).await?) };
    set.for_each_member(query_stream, &mut store_value).await?;
    let query_events = |reader: SeriesReader<Event>| async move { reader.read_latest(now).await };
    set.for_each_member(query_events, &mut store_value).await?;
    Ok(values)
}

fn aggregate_values(values: impl IntoIterator<Item = f64>) -> Aggregate {
    let mut aggregate = Aggregate::EMPTY;
    values.into_iter().for_each(|value| aggregate.add_sample(value));
    aggregate
}
