//! The successful responses of each route.

use std::fmt::Write;

use axum::http::{StatusCode, header::CONTENT_TYPE};
use serde_json::json;
use tidemill_core::{MINUTE, Point, SECOND, SeriesKind};

use super::fixture::{Fixture, NOW, RANGE, START_TIME, list_example_queries};
use crate::{encoding::streaming::CHUNK_BYTES, responses::SeriesRow};

#[tokio::test(start_paused = true)]
async fn response_bodies_match_the_snapshot() {
    let fixture = Fixture::new().await;
    let mut transcript = String::new();
    for query in list_example_queries() {
        let response = fixture.get_ok(&query).await;
        let media_type = response.headers[CONTENT_TYPE].to_str().unwrap();
        writeln!(transcript, "GET {query} -> {media_type}\n{}\n", response.text()).unwrap();
    }
    insta::assert_snapshot!("response_bodies", transcript);
}

#[tokio::test(start_paused = true)]
async fn equivalent_query_strings_get_the_same_response() {
    let fixture = Fixture::new().await;
    let expected = fixture.get_ok(&format!("bins?match=lab/*/temperature&{RANGE}")).await;
    for query in [
        "match=lab%2F*%2Ftemperature&from=2026-03-10T11:00:00+01:00&to=2026-03-10T10:02:00Z",
        "match=lab/*/temperature&from=2026-03-10T11:00&to=2026-03-10T11:02&tz=+01:00",
        "match=lab/*/temperature&from=1773136800000&to=-1m&step=&step=1m&group=&unknown=&flag",
        "series=lab/a/temperature&from=-3m&series=lab/b/temperature&to=-1m&format=json",
        "series=lab/a/temperature&match=lab/b&label=floor=1&label=floor=2&from=-3m&to=-1m",
        "series=lab/*/temperature&from=-3m&to=-1m&step=60s",
    ] {
        assert_eq!(fixture.get_ok(&format!("bins?{query}")).await.text(), expected.text(), "{query}");
    }
}

#[tokio::test(start_paused = true)]
async fn routes_without_format_and_time_zone_accept_and_ignore_them() {
    let fixture = Fixture::new().await;
    for query in
        ["points?series=lab/a/temperature", "fleet?match=lab", "advice?match=lab", "documents?model=bins"]
    {
        let expected = fixture.get_ok(query).await;
        assert_eq!(fixture.get_ok(&format!("{query}&format=csv&tz=UTC")).await.text(), expected.text());
    }
    fixture.get_ok("series?tz=Europe/Berlin").await;
    fixture.get_ok("status?cache_key=1").await;
}

#[tokio::test(start_paused = true)]
async fn series_response_deserializes_into_the_client_type() {
    let fixture = Fixture::new().await;
    let rows: Vec<SeriesRow> =
        serde_json::from_slice(&fixture.get_ok("series?match=lab/b").await.body).unwrap();
    let expected = SeriesRow {
        name: "lab/b/temperature".to_owned(),
        kind: SeriesKind::Stream,
        unit: "°C".to_owned(),
        labels: [("floor".to_owned(), "1".to_owned())].into(),
        samples_from: None,
    };
    assert_eq!(rows, [expected]);
}

#[tokio::test(start_paused = true)]
async fn activity_has_one_cell_per_hour_of_the_week() {
    let fixture = Fixture::new().await;
    let rows =
        fixture.get_ok(&format!("activity?series=lab/b/temperature&{RANGE}&format=rows")).await.parse_json();
    assert_eq!(rows.as_array().unwrap().len(), 7 * 24);
    assert_eq!(rows[24 + 10], json!({ "weekday": 2, "hour": 10, "value": 11.0, "watched": 2 * MINUTE }));
}

#[tokio::test(start_paused = true)]
async fn html_report_has_a_content_security_policy() {
    let fixture = Fixture::new().await;
    let response = fixture.get_ok("report?period=today&title=Fridges&format=html").await;
    assert_eq!(response.headers[CONTENT_TYPE], "text/html; charset=utf-8");
    assert!(response.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    assert!(response.text().contains("Fridges"));
}

#[tokio::test(start_paused = true)]
async fn prometheus_label_values_are_escaped() {
    let fixture = Fixture::new().await;
    fixture
        .append_records("plant/a/level", r#"1/8" \ s"#, &[Point::sample(NOW - SECOND, -1e-7, 0).unwrap()])
        .await;
    let response = fixture.get_ok("latest?match=plant&format=prometheus").await;
    let expected_line =
        r#"tidemill_value{device="a",label_floor="1",metric="level",site="plant",unit="1/8\" \\ s"} -1e-7"#;
    assert!(response.text().lines().any(|line| line == expected_line), "{}", response.text());
}

#[tokio::test(start_paused = true)]
async fn response_larger_than_one_chunk_is_streamed_completely() {
    let fixture = Fixture::new().await;
    let times: Vec<_> = (0..100_000).map(|offset| START_TIME + offset).collect();
    let values: Vec<_> = (0..100_000).map(|index| f64::from(index) / 4.0).collect();
    let points: Vec<_> =
        times.iter().zip(&values).filter_map(|(time, value)| Point::sample(*time, *value, 0)).collect();
    fixture.append_records("plant/a/level", "m", &points).await;
    let response = fixture.get_ok("samples?series=plant/a/level").await;
    assert!(response.body.len() > CHUNK_BYTES && !response.headers.contains_key("content-length"));
    let expected_body = json!({ "time": times, "value": values, "gaps": [] }).to_string();
    assert!(response.text() == expected_body, "the streamed body differs from serde_json's encoding");
}

#[tokio::test(start_paused = true)]
async fn delete_removes_the_readings_of_the_range() {
    let fixture = Fixture::new().await;
    let uri = "/api/v1/readings?series=lab/b/temperature&from=-2m&to=now";
    let response = fixture.send_request("DELETE", uri, &[]).await;
    assert_eq!((response.status, response.parse_json()), (StatusCode::OK, json!({ "time": NOW })));
    assert_eq!(fixture.get_ok("samples?series=lab/b/temperature").await.parse_json()["value"], json!([10.0]));
}
