//! Real-world file formats must give the same readings as a canonical file, or an error that names the cause.

use clap::Parser;
use tidemill_core::{Timestamp, format_rfc3339, parse_rfc3339};
use tidemill_import_export::{Import, ImportBatch, ImportOptions, ImportSummary};

const NOW: &str = "2027-01-01T00:00:00Z";
const DEFAULT_FLAGS: &str = "--device=d --timezone=UTC";
const BERLIN_FLAGS: &str = "--device=d --timezone=Europe/Berlin";

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    options: ImportOptions,
}

#[derive(Debug)]
struct ImportResult {
    /// One line for each series, sorted by name.
    readings: String,
    summary: ImportSummary,
}

fn import_file(content: impl AsRef<[u8]>, flags: &str) -> Result<ImportResult, String> {
    import_file_at(content, flags, NOW)
}

fn import_file_at(content: impl AsRef<[u8]>, flags: &str, now: &str) -> Result<ImportResult, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let options =
        CommandLine::parse_from(["import", "--site=s"].into_iter().chain(flags.split_whitespace())).options;
    let import = Import::analyze(file.path(), options, parse_rfc3339(now).unwrap())
        .map_err(|error| format!("{error:#}"))?;
    let mut lines = Vec::new();
    let summary = import.run(|batch| {
        lines.extend(format_batch(batch));
        Ok(())
    });
    lines.sort();
    Ok(ImportResult { readings: lines.join("\n"), summary: summary.unwrap() })
}

#[track_caller]
fn import_readings(content: impl AsRef<[u8]>, flags: &str) -> String {
    import_file(content, flags).unwrap().readings
}

/// Abbreviates a time in the hour from 2024-01-31T09:00Z, which most tests use, to `MM:SS`.
fn format_time(time: Timestamp) -> String {
    format_rfc3339(time).replace("2024-01-31T09:", "").replace('Z', "")
}

fn format_batch(batch: ImportBatch) -> Vec<String> {
    let mut lines = Vec::new();
    for mut column in batch.streams {
        column.records.sort_by_key(|point| point.time);
        let samples = column
            .records
            .iter()
            .map(|point| format!(" {}={}", format_time(point.time), point.value().unwrap_or(f64::NAN)));
        lines.push(format!("{}[{}]{}", column.series, column.unit, String::from_iter(samples)));
    }
    for mut column in batch.events {
        column.records.sort();
        let events = column.records.iter().map(|event| {
            format!(" {}..{} {}", format_time(event.start), format_time(event.end), event.state.as_str())
        });
        lines.push(format!("{}{}", column.series, String::from_iter(events)));
    }
    lines
}

