//! A broker that leaves the RETAIN flag set on live messages.

use std::{
    io::{self, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use tidemill_tests::{
    MqttClient, Pipeline, Topology, allocate_port, format_loopback_address,
    raw::{RETAIN, encode_packet, header},
    start_mosquitto, wait_until,
};

use super::fixture::{format_stored_series, ingest_messages};
use crate::server::{format_broker_flag, format_http_flag};

/// Copies packets until a socket closes, and sets the flag of each PUBLISH.
fn copy_with_retain_flag(broker: &TcpStream, mut client: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(broker);
    let mut byte = [0];
    loop {
        reader.read_exact(&mut byte)?;
        let first_byte = if byte[0] & 0xF0 == header::PUBLISH { byte[0] | RETAIN } else { byte[0] };
        let mut body_length = 0;
        for shift in [0, 7, 14, 21] {
            reader.read_exact(&mut byte)?;
            body_length |= usize::from(byte[0] & 0x7F) << shift;
            if byte[0] < 0x80 {
                break;
            }
        }
        let mut body = vec![0; body_length];
        reader.read_exact(&mut body)?;
        client.write_all(&encode_packet(first_byte, &body))?;
    }
}

/// The proxy's threads end with the test process.
fn start_proxy(port: u16, broker_port: u16) {
    let listener = TcpListener::bind(format_loopback_address(port)).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(broker) = TcpStream::connect(format_loopback_address(broker_port)) else { continue };
            thread::spawn(move || {
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let _ = io::copy(&mut &client, &mut &broker);
                        let _ = broker.shutdown(Shutdown::Both);
                    });
                    let _ = copy_with_retain_flag(&broker, &client);
                    let _ = client.shutdown(Shutdown::Both);
                });
            });
        }
    });
}

#[test]
fn writers_gateway_and_status_work_although_live_messages_have_the_retain_flag() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    let broker_port = allocate_port();
    pipeline.broker = Some(start_mosquitto(pipeline.path(), broker_port));
    start_proxy(pipeline.mqtt_port, broker_port);
    let client = MqttClient::connect(broker_port);
    assert!(client.publish_retained("tidemill/in/a/old/t", "5"));
    pipeline.add_writers(1);
    let _gateway = pipeline.spawn_tidemill(&[
        "gateway",
        &format_broker_flag(pipeline.mqtt_port),
        &format_http_flag(allocate_port()),
    ]);
    wait_until("the gateway records", || {
        client.publish("tidemill/in/b/ready/t", "1") && pipeline.api.get_samples("b/ready/t").is_ok()
    });

    assert!(client.publish_retained("tidemill/in/a/live/t", "21.5"));
    ingest_messages(&pipeline, &[]);
    assert_eq!(format_stored_series(&pipeline, "a"), "live/t [21.5]\n");
    // The API computes a skew only from a live status report.
    wait_until("the gateway's skew is known", || {
        pipeline.api.query_json("status")["sources"][0]["skew"].is_number()
    });
}
