//! The engine's queries for correlation and weekly activity. Both accept stream and event series.

use jiff::tz::TimeZone;
use tidemill_core::{
    DAY, DurationMs, Event, HOUR, Point, SeriesKind, SeriesName, Timestamp,
    analytics::{BinMean, WeeklyProfile, compute_correlation},
    bins::Aggregate,
    boundaries::{BinBoundaries, MAX_BINS, Step},
    event_bins::EventBin,
};
use tidemill_runtime::run_blocking;

use crate::{
    engine::{BIN_BYTES, QueryEngine},
    error::{QueryError, retry_stale_reads},
    reader::SeriesReader,
    request::{ActivityRequest, Binning, BinsRequest},
    selection::SelectedSeries,
    series_set::SeriesSet,
};

/// The cost of a correlation query is quadratic in the number of series.
const MAX_CORRELATED_SERIES: usize = 50;

#[derive(Debug, Clone, PartialEq)]
pub struct Correlation {
    pub left: SeriesName,
    pub right: SeriesName,
    /// Pearson's r. `None` if either series is constant in the common bins.
    pub coefficient: Option<f64>,
    /// The number of bins in which both series have data.
    pub bin_count: usize,
}

/// One hour of the week.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ActivityCell {
    /// From 1 for Monday to 7 for Sunday.
    pub weekday: i64,
    pub hour: i64,
    /// The time-weighted mean, or for event series the fraction of time in events. `None` without data.
    pub value: Option<f64>,
    pub covered_ms: DurationMs,
}

impl QueryEngine {
    /// Returns the correlation of every ordered pair of series. The range defaults to the last day.
    pub async fn query_correlation(&self, request: &BinsRequest) -> Result<Vec<Correlation>, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, DAY)?;
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, None).await?;
            let boundaries = set.resolve_row_bins(&request.binning, range).await?;
            let count = set.members.len();
            if count > MAX_CORRELATED_SERIES {
                return Err(QueryError::TooManySeries { count, limit: MAX_CORRELATED_SERIES });
            }
            if set.is_grouped() {
                return Err(QueryError::GroupingNotSupported { query: "correlation" });
            }
            self.reservation().add_retained_memory(count * set.bins_per_series * size_of::<BinMean>())?;
            let mut means_by_series = vec![Vec::new(); count];
            read_bin_means(&set, &boundaries, now, |index, means| means_by_series[index] = means).await?;
            let members = set.members;
            Ok(run_blocking(move || correlate_all_pairs(&members, &means_by_series)).await)
        })
        .await
    }

    /// Returns the 168 hours of the week, merged over all series. The range defaults to the last 28 days.
    pub async fn query_activity(&self, request: &ActivityRequest) -> Result<Vec<ActivityCell>, QueryError> {
        let now = self.now();
        let range = request.bounds.resolve_recent(now, 28 * DAY)?;
        let time_zone = &request.time_zone.clone().unwrap_or(TimeZone::UTC);
        retry_stale_reads(|| async {
            let mut set = SeriesSet::select(self, &request.series, None).await?;
            SelectedSeries::validate_same_unit(set.members.iter())?;
            validate_same_kind(&set.members)?;
            if set.is_grouped() {
                return Err(QueryError::GroupingNotSupported { query: "activity" });
            }
            let hours = Binning {
                step: Some(Step::Fixed(HOUR)),
                max_points: None,
                time_zone: Some(time_zone.clone()),
            };
            let boundaries = set.resolve_bins(&hours, range, MAX_BINS, 2 * BIN_BYTES).await?;
            set.bins_per_series = boundaries.starts().len();
            let mut profile = WeeklyProfile::from_bins(&[], &[], time_zone);
            let merge_means = |_, means: Vec<BinMean>| {
                profile.merge(&WeeklyProfile::from_bins(boundaries.starts(), &means, time_zone));
            };
            read_bin_means(&set, &boundaries, now, merge_means).await?;
            let to_cell = |(weekday, hour, BinMean { value, covered_ms })| ActivityCell {
                weekday,
                hour,
                value: (covered_ms > 0).then_some(value),
                covered_ms,
            };
            Ok(profile.iter().map(to_cell).collect())
        })
        .await
    }
}

fn validate_same_kind(members: &[SelectedSeries]) -> Result<(), QueryError> {
    let find_first =
        |kind| members.iter().map(|series| &series.metadata).find(|metadata| metadata.kind == kind);
    match (find_first(SeriesKind::Stream), find_first(SeriesKind::Event)) {
        (Some(stream), Some(event)) => {
            Err(QueryError::MixedKinds { stream: stream.name.clone(), event: event.name.clone() })
        }
        _ => Ok(()),
    }
}

/// Passes the index of each member of `set` and its mean per bin to `on_means`.
async fn read_bin_means(
    set: &SeriesSet<'_>,
    boundaries: &BinBoundaries,
    now: Timestamp,
    mut on_means: impl FnMut(usize, Vec<BinMean>),
) -> Result<(), QueryError> {
    let mut on_result = |index, means| {
        on_means(index, means);
        Ok(())
    };
    let query_stream = |reader: SeriesReader<Point>| async move {
        let aggregates = reader.read_bins(boundaries, now).await?.into_aggregates();
        let to_mean = |aggregate: &Aggregate| BinMean {
            value: aggregate.time_mean().unwrap_or_default(),
            covered_ms: aggregate.covered_ms(),
        };
        Ok(aggregates.iter().map(to_mean).collect())
    };
    set.for_each_member(query_stream, &mut on_result).await?;
    let query_events = |reader: SeriesReader<Event>| async move {
        let bins = reader.read_event_bins(boundaries, now).await?;
        let to_mean = |bin: &EventBin| BinMean {
            value: bin.active_fraction().unwrap_or_default(),
            covered_ms: bin.covered_ms,
        };
        Ok(bins.iter().map(to_mean).collect())
    };
    set.for_each_member(query_events, &mut on_result).await
}

fn correlate_all_pairs(members: &[SelectedSeries], means_by_series: &[Vec<BinMean>]) -> Vec<Correlation> {
    let mut correlations = Vec::new();
    for (left, left_means) in members.iter().zip(means_by_series) {
        for (right, right_means) in members.iter().zip(means_by_series) {
            let (coefficient, bin_count) = compute_correlation(left_means, right_means);
            correlations.push(Correlation {
                left: left.metadata.name.clone(),
                right: right.metadata.name.clone(),
                coefficient,
                bin_count,
            });
        }
    }
    correlations
}
