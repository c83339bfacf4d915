//! Tests of reading views from SQLite storage, with a simulated clock.

use tempfile::TempDir;
use tidemill_core::{
    DAY, HOUR, MINUTE, PackedColumns, Point, SECOND, SeriesNameRef, SeriesPattern, TimeRange, Timestamp,
};
use tidemill_policy::ViewKind;
use tidemill_query::{QueryEngine, Selector, TimeBounds};
use tidemill_runtime::Clock;
use tidemill_storage::{InvalidatedRange, SourceBatch, Storage, from_bson_time};

use crate::{
    error::ViewError,
    reader::{DocumentCursor, DocumentsRequest, FleetRequest, RecommendationRequest, ViewReader},
    refresh::confirmation::{ConfirmationPlan, plan_confirmation},
};

/// 2024-10-04T00:00:00Z.
const START: Timestamp = Timestamp::from_millis(20_000 * DAY);
const NOW: Timestamp = START.saturating_add(DAY);

/// The fleet group of the default policy.
const GROUP: &str = "hotel/*/temperature";

/// Stores the values 1, 1, 2 and 2 at intervals of 30 s in each of three series, of which two are in `GROUP`.
async fn create_reader() -> (ViewReader, TempDir) {
    let directory = TempDir::new().unwrap();
    let clock = Clock::simulated(NOW);
    let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
    let to_point = |(index, value): (i64, f64)| Point::sample(START + index * 30 * SECOND, value, 30_000);
    let points: Vec<_> = (0..).zip([1.0, 1.0, 2.0, 2.0]).filter_map(to_point).collect();
    let mut columns = PackedColumns::with_batch_capacity(0);
    for series in ["hotel/1/temperature", "hotel/2/temperature", "lab/1/level"] {
        columns.push(SeriesNameRef::new(series).unwrap(), "°C", None, &points);
    }
    let batch = SourceBatch { source: "test", accepted_at: NOW - HOUR, columns: &columns };
    storage.appender().append(&[batch]).await.unwrap();
    (ViewReader::new(QueryEngine::new(storage.reader(), clock)), directory)
}

fn select_pattern(pattern: &str) -> Selector {
    Selector::Matching(vec![SeriesPattern::new(pattern)], Vec::new())
}

async fn list_document_keys(
    reader: &ViewReader,
    view: ViewKind,
    pattern: &str,
) -> Result<Vec<String>, ViewError> {
    let request = DocumentsRequest { view, selector: select_pattern(pattern), bounds: TimeBounds::default() };
    let consume = |mut cursor: DocumentCursor| async move {
        let mut keys = Vec::new();
        while let Some(documents) = cursor.next_batch().await? {
            keys.extend(documents.iter().map(|document| document.get_str("_id").unwrap().to_owned()));
        }
        Ok(keys)
    };
    reader.query_documents(&request, consume).await
}

#[tokio::test]
async fn each_view_has_one_document_per_window_with_samples() {
    let (reader, _directory) = create_reader().await;
    for (view, pattern, expected) in [
        (ViewKind::Hours, "lab", &["lab/1/level#2024-10-04T00:00:00Z"][..]),
        (ViewKind::Bins, "lab", &["lab/1/level#2024-10-04T00:00:00Z", "lab/1/level#2024-10-04T00:01:00Z"]),
        (ViewKind::Changes, "lab", &["lab/1/level#2024-10-04T00:00:00.000Z"]),
        (
            ViewKind::Fleet,
            "hotel/1",
            &["hotel/*/temperature#2024-10-04T00:00:00Z", "hotel/*/temperature#2024-10-04T00:01:00Z"],
        ),
    ] {
        assert_eq!(list_document_keys(&reader, view, pattern).await.unwrap(), expected);
    }
    let error = list_document_keys(&reader, ViewKind::Fleet, "lab").await.unwrap_err();
    assert!(matches!(error, ViewError::NoFleetGroup), "{error}");
}

