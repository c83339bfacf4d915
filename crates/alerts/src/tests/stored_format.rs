//! The exact keys and fields of the stored records. A change here is a change of the storage format.

use serde_json::{Map, Value, json};
use tidemill_core::Timestamp;

use super::fixture::{Fixture, SenderMode, THRESHOLD_RULE};
use crate::{
    alert::AlertState,
    notification::{Channel, NotificationKind},
    store::AlertStore,
};

fn build_expected_instance() -> Value {
    json!({
        "rule": "warm",
        "subject": "lab/fridge/temperature",
        "start": 1_773_136_800_000_i64,
        "fired": 1_773_136_812_000_i64,
        "end": 1_773_136_832_000_i64,
        "message": "lab/fridge/temperature has been above 8 for 10s, and reached 9.5 °C",
    })
}

#[tokio::test(start_paused = true)]
async fn records_have_their_released_keys_and_fields() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.sender.set_mode(SenderMode::Fail);
    fixture.append_temperatures(&[(0, 9.5), (20, 5.0)]).await;
    fixture.run_cycle_at(12).await;
    fixture.run_cycle_at(32).await;
    let records = fixture.storage.alert_state();
    AlertStore::new(records.clone())
        .record_report_sent("Fridges", Timestamp::from_millis(1_773_100_800_000))
        .await
        .unwrap();

    let expected_state = json!({
        "episode": build_expected_instance(),
        "owed": [
            ["mqtt", {
                "id": "warm/lab/fridge/temperature/1773136812000/firing",
                "rule": "warm",
                "subject": "lab/fridge/temperature",
                "state": "firing",
                "time": 1_773_136_812_000_i64,
                "text": "warm: lab/fridge/temperature has been above 8 for 10s, and reached 9.5 °C",
            }],
            ["mqtt", {
                "id": "warm/lab/fridge/temperature/1773136812000/recovered",
                "rule": "warm",
                "subject": "lab/fridge/temperature",
                "state": "recovered",
                "time": 1_773_136_832_000_i64,
                "text": "warm: lab/fridge/temperature is back within its limits, at 5 °C",
            }],
        ],
        "is_quiet": false,
    });
    let expected_records = json!([
        ["episode/01773136832000/warm/lab/fridge/temperature", build_expected_instance()],
        ["report/Fridges", { "until": 1_773_100_800_000_i64 }],
        ["state/warm/lab/fridge/temperature", expected_state],
    ]);
    let mut stored_records: Vec<(String, Map<String, Value>)> =
        records.list_records("a".into().."z".into(), 10).await.unwrap();
    for (key, fields) in &mut stored_records {
        // Storage adds these fields to every document. The revision is random.
        assert_eq!(fields.shift_remove("_id"), Some(json!(key)));
        assert_eq!(fields.shift_remove("format"), Some(json!(2)));
        assert!(fields.shift_remove("checksum").is_some());
        assert!(fields.shift_remove("revision").is_some());
    }
    // Comparing the text also compares the order of the fields.
    assert_eq!(json!(stored_records).to_string(), expected_records.to_string());
}

#[test]
fn state_without_the_suppression_flag_is_not_suppressed() {
    let state: AlertState =
        serde_json::from_value(json!({ "episode": build_expected_instance(), "owed": [] })).unwrap();
    assert!(!state.is_suppressed);
}

#[test]
fn enums_have_their_released_names() {
    assert_eq!(json!([Channel::Mqtt, Channel::Webhook, Channel::Email]), json!(["mqtt", "webhook", "email"]));
    let kinds = [NotificationKind::Firing, NotificationKind::Recovered, NotificationKind::Test];
    assert_eq!(json!(kinds), json!(["firing", "recovered", "test"]));
    assert_eq!(json!(kinds), json!(kinds.map(NotificationKind::as_str)));
}
