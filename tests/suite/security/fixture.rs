//! One user for each role. A user is named after its role, and has the password `<role>-secret`.

use std::{fs, path::Path};

use tempfile::TempDir;
use tidemill_tests::{
    ChildProcess,
    raw::{ConnectOptions, RawClient},
};

use crate::server::{Server, expect_success};

pub const ROLES: [&str; 6] = ["edge", "device", "writer", "api", "viewer", "admin"];

/// The end of every password, which no output may contain.
pub const PASSWORD_SUFFIX: &str = "-secret";

pub fn format_password(role: &str) -> String {
    format!("{role}{PASSWORD_SUFFIX}")
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn run_tidemill(directory: &Path, arguments: &[&str]) -> String {
    expect_success(ChildProcess::spawn_tidemill(directory, arguments))
}

pub fn add_users(directory: &Path) {
    let password_path = directory.join("password");
    let password_flag = format!("--password-file={}", password_path.display());
    for role in ROLES {
        // `user add` must strip the line ending.
        fs::write(&password_path, format_password(role) + "\r\n").unwrap();
        let mut arguments = vec!["user", "add", role, "--role", role, &password_flag];
        match role {
            "edge" => arguments.push("--site=lab"),
            "device" => arguments.push("--topic=tele/plug/#"),
            _ => {}
        }
        run_tidemill(directory, &arguments);
    }
}

pub fn start_server_with_users() -> Server {
    let directory = TempDir::new().unwrap();
    add_users(directory.path());
    Server::start(directory, &["up"])
}

/// Uses one client ID for all users, since the broker must keep the sessions of different users separate.
pub fn connect_as(mqtt_port: u16, role: &str) -> Result<RawClient, u8> {
    connect_with_credentials(
        mqtt_port,
        role,
        ConnectOptions { client_id: "common id", ..ConnectOptions::default() },
    )
}

pub fn connect_with_credentials(
    mqtt_port: u16,
    role: &str,
    options: ConnectOptions,
) -> Result<RawClient, u8> {
    let password = format_password(role);
    RawClient::connect_with_options(
        mqtt_port,
        ConnectOptions { credentials: Some((role, &password)), ..options },
    )
}
