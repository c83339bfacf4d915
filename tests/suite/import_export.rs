//! Import and export, through the real programs.

use std::{env, fmt::Write, fs, path::Path};

use rustix::process::Signal;
use serde_json::{Value, json};
use tidemill_core::{Event, EventState, HOUR, Point, SECOND, Timestamp};
use tidemill_tests::{
    ApiClient, ChildProcess, Pipeline, Topology, build_events, build_samples, run_python_script,
};
use tidemill_views::Recommendation;

use crate::support::data::BASE_TIME;

/// Writes a file into the pipeline's directory, and returns its path.
fn write_file(pipeline: &Pipeline, name: &str, content: &str) -> String {
    let path = pipeline.path().join(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// Returns the paths of the recordings in `TIDEMILL_DATASETS`, if that is set, and of a generated one.
fn prepare_recordings(pipeline: &Pipeline) -> Vec<String> {
    // As in the real recordings, each row starts with a row number that has no header.
    let mut csv = "\"date\",\"Temperature\",\"Occupancy\"\n".to_owned();
    for row in 0..5000 {
        let time = format!("2015-02-{:02} {:02}:{:02}:00", 1 + row / 1440, row / 60 % 24, row % 60);
        writeln!(csv, "\"{row}\",\"{time}\",{},{}", f64::from(row).sqrt(), row % 2).unwrap();
    }
    let file_names = ["room-occupancy.csv", "office-occupancy.csv", "ambient-temperature.csv"];
    env::var("TIDEMILL_DATASETS")
        .into_iter()
        .flat_map(|directory| file_names.map(|file_name| format!("{directory}/{file_name}")))
        .chain([write_file(pipeline, "generated.csv", &csv)])
        .collect()
}

#[test]
fn unmodified_recordings_import_with_exact_values() {
    let pipeline = Pipeline::start(Topology::SharedMongod, 1);
    for path in prepare_recordings(&pipeline) {
        let device = Path::new(&path).file_stem().unwrap().to_str().unwrap();
        let arguments = ["import", &path, "--site=real", "--device", device];
        let error = pipeline.run_command(&arguments).unwrap_err();
        assert!(error.contains("--timezone"), "{error}");
        // The second import must not duplicate any sample.
        for _ in 0..2 {
            pipeline.run_command(&[&arguments[..], &["--timezone=UTC"]].concat()).unwrap();
        }
        let parquet_path = pipeline.path().join("wide.parquet").display().to_string();
        pipeline.run_command(&["export", &format!("real/{device}"), "--wide", "-o", &parquet_path]).unwrap();
        // The script also writes a copy of the export with each compression.
        run_python_script(pipeline.path(), "check_export.py", &[&path, &parquet_path]);
        for compression in ["zstd", "gzip"] {
            let copy_path = format!("{parquet_path}.{compression}");
            let output =
                pipeline.run_command(&["import", &copy_path, "--site=a", "--device=b", "--dry-run"]).unwrap();
            assert!(output.contains("50"), "{compression}: {output}");
        }
    }
    // These series exist only if `TIDEMILL_DATASETS` is set.
    for (series, expected_candidate) in [
        ("real/room-occupancy/S1_Temp", "hours of 1m"),
        ("real/room-occupancy/S1_Sound", "changes"),
        ("real/ambient-temperature/value", "bins of 24h"),
    ] {
        if let Ok(recommendations) = pipeline.api.get::<Vec<Recommendation>>("advice", &[("series", series)])
        {
            assert_eq!(recommendations[0].recommended_candidate, expected_candidate, "{recommendations:?}");
        }
    }
}

/// Formats the unit, points and events of every series of `site`, without the site's name.
fn dump_site(api: &ApiClient, site: &str) -> String {
    let dump_series = |series: &Value| {
        let name = series["name"].as_str().unwrap();
        let (_, name_in_site) = name.split_once('/').unwrap();
        let points =
            api.request("/api/v1/points", &[("series", name)]).ok().filter(|(status, _)| *status == 200);
        format!("{name_in_site} {} {points:?} {:?}\n", series["unit"], api.get_events(name).ok())
    };
    api.get::<Vec<Value>>("series", &[("match", site)]).unwrap().iter().map(dump_series).collect()
}

#[test]
fn export_round_trips_in_every_format() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let mut extreme_values = build_samples(
        "=a/=cmd|' (1)/-t, \"x\"",
        [
            (Timestamp::from_millis(-1), -0.0),
            (BASE_TIME, 0.1 + 0.2),
            (BASE_TIME, 1e-300),
            (BASE_TIME + 1, 1.234),
            (BASE_TIME + HOUR, -1e22),
        ],
    );
    extreme_values.streams[0].records.push(Point::gap(BASE_TIME + SECOND));
    let events = [(BASE_TIME, EventState::Closed), (BASE_TIME + HOUR, EventState::Lost)]
        .map(|(start, state)| Event { start, end: start + 1500, state, hold_timeout: 0, revision: 0 });
    pipeline.ingest([
        extreme_values,
        build_samples("=a/b/t", [(BASE_TIME, 5.0)]),
        build_events("=a/b/door", events),
    ]);

    for format in ["csv", "tsv", "jsonl", "parquet"] {
        for record_kind in ["samples", "events"] {
            let path = pipeline.path().join(format!("{record_kind}.{format}")).display().to_string();
            pipeline
                .run_command(&["export", "=a", "--what", record_kind, "--tz=Europe/Berlin", "-o", &path])
                .unwrap();
            pipeline.run_command(&["import", &path, "--site", format]).unwrap();
        }
        assert_eq!(dump_site(&pipeline.api, format), dump_site(&pipeline.api, "=a"), "{format}");
    }

    let wide_csv = pipeline.run_command(&["export", "=a", "--what=samples", "--wide"]).unwrap();
    pipeline.run_command(&["import", &write_file(&pipeline, "wide.csv", &wide_csv), "--site=wide"]).unwrap();
    assert_eq!(
        pipeline.api.get_samples("wide/=cmd|' (1)/-t, \"x\"").unwrap().value,
        [-0.0, 1e-300, 0.1 + 0.2, 1.234, -1e22]
    );
    // A name that a spreadsheet would evaluate as a formula is escaped wherever it occurs.
    for csv in [wide_csv, pipeline.run_command(&["export", "=a/b/t"]).unwrap()] {
        assert!(csv.contains("'=a/") && !csv.replace("'=a/", "").contains("=a/"), "{csv}");
    }

    let range_flags = ["--from=2026-03-10T10:00Z", "--to=2026-03-10T12:00Z"];
    let arguments = [&["export", "=a/b/t", "--step=1h", "--wide", "--figure=max"], &range_flags[..]].concat();
    assert_eq!(
        pipeline.run_command(&arguments).unwrap(),
        "time,'=a/b/t (°C)\n2026-03-10T10:00:00.000Z,5.0\n2026-03-10T11:00:00.000Z,\n"
    );
}

/// Imports `path` into the device `a/b`.
fn run_import(pipeline: &Pipeline, path: &str, flags: &[&str]) -> Result<String, String> {
    pipeline.run_command(&[&["import", path, "--site=a", "--device=b"], flags].concat())
}

#[test]
fn import_supports_dry_run_interruption_and_replacement() {
    const ROW_COUNT: i32 = 300_000;
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let mut csv = "time,t (°C)\n".to_owned();
    for row in 0..ROW_COUNT {
        writeln!(csv, "{},{row}", BASE_TIME + i64::from(row) * SECOND).unwrap();
    }
    let path = write_file(&pipeline, "large.csv", &csv);

    let output = run_import(&pipeline, &path, &["--dry-run"]).unwrap();
    assert!(output.contains("Would store 300000 readings"), "{output}");
    assert!(pipeline.api.get_samples("a/b/t").is_err());

    // The suspended stream writer acknowledges nothing, so the import cannot finish before it is interrupted.
    pipeline.writers[0].process.send_signal(Signal::STOP);
    let mut interrupted_import = pipeline.spawn_tidemill(&[
        "import",
        &path,
        "--site=a",
        "--device=b",
        "--keep-both",
        "--broker",
        &pipeline.broker_url(),
    ]);
    interrupted_import.wait_for_line("nothing is being stored");
    assert!(!interrupted_import.stop(Signal::INT).success());
    pipeline.writers[0].process.send_signal(Signal::CONT);
    let output = run_import(&pipeline, &path, &[]).unwrap();
    assert!(output.contains("Stored 300000 readings"), "{output}");
    assert!(pipeline.api.get_samples("a/b/t").unwrap().value.into_iter().eq((0..ROW_COUNT).map(f64::from)));

    let import_correction = |unit: &str, flags: &[&str]| {
        let csv = format!("time,t ({unit})\n2026-03-10T10:00:01Z,-1\n2026-03-10T10:00:03Z,-3\n");
        run_import(&pipeline, &write_file(&pipeline, "correction.csv", &csv), flags)
    };
    let get_first_values = || {
        pipeline.api.query_json(&format!("samples?series=a/b/t&to={}", BASE_TIME + 5 * SECOND))["value"]
            .take()
    };
    let error = import_correction("K", &[]).unwrap_err();
    assert!(error.contains("Rejected 2 readings of a/b/t"), "{error}");
    let error = import_correction("K", &["--replace"]).unwrap_err();
    assert!(error.contains("cannot replace"), "{error}");
    assert_eq!(get_first_values(), json!([0.0, 1.0, 2.0, 3.0, 4.0]));
    import_correction("°C", &["--replace"]).unwrap();
    assert_eq!(get_first_values(), json!([0.0, -1.0, -3.0, 4.0]));
}

on_both_stores!(import_stops_at_readings_that_differ_from_stored_ones);

fn import_stops_at_readings_that_differ_from_stored_ones(topology: Topology) {
    let pipeline = Pipeline::start(topology, 1);
    let import = |rows: &str, flags: &[&str]| {
        let csv = format!("time,t,door\n2026-03-10T10:00Z,4,on\n{rows}");
        run_import(&pipeline, &write_file(&pipeline, "log.csv", &csv), flags)
    };
    let get_values = || pipeline.api.get_samples("a/b/t").unwrap().value;
    import("2026-03-10T10:01Z,85,on\n2026-03-10T10:02Z,5,off\n", &[]).unwrap();

    let corrected_rows = "2026-03-10T10:01Z,4.5,on\n2026-03-10T10:02Z,5,off\n2026-03-10T10:03Z,6,off\n";
    let error = import(corrected_rows, &[]).unwrap_err();
    for expected in ["1 of the file's readings", "a/b/t", "10:01:00", "85", "4.5", "--replace", "--keep-both"]
    {
        assert!(error.contains(expected), "{expected}: {error}");
    }
    let error = import("2026-03-10T10:01Z,85,off\n", &[]).unwrap_err();
    assert!(error.contains("a/b/door") && error.contains("ends 2026-03-10T10:02:00"), "{error}");
    assert_eq!(get_values(), [4.0, 85.0, 5.0]);

    import(corrected_rows, &["--keep-both"]).unwrap();
    assert_eq!(get_values(), [4.0, 4.5, 85.0, 5.0, 6.0]);
    import(corrected_rows, &[]).unwrap();
    import(corrected_rows, &["--replace"]).unwrap();
    assert_eq!(get_values(), [4.0, 4.5, 5.0, 6.0]);
}

#[test]
fn output_in_an_unsupported_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    for (command, file_name) in [("report", "a.pdf"), ("export", "a.xlsx")] {
        let path = directory.path().join(file_name);
        let mut process =
            ChildProcess::spawn_tidemill(directory.path(), &[command, "a", "-o", path.to_str().unwrap()]);
        assert!(!process.wait().success() && !path.exists());
        assert!(process.read_output().contains("is not supported"), "{}", process.read_output());
    }
}

#[test]
fn imported_events_cover_only_the_time_range_of_their_file() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let changes_csv = "time,door\n2026-03-10T10:00Z,off\n2026-03-10T10:05Z,on\n2026-03-10T13:00Z,off\n";
    let intervals_csv = "metric,start,end\ndoor,2026-03-10T10:00Z,2026-03-10T10:01Z\ndoor,2026-03-10T12:00Z,2026-03-10T13:00Z\n";
    for (device, csv) in [("changes", changes_csv), ("intervals", intervals_csv)] {
        let path = write_file(&pipeline, "door.csv", csv);
        pipeline.run_command(&["import", &path, "--site=a", "--device", device]).unwrap();

        let three_days = "from=2026-03-09T00:00Z&to=2026-03-12T00:00Z&step=1d";
        let bins = pipeline.api.query_json(&format!("event-bins?series=a/{device}/door&{three_days}"));
        let covered_ms: Vec<i64> = serde_json::from_value(bins["watched"].clone()).unwrap();
        std::assert_matches!(covered_ms[..], [0, duration, 0] if (duration - 3 * HOUR).abs() <= 1, "{bins}");
        assert_eq!(pipeline.api.query_json(&format!("latest?series=a/{device}/door"))[0]["live"], false);
    }
}
