//! What a broker process keeps through a crash, and through damage to its files.

use std::fs;

use rusqlite::{Connection, OpenFlags};
use rustix::process::Signal;
use tidemill_tests::{
    Pipeline, Topology,
    raw::{ConnectOptions, DUPLICATE, QOS_1, QOS_2, RawClient, header},
    wait_until, wait_until_ok,
};

use super::fixture::{TestBroker, assert_receives};
use crate::server::restart_and_wait_for_output;

#[test]
fn queue_of_an_offline_session_survives_a_crash_and_a_shutdown() {
    let mut broker = TestBroker::start();
    broker.connect_persistent_client("offline").with_subscription("a", 1);
    broker.publish_numbers(QOS_1, "a", 0..100, 0);
    let path = broker.server.path().join("broker/sessions.sqlite");
    wait_until("the queue is saved", || {
        let file = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
        file.query_row("SELECT count(*) FROM deliveries", [], |row| row.get(0)) == Ok(100)
    });
    for (signal, numbers) in [(Signal::KILL, 100..110), (Signal::TERM, 110..120)] {
        broker.server.process.stop(signal);
        broker.server.process.start();
        broker.server.http.wait_until_ready();
        broker.publish_numbers(QOS_1, "a", numbers, 0);
    }
    let mut subscriber = broker.connect_persistent_client("offline");
    assert!(subscriber.is_session_present);
    assert_receives(&mut subscriber, 0..120);
}

#[test]
fn undated_message_that_is_resent_after_a_crash_or_a_lost_connection_is_stored_once() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let port = pipeline.mqtt_port;
    // All messages have the same packet ID.
    let publish_on_new_connections = |flags: u8, payload: &str| {
        for (client_id, qos, ack) in [("qos1", QOS_1, header::PUBACK), ("qos2", QOS_2, header::PUBREC)] {
            let options = ConnectOptions { client_id, ..ConnectOptions::default() };
            let mut client = RawClient::connect_with_options(port, options).unwrap();
            client.publish(qos | flags, &format!("tidemill/in/a/{client_id}/t"), payload);
            client.expect_packet(ack);
        }
    };
    publish_on_new_connections(0, "1");
    publish_on_new_connections(DUPLICATE, "1");
    pipeline.broker().stop(Signal::KILL);
    restart_and_wait_for_output(pipeline.broker(), "listening");
    publish_on_new_connections(DUPLICATE, "1");
    // These are new: one lacks the flag, and the first transmission of the other never arrived.
    publish_on_new_connections(0, "1");
    publish_on_new_connections(DUPLICATE, "2");
    for series in ["a/qos1/t", "a/qos2/t"] {
        let values = wait_until_ok(|| {
            let values = pipeline.api.get_samples(series)?.value;
            if values.contains(&2.0) && values.len() >= 3 { Ok(values) } else { Err(format!("{values:?}")) }
        });
        assert_eq!(values, [1.0, 1.0, 2.0], "{series}");
    }
}

#[test]
fn truncated_files_are_reported_in_status_and_recording_continues() {
    const FILE_NAMES: [&str; 3] =
        ["broker/retained.sqlite", "broker/sessions.sqlite", "gateway/outbox.sqlite"];
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    pipeline.broker().stop(Signal::TERM);
    for (name, length) in FILE_NAMES.into_iter().zip([5000, 0, 0]) {
        fs::File::options().write(true).open(pipeline.path().join(name)).unwrap().set_len(length).unwrap();
    }
    restart_and_wait_for_output(pipeline.broker(), "listening");
    let mut client = RawClient::connect(pipeline.mqtt_port);
    client.publish(QOS_1, "tidemill/in/a/b/t", "1");
    assert_eq!(pipeline.api.wait_for_samples("a/b/t", 1).value, [1.0]);
    wait_until_ok(|| {
        let status = pipeline.run_command(&["status"])?;
        FILE_NAMES.iter().all(|name| status.contains(&name.replace("sqlite", "damaged-"))).ok_or(status)
    });
}
