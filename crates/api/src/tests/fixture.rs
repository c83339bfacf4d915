//! A router over a small data set.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderMap, Request, StatusCode},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tidemill_core::{
    Event, EventState, Labels, MINUTE, PackedColumns, Point, Record, SECOND, SeriesNameRef, Timestamp,
};
use tidemill_policy::Policy;
use tidemill_runtime::Clock;
use tidemill_service::Telemetry;
use tidemill_storage::{Rejection, SourceBatch, Storage};
use tower::ServiceExt;

use crate::{
    context::AppState,
    limits::RequestLimits,
    router::build_router,
    status_registry::{StatusMessage, StatusRegistry},
};

/// 2026-03-10T10:00:00Z. The data set covers the next two minutes.
pub const START_TIME: Timestamp = Timestamp::from_millis(1_773_136_800_000);
pub const NOW: Timestamp = START_TIME.saturating_add(3 * MINUTE);

/// The query parameters that select the time range of the data set.
pub const RANGE: &str = "from=-3m&to=-1m";

const HOLD_TIMEOUT_MS: u32 = 300_000;

pub struct TestResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl TestResponse {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub struct Fixture {
    pub router: Router,
    pub storage: Storage,
    pub app: Arc<AppState>,
    pub status_registry: StatusRegistry,
    pub clock: Clock,
    _directory: TempDir,
}

impl Fixture {
    /// Requires paused Tokio time, so that the clock stays at [`NOW`].
    pub async fn new() -> Fixture {
        Fixture::with_limits(RequestLimits::new(Some(512 << 20), None)).await
    }

    pub async fn with_limits(limits: RequestLimits) -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(NOW);
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        let status_registry = StatusRegistry::new(&Telemetry::new(clock.clone()).for_service("api"));
        let app = Arc::new(AppState::new(&storage, status_registry.clone(), limits, clock.clone()));
        let router = build_router(app.clone());
        let fixture = Fixture { router, storage, app, status_registry, clock, _directory: directory };
        fixture.store_data_set().await;
        fixture
    }

    async fn store_data_set(&self) {
        let rule = serde_json::from_value(json!({ "match": "lab/*/temperature", "fleet": true })).unwrap();
        self.storage.mutator().publish_policy(&Policy::new(vec![rule], Vec::new()).unwrap()).await.unwrap();

        let sample = |seconds: i64, value| {
            Point::sample(START_TIME + seconds * SECOND, value, HOLD_TIMEOUT_MS).unwrap()
        };
        let points = [sample(0, 20.0), sample(54, 30.5), Point::gap(START_TIME + 90 * SECOND)];
        self.append_records("lab/a/temperature", "°C", &points).await;
        self.append_records("lab/b/temperature", "°C", &[sample(0, 10.0), sample(60, 12.0)]).await;
        self.append_records(
            "lab/meter/energy",
            "kWh",
            &[sample(0, 100.0), sample(30, 101.0), sample(90, 103.5)],
        )
        .await;
        let event = Event {
            start: START_TIME,
            end: START_TIME + 15 * SECOND,
            state: EventState::Closed,
            hold_timeout: 0,
            revision: 0,
        };
        self.append_records("lab/a/door", "", &[event]).await;

        let rejection = Rejection {
            topic: "lab/c".to_owned(),
            series: String::new(),
            reason: "invalid JSON".to_owned(),
            payload: "=1+1".to_owned(),
            count: 2,
            time: START_TIME,
        };
        self.storage.appender().record_rejections(&[rejection]).await.unwrap();

        let alert = json!({
            "rule": "warm", "subject": "lab/a/temperature", "start": START_TIME, "fired": START_TIME + MINUTE,
            "end": null, "message": "lab/a/temperature has been above 25",
        });
        let states = HashMap::from([(
            "state/warm/lab/a/temperature".to_owned(),
            json!({ "episode": alert, "owed": [] }),
        )]);
        self.storage.alert_state().put_records(&states).await.unwrap();
    }

    /// The series gets the label `floor=1`.
    pub async fn append_records<R: Record>(&self, series: &str, unit: &str, records: &[R]) {
        let labels = Labels::from([("floor".to_owned(), "1".to_owned())]);
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.push(SeriesNameRef::new(series).unwrap(), unit, Some(&labels), records);
        let batch = SourceBatch { source: "lab/edge", accepted_at: NOW - MINUTE, columns: &columns };
        assert_eq!(self.storage.appender().append(&[batch]).await.unwrap().record_count, records.len());
    }

    /// Records a message that is not retained on `tidemill/status/<topic_suffix>`.
    pub fn publish_status(&self, topic_suffix: &str, payload: &str) {
        self.status_registry.record_message(&StatusMessage {
            topic: &format!("tidemill/status/{topic_suffix}"),
            payload: payload.as_bytes(),
            is_retained: false,
            received_at: self.clock.now(),
        });
    }

    pub async fn send_request(&self, method: &str, uri: &str, headers: &[(&str, &str)]) -> TestResponse {
        let builder = Request::builder().method(method).uri(uri);
        let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
        let response = self.router.clone().oneshot(builder.body(Body::empty()).unwrap()).await.unwrap();
        let (parts, body) = response.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap().into();
        TestResponse { status: parts.status, headers: parts.headers, body }
    }

    /// Requests `/api/v1/<query>`, and asserts that it succeeds.
    pub async fn get_ok(&self, query: &str) -> TestResponse {
        let response = self.send_request("GET", &format!("/api/v1/{query}"), &[]).await;
        assert_eq!(response.status, StatusCode::OK, "{query}: {}", response.text());
        response
    }
}

/// Returns queries with short responses, which together cover the formats and row keys of the query routes.
pub fn list_example_queries() -> Vec<String> {
    let one_stream = format!("series=lab/a/temperature&{RANGE}");
    let streams = format!("match=lab/*/temperature&{RANGE}");
    let mut queries: Vec<String> = [
        "series",
        "series?match=lab/a&format=csv",
        "latest",
        "latest?match=lab/*/temperature&group=floor",
        "latest?match=lab/*/temperature&format=prometheus",
        "fleet",
        "fleet?group=lab/*/temperature&at=-3m",
        "alerts",
        "rejects",
        "rejects?format=csv",
    ]
    .map(str::to_owned)
    .into();
    queries.extend(["json", "rows", "csv"].map(|format| format!("samples?{one_stream}&format={format}")));
    queries.extend(["json", "rows", "csv"].map(|format| format!("bins?{one_stream}&format={format}")));
    queries.extend([
        format!("points?{one_stream}"),
        format!("bins?{streams}"),
        format!("bins?{streams}&group=floor"),
        format!("bins?{streams}&group=wing&format=rows"),
        format!("bins?{streams}&group=*&format=csv"),
        format!("grid?{one_stream}"),
        format!("grid?{streams}&group=floor"),
        format!("increase?series=lab/meter/energy&{RANGE}"),
        format!("anomalies?{streams}&above=25"),
        format!("anomalies?{streams}&above=25&group=floor"),
        format!("excursions?{one_stream}&above=25"),
        format!("excursions?{streams}&below=11&group=floor"),
        "events?series=lab/a/door".to_owned(),
        "events?match=lab&group=floor".to_owned(),
        format!("event-bins?series=lab/a/door&{RANGE}"),
        format!("documents?model=bins&{one_stream}"),
        format!("correlation?{streams}"),
        format!("report?match=lab/a&{RANGE}&above=25&tolerance=1s"),
        format!("report?match=lab/a&{RANGE}&above=25&format=csv"),
    ]);
    queries
}
