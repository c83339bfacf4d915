//! Devices with wrong clocks or time zones, and devices with a backlog.

use tidemill_core::{DurationMs, EventState::Closed, HOUR, MINUTE, SECOND};

use super::fixture::{START, TestGateway, advance_time, assert_contains};

/// Publishes a reading after each `interval`, dated in whole seconds by a clock that is `skew` ahead.
async fn publish_periodically(
    gateway: &mut TestGateway,
    skew: DurationMs,
    interval: DurationMs,
    count: usize,
) {
    for _ in 0..count {
        advance_time(interval).await;
        gateway.publish_dated("freezer", (gateway.clock.now() + skew).floor_to(SECOND), r#""t":30"#);
    }
}

#[track_caller]
fn assert_last_sample_is_current(gateway: &TestGateway) {
    let age = gateway.clock.now() - START - gateway.get_sample_times("lab/freezer/t").last().unwrap();
    assert!(age.abs() <= SECOND, "the last sample is {age} ms old");
}

#[tokio::test(start_paused = true)]
async fn state_from_the_future_is_dated_by_its_arrival() {
    let mut gateway = TestGateway::start("");
    gateway.publish_dated("gate", START + 23 * HOUR, r#""door":"closed""#);
    assert_contains(&gateway.get_warnings(), "the clock of lab/gate is 23h ahead");
    for state in ["open", "closed"] {
        advance_time(SECOND).await;
        gateway.publish_dated("gate", gateway.clock.now(), &format!(r#""door":"{state}""#));
    }
    assert_eq!(gateway.get_events("lab/gate/door"), [(SECOND, 2 * SECOND, Closed)]);
    assert_contains(&gateway.get_warnings(), "dated by their arrival, because the device's clock is more");
}

#[tokio::test(start_paused = true)]
async fn skewed_clock_is_named_and_corrected_until_it_is_set() {
    for (skew, description) in [(-10 * MINUTE, "10m behind"), (-HOUR, "1h behind"), (HOUR, "1h ahead")] {
        for (interval, count) in [(SECOND, 4), (1130, 5), (100, 40), (5 * MINUTE, 2)] {
            let mut gateway = TestGateway::start("");
            publish_periodically(&mut gateway, skew, interval, count).await;
            assert_last_sample_is_current(&gateway);
            gateway.restart();
            publish_periodically(&mut gateway, skew, interval, 1).await;
            assert_last_sample_is_current(&gateway);
            assert_contains(&gateway.get_warnings(), &format!("the clock of lab/freezer is {description}"));

            publish_periodically(&mut gateway, 0, interval, 1).await;
            assert_last_sample_is_current(&gateway);
            assert!(!gateway.get_warnings().contains("the clock of"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn states_from_before_a_slow_clock_was_recognized_are_corrected() {
    let mut gateway = TestGateway::start("");
    for state in ["open", "closed", "open", "closed"] {
        gateway.publish_dated("gate", gateway.clock.now() - HOUR, &format!(r#""door":"{state}""#));
        advance_time(SECOND).await;
    }
    assert_eq!(gateway.get_events("lab/gate/door"), [(0, SECOND, Closed), (2 * SECOND, 3 * SECOND, Closed)]);
}

#[tokio::test(start_paused = true)]
async fn backlog_keeps_its_times() {
    // The last pair is one message that is repeated.
    for (spacing, arrival_interval) in
        [(MINUTE, 0), (MINUTE, SECOND), (SECOND, 10), (SECOND, 700), (0, MINUTE)]
    {
        let mut gateway = TestGateway::start("");
        let times = Vec::from_iter((0..100).map(|index| index * spacing - 2 * HOUR));
        for time in &times {
            gateway.publish_dated("freezer", START + *time, r#""t":30"#);
            advance_time(arrival_interval).await;
        }
        assert_eq!(gateway.get_sample_times("lab/freezer/t"), times);
        assert_eq!(gateway.get_warnings(), "");
    }
}

#[tokio::test(start_paused = true)]
async fn periodic_upload_and_delayed_mapping_keep_their_times() {
    let mut gateway = TestGateway::start("");
    let mut delayed_gateway = TestGateway::start("gateway.presets.tidemill.delayed = true");
    for hour in 0..3 {
        let [first, second] = [-30, -10].map(|minutes| gateway.clock.now() + minutes * MINUTE);
        gateway.publish(
            "tidemill/in/lab/log",
            &format!(r#"[{{"time":{first},"t":1}},{{"time":{second},"t":2}}]"#),
        );
        delayed_gateway.publish_dated("log", second, r#""t":2"#);
        for gateway in [&gateway, &delayed_gateway] {
            assert_eq!(gateway.get_samples("lab/log/t").last(), Some(&(hour * HOUR - 10 * MINUTE, 2.0)));
        }
        advance_time(HOUR).await;
    }
}

#[tokio::test(start_paused = true)]
async fn factory_set_tasmota_is_stored_at_its_arrival_in_every_zone() {
    for zone in
        ["America/New_York", "UTC", "Europe/Berlin", "Europe/Athens", "Asia/Kolkata", "Pacific/Auckland"]
    {
        let mut gateway = TestGateway::start(&format!("gateway.timezone = '{zone}'"));
        gateway.publish("tele/pump/SENSOR", r#"{"Time":"2027-01-15T09:00:00","A":{"B":1}}"#);
        assert_eq!(gateway.get_sample_times("tasmota/pump/A_B"), [0], "{zone}");
    }
}

#[tokio::test(start_paused = true)]
async fn list_with_unusable_times_is_rejected_with_the_cause() {
    let format_list =
        |times: [&str; 2]| format!(r#"[{{"time":"{}","t":1}},{{"time":"{}","t":2}}]"#, times[0], times[1]);
    let local_list = format_list(["2027-01-15T06:00:00", "2027-01-15T07:00:00"]);
    for (topic, payload, cause) in [
        ("tidemill/in/lab/log", local_list.clone(), "has no time zone"),
        ("tidemill/in/lab/log", format_list(["60", "120"]), "clock is not set"),
        ("tidemill/in/lab/log", format_list(["dawn", "dusk"]), "cannot be parsed"),
        ("tidemill/in/lab/log", format_list(["2027-01-15T10:00Z", "2027-01-15T11:00Z"]), "a minute ahead"),
        ("tidemill/lines/lab", "log t=1 60\nlog t=2 120".to_owned(), "clock is not set"),
    ] {
        let mut gateway = TestGateway::start("");
        gateway.publish(topic, &payload);
        assert_eq!(gateway.get_samples("lab/log/t"), [], "{payload}");
        assert_contains(&gateway.rejection_reasons.concat(), cause);
    }
    let mut gateway = TestGateway::start("gateway.timezone = 'Europe/Berlin'");
    gateway.publish("tidemill/in/lab/log", &local_list);
    assert_eq!(gateway.get_sample_times("lab/log/t"), [-3 * HOUR, -2 * HOUR]);
}

#[tokio::test(start_paused = true)]
async fn lists_of_a_fast_clock_are_shifted_once_its_skew_is_confirmed() {
    let mut gateway = TestGateway::start("");
    for _ in 0..2 {
        advance_time(10 * MINUTE).await;
        let [first, second] = [55, 60].map(|minutes| gateway.clock.now() + minutes * MINUTE);
        gateway.publish(
            "tidemill/in/lab/log",
            &format!(r#"[{{"time":{first},"t":1}},{{"time":{second},"t":2}}]"#),
        );
    }
    assert_eq!(gateway.get_sample_times("lab/log/t"), [15 * MINUTE, 20 * MINUTE]);
}
