//! A blocking MQTT client, and Mosquitto as a third-party broker.

use std::{fs, net::TcpStream, path::Path, sync::mpsc, thread, time::Duration};

use bytes::Bytes;
use rumqttc::{Client, Event, MqttOptions, Packet, QoS};

use crate::{ChildProcess, TIMEOUT, format_loopback_address, wait_until};

const MAX_PACKET_BYTES: usize = 64 << 20;

/// Starts Mosquitto with its default settings.
pub fn start_mosquitto(directory: &Path, port: u16) -> ChildProcess {
    start_mosquitto_with_settings(directory, port, "")
}

pub(crate) fn start_mosquitto_with_settings(directory: &Path, port: u16, settings: &str) -> ChildProcess {
    // Without `user root`, Mosquitto tries to drop privileges, which fails in the tests' user namespace.
    let config_path = directory.join("mosquitto.conf");
    fs::write(&config_path, format!("user root\n{settings}")).unwrap();
    let broker = ChildProcess::spawn(
        directory,
        "mosquitto",
        &["-c", config_path.to_str().unwrap(), "-p", &port.to_string()],
    );
    wait_until("Mosquitto accepts connections", || TcpStream::connect(format_loopback_address(port)).is_ok());
    broker
}

/// A client that does not reconnect.
pub struct MqttClient {
    client: Client,
    incoming_packets: mpsc::Receiver<Packet>,
}

impl MqttClient {
    pub fn connect(port: u16) -> MqttClient {
        let mut options = MqttOptions::new(format!("test-{}", rand::random::<u64>()), "127.0.0.1", port);
        options
            .set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES)
            .set_keep_alive(Duration::from_mins(1));
        let (client, mut connection) = Client::new(options, 1024);
        let (sender, incoming_packets) = mpsc::channel();
        thread::spawn(move || {
            for event in connection.iter().map_while(Result::ok) {
                if let Event::Incoming(packet) = event {
                    let _ = sender.send(packet);
                }
            }
        });
        MqttClient { client, incoming_packets }
    }

    /// Discards packets until `extract` returns `Some`. Returns `None` after a disconnect or a timeout.
    fn wait_for_packet<T>(&self, extract: impl FnMut(Packet) -> Option<T>) -> Option<T> {
        std::iter::from_fn(|| self.incoming_packets.recv_timeout(TIMEOUT).ok()).find_map(extract)
    }

    pub fn subscribe(port: u16, topic_filter: &str) -> MqttClient {
        let subscriber = MqttClient::connect(port);
        subscriber.client.subscribe(topic_filter, QoS::AtLeastOnce).unwrap();
        subscriber
            .wait_for_packet(|packet| matches!(packet, Packet::SubAck(_)).then_some(()))
            .expect("no SUBACK was received");
        subscriber
    }

    /// Publishes with QoS 1, and returns whether the broker sent a PUBACK.
    pub fn publish(&self, topic: &str, payload: impl Into<Vec<u8>>) -> bool {
        self.publish_and_wait(topic, payload.into(), false)
    }

    pub fn publish_retained(&self, topic: &str, payload: impl Into<Vec<u8>>) -> bool {
        self.publish_and_wait(topic, payload.into(), true)
    }

    fn publish_and_wait(&self, topic: &str, payload: Vec<u8>, is_retained: bool) -> bool {
        self.client.publish(topic, QoS::AtLeastOnce, is_retained, payload).is_ok()
            && self.wait_for_packet(|packet| matches!(packet, Packet::PubAck(_)).then_some(())).is_some()
    }

    /// Waits for the next message, and returns its topic and payload.
    #[track_caller]
    pub fn receive(&self) -> (String, Bytes) {
        let extract_message = |packet| {
            if let Packet::Publish(message) = packet { Some((message.topic, message.payload)) } else { None }
        };
        self.wait_for_packet(extract_message).expect("no message was received")
    }
}

impl Drop for MqttClient {
    fn drop(&mut self) {
        let _ = self.client.try_disconnect();
    }
}
