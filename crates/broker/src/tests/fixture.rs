//! An in-process broker, and a packet-level MQTT client.

use std::{path::Path, sync::Arc, time::Duration};

use tidemill_core::Timestamp;
use tidemill_runtime::Clock;
use tidemill_service::{CancellationToken, Telemetry, users::UserRegistry};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    task::JoinHandle,
    time::timeout,
};

use crate::{Acceptor, Broker};

pub const PUBLISH: u8 = 0x30;
pub const PUBACK: u8 = 0x40;
pub const PUBREC: u8 = 0x50;
pub const PUBREL: u8 = 0x62;
pub const RETAIN: u8 = 1;
pub const QOS_1: u8 = 2;
pub const QOS_2: u8 = 4;
pub const DUPLICATE: u8 = 8;
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct TestBroker {
    pub telemetry: Telemetry,
    acceptor: Acceptor,
    shutdown: CancellationToken,
    task: JoinHandle<anyhow::Result<()>>,
}

impl TestBroker {
    pub fn start(directory: &Path) -> TestBroker {
        TestBroker::start_at(directory, Timestamp::from_millis(1_800_000_000_000))
    }

    pub fn start_at(directory: &Path, start_time: Timestamp) -> TestBroker {
        let telemetry = Telemetry::new(Clock::simulated(start_time)).for_service("broker");
        let users = UserRegistry::watch_directory(directory).unwrap();
        let Broker { dispatcher, acceptor } =
            Broker::open(directory, users, Arc::new(()), &telemetry).unwrap();
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(dispatcher.run(shutdown.clone()));
        TestBroker { telemetry, acceptor, shutdown, task }
    }

    pub async fn stop(self) {
        self.shutdown.cancel();
        self.task.await.unwrap().unwrap();
    }

    /// Connects with MQTT 3.1.1. The session is persistent unless `client_id` is empty.
    pub async fn connect(&self, client_id: &str) -> TestClient {
        let flags = if client_id.is_empty() { 2 } else { 0 };
        self.send_connect(&[b"\0\x04MQTT\x04", &[flags, 0, 0][..], &encode_string(client_id)].concat()).await
    }

    pub async fn send_connect(&self, body: &[u8]) -> TestClient {
        let (stream, server_stream) = duplex(1 << 20);
        tokio::spawn(self.acceptor.clone().serve_connection(server_stream, true));
        let mut client = TestClient { stream, is_session_present: false };
        client.send_packet(0x10, body).await;
        let connack = client.expect_packet(0x20).await;
        assert_eq!(connack[1], 0, "CONNACK return code");
        TestClient { is_session_present: connack[0] == 1, ..client }
    }

    /// Publishes each number in decimal, and waits until all are routed.
    pub async fn publish_numbers(&self, flags: u8, topic: &str, numbers: impl IntoIterator<Item = u16>) {
        let mut publisher = self.connect("").await;
        for number in numbers {
            publisher.publish(flags, topic, number + 1, &number.to_string()).await;
        }
        publisher.take_payloads().await;
    }
}

pub fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub struct TestClient {
    stream: DuplexStream,
    pub is_session_present: bool,
}

impl TestClient {
    /// `body` must be shorter than 128 bytes.
    pub async fn send_packet(&mut self, first_byte: u8, body: &[u8]) {
        self.stream.write_all(&[&[first_byte, body.len() as u8], body].concat()).await.unwrap();
    }

    pub async fn read_packet(&mut self) -> (u8, Vec<u8>) {
        let mut header = [0; 2];
        timeout(TIMEOUT, self.stream.read_exact(&mut header)).await.unwrap().unwrap();
        let mut body = vec![0; header[1].into()];
        self.stream.read_exact(&mut body).await.unwrap();
        (header[0], body)
    }

    pub async fn expect_packet(&mut self, expected_first_byte: u8) -> Vec<u8> {
        let (first_byte, body) = self.read_packet().await;
        assert_eq!(first_byte, expected_first_byte, "packet with body {body:?}");
        body
    }

    pub async fn subscribe(mut self, filter: &str, qos: u8) -> TestClient {
        self.send_packet(0x82, &[&[0, 1], &encode_string(filter)[..], &[qos]].concat()).await;
        assert_eq!(self.expect_packet(0x90).await[2], qos);
        self
    }

    /// `flags` must have QoS 1 or 2.
    pub async fn publish(&mut self, flags: u8, topic: &str, packet_id: u16, payload: &str) {
        let body = [&encode_string(topic)[..], &packet_id.to_be_bytes(), payload.as_bytes()].concat();
        self.send_packet(PUBLISH | flags, &body).await;
    }

    /// Returns the payloads of all pending QoS 1 or 2 messages, and acknowledges those with QoS 1.
    pub async fn take_payloads(&mut self) -> Vec<String> {
        let mut payloads = Vec::new();
        // The broker handles a connection's packets in order, so an UNSUBSCRIBE is a barrier. Queued messages may
        // follow its UNSUBACK, so only two consecutive ones show that the queue is empty.
        let mut empty_round_count = 0;
        while empty_round_count < 2 {
            empty_round_count += 1;
            self.send_packet(0xA2, b"\0\x01\0\x01-").await;
            while let (first_byte, body) = self.read_packet().await
                && first_byte != 0xB0
            {
                if first_byte & 0xF0 == PUBLISH {
                    empty_round_count = 0;
                    let (packet_id, payload) = body[2 + usize::from(body[1])..].split_at(2);
                    payloads.push(String::from_utf8_lossy(payload).into_owned());
                    if first_byte & QOS_1 != 0 {
                        self.send_packet(PUBACK, packet_id).await;
                    }
                }
            }
        }
        payloads
    }
}

pub fn format_numbers(numbers: impl IntoIterator<Item = u16>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}
