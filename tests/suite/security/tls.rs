//! TLS with the private certificate authority that `tidemill certs` creates.

use std::fs;

use tempfile::TempDir;
use tidemill_tests::{
    ApiClient, ChildProcess, allocate_port, find_binary, format_loopback_address, raw::RawClient, wait_until,
};

use super::fixture::{PASSWORD_SUFFIX, add_users, format_password, run_tidemill};
use crate::server::{
    Server, allocate_address, assert_contains, assert_not_contains, expect_failure, expect_success,
    format_http_flag, format_mqtt_flag, start_office_simulator,
};

#[test]
fn every_client_connects_over_tls_only_if_it_trusts_the_private_ca() {
    let temporary_directory = TempDir::new().unwrap();
    let directory = temporary_directory.path();
    let format_path = |name: &str| directory.join(name).display().to_string();
    let api = ApiClient::new(allocate_port());
    let mqtts_port = allocate_port();
    let mqtts_address = format_loopback_address(mqtts_port);
    let https_address = allocate_address();
    let edge_config_path = format_path("pi.toml");
    add_users(directory);
    run_tidemill(directory, &["certs"]);
    run_tidemill(
        directory,
        &["edge", "enroll", "pi", "--host", &mqtts_address, "--site=lab", "--output", &edge_config_path],
    );
    // Adding a host must keep the earlier hosts, and the authority that the enrolled edge trusts.
    run_tidemill(directory, &["certs", "--host", "sensors.lan"]);
    assert_contains(&run_tidemill(directory, &["certs", "--host", "192.0.2.7"]), "sensors.lan");

    // A failed enrollment must not leave its user behind.
    expect_failure(ChildProcess::spawn_tidemill(
        directory,
        &["edge", "enroll", "x", "--host=localhost", "--output=/dev/null/x"],
    ));
    assert_not_contains(&run_tidemill(directory, &["user", "list"]), "\nx ");
    let unknown_host_error =
        expect_failure(ChildProcess::spawn_tidemill(directory, &["edge", "enroll", "x", "--host=other.lan"]));
    assert_contains(&unknown_host_error, "`tidemill certs --host other.lan`");

    let broker = ChildProcess::spawn_tidemill(
        directory,
        &["broker", &format_mqtt_flag(allocate_port()), "--mqtts-listen", &mqtts_address],
    );
    broker.wait_for_line("listening");
    // A stalled TLS handshake must not block other connections.
    let _stalled_handshake = RawClient::open_socket(mqtts_port);
    let ca_path = format_path("security/ca.pem");
    let spawn_as = |role: &str, command: &[&str]| {
        let url_path = format_path(role);
        fs::write(&url_path, format!("mqtts://{role}:{}@localhost:{mqtts_port}\n", format_password(role)))
            .unwrap();
        ChildProcess::spawn_tidemill(
            directory,
            &[command, &["--broker-file", &url_path, "--ca-file", &ca_path]].concat(),
        )
    };
    let _services = [
        spawn_as("writer", &["stream-writer"]),
        spawn_as("writer", &["bucket-writer"]),
        spawn_as("api", &["api", &format_http_flag(api.port), "--https-listen", &https_address]),
    ];
    let tap = spawn_as("viewer", &["tap"]);
    let (_simulator, brickd_address) = start_office_simulator(directory, &[]);
    let _edge = ChildProcess::spawn(
        directory,
        find_binary("tidemill-edge"),
        &["--config", &edge_config_path, "--brickd", &brickd_address, "--data-dir", &format_path("pi")],
    );
    api.with_login("viewer", "viewer-secret").wait_for_samples("lab/Snd/sound_intensity", 1);
    tap.wait_for_line("tidemill/v1/ack/lab/pi");

    let api_flag = format!("--api=https://viewer:viewer-secret@{https_address}");
    wait_until("status lists the edge", || {
        run_tidemill(directory, &["status", &api_flag, "--ca-file", &ca_path]).contains("lab/pi")
    });
    let subscriber_flags = format!(
        "-h localhost -p {mqtts_port} --cafile {ca_path} -u viewer -P viewer-secret -t tidemill/live/# -C 1"
    );
    expect_success(ChildProcess::spawn(
        directory,
        "mosquitto_sub",
        &Vec::from_iter(subscriber_flags.split(' ')),
    ));

    let broker_flag = format!("--broker=mqtts://viewer:viewer-secret@{mqtts_address}");
    for arguments_without_ca in [["status", &api_flag], ["tap", &broker_flag]] {
        let error = expect_failure(ChildProcess::spawn_tidemill(directory, &arguments_without_ca));
        assert_contains(&error, "UnknownIssuer");
        assert_not_contains(&error, PASSWORD_SUFFIX);
    }
}

#[test]
fn mongodb_store_connects_over_tls_with_a_private_ca() {
    let mongod_directory = TempDir::new().unwrap();
    let format_path = |name: &str| mongod_directory.path().join(name).display().to_string();
    let mongod_port = allocate_port();
    run_tidemill(mongod_directory.path(), &["certs"]);
    let ca_path = format_path("security/ca.pem");
    // mongod reads its certificate and its key from one file.
    let identity_path = format_path("identity.pem");
    let identity_pem =
        ["security/cert.pem", "security/key.pem"].map(|name| fs::read(format_path(name)).unwrap());
    fs::write(&identity_path, identity_pem.concat()).unwrap();
    let mongod_flags = [
        &format!("--dbpath={}", mongod_directory.path().display()),
        &format!("--port={mongod_port}"),
        "--nounixsocket",
        "--tlsMode=requireTLS",
        &format!("--tlsCertificateKeyFile={identity_path}"),
        &format!("--tlsCAFile={ca_path}"),
        "--tlsAllowConnectionsWithoutCertificates",
    ];
    let _mongod = ChildProcess::spawn(mongod_directory.path(), "mongod", &mongod_flags);
    let uri_path = format_path("uri");
    fs::write(&uri_path, format!("mongodb://localhost:{mongod_port}/db?tls=true&tlsCAFile={ca_path}"))
        .unwrap();
    // The server becomes ready only after it has connected to the store.
    Server::start(TempDir::new().unwrap(), &["up", "--store-file", &uri_path]);
}
