//! A packet-level MQTT 3.1.1 client. It sends no acknowledgement or ping by itself, so a test can reproduce
//! slow and non-conforming clients.

use std::{
    io::{BufReader, ErrorKind, Read, Write},
    net::TcpStream,
};

use crate::{TIMEOUT, format_loopback_address};

/// The first byte of each packet type, including its mandatory flags.
pub mod header {
    pub const CONNECT: u8 = 0x10;
    pub const CONNACK: u8 = 0x20;
    pub const PUBLISH: u8 = 0x30;
    pub const PUBACK: u8 = 0x40;
    pub const PUBREC: u8 = 0x50;
    pub const PUBREL: u8 = 0x62;
    pub const SUBSCRIBE: u8 = 0x82;
    pub const SUBACK: u8 = 0x90;
    pub const UNSUBSCRIBE: u8 = 0xA2;
    pub const UNSUBACK: u8 = 0xB0;
    pub const PINGREQ: u8 = 0xC0;
    pub const PINGRESP: u8 = 0xD0;
    pub const DISCONNECT: u8 = 0xE0;
}

// The flags of a PUBLISH packet.
pub const QOS_0: u8 = 0;
pub const RETAIN: u8 = 0b0001;
pub const QOS_1: u8 = 0b0010;
pub const QOS_2: u8 = 0b0100;
pub const DUPLICATE: u8 = 0b1000;

/// The identifier of every PUBLISH, SUBSCRIBE and UNSUBSCRIBE packet that this client sends.
pub const PACKET_ID: [u8; 2] = [0, 1];
pub const WILL_PAYLOAD: &str = "offline";

#[derive(Debug, Clone, Copy, Default)]
pub struct ConnectOptions<'a> {
    pub client_id: &'a str,
    pub is_persistent: bool,
    pub keep_alive_seconds: u16,
    pub will_topic: Option<&'a str>,
    /// The user name and the password.
    pub credentials: Option<(&'a str, &'a str)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublishPacket {
    pub topic: String,
    pub payload: Vec<u8>,
    pub qos: u8,
    /// 0 at QoS 0.
    pub packet_id: u16,
    pub is_retained: bool,
    pub is_duplicate: bool,
}

fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub fn encode_packet(first_byte: u8, body: &[u8]) -> Vec<u8> {
    let mut packet = vec![first_byte];
    let mut remaining_length = body.len();
    while remaining_length >= 0x80 {
        packet.push(remaining_length as u8 | 0x80);
        remaining_length >>= 7;
    }
    packet.push(remaining_length as u8);
    packet.extend_from_slice(body);
    packet
}

pub fn encode_publish(flags: u8, topic: &str, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let packet_id: &[u8] = if flags & (QOS_1 | QOS_2) == 0 { &[] } else { &PACKET_ID };
    encode_packet(header::PUBLISH | flags, &[&encode_string(topic)[..], packet_id, payload.as_ref()].concat())
}

fn encode_connect(options: ConnectOptions) -> Vec<u8> {
    const PROTOCOL_NAME_AND_LEVEL: &[u8] = b"\0\x04MQTT\x04";
    const CLEAN_SESSION: u8 = 0x02;
    const HAS_WILL: u8 = 0x04;
    const HAS_USER_NAME_AND_PASSWORD: u8 = 0xC0;

    let mut flags = if options.is_persistent { 0 } else { CLEAN_SESSION };
    let mut payload_fields = vec![options.client_id];
    if let Some(will_topic) = options.will_topic {
        flags |= HAS_WILL;
        payload_fields.extend([will_topic, WILL_PAYLOAD]);
    }
    if let Some((user_name, password)) = options.credentials {
        flags |= HAS_USER_NAME_AND_PASSWORD;
        payload_fields.extend([user_name, password]);
    }
    let mut body = [PROTOCOL_NAME_AND_LEVEL, &[flags], &options.keep_alive_seconds.to_be_bytes()].concat();
    body.extend(payload_fields.into_iter().flat_map(encode_string));
    encode_packet(header::CONNECT, &body)
}

fn encode_unsubscribe(topic_filter: &str) -> Vec<u8> {
    encode_packet(header::UNSUBSCRIBE, &[&PACKET_ID, &encode_string(topic_filter)[..]].concat())
}

pub struct RawClient {
    stream: BufReader<TcpStream>,
    /// The session-present flag of the CONNACK.
    pub is_session_present: bool,
}

impl RawClient {
    /// Opens the TCP connection without sending CONNECT.
    pub fn open_socket(port: u16) -> RawClient {
        let stream = TcpStream::connect(format_loopback_address(port)).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        RawClient { stream: BufReader::new(stream), is_session_present: false }
    }

