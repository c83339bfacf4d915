//! Computes a report from the selected series.

use jiff::tz::TimeZone;
use tidemill_core::{
    DurationMs, Event, ONLINE_METRIC, Point, SeriesKind, TimeRange, Timestamp,
    boundaries::BinBoundaries,
    gaps::join_overlapping_ranges,
    thresholds::{Excursion, ExcursionKind, Thresholds},
};
use tidemill_query::{QueryEngine, QueryError, SelectedSeries, Selector, SeriesReader, retry_stale_reads};

use crate::{
    interval_limit::IntervalLimit,
    report::{ComplianceStatus, IntervalKind, Report, ReportInterval, SeriesReport},
};

/// An `online` series is 1 or 0, so an excursion below this threshold means that the device was offline.
const ONLINE_THRESHOLDS: Thresholds = Thresholds { below: 0.5, ..Thresholds::UNBOUNDED };

#[derive(Debug, Clone)]
pub struct ReportRequest {
    pub title: String,
    pub selector: Selector,
    pub thresholds: Thresholds,
    pub range: TimeRange,
    pub time_zone: TimeZone,
    /// A gap up to this duration is listed, but does not change the compliance status, unless it overlaps a
    /// deleted or lost range.
    pub tolerance: DurationMs,
}

impl Report {
    pub async fn generate(engine: &QueryEngine, request: &ReportRequest) -> Result<Report, QueryError> {
        let now = engine.now();
        let range = TimeRange { to: request.range.to.min(now).max(request.range.from), ..request.range };
        let series = retry_stale_reads(|| evaluate_selection(engine, request, range, now)).await?;
        let Thresholds { below, above } = request.thresholds;
        Ok(Report {
            title: request.title.clone(),
            from: range.from,
            to: range.to,
            generated_at: now,
            below: below.is_finite().then_some(below),
            above: above.is_finite().then_some(above),
            tolerance: request.tolerance,
            series,
            time_zone: request.time_zone.clone(),
        })
    }
}

async fn evaluate_selection(
    engine: &QueryEngine,
    request: &ReportRequest,
    range: TimeRange,
    now: Timestamp,
) -> Result<Vec<SeriesReport>, QueryError> {
    let mut selected = engine.select_series(&request.selector, None).await?;
    // An `online` series is listed only if it is named, because its device's other series show the same gaps.
    selected.retain(|series| {
        series.metadata.name.metric() != ONLINE_METRIC || matches!(request.selector, Selector::Exact(_))
    });
    let filter_by_kind = |kind| selected.iter().filter(move |series| series.metadata.kind == kind);
    if request.thresholds != Thresholds::UNBOUNDED {
        SelectedSeries::validate_same_unit(filter_by_kind(SeriesKind::Stream))?;
    }

    let (engine, damage_log) = engine.tolerate_damage();
    let mut reports = Vec::new();
    let limit = &IntervalLimit::new(selected.len(), engine.reservation().clone());
    let mut add_report = |_, mut report: SeriesReport| {
        let damage = report.series.parse().ok().and_then(|name| damage_log.summarize_series(&name));
        report.error = damage.map(|damage| damage.to_string());
        reports.push(report);
        Ok(())
    };
    let [stream_series, event_series] =
        SeriesKind::ALL.map(|kind| Vec::from_iter(filter_by_kind(kind).map(|series| &series.metadata)));
    let query_stream = |reader| evaluate_stream(reader, request, range, now, limit);
    engine.for_each_series(&stream_series, query_stream, &mut add_report).await?;
    let query_events = |reader| evaluate_events(reader, range, now, limit);
    engine.for_each_series(&event_series, query_events, &mut add_report).await?;
    limit.finish(&mut reports);
    reports.sort_by_key(|report| (report.status.is_none(), report.status));
    Ok(reports)
}

