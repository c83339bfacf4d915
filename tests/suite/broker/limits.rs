//! Large numbers of clients, and input that exceeds the documented limits.

use std::{ops::Range, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidemill_tests::{
    raw::{ConnectOptions, QOS_0, RawClient, encode_packet, encode_publish, header},
    wait_until,
};

use super::fixture::{TestBroker, assert_receives};

#[test]
fn each_of_5000_concurrent_clients_receives_its_message() {
    const CLIENT_COUNT: usize = 5000;
    let file_limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit }).unwrap();
    let broker = TestBroker::start();
    let mut subscribers: Vec<_> =
        (0..CLIENT_COUNT).map(|index| broker.connect_subscriber(&format!("device/{index}"), 0)).collect();
    let mut publisher = broker.connect_client();
    for index in 0..CLIENT_COUNT {
        publisher.publish(QOS_0, &format!("device/{index}"), index.to_string());
    }
    for (index, subscriber) in subscribers.iter_mut().enumerate() {
        assert_receives(subscriber, [index]);
    }
    println!("{CLIENT_COUNT} clients: {:.0} MB", broker.server.process.peak_megabytes());
}

/// Each client also subscribes and publishes to its own topic, as in a request-response pattern.
#[test]
fn memory_is_constant_over_100_000_connections_with_unique_client_ids() {
    const THREAD_COUNT: usize = 4;
    let broker = TestBroker::start();
    let run_client = |index: usize| {
        let client_id = format!("client-{index}-with-a-long-name");
        let mut client = broker
            .connect_with_options(ConnectOptions { client_id: &client_id, ..ConnectOptions::default() });
        client.subscribe(&client_id, 0);
        client.send_bytes(
            &[encode_publish(QOS_0, &client_id, "x"), encode_packet(header::DISCONNECT, &[])].concat(),
        );
        client.read_until_closed();
    };
    let measure_peak_megabytes = |indexes: Range<usize>| {
        thread::scope(|scope| {
            for thread_index in 0..THREAD_COUNT {
                let indexes = indexes.clone().skip(thread_index).step_by(THREAD_COUNT);
                scope.spawn(move || indexes.for_each(run_client));
            }
        });
        broker.server.process.peak_megabytes()
    };
    let initial_megabytes = measure_peak_megabytes(0..10_000);
    let final_megabytes = measure_peak_megabytes(10_000..100_000);
    assert!(
        final_megabytes - initial_megabytes < 4.0,
        "peak memory grew from {initial_megabytes} MB to {final_megabytes} MB"
    );
    wait_until("all sessions are removed", || broker.count_test_sessions() == 0.0);
}

#[test]
fn oversize_malformed_and_silent_connections_are_closed_and_counted() {
    let broker = TestBroker::start();
    let silent = RawClient::open_socket(broker.port());
    // These two send only a fixed header, so the broker must refuse them without waiting for the body.
    let mut oversize_connect = RawClient::open_socket(broker.port());
    oversize_connect.send_bytes(b"\x10\x81\x80\x10");
    let mut oversize_publish = broker.connect_client();
    oversize_publish.send_bytes(b"\x30\x81\x80\x80\x08");
    let mut http_client = RawClient::open_socket(broker.port());
    http_client.send_bytes(b"POST / HTTP/1.1\r\n");

    for mut client in [oversize_connect, oversize_publish, http_client, silent] {
        assert_eq!(client.read_packet(), None);
    }
    let counters = ["oversize_packets_total", "malformed_packets_total", "silent_connections_total"];
    wait_until("the closed connections are counted", || {
        counters.map(|name| broker.get_metric(name)) == [2.0, 1.0, 1.0]
    });
}
