//! Tests of the engine against SQLite storage, with a simulated clock.

use std::cell::Cell;

use tempfile::TempDir;
use tidemill_core::{
    DAY, Event, EventState, HOUR, Labels, MINUTE, PackedColumns, Point, Record, SECOND, SeriesName,
    SeriesNameRef, SeriesPattern, TimeRange, Timestamp,
    boundaries::{BinningError, Step},
    thresholds::{ExcursionKind, Thresholds},
};
use tidemill_runtime::Clock;
use tidemill_storage::{SourceBatch, Storage};

use crate::{
    engine::QueryEngine,
    error::QueryError,
    reader::{SampleCursor, SeriesReader},
    request::{
        ActivityRequest, AnomaliesRequest, Binning, BinsRequest, EventsRequest, ExcursionsRequest,
        SamplesRequest, SeriesRequest, TimeBounds,
    },
    selection::Selector,
};

/// The time of the first sample, one day before the clock's time.
const START: Timestamp = Timestamp::from_millis(20_000 * DAY);
const NOW: Timestamp = START.saturating_add(DAY);
const HOLD_TIMEOUT: u32 = 30_000;
const TWO_MINUTES: TimeRange = TimeRange { from: START, to: START.saturating_add(2 * MINUTE) };

struct Fixture {
    storage: Storage,
    engine: QueryEngine,
    _directory: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(NOW);
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        let engine = QueryEngine::new(storage.reader(), clock);
        Fixture { storage, engine, _directory: directory }
    }

    /// Three temperature series with a sample every 30 s: two on floor 1, and one without a floor.
    async fn with_temperatures() -> Fixture {
        let fixture = Fixture::new();
        fixture.append_values("hotel/a/t", "°C", Some("1"), &[1.0, 3.0, 5.0, 7.0]).await;
        fixture.append_values("hotel/b/t", "°C", Some("1"), &[10.0, 30.0]).await;
        fixture.append_values("hotel/c/t", "°C", None, &[100.0]).await;
        fixture
    }

    async fn append_records<R: Record>(&self, series: &str, unit: &str, floor: Option<&str>, records: &[R]) {
        let labels = floor.map(|floor| Labels::from([("floor".to_owned(), floor.to_owned())]));
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.push(SeriesNameRef::new(series).unwrap(), unit, labels.as_ref(), records);
        let batch = SourceBatch { source: "test", accepted_at: NOW - HOUR, columns: &columns };
        assert_eq!(self.storage.appender().append(&[batch]).await.unwrap().record_count, records.len());
    }

    async fn append_values(&self, series: &str, unit: &str, floor: Option<&str>, values: &[f64]) {
        let to_point =
            |(index, value): (i64, &f64)| Point::sample(START + index * 30 * SECOND, *value, HOLD_TIMEOUT);
        let points: Vec<_> = (0..).zip(values).filter_map(to_point).collect();
        self.append_records(series, unit, floor, &points).await;
    }

    async fn append_event(&self, series: &str, start: Timestamp, end: Timestamp) {
        let event = Event { start, end, state: EventState::Closed, hold_timeout: 0, revision: 0 };
        self.append_records(series, "", None, &[event]).await;
    }

    async fn compact_streams(&self) {
        let compactor = self.storage.block_compactor();
        for (partition, _) in compactor.list_partitions().await.unwrap() {
            compactor.compact_until_empty(&partition).await.unwrap();
        }
    }

    async fn delete_range(&self, series: &str, range: TimeRange) {
        self.storage.mutator().delete_ranges(&[(parse_name(series), range)].into()).await.unwrap();
    }

    async fn query_bins_error(&self, request: BinsRequest) -> QueryError {
        self.engine.query_bins(&request, Vec::new).await.unwrap_err()
    }
}

fn parse_name(text: &str) -> SeriesName {
    text.parse().unwrap()
}

fn select_exact(name: &str) -> SeriesRequest {
    Selector::Exact(parse_name(name)).into()
}

fn select_pattern(pattern: &str, group_by: Option<&str>) -> SeriesRequest {
    let selector = Selector::Matching(vec![SeriesPattern::new(pattern)], Vec::new());
    SeriesRequest { selector, group_by: group_by.map(str::to_owned) }
}

fn create_bins_request(series: SeriesRequest) -> BinsRequest {
    BinsRequest { series, bounds: TWO_MINUTES.into(), binning: Binning::default() }
}

