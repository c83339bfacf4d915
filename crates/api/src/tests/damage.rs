//! Responses while one series has a damaged block.

use axum::http::StatusCode;
use serde_json::{Value, json};
use tidemill_storage::test_util::corrupt_documents;

use super::fixture::{Fixture, RANGE, START_TIME};
use crate::DAMAGE_HEADER;

const DAMAGED: &str = "lab/a/temperature";
const STREAMS: &str = "match=lab/*/temperature";

async fn create_damaged_fixture() -> Fixture {
    let fixture = Fixture::new().await;
    let compactor = fixture.storage.block_compactor();
    for (partition, _) in compactor.list_partitions().await.unwrap() {
        compactor.compact_until_empty(&partition).await.unwrap();
    }
    corrupt_documents(&fixture.storage, "blocks", DAMAGED).await.unwrap();
    fixture
}

#[track_caller]
fn assert_names_damage(object: &Value) {
    let error = object["error"].as_str().unwrap_or_default();
    let expected_parts =
        [DAMAGED, "2026-03-10T10:00:00Z to 2026-03-10T10:01:30.001Z", "tidemill check --repair"];
    assert!(expected_parts.iter().all(|part| error.contains(part)), "{object}");
}

#[tokio::test(start_paused = true)]
async fn query_for_the_damaged_series_fails_with_its_range() {
    let fixture = create_damaged_fixture().await;
    for route in ["samples", "bins", "latest"] {
        let range = if route == "latest" { "" } else { RANGE };
        let response =
            fixture.send_request("GET", &format!("/api/v1/{route}?series={DAMAGED}&{range}"), &[]).await;
        assert_eq!(response.status, StatusCode::INTERNAL_SERVER_ERROR, "{route}");
        assert_names_damage(&response.parse_json());
    }
    fixture.get_ok(&format!("samples?series={DAMAGED}&from=-9m&to=-3m")).await;
}

#[tokio::test(start_paused = true)]
async fn query_for_many_series_returns_the_others_and_names_the_damaged_one() {
    let fixture = create_damaged_fixture().await;
    let intact_fixture = Fixture::new().await;
    let queries = ["bins?", "grid?", "increase?", "anomalies?above=25&"]
        .map(|route| format!("{route}{STREAMS}&{RANGE}"));
    for query in queries.into_iter().chain([format!("latest?{STREAMS}")]) {
        let results = fixture.get_ok(&query).await.parse_json();
        assert_names_damage(&results[0]);
        assert_eq!(results[1], intact_fixture.get_ok(&query).await.parse_json()[1]);
        assert_eq!(fixture.get_ok(&format!("{query}&format=csv")).await.headers[DAMAGE_HEADER], DAMAGED);
    }
    let latest = fixture.get_ok(&format!("latest?{STREAMS}")).await.parse_json();
    assert_eq!((&latest[0]["value"], &latest[0]["live"]), (&Value::Null, &json!(false)));
    let metrics = fixture.get_ok("latest?format=prometheus").await;
    assert!(metrics.text().contains("tidemill_damaged{device=\"a\""), "{}", metrics.text());
    assert_eq!(
        fixture.get_ok(&format!("correlation?{STREAMS}&{RANGE}")).await.headers[DAMAGE_HEADER],
        DAMAGED
    );
}

#[tokio::test(start_paused = true)]
async fn group_with_a_damaged_member_is_incomplete() {
    let fixture = create_damaged_fixture().await;
    let groups =
        fixture.get_ok(&format!("anomalies?{STREAMS}&{RANGE}&above=25&group=floor")).await.parse_json();
    assert_names_damage(&groups[0]);
    assert_eq!(groups[0]["coverage"], 0.5);
    assert_names_damage(&fixture.get_ok(&format!("latest?{STREAMS}&group=floor")).await.parse_json()[0]);
}

#[tokio::test(start_paused = true)]
async fn report_is_unknown_before_and_after_a_repair() {
    let fixture = create_damaged_fixture().await;
    let query = format!("report?{STREAMS}&{RANGE}&above=25&tolerance=1h");
    let report = fixture.get_ok(&query).await.parse_json();
    assert_names_damage(&report["series"][0]);
    fixture.storage.checker().repair_store().await.unwrap();
    for report in [report, fixture.get_ok(&query).await.parse_json()] {
        assert_eq!([0, 1].map(|index| &report["series"][index]["verdict"]), ["unknown", "within"]);
    }
    let losses = fixture.get_ok("losses").await.parse_json();
    assert_eq!(
        [&losses[0]["series"], &losses[0]["from"], &losses[0]["to"]],
        [&json!(DAMAGED), &json!(START_TIME), &json!(START_TIME + 90_001)]
    );
    assert_eq!(fixture.get_ok("status").await.parse_json()["losses"], 1);
}
