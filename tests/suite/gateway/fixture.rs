//! Publishes device messages, and reads the series that the gateway derives from them.

use serde_json::Value;
use tidemill_tests::{MqttClient, Pipeline, wait_until};

/// Publishes each topic and payload in order, and waits for the broker's acknowledgements.
#[track_caller]
pub fn publish_messages(mqtt_port: u16, messages: &[(&str, &str)]) {
    let client = MqttClient::connect(mqtt_port);
    for (topic, payload) in messages {
        assert!(client.publish(topic, *payload), "no PUBACK for {topic}");
    }
}

/// Publishes the messages, followed by a marker with a sample and an event. Waits until the marker is stored.
#[track_caller]
pub fn ingest_messages(pipeline: &Pipeline, messages: &[(&str, &str)]) {
    let marker_device = format!("marker/m{}", rand::random::<u32>());
    let marker_topic = format!("tidemill/in/{marker_device}");
    let marker = (marker_topic.as_str(), r#"{"stream":1,"event":true}"#);
    publish_messages(pipeline.mqtt_port, &[messages, &[marker]].concat());
    // The catalog lists a series before its readings are in the journal, so a listing is insufficient.
    wait_until("the marker's readings are stored", || {
        let samples = pipeline.api.get_samples(&format!("{marker_device}/stream"));
        let events = pipeline.api.get_events(&format!("{marker_device}/event"));
        samples.is_ok_and(|samples| !samples.time.is_empty())
            && events.is_ok_and(|events| !events.start.is_empty())
    });
}

/// Returns one line for each series that matches `pattern`: `<device>/<metric>`, followed by the states of its
/// events, or by its values, its unit and `gap` if it has one.
pub fn format_stored_series(pipeline: &Pipeline, pattern: &str) -> String {
    let format_line = |series: &Value| {
        let name = series["name"].as_str().unwrap();
        let unit = series["unit"].as_str().unwrap();
        let readings = match pipeline.api.get_samples(name) {
            Ok(samples) => {
                format!("{:?}{unit}{}", samples.value, if samples.gaps.is_empty() { "" } else { " gap" })
            }
            Err(_) => pipeline.api.get_events(name).unwrap().state.join(" "),
        };
        let (_site, device_and_metric) = name.split_once('/').unwrap();
        format!("{device_and_metric} {readings}\n")
    };
    let series_list = pipeline.api.query_json(&format!("series?match={pattern}"));
    series_list.as_array().unwrap().iter().map(format_line).collect()
}
