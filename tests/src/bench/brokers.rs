//! The message rate of Tidemill's broker and of Mosquitto at QoS 1.

use std::{path::Path, time::Instant};

use bytes::Bytes;
use rumqttc::Packet;

use super::{context::BenchmarkContext, publisher::Publisher};
use crate::{Pipeline, Topology, allocate_port, mqtt::start_mosquitto_with_settings, wait_until};

const PLAIN_LABEL: &str = "Broker alone, 64 B";
const JSON_LABEL: &str = "JSON, on disk or merely forwarded";
const UNIT: &str = "messages/s";

/// Less than the 1,000 messages that Mosquitto queues for a subscriber.
const WINDOW_SIZE: usize = 900;
const DEVICE_COUNT: usize = 1000;

pub fn measure_brokers(context: &mut BenchmarkContext) {
    let messages_per_device = if context.is_tiny { 2 } else { 200 };
    let results = &mut context.results;
    let pipeline = Pipeline::start(Topology::Standalone, 1);

    let plain_load = MessageLoad::new("plain", &[b'x'; 64], messages_per_device);
    results.record(
        PLAIN_LABEL,
        UNIT,
        "Tidemill",
        plain_load.measure_rate(pipeline.mqtt_port, Some("plain/#")),
    );
    results.record(
        PLAIN_LABEL,
        UNIT,
        "Mosquitto",
        plain_load.measure_mosquitto_rate(pipeline.path(), "plain/#"),
    );

    // Tidemill sends the PUBACK of a device message after the gateway has persisted it.
    let json_load = MessageLoad::new("tidemill/in/json", br#"{"temperature":21.5}"#, messages_per_device);
    results.record(JSON_LABEL, UNIT, "Tidemill", json_load.measure_rate(pipeline.mqtt_port, None));
    wait_until("every sample of json/d7/temperature is stored", || {
        pipeline
            .api
            .get_samples("json/d7/temperature")
            .is_ok_and(|samples| samples.time.len() == messages_per_device)
    });
    results.record(
        JSON_LABEL,
        UNIT,
        "Mosquitto",
        json_load.measure_mosquitto_rate(pipeline.path(), "tidemill/#"),
    );
}

/// The same payload, published to the topic of each device in round-robin order.
struct MessageLoad {
    /// The topic and the payload of each device.
    device_messages: Vec<(String, Bytes)>,
    message_count: usize,
}

impl MessageLoad {
    fn new(topic_prefix: &str, payload: &'static [u8], messages_per_device: usize) -> MessageLoad {
        let device_messages = (0..DEVICE_COUNT)
            .map(|device_index| (format!("{topic_prefix}/d{device_index}"), Bytes::from_static(payload)))
            .collect();
        MessageLoad { device_messages, message_count: messages_per_device * DEVICE_COUNT }
    }

    /// Returns messages per second. A message is complete when the subscription to `topic_filter` receives it,
    /// or, without a filter, when its PUBACK arrives.
    fn measure_rate(&self, port: u16, topic_filter: Option<&str>) -> f64 {
        let mut publisher = Publisher::connect(port, topic_filter);
        let started_at = Instant::now();
        let messages = self.device_messages.iter().cycle().take(self.message_count);
        publisher.publish_all(
            messages.map(|(topic, payload)| (topic.as_str(), payload.clone())),
            WINDOW_SIZE,
            |packet| usize::from(matches!(packet, Packet::Publish(_)) == topic_filter.is_some()),
        );
        self.message_count as f64 / started_at.elapsed().as_secs_f64()
    }

    /// Returns the higher rate of the default and the tuned settings, since the better one depends on the
    /// message size.
    fn measure_mosquitto_rate(&self, directory: &Path, topic_filter: &str) -> f64 {
        let measure_with_settings = |settings| {
            let port = allocate_port();
            let _mosquitto = start_mosquitto_with_settings(directory, port, settings);
            self.measure_rate(port, Some(topic_filter))
        };
        measure_with_settings("")
            .max(measure_with_settings("set_tcp_nodelay true\nmax_inflight_messages 1000\n"))
    }
}
