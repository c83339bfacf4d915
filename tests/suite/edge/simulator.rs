//! Tests with `tidemill sim office` as a separate process.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tidemill_tests::{
    ChildProcess, Pipeline, Topology, find_binary, now, run_python_script, wait_until, wait_until_ok,
};

use super::fixture::{spawn_edge, wait_for_event_states};
use crate::server::{allocate_address, format_broker_flag, start_office_simulator, write_config};

const MOTION_SERIES: &str = "office/Mot1/motion";

#[test]
fn tinkerforge_python_bindings_work_with_the_simulator() {
    let directory = TempDir::new().unwrap();
    let (_simulator, brickd_address) =
        start_office_simulator(directory.path(), &["--bricklets=all", "--speed=1000", "--secret=sesame"]);
    let (_, port) = brickd_address.split_once(':').unwrap();
    run_python_script(directory.path(), "check_simulator.py", &[port]);
}

#[test]
fn both_bricklet_generations_are_recorded_in_physical_units_under_configured_names() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let brickd_address = allocate_address();
    let config_toml = format!(
        "brickd = '{brickd_address}'
        site = 'overridden'
        [devices.Tch2]
        name = 'küche'
        metrics = {{ touch_0 = 'coffee' }}"
    );
    let edge_flags = [
        write_config(pipeline.path(), &config_toml),
        "--site=lab".to_owned(),
        format_broker_flag(pipeline.mqtt_port),
        format!("--data-dir={}", pipeline.path().display()),
    ];
    let edge = ChildProcess::spawn(pipeline.path(), find_binary("tidemill-edge"), &edge_flags);
    edge.wait_for_line(&format!("cannot record from brickd at {brickd_address}"));
    let _simulator = pipeline.spawn_tidemill(&[
        "sim",
        "office",
        "--listen",
        &brickd_address,
        "--bricklets=both",
        "--speed=300",
    ]);

    for (series, expected_range) in [
        ("lab/Tmp/temperature", 18.0..25.0),
        ("lab/Tmp2/temperature", 18.0..25.0),
        ("lab/Snd/sound_intensity", 1.0..4096.0),
        ("lab/Snd2/sound_level", 2.0..80.0),
    ] {
        let values = pipeline.api.wait_for_samples(series, 3).value;
        assert!(values.iter().all(|value| expected_range.contains(value)), "{series}: {values:?}");
    }
    for device_and_metric in
        ["Mot/motion", "Mot2/motion", "Tch/touch_0", "küche/coffee", "Tch/proximity", "küche/proximity"]
    {
        let series = format!("lab/{device_and_metric}");
        wait_until(&format!("{series} has a closed event"), || {
            pipeline
                .api
                .get_events(&series)
                .is_ok_and(|events| events.state.iter().any(|state| state == "closed"))
        });
    }
    let series_list: Vec<Value> = pipeline.api.get("series", &[]).unwrap();
    let list_units = |metric: &str| -> Vec<&Value> {
        let matches = series_list.iter().filter(|series| series["name"].as_str().unwrap().ends_with(metric));
        matches.map(|series| &series["unit"]).collect()
    };
    // 4 streams, 2 motion detectors, 13 inputs of each touch bricklet, and `online` of all 8 bricklets.
    assert_eq!(series_list.len(), 4 + 2 + 2 * 13 + 8);
    assert_eq!(list_units("online").len(), 8);
    assert_eq!(list_units("temperature"), ["°C", "°C"]);
    assert_eq!(list_units("sound_level"), ["dB"]);
}

/// Starts a simulator whose motion event never ends, and an edge. Returns them in that order.
fn start_with_open_event(pipeline: &Pipeline) -> (ChildProcess, ChildProcess) {
    let recording_path = pipeline.path().join("room.csv");
    fs::write(&recording_path, "time,temperature,motion\n2024-01-01 00:00,21.5,1\n").unwrap();
    let (simulator, brickd_address) =
        start_office_simulator(pipeline.path(), &["--replay", recording_path.to_str().unwrap()]);
    let edge = spawn_edge(pipeline, &["--brickd", &brickd_address]);
    wait_for_event_states(pipeline, "Mot1/motion", &["open"]);
    (simulator, edge)
}

#[test]
fn open_event_continues_after_a_restart_of_the_edge() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let (_simulator, mut edge) = start_with_open_event(&pipeline);
    edge.kill();
    let events_before = pipeline.api.get_events(MOTION_SERIES).unwrap();
    let restarted_at = now();
    edge.start();
    let events_after = wait_until_ok(|| {
        let events = pipeline.api.get_events(MOTION_SERIES)?;
        if events.end.last() > Some(&restarted_at) {
            Ok(events)
        } else {
            Err(format!("no event ends after the restart at {restarted_at}: {events:?}"))
        }
    });
    assert_eq!(events_after.start, events_before.start);
    assert_eq!(events_after.state, events_before.state);
}

#[test]
fn suspended_or_restarted_brickd_causes_a_gap_and_recording_resumes() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let (mut simulator, _edge) = start_with_open_event(&pipeline);
    let wait_for_online_samples = |count| pipeline.api.wait_for_samples("office/Tmp1/online", count);
    simulator.send_signal(Signal::STOP);
    assert_eq!(wait_for_online_samples(2).value, [1.0, 0.0]);
    simulator.send_signal(Signal::CONT);
    wait_for_online_samples(3);
    simulator.kill();
    wait_for_online_samples(4);
    simulator.start();
    let online = wait_for_online_samples(5);
    assert_eq!(online.value, [1.0, 0.0, 1.0, 0.0, 1.0]);

    let reconnected_at_ms = online.time[4].as_millis();
    let gaps = pipeline.api.get_samples("office/Tmp1/temperature").unwrap().gaps;
    assert!(
        gaps[0]["start"].as_i64() < Some(reconnected_at_ms - 2500),
        "reconnected at {reconnected_at_ms}: {gaps:?}"
    );
    assert!(
        gaps.last().unwrap()["end"].as_i64() <= Some(reconnected_at_ms),
        "reconnected at {reconnected_at_ms}: {gaps:?}"
    );
}
