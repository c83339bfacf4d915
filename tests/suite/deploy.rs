//! The files in `deploy/` that can be tested without Docker.

use std::{collections::BTreeSet, fs};

use serde_json::Value;
use tempfile::TempDir;
use tidemill_core::{Event, EventState, TimeRange, Timestamp};
use tidemill_runtime::Clock;
use tidemill_storage::Storage;
use tidemill_tests::{
    ApiClient, ChildProcess, RUNTIME, TestProducer, allocate_port, build_events, find_binary,
    format_loopback_address, now, wait_until, wait_until_ok,
};

use crate::server::{
    Server, assert_not_contains, expect_success, format_broker_flag, format_http_flag,
    start_office_simulator, write_config,
};

const DEPLOY_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

fn format_config_flag(relative_path: &str) -> String {
    format!("--config={DEPLOY_DIRECTORY}/{relative_path}")
}

/// Returns each stored `<site>/<device>`.
fn list_devices(api: &ApiClient) -> BTreeSet<String> {
    let series_list: Vec<Value> = api.get("series", &[]).unwrap();
    let names = series_list.iter().map(|series| series["name"].as_str().unwrap());
    names.map(|name| name.rsplit_once('/').unwrap().0.to_owned()).collect()
}

/// Asserts that the simulated office's readings arrive under the example's device and metric names only.
fn assert_configured_names_are_recorded(api: &ApiClient) {
    for series in ["office/desks/temperature", "office/kitchen_door/sound_intensity"] {
        api.wait_for_samples(series, 1);
    }
    for series in ["hallway/motion", "kitchen/coffee_machine", "kitchen/fridge", "kitchen/bathroom_door"] {
        wait_until(&format!("office/{series} has an event"), || {
            api.get_events(&format!("office/{series}")).is_ok_and(|events| !events.start.is_empty())
        });
    }
    assert!(api.get_events("office/kitchen/touch_0").is_err(), "touch_0 must be renamed");
    assert_eq!(
        Vec::from_iter(list_devices(api)),
        ["office/desks", "office/hallway", "office/kitchen", "office/kitchen_door"]
    );
}

#[test]
fn every_example_configuration_has_a_test() {
    let entries = fs::read_dir(format!("{DEPLOY_DIRECTORY}/config")).unwrap();
    let file_names: BTreeSet<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(Vec::from_iter(file_names), ["edge.toml", "tidemill.toml"]);
}

#[test]
fn edge_example_names_the_devices_of_a_standalone_edge() {
    let server = Server::start(TempDir::new().unwrap(), &["up"]);
    let (_simulator, brickd_address) = start_office_simulator(server.path(), &["--speed=1000"]);
    let edge_flags = [
        format_config_flag("config/edge.toml"),
        format_broker_flag(server.mqtt_port),
        format!("--brickd={brickd_address}"),
        format!("--data-dir={}", server.path().display()),
    ];
    let _edge = ChildProcess::spawn(server.path(), find_binary("tidemill-edge"), &edge_flags);
    assert_configured_names_are_recorded(&server.http);
}

#[test]
fn edge_and_compose_examples_name_the_devices_of_up() {
    for relative_path in ["config/edge.toml", "compose/config/tidemill.toml"] {
        let directory = TempDir::new().unwrap();
        let (_simulator, brickd_address) = start_office_simulator(directory.path(), &["--speed=1000"]);
        let server = Server::start(
            directory,
            &["up", &format_config_flag(relative_path), "--brickd", &brickd_address],
        );
        assert_configured_names_are_recorded(&server.http);
    }
}

#[test]
fn server_example_records_under_its_site_and_flags_override_it() {
    let directory = TempDir::new().unwrap();
    let (_simulator, brickd_address) = start_office_simulator(directory.path(), &[]);
    let config_flag = format_config_flag("config/tidemill.toml");
    let server = Server::start(directory, &["up", &config_flag, "--brickd", &brickd_address]);
    server.http.wait_for_samples("office/Snd/sound_intensity", 1);
    assert!(server.path().join("store").is_dir(), "--data-dir must override data_dir");
}

