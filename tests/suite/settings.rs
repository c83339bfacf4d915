//! How flags, environment variables and the configuration file affect the services.

use std::fs;

use tempfile::TempDir;
use tidemill_tests::{
    ApiClient, ChildProcess, MqttClient, allocate_port, find_binary, format_loopback_address,
    start_mosquitto, wait_until,
};

use crate::server::{
    allocate_address, assert_contains, expect_failure, expect_success, format_broker_flag, write_config,
};

#[test]
fn http_listen_in_a_shared_file_applies_only_to_the_api() {
    let directory = TempDir::new().unwrap();
    let mqtt_address = allocate_address();
    let api = ApiClient::new(allocate_port());
    let writer_http = ApiClient::new(allocate_port());
    let config_toml = format!(
        "mqtt_listen = '{mqtt_address}'
        broker = 'mqtt://{mqtt_address}'
        http_listen = '{}'
        [health]
        stream_writer = '{}'",
        format_loopback_address(api.port),
        format_loopback_address(writer_http.port)
    );
    let config_flag = write_config(directory.path(), &config_toml);
    let spawn_service =
        |command: &str| ChildProcess::spawn_tidemill(directory.path(), &[command, &config_flag]);
    let mut services = ["broker", "stream-writer", "bucket-writer"].map(spawn_service);
    writer_http.wait_until_ready();
    let _api_process = spawn_service("api");
    api.wait_until_ready();
    wait_until("every service reports its status", || {
        api.query_json("status")["services"].as_array().unwrap().len() >= 4
    });
    assert!(services.iter_mut().all(ChildProcess::is_running));
}

#[test]
fn gateway_logs_a_warning_if_the_broker_has_no_writer() {
    let directory = TempDir::new().unwrap();
    let mqtt_port = allocate_port();
    let _broker = start_mosquitto(directory.path(), mqtt_port);
    let gateway =
        ChildProcess::spawn_tidemill(directory.path(), &["gateway", &format_broker_flag(mqtt_port)]);
    let device = MqttClient::connect(mqtt_port);
    wait_until("the gateway logs the missing writer", || {
        device.publish("tidemill/in/lab/bench/level", "1");
        gateway.read_output().contains("nothing is being stored by a stream-writer")
    });
}

#[test]
fn simulator_runs_without_a_usable_data_directory() {
    let directory = TempDir::new().unwrap();
    let brickd_address = allocate_address();
    let regular_file = directory.path().join("file");
    fs::write(&regular_file, "").unwrap();
    let arguments =
        ["sim", "office", "--listen", &brickd_address, "--data-dir", regular_file.to_str().unwrap()];
    let mut simulator = ChildProcess::spawn(directory.path(), find_binary("tidemill"), &arguments);
    simulator.wait_for_line("is listening");
    expect_success(ChildProcess::spawn_tidemill(
        directory.path(),
        &["edge", "discover", "--brickd", &brickd_address],
    ));
    assert!(simulator.is_running(), "the simulator exited:\n{}", simulator.read_output());
}

#[test]
fn user_add_prints_the_path_of_the_users_file() {
    let directory = TempDir::new().unwrap();
    let output = expect_success(ChildProcess::spawn_tidemill(
        directory.path(),
        &["user", "add", "ada", "--role=admin"],
    ));
    assert_contains(&output, directory.path().join("security/users.toml").to_str().unwrap());
}

/// Writes a URL without a listener to `<directory>/api-url`. Returns its address, which `status` names when
/// it fails to connect.
fn write_api_url_file(directory: &TempDir) -> String {
    let address = allocate_address();
    fs::write(directory.path().join("api-url"), format!("http://{address}")).unwrap();
    address
}

#[test]
fn file_flag_overrides_the_environment_variable() {
    let directory = TempDir::new().unwrap();
    let expected_address = write_api_url_file(&directory);
    let arguments = [
        &format!("TIDEMILL_API=http://{}", allocate_address()),
        &find_binary("tidemill").display().to_string(),
        "status",
        &format!("--api-file={}", directory.path().join("api-url").display()),
    ];
    assert_contains(
        &expect_failure(ChildProcess::spawn(directory.path(), "env", &arguments)),
        &expected_address,
    );
}

#[test]
fn relative_path_is_resolved_against_the_directory_of_the_configuration_file() {
    let directory = TempDir::new().unwrap();
    let expected_address = write_api_url_file(&directory);
    let config_flag = write_config(directory.path(), "api_file = 'api-url'");
    let arguments = ["--chdir=/", &find_binary("tidemill").display().to_string(), "status", &config_flag];
    assert_contains(
        &expect_failure(ChildProcess::spawn(directory.path(), "env", &arguments)),
        &expected_address,
    );
}
