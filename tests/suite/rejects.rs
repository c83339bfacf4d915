//! Ownership of devices, and the retry of rejects, through the real programs.

use std::fs;

use serde_json::Value;
use tidemill_core::{HOUR, Timestamp};
use tidemill_tests::{
    Pipeline, Topology, build_samples, now, parse_time,
    raw::{ConnectOptions, QOS_1, RawClient, header},
    wait_until,
};
use tidemill_wire::{BatchId, encode_batch};

use crate::server::{assert_contains, expect_success};

on_both_stores!(
    rejected_messages_are_stored_once_their_causes_are_fixed,
    login_writes_only_to_its_own_devices_until_an_admin_shares_them,
);

const PASSWORD: &str = "long enough";

fn publish_as(pipeline: &Pipeline, login: Option<&str>, topic: &str, payload: impl AsRef<[u8]>) {
    let options =
        ConnectOptions { credentials: login.map(|login| (login, PASSWORD)), ..ConnectOptions::default() };
    let mut client = RawClient::connect_with_options(pipeline.mqtt_port, options).unwrap();
    client.publish(QOS_1, topic, payload);
    client.expect_packet(header::PUBACK);
}

fn list_rejects(pipeline: &Pipeline) -> Vec<Value> {
    let output = pipeline.run_command(&["rejects", "--json"]).unwrap();
    let json = output.lines().find(|line| line.starts_with('{')).unwrap();
    serde_json::from_str::<Value>(json).unwrap()["rejects"].as_array().unwrap().clone()
}

fn wait_for_rejects(pipeline: &Pipeline, count: usize) -> Vec<Value> {
    wait_until(&format!("{count} rejects are kept"), || list_rejects(pipeline).len() == count);
    list_rejects(pipeline)
}

fn get_values(pipeline: &Pipeline, series: &str) -> Vec<f64> {
    pipeline.api.get_samples(series).map(|samples| samples.value).unwrap_or_default()
}

fn format_config(time_zone: &str, max_series: usize, max_value: usize) -> String {
    format!(
        "[gateway]\n{time_zone}\nseries_per_device = {max_series}\n\
         [[mapping]]\ntopic = 'range/{{site}}/{{device}}'\nfields = [{{ path = '*', valid = [0, {max_value}] }}]\n"
    )
}

