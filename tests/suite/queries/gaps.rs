//! A deleted range is a gap in reports, until readings replace it.

use std::fs;

use serde_json::{Value, json};
use tidemill_core::MINUTE;
use tidemill_tests::{Pipeline, Topology};

use crate::support::data::BASE_TIME;

on_both_stores!(report_over_a_deleted_range_is_unknown_until_an_import_replaces_it);

/// Returns the verdict and the coverage of the stream, and the coverage of the door.
fn read_report(pipeline: &Pipeline) -> Value {
    let range = format!("from={}&to={}", BASE_TIME + MINUTE, BASE_TIME + 21 * MINUTE);
    let series = &pipeline.api.query_json(&format!("report?match=a&above=8&{range}"))["series"];
    json!([series[0]["verdict"], series[0]["coverage"], series[1]["coverage"]])
}

fn report_over_a_deleted_range_is_unknown_until_an_import_replaces_it(topology: Topology) {
    let pipeline = Pipeline::start(topology, 1);
    let import = |peak: f64, flags: &[&str]| {
        let mut csv = "time,t,door\n".to_owned();
        for (minute, value) in [(0, 5.0), (5, 5.0), (10, peak), (15, 5.0), (20, 5.0), (25, 5.0)] {
            let door = if minute == 10 { "on" } else { "off" };
            csv += &format!("{},{value},{door}\n", BASE_TIME + minute * MINUTE);
        }
        let path = pipeline.path().join("log.csv");
        fs::write(&path, csv).unwrap();
        let arguments = ["import", path.to_str().unwrap(), "--site=a", "--device=b"];
        pipeline.run_command(&[&arguments, flags].concat()).unwrap();
    };
    import(25.0, &[]);
    assert_eq!(read_report(&pipeline), json!(["outside", 1.0, 1.0]));

    for series in ["a/b/t", "a/b/door"] {
        let range = ["--from=2026-03-10T10:10Z", "--to=2026-03-10T10:11Z"];
        pipeline.run_command(&["delete", series, range[0], range[1], "--yes"]).unwrap();
    }
    assert_eq!(read_report(&pipeline), json!(["unknown", 0.75, 0.75]));

    import(4.5, &["--replace"]);
    assert_eq!(read_report(&pipeline), json!(["within", 1.0, 1.0]));
}
