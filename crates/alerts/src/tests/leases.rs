//! Cycles that fail or take long, with a second process waiting for the lease.

use std::time::Duration;

use tidemill_core::MINUTE;
use tokio::time::{advance, sleep};

use super::fixture::{Fixture, SenderMode, THRESHOLD_RULE};

async fn create_fixture_with_slow_channel() -> Fixture {
    let fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(-20, 9.5)]).await;
    fixture.sender.set_mode(SenderMode::Delay(Duration::from_secs(100)));
    fixture
}

#[tokio::test(start_paused = true)]
async fn cycle_that_outlasts_the_lease_duration_notifies_once() {
    let mut fixture = create_fixture_with_slow_channel().await;
    let mut other_service = fixture.create_other_service(THRESHOLD_RULE);
    let run_other_cycles = async {
        for _ in 0..9 {
            sleep(Duration::from_secs(10)).await;
            other_service.run_cycle(&Vec::new).await.unwrap();
        }
    };
    let (notifications, ()) = tokio::join!(fixture.run_cycle(), run_other_cycles);
    assert_eq!((notifications.len(), fixture.sender.attempt_count()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn process_that_loses_the_lease_leaves_its_notifications_to_the_next_holder() {
    let mut fixture = create_fixture_with_slow_channel().await;
    let leases = fixture.storage.leases();
    let take_lease = async {
        sleep(Duration::from_secs(10)).await;
        leases.force_acquire("alerts", MINUTE).await.unwrap()
    };
    let (notifications, lease) = tokio::join!(fixture.run_cycle(), take_lease);
    assert!(notifications.is_empty());
    leases.release(lease).await.unwrap();
    assert_eq!(fixture.run_cycle().await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn cycle_that_ends_midway_does_not_lock_its_process_out() {
    let mut fixture = create_fixture_with_slow_channel().await;
    assert!(tokio::time::timeout(Duration::from_secs(1), fixture.run_cycle()).await.is_err());
    fixture.sender.set_mode(SenderMode::Deliver);
    advance(Duration::from_secs(1)).await;
    assert_eq!(fixture.run_cycle().await.len(), 1);
}