/// Most of the example's values equal the defaults, so only different values prove that its keys are applied.
#[test]
fn edited_keys_of_the_server_example_take_effect() {
    const BUCKET_SIZE: usize = 7;
    const EVENT_SERIES: &str = "lab/freezer/door";
    let directory = TempDir::new().unwrap();
    let data_directory = directory.path().join("configured");
    let mqtt_port = allocate_port();
    let (_simulator, brickd_address) = start_office_simulator(directory.path(), &[]);
    let mut config_toml = fs::read_to_string(format!("{DEPLOY_DIRECTORY}/config/tidemill.toml")).unwrap();
    for (example_line, edited_line) in [
        (r#"data_dir = "/var/lib/tidemill""#, format!("data_dir = '{}'", data_directory.display())),
        (
            r#"mqtt_listen = "127.0.0.1:1883""#,
            format!("mqtt_listen = '{}'", format_loopback_address(mqtt_port)),
        ),
        (r#"# brickd = "localhost:4223""#, format!("brickd = '{brickd_address}'")),
        (r#"site = "office""#, "site = 'annex'".to_owned()),
        ("bucket_size = 100", format!("bucket_size = {BUCKET_SIZE}")),
    ] {
        assert!(config_toml.contains(example_line), "the example has no line {example_line:?}");
        config_toml = config_toml.replace(example_line, &edited_line);
    }
    let api = ApiClient::new(allocate_port());
    let config_flag = write_config(directory.path(), &config_toml);
    let arguments = ["up", &config_flag, &format_http_flag(api.port), "--fold-interval=300ms"];
    let _up = ChildProcess::spawn(directory.path(), find_binary("tidemill"), &arguments);
    api.wait_for_samples("annex/Snd/sound_intensity", 1);

    let producer = TestProducer::start(directory.path(), "source", mqtt_port);
    let event = Event {
        start: Timestamp::from_millis(1000),
        end: Timestamp::from_millis(2000),
        state: EventState::Closed,
        hold_timeout: 0,
        revision: 0,
    };
    producer.commit(&build_events(EVENT_SERIES, [event]));
    producer.wait_until_acknowledged();
    let storage = Storage::open_sqlite(&data_directory.join("store"), Clock::system()).unwrap();
    let read_bucket_capacity = async || {
        let series = storage.catalog().get_series(&EVENT_SERIES.parse().unwrap()).await.unwrap();
        let series = series.expect("the series must be stored in data_dir");
        let snapshot = storage.reader().open_snapshot::<Event>(series).await.unwrap();
        let (buckets, _) =
            snapshot.read_buckets(TimeRange { from: Timestamp::UNIX_EPOCH, to: now() }).await.unwrap();
        buckets.first().map(|bucket| bucket.capacity).ok_or_else(|| "the event is not compacted".to_owned())
    };
    assert_eq!(wait_until_ok(|| RUNTIME.block_on(read_bucket_capacity())), BUCKET_SIZE);
}

#[test]
fn systemd_units_pass_verification() {
    let directory = TempDir::new().unwrap();
    // `systemd-analyze` requires each executable to exist, so the copied units refer to this build.
    let binary_directory = find_binary("tidemill").parent().unwrap().display().to_string();
    let mut arguments = vec!["verify".to_owned(), "--man=no".to_owned()];
    for (unit, instance) in [("tidemill", ""), ("tidemill-edge", ""), ("tidemill@", "stream-writer.2")] {
        let unit_text = fs::read_to_string(format!("{DEPLOY_DIRECTORY}/systemd/{unit}.service")).unwrap();
        let path = directory.path().join(format!("{unit}{instance}.service"));
        fs::write(&path, unit_text.replace("/usr/local/bin", &binary_directory)).unwrap();
        arguments.push(path.display().to_string());
    }
    let output = expect_success(ChildProcess::spawn(directory.path(), "systemd-analyze", &arguments));
    assert_not_contains(&output, "tidemill");
}
