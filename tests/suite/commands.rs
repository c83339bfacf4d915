//! Startup, shutdown and the error messages of the commands.

use std::net::TcpListener;

use rustix::process::Signal;
use tempfile::TempDir;
use tidemill_tests::{ApiClient, ChildProcess, Pipeline, Topology, allocate_port};

use crate::server::{
    Server, allocate_address, assert_contains, assert_not_contains, expect_failure, expect_success,
    format_broker_flag, format_http_flag, format_mqtt_flag, start_office_simulator, write_config,
};

/// The password in this file's URLs, which no output may contain.
const PASSWORD: &str = "hunter2";

#[test]
fn every_service_serves_its_health_endpoints_and_shuts_down_cleanly() {
    let pipeline = Pipeline::start(Topology::Embedded, 0);
    let (_simulator, brickd_address) = start_office_simulator(pipeline.path(), &[]);
    let broker_flag = format_broker_flag(pipeline.mqtt_port);
    let mqtt_flag = format_mqtt_flag(allocate_port());
    for command in [
        &["broker", &mqtt_flag][..],
        &["edge", &broker_flag, "--brickd", &brickd_address],
        &["stream-writer", &broker_flag],
        &["bucket-writer", &broker_flag],
        &["api", &broker_flag],
        &["up", &mqtt_flag],
        &["up", &broker_flag],
        &["sim", "office", "--listen", &allocate_address()],
    ] {
        for signal in [Signal::TERM, Signal::INT] {
            let directory = TempDir::new().unwrap();
            let http = ApiClient::new(allocate_port());
            let http_flag = format_http_flag(http.port);
            let mut service =
                ChildProcess::spawn_tidemill(directory.path(), &[command, &[&http_flag]].concat());
            http.wait_until_ready();
            expect_success(pipeline.spawn_tidemill(&["ready", &http_flag]));
            assert_eq!(http.request("/healthz", &[]).unwrap().0, 200, "{command:?}");
            assert!(http.request("/metrics", &[]).unwrap().1.ends_with("# EOF\n"), "{command:?}");
            service.send_signal(signal);
            let output = expect_success(service);
            assert_not_contains(&output, "WARN");
            assert_not_contains(&output, "panic");
        }
    }
}

#[test]
fn up_stores_the_final_readings_of_its_edge_during_shutdown() {
    let directory = TempDir::new().unwrap();
    let (_simulator, brickd_address) = start_office_simulator(directory.path(), &[]);
    let mut server = Server::start(directory, &["up", "--brickd", &brickd_address]);
    server.http.wait_for_samples("office/Snd/sound_intensity", 5);
    assert!(server.process.stop(Signal::TERM).success());
    let _api_process = ChildProcess::spawn_tidemill(
        server.path(),
        &["api", &format_http_flag(server.http.port), &format_broker_flag(server.mqtt_port)],
    );
    assert_eq!(server.http.wait_for_samples("office/Snd/online", 1).value, [1.0, 0.0]);
}

#[test]
fn startup_error_exits_with_one_line_that_names_the_cause() {
    let directory = TempDir::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let used_address = listener.local_addr().unwrap().to_string();
    let free_address = allocate_address();
    let assert_fails = |arguments: &[&str], expected_cause: &str| {
        let mut process = ChildProcess::spawn_tidemill(directory.path(), arguments);
        let status = process.wait();
        let output = process.read_output();
        assert_eq!(status.code(), Some(1), "{arguments:?}: {output}");
        assert_eq!(output.lines().count(), 1, "{arguments:?}: {output}");
        assert_contains(&output, expected_cause);
        assert_not_contains(&output, PASSWORD);
    };
    let address_in_use = format!("cannot listen on {used_address}: Address already in use");
    assert_fails(&["broker", "--mqtt-listen", &used_address], &address_in_use);
    assert_fails(
        &["up", "--mqtt-listen", &free_address, "--http-listen", &used_address],
        "choose another address with --http-listen",
    );
    assert_fails(&["sim", "office", "--listen", &used_address], &address_in_use);
    assert_fails(&["sim", "office", "--replay", "absent.csv"], "cannot replay absent.csv: No such file");
    assert_fails(
        &["tap", &format!("--broker=mqtt://me:hunter2@{free_address}")],
        &format!("cannot reach the broker at mqtt://{free_address}: Connection refused"),
    );
    assert_fails(&["edge", "--broker=http://me:hunter2@host"], "must look like mqtt://HOST:PORT");
    assert_fails(&["edge", "--site=a/b"], "--site \"a/b\": a name cannot contain '/'");
    assert_fails(&["api", "--store=postgres://me:hunter2@host"], "--store is not a MongoDB URI");
    assert_fails(&["bucket-writer", "--bucket-size=0"], "--bucket-size must be from 1");
    assert_fails(
        &["api", &write_config(directory.path(), "\nstoer = 'mongodb://me:hunter2@host'")],
        "tidemill.toml, line 2: unknown field `stoer`",
    );
    assert_fails(
        &["edge", &write_config(directory.path(), "flush_interval = 'soon'")],
        "tidemill.toml, line 1: \"soon\" is not a duration",
    );
    assert_fails(&["ready", "--http-listen", &free_address], "cannot reach");
}

