//! Topic permissions of each role, in the embedded broker and in the ACL for Mosquitto.

use std::{fs, iter};

use serde_json::Value;
use tempfile::TempDir;
use tidemill_tests::{
    ApiClient, ChildProcess, allocate_port, format_loopback_address,
    raw::{ConnectOptions, QOS_0, RawClient, header},
    wait_until_ok,
};

use super::fixture::{ROLES, connect_as, connect_with_credentials, format_password, start_server_with_users};
use crate::server::{expect_success, format_http_flag, start_office_simulator};

/// Returns the roles that satisfy `is_allowed`, separated by spaces.
fn list_allowed_roles(is_allowed: impl Fn(&str) -> bool) -> String {
    Vec::from_iter(ROLES.into_iter().filter(|role| is_allowed(role))).join(" ")
}

#[test]
fn each_role_can_publish_only_to_its_permitted_topics() {
    const END_MARKER: &str = "end";
    let server = start_server_with_users();
    let mut observer =
        RawClient::connect(server.mqtt_port).with_subscription("$SYS/#", 0).with_subscription("#", 0);
    let mut clients = ROLES.map(|role| connect_as(server.mqtt_port, role).unwrap());
    for (topic, expected_roles) in [
        ("tidemill/v1/stream/lab/edge", "edge admin"),
        ("tidemill/v1/event/lab/edge", "edge admin"),
        ("tidemill/v1/stream/lab/other", "admin"),
        ("tidemill/v1/stream/office/edge", "admin"),
        ("tidemill/v1/ack/lab/edge", "writer"),
        ("tidemill/v1/ack/lab/other", "writer"),
        ("tidemill/claim/x", "writer"),
        ("tidemill/status/source/lab/edge/online", "edge admin"),
        ("tidemill/status/source/lab/other", "admin"),
        ("tidemill/status/stream-writer/x", "writer admin"),
        ("tidemill/status/api/x", "api admin"),
        ("tidemill/in/lab/device", "device admin"),
        ("tidemill/in/lab/device/t", "device admin"),
        ("tidemill/in/lab/other", "admin"),
        ("tidemill/lines/lab/device", "device admin"),
        ("tidemill/lines/lab/other", "admin"),
        ("tidemill/alert/rule/lab/a/t", "api admin"),
        ("tidemill/live/lab/a/t", "admin"),
        ("tele/plug/SENSOR", "device admin"),
        ("tele/other/SENSOR", "admin"),
        ("$SYS/x", "admin"),
    ] {
        for (client, role) in clients.iter_mut().zip(ROLES) {
            client.publish(QOS_0, topic, role);
            client.wait_until_routed();
        }
        observer.publish(QOS_0, topic, END_MARKER);
        let publishing_roles: Vec<_> = iter::repeat_with(|| observer.receive_publish())
            .filter(|message| message.topic == topic)
            .map(|message| String::from_utf8(message.payload).unwrap())
            .take_while(|payload| payload != END_MARKER)
            .collect();
        assert_eq!(publishing_roles.join(" "), expected_roles, "publish to {topic}");

        let can_register_will = |role: &str| {
            let options = ConnectOptions { will_topic: Some(topic), ..ConnectOptions::default() };
            // DISCONNECT discards the will, so that the observer does not receive it.
            connect_with_credentials(server.mqtt_port, role, options)
                .map(|mut client| client.send_packet(header::DISCONNECT, &[]))
                .is_ok()
        };
        assert_eq!(list_allowed_roles(can_register_will), expected_roles, "will on {topic}");
    }
    server.process.wait_for_line("the user viewer may not publish to");
}

#[test]
fn each_role_can_subscribe_only_to_its_permitted_topics() {
    let server = start_server_with_users();
    for (topic_filter, expected_roles) in [
        ("tidemill/v1/ack/lab/edge", "edge viewer admin"),
        ("tidemill/v1/ack/lab/+", "viewer admin"),
        ("tidemill/v1/ack/+/edge", "viewer admin"),
        ("tidemill/v1/ack/lab/edge/#", "viewer admin"),
        ("tidemill/v1/stream/#", "writer viewer admin"),
        ("$share/tidemill-stream/tidemill/v1/stream/#", "writer"),
        ("$share/tidemill-event/tidemill/v1/event/#", "writer"),
        ("$share/tidemill-event/#", ""),
        ("$share/mine/#", "admin"),
        ("tidemill/status/#", "api viewer admin"),
        ("tidemill/live/#", "viewer admin"),
        ("tele/plug/+", "device viewer admin"),
        ("tele/+/SENSOR", "viewer admin"),
        ("#", "viewer admin"),
    ] {
        let can_subscribe =
            |role: &str| connect_as(server.mqtt_port, role).unwrap().subscribe(topic_filter, 0) == 0;
        assert_eq!(list_allowed_roles(can_subscribe), expected_roles, "subscribe to {topic_filter}");
    }
}

