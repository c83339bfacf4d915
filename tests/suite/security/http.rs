//! Authorization of HTTP requests, and the rules for listeners that are not on loopback.

use std::fs;

use tempfile::TempDir;
use tidemill_tests::{ApiClient, ChildProcess, find_binary, format_loopback_address, run_browser_scenario};

use super::fixture::{
    PASSWORD_SUFFIX, ROLES, add_users, connect_as, format_password, run_tidemill, start_server_with_users,
};
use crate::server::{Server, assert_contains, assert_not_contains};

fn get_status_code(client: &ApiClient, path: &str) -> u16 {
    client.request(path, &[]).unwrap().0
}

#[test]
fn roles_are_enforced_over_http_and_a_removed_user_loses_access_immediately() {
    const BAD_USER_NAME_OR_PASSWORD: u8 = 4;
    let server = start_server_with_users();
    let create_client = |role: &str| server.http.with_login(role, &format_password(role));
    let wrong_password_client = server.http.with_login("admin", &format_password("viewer"));
    let api_paths = ["series", "samples", "bins", "events", "rejects", "status", "unknown"]
        .map(|route| format!("/api/v1/{route}"));
    for path in api_paths.iter().map(String::as_str).chain(["/metrics"]) {
        for client in [&server.http, &wrong_password_client, &create_client("unknown")] {
            assert_eq!(get_status_code(client, path), 401, "{path}");
        }
        let can_read = |role: &&str| ![401, 403].contains(&get_status_code(&create_client(role), path));
        assert_eq!(Vec::from_iter(ROLES.into_iter().filter(can_read)), ["viewer", "admin"], "{path}");
    }
    let can_delete = |role: &&str| {
        let address = format_loopback_address(server.http.port);
        let url = format!("http://{role}:{}@{address}/api/v1/readings", format_password(role));
        !matches!(ureq::delete(url).call(), Err(ureq::Error::StatusCode(401 | 403)))
    };
    assert_eq!(Vec::from_iter(ROLES.into_iter().filter(can_delete)), ["admin"]);
    for public_path in ["/", "/healthz", "/readyz"] {
        assert_eq!(get_status_code(&server.http, public_path), 200, "{public_path}");
    }
    run_browser_scenario(server.path(), &server.http_url(), "login");

    let mut viewer_connection = connect_as(server.mqtt_port, "viewer").unwrap();
    run_tidemill(server.path(), &["user", "remove", "viewer"]);
    assert_eq!(viewer_connection.read_packet(), None);
    assert_eq!(connect_as(server.mqtt_port, "viewer").err(), Some(BAD_USER_NAME_OR_PASSWORD));
    assert_eq!(get_status_code(&create_client("viewer"), "/api/v1/series"), 401);

    let user_list = run_tidemill(server.path(), &["user", "list"]);
    assert_contains(&user_list, "device  device        tele/plug/#");
    assert_not_contains(&user_list, "viewer");
    let users_toml = fs::read_to_string(server.path().join("security/users.toml")).unwrap();
    assert_contains(&users_toml, "$argon2id$");
    let (_, metrics) = create_client("admin").request("/metrics", &[]).unwrap();
    for text in [users_toml, user_list, server.process.read_output(), metrics] {
        assert_not_contains(&text, PASSWORD_SUFFIX);
    }
}

#[test]
fn loopback_listener_refuses_cross_origin_and_dns_rebinding_requests() {
    let server = Server::start(TempDir::new().unwrap(), &["up"]);
    let same_origin = format!("http://{}", format_loopback_address(server.http.port));
    for (header_name, header_value, expected_status) in [
        ("Host", "rebound.example.test", 403),
        ("Host", "localhost.example.test:8080", 403),
        ("Origin", "http://example.test", 403),
        ("Origin", "http://127.0.0.1:1", 403),
        ("Origin", "null", 403),
        ("Sec-Fetch-Site", "cross-site", 403),
        ("Origin", &same_origin, 200),
        ("Host", "localhost:8080", 200),
        ("Host", "[::1]:8080", 200),
    ] {
        let client = server.http.with_header(header_name, header_value);
        assert_eq!(
            get_status_code(&client, "/api/v1/series"),
            expected_status,
            "{header_name}: {header_value}"
        );
    }
}

/// Runs `script` in a new network namespace, where a wildcard address is reachable only through loopback.
/// `$tidemill` is the executable. Returns the output.
fn run_in_network_namespace(directory: &TempDir, script: &str) -> String {
    let script = format!(
        "ip link set lo up; export TIDEMILL_DATA_DIR={}; tidemill={}; {script}",
        directory.path().display(),
        find_binary("tidemill").display()
    );
    let mut shell = ChildProcess::spawn(directory.path(), "unshare", &["--net", "sh", "-c", &script]);
    shell.wait();
    shell.read_output()
}

#[test]
fn non_loopback_listener_requires_users_and_authentication() {
    let directory = TempDir::new().unwrap();
    for command in [
        "broker --mqtt-listen=0.0.0.0:1883",
        "api --http-listen=[::]:8080",
        "stream-writer --http-listen=0.0.0.0:8080",
    ] {
        let output = run_in_network_namespace(&directory, &format!("$tidemill {command}"));
        assert_contains(&output, "make one with `tidemill user add NAME --role admin`");
    }
    let try_publish_and_read = |server_flags: &str, publisher_flags: &str| {
        let script = format!(
            "$tidemill up --mqtt-listen=0.0.0.0:1883 --http-listen=0.0.0.0:8080 {server_flags} >/dev/null &
            until $tidemill ready 2>/dev/null; do sleep 0.1; done
            mosquitto_pub -t a -m b {publisher_flags} && echo published
            $tidemill status >/dev/null && echo read
            kill $!
            wait"
        );
        run_in_network_namespace(&directory, &script)
    };
    assert_eq!(try_publish_and_read("--published-on-loopback", ""), "published\nread\n");
    add_users(directory.path());
    let anonymous_output = try_publish_and_read("", "");
    assert_contains(&anonymous_output, "not authorised");
    assert_contains(&anonymous_output, "401");
    let admin_output = try_publish_and_read("", "-u admin -P admin-secret");
    assert!(admin_output.starts_with("published\n"), "{admin_output}");
}