async fn collect_values(cursor: &mut SampleCursor) -> Result<Vec<f64>, QueryError> {
    let mut values = Vec::new();
    while let Some(samples) = cursor.next_samples().await? {
        values.extend(samples.into_iter().map(|(_, value)| value));
    }
    Ok(values)
}

#[tokio::test]
async fn bins_are_the_same_before_and_after_compaction() {
    let fixture = Fixture::with_temperatures().await;
    let request = create_bins_request(select_exact("hotel/a/t"));
    for _ in 0..2 {
        let result = fixture.engine.query_bins(&request, Vec::new).await.unwrap();
        let bins: Vec<_> =
            result[0].rows.iter().map(|bin| (bin.start, bin.aggregate.mean(), bin.coverage)).collect();
        assert_eq!(bins, [(START, Some(2.0), 1.0), (START + MINUTE, Some(6.0), 1.0)]);
        fixture.compact_streams().await;
    }
}

#[tokio::test]
async fn bins_default_to_the_minutes_of_the_last_hour() {
    let fixture = Fixture::with_temperatures().await;
    let request =
        BinsRequest { bounds: TimeBounds::default(), ..create_bins_request(select_exact("hotel/a/t")) };
    let result = fixture.engine.with_evaluation_time(NOW).query_bins(&request, Vec::new).await.unwrap();
    assert_eq!(result[0].rows.len(), 60);
    assert_eq!(result[0].rows[0].start, NOW - HOUR);
}

#[tokio::test]
async fn groups_merge_series_by_label_and_unlabeled_series_form_their_own_group() {
    let fixture = Fixture::with_temperatures().await;
    let request = create_bins_request(select_pattern("hotel", Some("floor")));
    let result = fixture.engine.query_bins(&request, Vec::new).await.unwrap();
    let groups: Vec<_> = result
        .iter()
        .map(|set| (set.group.as_deref(), set.member_count, set.rows[0].aggregate.mean()))
        .collect();
    assert_eq!(groups, [(None, 1, Some(100.0)), (Some("1"), 2, Some(11.0))]);
    assert_eq!(result[1].rows[1].coverage, 0.5);
}

#[tokio::test]
async fn label_filters_with_the_same_name_are_alternatives() {
    let fixture = Fixture::with_temperatures().await;
    fixture.append_values("hotel/d/t", "°C", Some("2"), &[0.0]).await;
    for (values, expected_count) in [(&["1"][..], 2), (&["1", "2"], 3), (&["*"], 3), (&["3"], 0)] {
        let filters = values.iter().map(|value| ("floor".to_owned(), (*value).to_owned())).collect();
        let selector = Selector::Matching(vec![SeriesPattern::default()], filters);
        let selected = fixture.engine.select_series(&selector, None).await.unwrap();
        assert_eq!(selected.len(), expected_count, "{values:?}");
    }
}

#[tokio::test]
async fn latest_values_of_a_group_exclude_values_that_no_longer_hold() {
    let fixture = Fixture::with_temperatures().await;
    let engine = fixture.engine.with_evaluation_time(START + 45 * SECOND);
    let result = engine.query_latest_by_group(&select_pattern("hotel", Some("*")), Vec::new).await.unwrap();
    assert_eq!(result[0].member_count, 3);
    assert_eq!((result[0].rows[0].count, result[0].rows[0].max()), (2, Some(30.0)));
}

#[tokio::test]
async fn anomalies_are_merged_per_group_and_excursions_are_listed_per_series() {
    let fixture = Fixture::with_temperatures().await;
    let series = select_pattern("hotel", Some("floor"));
    let bounds = TWO_MINUTES.into();
    let thresholds = Thresholds::new(None, Some(6.0)).unwrap();

    let request =
        AnomaliesRequest { series: series.clone(), bounds, binning: Binning::default(), thresholds };
    let summary = fixture.engine.query_anomalies(&request, Vec::new).await.unwrap()[1].rows[0];
    assert_eq!((summary.bin_count, summary.sample_count, summary.coverage), (2, Some(3), 0.75));

    let request = ExcursionsRequest { series, bounds, thresholds };
    let result = fixture.engine.query_excursions(&request, Vec::new).await.unwrap();
    assert_eq!(result[1].series, Some(parse_name("hotel/b/t")));
    assert_eq!(result[1].group.as_deref(), Some("1"));
    let kinds: Vec<_> = result[1].rows.iter().map(|excursion| excursion.kind).collect();
    assert_eq!(kinds, [ExcursionKind::Above, ExcursionKind::NoData]);
}

