//! The status route and the registry behind it.

use std::time::Duration;

use serde_json::{Value, json};
use tidemill_core::{DAY, HOUR, SECOND, Timestamp};
use tidemill_storage::SourceSkew;
use tokio::time::advance;

use super::fixture::{Fixture, NOW};

fn format_report(time: Timestamp) -> String {
    json!({ "time": time, "faults": ["no brickd"], "notices": ["slow"], "gauges": { "backlog_age_seconds": 7 } })
        .to_string()
}

async fn get_status(fixture: &Fixture) -> Value {
    fixture.get_ok("status").await.parse_json()
}

#[tokio::test(start_paused = true)]
async fn status_lists_the_latest_report_of_a_source() {
    let fixture = Fixture::new().await;
    fixture.publish_status("source/lab/edge", &format_report(NOW + 3 * SECOND));
    let expected_source = json!({
        "kind": "source", "name": "lab/edge", "online": true, "last_contact": NOW, "skew": 3 * SECOND,
        "faults": ["no brickd"], "notices": ["slow"], "gauges": { "backlog_age_seconds": 7 },
    });
    let status = get_status(&fixture).await;
    assert_eq!(status["sources"], json!([expected_source]));
    assert_eq!(status["rejects"][0]["reason"], "invalid JSON");
}

#[tokio::test(start_paused = true)]
async fn expired_report_makes_a_source_offline_and_removes_a_service() {
    let fixture = Fixture::new().await;
    fixture.publish_status("source/lab/edge", &format_report(NOW));
    fixture.publish_status("stream-writer/host-1", &format_report(NOW));
    advance(Duration::from_millis(19_999)).await;
    assert_eq!(get_status(&fixture).await["services"][0]["name"], "host-1");

    advance(Duration::from_millis(1)).await;
    let status = get_status(&fixture).await;
    assert_eq!(status["services"], json!([]));
    assert_eq!(status["sources"][0]["online"], false);
    let [backlog] = &fixture.status_registry.list_backlogs()[..] else { panic!("expected one backlog") };
    assert_eq!((backlog.queued_since, backlog.queued_until), (NOW - 7 * SECOND, NOW + 20 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn online_flag_overrides_an_unexpired_report() {
    let fixture = Fixture::new().await;
    fixture.publish_status("source/lab/edge", &format_report(NOW));
    fixture.publish_status("source/lab/edge/online", "false");
    assert_eq!(get_status(&fixture).await["sources"][0]["online"], false);
}

#[tokio::test(start_paused = true)]
async fn source_without_a_status_is_listed_from_the_store() {
    let fixture = Fixture::new().await;
    fixture.publish_status("source/lab/edge", &format_report(NOW));
    fixture.publish_status("source/lab/edge", "");
    for invalid_topic in ["source/lab", "source/lab/other/state", "stream-writer/host/1"] {
        fixture.publish_status(invalid_topic, &format_report(NOW));
    }
    let status = get_status(&fixture).await;
    assert_eq!(status["services"], json!([]));
    let [source] = &status["sources"].as_array().unwrap()[..] else {
        panic!("expected one source: {status}")
    };
    assert_eq!((&source["name"], &source["online"]), (&json!("lab/edge"), &Value::Null));
}

#[tokio::test(start_paused = true)]
async fn step_of_the_clock_neither_expires_a_report_nor_ages_a_backlog() {
    let fixture = Fixture::new().await;
    fixture.publish_status("source/lab/edge", &format_report(NOW));
    fixture.clock.step(400 * DAY);
    assert_eq!(get_status(&fixture).await["sources"][0]["online"], true);
    let [backlog] = &fixture.status_registry.list_backlogs()[..] else { panic!("expected one backlog") };
    assert_eq!(backlog.queued_until - backlog.queued_since, 7 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn skew_of_a_service_and_of_a_source_without_reports_is_a_notice() {
    let fixture = Fixture::new().await;
    fixture.publish_status("stream-writer/host-1", &format_report(NOW + HOUR));
    let skews = [("lab/edge".to_owned(), Some(SourceSkew { offset: -HOUR, since: NOW }))];
    fixture.storage.clock().store_source_skews(&skews.into()).await.unwrap();
    let status = get_status(&fixture).await;
    assert_eq!(
        status["services"][0]["notices"][1],
        "clock skew: the clock of the stream-writer host-1 is 1h ahead of the API's"
    );
    assert_eq!(
        status["sources"][0]["notices"],
        json!(["clock skew: the clock of the source lab/edge is 1h behind the writers'"])
    );
}
