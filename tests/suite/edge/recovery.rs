//! After a fault of the stack, the edge resumes recording automatically and stores the outage as a gap.

use std::{fs, thread::sleep, time::Duration};

use rustix::process::Signal;
use tidemill_simulator::BrickletModel;
use tidemill_tests::{ChildProcess, Pipeline, SimulatedStack, Topology, wait_until};

use super::fixture::{
    DISABLED_CALLBACK_CONFIGURATION, read_values, spawn_edge, wait_for_event_states, wait_for_values,
};
use crate::server::write_config;

// Function IDs of the Tinkerforge protocol.
const SET_TEMPERATURE_CALLBACK_CONFIGURATION: u8 = 2;
const SET_THERMOCOUPLE_CONFIGURATION: u8 = 5;
const SET_WIRE_MODE: u8 = 12;
const TEMPERATURE_CALLBACK: u8 = 4;
const ENUMERATE_CALLBACK: u8 = 253;

/// Starts an edge that records the thermometers `A` and `B` at 0 °C, and the active motion detector `M`.
fn start_recording() -> (Pipeline, SimulatedStack, ChildProcess) {
    let bricklets = [
        ("A", BrickletModel::TemperatureV2),
        ("B", BrickletModel::Temperature),
        ("M", BrickletModel::MotionDetectorV2),
    ];
    let simulator = SimulatedStack::start(&bricklets, None);
    simulator.stack().set_values("M", 0, &[1]);
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let edge = spawn_edge(&pipeline, &["--brickd", &simulator.address]);
    wait_for_values(&pipeline, "A/temperature", "0");
    wait_for_values(&pipeline, "B/temperature", "0");
    wait_for_values(&pipeline, "M/online", "1");
    (pipeline, simulator, edge)
}

/// Encodes a callback of the bricklet `A`, whose numeric UID is 34.
fn encode_callback(declared_length: u8, function_id: u8, payload: &[u8]) -> Vec<u8> {
    [&[34, 0, 0, 0, declared_length, function_id, 8, 0], payload].concat()
}

#[test]
fn unannounced_replug_causes_a_gap_only_for_the_affected_bricklets() {
    let (pipeline, simulator, _edge) = start_recording();
    for uid in ["A", "M"] {
        simulator.stack().set_plugged_in(uid, false);
    }
    wait_for_values(&pipeline, "A/temperature", "0 _");
    wait_for_values(&pipeline, "M/online", "1 0");
    simulator.stack().set_values("M", 0, &[0]);
    for uid in ["A", "M"] {
        simulator.stack().set_plugged_in(uid, true);
    }
    wait_for_values(&pipeline, "A/temperature", "0 _ 0");
    simulator.stack().set_values("A", 0, &[100]);
    wait_for_values(&pipeline, "A/temperature", "0 _ 0 1");
    wait_for_event_states(&pipeline, "M/motion", &["lost"]);
    assert_eq!(read_values(&pipeline, "B/temperature"), "0");
    assert_eq!(read_values(&pipeline, "B/online"), "1");
}

#[test]
fn no_sample_precedes_the_first_measurement_after_a_power_cycle() {
    let bricklets = [
        ("Hum", BrickletModel::HumidityV2),
        ("Co2", BrickletModel::Co2V2),
        ("Bar", BrickletModel::BarometerV2),
        ("Ptc", BrickletModel::IndustrialPtc),
    ];
    let values = [
        ("Hum/humidity", "41.5"),
        ("Hum/temperature", "21.3"),
        ("Co2/co2", "640"),
        ("Co2/temperature", "22.4"),
        ("Bar/altitude", "83.5"),
        ("Ptc/temperature", "-18.5"),
    ];
    let simulator = SimulatedStack::start(&bricklets, None);
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let _edge = spawn_edge(&pipeline, &["--brickd", &simulator.address]);
    for (series, value) in values {
        wait_for_values(&pipeline, series, value);
    }
    simulator.stack().power_cycle();
    for (series, value) in values {
        wait_for_values(&pipeline, series, &format!("{value} _ {value}"));
    }
}

