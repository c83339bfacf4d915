//! A broker process, and the clients and metrics that its tests use.

use std::{ops::Range, thread};

use tempfile::TempDir;
use tidemill_tests::{
    raw::{ConnectOptions, RawClient},
    wait_until,
};

use crate::server::{Server, assert_not_contains};

/// The embedded gateway has two connections, each with a session.
const GATEWAY_CLIENT_COUNT: f64 = 2.0;

/// On drop, asserts that the broker is still ready and that none of its threads has panicked.
pub struct TestBroker {
    pub server: Server,
}

impl TestBroker {
    pub fn start() -> TestBroker {
        let broker = TestBroker { server: Server::start(TempDir::new().unwrap(), &["broker"]) };
        wait_until("the embedded gateway is connected", || broker.count_test_connections() == 0.0);
        broker
    }

    pub fn port(&self) -> u16 {
        self.server.mqtt_port
    }

    pub fn connect_client(&self) -> RawClient {
        RawClient::connect(self.port())
    }

    pub fn connect_with_options(&self, options: ConnectOptions) -> RawClient {
        RawClient::connect_with_options(self.port(), options).unwrap()
    }

    pub fn connect_persistent_client(&self, client_id: &str) -> RawClient {
        self.connect_with_options(ConnectOptions {
            client_id,
            is_persistent: true,
            ..ConnectOptions::default()
        })
    }

    pub fn connect_subscriber(&self, topic_filter: &str, qos: u8) -> RawClient {
        self.connect_client().with_subscription(topic_filter, qos)
    }

    /// Publishes each number in decimal, padded to `payload_bytes`, and waits until all are routed.
    pub fn publish_numbers(&self, flags: u8, topic: &str, numbers: Range<usize>, payload_bytes: usize) {
        let mut publisher = self.connect_client();
        for number in numbers {
            publisher.publish(flags, topic, format!("{number:<payload_bytes$}"));
        }
        publisher.wait_until_routed();
    }

    pub fn count_test_connections(&self) -> f64 {
        self.get_metric("connections") - GATEWAY_CLIENT_COUNT
    }

    pub fn count_test_sessions(&self) -> f64 {
        self.get_metric("sessions") - GATEWAY_CLIENT_COUNT
    }

    /// Returns the value of `tidemill_broker_<name>`.
    pub fn get_metric(&self, name: &str) -> f64 {
        self.server.http.get_metric(&format!("tidemill_broker_{name}"))
    }
}

impl Drop for TestBroker {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.server.http.wait_until_ready();
            assert_not_contains(&self.server.process.read_output(), "panicked");
        }
    }
}

/// Asserts that the next messages of `subscriber` are `expected_numbers`, in order.
#[track_caller]
pub fn assert_receives(subscriber: &mut RawClient, expected_numbers: impl IntoIterator<Item = usize>) {
    for expected in expected_numbers {
        assert_eq!(subscriber.receive_number(), expected);
    }
}
