//! `tidemill gateway try`, which prints the readings of one message without storing them.

use tempfile::TempDir;
use tidemill_tests::ChildProcess;

use crate::server::{assert_contains, expect_failure, expect_success, write_config};

fn spawn_dry_run(directory: &TempDir, config_toml: &str, topic: &str, payload: &str) -> ChildProcess {
    let config_flag = write_config(directory.path(), config_toml);
    ChildProcess::spawn_tidemill(directory.path(), &["gateway", "try", topic, payload, &config_flag])
}

/// Concatenates the TOML blocks of `docs/gateway.md`.
fn read_documented_config() -> String {
    let page = include_str!("../../../docs/gateway.md");
    page.split("```toml\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect()
}

#[test]
fn documented_mapping_converts_the_documented_message() {
    let directory = TempDir::new().unwrap();
    let payload =
        r#"{"deviceId":1,"eventTimestamp":"12/30/2022 10:53:05 PM","temperature":71.3,"unit":"Fahrenheit"}"#;
    let output =
        expect_success(spawn_dry_run(&directory, &read_documented_config(), "inn/3/events", payload));
    assert_contains(&output, "inn/1/temperature = 71.3 °F at 2022-12-31T03:53:05Z, holds for 15s, floor=3");
}

#[test]
fn message_without_readings_fails_with_the_reason() {
    let directory = TempDir::new().unwrap();
    let config_toml = read_documented_config();
    for (topic, payload, expected_reason) in [
        ("inn/3/events", r#"{"temperature":1}"#, "the message has no field \"deviceId\" to name the device"),
        (
            "tidemill/in/a/b/t",
            "warm",
            "Rejected for a/b/t: the value is neither a number nor an on or off word",
        ),
        ("tidemill/in/a/b", "{}}[", "records none of its fields"),
        ("unmapped/topic", "1", "No mapping applies"),
    ] {
        assert_contains(
            &expect_failure(spawn_dry_run(&directory, &config_toml, topic, payload)),
            expected_reason,
        );
    }
}

#[test]
fn shelly_topic_prefix_may_have_several_levels() {
    let directory = TempDir::new().unwrap();
    let notification = r#"{"method":"NotifyStatus","params":{"temperature:0":{"tC":21}}}"#;
    let status = r#"{"id":0,"tC":21}"#;
    for (prefix, topic, payload, expected_output) in [
        ("home", "home/hall/plug/events/rpc", notification, "shelly/hall_plug/temperature_0 = 21 °C"),
        ("home", "home/hall/plug/status/temperature:0", status, "shelly/hall_plug/temperature_0 = 21 °C"),
        ("home", "home/hall/plug/online", "false", "shelly/hall_plug is offline"),
        ("home", "plug/events/rpc", notification, "shelly/plug/temperature_0 = 21 °C"),
        ("shellies", "shellies/plug/events/rpc", notification, "shelly/plug/temperature_0 = 21 °C"),
        ("shellies", "shellies/shelly1-D4/relay/0", "on", "shelly/shelly1-D4/relay_0 = on"),
    ] {
        let config_toml = format!("gateway.presets.shelly.prefix = '{prefix}'");
        assert_contains(
            &expect_success(spawn_dry_run(&directory, &config_toml, topic, payload)),
            expected_output,
        );
    }
}
