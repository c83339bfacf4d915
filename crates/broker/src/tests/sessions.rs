//! Persistent sessions survive a restart.

use tempfile::tempdir;
use tidemill_core::{DAY, Timestamp};
use tidemill_service::users::{Role, User, UserTable, update_users};

use super::fixture::*;

#[tokio::test]
async fn queues_and_subscriptions_survive_restarts_and_acknowledged_messages_are_deleted() {
    let directory = tempdir().unwrap();
    let broker = TestBroker::start(directory.path());
    broker.connect("plain").await.subscribe("a/#", 1).await;
    broker.connect("member").await.subscribe("$share/group/a/#", 1).await;
    broker.publish_numbers(QOS_1, "a/b", 0..100).await;
    broker.stop().await;

    let broker = TestBroker::start(directory.path());
    broker.publish_numbers(QOS_1, "a/b", 100..300).await;
    broker.stop().await;
    for expected_numbers in [0..300, 0..0] {
        let broker = TestBroker::start(directory.path());
        for client_id in ["plain", "member"] {
            let mut client = broker.connect(client_id).await;
            assert!(client.is_session_present);
            assert_eq!(client.take_payloads().await, format_numbers(expected_numbers.clone()));
        }
        broker.stop().await;
    }
    let file = rusqlite::Connection::open(directory.path().join("sessions.sqlite")).unwrap();
    assert_eq!(file.query_row("SELECT count(*) FROM messages", [], |row| row.get(0)), Ok(0));
}

#[tokio::test]
async fn qos_2_exchanges_resume_in_both_directions() {
    let directory = tempdir().unwrap();
    let broker = TestBroker::start(directory.path());
    let mut subscriber = broker.connect("subscriber").await.subscribe("a", 2).await;
    let mut publisher = broker.connect("publisher").await;
    for packet_id in [7, 8] {
        publisher.publish(QOS_2, "a", packet_id, "x").await;
        publisher.expect_packet(PUBREC).await;
    }
    let received_message = subscriber.expect_packet(PUBLISH | QOS_2).await;
    let unacknowledged_message = subscriber.expect_packet(PUBLISH | QOS_2).await;
    subscriber.send_packet(PUBREC, &received_message[3..5]).await;
    subscriber.expect_packet(PUBREL).await;
    broker.stop().await;

    let broker = TestBroker::start(directory.path());
    let mut publisher = broker.connect("publisher").await;
    publisher.publish(QOS_2 | DUPLICATE, "a", 8, "x").await;
    publisher.expect_packet(PUBREC).await;
    let mut subscriber = broker.connect("subscriber").await;
    assert_eq!(subscriber.expect_packet(PUBREL).await, received_message[3..5]);
    assert_eq!(subscriber.expect_packet(PUBLISH | QOS_2 | DUPLICATE).await, unacknowledged_message);
    assert_eq!(subscriber.take_payloads().await, format_numbers([]));
}

#[tokio::test]
async fn clock_jump_expires_neither_sessions_nor_retained_messages() {
    // MQTT 5, with a session expiry interval of 1 h.
    const CONNECT_BODY: &[u8] = b"\0\x04MQTT\x05\0\0\0\x05\x11\0\0\x0e\x10\0\x01c";
    // The topic `a`, the packet ID 1, a message expiry interval of 1 h, and the payload.
    const PUBLISH_BODY: &[u8] = b"\0\x01a\0\x01\x05\x02\0\0\x0e\x10on";
    let directory = tempdir().unwrap();
    let start_time = Timestamp::from_millis(1_800_000_000_000);
    let broker = TestBroker::start_at(directory.path(), start_time);
    let mut client = broker.send_connect(CONNECT_BODY).await;
    client.send_packet(PUBLISH | QOS_1 | RETAIN, PUBLISH_BODY).await;
    client.expect_packet(PUBACK).await;
    broker.stop().await;

    let broker = TestBroker::start_at(directory.path(), start_time + 3650 * DAY);
    broker.telemetry.clock().step(DAY);
    assert_eq!(broker.connect("").await.subscribe("a", 1).await.take_payloads().await, ["on"]);
    assert!(broker.send_connect(CONNECT_BODY).await.is_session_present);
}

#[tokio::test]
async fn restored_session_belongs_to_its_login_and_ends_with_a_change_of_the_account() {
    let directory = tempdir().unwrap();
    let user = User::new(Role::Device, None, vec!["a/#".to_owned()], "secret").unwrap();
    let set_user = |user: &User| {
        let insert_user = |users: &mut UserTable| {
            users.insert("plug".to_owned(), user.clone());
            Ok(())
        };
        update_users(directory.path(), insert_user).unwrap();
    };
    let connect_body =
        [&b"\0\x04MQTT\x04\xC0\0\0"[..], &["c", "plug", "secret"].map(encode_string).concat()].concat();
    set_user(&user);
    let broker = TestBroker::start(directory.path());
    broker.send_connect(&connect_body).await.subscribe("a/#", 1).await;
    broker.publish_numbers(QOS_1, "a/b", 0..3).await;
    broker.stop().await;

    let broker = TestBroker::start(directory.path());
    assert!(!broker.connect("c").await.is_session_present);
    assert_eq!(broker.send_connect(&connect_body).await.take_payloads().await, format_numbers(0..3));
    broker.stop().await;

    let mut changed_user = user.clone();
    changed_user.topics.clear();
    set_user(&changed_user);
    TestBroker::start(directory.path()).stop().await;
    set_user(&user);
    assert!(!TestBroker::start(directory.path()).send_connect(&connect_body).await.is_session_present);
}
