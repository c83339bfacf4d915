//! A minimal blocking MQTT client. It must use little CPU time, since it shares the cores with the measured system.

use std::{
    assert_matches,
    io::{BufWriter, Read, Write},
    net::TcpStream,
};

use bytes::{Bytes, BytesMut};
use rumqttc::{Connect, Packet, PubAck, Publish, QoS, Subscribe};

use crate::{TIMEOUT, format_loopback_address};

const MAX_PACKET_BYTES: usize = 16 << 20;

pub struct Publisher {
    socket: BufWriter<TcpStream>,
    read_buffer: BytesMut,
    encode_buffer: BytesMut,
    last_packet_id: u16,
}

impl Publisher {
    /// Connects to the broker, and subscribes to `topic_filter` if there is one.
    pub fn connect(port: u16, topic_filter: Option<&str>) -> Publisher {
        let stream = TcpStream::connect(format_loopback_address(port)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut publisher = Publisher {
            socket: BufWriter::with_capacity(1 << 16, stream),
            read_buffer: BytesMut::new(),
            encode_buffer: BytesMut::new(),
            last_packet_id: 0,
        };
        let client_id = format!("bench-{}", rand::random::<u32>());
        publisher.write_packet(Packet::Connect(Connect { keep_alive: 3600, ..Connect::new(client_id) }));
        assert_matches!(publisher.read_packet(), Packet::ConnAck(_));
        if let Some(topic_filter) = topic_filter {
            let subscribe = Subscribe { pkid: 1, ..Subscribe::new(topic_filter, QoS::AtLeastOnce) };
            publisher.write_packet(Packet::Subscribe(subscribe));
            assert_matches!(publisher.read_packet(), Packet::SubAck(_));
        }
        publisher
    }

    /// Publishes `messages` with QoS 1, keeping at most `window_size` in flight, until all are completed.
    /// `count_completed` returns the number of messages that an incoming packet completes.
    pub fn publish_all<'a>(
        &mut self,
        messages: impl Iterator<Item = (&'a str, Bytes)>,
        window_size: usize,
        count_completed: impl Fn(Packet) -> usize,
    ) {
        let mut messages = messages.peekable();
        let mut in_flight_count = 0;
        while messages.peek().is_some() || in_flight_count > 0 {
            for (topic, payload) in messages.by_ref().take(window_size - in_flight_count) {
                self.publish(topic, payload);
                in_flight_count += 1;
            }
            in_flight_count -= count_completed(self.read_packet());
        }
    }

    fn publish(&mut self, topic: &str, payload: Bytes) {
        self.last_packet_id = self.last_packet_id % u16::MAX + 1;
        let publish =
            Publish { pkid: self.last_packet_id, ..Publish::from_bytes(topic, QoS::AtLeastOnce, payload) };
        self.write_packet(Packet::Publish(publish));
    }

    fn write_packet(&mut self, packet: Packet) {
        self.encode_buffer.clear();
        packet.write(&mut self.encode_buffer, MAX_PACKET_BYTES).unwrap();
        self.socket.write_all(&self.encode_buffer).unwrap();
    }

    /// Returns the next packet, and acknowledges it if it is a QoS 1 message. Flushes the socket before blocking.
    fn read_packet(&mut self) -> Packet {
        loop {
            match Packet::read(&mut self.read_buffer, MAX_PACKET_BYTES) {
                Err(rumqttc::Error::InsufficientBytes(_)) => {
                    let mut chunk = [0; 1 << 15];
                    self.socket.flush().unwrap();
                    let byte_count = self.socket.get_mut().read(&mut chunk).unwrap();
                    assert!(byte_count > 0, "the broker closed the connection");
                    self.read_buffer.extend_from_slice(&chunk[..byte_count]);
                }
                Ok(Packet::Publish(message)) if message.qos == QoS::AtLeastOnce => {
                    self.write_packet(Packet::PubAck(PubAck::new(message.pkid)));
                    return Packet::Publish(message);
                }
                result => return result.unwrap(),
            }
        }
    }
}
