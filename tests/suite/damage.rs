//! Damaged documents, `tidemill check` and backups of a damaged store, through the real programs.

use bson::{Bson, DateTime, Document, doc};
use serde_json::{Value, json};
use tidemill_core::{SECOND, TimeRange, Timestamp};
use tidemill_storage::test_util::corrupt_documents;
use tidemill_tests::{Pipeline, RUNTIME, Topology, build_events};

use crate::support::data::{BASE_TIME, build_closed_event, build_regular_samples};

on_both_stores!(damage_is_listed_copied_around_and_repaired);

const DAMAGED: &str = "lab/a/temperature";
const INTACT: &str = "lab/b/temperature";

/// Returns the JSON line of the output of a command, whatever its exit status.
fn parse_damage(output: &str) -> Vec<Value> {
    let line = output.lines().find(|line| line.starts_with('{')).unwrap_or_else(|| panic!("{output}"));
    serde_json::from_str::<Value>(line).unwrap()["damage"].as_array().unwrap().clone()
}

fn damage_is_listed_copied_around_and_repaired(topology: Topology) {
    let pipeline = Pipeline::start(topology, 1);
    pipeline
        .ingest([DAMAGED, INTACT].map(|series| build_regular_samples(series, BASE_TIME, SECOND, [1.5, 2.5])));
    pipeline.database.wait_until_compacted();
    assert_eq!(parse_damage(&pipeline.run_command(&["check", "--json"]).unwrap()).len(), 0);
    RUNTIME.block_on(corrupt_documents(&pipeline.database.open_storage(), "blocks", DAMAGED)).unwrap();

    let expected_loss = json!([DAMAGED, BASE_TIME, BASE_TIME + SECOND + 1]);
    let describe_loss = |row: &Value| json!([row["series"], row["from"], row["to"]]);
    let damage = parse_damage(&pipeline.run_command(&["check", "--json"]).unwrap_err());
    assert_eq!(Vec::from_iter(damage.iter().map(describe_loss)), std::slice::from_ref(&expected_loss));
    let export = pipeline.run_command(&["export", "lab"]).unwrap_err();
    assert!(export.contains(&format!("{INTACT},")) && export.contains(&format!("{DAMAGED}: ")), "{export}");

    let backup_path = pipeline.path().join("backup");
    let output = pipeline.run_command(&["backup", backup_path.to_str().unwrap()]).unwrap_err();
    assert!(output.contains(DAMAGED) && !output.contains("Copied and verified"), "{output}");
    pipeline.run_command(&["check", backup_path.to_str().unwrap()]).unwrap();

    pipeline.run_command(&["check", "--repair"]).unwrap();
    pipeline.run_command(&["check"]).unwrap();
    assert_eq!(describe_loss(&pipeline.api.query_json("losses")[0]), expected_loss);
    assert_eq!(pipeline.api.query_json(&format!("samples?series={DAMAGED}"))["value"], json!([]));
}

/// MongoDB indexes the fields themselves, so such damage hides a document from queries.
#[test]
fn damaged_header_fields_in_mongodb_are_found_and_repaired() {
    let pipeline = Pipeline::start(Topology::SharedMongod, 1);
    let range = TimeRange { from: BASE_TIME, to: BASE_TIME + SECOND + 1 };
    let cases: [(&str, &str, Bson); 4] = [
        ("blocks", "series", "lab/x/temperature".into()),
        ("blocks", "end", DateTime::from_millis(i64::MAX).into()),
        ("blocks", "format", 3.into()),
        ("buckets", "series", "lab/x/door".into()),
    ];
    let names = [0, 1, 2, 3].map(|index| format!("lab/device{index}/value"));
    let samples =
        names[..3].iter().map(|series| build_regular_samples(series, BASE_TIME, SECOND, [1.5, 2.5]));
    pipeline.ingest(samples.chain([build_events(&names[3], [build_closed_event(BASE_TIME, SECOND)])]));
    pipeline.database.wait_until_compacted();
    let update = |collection, filter: Document, change: Document| {
        let documents = pipeline.database.open_mongodb().collection::<Document>(collection);
        let result = RUNTIME.block_on(documents.update_one(filter, doc! { "$set": change }).into_future());
        assert_eq!(result.unwrap().modified_count, 1);
    };
    for (series, (collection, field, value)) in names.iter().zip(cases) {
        update(collection, doc! { "series": series }, doc! { field: value });
    }
    update("series", doc! { "_id": &names[0] }, doc! { "lanes": 7 });

    pipeline.run_command(&["check", "--repair"]).unwrap();
    pipeline.run_command(&["check"]).unwrap();
    let parse_loss = |row: &Value| {
        let [from, to] = ["from", "to"].map(|name| Timestamp::from_millis(row[name].as_i64().unwrap()));
        (row["series"].as_str().unwrap().to_owned(), TimeRange { from, to })
    };
    let losses = Vec::from_iter(pipeline.api.query_json("losses").as_array().unwrap().iter().map(parse_loss));
    assert_eq!(losses, names.map(|series| (series, range)));
}
