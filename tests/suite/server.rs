//! Runs single `tidemill` commands outside a `Pipeline`.

use std::{fs, path::Path};

use tempfile::TempDir;
use tidemill_tests::{ApiClient, ChildProcess, allocate_port, format_loopback_address, wait_until};

/// A command with an MQTT and an HTTP listener: `up`, `demo` or `broker`.
/// Fields are dropped in order, so the process ends before its directory is deleted.
pub struct Server {
    pub process: ChildProcess,
    pub mqtt_port: u16,
    pub http: ApiClient,
    pub directory: TempDir,
}

impl Server {
    /// Appends the listener flags to `arguments`, and waits until the process is ready.
    pub fn start(directory: TempDir, arguments: &[&str]) -> Server {
        let mqtt_port = allocate_port();
        let http = ApiClient::new(allocate_port());
        let listener_flags: [&str; 2] = [&format_mqtt_flag(mqtt_port), &format_http_flag(http.port)];
        let process = ChildProcess::spawn_tidemill(directory.path(), &[arguments, &listener_flags].concat());
        http.wait_until_ready();
        Server { process, mqtt_port, http, directory }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn http_url(&self) -> String {
        format!("http://{}/", format_loopback_address(self.http.port))
    }
}

pub fn allocate_address() -> String {
    format_loopback_address(allocate_port())
}

pub fn format_mqtt_flag(port: u16) -> String {
    format!("--mqtt-listen={}", format_loopback_address(port))
}

pub fn format_http_flag(port: u16) -> String {
    format!("--http-listen={}", format_loopback_address(port))
}

pub fn format_broker_flag(port: u16) -> String {
    format!("--broker=mqtt://{}", format_loopback_address(port))
}

/// Writes `<directory>/tidemill.toml`, and returns the `--config` flag for it.
pub fn write_config(directory: &Path, config_toml: &str) -> String {
    let path = directory.join("tidemill.toml");
    fs::write(&path, config_toml).unwrap();
    format!("--config={}", path.display())
}

/// Starts `tidemill sim office` with `flags`. Returns the process and the address of its brickd.
pub fn start_office_simulator(directory: &Path, flags: &[&str]) -> (ChildProcess, String) {
    let address = allocate_address();
    let simulator =
        ChildProcess::spawn_tidemill(directory, &[&["sim", "office", "--listen", &address], flags].concat());
    simulator.wait_for_line("listening");
    (simulator, address)
}

/// Starts a stopped process again, and waits until this run has printed `text`.
#[track_caller]
pub fn restart_and_wait_for_output(process: &mut ChildProcess, text: &str) {
    let previous_count = process.read_output().matches(text).count();
    process.start();
    wait_until(&format!("the restarted process prints {text:?}"), || {
        process.read_output().matches(text).count() > previous_count
    });
}

/// Waits for `process` to exit with status 0, and returns its output.
#[track_caller]
pub fn expect_success(mut process: ChildProcess) -> String {
    let status = process.wait();
    let output = process.read_output();
    assert!(status.success(), "{} failed with {status}:\n{output}", process.name);
    output
}

/// Waits for `process` to exit with an error status, and returns its output.
#[track_caller]
pub fn expect_failure(mut process: ChildProcess) -> String {
    let status = process.wait();
    let output = process.read_output();
    assert!(!status.success(), "{} succeeded unexpectedly:\n{output}", process.name);
    output
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

#[track_caller]
pub fn assert_not_contains(text: &str, unexpected: &str) {
    assert!(!text.contains(unexpected), "unexpected {unexpected:?} in:\n{text}");
}
