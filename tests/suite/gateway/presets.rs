//! The readings that the built-in presets derive from valid and malformed device messages.

use serde_json::Value;
use tidemill_core::{HOUR, Timestamp};
use tidemill_tests::{ChildProcess, Pipeline, Topology, now, wait_until_ok};

use super::fixture::{format_stored_series, ingest_messages};
use crate::server::assert_contains;

/// Returns the CSV row `<time>,<value>,<hold timeout>` of the last point, which may be in the future.
fn read_last_point(pipeline: &Pipeline, series: &str) -> String {
    let query = [("series", series), ("to", &(now() + HOUR).to_string())];
    let (_, csv) = pipeline.api.request("/api/v1/points", &query).unwrap();
    csv.lines().last().unwrap().to_owned()
}

#[test]
fn common_devices_are_recorded_without_configuration() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let shelly_notification = format!(
        r#"{{"method":"NotifyStatus","params":{{"ts":{}.25,"temperature:0":{{"id":0,"tC":21.1,"tF":70}},"switch:1":{{"id":1,"output":true,"aenergy":{{"total":6.5,"minute_ts":1}}}}}}}}"#,
        now().as_millis() / 1000
    );
    ingest_messages(
        &pipeline,
        &[
            ("tidemill/in/own/a", r#"{"t":nan,"h":41,"p":null,"n":"2,5e1","name":"x","deep":{"on":true}}"#),
            ("tidemill/in/own/a/pm2.5", " +7 "),
            ("tidemill/in/own/a/pm2.5", r#"{"value":8}"#),
            ("tidemill/lines/own", "air,room=north\\ wing temp=20.5,co2=612i,note=\"x\"\nbroken"),
            (
                "zigbee2mqtt/floor2/desk",
                r#"{"temperature":21.4,"contact":true,"update":{"installed_version":5}}"#,
            ),
            ("zigbee2mqtt/floor2/desk/set", r#"{"temperature":99}"#),
            ("zigbee2mqtt/bridge/info", r#"{"version":2}"#),
            ("zigbee2mqtt/floor2/desk", r#"{"contact":false}"#),
            ("zigbee2mqtt/floor2/desk/availability", r#"{"state":"online"}"#),
            ("zigbee2mqtt/bridge/state", "offline"),
            ("tele/lab1/LWT", "Online"),
            (
                "tele/lab1/SENSOR",
                r#"{"Time":"2026-03-10T13:00:00","BME280":{"Temperature":69.6},"ENERGY":{"Power":[1,2]},"TempUnit":"F"}"#,
            ),
            ("stat/lab1/POWER1", "ON"),
            ("stat/lab1/POWER1", "OFF"),
            ("shellies/shellyht-A1/sensor/temperature", "22.25"),
            ("shellies/shellyht-A1/online", "false"),
            ("shellies/shelly1-D4/relay/0", "on"),
            ("shellies/shelly1-D4/relay/0/energy", "90"),
            ("shellies/shelly1-D4/relay/0/command", "off"),
            ("plus/events/rpc", &shelly_notification),
            ("plus/status/temperature:0", r#"{"id":0,"tC":21.1}"#),
            ("other/status/temperature:0", r#"{"id":0,"tC":5}"#),
            ("unknown/online", "true"),
            ("tinkerforge/callback/temperature_bricklet/Ab3/temperature", r#"{"temperature":2137}"#),
            ("tinkerforge/callback/motion_detector_bricklet/Ef5/motion_detected", "{}"),
            ("tinkerforge/callback/motion_detector_bricklet/Ef5/detection_cycle_ended", "{}"),
            ("tinkerforge/callback/multi_touch_bricklet/Gh6/touch_state", r#"{"state":4101}"#),
            (
                "homeassistant/sensor/lab2/air/config",
                r#"{"~":"lab2","stat_t":"~/sensor/air/state","unit_of_meas":"°C","avty_t":"~/status","exp_aft":600}"#,
            ),
            (
                "homeassistant/binary_sensor/lab2/pir/config",
                r#"{"state_topic":"lab2/all","value_template":"{{ value_json['a'].pir | default('') }}"}"#,
            ),
            ("lab2/status", "online"),
            ("lab2/sensor/air/state", "20.7"),
            ("lab2/sensor/air/state", "nan"),
            ("lab2/all", r#"{"a":{"pir":"ON"}}"#),
        ],
    );
    for (pattern, expected) in [
        (
            "own",
            "a/deep_on open\na/h [41.0]\na/n [25.0]\na/online [1.0]\na/pm2.5 [7.0, 8.0]\nair,room=north wing/co2 [612.0]\nair,room=north wing/temp [20.5]\n",
        ),
        (
            "zigbee",
            "floor2_desk/online [1.0, 0.0]\nfloor2_desk/open lost\nfloor2_desk/temperature [21.4]°C gap\n",
        ),
        (
            "tasmota",
            "lab1/BME280_Temperature [69.6]°F\nlab1/ENERGY_Power_0 [1.0]W\nlab1/ENERGY_Power_1 [2.0]W\nlab1/POWER1 closed\nlab1/online [1.0]\n",
        ),
        (
            "shelly/*/temp*",
            "other/temperature_0 [5.0]°C\nplus/temperature_0 [21.1]°C\nshellyht-A1/temperature [22.25]°C\n",
        ),
        ("shelly/*/*_energy", "plus/switch_1_energy [6.5]Wh\nshelly1-D4/relay_0_energy [1.5]Wh\n"),
        ("shelly/*/relay_0", "shelly1-D4/relay_0 open\n"),
        ("shelly/unknown", ""),
        ("tinkerforge/*/temperature", "Ab3/temperature [21.37]°C\n"),
        ("tinkerforge/*/motion", "Ef5/motion closed\n"),
        ("homeassistant", "lab2/air [20.7]°C gap\nlab2/online [1.0]\nlab2/pir open\n"),
    ] {
        assert_eq!(format_stored_series(&pipeline, pattern), expected);
    }
    let touch_series = format_stored_series(&pipeline, "tinkerforge/Gh6");
    assert_eq!(
        Vec::from_iter(touch_series.lines().filter(|line| line.ends_with("open"))),
        ["Gh6/proximity open", "Gh6/touch_0 open", "Gh6/touch_2 open"]
    );
    assert_eq!(pipeline.api.query_json("series?label=room=north%20wing").as_array().unwrap().len(), 2);
    let rejections: Vec<Value> = pipeline.api.get("rejects", &[]).unwrap();
    assert_eq!(rejections.len(), 3, "{rejections:?}");
    let is_nan_rejection =
        |rejection: &Value| rejection["topic"] == "lab2/sensor/air/state" && rejection["payload"] == "nan";
    assert!(rejections.iter().any(is_nan_rejection), "{rejections:?}");
    wait_until_ok(|| {
        pipeline
            .run_command(&["status"])
            .and_then(|status| status.contains("the timestamp has no time zone").ok_or(status))
    });

    // The will of a device marks it as offline.
    let will_flags = ["--will-topic", "tele/lab1/LWT", "--will-payload", "Offline"];
    let mut device = ChildProcess::spawn(
        pipeline.path(),
        "mosquitto_sub",
        &[&["-p", &pipeline.mqtt_port.to_string(), "-t", "tidemill/status/#"], &will_flags[..]].concat(),
    );
    device.wait_for_line("version");
    device.kill();
    assert_eq!(pipeline.api.wait_for_samples("tasmota/lab1/online", 2).value, [1.0, 0.0]);
}

#[test]
fn type_mismatch_clock_skew_and_ambiguous_topic_lose_no_reading_or_gap() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let future_reading = format!(r#"{{"Time":{},"Level":1}}"#, now() + 30_000);
    ingest_messages(
        &pipeline,
        &[
            ("tidemill/in/own/a/x", "1"),
            ("tidemill/in/own/a/x", "on"),
            ("tidemill/in/own/a/x", "0"),
            ("tele/fast/SENSOR", &future_reading),
            ("tele/fast/LWT", "Offline"),
            (
                "homeassistant/sensor/n1/t/config",
                r#"{"stat_t":"n1/t","avty_t":"n1/online","pl_avail":"true","pl_not_avail":"false"}"#,
            ),
            ("n1/t", "5"),
            ("n1/online", "false"),
        ],
    );
    assert_eq!(format_stored_series(&pipeline, "own/a"), "a/x [1.0, 0.0]\n");
    assert_eq!(format_stored_series(&pipeline, "homeassistant/n1/t"), "n1/t [5.0] gap\n");
    assert_eq!(read_last_point(&pipeline, "tasmota/fast/Level").split(',').nth(1), Some(""));
}

#[test]
fn invalid_values_and_topics_are_rejected_without_corrupting_device_state() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let oversize_unit_payload = format!(r#"{{"value":1,"unit":"{}"}}"#, "x".repeat(500_000));
    ingest_messages(
        &pipeline,
        &[
            ("tidemill/in/own/a/door", "on"),
            ("tidemill/in/own/a/door", "2"),
            ("tidemill/in/own/a/door", "off"),
            ("tidemill/in/own/b", r#"[{"t":1},null,{"t":2}]"#),
            ("tidemill/in/own/b/online", "false"),
            ("tidemill/in/own/will", &format!(r#"{{"time":{},"online":true,"t":20}}"#, now())),
            ("tidemill/in/own/will", &format!(r#"{{"time":{},"online":false}}"#, now() - HOUR)),
            ("tidemill/in/own/c/t", &oversize_unit_payload),
            ("tidemill/in/own", "1"),
            ("tidemill/in/own/d/e/f", "1"),
            ("tidemill/lines/own", "air,a*b=c t=1"),
            ("shellies/two/relay/power", "35.2"),
            ("tinkerforge/callback/barometer_v2_bricklet/B/air_pressure", r#"{"air_pressure":1013250}"#),
            ("tinkerforge/callback/air_quality_bricklet/Q/all_values", r#"{"air_pressure":101325}"#),
            ("homeassistant/sensor/n/t/config", r#"{"stat_t":"n/t","unit_of_meas":"W"}"#),
            ("n/t", "5"),
            ("n/t", "None"),
        ],
    );
    for (pattern, expected) in [
        ("own/a/door", "a/door closed\n"),
        ("own/b", "b/online [0.0]\nb/t [1.0, 2.0] gap\n"),
        ("own/will", "will/online [1.0, 0.0]\nwill/t [20.0] gap\n"),
        ("shelly", "two/relay_power [35.2]W\n"),
        ("tinkerforge", "B/air_pressure [1013.25]hPa\nQ/air_pressure [1013.25]hPa\n"),
        ("homeassistant", "n/t [5.0]W gap\n"),
    ] {
        assert_eq!(format_stored_series(&pipeline, pattern), expected);
    }
    let rejections = pipeline.api.query_json("rejects").to_string();
    for expected in ["other than 1 and 0", "unit is longer", "in/own\"", "in/own/d/e/f", "labels are ignored"]
    {
        assert_contains(&rejections, expected);
    }
}

#[test]
fn bridge_restart_does_not_extend_the_online_hold_timeout_of_a_sensor() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let sensor_message = ("zigbee2mqtt/hall", r#"{"occupancy":false}"#);
    ingest_messages(&pipeline, &[sensor_message, ("zigbee2mqtt/bridge/state", "offline"), sensor_message]);
    assert!(read_last_point(&pipeline, "zigbee/hall/online").ends_with(&format!(",1.0,{}", 26 * HOUR)));
}

#[test]
fn availability_follows_arrival_order_regardless_of_message_timestamps() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let connected_at = now() - HOUR;
    let format_payload = |time: Timestamp, fields: &str| format!(r#"{{"time":{time},{fields}}}"#);
    // A device registers its will when it connects, so the will has that timestamp.
    let will = format_payload(connected_at, r#""online":false"#);
    ingest_messages(
        &pipeline,
        &[
            ("tidemill/in/own/failed", &format_payload(connected_at, r#""online":true,"door":"open""#)),
            ("tidemill/in/own/failed", &will),
            ("tidemill/in/own/restarted/online", "false"),
            ("tidemill/in/own/restarted", &format_payload(connected_at, r#""online":true"#)),
            ("tidemill/in/own/reporting/online", "false"),
            ("tidemill/in/own/reporting", &format_payload(now() - 1000, r#""door":"closed""#)),
            ("tidemill/in/own/idle/online", "true"),
            ("tidemill/in/own/idle/door", "closed"),
            ("homeassistant/binary_sensor/n/door/config", r#"{"stat_t":"n/door","avty_t":"n/up"}"#),
            ("n/door", "ON"),
            ("n/door", "unavailable"),
            ("n/door", "ON"),
            ("n/door", "OFF"),
            ("n/up", "offline"),
            ("n/door", "None"),
        ],
    );
    let door_events = pipeline.api.get_events("own/failed/door").unwrap();
    assert_eq!(door_events.state, ["lost"]);
    assert!(door_events.end[0] - door_events.start[0] >= HOUR, "{door_events:?}");
    assert_eq!(
        format_stored_series(&pipeline, "own/re*/online"),
        "reporting/online [0.0, 1.0]\nrestarted/online [0.0, 1.0]\n"
    );
    assert_eq!(format_stored_series(&pipeline, "homeassistant"), "n/door lost closed\nn/online [1.0, 0.0]\n");
    assert!(read_last_point(&pipeline, "own/idle/online").ends_with(&format!(",1.0,{}", 24 * HOUR)));
}
