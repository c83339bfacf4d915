//! On/off states that arrive late, repeatedly or in any order.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tidemill_core::{
    DAY, DurationMs,
    EventState::{self, Closed, Lost, Open},
    MINUTE, SECOND,
};

use super::fixture::{START, TestGateway, advance_time, assert_contains};

const SERIES: &str = "lab/gate/door";
const HOLD_TIMEOUT: DurationMs = 10 * MINUTE;
const CONFIG: &str = "gateway.presets.tidemill.hold = '10m'";

/// A time relative to [`START`], and whether the door is open.
type State = (DurationMs, bool);

fn publish_list(gateway: &mut TestGateway, states: &[State]) {
    let format_state = |(time, is_on): &State| format!(r#"{{"time":{},"door":{is_on}}}"#, START + *time);
    gateway.publish(
        "tidemill/in/lab/gate",
        &format!("[{}]", Vec::from_iter(states.iter().map(format_state)).join(",")),
    );
}

/// The reference model, for `states` in order of time.
fn compute_expected_events(states: &[State]) -> Vec<(DurationMs, DurationMs, EventState)> {
    let mut events: Vec<(DurationMs, DurationMs, EventState)> = Vec::new();
    for &(time, is_on) in states {
        if let Some((_, end, state @ Open)) = events.last_mut() {
            if time - *end <= HOLD_TIMEOUT {
                (*end, *state) = (time, if is_on { Open } else { Closed });
                continue;
            }
            *state = Lost;
        }
        events.extend(is_on.then_some((time, time, Open)));
    }
    events
}

#[tokio::test(start_paused = true)]
async fn buffered_states_form_an_event_before_the_latest_state() {
    let states = [(0, false), (-10 * MINUTE, true), (-5 * MINUTE, false)];
    for list_length in [1, 3] {
        let mut gateway = TestGateway::start("");
        states.chunks(list_length).for_each(|list| publish_list(&mut gateway, list));
        assert_eq!(gateway.get_events(SERIES), [(-10 * MINUTE, -5 * MINUTE, Closed)]);
    }
}

#[tokio::test(start_paused = true)]
async fn shuffled_and_repeated_states_give_the_same_events_across_restarts() {
    for seed in 0..80 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut time = -DAY;
        let generate_state = |_| {
            let max_spacing = if rng.random_bool(0.5) { 3 * SECOND } else { 15 * MINUTE };
            time += rng.random_range(1..max_spacing);
            (time, rng.random_bool(0.6))
        };
        let states = Vec::from_iter((0..2 + seed % 40).map(generate_state));
        let mut deliveries =
            Vec::from_iter(states.iter().flat_map(|state| vec![*state; rng.random_range(1..3)]));
        deliveries.shuffle(&mut rng);

        let mut gateway = TestGateway::start(CONFIG);
        for list in deliveries.chunks(rng.random_range(1..4)) {
            publish_list(&mut gateway, list);
            if rng.random_bool(0.1) {
                gateway.restart();
            }
        }
        assert_eq!(gateway.get_events(SERIES), compute_expected_events(&states), "seed {seed}");
        assert!(gateway.rejection_reasons.is_empty(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn long_list_is_stored_in_any_order_and_only_older_states_are_rejected() {
    let states = Vec::from_iter((0..2000).map(|index| (index * SECOND - DAY, index % 700 != 699)));
    let mut gateway = TestGateway::start(CONFIG);
    publish_list(&mut gateway, &[(0, false)]);
    publish_list(&mut gateway, &Vec::from_iter(states.iter().rev().copied()));
    gateway.restart();
    let late_state = (1800 * SECOND + 1 - DAY, false);
    publish_list(&mut gateway, &[late_state]);
    assert!(gateway.rejection_reasons.is_empty());

    publish_list(&mut gateway, &[(1 - DAY, false)]);
    assert_contains(&gateway.rejection_reasons.concat(), "older than the oldest state");
    let mut accepted_states = [&states[..], &[late_state, (0, false)]].concat();
    accepted_states.sort_unstable();
    assert_eq!(gateway.get_events(SERIES), compute_expected_events(&accepted_states));
}

#[tokio::test(start_paused = true)]
async fn repeated_undated_states_leave_room_for_a_backlog() {
    let mut gateway = TestGateway::start("");
    for _ in 0..1000 {
        gateway.publish("tidemill/in/lab/gate/door", "closed");
        advance_time(SECOND).await;
    }
    publish_list(&mut gateway, &[(-10 * MINUTE, true), (-5 * MINUTE, false), (500 * SECOND, true)]);
    assert_eq!(gateway.get_events(SERIES), [(-10 * MINUTE, -5 * MINUTE, Closed)]);
    assert_contains(&gateway.rejection_reasons.concat(), "reported the opposite state");
}

#[tokio::test(start_paused = true)]
async fn states_with_one_timestamp_count_in_order_of_arrival() {
    let mut gateway = TestGateway::start("");
    for state in [(0, true), (0, false), (0, true), (SECOND, false), (0, false)] {
        publish_list(&mut gateway, &[state]);
    }
    assert_eq!(gateway.get_events(SERIES), [(0, SECOND, Closed)]);
}

#[tokio::test(start_paused = true)]
async fn buffered_off_state_closes_an_event_that_a_will_had_lost() {
    let mut gateway = TestGateway::start("");
    publish_list(&mut gateway, &[(-10 * MINUTE, true)]);
    gateway.publish("tidemill/in/lab/gate/online", "false");
    assert_eq!(gateway.get_events(SERIES), [(-10 * MINUTE, 0, Lost)]);
    publish_list(&mut gateway, &[(-5 * MINUTE, false)]);
    assert_eq!(gateway.get_events(SERIES), [(-10 * MINUTE, -5 * MINUTE, Closed)]);
}

#[tokio::test(start_paused = true)]
async fn undated_states_keep_their_arrival_times_after_a_future_state() {
    for (is_on, duration) in [(false, 3 * SECOND), (false, 70 * SECOND), (true, 3 * SECOND)] {
        for is_restarted in [false, true] {
            let mut gateway = TestGateway::start("");
            publish_list(&mut gateway, &[(50 * SECOND, is_on)]);
            if is_restarted {
                gateway.restart();
            }
            advance_time(SECOND).await;
            gateway.publish("tidemill/in/lab/gate/door", "open");
            advance_time(duration).await;
            gateway.publish("tidemill/in/lab/gate/door", "closed");
            let expected = [(if is_on { 0 } else { SECOND }, SECOND + duration, Closed)];
            assert_eq!(gateway.get_events(SERIES), expected, "is_on={is_on}, is_restarted={is_restarted}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn undated_samples_keep_their_arrival_times_after_a_future_sample() {
    let mut gateway = TestGateway::start("");
    gateway.publish_dated("probe", START + 50 * SECOND, r#""t":1"#);
    for _ in 0..2 {
        advance_time(SECOND).await;
        gateway.publish("tidemill/in/lab/probe/t", "2");
    }
    assert_eq!(gateway.get_sample_times("lab/probe/t"), [50 * SECOND, SECOND, 2 * SECOND]);
}
