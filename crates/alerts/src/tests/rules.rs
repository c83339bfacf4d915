//! When rules fire and recover. Rules are evaluated 2 s before the time of their cycle.

use tidemill_core::{Event, EventState, Point};

use super::fixture::{Fixture, THRESHOLD_RULE, parse_settings, to_timestamp};
use crate::{conditions::SourceBacklog, missing_rules::report_missing_rules, store::AlertStore};

const SILENT_RULE: &str = "[[alert]]\nname = 'dead'\nmatch = 'lab'\nsilent = '30s'\n";
const NO_NOTIFICATIONS: [&str; 0] = [];

#[tokio::test(start_paused = true)]
async fn threshold_rule_fires_once_after_its_duration() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(-10, 5.0), (0, 9.5)]).await;
    assert_eq!(fixture.run_cycle_at(11).await, NO_NOTIFICATIONS);
    assert_eq!(
        fixture.run_cycle_at(12).await,
        ["warm: lab/fridge/temperature has been above 8 for 10s, and reached 9.5 °C"]
    );
    assert_eq!(fixture.run_cycle_at(13).await, NO_NOTIFICATIONS);
    let [alert] = &fixture.list_alerts().await[..] else { panic!("expected one alert") };
    assert_eq!((alert.started_at, alert.fired_at, alert.ended_at), (to_timestamp(0), to_timestamp(12), None));
}

#[tokio::test(start_paused = true)]
async fn excursion_shorter_than_the_duration_does_not_fire() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(0, 9.5), (9, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(30).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.list_alerts().await, []);
}

#[tokio::test(start_paused = true)]
async fn threshold_rule_recovers_only_within_the_hysteresis() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(0, 9.5), (15, 7.5), (40, 6.0)]).await;
    assert_eq!(fixture.run_cycle_at(12).await.len(), 1);
    assert_eq!(fixture.run_cycle_at(39).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(51).await, NO_NOTIFICATIONS);
    assert_eq!(
        fixture.run_cycle_at(52).await,
        ["warm: lab/fridge/temperature is back within its limits, at 6 °C"]
    );
    assert_eq!(fixture.run_cycle_at(53).await, NO_NOTIFICATIONS);
    let [alert] = &fixture.list_alerts().await[..] else { panic!("expected one alert") };
    assert_eq!(alert.ended_at, Some(to_timestamp(52)));
}

#[tokio::test(start_paused = true)]
async fn alert_does_not_recover_when_its_sensor_stops_reporting() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(0, 9.5)]).await;
    assert_eq!(fixture.run_cycle_at(12).await.len(), 1);
    assert_eq!(fixture.run_cycle_at(600).await, NO_NOTIFICATIONS);
    assert!(fixture.list_alerts().await[0].is_firing());
}

#[tokio::test(start_paused = true)]
async fn replayed_old_excursion_does_not_fire() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(-400, 9.5), (-350, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(0).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.list_alerts().await, []);
}

