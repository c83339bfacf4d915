//! Sources with skewed clocks, and steps of the evaluator's own clock.

use std::time::Duration;

use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND};
use tidemill_storage::SourceSkew;
use tokio::time::advance;

use super::fixture::{Fixture, SenderMode, THRESHOLD_RULE, to_timestamp};
use crate::store::AlertStore;

const SILENT_RULE: &str = "[[alert]]\nname = 'dead'\nmatch = 'lab'\nsilent = '5s'\n";
const YEAR: DurationMs = 366 * DAY;

/// Appends a sample and runs a cycle each second, with sample times from `first_second` on.
async fn report_each_second(fixture: &mut Fixture, first_second: i64, value: f64) -> Vec<String> {
    let mut notifications = Vec::new();
    for second in first_second..first_second + 20 {
        fixture.append_temperatures(&[(second, value)]).await;
        advance(Duration::from_secs(1)).await;
        notifications.extend(fixture.run_cycle().await);
    }
    notifications
}

#[track_caller]
fn assert_notification(notifications: &[String], expected_text: &str) {
    assert!(matches!(notifications, [text] if text.contains(expected_text)), "{notifications:?}");
}

#[tokio::test(start_paused = true)]
async fn skewed_source_fires_and_recovers_and_is_silent_only_once_it_stops() {
    for offset in [-10 * MINUTE, -HOUR, HOUR] {
        let mut fixture = Fixture::new(&format!("{THRESHOLD_RULE}{SILENT_RULE}"));
        let skews = [("lab/edge".to_owned(), Some(SourceSkew { offset, since: to_timestamp(0) }))];
        fixture.storage.clock().store_source_skews(&skews.into()).await.unwrap();
        assert_notification(
            &report_each_second(&mut fixture, offset / SECOND, 30.0).await,
            "has been above 8",
        );
        assert_notification(
            &report_each_second(&mut fixture, offset / SECOND + 20, 4.0).await,
            "is back within",
        );
        assert_notification(&fixture.run_cycle_at(120).await, "has been silent");
    }
}

#[tokio::test(start_paused = true)]
async fn arriving_backlog_is_neither_an_excursion_nor_a_silence() {
    let mut fixture = Fixture::new(&format!("{THRESHOLD_RULE}{SILENT_RULE}"));
    fixture.run_cycle().await;
    assert!(report_each_second(&mut fixture, -3600, 30.0).await.is_empty());
    assert_eq!(fixture.list_alerts().await, []);
}

#[tokio::test(start_paused = true)]
async fn step_of_the_evaluators_clock_neither_hides_nor_invents_alerts() {
    for step in [-YEAR, -HOUR, HOUR, YEAR] {
        let mut fixture = Fixture::new(&format!("{THRESHOLD_RULE}{SILENT_RULE}"));
        fixture.storage.clock().advance(false).await.unwrap();
        assert!(report_each_second(&mut fixture, 0, 4.0).await.is_empty());
        fixture.clock.step(step);
        assert_notification(&report_each_second(&mut fixture, 20, 30.0).await, "has been above 8");
        assert_notification(&report_each_second(&mut fixture, 40, 4.0).await, "is back within");
        fixture.clock.step(-step);
        assert_notification(&report_each_second(&mut fixture, 60, 30.0).await, "has been above 8");
    }
}

#[tokio::test(start_paused = true)]
async fn jump_forward_drops_neither_history_nor_pending_notifications() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.storage.clock().advance(false).await.unwrap();
    fixture.sender.set_mode(SenderMode::Fail);
    for (first_second, value) in [(0, 30.0), (20, 4.0), (40, 30.0)] {
        report_each_second(&mut fixture, first_second, value).await;
    }
    fixture.clock.step(10 * YEAR);
    report_each_second(&mut fixture, 60, 4.0).await;
    assert_eq!(fixture.list_alerts().await.len(), 2);
    fixture.restart(THRESHOLD_RULE);
    fixture.sender.set_mode(SenderMode::Deliver);
    assert_eq!(fixture.run_cycle().await.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn report_that_was_sent_for_a_future_period_does_not_block_later_ones() {
    let fixture = Fixture::new("");
    let store = AlertStore::new(fixture.storage.alert_state());
    let now = to_timestamp(0);
    store.record_report_sent("daily", now + YEAR).await.unwrap();
    assert!(!store.is_report_sent("daily", now - HOUR, now).await.unwrap());
    store.record_report_sent("daily", now - HOUR).await.unwrap();
    assert!(store.is_report_sent("daily", now - HOUR, now).await.unwrap());
}
