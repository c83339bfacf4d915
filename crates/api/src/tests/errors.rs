//! The status and body of error responses.

use std::fmt::Write;

use axum::{http::StatusCode, response::IntoResponse};
use tidemill_query::RetryableError;
use tidemill_storage::StorageError;

use super::fixture::Fixture;
use crate::error::ApiError;

/// The request, the expected status, and a part of the expected message.
const INVALID_REQUESTS: &[(&str, u16, &str)] = &[
    ("GET samples", 400, r#"parameter "series" is required"#),
    ("GET samples?series=a/b", 400, "series: "),
    ("GET samples?series=a/b/c&series=a/b/d", 400, r#"parameter "series" must not be repeated"#),
    ("GET samples?match=lab", 400, r#"unknown parameter "match""#),
    ("GET samples?series=a/b/c", 404, "a/b/c"),
    ("GET samples?series=lab/a/door", 400, "lab/a/door"),
    ("GET bins?form=-1h", 400, r#"unknown parameter "form""#),
    ("GET bins?step=1m&step=2m", 400, r#"parameter "step" must not be repeated"#),
    ("GET bins?series=a/b", 400, "series: "),
    ("GET bins?step=0s", 400, "step: "),
    ("GET bins?points=many", 400, "points: "),
    ("GET bins?points=1", 400, "points"),
    ("GET bins?step=1m&points=10", 400, "points"),
    ("GET bins?from=yesterday", 400, "from: "),
    ("GET bins?to=2026-01-01T00:00", 400, "to: "),
    ("GET bins?from=2&to=1", 400, "from"),
    ("GET bins?tz=Mars/Olympus", 400, "tz: "),
    ("GET bins?label=floor", 400, "label: "),
    ("GET bins?format=prometheus", 400, "format: "),
    ("GET bins?group=*", 400, "unit"),
    ("GET bins?from=-1000d&step=1s", 400, "step"),
    ("GET series?tz=Mars/Olympus", 400, "tz: "),
    ("GET series?tz=UTC&tz=UTC", 400, r#"parameter "tz" must not be repeated"#),
    ("GET advice?format=xml", 400, "format: "),
    ("GET anomalies?above=high", 400, "above: "),
    ("GET excursions?match=lab/a", 400, "above"),
    ("GET correlation?group=floor", 400, "group"),
    ("GET documents", 400, r#"parameter "model" is required"#),
    ("GET documents?model=days", 400, "model: "),
    ("GET fleet?page=2", 400, r#"parameter "page" requires"#),
    ("GET fleet?group=lab&match=lab", 400, r#"parameter "match" cannot be combined"#),
    ("GET fleet?group=unknown", 404, "unknown"),
    ("GET fleet?group=lab/*/temperature&at=-1d", 404, "document"),
    ("GET report?to=now", 400, r#"parameter "to" requires"#),
    ("GET report?period=today&from=-1h", 400, "not both"),
    ("GET report?period=2190-01-01", 400, "has not begun"),
    ("GET report?period=someday", 400, "period: "),
    ("GET report?tolerance=soon", 400, "tolerance: "),
    ("DELETE readings?series=lab/a/door&from=-1h", 400, r#"parameter "to" is required"#),
    ("DELETE readings?series=lab/a/door&from=now&to=now", 400, "from"),
    ("DELETE readings?series=a/b/c&from=-1h&to=now", 404, "a/b/c"),
    ("GET readings", 405, "GET"),
    ("POST bins", 405, "POST"),
    ("GET unknown", 404, "/api/v1/unknown"),
];

#[tokio::test(start_paused = true)]
async fn invalid_request_gets_its_status_and_a_json_message() {
    let fixture = Fixture::new().await;
    let mut failures = String::new();
    for (request, expected_status, expected_message) in INVALID_REQUESTS {
        let (method, query) = request.split_once(' ').unwrap();
        let response = fixture.send_request(method, &format!("/api/v1/{query}"), &[]).await;
        let body = response.parse_json();
        let has_message = body["error"].as_str().is_some_and(|message| message.contains(expected_message));
        if response.status != *expected_status || !has_message || body.as_object().unwrap().len() != 1 {
            writeln!(failures, "{request}: {} {body}", response.status).unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn storage_conflict_is_retryable_and_has_status_503() {
    let series = "a/b/c".parse().unwrap();
    let error =
        ApiError::from(StorageError::StaleCatalogEntry { series, expected_epoch: 1, actual_epoch: 2 });
    assert!(error.is_retryable());
    assert_eq!(error.into_response().status(), StatusCode::SERVICE_UNAVAILABLE);
}

#[test]
fn permanent_storage_error_has_status_500() {
    let error = ApiError::from(StorageError::IncompleteCopy("backup".to_owned()));
    assert!(!error.is_retryable());
    assert_eq!(error.into_response().status(), StatusCode::INTERNAL_SERVER_ERROR);
}
