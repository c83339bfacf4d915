//! Shared subscriptions, and slow or offline subscribers.

use std::{collections::BTreeSet, thread, time::Duration};

use tidemill_tests::{
    raw::{QOS_0, QOS_1, RawClient},
    wait_until,
};

use super::fixture::{TestBroker, assert_receives};

/// Receives messages until each number below `count` has arrived at least once.
fn receive_in_any_order(member: &mut RawClient, count: usize) {
    let mut missing_numbers: BTreeSet<usize> = (0..count).collect();
    while !missing_numbers.is_empty() {
        missing_numbers.remove(&member.receive_number());
    }
}

#[test]
fn messages_are_distributed_round_robin_without_duplicates() {
    let broker = TestBroker::start();
    let [mut first, mut second] =
        [(); 2].map(|()| broker.connect_subscriber("$share/g/a", 0).with_subscription("$share/g/b", 0));
    broker.publish_numbers(QOS_0, "a", 0..4000, 0);
    assert_receives(&mut first, (0..4000).step_by(2));
    assert_receives(&mut second, (1..4000).step_by(2));

    // Two groups with one name but different filters have separate members.
    first.unsubscribe("$share/g/a");
    broker.publish_numbers(QOS_0, "a", 0..2, 0);
    broker.publish_numbers(QOS_0, "b", 10..12, 0);
    assert_receives(&mut first, [10]);
    assert_receives(&mut second, [0, 1, 11]);
}

#[test]
fn unacknowledged_messages_of_a_disconnected_member_are_reassigned() {
    let broker = TestBroker::start();
    let [disconnected_member, mut remaining_member] =
        [(); 2].map(|()| broker.connect_subscriber("$share/g/a", 1));
    broker.publish_numbers(QOS_1, "a", 0..1000, 0);
    drop(disconnected_member);
    receive_in_any_order(&mut remaining_member, 1000);
}

#[test]
fn only_member_receives_every_message_after_resuming_its_session() {
    let broker = TestBroker::start();
    let member = broker.connect_persistent_client("member").with_subscription("$share/g/a", 1);
    broker.publish_numbers(QOS_1, "a", 0..50, 0);
    drop(member);
    broker.publish_numbers(QOS_1, "a", 50..100, 0);
    let mut member = broker.connect_persistent_client("member");
    broker.publish_numbers(QOS_1, "a", 100..150, 0);
    assert_receives(&mut member, 0..150);
}

#[test]
fn stalled_subscriber_blocks_neither_its_group_nor_other_subscribers() {
    let broker = TestBroker::start();
    let _stalled_subscriber = broker.connect_subscriber("$share/g/a", 1).with_subscription("a", 0);
    let mut member = broker.connect_subscriber("$share/g/a", 1);
    let mut non_shared_subscriber = broker.connect_subscriber("a", 1);
    thread::scope(|scope| {
        // 24 MB far exceeds the socket buffers of the stalled subscriber.
        scope.spawn(|| broker.publish_numbers(QOS_1, "a", 0..3000, 8000));
        scope.spawn(|| receive_in_any_order(&mut member, 3000));
        assert_receives(&mut non_shared_subscriber, 0..3000);
    });
    assert_eq!(broker.count_test_connections(), 3.0, "the stalled subscriber must stay connected");
}

#[test]
fn queued_messages_of_a_slow_member_are_reassigned() {
    const SLOW_PROCESSING_TIME: Duration = Duration::from_millis(500);
    /// Round-robin distribution assigns the even numbers to the slow member.
    const LAST_NUMBER_OF_SLOW_MEMBER: usize = 1998;
    let broker = TestBroker::start();
    let [mut slow_member, mut fast_member] = [(); 2].map(|()| broker.connect_subscriber("$share/g/a", 1));
    broker.publish_numbers(QOS_1, "a", 0..2000, 0);
    thread::scope(|scope| {
        let fast_thread = scope.spawn(|| while fast_member.receive_number() != LAST_NUMBER_OF_SLOW_MEMBER {});
        let mut slow_message_count = 0;
        loop {
            thread::sleep(SLOW_PROCESSING_TIME);
            if slow_member.receive_number() >= 100 || fast_thread.is_finished() {
                break;
            }
            slow_message_count += 1;
        }
        assert!(
            slow_message_count < 50,
            "the slow member still had its queue after {slow_message_count} messages"
        );
    });
}

#[test]
fn messages_that_overflow_an_offline_queue_are_dropped_and_counted() {
    let broker = TestBroker::start();
    drop(broker.connect_persistent_client("offline").with_subscription("a", 1));
    wait_until("the subscriber is offline", || broker.count_test_connections() == 0.0);
    broker.publish_numbers(QOS_1, "a", 0..100, 60_000);
    let mut subscriber = broker.connect_persistent_client("offline");
    assert_eq!(broker.get_metric("dropped_messages_total"), 30.0);
    assert_receives(&mut subscriber, 0..70);
}
