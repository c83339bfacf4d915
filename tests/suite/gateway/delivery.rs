//! The gateway records each acknowledged message exactly once.

use std::{fs, thread};

use rustix::process::Signal;
use tidemill_core::HOUR;
use tidemill_tests::{
    ApiClient, ChildProcess, MqttClient, Pipeline, Topology, allocate_port, now, start_mosquitto, wait_until,
};

use super::fixture::{format_stored_series, ingest_messages};
use crate::server::{format_broker_flag, format_http_flag, restart_and_wait_for_output, write_config};

fn start_pipeline_with_mosquitto() -> Pipeline {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, false);
    pipeline.broker = Some(start_mosquitto(pipeline.path(), pipeline.mqtt_port));
    pipeline.add_writers(1);
    pipeline
}

/// Starts `tidemill gateway` with its own data directory `name`, and waits until it is ready.
fn start_standalone_gateway(pipeline: &Pipeline, name: &str, config_toml: &str) -> ChildProcess {
    let http = ApiClient::new(allocate_port());
    let directory = pipeline.path().join(name);
    fs::create_dir(&directory).unwrap();
    let config_flag = write_config(&directory, config_toml);
    let arguments =
        ["gateway", &config_flag, &format_broker_flag(pipeline.mqtt_port), &format_http_flag(http.port)];
    let gateway = ChildProcess::spawn_tidemill(&directory, &arguments);
    http.wait_until_ready();
    gateway
}

/// Maps the topics `<site>/<device>/<metric>` to the series of the same name.
fn format_site_mapping(site: &str) -> String {
    format!("[[mapping]]\ntopic = '{site}/{{device}}/{{metric}}'\nsite = '{site}'")
}

#[test]
fn acknowledged_messages_survive_a_crash_of_the_embedded_gateway() {
    let mut pipeline = Pipeline::start(Topology::Embedded, 1);
    let mqtt_port = pipeline.mqtt_port;
    let first_time = now() - HOUR;
    // Returns the number of acknowledged messages.
    let publish_until_disconnected = |first_index: usize| {
        let client = MqttClient::connect(mqtt_port);
        (first_index..first_index + 100_000)
            .map(|index| format!(r#"{{"time":{},"t":{index}}}"#, first_time + index as i64))
            .take_while(|payload| client.publish("tidemill/in/a/b", payload.as_str()))
            .count()
    };
    let mut acknowledged_count = 0;
    for _ in 0..3 {
        acknowledged_count += thread::scope(|scope| {
            let publisher = scope.spawn(|| publish_until_disconnected(acknowledged_count));
            pipeline.api.wait_for_samples("a/b/t", acknowledged_count + 20);
            pipeline.broker().stop(Signal::KILL);
            publisher.join().unwrap()
        });
        restart_and_wait_for_output(pipeline.broker(), "listening");
    }
    let stored_times = pipeline.api.wait_for_samples("a/b/t", acknowledged_count).time;
    let expected_times = Vec::from_iter((0..acknowledged_count as i64).map(|index| first_time + index));
    assert_eq!(stored_times[..acknowledged_count], expected_times);
}

#[test]
fn standalone_gateway_records_exactly_once_across_crashes_and_a_failover() {
    let pipeline = start_pipeline_with_mosquitto();
    let client = MqttClient::connect(pipeline.mqtt_port);
    client.publish_retained("a/old/t", "5");
    client.publish_retained("a/old/online", "false");
    client.publish_retained("homeassistant/sensor/lab/air/config", r#"{"stat_t":"lab/air"}"#);
    let mut primary = start_standalone_gateway(&pipeline, "primary", &format_site_mapping("a"));
    client.publish_retained("a/live/t", "21.5");
    wait_until("the discovered topic is recorded", || {
        client.publish("lab/air", "1") && pipeline.api.get_samples("homeassistant/lab/air").is_ok()
    });

    // These values have no timestamps, so an undetected redelivery after a crash would be stored twice.
    for value in 0..600 {
        client.publish("a/busy/t", value.to_string());
        if value % 200 == 100 {
            pipeline.api.wait_for_samples("a/busy/t", value - 90);
            for increment in 1..30 {
                assert!(client.publish("a/burst/t", (value + increment).to_string()));
            }
            primary.stop(Signal::KILL);
            primary.start();
        }
    }
    assert_eq!(pipeline.api.wait_for_samples("a/busy/t", 600).value, Vec::from_iter((0..600).map(f64::from)));
    assert_eq!(pipeline.api.get_samples("a/burst/t").unwrap().value.len(), 3 * 29);
    assert_eq!(format_stored_series(&pipeline, "a/live"), "live/t [21.5]\n");
    // Of the messages that were retained before the subscription, only the availability is recorded.
    assert_eq!(format_stored_series(&pipeline, "a/old/t"), "");
    assert_eq!(pipeline.api.wait_for_samples("a/old/online", 1).value, [0.0]);

    // The standby has no mapping for the site `a`, so that site's series end at the failover.
    let standby = start_standalone_gateway(&pipeline, "standby", &format_site_mapping("b"));
    standby.wait_for_line("standing by");
    ingest_messages(&pipeline, &[("a/failover/t", "1")]);
    assert!(primary.stop(Signal::TERM).success());
    wait_until("the standby is active", || {
        client.publish("b/x/t", "1") && pipeline.api.get_samples("b/x/t").is_ok()
    });
    ingest_messages(&pipeline, &[("a/failover/t", "2")]);
    assert_eq!(format_stored_series(&pipeline, "a/failover"), "failover/t [1.0]\n");
}

#[test]
fn standalone_gateway_is_a_standby_for_the_embedded_gateway() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let standby = start_standalone_gateway(&pipeline, "standby", "");
    standby.wait_for_line("standing by");
    ingest_messages(&pipeline, &[("tidemill/in/a/b/t", "1")]);
    assert_eq!(format_stored_series(&pipeline, "a"), "b/t [1.0]\n");
}

#[test]
fn standalone_gateway_subscribes_to_a_discovered_non_ascii_topic() {
    let pipeline = start_pipeline_with_mosquitto();
    let _gateway = start_standalone_gateway(&pipeline, "primary", "");
    let client = MqttClient::connect(pipeline.mqtt_port);
    assert!(client.publish("homeassistant/sensor/a/t/config", r#"{"stat_t":"厨房/t"}"#));
    wait_until("the discovered topic is recorded", || {
        client.publish("厨房/t", "1") && pipeline.api.get_samples("homeassistant/a/t").is_ok()
    });
}
