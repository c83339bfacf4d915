//! Conformance to MQTT 3.1.1 and 5.

use std::thread;

use rustix::process::Signal;
use tidemill_tests::{
    ChildProcess,
    raw::{
        ConnectOptions, DUPLICATE, PACKET_ID, QOS_0, QOS_1, QOS_2, RETAIN, RawClient, WILL_PAYLOAD,
        encode_packet, encode_publish, header,
    },
    run_python_script, wait_until,
};

use super::fixture::{TestBroker, assert_receives};
use crate::server::{assert_contains, expect_failure, expect_success};

#[test]
fn paho_conformance_checks_pass_for_both_protocol_versions() {
    let broker = TestBroker::start();
    run_python_script(broker.server.path(), "check_broker.py", &[&broker.port().to_string()]);
}

#[test]
fn mosquitto_clients_exchange_messages_across_versions_at_every_qos() {
    let broker = TestBroker::start();
    let spawn_client = |executable: &str, flags: &str| {
        let flags = format!("-p {} {flags}", broker.port());
        ChildProcess::spawn(broker.server.path(), executable, &Vec::from_iter(flags.split(' ')))
    };
    let subscribers = ["311", "5"].map(|version| {
        spawn_client("mosquitto_sub", &format!("-V {version} -q 2 -t état/+ -F %t:%q:%p -C 7"))
    });
    expect_success(spawn_client("mosquitto_pub", "-t état/ready -r -m yes"));
    for subscriber in &subscribers {
        subscriber.wait_for_line("état/ready");
    }
    let mut expected_output = "état/ready:0:yes\n".to_owned();
    for (version, properties) in [("311", ""), ("5", " -D publish user-property a b")] {
        for qos in 0..=2 {
            let flags = format!("-V {version} -q {qos} -t état/温度 -m {version}{properties}");
            expect_success(spawn_client("mosquitto_pub", &flags));
            expected_output += &format!("état/温度:{qos}:{version}\n");
        }
    }
    for subscriber in subscribers {
        assert_eq!(expect_success(subscriber), expected_output);
    }
    let mqtt_3_1_output = expect_failure(spawn_client("mosquitto_pub", "-V 31 -t a -m b"));
    assert_contains(&mqtt_3_1_output, "unacceptable protocol version");
}

#[test]
fn retained_messages_survive_a_shutdown_and_a_crash() {
    /// The maximum packet body of 16 MiB, less the encoded topic `s`.
    const MAX_PAYLOAD_BYTES: usize = (16 << 20) - 3;
    let mut broker = TestBroker::start();
    let mut publisher = broker.connect_client();
    for number in 0..=10_000 {
        publisher.publish(RETAIN | QOS_1, &format!("r/{number:05}"), number.to_string());
    }
    // An empty payload clears a retained message only if it has the retain flag.
    publisher.publish(RETAIN, "r/10000", "");
    publisher.publish(QOS_0, "r/00000", "");
    publisher.publish(RETAIN, "s", vec![b'x'; MAX_PAYLOAD_BYTES]);
    publisher.wait_until_routed();
    for signal in [Signal::TERM, Signal::KILL] {
        broker.server.process.stop(signal);
        broker.server.process.start();
        broker.server.http.wait_until_ready();
        let mut subscriber = broker.connect_subscriber("r/#", 1);
        assert_receives(&mut subscriber, 0..10_000);
        let largest_message = subscriber.with_subscription("s", 0).receive_publish();
        assert!(largest_message.is_retained);
        assert_eq!(largest_message.payload.len(), MAX_PAYLOAD_BYTES);
    }
}

#[test]
fn unacknowledged_messages_are_retransmitted_to_a_resumed_session() {
    const CLIENT_ID: &str = "edge/1 #+$";
    let broker = TestBroker::start();
    let mut first_connection = broker.connect_persistent_client(CLIENT_ID).with_subscription("a", 2);
    for (number, flags) in [QOS_1, QOS_2, QOS_2, QOS_1].into_iter().enumerate() {
        broker.publish_numbers(flags, "a", number..number + 1, 0);
    }
    let messages = [(); 4].map(|()| first_connection.receive_publish());
    // MQTT forbids out-of-order acknowledgements, but real clients send them.
    first_connection.send_puback(messages[3].packet_id);
    first_connection.send_packet(header::PUBREC, &messages[2].packet_id.to_be_bytes());
    first_connection.expect_packet(header::PUBREL);

    let mut second_connection = broker.connect_persistent_client(CLIENT_ID);
    assert!(second_connection.is_session_present);
    assert_eq!(first_connection.read_packet(), None);
    for original in &messages[..2] {
        let retransmission = second_connection.receive_publish();
        assert!(retransmission.is_duplicate);
        assert_eq!(retransmission.packet_id, original.packet_id);
        assert_eq!(retransmission.payload, original.payload);
    }
    assert_eq!(second_connection.expect_packet(header::PUBREL), messages[2].packet_id.to_be_bytes());
    broker.publish_numbers(QOS_0, "a", 9..10, 0);
    assert_receives(&mut second_connection, [9]);
}

#[test]
fn duplicate_qos_2_publish_is_delivered_once() {
    let broker = TestBroker::start();
    let mut subscriber = broker.connect_subscriber("a", 0);
    let mut publisher = broker.connect_client();
    let packets = [
        encode_publish(QOS_2, "a", "1"),
        encode_publish(QOS_2 | DUPLICATE, "a", "1"),
        encode_packet(header::PUBREL, &PACKET_ID),
        encode_publish(QOS_2, "a", "2"),
    ];
    publisher.send_bytes(&packets.concat());
    assert_receives(&mut subscriber, [1, 2]);
}