#[test]
fn misspelled_flag_is_reported_with_a_suggestion() {
    let directory = TempDir::new().unwrap();
    let output = expect_failure(ChildProcess::spawn_tidemill(directory.path(), &["up", "--brickdd", "x"]));
    assert_contains(&output, "a similar argument exists: '--brickd'");
}

/// In each configuration, `# here` marks the line that the error must name.
#[test]
fn config_check_reports_the_line_of_an_invalid_setting() {
    let directory = TempDir::new().unwrap();
    let alert = "[[alert]]\nname = 'a'\nmatch = 'lab'\nabove = 1\n\n[[alert]]";
    let notify = "[notify]\nsmtp = 'smtp://127.0.0.1'\nfrom = 'a@example.com'\nto = ['b@example.com']";
    let mapping = "[[mapping]]\ntopic = '{site}/{device}'\n\n[[mapping]]";
    for (config_toml, expected_cause) in [
        (
            format!("{alert} # here\nname = 'b'\nmatch = 'lab'"),
            "[[alert]] \"b\": exactly one condition is required",
        ),
        (format!("{alert}\nmatch = 'lab'\nname = 'a' # here\nabove = 2"), "name must be unique"),
        (
            format!("{alert}\nname = 'b'\nmatch = 'lab'\nabove = 2\nhysteresis = -1 # here"),
            "hysteresis must be between 0 and",
        ),
        (format!("{notify}\n[[report]]\nname = 'r'\nmatch = 'lab'\ntimezone = 'Bonn' # here"), "Bonn"),
        (format!("{notify}\nwebhook = 'hunter2' # here"), "[notify]: webhook must be"),
        (format!("{mapping} # here\ntopic = 'a'"), "[[mapping]] for \"a\": the site is missing"),
        (
            format!(
                "{mapping}\ntopic = '{{site}}/{{device}}'\nfields = [\n{{}},\n{{ valid = [2, 1] }}, # here\n]"
            ),
            "valid",
        ),
        ("[gateway.presets.zigbee]\n[gateway.presets.zigbe] # here".to_owned(), "no preset"),
        ("[[series]]\nmatch = 'a'\n[[series]]\nmatch = 'a/#' # here".to_owned(), "[[series]] for"),
        ("[devices.a]\n[devices.0O] # here".to_owned(), "invalid character"),
        ("[devices.a.metrics]\nmotion = 'm'\ntouch_12 = 'x' # here".to_owned(), "no bricklet has"),
        ("\nsite = 'a/b' # here".to_owned(), "cannot contain"),
        ("\nsource = 'a/b' # here".to_owned(), "cannot contain"),
        ("\nbrickd = 'hunter2@host:port' # here".to_owned(), "brickd"),
        ("\nbucket-size = 0 # here".to_owned(), "must be from 1"),
        ("\nbroker = 'http://me:hunter2@host' # here".to_owned(), "must look like"),
        ("\nstore = 'postgres://me:hunter2@host' # here".to_owned(), "not a MongoDB URI"),
        ("\nlabels_file = 'absent.csv' # here".to_owned(), "cannot read the labels"),
    ] {
        let config_flag = write_config(directory.path(), &config_toml);
        let output = expect_failure(ChildProcess::spawn_tidemill(
            directory.path(),
            &["config", "check", &config_flag],
        ));
        let line_number = config_toml.lines().position(|line| line.ends_with("# here")).unwrap() + 1;
        assert_contains(&output, &format!("tidemill.toml, line {line_number}: "));
        assert_contains(&output, expected_cause);
        assert_not_contains(&output, PASSWORD);
    }
}

#[test]
fn unreachable_servers_are_logged_without_their_passwords() {
    let directory = TempDir::new().unwrap();
    let broker_address = allocate_address();
    let store_address = allocate_address();
    let arguments = [
        "stream-writer",
        &format!("--broker=mqtt://me:hunter2@{broker_address}"),
        &format!("--store=mongodb://me:hunter2@{store_address}/db"),
    ];
    let mut writer = ChildProcess::spawn_tidemill(directory.path(), &arguments);
    writer.wait_for_line(&format!("cannot reach the broker at mqtt://{broker_address}: Connection refused"));
    writer.wait_for_line(&format!("cannot use MongoDB at {store_address}: Connection refused"));
    writer.send_signal(Signal::TERM);
    let output = expect_success(writer);
    assert_eq!(output.lines().count(), 2, "{output}");
    assert_not_contains(&output, PASSWORD);
}
