//! The delivery of notifications across failures and restarts.

use tidemill_core::{DAY, MINUTE, SECOND};

use super::fixture::{Fixture, SenderMode, THRESHOLD_RULE};

/// The alert fires in a cycle at 12 s, and recovers in a cycle at 32 s.
const EXCURSION: &[(i64, f64)] = &[(0, 9.5), (20, 5.0)];
const FIRING_TEXT: &str = "warm: lab/fridge/temperature has been above 8 for 10s, and reached 9.5 °C";
const RECOVERY_TEXT: &str = "warm: lab/fridge/temperature is back within its limits, at 5 °C";

async fn create_fixture(sender_mode: SenderMode) -> Fixture {
    let fixture = Fixture::new(THRESHOLD_RULE);
    fixture.storage.clock().advance(false).await.unwrap();
    fixture.sender.set_mode(sender_mode);
    fixture.append_temperatures(EXCURSION).await;
    fixture
}

#[tokio::test(start_paused = true)]
async fn pending_notifications_are_delivered_once_and_in_order_after_a_restart() {
    let mut fixture = create_fixture(SenderMode::Fail).await;
    fixture.run_cycle_at(12).await;
    fixture.run_cycle_at(32).await;

    fixture.restart(THRESHOLD_RULE);
    fixture.sender.set_mode(SenderMode::Deliver);
    assert_eq!(fixture.run_cycle_at(33).await, [FIRING_TEXT, RECOVERY_TEXT]);

    fixture.restart(THRESHOLD_RULE);
    assert!(fixture.run_cycle_at(34).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn restart_does_not_repeat_the_notification_of_a_firing_alert() {
    let mut fixture = create_fixture(SenderMode::Deliver).await;
    assert_eq!(fixture.run_cycle_at(12).await, [FIRING_TEXT]);
    fixture.restart(THRESHOLD_RULE);
    assert!(fixture.run_cycle_at(13).await.is_empty());
    assert_eq!(fixture.run_cycle_at(32).await, [RECOVERY_TEXT]);
}

#[tokio::test(start_paused = true)]
async fn failing_channel_is_retried_with_exponential_backoff() {
    let mut fixture = create_fixture(SenderMode::Fail).await;
    let mut attempt_counts = Vec::new();
    for seconds in 12..=19 {
        fixture.run_cycle_at(seconds).await;
        attempt_counts.push(fixture.sender.attempt_count());
    }
    assert_eq!(attempt_counts, [1, 2, 2, 3, 3, 3, 3, 4]);
    assert_eq!(fixture.list_warnings(), ["cannot send alerts by MQTT: connection refused; retrying"]);

    fixture.sender.set_mode(SenderMode::Deliver);
    assert_eq!(fixture.run_cycle_at(27).await, [FIRING_TEXT]);
    assert!(fixture.list_warnings().is_empty());
}

#[tokio::test(start_paused = true)]
async fn rejected_notification_is_dropped_and_does_not_block_later_ones() {
    let mut fixture = create_fixture(SenderMode::RejectFirst).await;
    fixture.run_cycle_at(12).await;
    assert!(fixture.list_warnings()[0].ends_with("the notification was dropped"));
    fixture.sender.set_mode(SenderMode::Deliver);
    assert_eq!(fixture.run_cycle_at(32).await, [RECOVERY_TEXT]);
}

#[tokio::test(start_paused = true)]
async fn pending_notification_expires_after_a_day() {
    let mut fixture = create_fixture(SenderMode::Fail).await;
    fixture.run_cycle_at(12).await;
    fixture.run_cycle_at(32).await;
    fixture.sender.set_mode(SenderMode::Deliver);
    assert_eq!(fixture.run_cycle_at(12 + DAY / SECOND).await, [RECOVERY_TEXT]);
}

#[tokio::test(start_paused = true)]
async fn cycle_is_skipped_while_another_process_holds_the_lease() {
    let mut fixture = create_fixture(SenderMode::Deliver).await;
    let lease = fixture.storage.leases().try_acquire("alerts", MINUTE).await.unwrap().unwrap();
    assert!(fixture.run_cycle_at(12).await.is_empty());
    fixture.storage.leases().release(lease).await.unwrap();
    assert_eq!(fixture.run_cycle_at(12).await, [FIRING_TEXT]);
}
