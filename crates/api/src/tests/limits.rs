//! Streaming, the memory budget and the timeout.

use std::time::Duration;

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode, header::RETRY_AFTER},
    middleware::from_fn_with_state,
    response::Response,
    routing::get,
};
use serde_json::{Value, json};
use tidemill_core::{Event, EventState, HOUR, SECOND, TimeRange};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_http::compression::CompressionLayer;

use super::fixture::{Fixture, NOW};
use crate::{
    context::RequestContext,
    encoding::streaming::{CHUNK_BYTES, ChunkWriter, STALL_TIMEOUT, stream_body},
    error::ApiError,
    limits::RequestLimits,
    middleware::enforce_limits,
};

/// Two series with 993,600 bins each.
const HUGE_QUERY: &str = "bins?match=lab/*/temperature&from=-690d&format=rows";
/// Two series with 72,000 bins each, which take several chunks in every format.
const LARGE_QUERY: &str = "bins?match=lab/*/temperature&from=-50d";
const LARGE_BIN_COUNT: usize = 72_000;

/// Returns the response without reading its body.
async fn begin_request(fixture: &Fixture, query: &str) -> Response {
    let request = Request::get(format!("/api/v1/{query}")).body(Body::empty()).unwrap();
    fixture.router.clone().oneshot(request).await.unwrap()
}

async fn is_aborted(response: Response) -> bool {
    assert_eq!(response.status(), StatusCode::OK);
    to_bytes(response.into_body(), usize::MAX).await.is_err()
}

