//! Timestamps and event states in the embedded gateway, with a fake system clock.

use std::{thread, time::Duration};

use rustix::process::Signal;
use serde_json::{Value, json};
use tidemill_core::{HOUR, MINUTE, Timestamp};
use tidemill_tests::{
    ChildProcess, FakeSystemClock, Pipeline, Topology, now, parse_time,
    raw::{QOS_0, RawClient},
    wait_until, wait_until_ok,
};

use super::fixture::{ingest_messages, publish_messages};
use crate::server::{format_mqtt_flag, restart_and_wait_for_output, write_config};

const MAPPINGS: &str = r#"
[gateway]
timezone = "Europe/Berlin"
series_per_device = 5

[[mapping]]
topic = "z/{device}/availability"
site = "z"
availability = {}

[[mapping]]
topic = "z/{device}"
site = "z"

[[mapping]]
topic = "probe/{floor}/{device}"
site = "lab"
labels = { floor = "{floor}" }
fields = [{ metric = "t", unit = "°C", valid = [-30, 60] }]
"#;

/// A pipeline whose broker, and therefore its embedded gateway, reads a fake system clock.
struct FakeClockPipeline {
    broker: ChildProcess,
    clock: FakeSystemClock,
    pipeline: Pipeline,
}

impl FakeClockPipeline {
    fn start(config_toml: &str) -> FakeClockPipeline {
        let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
        let clock = FakeSystemClock::new(pipeline.path(), parse_time("2026-03-10T08:00:00Z"));
        let config_flag = write_config(pipeline.path(), config_toml);
        let broker = clock.spawn_tidemill(&["broker", &config_flag, &format_mqtt_flag(pipeline.mqtt_port)]);
        broker.wait_for_line("listening");
        pipeline.add_writers(1);
        FakeClockPipeline { broker, clock, pipeline }
    }

    fn publish_at(&mut self, time: &str, messages: &[(&str, &str)]) {
        self.clock.set(parse_time(time));
        publish_messages(self.pipeline.mqtt_port, messages);
    }

    fn kill_broker(&mut self) {
        self.broker.stop(Signal::KILL);
    }

    fn restart_broker(&mut self) {
        restart_and_wait_for_output(&mut self.broker, "listening");
    }
}

/// The fake clock keeps running after it is set, so an arrival time is slightly later than `expected`.
#[track_caller]
fn assert_shortly_after(time: Timestamp, expected: &str) {
    let delay = time - parse_time(expected);
    assert!((0..3000).contains(&delay), "{time} is {delay} ms after {expected}");
}

