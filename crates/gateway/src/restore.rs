//! Restores the recorders and the discovered mappings from the state entries of the outbox.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use tidemill_core::Timestamp;
use tidemill_service::{Telemetry, users::UserRegistry};

use crate::{
    discovery_registry::parse_key,
    login_recorders::{LoginRecorders, StateEntries},
    mapper::MessageMapper,
    recorder::Recorder,
    settings::SeriesLimits,
    state_keys,
};

/// `users` is `None` on a third-party broker.
pub(crate) fn restore_recorders(
    state: &StateEntries,
    limits: SeriesLimits,
    users: Option<UserRegistry>,
    mapper: &MessageMapper,
    telemetry: &Telemetry,
) -> LoginRecorders {
    let now = telemetry.clock().now();
    let telemetry = telemetry.clone();
    let mut recorders =
        LoginRecorders::new(state, users, move |state| restore_recorder(state, limits, &telemetry));
    for (key, payload) in select_by_prefix(state, state_keys::DISCOVERY_PREFIX) {
        let (topic, login) = parse_key(key);
        mapper.map_login_message(topic, payload, login, now);
    }
    for (device_key, metric, off_delay, login) in mapper.read_discovery_registry().list_off_delays() {
        for recorder in recorders.select_recorders(&device_key, login) {
            recorder.restore_off_deadline(&device_key, &metric, off_delay);
        }
    }
    recorders
}

fn restore_recorder(state: &StateEntries, limits: SeriesLimits, telemetry: &Telemetry) -> Recorder {
    let now = telemetry.clock().now();
    let mut recorder = Recorder::new(limits, select_by_prefix(state, state_keys::DEVICE_PREFIX), now);
    let last_heartbeat: Option<Timestamp> = decode_entry(state, state_keys::HEARTBEAT);
    recorder.server_clock.restore(last_heartbeat, decode_entry(state, state_keys::RUNNING_TIME).unwrap_or(0));
    recorder.evict_silent_devices();
    for (device_key, json) in select_by_prefix(state, state_keys::SKEW_PREFIX) {
        recorder.device_clocks.restore_correction(device_key, json);
    }
    if !recorder.undecodable_devices.is_empty() {
        let warning = format!(
            "the stored state of these devices was corrupt and is discarded, so their open events will be lost: {}",
            recorder.undecodable_devices.join(", ")
        );
        telemetry.set_warning("device state", &warning);
    }
    recorder
}

fn decode_entry<T: DeserializeOwned>(state: &BTreeMap<String, Vec<u8>>, key: &str) -> Option<T> {
    serde_json::from_slice(state.get(key)?).ok()
}

/// Returns the entries whose key starts with `prefix`, with that prefix removed.
fn select_by_prefix<'a>(
    state: &'a BTreeMap<String, Vec<u8>>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a [u8])> {
    state.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_slice())))
}