#[test]
fn real_world_formats_give_the_canonical_readings() {
    const EXPECTED: &str = "s/d/h[%] 00:00=41\ns/d/t[°C] 00:00=-5.5 01:00=1234.25";
    for (content, flags) in [
        ("time,t (°C),h (%)\n2024-01-31T09:00:00Z,-5.5,41\n2024-01-31T09:01:00Z,1234.25,\n", ""),
        (
            "\u{feff}Lab 1\r\nExported;01.02.2024\r\n\r\nDatum;Zeit;t [°C];h [%];;\r\n31.01.2024;09:00;-5,5;41;;\r\n;;;;;\r\n31.01.2024;09:01;1.234,25;-;;\r\n",
            "",
        ),
        (
            "\"date\",\"t\",\"h\"\n\"1\",\"2024-01-31 09:00:00\",-5.5,41\n\"2\",\"2024-01-31 09:01:00\",1234.25,NA\n",
            "--unit t=C --unit h=%",
        ),
        (
            ",timestamp,t,h\n0,1706691660000,\"1,234.25 °C\",-999\n1,1706691600000,-5.5 °C,41%\n",
            "--missing -999",
        ),
        (
            "TIMESTAMP\tRECORD\tt\th\nTS\tRN\tDeg C\t%\n1/31/2024 9:00 AM\t1\t-5.5\t41\n1/31/2024 9:01 AM\t2\t1234.25\tNAN\n",
            "--unit t=°C",
        ),
        (
            "#,\"Date Time, GMT+01:00\",\"t, °C (LGR S/N: 1)\",\"h, %\"\n1,01/31/24 10:00:00,-5.5,41\n2,01/31/24 10:01:00,1234.25,\n",
            "",
        ),
        (
            "time,metric,value,unit\n1706691600,t,-5.5,°C\n1706691600,h,41,%\ntime,metric,value,unit\n1706691660,t,1234.25,°C\n",
            "",
        ),
        (
            "Date,Time,t,%\n24/01/31,0900,-5.5,41\n24/01/31,0901,1234.25,\n",
            "--date-order ymd --unit t=C --rename %=h --unit h=%",
        ),
        (
            "#group,false,false,true,false,false,true,true,true\n#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,double,string,string,string\n,result,table,_start,_time,_value,_field,_measurement,host\n,,0,2024-01-01T00:00:00Z,2024-01-31T09:00:00Z,-5.5,t,air,a\n,,0,2024-01-01T00:00:00Z,2024-01-31T09:01:00Z,1234.25,t,air,a\n,,1,2024-01-01T00:00:00Z,2024-01-31T09:00:00Z,41,h,air,a\n",
            "--unit t=C --unit h=%",
        ),
        ("45322.375,x,-5.5,41\n45322.37569,y,1234.25,\n", "--columns time,,a,h(%) --rename a=t --unit t=°C"),
        (
            "{\"time\":\"2024-01-31T09:00:00Z\",\"t (°C)\":-5.5,\"h (%)\":41}\n{\"time\":1706691660,\"t (°C)\":1234.25}\n",
            "",
        ),
        (
            "# DML\nair t=-5.5,h=41i 1706691600000000000\nair t=1234.25 1706691660000000000\n",
            "--unit t=°C --unit h=%",
        ),
    ] {
        let ImportResult { readings, summary } = import_file(content, &format!("{DEFAULT_FLAGS} {flags}"))
            .unwrap_or_else(|error| panic!("{content}\n{error}"));
        assert_eq!((readings.as_str(), summary.skipped_line_count()), (EXPECTED, 0), "{content}");
    }
    let windows_1252 = b"time,t (\xb0C),h (%)\n2024-01-31 10:00,-5.5,41\n2024-01-31 10:01,1234.25,\n";
    assert_eq!(import_readings(windows_1252, "--device=d --timezone=+01:00"), EXPECTED);
}