#[test]
fn timestamps_and_event_states_are_correct_across_restarts() {
    let mut fixture = FakeClockPipeline::start(MAPPINGS);
    let cached_reading = [("zigbee2mqtt/cached", r#"{"temperature":19,"last_seen":"2026-03-10T08:00:00Z"}"#)];
    fixture.publish_at("2026-03-10T08:00:00Z", &cached_reading);
    for (second, contact) in [("00", "true"), ("10", "false"), ("15", "false"), ("40", "true")] {
        let payload = format!(r#"{{"contact":{contact}}}"#);
        fixture.publish_at(&format!("2026-03-10T09:00:{second}Z"), &[("zigbee2mqtt/door", &payload)]);
    }
    let unset_clock_reading = [("tele/unset/SENSOR", r#"{"Time":"1970-01-01T00:07:10","A":{"B":1}}"#)];
    fixture.publish_at("2026-03-10T09:30:00Z", &unset_clock_reading);

    // Readings without timestamps must keep their arrival times while no writer is running.
    fixture.pipeline.writers.clear();
    for (minute, value) in [("00", "20"), ("10", "21"), ("20", "22")] {
        fixture.publish_at(&format!("2026-03-10T10:{minute}:00Z"), &[("tidemill/in/own/undated/t", value)]);
    }
    fixture.publish_at("2026-03-10T15:00:00Z", &cached_reading);

    // This event spans both midnight and a crash.
    fixture.publish_at("2026-03-10T23:58:00Z", &[("tidemill/in/own/lamp/lit", "on")]);
    fixture.clock.set(parse_time("2026-03-10T23:59:00Z"));
    fixture.kill_broker();
    fixture.restart_broker();
    fixture.pipeline.add_writers(1);
    fixture.publish_at("2026-03-11T00:03:00Z", &[("tidemill/in/own/lamp/lit", "off")]);

    // Local times in summer, and in the hour that occurs twice when daylight saving time ends.
    for (arrival_time, local_time) in [
        ("2026-07-01T12:00:09Z", "2026-07-01T14:00:00"),
        ("2026-10-25T00:30:01Z", "2026-10-25T02:30:00"),
        ("2026-10-25T01:30:01Z", "2026-10-25T02:30:00"),
    ] {
        let payload = format!(r#"{{"Time":"{local_time}","A":{{"B":1}}}}"#);
        fixture.publish_at(arrival_time, &[("tele/zoned/SENSOR", &payload)]);
    }
    let probe_messages = ["4.0", "85", "4.2", "-127"].map(|value| ("probe/3/fridge", value));
    let series_limit_messages =
        [("z/wide", r#"{"a":1,"b":1,"c":1,"d":1,"e":1,"f":1,"g":1}"#), ("z/wide", r#"{"a":2,"h":1}"#)];
    let desk_messages = [("z/desk", r#"{"t":20}"#), ("z/desk/availability", "online")];
    ingest_messages(
        &fixture.pipeline,
        &[&probe_messages[..], &series_limit_messages, &desk_messages].concat(),
    );

    let api = &fixture.pipeline.api;
    wait_until("the backlog is stored", || {
        api.query_json("status")["sources"][0]["gauges"]["backlog_batches"] == 0
    });
    assert_eq!(
        api.wait_for_samples("tasmota/zoned/A_B", 3).time,
        ["2026-07-01T12:00Z", "2026-10-25T00:30Z", "2026-10-25T01:30Z"].map(parse_time)
    );
    assert_shortly_after(api.wait_for_samples("tasmota/unset/A_B", 1).time[0], "2026-03-10T09:30:00Z");
    let undated_samples = api.wait_for_samples("own/undated/t", 3);
    assert_eq!(undated_samples.value, [20.0, 21.0, 22.0]);
    assert_shortly_after(undated_samples.time[0], "2026-03-10T10:00Z");
    assert_shortly_after(undated_samples.time[2], "2026-03-10T10:20Z");
    assert_eq!(api.get_samples("zigbee/cached/temperature").unwrap().time, [parse_time("2026-03-10T08:00Z")]);
    for (series, expected_start, expected_end) in [
        ("zigbee/door/open", "2026-03-10T09:00:10Z", "2026-03-10T09:00:40Z"),
        ("own/lamp/lit", "2026-03-10T23:58Z", "2026-03-11T00:03Z"),
    ] {
        let events = api.get_events(series).unwrap();
        assert_eq!(events.state, ["closed"], "{series}");
        assert_shortly_after(events.start[0], expected_start);
        assert_shortly_after(events.end[0], expected_end);
    }
    assert_eq!(api.query_json("series?label=floor=3")[0]["name"], "lab/fridge/t");
    for (series, expected_values) in [
        ("lab/fridge/t", &[4.0, 4.2][..]),
        ("z/desk/t", &[20.0]),
        ("z/desk/online", &[1.0]),
        ("z/wide/a", &[1.0, 2.0]),
    ] {
        assert_eq!(api.get_samples(series).unwrap().value, expected_values, "{series}");
    }
    let rejections: Vec<Value> = api.get("rejects", &[]).unwrap();
    let mut rejection_counts: Vec<_> =
        rejections.iter().map(|rejection| json!([rejection["series"], rejection["count"]])).collect();
    rejection_counts.sort_by_key(Value::to_string);
    assert_eq!(json!(rejection_counts), json!([["lab/fridge/t", 1], ["lab/fridge/t", 1], ["z/wide", 3]]));
}

#[test]
fn off_delay_closes_an_event_after_its_last_on_message_across_restarts() {
    let mut fixture = FakeClockPipeline::start("");
    let discovery_messages = [
        ("homeassistant/binary_sensor/hall/pir/config", r#"{"stat_t":"hall/pir","off_dly":300}"#),
        ("homeassistant/binary_sensor/hall/bell/config", r#"{"stat_t":"hall/bell","off_delay":1}"#),
    ];
    let motion_on = [("hall/pir", "ON")];
    fixture.publish_at("2026-03-10T08:00Z", &discovery_messages);
    fixture.publish_at("2026-03-10T09:00Z", &motion_on);
    fixture.publish_at("2026-03-10T09:02Z", &motion_on);
    fixture.kill_broker();
    fixture.restart_broker();
    fixture.publish_at("2026-03-10T09:03Z", &discovery_messages);
    fixture.publish_at("2026-03-10T10:00Z", &motion_on);
    fixture.publish_at("2026-03-10T10:01Z", &[("hall/pir", "OFF")]);
    // The delay of this event expires while the broker is down.
    fixture.publish_at("2026-03-10T11:00Z", &motion_on);
    fixture.kill_broker();
    fixture.clock.set(parse_time("2026-03-10T12:00Z"));
    fixture.restart_broker();
    fixture.publish_at("2026-03-10T12:00Z", &[("hall/bell", "ON")]);

    // A timer closes the bell's event, without any further message.
    let api = &fixture.pipeline.api;
    let bell_events = wait_until_ok(|| {
        let events = api.get_events("homeassistant/hall/bell")?;
        if events.state == ["closed"] { Ok(events) } else { Err(format!("{events:?}")) }
    });
    assert_eq!(bell_events.end[0] - bell_events.start[0], 1000);
    wait_until_ok(|| {
        let events = api.get_events("homeassistant/hall/pir")?;
        let rounded_minutes =
            events.start.iter().zip(&events.end).map(|(start, end)| (*end - *start + MINUTE / 2) / MINUTE);
        (events.state == ["closed", "closed", "lost"] && rounded_minutes.eq([7, 1, 0]))
            .ok_or_else(|| format!("{events:?}"))
    });
}

#[test]
fn values_hold_through_a_short_outage_but_not_through_a_long_one() {
    let mut fixture = FakeClockPipeline::start("");
    fixture.publish_at("2026-03-10T08:00Z", &[("zigbee2mqtt/fridge", r#"{"temperature":4,"contact":true}"#)]);
    for signal in [Signal::TERM, Signal::KILL] {
        fixture.broker.stop(signal);
        fixture.restart_broker();
    }
    fixture.publish_at("2026-03-10T08:20Z", &[("tidemill/in/own/clock/t", "1")]);
    fixture.broker.stop(Signal::TERM);
    fixture.clock.set(parse_time("2026-03-10T08:22Z"));
    fixture.restart_broker();
    ingest_messages(&fixture.pipeline, &[]);

    for series in ["zigbee/fridge/temperature", "zigbee/fridge/online"] {
        let gap_start = wait_until_ok(|| {
            let gaps = fixture.pipeline.api.get_samples(series)?.gaps;
            let start = Timestamp::from_millis(gaps[0]["start"].as_i64().ok_or("no gap")?);
            if start < parse_time("2026-03-10T08:22Z") { Ok(start) } else { Err(format!("{gaps:?}")) }
        });
        assert!(gap_start >= parse_time("2026-03-10T08:20Z"), "{series} has a gap from {gap_start}");
    }
}

#[test]
fn report_is_unknown_for_a_dead_device_but_not_for_a_silent_one_that_is_alive() {
    let mut fixture = FakeClockPipeline::start("");
    let temperature = r#"{"temperature":-18}"#;
    for minute in ["00", "10", "20"] {
        let messages = ["dead", "constant", "available"].map(|device| format!("zigbee2mqtt/{device}"));
        let messages = messages.each_ref().map(|topic| (topic.as_str(), temperature));
        fixture.publish_at(&format!("2026-03-10T08:{minute}Z"), &messages);
    }
    let signs_of_life =
        [("zigbee2mqtt/constant", temperature), ("zigbee2mqtt/available/availability", "online")];
    fixture.publish_at("2026-03-11T09:20Z", &signs_of_life);
    ingest_messages(&fixture.pipeline, &[]);

    let query = "report?match=zigbee&above=-15&from=2026-03-10T09:20:00Z&to=2026-03-11T09:20:00Z";
    let report = fixture.pipeline.api.query_json(query);
    let to_row = |series: &Value| json!([series["series"], series["verdict"], series["coverage"]]);
    assert_eq!(
        json!(Vec::from_iter(report["series"].as_array().unwrap().iter().map(to_row))),
        json!([
            ["zigbee/dead/temperature", "unknown", 0.0],
            ["zigbee/available/temperature", "within", 1.0],
            ["zigbee/constant/temperature", "within", 1.0],
        ])
    );
}

#[test]
fn broker_serves_no_client_after_a_boot_until_the_clock_is_synchronized() {
    /// A blocked client produces no event to wait for, so the test observes it for this long.
    const OBSERVATION_TIME: Duration = Duration::from_secs(1);
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    let mqtt_port = pipeline.mqtt_port;
    let mut clock = FakeSystemClock::new(pipeline.path(), now() - 5 * HOUR);
    let broker = clock.spawn_tidemill_after_boot(&["broker", &format_mqtt_flag(mqtt_port)]);
    broker.wait_for_line("waiting for the time server");
    broker.wait_for_line("listening");
    let connected_at = now();
    let device_thread = thread::spawn(move || {
        let mut device = RawClient::connect(mqtt_port);
        device.publish(QOS_0, "tidemill/in/a/b/t", "1");
        device.wait_until_routed();
    });
    thread::sleep(OBSERVATION_TIME);
    assert!(!device_thread.is_finished(), "the broker served a client before the clock was synchronized");
    clock.synchronize();
    device_thread.join().unwrap();
    pipeline.add_writers(1);
    let sample_time = pipeline.api.wait_for_samples("a/b/t", 1).time[0];
    let expected_range = connected_at..=now();
    assert!(expected_range.contains(&sample_time), "{sample_time} is not in {expected_range:?}");
}