/// The subscriber is idle for longer than the expired client, but its keep-alive of 0 disables the timeout.
#[test]
fn keep_alive_timeout_closes_the_connection_and_publishes_its_will() {
    let broker = TestBroker::start();
    let mut subscriber = broker.connect_subscriber("will", 0);
    let mut expired_client = broker.connect_with_options(ConnectOptions {
        keep_alive_seconds: 1,
        will_topic: Some("will"),
        ..ConnectOptions::default()
    });
    assert_eq!(subscriber.receive_publish().payload, WILL_PAYLOAD.as_bytes());
    assert_eq!(expired_client.read_packet(), None);
}

#[test]
fn only_the_connection_whose_keep_alive_expired_is_counted_as_timed_out() {
    let broker = TestBroker::start();
    let [mut idle_client, mut expired_client] = [600, 1].map(|keep_alive_seconds| {
        broker.connect_with_options(ConnectOptions { keep_alive_seconds, ..ConnectOptions::default() })
    });
    assert_eq!(expired_client.read_packet(), None);
    wait_until("the timeout is counted", || broker.get_metric("timed_out_connections_total") > 0.0);
    idle_client.send_packet(header::PINGREQ, &[]);
    idle_client.expect_packet(header::PINGRESP);
    assert_eq!(broker.get_metric("timed_out_connections_total"), 1.0);
}

#[test]
fn full_in_flight_window_blocks_no_ping_and_loses_no_message() {
    const WINDOW_SIZE: usize = 200;
    let broker = TestBroker::start();
    let mut subscriber = broker.connect_subscriber("a", 1);
    broker.publish_numbers(QOS_1, "a", 0..5000, 1000);
    let in_flight_ids: Vec<_> = (0..WINDOW_SIZE).map(|_| subscriber.receive_publish().packet_id).collect();
    subscriber.send_packet(header::PINGREQ, &[]);
    subscriber.expect_packet(header::PINGRESP);
    for packet_id in in_flight_ids {
        subscriber.send_puback(packet_id);
    }
    assert_receives(&mut subscriber, WINDOW_SIZE..5000);
}

#[test]
fn disconnects_during_a_burst_do_not_affect_other_subscribers() {
    let broker = TestBroker::start();
    let mut remaining_subscriber = broker.connect_subscriber("a", 0);
    let disconnecting_subscribers = [(); 8].map(|()| broker.connect_subscriber("a", 0));
    thread::scope(|scope| {
        scope.spawn(|| broker.publish_numbers(QOS_0, "a", 0..20_000, 100));
        for mut subscriber in disconnecting_subscribers {
            subscriber.receive_publish();
            subscriber.send_packet(header::DISCONNECT, &[]);
            subscriber.read_until_closed();
        }
    });
    assert_receives(&mut remaining_subscriber, 0..20_000);
}

#[test]
fn persistent_session_without_a_client_id_is_refused() {
    const IDENTIFIER_REJECTED: u8 = 2;
    let broker = TestBroker::start();
    let options = ConnectOptions { is_persistent: true, ..ConnectOptions::default() };
    for _ in 0..50 {
        assert_eq!(RawClient::connect_with_options(broker.port(), options).err(), Some(IDENTIFIER_REJECTED));
    }
}

#[test]
fn invalid_topic_filters_are_refused() {
    const FAILURE: u8 = 0x80;
    let broker = TestBroker::start();
    let mut client = broker.connect_client();
    for topic_filter in ["a/#/b", "a+", "", "$share/g"] {
        assert_eq!(client.subscribe(topic_filter, 0), FAILURE, "filter {topic_filter:?}");
    }
    assert_eq!(client.subscribe("$SYS/#", 0), 0);
}

#[test]
fn protocol_violations_close_the_connection_with_an_mqtt_5_reason_code() {
    const MQTT_5_CONNECT: &[u8] = b"\x10\x0d\0\x04MQTT\x05\x02\0\0\0\0\0";
    const MALFORMED_PACKET: u8 = 0x81;
    const PROTOCOL_ERROR: u8 = 0x82;
    const TOPIC_NAME_INVALID: u8 = 0x90;
    const TOPIC_ALIAS_INVALID: u8 = 0x94;
    let violations: [(&str, &[u8], u8); 7] = [
        ("control character in the topic", b"\x30\x05\0\x02a\n\0", TOPIC_NAME_INVALID),
        ("topic alias", b"\x30\x07\0\x01a\x03\x23\0\x01", TOPIC_ALIAS_INVALID),
        ("wildcard in the topic", b"\x30\x04\0\x01#\0", TOPIC_NAME_INVALID),
        ("invalid UTF-8 in the topic", b"\x30\x04\0\x01\xff\0", TOPIC_NAME_INVALID),
        ("CONNACK, on which rumqttd's decoder panics", b"\x20\x03\0\0\0", MALFORMED_PACKET),
        ("QoS 3", b"\x36\x04\0\x01a\0", MALFORMED_PACKET),
        ("second CONNECT", MQTT_5_CONNECT, PROTOCOL_ERROR),
    ];
    let broker = TestBroker::start();
    for (description, packet, expected_reason_code) in violations {
        let mut client = RawClient::open_socket(broker.port());
        client.send_bytes(&[MQTT_5_CONNECT, packet].concat());
        client.expect_packet(header::CONNACK);
        assert_eq!(client.expect_packet(header::DISCONNECT)[0], expected_reason_code, "{description}");
        assert_eq!(client.read_packet(), None, "{description}");
    }
    wait_until("every violation is counted", || broker.get_metric("malformed_packets_total") == 7.0);
}