/// Starts Mosquitto with `deploy/mosquitto/acl`, and a user for each role and for the gateway.
fn spawn_mosquitto_with_acl(directory: &TempDir, mqtt_port: u16) -> ChildProcess {
    let password_path = directory.path().join("passwords");
    let entries = ROLES.iter().chain(&["gateway"]).map(|role| format!("{role}:{}\n", format_password(role)));
    fs::write(&password_path, String::from_iter(entries)).unwrap();
    expect_success(ChildProcess::spawn(
        directory.path(),
        "mosquitto_passwd",
        &["-U", password_path.to_str().unwrap()],
    ));
    let acl_path = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/mosquitto/acl");
    let config_path = directory.path().join("mosquitto.conf");
    let config_text = format!(
        "user root\nlistener {mqtt_port} 127.0.0.1\npassword_file {}\nacl_file {acl_path}\n",
        password_path.display()
    );
    fs::write(&config_path, config_text).unwrap();
    ChildProcess::spawn(directory.path(), "mosquitto", &["-c", config_path.to_str().unwrap()])
}

#[test]
fn mosquitto_acl_permits_the_pipeline_and_denies_forged_batches_and_acks() {
    let directory = TempDir::new().unwrap();
    let mqtt_port = allocate_port();
    let broker_address = format_loopback_address(mqtt_port);
    let api = ApiClient::new(allocate_port());
    let _mosquitto = spawn_mosquitto_with_acl(&directory, mqtt_port);
    let spawn_as = |role: &str, command: &[&str]| {
        let broker_flag = format!("--broker=mqtt://{role}:{}@{broker_address}", format_password(role));
        ChildProcess::spawn_tidemill(directory.path(), &[command, &[&broker_flag]].concat())
    };
    let (_simulator, brickd_address) = start_office_simulator(directory.path(), &[]);
    let _services = [
        spawn_as("edge", &["edge", "--brickd", &brickd_address]),
        spawn_as("writer", &["stream-writer"]),
        spawn_as("writer", &["bucket-writer"]),
        spawn_as("api", &["api", &format_http_flag(api.port)]),
    ];
    api.wait_for_samples("office/Snd/sound_intensity", 1);
    wait_until_ok(|| {
        let status: Value = api.get("status", &[])?;
        let has_all_services = status["services"].as_array().unwrap().len() == 3;
        (has_all_services && status["sources"][0]["gauges"]["backlog_batches"] == 0).ok_or(status.to_string())
    });

    // The writer publishes last, so its ack arrives first only if every other publish is denied.
    let mut observer = connect_as(mqtt_port, "viewer").unwrap().with_subscription("tidemill/v1/+/lab/+", 0);
    for role in ["viewer", "edge", "device", "api", "writer"] {
        let mut client = connect_with_credentials(mqtt_port, role, ConnectOptions::default()).unwrap();
        for topic in
            ["tidemill/v1/stream/lab/viewer", "tidemill/v1/stream/lab/other", "tidemill/v1/ack/lab/other"]
        {
            client.publish(QOS_0, topic, role);
        }
        client.wait_until_routed();
    }
    let first_message = observer.receive_publish();
    assert_eq!(first_message.topic, "tidemill/v1/ack/lab/other");
    assert_eq!(first_message.payload, b"writer");

    let _gateway = spawn_as("gateway", &["gateway"]);
    let mut device = connect_as(mqtt_port, "device").unwrap();
    wait_until_ok(|| {
        device.publish(QOS_0, "tidemill/in/lab/device/level", "1");
        api.get_samples("lab/device/level")
    });

    let wrong_password_flag = format!("--broker=mqtt://viewer:wrong@{broker_address}");
    ChildProcess::spawn_tidemill(directory.path(), &["tap", &wrong_password_flag])
        .wait_for_line("refuses the name or the password");
    spawn_as("api", &["stream-writer"]).wait_for_line("publish and subscribe to tidemill/claim/#");
}