#[tokio::test(start_paused = true)]
async fn streamed_table_is_complete_in_every_format() {
    let fixture = Fixture::new().await;
    let columns = fixture.get_ok(LARGE_QUERY).await.parse_json();
    assert_eq!(columns[1]["series"], "lab/b/temperature");
    for name in ["start", "count", "coverage"] {
        assert_eq!(columns[1][name].as_array().unwrap().len(), LARGE_BIN_COUNT);
    }
    assert_eq!(columns[1]["max"][LARGE_BIN_COUNT - 2], json!(12.0));

    let shorter_query = LARGE_QUERY.replace("50d", "10d");
    let rows = fixture.get_ok(&format!("{shorter_query}&format=rows")).await.parse_json();
    assert_eq!(rows.as_array().map(Vec::len), Some(2 * LARGE_BIN_COUNT / 5));
    assert_eq!(rows[0]["mean"], Value::Null);
    let csv = fixture.get_ok(&format!("{shorter_query}&format=csv")).await;
    assert!(csv.body.len() > CHUNK_BYTES);
    assert_eq!(csv.text().lines().count(), 1 + 2 * LARGE_BIN_COUNT / 5);
    assert_eq!(fixture.app.limits.budget.get_reserved_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn unread_responses_stay_within_the_budget_and_time_out() {
    let fixture = Fixture::with_limits(RequestLimits::new(Some(500_000_000), None)).await;
    let admitted = [begin_request(&fixture, HUGE_QUERY).await, begin_request(&fixture, HUGE_QUERY).await];
    for _ in 0..6 {
        let refused = begin_request(&fixture, HUGE_QUERY).await;
        assert_eq!(refused.status(), StatusCode::SERVICE_UNAVAILABLE);
        assert!(refused.headers().contains_key(RETRY_AFTER));
    }
    fixture.get_ok("latest").await;
    fixture.get_ok("status").await;

    sleep(STALL_TIMEOUT).await;
    assert!(fixture.app.limits.budget.get_reserved_bytes() < 4 * CHUNK_BYTES);
    for response in admitted {
        assert!(is_aborted(response).await);
    }
    assert_eq!(fixture.app.limits.budget.get_reserved_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn abandoned_request_releases_its_memory() {
    let fixture = Fixture::new().await;
    let response = begin_request(&fixture, LARGE_QUERY).await;
    assert!(fixture.app.limits.budget.get_reserved_bytes() > 0);
    drop(response);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(fixture.app.limits.budget.get_reserved_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn mutation_during_a_streamed_response_aborts_it() {
    // With this budget, the third series is read only after the client has accepted the earlier ones.
    let fixture = Fixture::with_limits(RequestLimits::new(Some(32 << 20), None)).await;
    let response = begin_request(&fixture, "bins?from=-30d").await;
    let deletion = ("lab/meter/energy".parse().unwrap(), TimeRange { from: NOW - HOUR, to: NOW });
    fixture.storage.mutator().delete_ranges(&[deletion].into()).await.unwrap();
    assert!(is_aborted(response).await);
}

#[tokio::test(start_paused = true)]
async fn request_fails_at_its_timeout() {
    let fixture =
        Fixture::with_limits(RequestLimits::new(Some(64 << 20), Some(Duration::from_secs(1)))).await;
    let other_work = fixture.app.limits.budget.create_priority_reservation();
    other_work.add_retained_memory(64 << 20).unwrap();
    let response = fixture.send_request("GET", "/api/v1/latest", &[]).await;
    assert_eq!(response.status, StatusCode::SERVICE_UNAVAILABLE);
    assert!(response.text().contains("--query-timeout"), "{}", response.text());
}

#[tokio::test(start_paused = true)]
async fn panic_or_error_after_the_first_chunk_aborts_the_response() {
    let app = Fixture::new().await.app.clone();
    let fail_midway = |should_panic: bool| {
        let encode = move |mut writer: ChunkWriter| async move {
            writer.buffer.resize(CHUNK_BYTES, b'\n');
            writer.flush_if_full().await?;
            assert!(!should_panic, "an injected panic");
            Err(ApiError::internal("an injected error"))
        };
        get(move |context: RequestContext| async move { stream_body(&context, encode).await })
    };
    let router = Router::new()
        .route("/panic", fail_midway(true))
        .route("/error", fail_midway(false))
        .route_layer(from_fn_with_state(app.clone(), enforce_limits))
        .layer(CompressionLayer::new())
        .with_state(app);
    for path in ["/panic", "/error"] {
        for encoding in ["identity", "gzip"] {
            let request = Request::get(path).header("accept-encoding", encoding).body(Body::empty()).unwrap();
            assert!(is_aborted(router.clone().oneshot(request).await.unwrap()).await, "{path} as {encoding}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn events_of_several_pages_are_listed_and_aggregated_once() {
    const EVENT_COUNT: i64 = 3000;
    let fixture = Fixture::new().await;
    let create_event = |index: i64| {
        let start = NOW - 2 * HOUR + index * SECOND;
        Event { start, end: start + 500, state: EventState::Closed, hold_timeout: 0, revision: 0 }
    };
    // Buckets of the two passes overlap, and the last pass stays in the journal as duplicates.
    let compactor = fixture.storage.bucket_compactor(2);
    for first_index in [0, 1] {
        let events = Vec::from_iter((first_index..EVENT_COUNT).step_by(2).map(create_event));
        fixture.append_records("lab/gate/door", "", &events).await;
        for (partition, _) in compactor.list_partitions().await.unwrap() {
            compactor.compact_until_empty(&partition).await.unwrap();
        }
    }
    fixture
        .append_records("lab/gate/door", "", &Vec::from_iter((0..EVENT_COUNT).step_by(7).map(create_event)))
        .await;

    let rows = fixture.get_ok("events?series=lab/gate/door&format=rows").await.parse_json();
    let starts = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["start"].clone()));
    assert!(starts == Vec::from_iter((0..EVENT_COUNT).map(|index| json!(create_event(index).start))));
    let bins = fixture.get_ok("event-bins?series=lab/gate/door&from=-3h&step=1mo").await.parse_json();
    assert_eq!((&bins["count"], &bins["duration"]), (&json!([EVENT_COUNT]), &json!([EVENT_COUNT * 500])));
}
