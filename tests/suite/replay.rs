//! Replays a recording through the simulator, edge, broker and writers as separate processes. The API must
//! return exactly the recording's value changes.

use std::{
    env,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_core::MINUTE;
use tidemill_tests::{
    ApiClient, Pipeline, Topology, allocate_port, format_loopback_address, start_mosquitto, wait_until_ok,
};

on_both_stores!(replayed_recording_is_stored_as_its_value_changes);

/// The suffix of a recording's column, its metric, and the raw bricklet units per unit of the column.
const COLUMN_TYPES: [(&str, &str, f64); 3] =
    [("Temp", "temperature", 100.0), ("Sound", "sound_intensity", 1000.0), ("PIR", "motion", 1.0)];

fn replayed_recording_is_stored_as_its_value_changes(topology: Topology) {
    let pipeline = Pipeline::start(topology, 2);
    match env::var_os("TIDEMILL_DATASETS") {
        Some(directory) => {
            assert_replay(&pipeline, &Path::new(&directory).join("room-occupancy.csv"), "100000")
        }
        None => assert_replay(&pipeline, &generate_recording(pipeline.path()), "10000"),
    }
}

#[test]
fn replayed_recording_is_stored_through_mosquitto() {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    pipeline.broker = Some(start_mosquitto(pipeline.path(), pipeline.mqtt_port));
    pipeline.add_writers(2);
    assert_replay(&pipeline, &generate_recording(pipeline.path()), "10000");
}

/// Writes a recording in the layout of `room-occupancy.csv`, with temperatures around -5 °C.
fn generate_recording(directory: &Path) -> PathBuf {
    let mut rng = StdRng::seed_from_u64(1);
    let mut csv = "Date,Time,S1_Temp,S1_Light,S1_Sound,S6_PIR\n".to_owned();
    for row in 0..1440 {
        let time = format!("{:02}:{:02}:{:02}", row / 120, row / 2 % 60, row % 2 * 30);
        let temperature = f64::from(rng.random_range(-502..-498)) / 100.0;
        let sound = f64::from(rng.random_range(4..300)) / 100.0;
        let motion = u8::from(rng.random_ratio(1, 3));
        writeln!(csv, "2024/03/01,{time},{temperature},7,{sound},{motion}").unwrap();
    }
    let path = directory.join("recording.csv");
    fs::write(&path, csv).unwrap();
    path
}

/// Returns whether `series` has one event for each 1 in `changes`. Only a trailing 1 leaves its event open.
fn has_expected_events(api: &ApiClient, series: &str, changes: &[f64]) -> Result<bool, String> {
    let mut expected_states = vec!["closed"; changes.iter().filter(|value| **value == 1.0).count()];
    if changes.last() == Some(&1.0) {
        *expected_states.last_mut().unwrap() = "open";
    }
    Ok(api.get_events(series)?.state == expected_states)
}

/// Returns whether the values of `series` are `changes`. Only the initial read and one heartbeat per minute
/// may repeat a value.
fn has_expected_samples(api: &ApiClient, series: &str, changes: &[f64]) -> Result<bool, String> {
    let mut samples = api.get_samples(series)?;
    let time_bounds = samples.time.first().zip(samples.time.last());
    let elapsed_minutes = time_bounds.map_or(0, |(first, last)| (*last - *first) / MINUTE);
    let max_sample_count = changes.len() + 1 + elapsed_minutes as usize;
    samples.value.dedup();
    Ok(samples.value == changes && samples.time.len() <= max_sample_count)
}

fn assert_replay(pipeline: &Pipeline, recording_path: &Path, speed: &str) {
    let brickd_address = format_loopback_address(allocate_port());
    let callback_log_path = pipeline.path().join("callbacks.csv");
    let simulator = pipeline.spawn_tidemill(&[
        "sim",
        "office",
        &format!("--listen={brickd_address}"),
        &format!("--replay={}", recording_path.display()),
        &format!("--speed={speed}"),
        &format!("--log={}", callback_log_path.display()),
    ]);
    simulator.wait_for_line("listening");
    let edge =
        pipeline.spawn_tidemill(&["edge", "--brickd", &brickd_address, "--broker", &pipeline.broker_url()]);
    simulator.wait_for_line("has ended");

    let mut reader = csv::Reader::from_path(recording_path).unwrap();
    let headers = reader.headers().unwrap().clone();
    let rows = reader.records().collect::<Result<Vec<_>, _>>().unwrap();
    let callback_log = fs::read_to_string(callback_log_path).unwrap();
    let mut checked_column_count = 0;
    for (column_index, header) in headers.iter().enumerate() {
        let Some((_, metric, scale)) = COLUMN_TYPES.into_iter().find(|(suffix, ..)| header.ends_with(suffix))
        else {
            continue;
        };
        let mut changes: Vec<f64> = rows.iter().map(|row| row[column_index].parse().unwrap()).collect();
        changes.dedup();
        let raw_changes: Vec<f64> = changes.iter().map(|value| (value * scale).round()).collect();

        let log_line = simulator.wait_for_line(&format!("bricklet: {header}"));
        let uid = log_line.split("sim: ").nth(1).and_then(|message| message.split(' ').next()).unwrap();
        let callback_values: Vec<f64> = callback_log
            .lines()
            .filter_map(|line| line.strip_prefix(uid)?.strip_prefix(',')?.parse().ok())
            .collect();
        // A stream's first callback repeats its initial value. A motion detector reports only transitions.
        assert!(
            callback_values == raw_changes[usize::from(metric == "motion")..],
            "the simulator's callbacks differ from the column {header}"
        );

        let series = format!("office/{uid}/{metric}");
        wait_until_ok(|| {
            let is_stored = match metric {
                "motion" => has_expected_events(&pipeline.api, &series, &raw_changes)?,
                "temperature" => has_expected_samples(&pipeline.api, &series, &changes)?,
                _ => has_expected_samples(&pipeline.api, &series, &raw_changes)?,
            };
            is_stored.ok_or_else(|| {
                format!("{series} differs from the column {header}; edge log: {}", edge.read_output())
            })
        });
        checked_column_count += 1;
    }
    assert!(checked_column_count >= 3, "only {checked_column_count} columns were checked");
}
