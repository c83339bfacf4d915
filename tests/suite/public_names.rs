//! Snapshots of the names on which users' dashboards, alert rules and configuration files depend.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tempfile::TempDir;
use tidemill_tests::{ApiClient, ChildProcess, wait_until_ok};

use crate::server::{Server, expect_failure, start_office_simulator, write_config};

const ALERT_CONFIG: &str = "[[alert]]\nname = 'warm'\nmatch = 'office/*/temperature'\nabove = 100";

/// The gateway reports both as a source and as a service.
const COMPONENT_COUNT: usize = 7;

/// The header of every table that has a fixed set of keys. The empty header is the top level.
const TABLE_HEADERS: [&str; 18] = [
    "",
    "[health]",
    "[devices.a]",
    "[[series]]",
    "[[series]]\n[series.hours]",
    "[[series]]\n[series.bins]",
    "[[series]]\n[series.changes]",
    "[[series]]\n[series.fleet]",
    "[gateway]",
    "[gateway.presets]",
    "[gateway.presets.zigbee]",
    "[[mapping]]",
    "[[mapping]]\n[mapping.time]",
    "[[mapping]]\n[[mapping.fields]]",
    "[[mapping]]\n[mapping.availability]",
    "[[alert]]",
    "[[report]]",
    "[notify]",
];

fn join_sorted_lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(lines)).join("\n")
}

/// Waits until every component has reported its gauges. Returns one `<component> <gauge>` for each gauge.
fn wait_for_status_gauges(api: &ApiClient) -> Vec<String> {
    wait_until_ok(|| {
        let status: Value = api.get("status", &[])?;
        let mut gauges_by_component = BTreeMap::new();
        for component in ["sources", "services"].iter().flat_map(|list| status[list].as_array().unwrap()) {
            // An instance name is random, so a source is identified by its site and a service by its kind.
            let key = match component["kind"].as_str().unwrap() {
                "source" => {
                    format!("source/{}", component["name"].as_str().unwrap().split('/').next().unwrap())
                }
                kind => kind.to_owned(),
            };
            gauges_by_component.insert(key, component["gauges"].as_object().unwrap());
        }
        gauges_by_component.retain(|_, gauges| !gauges.is_empty());
        if gauges_by_component.len() < COMPONENT_COUNT {
            return Err(format!("fewer than {COMPONENT_COUNT} components have gauges: {status}"));
        }
        Ok(gauges_by_component
            .iter()
            .flat_map(|(component, gauges)| gauges.keys().map(move |gauge| format!("{component} {gauge}")))
            .collect())
    })
}

/// Extracts the valid keys from the error for an unknown key.
#[track_caller]
fn parse_valid_keys(error: &str) -> Vec<&str> {
    if let Some((_, quoted_keys)) = error.split_once("`unknown_key`") {
        return quoted_keys.split('`').skip(1).step_by(2).collect();
    }
    // The error for an unknown preset ends with an unquoted list.
    let (_, presets) =
        error.split_once("\"unknown_key\"").unwrap_or_else(|| panic!("unexpected error: {error}"));
    presets.split(", ").map(|item| item.split_whitespace().last().unwrap()).collect()
}

#[test]
fn metric_and_status_gauge_names_are_unchanged() {
    let directory = TempDir::new().unwrap();
    let (_simulator, brickd_address) = start_office_simulator(directory.path(), &[]);
    let config_flag = write_config(directory.path(), ALERT_CONFIG);
    let server = Server::start(directory, &["up", &config_flag, "--brickd", &brickd_address]);
    server.http.wait_for_samples("office/Snd/sound_intensity", 1);

    insta::assert_snapshot!("status_gauges", join_sorted_lines(wait_for_status_gauges(&server.http)));
    let (_, exposition) = server.http.request("/metrics", &[]).unwrap();
    let names_and_types = exposition.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    insta::assert_snapshot!("metrics", join_sorted_lines(names_and_types.map(str::to_owned)));
}

#[test]
fn configuration_keys_are_unchanged() {
    let directory = TempDir::new().unwrap();
    let mut qualified_keys = Vec::new();
    for header in TABLE_HEADERS {
        let config_flag = write_config(directory.path(), &format!("{header}\nunknown_key = {{}}"));
        let error = expect_failure(ChildProcess::spawn_tidemill(
            directory.path(),
            &["config", "check", &config_flag],
        ));
        let prefix = header.lines().last().map_or_else(String::new, |table| format!("{table} "));
        qualified_keys.extend(parse_valid_keys(&error).iter().map(|key| format!("{prefix}{key}")));
    }
    insta::assert_snapshot!("configuration_keys", join_sorted_lines(qualified_keys));
}