fn rejected_messages_are_stored_once_their_causes_are_fixed(topology: Topology) {
    let mut pipeline = Pipeline::start_storage_and_api(topology, false);
    let config_path = pipeline.path().join("gateway.toml");
    fs::write(&config_path, format_config("", 2, 10)).unwrap();
    let config_flag = format!("--config={}", config_path.display());
    let listen_flag = format!("--mqtt-listen=127.0.0.1:{}", pipeline.mqtt_port);
    let broker = pipeline.spawn_tidemill(&["broker", &listen_flag, &config_flag]);
    broker.wait_for_line("listening");
    pipeline.broker = Some(broker);
    pipeline.add_writers(1);

    let started_at = now();
    let padded_payload = format!(r#"{{"a":5,{}"b":50}}"#, " ".repeat(5000));
    let hourly_list = r#"[{"time":"2026-01-05T10:00:00","t":1},{"time":"2026-01-05T11:00:00","t":2}]"#;
    for (topic, payload) in [
        ("range/lab/oven", padded_payload.as_str()),
        ("range/lab/kiln", r#"{"a":500}"#),
        ("tidemill/in/lab/logger", hourly_list),
        ("tidemill/in/lab/wide", r#"{"a":1,"b":2,"c":3}"#),
        ("tidemill/in/lab/probe/t", "20 °C"),
        ("tidemill/in/lab/probe/t", "70 °F"),
    ] {
        publish_as(&pipeline, None, topic, payload);
    }
    assert_eq!(wait_for_rejects(&pipeline, 5)[0]["payload"], padded_payload);
    let published_at = now();
    // Without --config, the retry uses the mappings of the running gateway.
    assert_contains(
        &pipeline.run_command(&["rejects", "retry", "--all"]).unwrap(),
        "stored 0 readings, and 5 rejects stay",
    );

    fs::write(&config_path, format_config("timezone = 'Europe/Berlin'", 3, 100)).unwrap();
    let output = pipeline.run_command(&["rejects", "retry", "--topic=range/#", &config_flag]).unwrap();
    assert_contains(&output, "stored 1 readings, and 1 rejects stay");
    assert_eq!(get_values(&pipeline, "lab/wide/c"), [0.0; 0]);
    pipeline.run_command(&["rejects", "retry", "--series=lab/probe/t", "--into=lab/probe/f"]).unwrap();
    for _ in 0..2 {
        pipeline.run_command(&["rejects", "retry", &config_flag]).unwrap();
    }

    for (series, expected) in
        [("oven/a", 5.0), ("oven/b", 50.0), ("wide/a", 1.0), ("wide/c", 3.0), ("probe/f", 70.0)]
    {
        let samples = pipeline.api.get_samples(&format!("lab/{series}")).unwrap();
        assert_eq!(samples.value, [expected], "{series}");
        assert!((started_at..=published_at).contains(&samples.time[0]), "{series}");
    }
    let first_time = parse_time("2026-01-05T09:00:00Z");
    assert_eq!(pipeline.api.get_samples("lab/logger/t").unwrap().time, [first_time, first_time + HOUR]);
    assert_eq!(wait_for_rejects(&pipeline, 1)[0]["topic"], "range/lab/kiln");
    assert_eq!(pipeline.api.query_json("rejects").as_array().unwrap().len(), 1);

    pipeline.run_command(&["rejects", "discard", "--series=lab/kiln", "--yes"]).unwrap();
    assert_eq!(list_rejects(&pipeline), [Value::Null; 0]);
}

fn login_writes_only_to_its_own_devices_until_an_admin_shares_them(topology: Topology) {
    let mut pipeline = Pipeline::start_storage_and_api(topology, false);
    let password_path = pipeline.path().join("password");
    fs::write(&password_path, PASSWORD).unwrap();
    let password_flag = format!("--password-file={}", password_path.display());
    for [name, role, site] in
        [["lamp", "device", "lab"], ["scale", "device", "lab"], ["barn", "edge", "farm"]]
    {
        expect_success(pipeline.spawn_tidemill(&[
            "user",
            "add",
            name,
            "--role",
            role,
            "--site",
            site,
            &password_flag,
        ]));
    }
    pipeline.start_broker();
    pipeline.add_writers(1);

    // The first message precedes any of the device's own login.
    publish_as(&pipeline, Some("lamp"), "tidemill/lines/lab/lamp", "scale kg=91\nshelf kg=3");
    publish_as(&pipeline, Some("scale"), "tidemill/in/lab/scale/kg", "4");
    publish_as(&pipeline, Some("scale"), "tidemill/lines/lab/scale", "shelf kg=92");
    let columns = ["farm/silo/t", "lab/cooler/t"]
        .map(|series| build_samples(series, [(now(), 93.0)]).streams.remove(0));
    let batch = encode_batch(BatchId { producer_id: 5, sequence: 1 }, Timestamp::UNIX_EPOCH, &columns);
    // Like any source, this one retransmits its batch. It does so at least once, which must not add a reject.
    let publish_batch = || publish_as(&pipeline, Some("barn"), "tidemill/v1/stream/farm/barn", &batch);
    wait_until("the batch is stored", || {
        publish_batch();
        list_rejects(&pipeline).iter().any(|reject| reject["login"] == "barn")
    });
    publish_batch();

    let rejects = wait_for_rejects(&pipeline, 3);
    let mut logins = Vec::from_iter(rejects.iter().map(|reject| reject["login"].as_str().unwrap()));
    logins.sort_unstable();
    assert_eq!(logins, ["barn", "lamp", "scale"]);
    assert_contains(&pipeline.run_command(&["rejects"]).unwrap(), "tidemill device share lab/scale lamp");
    assert_contains(&pipeline.run_command(&["rejects", "retry"]).unwrap(), "stored 0 readings");
    let get_all_values = || {
        ["lab/scale/kg", "lab/shelf/kg", "lab/cooler/t", "farm/silo/t"]
            .map(|series| get_values(&pipeline, series))
    };
    assert_eq!(get_all_values(), [vec![4.0], vec![3.0], vec![], vec![93.0]]);

    pipeline.run_command(&["device", "share", "lab/scale", "lamp"]).unwrap();
    pipeline.run_command(&["device", "hand-over", "lab/shelf", "scale"]).unwrap();
    assert_contains(
        &pipeline.run_command(&["rejects", "retry"]).unwrap(),
        "stored 2 readings, and 1 rejects stay",
    );
    publish_as(&pipeline, Some("lamp"), "tidemill/lines/lab/lamp", "scale kg=5\nshelf kg=94");
    wait_for_rejects(&pipeline, 2);
    assert_eq!(get_all_values(), [vec![91.0, 4.0, 5.0], vec![3.0, 92.0], vec![], vec![93.0]]);
}