#[test]
fn errors_name_the_line_column_value_and_flag() {
    let cases: &[(&str, &str, &[&str])] = &[
        (
            "time,t\n2024-01-31 09:00,1\n",
            "--device=d",
            &[
                r#"line 2, column "time": "2024-01-31 09:00" has no UTC offset; set a time zone with --timezone"#,
            ],
        ),
        (
            "time,t\n01/02/2024 09:00,1\n",
            DEFAULT_FLAGS,
            &[r#"line 2, column "time""#, "01/02/2024", "--date-order"],
        ),
        (
            "time,t\n24/01/05 09:00,1\n24/01/31 09:00,2\n",
            DEFAULT_FLAGS,
            &["line 2", "24/01/05", "--date-order"],
        ),
        ("time,t\n1706691600,\"1,234\"\n", DEFAULT_FLAGS, &[r#"line 2, column "t": "1,234""#, "--decimal"]),
        (
            "time;t\n1706691600;1.234\n",
            "--device=d --separator ;",
            &[r#"line 2, column "t": "1.234""#, "--decimal"],
        ),
        ("1706691600,1\n1706691660,2\n", DEFAULT_FLAGS, &["has no header", "--columns"]),
        ("time,t\n1706691600,1\n", "", &[r#"line 2, column "t""#, "--device"]),
        ("time,t\n0.5,1\n1.0,2\n", DEFAULT_FLAGS, &[r#"line 2, column "time": "0.5""#, "--time-format"]),
        (
            "time,where,t\n1706691600,a,1\n1706691600,b,2\n",
            DEFAULT_FLAGS,
            &["line 3", r#"--device-column "where""#],
        ),
        (
            "time,\"t, C (S/N: 1)\",\"t, C (S/N: 2)\"\n1706691600,4,-18\n",
            DEFAULT_FLAGS,
            &["both map to the series s/d/t", "--rename"],
        ),
        ("time,room,t\n1706691600,101,1\n1706691600,102,2\n", DEFAULT_FLAGS, &["line 3", "--device-column"]),
        (
            "time,host,cpu,metric,value\n1706691600,a,x,u,1\n1706691600,a,y,u,2\n",
            DEFAULT_FLAGS,
            &["1 of the 2 rows of the series s/d/u have the time of the previous row"],
        ),
        (
            "time,t,note\n1706691600,1,\"ajar\n1706691660,2,\n",
            "--device=d --separator ,",
            &["line 2: a quotation mark is not closed"],
        ),
        (
            "time,p\n1706691600,1.20 kW\n1706691660,950 W\n",
            "--device=d --unit p=W",
            &[r#"line 3, column "p""#, r#""kW" and "W""#, "unformatted"],
        ),
        ("time,p\n1706691600,950\n1706691660,1.20 K\n", DEFAULT_FLAGS, &["unformatted"]),
        (
            "time,t,t\n1706691600,1,2\n",
            DEFAULT_FLAGS,
            &[r#"columns 2 and 3 both have the header "t""#, "--columns"],
        ),
        (
            "time,t\n1706691600,1\n",
            "--device=d --unit temp=K",
            &[r#"--unit "temp" matches no column or metric with readings"#],
        ),
        (
            "time,t\n1706691600,1\n",
            "--device=d --time-column at",
            &[r#"--time-column "at" matches no column"#],
        ),
        (
            "time,t,h\n1706691600,1,2\ntime,h,t\n1706691660,4,3\n",
            DEFAULT_FLAGS,
            &["line 3 is a header with different columns"],
        ),
    ];
    for (content, flags, expected_fragments) in cases {
        let error = import_file(content, flags).unwrap_err();
        for expected in *expected_fragments {
            assert!(error.contains(expected), "expected {expected:?} in the error for {content:?}: {error}");
        }
    }
}

#[test]
fn date_order_that_gives_future_times_is_ruled_out() {
    // The date is 2031-01-24 with the year first, and 2024-01-31 with the day first.
    let content = "time,t\n31/01/24 09:00,1\n";
    assert_eq!(
        import_file_at(content, DEFAULT_FLAGS, "2027-01-01T00:00Z").unwrap().readings,
        "s/d/t[] 00:00=1"
    );
    let error = import_file_at(content, DEFAULT_FLAGS, "2032-01-01T00:00Z").unwrap_err();
    assert!(error.contains("--date-order"), "{error}");
}

#[test]
fn unclosed_quote_fails_at_the_row_size_limit_with_its_line() {
    for line_ending in ["\n", "\r\n"] {
        let remaining_rows = "1706691720,3,\n".repeat(200_000);
        let content =
            format!("time,t,note\n1706691600,1,\"two\nlines\"\n\n1706691660,2,\"ajar\n{remaining_rows}");
        let error = import_file(content.replace('\n', line_ending), DEFAULT_FLAGS).unwrap_err();
        let expected = "line 5: a quotation mark is not closed, or the row is longer than 1048576 bytes";
        assert!(error.ends_with(expected), "{error}");
    }
}

#[test]
fn row_size_limit_does_not_apply_to_the_file() {
    for line_ending in ["\n", "\r\n", "\r"] {
        let note = "x".repeat(1000);
        let rows = (0..1100).map(|second| format!("{},1,{note}{line_ending}", 1_706_691_600 + second));
        let content = format!("time,t,note{line_ending}{}", String::from_iter(rows));
        let summary = import_file(content, "--device=d --separator ,").unwrap().summary;
        assert_eq!(summary.series.values().map(|series| series.record_count).sum::<u64>(), 1100);
    }
}

#[test]
fn invalid_and_out_of_order_lines_are_reported() {
    let content = "time,room,t\n2024-01-31 09:10,a,1\n2024-01-31 09:11,a,oops\n2024-01-31 09:12,a,2\n\
                   2024-01-31 09:10,a,3\n2024-01-31 09:15,b,4\nTotal,,10\n";
    let ImportResult { readings, summary } = import_file(content, DEFAULT_FLAGS).unwrap();
    assert_eq!(readings, "s/a/t[] 10:00=1 10:00=3 12:00=2\ns/b/t[] 15:00=4");
    let expected_skipped_lines = [
        (3, r#""oops" in column "t" is not a number"#.to_owned()),
        (7, r#""Total" in column "time" is not a valid timestamp"#.to_owned()),
    ];
    assert_eq!(summary.skipped_line_examples(), expected_skipped_lines);
    assert_eq!(summary.out_of_order_line_examples(), [5]);
}

#[test]
fn line_protocol_reports_text_fields_and_invalid_tags() {
    let summary = import_file("air,a*b=c t=1,note=\"x\" 1706691600\n", "").unwrap().summary;
    assert_eq!(summary.text_columns, ["note"]);
    assert_eq!(summary.skipped_line_count(), 1);
}

#[test]
fn table_with_intervals_and_values_requires_skipping_one() {
    let content = "Use (kWh),Start,End\n2,2024-01-31T09:00Z,2024-01-31T09:30Z\n";
    let error = import_file(content, DEFAULT_FLAGS).unwrap_err();
    assert!(error.contains(r#"also values in column "Use (kWh)"; add --skip "End""#), "{error}");
    assert_eq!(import_readings(content, &format!("{DEFAULT_FLAGS} --skip End")), "s/d/Use[kWh] 00:00=2");
}

#[test]
fn repeated_header_of_a_concatenated_file_is_ignored() {
    let content = "time,t,h\n1706691600,1,2\n\u{feff}time,t,h,\n1706691660,3,4\n";
    assert_eq!(import_readings(content, DEFAULT_FLAGS), "s/d/h[] 00:00=2 01:00=4\ns/d/t[] 00:00=1 01:00=3");
}

#[test]
fn utc_offset_in_a_header_overrides_the_timezone_flag() {
    assert_eq!(import_readings("Time (UTC+01:00),t\n2024-01-31 10:00,1\n", DEFAULT_FLAGS), "s/d/t[] 00:00=1");
}

#[test]
fn ip_address_does_not_imply_a_decimal_comma() {
    let readings = import_readings("time,ip,v\n1706691600,192.168.178.101,3.312\n", DEFAULT_FLAGS);
    assert!(readings.contains("s/d/v[] 00:00=3.312"), "{readings}");
}

#[test]
fn outage_in_a_stream_becomes_a_gap_marker() {
    let content = "time,t\n1706691600,21 °C\n1706691660,unavailable\n";
    assert_eq!(import_readings(content, DEFAULT_FLAGS), "s/d/t[°C] 00:00=21 01:00=NaN");
}

#[test]
fn sampled_states_become_events_in_either_row_order() {
    let states = [
        (0, "off"),
        (1, "on"),
        (2, "on"),
        (3, "off"),
        (4, "on"),
        (5, "on"),
        (40, "off"),
        (41, "off"),
        (42, "off"),
        (43, "on"),
    ];
    let mut rows = states.map(|(minute, state)| format!("2024-01-31 09:{minute:02},{state}"));
    for row_order in ["ascending", "descending"] {
        let readings = import_readings(format!("time,door\n{}", rows.join("\n")), DEFAULT_FLAGS);
        let expected = "s/d/door 01:00..03:00 closed 04:00..05:00 lost 43:00..43:00 lost";
        assert_eq!(readings.lines().next(), Some(expected), "{row_order}");
        rows.reverse();
    }
}

#[test]
fn event_in_a_change_log_has_no_hold_timeout() {
    let content = "time,door\n2024-01-31 09:00,0\n2024-01-31 09:01,1\n2024-01-31 09:59,0\n";
    assert_eq!(
        import_readings(content, &format!("{DEFAULT_FLAGS} --events door")),
        "s/d/door 01:00..59:00 closed\ns/d/online[] 00:00=1 01:00=1 59:00=1"
    );
}

#[test]
fn outage_in_a_change_log_ends_only_the_event_that_it_interrupts() {
    let states = ["off", "unavailable", "off", "on", "off", "on", "unavailable", "on", "off"];
    let mut rows = Vec::from_iter(
        (10..).step_by(5).zip(states).map(|(minute, state)| format!("2024-01-31 09:{minute},{state}\n")),
    );
    for row_order in ["ascending", "descending"] {
        assert_eq!(
            import_readings(format!("time,door\n{}", rows.concat()), DEFAULT_FLAGS),
            "s/d/door 25:00..30:00 closed 35:00..40:00 lost 45:00..50:00 closed\n\
             s/d/online[] 10:00=1 20:00=1 25:00=1 30:00=1 35:00=1 45:00=1 50:00=1",
            "{row_order}"
        );
        rows.reverse();
    }
}

// In Berlin, the hour from 02:00 occurred twice on 2024-10-27: from 00:00 UTC and from 01:00 UTC.

#[test]
fn repeated_hour_is_resolved_by_the_row_order() {
    let mut rows = ["2024-10-27 01:00,1", "2024-10-27 02:00,2", "2024-10-27 02:00,3", "2024-10-27 03:00,4"];
    for row_order in ["ascending", "descending"] {
        assert_eq!(
            import_readings(format!("time,t\n{}", rows.join("\n")), BERLIN_FLAGS),
            "s/d/t[] 2024-10-26T23:00:00=1 2024-10-27T00:00:00=2 2024-10-27T01:00:00=3 2024-10-27T02:00:00=4",
            "{row_order}"
        );
        rows.reverse();
    }
}

#[test]
fn duplicate_row_does_not_start_the_repeated_hour() {
    let content = "time,t\n2024-10-27 01:59,1\n2024-10-27 02:00,2\n2024-10-27 02:00,2\n2024-10-27 02:01,3\n";
    assert!(import_readings(content, BERLIN_FLAGS).ends_with("T00:01:00=3"));
}

#[test]
fn sparse_column_follows_the_other_columns_into_the_repeated_hour() {
    for (rows, expected_hour) in [
        (["02:00,,1", "02:30,,2", "02:00,80,3", "02:30,,4"], "01"),
        (["01:00,,1", "02:00,,2", "02:00,80,3", "03:00,,4"], "01"),
        (["01:00,,1", "02:00,,2", "02:00,80,", "02:00,,3"], "00"),
    ] {
        let rows = rows.map(|row| format!("2024-10-27 {row}\n")).concat();
        let readings = import_readings(format!("time,battery,t\n{rows}"), BERLIN_FLAGS);
        assert!(
            readings.starts_with(&format!("s/d/battery[] 2024-10-27T{expected_hour}:00:00=80\n")),
            "{readings}"
        );
    }
}

/// Imports `rows` whose times are in the repeated hour, and returns the readings without their date.
fn import_repeated_hour(header: &str, rows: &[&str]) -> String {
    let rows = rows.iter().map(|row| format!("{}\n", row.replace("02:", "2024-10-27 02:")));
    let content = format!("{header}\n{}", String::from_iter(rows));
    import_readings(content, "--timezone=Europe/Berlin").replace("2024-10-27T", "").replace(":00=", "=")
}

#[test]
fn repeated_hour_is_resolved_for_each_device_separately() {
    assert_eq!(
        import_repeated_hour("time,device,t", &["02:00,a,1", "02:00,a,2", "02:00,b,3", "02:00,b,4"]),
        "s/a/t[] 00:00=1 01:00=2\ns/b/t[] 00:00=3 01:00=4"
    );
}

#[test]
fn events_in_the_repeated_hour_end_after_they_start() {
    let readings =
        import_repeated_hour("start,end,device", &["02:00,02:01,a", "02:40,02:45,a", "02:10,02:15,a"]);
    assert!(readings.contains("00:40:00..00:45:00 closed 01:10:00..01:15:00 closed"), "{readings}");
}