#[test]
fn settings_are_restored_after_a_power_cycle_and_an_edge_restart() {
    const TYPE_J: [u8; 3] = [16, 2, 0];
    const TYPE_K: [u8; 3] = [16, 3, 0];
    let bricklets = [("Tc", BrickletModel::ThermocoupleV2), ("Ptc", BrickletModel::IndustrialPtc)];
    let simulator = SimulatedStack::start(&bricklets, None);
    let read_setting = |uid, setter_id: u8| simulator.stack().call_function(uid, setter_id + 1, &[]).unwrap();
    let wait_for_settings = |thermocouple: [u8; 3]| {
        wait_until("the bricklets have their settings", || {
            read_setting("Tc", SET_THERMOCOUPLE_CONFIGURATION) == thermocouple
                && read_setting("Ptc", SET_WIRE_MODE) == [4]
        });
    };
    simulator.stack().call_function("Tc", SET_THERMOCOUPLE_CONFIGURATION, &TYPE_J).unwrap();
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let config_flag = write_config(pipeline.path(), "[devices.Ptc]\nsettings = { wire_mode = 4 }");
    let mut edge = spawn_edge(&pipeline, &["--brickd", &simulator.address, &config_flag]);
    wait_for_values(&pipeline, "Tc/temperature", "180.25");
    wait_for_settings(TYPE_J);
    simulator.stack().power_cycle();
    wait_for_settings(TYPE_J);

    edge.stop(Signal::TERM);
    simulator.stack().power_cycle();
    edge.start();
    wait_for_settings(TYPE_J);
    simulator.stack().set_values("Tc", 0, &[1000]);
    wait_until("the edge records again", || read_values(&pipeline, "Tc/temperature").ends_with(" 10"));

    // Without a loss of power, a default is the user's choice.
    edge.stop(Signal::TERM);
    simulator.stack().call_function("Tc", SET_THERMOCOUPLE_CONFIGURATION, &TYPE_K).unwrap();
    simulator.stack().set_values("Tc", 0, &[2000]);
    edge.start();
    wait_until("the edge records again", || read_values(&pipeline, "Tc/temperature").ends_with(" 20"));
    wait_for_settings(TYPE_K);
}

#[test]
fn power_cycle_and_reconfiguration_by_another_client_each_cause_a_gap() {
    let (pipeline, simulator, _edge) = start_recording();
    simulator.stack().power_cycle();
    wait_for_values(&pipeline, "A/temperature", "0 _ 0");
    simulator
        .stack()
        .call_function("A", SET_TEMPERATURE_CALLBACK_CONFIGURATION, DISABLED_CALLBACK_CONFIGURATION)
        .unwrap();
    simulator.stack().set_values("A", 0, &[100]);
    wait_for_values(&pipeline, "A/temperature", "0 _ 0 _ 1");
    simulator.stack().set_values("A", 0, &[200]);
    wait_for_values(&pipeline, "A/temperature", "0 _ 0 _ 1 2");
    assert_eq!(read_values(&pipeline, "B/temperature"), "0 _ 0");
    assert_eq!(pipeline.api.get_events("office/M/motion").unwrap().state, ["open"]);
}

#[test]
fn malformed_packets_cause_at_most_a_gap() {
    let (pipeline, simulator, _edge) = start_recording();
    // The edge ignores a truncated payload.
    simulator.stack().broadcast_packet(&encode_callback(9, TEMPERATURE_CALLBACK, &[1]));
    simulator.stack().broadcast_packet(&encode_callback(11, ENUMERATE_CALLBACK, &[1, 2, 3]));
    simulator.stack().set_values("A", 0, &[100]);
    wait_for_values(&pipeline, "A/temperature", "0 1");

    let invalid_enumeration = encode_callback(34, ENUMERATE_CALLBACK, &[0xff; 26]);
    let length_below_header_size = encode_callback(3, TEMPERATURE_CALLBACK, &[]);
    for (packet, expected_values) in
        [(invalid_enumeration, "0 1 _ 1"), (length_below_header_size, "0 1 _ 1 _ 1")]
    {
        simulator.stack().broadcast_packet(&packet);
        wait_for_values(&pipeline, "A/temperature", expected_values);
    }
}

#[test]
fn reconnecting_1000_times_leaks_no_threads_descriptors_or_memory() {
    /// Lets the edge receive the responses to its requests. Without any, it increases its reconnect delay.
    const RESPONSE_DELAY: Duration = Duration::from_millis(15);
    let (pipeline, simulator, edge) = start_recording();
    let wait_until_configured =
        || wait_until("the edge has configured every bricklet", || simulator.stack().is_fully_configured());
    let force_reconnects = |count| {
        for _ in 0..count {
            wait_until_configured();
            sleep(RESPONSE_DELAY);
            simulator.stack().disconnect_clients();
        }
        wait_until_configured();
    };
    let count_threads_and_descriptors =
        || ["task", "fd"].map(|name| fs::read_dir(format!("/proc/{}/{name}", edge.pid())).unwrap().count());

    force_reconnects(100);
    let [initial_threads, initial_descriptors] = count_threads_and_descriptors();
    let initial_megabytes = edge.peak_megabytes();
    force_reconnects(900);
    let [final_threads, final_descriptors] = count_threads_and_descriptors();
    let final_megabytes = edge.peak_megabytes();
    assert!(final_threads <= initial_threads + 4, "threads grew from {initial_threads} to {final_threads}");
    assert!(
        final_descriptors <= initial_descriptors + 4,
        "file descriptors grew from {initial_descriptors} to {final_descriptors}"
    );
    assert!(
        final_megabytes < initial_megabytes + 4.0,
        "peak memory grew from {initial_megabytes} MB to {final_megabytes} MB"
    );
    simulator.stack().set_values("A", 0, &[100]);
    wait_until("the new value is stored", || read_values(&pipeline, "A/temperature").ends_with(" 1"));
}