async fn evaluate_stream(
    reader: SeriesReader<Point>,
    request: &ReportRequest,
    range: TimeRange,
    now: Timestamp,
    limit: &IntervalLimit,
) -> Result<SeriesReport, QueryError> {
    let aggregate = reader.read_bins(&BinBoundaries::single_bin(range), now).await?.into_aggregates()[0];
    let excursions = reader.read_excursions(range, request.thresholds, now).await?;
    let deleted_ranges = reader.series.mutations.list_gaps();
    let has_untolerated_gap = excursions.iter().any(|excursion| {
        excursion.kind == ExcursionKind::NoData
            && !is_gap_tolerated(excursion.range, request.tolerance, &deleted_ranges)
    });
    // However short a lost range is, its readings may have been outside the thresholds.
    let has_loss =
        reader.snapshot().list_incomplete_ranges().iter().any(|lost| lost.intersect(range).is_some());
    let status = if !request.thresholds.contains_aggregate(&aggregate) {
        ComplianceStatus::Outside
    } else if has_untolerated_gap || has_loss || aggregate.covered_ms() == 0 {
        ComplianceStatus::Unknown
    } else {
        ComplianceStatus::Within
    };
    let (held_min, held_max) = aggregate.held_extremes().unzip();
    let mut report = SeriesReport {
        series: reader.series.name.to_string(),
        unit: reader.series.unit.clone(),
        status: Some(status),
        coverage: aggregate.coverage(range.duration()),
        min: aggregate.min().into_iter().chain(held_min).reduce(f64::min),
        time_mean: aggregate.time_mean(),
        max: aggregate.max().into_iter().chain(held_max).reduce(f64::max),
        duration: excursions
            .iter()
            .filter(|excursion| excursion.kind != ExcursionKind::NoData)
            .map(|excursion| excursion.range.duration())
            .sum(),
        ..SeriesReport::default()
    };
    let to_interval = |excursion: &Excursion| ReportInterval {
        kind: IntervalKind::Excursion(excursion.kind),
        start: excursion.range.from,
        end: excursion.range.to,
        peak: excursion.peak,
    };
    limit.add_intervals(&mut report, excursions.iter().map(to_interval))?;
    Ok(report)
}

/// `tolerance` does not apply to a `gap` that overlaps one of `deleted_ranges`, because the deleted readings may
/// have been outside the thresholds.
pub(crate) fn is_gap_tolerated(gap: TimeRange, tolerance: DurationMs, deleted_ranges: &[TimeRange]) -> bool {
    gap.duration() <= tolerance && deleted_ranges.iter().all(|deleted| deleted.intersect(gap).is_none())
}

async fn evaluate_events(
    reader: SeriesReader<Event>,
    range: TimeRange,
    now: Timestamp,
    limit: &IntervalLimit,
) -> Result<SeriesReport, QueryError> {
    let total = reader.read_event_bins(&BinBoundaries::single_bin(range), now).await?[0];
    let to_interval = |event: &Event| ReportInterval {
        kind: IntervalKind::Event(event.state),
        start: event.start,
        end: event.time_range(now).to,
        peak: None,
    };
    let mut report = SeriesReport {
        series: reader.series.name.to_string(),
        coverage: total.covered_ms as f64 / range.duration().max(1) as f64,
        duration: total.duration,
        ..SeriesReport::default()
    };
    reader
        .visit_events(range, now, |events| limit.add_intervals(&mut report, events.iter().map(to_interval)))
        .await?;
    let mut gaps = reader.read_gaps(range, now).await?;
    if let Some(online_reader) = reader.open_online_series().await? {
        let outages = online_reader.read_excursions(range, ONLINE_THRESHOLDS, now).await?;
        gaps.extend(outages.iter().map(|outage| outage.range));
        join_overlapping_ranges(&mut gaps);
    }
    let to_gap_interval = |gap: &TimeRange| ReportInterval {
        kind: IntervalKind::Excursion(ExcursionKind::NoData),
        start: gap.from,
        end: gap.to,
        peak: None,
    };
    // The gaps have a share of their own, so that the events cannot displace those among them.
    let mut gap_report = SeriesReport::default();
    limit.add_intervals(&mut gap_report, gaps.iter().map(to_gap_interval))?;
    report.omitted_count += gap_report.omitted_count;
    report.intervals.append(&mut gap_report.intervals);
    report.intervals.sort_by_key(|interval| interval.start);
    Ok(report)
}