#[tokio::test]
async fn a_pattern_skips_series_of_the_wrong_kind_and_an_exact_name_rejects_them() {
    let fixture = Fixture::with_temperatures().await;
    fixture.append_event("hotel/a/door", START, START + SECOND).await;
    let request = EventsRequest { series: select_pattern("hotel", None), bounds: TimeBounds::default() };
    let result = fixture.engine.query_events(&request, Vec::new).await.unwrap();
    assert_eq!((result.len(), result[0].rows[0].end), (1, START + SECOND));

    let error = fixture.query_bins_error(create_bins_request(select_exact("hotel/a/door"))).await;
    assert!(matches!(error, QueryError::WrongKind { .. }), "{error}");
}

#[tokio::test]
async fn invalid_requests_fail_with_the_variant_for_their_cause() {
    let fixture = Fixture::with_temperatures().await;
    fixture.append_values("hotel/a/humidity", "%", None, &[40.0]).await;
    let valid_request = create_bins_request(select_exact("hotel/a/t"));
    let with_binning = |step, max_points| BinsRequest {
        binning: Binning { step, max_points, time_zone: None },
        ..valid_request.clone()
    };

    let error = fixture.query_bins_error(create_bins_request(select_exact("hotel/z/t"))).await;
    assert!(matches!(error, QueryError::SeriesNotFound(_)), "{error}");
    let error = fixture.query_bins_error(create_bins_request(select_pattern("hotel", Some("*")))).await;
    assert!(matches!(error, QueryError::MixedUnits { .. }), "{error}");
    let error = fixture.query_bins_error(with_binning(Some(Step::Fixed(SECOND)), Some(10))).await;
    assert!(matches!(error, QueryError::ConflictingBinning), "{error}");
    let error = fixture.query_bins_error(with_binning(None, Some(1))).await;
    assert!(matches!(error, QueryError::TooFewPoints(1)), "{error}");
    let bounds = TimeBounds { from: Some(Timestamp::from_millis(2)), to: Some(Timestamp::from_millis(1)) };
    let error = fixture.query_bins_error(BinsRequest { bounds, ..valid_request }).await;
    assert!(
        matches!(error, QueryError::InvalidRange { from, to } if [from, to] == [2, 1].map(Timestamp::from_millis)),
        "{error}"
    );
}

#[tokio::test]
async fn analytics_reject_groups_mixed_kinds_and_too_many_series() {
    let fixture = Fixture::new();
    for index in 0..51 {
        fixture.append_values(&format!("plant/{index}/level"), "", None, &[1.0]).await;
    }
    fixture.append_event("plant/0/door", START, START + SECOND).await;

    let request = create_bins_request(select_pattern("*/*/level", None));
    let error = fixture.engine.query_correlation(&request).await.unwrap_err();
    assert!(matches!(error, QueryError::TooManySeries { count: 51, limit: 50 }), "{error}");
    let request = create_bins_request(select_pattern("plant/0", Some("*")));
    let error = fixture.engine.query_correlation(&request).await.unwrap_err();
    assert!(matches!(error, QueryError::GroupingNotSupported { .. }), "{error}");
    let request = ActivityRequest {
        series: select_pattern("plant/0", None),
        bounds: TWO_MINUTES.into(),
        time_zone: None,
    };
    let error = fixture.engine.query_activity(&request).await.unwrap_err();
    assert!(matches!(error, QueryError::MixedKinds { .. }), "{error}");
}

#[tokio::test]
async fn the_row_limit_is_divided_among_the_series() {
    let fixture = Fixture::with_temperatures().await;
    let request = BinsRequest {
        series: select_pattern("hotel", None),
        bounds: TimeRange { from: START, to: START + 10 * DAY }.into(),
        binning: Binning { step: Some(Step::Fixed(SECOND)), ..Binning::default() },
    };
    let error = fixture.query_bins_error(request).await;
    let expected = BinningError::TooManyBins { max_bins: 666_666, min_step: Step::Fixed(2 * SECOND) };
    assert!(matches!(&error, QueryError::Binning(actual) if *actual == expected), "{error}");
}

