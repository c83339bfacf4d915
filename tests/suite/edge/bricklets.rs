//! The units and invalid values of each bricklet model, and the device configuration.

use rustix::process::Signal;
use tidemill_simulator::BrickletModel;
use tidemill_tests::{Pipeline, SimulatedStack, Topology, wait_until, wait_until_ok};

use super::fixture::{DISABLED_CALLBACK_CONFIGURATION, spawn_edge, wait_for_values};
use crate::server::{
    allocate_address, assert_contains, assert_not_contains, expect_failure, expect_success, write_config,
};

// Function IDs of the Tinkerforge protocol.
const GET_HUMIDITY_CALLBACK_CONFIGURATION: u8 = 3;
const SET_HUMIDITY_V2_TEMPERATURE_CALLBACK_CONFIGURATION: u8 = 6;
const SET_PARTICULATE_MATTER_ENABLE: u8 = 3;
const GET_ELECTRODE_SENSITIVITY: u8 = 9;

/// The simulator's default values, converted to the units of Tinkerforge's documentation.
/// It has one line for each bricklet of `BRICKLETS` that has streams, in the same order.
const EXPECTED_READINGS: &str = "\
Acc acceleration_x 0.012 g, acceleration_y -0.034 g, acceleration_z 0.999 g
Air air_pressure 1003.3 hPa, humidity 42.2 %RH, iaq_accuracy 3, iaq_index 57, temperature 21.8 °C
Bar air_pressure 1003.25 hPa, altitude 83.5 m, temperature 22.1 °C
Co2 co2 640 ppm, humidity 39.8 %RH, temperature 22.4 °C
Dir distance 420 mm
Dus distance 2350 mm
Dust particles_0_3um 1800 /100ml, particles_0_5um 520 /100ml, particles_10um 10 /100ml, \
particles_1um 90 /100ml, particles_2_5um 30 /100ml, particles_5um 20 /100ml, pm1 11 µg/m³, pm10 19 µg/m³, \
pm2_5 14 µg/m³
Hum humidity 41.5 %RH, temperature 21.3 °C
Load weight 1250 g
Loop current_0 12 mA, current_1 4.5 mA
Lux illuminance 450 lx
Ptc temperature -18.5 °C
Ptc2 temperature -18.5 °C
Pwr apparent_power 494.7 VA, current 2.15 A, energy 1234.56 Wh, frequency 49.99 Hz, power 470 W, \
power_factor 0.95, reactive_power -154.4 var, voltage 230.1 V
Tc temperature 180.25 °C
Vc current -1.5 A, power 18.15 W, voltage 12.1 V";

const BRICKLETS: [(&str, BrickletModel); 18] = [
    ("Acc", BrickletModel::AccelerometerV2),
    ("Air", BrickletModel::AirQuality),
    ("Bar", BrickletModel::BarometerV2),
    ("Co2", BrickletModel::Co2V2),
    ("Dir", BrickletModel::DistanceIrV2),
    ("Dus", BrickletModel::DistanceUsV2),
    ("Dust", BrickletModel::ParticulateMatter),
    ("Hum", BrickletModel::HumidityV2),
    ("Load", BrickletModel::LoadCellV2),
    ("Loop", BrickletModel::IndustrialDual020maV2),
    ("Lux", BrickletModel::AmbientLightV3),
    ("Ptc", BrickletModel::IndustrialPtc),
    ("Ptc2", BrickletModel::PtcV2),
    ("Pwr", BrickletModel::EnergyMonitor),
    ("Tc", BrickletModel::ThermocoupleV2),
    ("Vc", BrickletModel::VoltageCurrentV2),
    ("Din", BrickletModel::IndustrialDigitalIn4V2),
    ("Led", BrickletModel::RgbLedV2),
];

/// Formats the latest value of each stream of a bricklet like a line of `EXPECTED_READINGS`.
fn format_latest_readings(pipeline: &Pipeline, uid: &str) -> String {
    let series_list = pipeline.api.query_json(&format!("series?match=office/{uid}/*"));
    let readings = series_list.as_array().unwrap().iter().filter_map(|series| {
        let name = series["name"].as_str()?;
        let unit = series["unit"].as_str()?;
        let metric = name.rsplit('/').next()?;
        let value = *pipeline.api.get_samples(name).ok()?.value.last()?;
        (metric != "online").then(|| format!("{metric} {value} {unit}").trim_end().to_owned())
    });
    format!("{uid} {}", Vec::from_iter(readings).join(", "))
}