    /// Returns the CONNACK return code as the error if the broker refuses the connection.
    pub fn connect_with_options(port: u16, options: ConnectOptions) -> Result<RawClient, u8> {
        let mut client = RawClient::open_socket(port);
        client.send_bytes(&encode_connect(options));
        match client.expect_packet(header::CONNACK)[..] {
            [flags, 0] => Ok(RawClient { is_session_present: flags == 1, ..client }),
            ref body => Err(body[1]),
        }
    }

    pub fn connect(port: u16) -> RawClient {
        RawClient::connect_with_options(port, ConnectOptions::default()).unwrap()
    }

    #[track_caller]
    pub fn with_subscription(mut self, topic_filter: &str, qos: u8) -> RawClient {
        assert_eq!(self.subscribe(topic_filter, qos), qos, "granted QoS for {topic_filter}");
        self
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    pub fn send_packet(&mut self, first_byte: u8, body: &[u8]) {
        self.send_bytes(&encode_packet(first_byte, body));
    }

    /// Sends a PUBLISH packet without waiting for its acknowledgement.
    pub fn publish(&mut self, flags: u8, topic: &str, payload: impl AsRef<[u8]>) {
        self.send_bytes(&encode_publish(flags, topic, payload));
    }

    fn read_byte(&mut self) -> Option<u8> {
        match self.stream.by_ref().bytes().next()? {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                panic!("no data from the broker within {TIMEOUT:?}")
            }
            result => result.ok(),
        }
    }

    /// Returns the first byte and the body of the next packet, or `None` if the connection is closed.
    pub fn read_packet(&mut self) -> Option<(u8, Vec<u8>)> {
        let first_byte = self.read_byte()?;
        let mut body_length = 0;
        for shift in [0, 7, 14, 21] {
            let length_byte = self.read_byte()?;
            body_length |= usize::from(length_byte & 0x7F) << shift;
            if length_byte < 0x80 {
                break;
            }
        }
        let mut body = vec![0; body_length];
        self.stream.read_exact(&mut body).ok()?;
        Some((first_byte, body))
    }

    /// Discards packets until the broker closes the connection.
    pub fn read_until_closed(&mut self) {
        while self.read_packet().is_some() {}
    }

    /// Returns the body of the next packet, which must start with `expected_first_byte`.
    #[track_caller]
    pub fn expect_packet(&mut self, expected_first_byte: u8) -> Vec<u8> {
        let (first_byte, body) = self.read_packet().expect("the broker closed the connection");
        assert_eq!(first_byte, expected_first_byte, "packet with body {:?}", String::from_utf8_lossy(&body));
        body
    }

    /// Returns the granted QoS, or 0x80 if the broker refuses the subscription.
    pub fn subscribe(&mut self, topic_filter: &str, qos: u8) -> u8 {
        self.send_packet(header::SUBSCRIBE, &[&PACKET_ID, &encode_string(topic_filter)[..], &[qos]].concat());
        self.expect_packet(header::SUBACK)[2]
    }

    pub fn unsubscribe(&mut self, topic_filter: &str) {
        self.send_bytes(&encode_unsubscribe(topic_filter));
        self.expect_packet(header::UNSUBACK);
    }

    /// Waits until the broker has routed every earlier publish, and discards the packets received meanwhile.
    /// The broker handles a connection's packets in order, so an UNSUBSCRIBE is a barrier.
    pub fn wait_until_routed(&mut self) {
        self.send_bytes(&encode_unsubscribe("-"));
        while self.read_packet().expect("the broker closed the connection").0 != header::UNSUBACK {}
    }

    #[track_caller]
    pub fn receive_publish(&mut self) -> PublishPacket {
        let (first_byte, body) = self.read_packet().expect("the broker closed the connection");
        assert_eq!(first_byte & 0xF0, header::PUBLISH, "expected a PUBLISH packet");
        let (topic, after_topic) = body[2..].split_at(u16::from_be_bytes([body[0], body[1]]).into());
        let qos = (first_byte & (QOS_1 | QOS_2)) >> 1;
        let (packet_id, payload) = match qos {
            0 => (0, after_topic),
            _ => (u16::from_be_bytes([after_topic[0], after_topic[1]]), &after_topic[2..]),
        };
        PublishPacket {
            topic: String::from_utf8(topic.to_vec()).unwrap(),
            payload: payload.to_vec(),
            qos,
            packet_id,
            is_retained: first_byte & RETAIN != 0,
            is_duplicate: first_byte & DUPLICATE != 0,
        }
    }

    pub fn send_puback(&mut self, packet_id: u16) {
        self.send_packet(header::PUBACK, &packet_id.to_be_bytes());
    }

    /// Receives a message, acknowledges it at QoS 1, and parses its payload as a decimal number.
    #[track_caller]
    pub fn receive_number(&mut self) -> usize {
        let message = self.receive_publish();
        if message.qos == 1 {
            self.send_puback(message.packet_id);
        }
        String::from_utf8(message.payload).unwrap().trim().parse().unwrap()
    }
}