#[tokio::test]
async fn downsampled_ranges_serve_only_bins_of_whole_minutes() {
    let fixture = Fixture::with_temperatures().await;
    fixture.storage.mutator().downsample(&[(parse_name("hotel/a/t"), START + HOUR)].into()).await.unwrap();
    let mut request = create_bins_request(select_exact("hotel/a/t"));

    request.binning.max_points = Some(1000);
    let result = fixture.engine.query_bins(&request, Vec::new).await.unwrap();
    assert_eq!(Vec::from_iter(result[0].rows.iter().map(|bin| bin.aggregate.mean())), [Some(2.0), Some(6.0)]);

    request.binning = Binning { step: Some(Step::Fixed(SECOND)), ..Binning::default() };
    let error = fixture.query_bins_error(request).await;
    assert!(matches!(error, QueryError::Downsampled { before, .. } if before == START + HOUR), "{error}");
}

#[tokio::test]
async fn a_read_is_retried_after_a_concurrent_deletion() {
    let fixture = &Fixture::with_temperatures().await;
    let attempt_count = &Cell::new(0);
    let request = SamplesRequest { series: parse_name("hotel/a/t"), bounds: TimeBounds::default() };
    let consume = |mut cursor: SampleCursor| async move {
        attempt_count.update(|count| count + 1);
        if attempt_count.get() == 1 {
            fixture.delete_range("hotel/a/t", TimeRange { from: START, to: START + MINUTE }).await;
        }
        collect_values(&mut cursor).await
    };
    assert_eq!(fixture.engine.query_samples(&request, consume).await.unwrap(), [5.0, 7.0]);
    assert_eq!(attempt_count.get(), 2);
}

#[tokio::test]
async fn a_read_fails_after_five_invalidated_attempts() {
    let fixture = &Fixture::with_temperatures().await;
    let attempt_count = &Cell::new(0);
    let request = SamplesRequest { series: parse_name("hotel/a/t"), bounds: TimeBounds::default() };
    let consume = |mut cursor: SampleCursor| async move {
        attempt_count.update(|count| count + 1);
        fixture.delete_range("hotel/a/t", TimeRange { from: START, to: START + attempt_count.get() }).await;
        collect_values(&mut cursor).await
    };
    assert!(fixture.engine.query_samples(&request, consume).await.unwrap_err().is_retryable());
    assert_eq!(attempt_count.get(), 5);
}

#[tokio::test]
async fn no_reader_returns_a_result_after_its_series_was_mutated() {
    let fixture = Fixture::with_temperatures().await;
    let name = parse_name("hotel/a/t");
    let opened_reader = fixture.engine.open_series::<Point>(&name).await.unwrap();
    let metadata = (*opened_reader.series).clone();
    let escaped_reader =
        fixture.engine.query_series(metadata, async |reader: SeriesReader<Point>| Ok(reader)).await.unwrap();
    fixture.delete_range("hotel/a/t", TWO_MINUTES).await;
    for reader in [opened_reader, escaped_reader] {
        assert!(reader.read_latest(NOW).await.unwrap_err().is_conflict());
    }
}

#[tokio::test]
async fn a_related_series_is_validated_with_the_series_that_opened_it() {
    let fixture = &Fixture::new();
    fixture.append_event("hotel/a/door", START, START + SECOND).await;
    fixture.append_values("hotel/a/online", "", None, &[1.0]).await;
    let metadata = fixture.engine.catalog().get_series(&parse_name("hotel/a/door")).await.unwrap().unwrap();
    let query = async |reader: SeriesReader<Event>| {
        let latest = reader.read_latest(NOW).await;
        fixture.delete_range("hotel/a/online", TWO_MINUTES).await;
        latest
    };
    assert!(fixture.engine.query_series(metadata, query).await.unwrap_err().is_retryable());
}

#[tokio::test]
async fn event_bins_cover_more_events_than_a_result_may_have_rows() {
    const EVENT_COUNT: i64 = 2_100_000;
    let fixture = Fixture::new();
    for first_index in (0..EVENT_COUNT).step_by(100_000) {
        let create_event = |index: i64| {
            let start = START + index * 10;
            Event { start, end: start + 5, state: EventState::Closed, hold_timeout: 0, revision: 0 }
        };
        let events = Vec::from_iter((first_index..first_index + 100_000).map(create_event));
        fixture.append_records("hotel/a/door", "", None, &events).await;
    }
    let bounds = TimeRange { from: START, to: NOW }.into();
    let binning = Binning { step: Some(Step::Months(1)), ..Binning::default() };
    let request = BinsRequest { series: select_exact("hotel/a/door"), bounds, binning };
    let bins = fixture.engine.query_event_bins(&request, Vec::new).await.unwrap().remove(0).rows;
    assert_eq!((bins.len(), bins[0].count, bins[0].duration), (1, EVENT_COUNT as u64, EVENT_COUNT * 5));
}