#[tokio::test]
async fn a_fleet_document_is_built_from_samples_if_it_is_not_materialized() {
    let (reader, _directory) = create_reader().await;
    assert_eq!(Vec::from_iter(reader.list_fleet_groups(&select_pattern("*")).await.unwrap()), [GROUP]);

    let request = FleetRequest { group: GROUP.to_owned(), time: Some(START + 90 * SECOND), page: None };
    let document = reader.get_fleet_document(&request).await.unwrap();
    assert_eq!(from_bson_time(document.get_datetime("start").unwrap()), START + MINUTE);
    assert_eq!(document.get_i32("member_count").unwrap(), 2);
    assert_eq!(document.get_array("members").unwrap().get_document(0).unwrap().get_f64("mean").unwrap(), 2.0);

    let error =
        reader.get_fleet_document(&FleetRequest { page: Some(2), ..request.clone() }).await.unwrap_err();
    assert!(matches!(error, ViewError::DocumentNotFound(_)), "{error}");
    let error =
        reader.get_fleet_document(&FleetRequest { group: "lab".to_owned(), ..request }).await.unwrap_err();
    assert!(matches!(error, ViewError::GroupNotFound(_)), "{error}");
}

#[tokio::test]
async fn the_recommended_candidate_is_one_of_the_listed_candidates() {
    let (reader, _directory) = create_reader().await;
    let request = RecommendationRequest { selector: select_pattern("lab"), bounds: TimeBounds::default() };
    let [recommendation] = &reader.recommend_views(&request).await.unwrap()[..] else {
        panic!("expected one recommendation");
    };
    assert_eq!((recommendation.from, recommendation.to), (START, START + 90 * SECOND));
    assert_eq!(recommendation.median_run_ms, Some(MINUTE));
    assert!(
        recommendation
            .candidates
            .iter()
            .any(|candidate| candidate.name == recommendation.recommended_candidate)
    );
}

/// Returns an engine at `NOW` whose store has `points` in `lab/1/level`.
async fn create_engine(points: &[Point]) -> (QueryEngine, TempDir) {
    let directory = TempDir::new().unwrap();
    let clock = Clock::simulated(NOW);
    let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
    let mut columns = PackedColumns::with_batch_capacity(0);
    columns.push(SeriesNameRef::new("lab/1/level").unwrap(), "", None, points);
    let batch = SourceBatch { source: "test", accepted_at: NOW - HOUR, columns: &columns };
    storage.appender().append(&[batch]).await.unwrap();
    (QueryEngine::new(storage.reader(), clock), directory)
}

#[tokio::test]
async fn recommendation_uses_the_last_samples_whatever_gap_markers_follow() {
    let last_time = START - 30 * DAY;
    let samples = (-20 * 24..=0).filter_map(|hour| Point::sample(last_time + hour * HOUR, hour as f64, 0));
    let markers = (0..10).map(|index| Point::gap(START + index * MINUTE));
    let (engine, _directory) = create_engine(&Vec::from_iter(samples.chain(markers))).await;
    let request = RecommendationRequest { selector: select_pattern("lab"), bounds: TimeBounds::default() };
    let recommendations = ViewReader::new(engine).recommend_views(&request).await.unwrap();
    assert_eq!((recommendations[0].from, recommendations[0].to), (last_time - 14 * DAY, last_time));
}

#[tokio::test]
async fn refresh_covers_the_time_that_a_sample_confirms_and_waits_for_the_next_confirmation() {
    let to_point = |offset: i64| Point::sample(START + offset, 1.0, 26 * HOUR as u32).unwrap();
    let (engine, _directory) = create_engine(&[0, 10 * MINUTE, 10 * HOUR].map(to_point)).await;
    let reader = engine.open_series(&"lab/1/level".parse().unwrap()).await.unwrap();
    let create_range = |from: i64, to: i64| TimeRange { from: START + from, to: START + to };
    let plan_range = async |range| {
        let invalidated = InvalidatedRange::new("lab/1/level", ViewKind::Changes, range);
        plan_confirmation(&reader, &invalidated, NOW).await.unwrap()
    };
    let confirmed_range = create_range(40 * MINUTE, 10 * HOUR);
    let expiry = 10 * HOUR + 30 * MINUTE;
    let check = (NOW + 5 * MINUTE, create_range(expiry, expiry + 1));
    let plan = plan_range(create_range(10 * HOUR, 10 * HOUR + 1)).await;
    assert_eq!(
        plan,
        ConfirmationPlan { follow_ups: vec![(NOW, confirmed_range), check], is_unchanged: false }
    );
    assert_eq!(plan_range(confirmed_range).await, ConfirmationPlan::default());
    assert_eq!(plan_range(check.1).await, ConfirmationPlan { follow_ups: vec![check], is_unchanged: true });
}