#[tokio::test(start_paused = true)]
async fn silence_is_counted_from_the_hold_timeout() {
    let mut fixture = Fixture::new(SILENT_RULE);
    fixture.append_temperatures(&[(0, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(5).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(90).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(93).await, ["dead: lab/fridge/temperature has been silent for 1m 31s"]);
    fixture.append_temperatures(&[(93, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(96).await, ["dead: lab/fridge/temperature reports again"]);
}

#[tokio::test(start_paused = true)]
async fn series_that_is_silent_at_startup_fires_after_the_grace_period() {
    let mut fixture = Fixture::new(SILENT_RULE);
    fixture.append_temperatures(&[(-3600, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(0).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(29).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(30).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn gap_from_a_gateway_outage_is_silence_only_after_the_hold_timeout() {
    let mut fixture = Fixture::new(SILENT_RULE);
    for (series, unit) in [("lab/fridge/temperature", "°C"), ("lab/fridge/online", "")] {
        let points = [Point::sample(to_timestamp(0), 1.0, 300_000).unwrap(), Point::gap(to_timestamp(1))];
        fixture.append_records(series, unit, &points).await;
    }
    for seconds in [0, 100, 320] {
        assert_eq!(fixture.run_cycle_at(seconds).await, NO_NOTIFICATIONS);
    }
    assert!(fixture.run_cycle_at(340).await.iter().any(|text| text.contains("temperature has been silent")));
}

#[tokio::test(start_paused = true)]
async fn imported_silent_series_is_recorded_without_notifications() {
    let mut fixture = Fixture::new(SILENT_RULE);
    fixture.run_cycle_at(0).await;
    fixture.append_temperatures(&[(-3600, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(10).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(40).await, NO_NOTIFICATIONS);
    assert!(fixture.list_alerts().await[0].is_firing());

    fixture.restart(SILENT_RULE);
    fixture.append_temperatures(&[(40, 5.0)]).await;
    assert_eq!(fixture.run_cycle_at(45).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.list_alerts().await[0].ended_at, Some(to_timestamp(45)));
}

#[tokio::test(start_paused = true)]
async fn open_rule_fires_after_its_duration_and_recovers_on_close() {
    let mut fixture = Fixture::new("[[alert]]\nname = 'door'\nmatch = 'lab'\nopen = '20s'\n");
    let build_event = |end, state| {
        [Event {
            start: to_timestamp(0),
            end: to_timestamp(end),
            state,
            hold_timeout: 3_600_000,
            revision: 0,
        }]
    };
    fixture.append_records("lab/fridge/door", "", &build_event(0, EventState::Open)).await;
    assert_eq!(fixture.run_cycle_at(21).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.run_cycle_at(22).await, ["door: lab/fridge/door has been open for 20s"]);
    fixture.append_records("lab/fridge/door", "", &build_event(22, EventState::Closed)).await;
    assert_eq!(fixture.run_cycle_at(25).await, ["door: lab/fridge/door is closed again"]);
    assert_eq!(fixture.run_cycle_at(26).await, NO_NOTIFICATIONS);
}

#[tokio::test(start_paused = true)]
async fn backlog_rule_recovers_at_a_quarter_of_its_duration() {
    let mut fixture = Fixture::new("[[alert]]\nname = 'backlog'\nmatch = '*'\nbacklog = '40s'\n");
    fixture.run_cycle_at(0).await;
    for (seconds, backlog_age, expected) in [
        (50, 39, None),
        (51, 40, Some("backlog: lab/edge has readings that have waited for 40s")),
        (52, 11, None),
        (53, 10, Some("backlog: lab/edge has caught up")),
    ] {
        fixture.backlogs = vec![SourceBacklog {
            source: "lab/edge".to_owned(),
            queued_since: to_timestamp(seconds - backlog_age),
            queued_until: to_timestamp(seconds),
            is_online: true,
        }];
        assert_eq!(fixture.run_cycle_at(seconds).await, expected.as_slice(), "at {seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn removing_a_rule_ends_its_alert_without_a_notification() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.append_temperatures(&[(0, 9.5)]).await;
    assert_eq!(fixture.run_cycle_at(12).await.len(), 1);
    fixture.restart("");
    assert_eq!(fixture.run_cycle_at(13).await, NO_NOTIFICATIONS);
    assert_eq!(fixture.list_alerts().await[0].ended_at, Some(to_timestamp(13)));
}

#[tokio::test(start_paused = true)]
async fn unmatched_rule_is_reported_after_a_minute_in_an_empty_store() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    fixture.run_cycle_at(0).await;
    fixture.run_cycle_at(59).await;
    assert!(fixture.list_warnings().is_empty());
    fixture.run_cycle_at(60).await;
    assert_eq!(fixture.list_warnings(), [r#"these alerts match nothing, and cannot fire: "warm""#]);
    fixture.append_temperatures(&[(60, 5.0)]).await;
    fixture.run_cycle_at(61).await;
    assert!(fixture.list_warnings().is_empty());
}

#[test]
fn invalid_configuration_is_rejected_without_quoting_secrets() {
    let rule = "[[alert]]\nname = 'x'\nmatch = 'lab'\n";
    for (config, expected_message) in [
        (rule.to_owned(), "exactly one condition is required"),
        (format!("{rule}above = 1\nsilent = '1m'"), "exactly one condition is required"),
        (format!("{rule}below = 1\nabove = 2\nhysteresis = 0.6"), "hysteresis must be between 0 and"),
        (format!("{rule}open = '1m'\nfor = '1m'"), r#"the key "for" requires below or above"#),
        (format!("{rule}above = 1\nnotify = ['email']"), "email, which is not configured in [notify]"),
        (format!("{rule}above = 1\n").repeat(2), "name must be unique"),
        ("[notify]\nwebhook = '127.0.0.1/secret-token'".to_owned(), "http:// or https://"),
        ("[notify]\nsmtp = 'user:secret-token@127.0.0.1'".to_owned(), "smtp must look like"),
        ("[[report]]\nname = 'x'\nmatch = 'lab'\ntimezone = 'UTC'".to_owned(), "needs smtp"),
    ] {
        let message = format!("{:#}", parse_settings(&config).err().expect(&config));
        assert!(
            message.contains(expected_message) && !message.contains("secret-token"),
            "{config}: {message}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn missing_rules_are_reported_if_the_store_has_alert_states_or_history() {
    let mut fixture = Fixture::new(THRESHOLD_RULE);
    let store = AlertStore::new(fixture.storage.alert_state());
    assert!(!report_missing_rules(&store, &fixture.telemetry).await.unwrap());
    assert!(fixture.list_warnings().is_empty());

    fixture.append_temperatures(&[(0, 9.5)]).await;
    assert_eq!(fixture.run_cycle_at(12).await.len(), 1);
    fixture.restart("");
    assert!(report_missing_rules(&store, &fixture.telemetry).await.unwrap());
    let warnings = fixture.list_warnings().concat();
    assert!(warnings.contains("no alert rules are loaded") && warnings.contains("--config"), "{warnings}");

    fixture.run_cycle_at(13).await;
    fixture.run_cycle_at(3600).await;
    assert!(store.load_states().await.unwrap().is_empty());
    assert!(report_missing_rules(&store, &fixture.telemetry).await.unwrap());
}