#[test]
fn bricklets_are_recorded_in_physical_units_with_invalid_values_as_gaps() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let simulator = SimulatedStack::start(&BRICKLETS, None);
    let edge = spawn_edge(&pipeline, &["--brickd", &simulator.address]);
    wait_until_ok(|| {
        let stream_bricklets = &BRICKLETS[..EXPECTED_READINGS.lines().count()];
        let lines = stream_bricklets.iter().map(|(uid, _)| format_latest_readings(&pipeline, uid));
        let actual_readings = Vec::from_iter(lines).join("\n");
        (actual_readings == EXPECTED_READINGS).ok_or(actual_readings)
    });

    let mut stack = simulator.stack();
    stack.set_values("Loop", 1, &[20_000_000]);
    stack.set_values("Hum", 1, &[-100]);
    stack.set_values("Co2", 0, &[700, 2240, 3980]);
    stack.set_values("Din", 0, &[0b0100]);
    // Invalid values: out of range, a disconnected probe, an open circuit and a disabled sensor.
    stack.set_values("Lux", 0, &[800_001]);
    stack.set_values("Ptc", 1, &[0]);
    stack.set_values("Ptc", 0, &[84_900]);
    stack.set_values("Tc", 1, &[0, 1]);
    stack.set_values("Tc", 0, &[137_200]);
    stack.call_function("Dust", SET_PARTICULATE_MATTER_ENABLE, &[0]).unwrap();
    drop(stack);
    for (series, expected_values) in [
        ("Loop/current_1", "4.5 20"),
        ("Loop/current_0", "12"),
        ("Hum/temperature", "21.3 -1"),
        ("Co2/co2", "640 700"),
        ("Lux/illuminance", "450 _"),
        ("Ptc/temperature", "-18.5 _"),
        ("Tc/temperature", "180.25 _"),
        ("Dust/pm10", "19 _"),
        ("Tc/online", "1"),
    ] {
        wait_for_values(&pipeline, series, expected_values);
    }
    assert_eq!(pipeline.api.get_events("office/Din/input_2").unwrap().state, ["open"]);

    // A disabled callback causes a gap in its own channel only.
    simulator
        .stack()
        .call_function(
            "Hum",
            SET_HUMIDITY_V2_TEMPERATURE_CALLBACK_CONFIGURATION,
            DISABLED_CALLBACK_CONFIGURATION,
        )
        .unwrap();
    wait_for_values(&pipeline, "Hum/temperature", "21.3 -1 _ -1");
    wait_for_values(&pipeline, "Hum/humidity", "41.5");

    simulator.stack().set_values("Tc", 0, &[2000]);
    simulator.stack().set_values("Tc", 1, &[0, 0]);
    wait_for_values(&pipeline, "Tc/temperature", "180.25 _ 20");
    for (raw_value, expected_values) in [(800_000, "450 _ 8000"), (0, "450 _ 8000 _")] {
        simulator.stack().set_values("Lux", 0, &[raw_value]);
        wait_for_values(&pipeline, "Lux/illuminance", expected_values);
    }
    let log = edge.read_output();
    assert_eq!(log.matches("Led, RGB LED Bricklet 2.0, is not recorded").count(), 1, "{log}");
}

#[test]
fn discovered_configuration_keeps_the_series_when_a_bricklet_is_replaced() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let original_simulator = SimulatedStack::start(
        &[("Hum", BrickletModel::HumidityV2), ("Tch", BrickletModel::MultiTouchV2)],
        None,
    );
    let spawn_discover = |brickd: &str| pipeline.spawn_tidemill(&["edge", "discover", "--brickd", brickd]);
    let get_callback_period_ms = || {
        let response =
            original_simulator.stack().call_function("Hum", GET_HUMIDITY_CALLBACK_CONFIGURATION, &[]);
        u32::from_le_bytes(*response.unwrap().first_chunk().unwrap())
    };
    let discovered_toml = expect_success(spawn_discover(&original_simulator.address));
    assert_contains(
        &discovered_toml,
        "# humidity 41.5 %RH, temperature 21.3 °C\n[devices.Hum]\nname = \"Hum\"",
    );
    assert_eq!(get_callback_period_ms(), 0, "discovery must not configure a bricklet");

    let config_toml = discovered_toml
        .replace("\"Hum\"", "'cellar'\nperiod = '2s'")
        .replace("\"Tch\"", "'panel'\nsensitivity = 99\ndebounce = '50ms'");
    let mut edge = spawn_edge(&pipeline, &[&write_config(pipeline.path(), &config_toml)]);
    wait_for_values(&pipeline, "cellar/humidity", "41.5");
    assert_eq!(get_callback_period_ms(), 2000);
    wait_until("the electrode sensitivity is configured", || {
        original_simulator.stack().call_function("Tch", GET_ELECTRODE_SENSITIVITY, &[]).unwrap() == [99]
    });
    edge.stop(Signal::TERM);

    // The replacement is on a second brickd, which has a secret. A third brickd is unreachable.
    let replacement_simulator = SimulatedStack::start(&[("New", BrickletModel::HumidityV2)], Some("p@ss"));
    replacement_simulator.stack().set_values("New", 0, &[5000]);
    original_simulator.stack().set_plugged_in("Hum", false);
    let brickd_list = format!(
        r#"{}", "p%40ss@{}", "{}"#,
        original_simulator.address,
        replacement_simulator.address,
        allocate_address()
    );
    write_config(
        pipeline.path(),
        &config_toml.replace("devices.Hum", "devices.New").replace(&original_simulator.address, &brickd_list),
    );
    edge.start();
    wait_for_values(&pipeline, "cellar/humidity", "41.5 _ 50");
    wait_for_values(&pipeline, "panel/online", "1 0 1");

    let error = expect_failure(spawn_discover(&format!("wrong@{}", replacement_simulator.address)));
    assert_contains(&error, "brickd refused the secret");
    assert_not_contains(&edge.read_output(), "ss@");
}
