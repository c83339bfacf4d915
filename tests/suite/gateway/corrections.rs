//! Changes to what the gateway has already delivered: late states, and deleted series.

use serde_json::json;
use tidemill_core::{MINUTE, Timestamp};
use tidemill_tests::{Pipeline, Topology, now, wait_until};

use super::fixture::{ingest_messages, publish_messages};
use crate::server::{format_mqtt_flag, write_config};

on_both_stores!(late_states_split_shorten_and_retract_stored_events, deleting_a_series_frees_its_quota);

fn late_states_split_shorten_and_retract_stored_events(topology: Topology) {
    let pipeline = Pipeline::start(topology, 1);
    let origin = now() - 60 * MINUTE;
    let ingest_states = |states: &[(i64, &str)]| {
        let format_state =
            |(minute, state): &(i64, &str)| json!({ "time": origin + minute * MINUTE, "door": state });
        let payload = json!(Vec::from_iter(states.iter().map(format_state))).to_string();
        ingest_messages(&pipeline, &[("tidemill/in/lab/gate", &payload)]);
    };
    let assert_event_minutes = |expected: &[(i64, i64)]| {
        let events = pipeline.api.get_events("lab/gate/door").unwrap();
        let to_minute = |time: &Timestamp| (*time - origin) / MINUTE;
        let minutes = events.start.iter().map(to_minute).zip(events.end.iter().map(to_minute));
        assert_eq!(Vec::from_iter(minutes), expected);
        let last_end = origin + expected[expected.len() - 1].1 * MINUTE;
        assert_eq!(pipeline.api.query_json("latest?series=lab/gate/door")[0]["time"], last_end.as_millis());
    };
    ingest_states(&[(10, "open"), (50, "closed")]);
    pipeline.database.wait_until_compacted();
    ingest_states(&[(5, "open"), (20, "closed"), (30, "open"), (40, "closed")]);
    assert_event_minutes(&[(5, 20), (30, 40)]);
    pipeline.database.wait_until_compacted();
    assert_event_minutes(&[(5, 20), (30, 40)]);

    // This state restores the retracted event, and shortens the last one.
    ingest_states(&[(7, "closed"), (35, "closed")]);
    pipeline.database.wait_until_compacted();
    assert_event_minutes(&[(5, 7), (10, 20), (30, 35)]);
}

fn deleting_a_series_frees_its_quota(topology: Topology) {
    let mut pipeline = Pipeline::start_storage_and_api(topology, false);
    let config_flag = write_config(pipeline.path(), "gateway.series_per_site = 2");
    let broker = pipeline.spawn_tidemill(&["broker", &config_flag, &format_mqtt_flag(pipeline.mqtt_port)]);
    broker.wait_for_line("listening");
    pipeline.add_writers(1);
    let new_reading = ("tidemill/in/lab/new", r#"{"a":1,"b":1}"#);
    publish_messages(pipeline.mqtt_port, &[("tidemill/in/lab/dead/door", "closed"), new_reading]);
    wait_until("the first device is stored and the second is rejected", || {
        ["lab/dead/door", "lab/dead/online"]
            .iter()
            .all(|name| pipeline.api.query_json("series").to_string().contains(name))
            && pipeline.api.query_json("rejects").to_string().contains("site series limit")
    });

    pipeline.run_command(&["delete", "lab/dead", "--yes"]).unwrap();
    wait_until("the new device is recorded", || {
        publish_messages(pipeline.mqtt_port, &[new_reading]);
        pipeline.api.get_samples("lab/new/b").is_ok()
    });
}
