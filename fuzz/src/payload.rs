//! Passes arbitrary messages through the gateway's presets.

#![no_main]

use std::sync::LazyLock;

use tidemill_core::Timestamp;
use tidemill_gateway::{Settings, dry_run};

/// A fixed time keeps every input reproducible.
const NOW: Timestamp = Timestamp::from_millis(1_800_000_000_000);

const TOPICS: [&str; 12] = [
    "tidemill/in/a/b",
    "tidemill/in/a/b/c",
    "tidemill/lines/a",
    "zigbee2mqtt/a",
    "zigbee2mqtt/a/availability",
    "tele/a/SENSOR",
    "shellies/a/relay/0",
    "a/events/rpc",
    "tinkerforge/callback/multi_touch_bricklet/a/touch_state",
    "homeassistant/sensor/a/b/config",
    "homeassistant/device/a/config",
    "hotel/floor/1/room/1",
];

static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::parse("gateway = { timezone = 'Europe/Berlin' }").unwrap());

// The first byte, modulo 16, is an index into `TOPICS`. If it is out of range, the topic is the rest of the
// input up to the first newline.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((selector, message)) = input.split_first() else { return };
    let (topic, payload) = match TOPICS.get(usize::from(*selector % 16)) {
        Some(topic) => ((*topic).into(), message),
        None => {
            let topic_length = message.iter().position(|byte| *byte == b'\n').unwrap_or(0);
            let (topic, payload) = message.split_at(topic_length);
            (String::from_utf8_lossy(topic), payload)
        }
    };
    let _ = dry_run(&SETTINGS, &topic, payload, NOW);
});
