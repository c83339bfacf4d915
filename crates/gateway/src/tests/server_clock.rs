//! Jumps of the gateway's own clock.

use tidemill_core::{
    DAY, DurationMs,
    EventState::{Closed, Lost},
    HOUR, SECOND,
};

use super::fixture::{START, TestGateway, advance_time, assert_contains};

const YEAR: DurationMs = 365 * DAY;
const JUMPS: [DurationMs; 4] = [YEAR, HOUR, -HOUR, -YEAR];

/// Publishes each undated state with a sample, one a second.
async fn publish_states(gateway: &mut TestGateway, states: &[&str]) {
    for state in states {
        gateway.publish("tidemill/in/lab/gate", &format!(r#"{{"door":"{state}","t":1}}"#));
        advance_time(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn states_during_a_reverted_jump_move_to_their_true_times() {
    for jump in JUMPS {
        let mut gateway = TestGateway::start("");
        publish_states(&mut gateway, &["open"]).await;
        gateway.clock.step(jump);
        publish_states(&mut gateway, &["closed", "open"]).await;
        gateway.clock.step(-jump);
        publish_states(&mut gateway, &["closed", "open", "closed"]).await;
        let expected = [0, 2, 4].map(|second| (second * SECOND, (second + 1) * SECOND, Closed));
        assert_eq!(gateway.get_events("lab/gate/door"), expected, "{jump}");
        assert!(gateway.rejection_reasons.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn states_and_samples_resume_if_the_clock_is_right_after_a_restart() {
    for jump in JUMPS {
        let mut gateway = TestGateway::start("");
        publish_states(&mut gateway, &["open"]).await;
        gateway.clock.step(jump);
        publish_states(&mut gateway, &["closed"]).await;
        gateway.clock.step(-jump);
        gateway.restart();
        publish_states(&mut gateway, &["open", "closed"]).await;
        let events = gateway.get_events("lab/gate/door");
        assert_eq!(events.last(), Some(&(2 * SECOND, 3 * SECOND, Closed)), "{jump}");
        assert!(gateway.get_sample_times("lab/gate/t").ends_with(&[2 * SECOND, 3 * SECOND]));
        assert!(
            gateway.get_sample_times("lab/gate/online").iter().any(|time| (0..=2 * SECOND).contains(time))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn states_resume_with_a_format_1_state_from_the_future() {
    let future = START + YEAR;
    let json = format!(
        r#"{{"streams":{{}},"switches":{{"door":{{"seen":{future},
        "open":{{"start":{future},"end":{future},"state":"open","hold":86400000}}}}}},"labels":{{}},
        "online":[{future},true],"online_hold":86400000,"has_primary":true,"day":21198}}"#
    );
    let mut gateway = TestGateway::start("");
    gateway.state.insert("device:lab/gate".to_owned(), json.into_bytes());
    gateway.restart();
    publish_states(&mut gateway, &["open", "closed"]).await;
    assert_eq!(gateway.get_events("lab/gate/door"), [(0, SECOND, Closed), (YEAR, YEAR, Lost)]);
    assert_eq!(gateway.get_samples("lab/gate/online"), [(0, 1.0)]);
}

#[tokio::test(start_paused = true)]
async fn undated_samples_get_distinct_milliseconds_after_a_jump() {
    for jump in [YEAR, 90 * SECOND, 60 * SECOND, 59_998, 30 * SECOND] {
        let mut gateway = TestGateway::start("");
        gateway.clock.step(jump);
        gateway.publish("tidemill/in/lab/probe/t", "0");
        gateway.clock.step(-jump);
        (0..5).for_each(|_| gateway.publish("tidemill/in/lab/probe/t", "1"));
        let mut times = gateway.get_sample_times("lab/probe/t");
        assert!(times[1..].iter().all(|time| *time <= 60 * SECOND), "{times:?}");
        times.sort_unstable();
        assert!(times.is_sorted_by(|left, right| left < right), "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn device_with_a_right_clock_keeps_its_times_during_a_jump() {
    for (jump, is_restarted) in JUMPS.into_iter().flat_map(|jump| [(jump, false), (jump, true)]) {
        let mut gateway = TestGateway::start("");
        gateway.commit_messages(&[]);
        gateway.clock.step(jump);
        if is_restarted {
            gateway.restart();
        }
        let times = Vec::from_iter((0..10).map(|second| second * SECOND));
        for time in &times {
            let state = if *time < 9 * SECOND { "open" } else { "closed" };
            gateway.publish_dated("gate", START + *time, &format!(r#""t":1,"door":"{state}""#));
            advance_time(SECOND).await;
        }
        assert_eq!(gateway.get_sample_times("lab/gate/t"), times, "{jump}");
        assert_eq!(gateway.get_events("lab/gate/door"), [(0, 9 * SECOND, Closed)], "{jump}");
    }
}

#[tokio::test(start_paused = true)]
async fn jump_evicts_no_device() {
    let mut gateway = TestGateway::start("");
    publish_states(&mut gateway, &["open"]).await;
    gateway.clock.step(10 * YEAR);
    gateway.restart();
    gateway.restart();
    gateway.clock.step(-10 * YEAR);
    gateway.restart();
    publish_states(&mut gateway, &["closed"]).await;
    assert_eq!(gateway.get_events("lab/gate/door"), [(0, SECOND, Closed)]);
}

#[tokio::test(start_paused = true)]
async fn undecodable_device_state_is_reported() {
    let mut gateway = TestGateway::start("");
    gateway.state.insert("device:lab/gate".to_owned(), b"{\"stre".to_vec());
    gateway.restart();
    assert_contains(&gateway.get_warnings(), "their open events will be lost: lab/gate");
}
