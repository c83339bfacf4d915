//! Holds the state of all devices, enforces the series limits, and schedules the off delays.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use tidemill_bus::Readings;
use tidemill_core::{DAY, DurationMs, SeriesName, Timestamp};

use crate::{
    device::{DeviceState, DeviceWriter, PendingRecords},
    device_clocks::DeviceClocks,
    quota::SeriesQuota,
    server_clock::ServerClock,
    settings::SeriesLimits,
    state_keys,
    update::{DeviceUpdate, MappingResult, ReadingValue},
};

/// The state of a device that has sent nothing for this many days of the gateway's running time is deleted at
/// startup, which frees its series quota.
const DEVICE_EXPIRY_DAYS: i64 = 90;

pub(crate) struct Recorder {
    /// The key is `<site>/<device>`.
    devices: BTreeMap<String, DeviceState>,
    quota: SeriesQuota,
    /// The earliest off deadline and the key of each device that has one.
    off_deadlines: BTreeSet<(Timestamp, String)>,
    pending: PendingRecords,
    pub server_clock: ServerClock,
    pub device_clocks: DeviceClocks,
    /// The keys of the devices whose stored state did not decode.
    pub undecodable_devices: Vec<String>,
    /// Whether a deletion in the store could make a difference: the quota is low, or a series was rejected.
    pub needs_deletions: bool,
}

impl Recorder {
    /// Restores the devices from `(device key, JSON)` pairs. A state that does not decode is deleted by the
    /// next commit.
    pub fn new<'a>(
        limits: SeriesLimits,
        stored_states: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        now: Timestamp,
    ) -> Recorder {
        let mut recorder = Recorder {
            devices: BTreeMap::new(),
            quota: SeriesQuota::new(limits),
            off_deadlines: BTreeSet::new(),
            pending: PendingRecords::default(),
            server_clock: ServerClock::new(now),
            device_clocks: DeviceClocks::default(),
            undecodable_devices: Vec::new(),
            needs_deletions: false,
        };
        for (device_key, json) in stored_states {
            if let Ok(device) = serde_json::from_slice::<DeviceState>(json) {
                recorder.replace_series_count(device_key, 0, device.series_count());
                recorder.devices.insert(device_key.to_owned(), device);
            } else {
                recorder.undecodable_devices.push(device_key.to_owned());
                recorder.pending.dirty_devices.insert(device_key.to_owned());
            }
        }
        recorder
    }

    pub fn has_device(&self, device_key: &str) -> bool {
        self.devices.contains_key(device_key)
    }

    /// Returns the keys of the devices that start with `key_prefix`.
    pub fn list_devices<'a>(&'a self, key_prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let keys = self.devices.range(key_prefix.to_owned()..).map(|(device_key, _)| device_key.as_str());
        keys.take_while(move |device_key| device_key.starts_with(key_prefix))
    }

    /// Deletes the devices that have been silent for [`DEVICE_EXPIRY_DAYS`].
    pub fn evict_silent_devices(&mut self) {
        let running_day = self.server_clock.running_time() / DAY;
        let is_expired = |_: &String, device: &mut DeviceState| {
            running_day - device.last_seen_running_day > DEVICE_EXPIRY_DAYS
        };
        for (device_key, device) in self.devices.extract_if(.., is_expired) {
            self.quota.replace_count(&device_key, device.series_count(), 0);
            self.pending.dirty_devices.insert(device_key);
        }
    }

    /// Frees the quota of a `series` that was deleted from the store at `deleted_at`.
    pub fn forget_series(&mut self, series: &str, deleted_at: Timestamp) {
        let Some((device_key, metric)) = series.rsplit_once('/') else { return };
        let Some(device) = self.devices.get_mut(device_key) else { return };
        let old_count = device.series_count();
        device.discard_future_times(self.server_clock.time());
        device.forget_series(metric, deleted_at);
        let new_count = device.series_count();
        if new_count < old_count {
            self.quota.replace_count(device_key, old_count, new_count);
            self.pending.dirty_devices.insert(device_key.to_owned());
        }
        if new_count == 0 {
            self.devices.remove(device_key);
        }
    }

    /// Takes a reading of the clocks before a batch of messages. If a jump of the wall clock was reverted,
    /// corrects the events that were recorded in between.
    pub fn observe_clock(&mut self, now: Timestamp, uptime: DurationMs) {
        let Some(outcome) = self.server_clock.observe_time(now, uptime) else { return };
        self.for_each_device("", now, |mut writer| writer.end_clock_jump(outcome));
        let get_deadline = |(device_key, device): (&String, &DeviceState)| {
            Some((device.next_off_deadline()?, device_key.clone()))
        };
        self.off_deadlines = self.devices.iter().filter_map(get_deadline).collect();
    }

    /// Decides the times of the updates in `result`. [`Recorder::record_updates`] does this itself.
    pub fn date_updates(&mut self, result: &mut MappingResult, received_at: Timestamp) {
        self.device_clocks.date_updates(
            result,
            received_at,
            self.server_clock.time().advance_to(received_at),
        );
    }

    /// Schedules the off delay of a restored open event.
    pub fn restore_off_deadline(&mut self, device_key: &str, metric: &str, off_delay: DurationMs) {
        let Some(device) = self.devices.get_mut(device_key) else { return };
        let old_deadline = device.next_off_deadline();
        device.restore_off_deadline(metric, off_delay);
        let new_deadline = device.next_off_deadline();
        self.replace_off_deadline(device_key, old_deadline, new_deadline);
    }

    /// The earliest time at which [`Recorder::advance_time`] closes an event.
    pub fn next_off_deadline(&self) -> Option<Timestamp> {
        self.off_deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Closes the events whose off deadline is at or before `time`. All messages that were received before
    /// `time` must have been recorded.
    pub fn advance_time(&mut self, time: Timestamp) {
        self.expire_off_delays(time, true);
    }

    /// Takes the updates out of `result` and records them. Adds what it rejects to `result`.
    pub fn record_updates(&mut self, result: &mut MappingResult, received_at: Timestamp) {
        self.advance_time(received_at);
        self.date_updates(result, received_at);
        for update in take(&mut result.updates) {
            if let Some(device_name) = &update.device {
                let device_key = format!("{}/{device_name}", update.site);
                self.record_device_update(device_key, update, received_at, result);
            } else if let Some(availability) =
                update.availability.filter(|availability| !availability.is_online)
            {
                self.for_each_device(&format!("{}/", update.site), received_at, |mut writer| {
                    writer.record_availability(availability, received_at);
                });
            }
        }
    }

    /// Starts a gap in all streams, because the gateway stopped receiving at `time`. Open events stay open,
    /// because their off state may still arrive.
    pub fn start_downtime(&mut self, time: Timestamp) {
        self.for_each_device("", time, |mut writer| writer.start_downtime(time));
    }

    /// Records that the gateway receives again from `time`. The gap in a stream lasts until its next sample.
    pub fn end_downtime(&mut self, time: Timestamp) {
        self.expire_off_delays(time, false);
        self.for_each_device("", time, |mut writer| writer.end_downtime(time));
    }

    /// Returns the records and the device state changes since the previous call.
    pub fn take_readings(&mut self) -> Readings {
        let PendingRecords { streams, events, dirty_devices } = take(&mut self.pending);
        // Labels are sent whenever a device's stored state changes, which for an active device is at least
        // daily.
        let get_labels = |series: &SeriesName| {
            let device_key = series.as_str().rsplit_once('/').map_or("", |(device_key, _)| device_key);
            self.devices
                .get(device_key)
                .filter(|_| dirty_devices.contains(device_key))
                .map(|device| device.labels.clone())
                .unwrap_or_default()
        };
        let mut streams = Vec::from_iter(streams.into_values());
        for column in &mut streams {
            column.labels = get_labels(&column.series);
        }
        let mut events = Vec::from_iter(events.into_values());
        for column in &mut events {
            column.labels = get_labels(&column.series);
        }
        let encode_state = |device_key: String| {
            let json = self.devices.get(&device_key).and_then(|device| serde_json::to_vec(device).ok());
            (format!("{}{device_key}", state_keys::DEVICE_PREFIX), json)
        };
        let mut state_updates = Vec::from_iter(dirty_devices.into_iter().map(encode_state));
        state_updates.extend(self.device_clocks.take_state_updates());
        Readings { streams, events, state_updates, ..Readings::default() }
    }

    fn record_device_update(
        &mut self,
        device_key: String,
        update: DeviceUpdate,
        received_at: Timestamp,
        result: &mut MappingResult,
    ) {
        let can_create_device = update.readings.iter().any(|reading| reading.value != ReadingValue::Unknown)
            || update.availability.is_some_and(|availability| !availability.known_devices_only);
        let (device_key, mut device) = match self.devices.remove_entry(&device_key) {
            Some(entry) => entry,
            None if can_create_device => (device_key, DeviceState::default()),
            None => return,
        };
        let old_series_count = device.series_count();
        // The deletion of a forgotten device's state may still be pending.
        let was_dirty = old_series_count == 0 && self.pending.dirty_devices.contains(&device_key);
        let old_deadline = device.next_off_deadline();
        let capacity = self.quota.compute_capacity(&update.site, old_series_count);
        let old_rejection_count = result.rejections.len();
        let server_time = self.server_clock.time().advance_to(received_at);
        device.discard_future_times(server_time);
        device.last_seen_running_day = self.server_clock.running_time() / DAY;
        let mut writer = DeviceWriter {
            device_key: &device_key,
            device: &mut device,
            server_time,
            pending: &mut self.pending,
        };
        writer.record_update(update, capacity, received_at, result);
        self.replace_off_deadline(&device_key, old_deadline, device.next_off_deadline());
        self.replace_series_count(&device_key, old_series_count, device.series_count());
        self.needs_deletions |= result.rejections.len() > old_rejection_count;
        if device.series_count() > 0 {
            self.devices.insert(device_key, device);
        } else if !was_dirty {
            self.pending.dirty_devices.remove(&device_key);
        }
    }

    fn replace_series_count(&mut self, device_key: &str, old_count: usize, new_count: usize) {
        if new_count != old_count {
            self.quota.replace_count(device_key, old_count, new_count);
            self.needs_deletions |= self.quota.is_low(device_key, new_count);
        }
    }

    fn replace_off_deadline(
        &mut self,
        device_key: &str,
        old_deadline: Option<Timestamp>,
        new_deadline: Option<Timestamp>,
    ) {
        if let Some(deadline) = old_deadline {
            self.off_deadlines.remove(&(deadline, device_key.to_owned()));
        }
        self.off_deadlines.extend(new_deadline.map(|deadline| (deadline, device_key.to_owned())));
    }

    /// Ends the events whose off deadline is at or before `time`: as closed if the gateway `was_receiving`, and
    /// otherwise as lost.
    pub fn expire_off_delays(&mut self, time: Timestamp, was_receiving: bool) {
        let server_time = self.server_clock.time().advance_to(time);
        while self.next_off_deadline().is_some_and(|deadline| deadline <= time)
            && let Some((_, device_key)) = self.off_deadlines.pop_first()
        {
            let Some(device) = self.devices.get_mut(&device_key) else { continue };
            DeviceWriter { device_key: &device_key, device, server_time, pending: &mut self.pending }
                .expire_off_delays(time, was_receiving);
            self.off_deadlines.extend(device.next_off_deadline().map(|deadline| (deadline, device_key)));
        }
    }

    fn for_each_device(&mut self, key_prefix: &str, time: Timestamp, mut visit: impl FnMut(DeviceWriter)) {
        let server_time = self.server_clock.time().advance_to(time);
        let devices = self.devices.range_mut(key_prefix.to_owned()..);
        for (device_key, device) in devices.take_while(|(device_key, _)| device_key.starts_with(key_prefix)) {
            device.discard_future_times(server_time);
            visit(DeviceWriter { device_key, device, server_time, pending: &mut self.pending });
        }
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{Event, EventState, MINUTE};

    use super::*;
    use crate::{mapper::MessageMapper, settings::Settings, update::Rejection};

    const NOW: Timestamp = Timestamp::from_millis(1_800_000_000_000);
    const CONFIG: &str = "[[mapping]]\ntopic = 'test/{site}/{device}'\nlabels = { floor = '2' }";

    /// The state that format 1 stores for a device with a stream, an open event and an event series that is
    /// off.
    const STORED_DOOR_STATE: &str = concat!(
        r#"{"streams":{"temperature":{"unit":"°C","is_live":true}},"#,
        r#""switches":{"door":{"open":{"start":1800000000000,"end":1800000000000,"state":"open","hold":86400000},"#,
        r#""seen":1800000000000},"motion":{"open":null,"seen":1800000000000}},"#,
        r#""labels":{"floor":"2"},"online":[1800000000000,true],"online_hold":86400000,"#,
        r#""has_primary":true,"day":20833}"#
    );

    /// The same device in the current format.
    const CURRENT_DOOR_STATE: &str = concat!(
        r#"{"streams":{"temperature":{"unit":"°C","is_live":true}},"switches":{"#,
        r#""door":{"log":{"times":[1800000000000],"kinds":"1","holds":[[0,86400000]],"is_truncated":false},"revision":0},"#,
        r#""motion":{"log":{"times":[1800000000000],"kinds":"0","holds":[],"is_truncated":false},"revision":0}},"#,
        r#""labels":{"floor":"2"},"online":[1800000000000,true],"online_hold":86400000,"#,
        r#""has_primary":true,"day":20833,"running_day":0}"#
    );

    /// The state that format 1 stores for a device whose only stream is in a gap.
    const STORED_METER_STATE: &str = concat!(
        r#"{"streams":{"power":{"unit":"W","is_live":false}},"switches":{},"#,
        r#""labels":{"floor":"2"},"online":null,"online_hold":0,"has_primary":true,"day":20833}"#
    );

    fn restore_recorder(stored_states: &[(&str, &str)], now: Timestamp) -> Recorder {
        let states = stored_states.iter().map(|(device_key, json)| (*device_key, json.as_bytes()));
        Recorder::new(Settings::parse(CONFIG).unwrap().series_limits, states, now)
    }

    fn record_message(
        recorder: &mut Recorder,
        topic: &str,
        payload: &str,
        received_at: Timestamp,
    ) -> Vec<Rejection> {
        let mapper = MessageMapper::new(&Settings::parse(CONFIG).unwrap());
        let mut result = mapper.map_message(topic, payload.as_bytes(), received_at).unwrap();
        recorder.record_updates(&mut result, received_at);
        result.rejections
    }

    #[test]
    fn device_state_is_written_in_the_stored_format() {
        let mut recorder = restore_recorder(&[], NOW);
        record_message(
            &mut recorder,
            "test/lab/door",
            r#"{"temperature":"21.5 °C","door":"on","motion":"off"}"#,
            NOW,
        );
        record_message(&mut recorder, "test/lab/meter", r#"{"power":"5 W"}"#, NOW);
        record_message(&mut recorder, "test/lab/meter", r#"{"power":nan}"#, NOW);
        let state_updates = recorder.take_readings().state_updates;
        let actual: Vec<_> = state_updates
            .iter()
            .map(|(key, json)| (key.as_str(), str::from_utf8(json.as_ref().unwrap()).unwrap()))
            .collect();
        let meter_state = STORED_METER_STATE.replace("20833", r#"20833,"running_day":0"#);
        assert_eq!(actual, [("device:lab/door", CURRENT_DOOR_STATE), ("device:lab/meter", &meter_state)]);
    }

    #[test]
    fn stored_device_state_decodes_without_losing_a_field() {
        // Format 1 has only the latest state of a series, so its log is truncated.
        let converted_door_state = CURRENT_DOOR_STATE
            .replace(r#"]],"is_truncated":false"#, r#"]],"is_truncated":true,"start":1800000000000"#)
            .replace(r#""is_truncated":false"#, r#""is_truncated":true"#);
        let converted_meter_state = STORED_METER_STATE.replace("20833", r#"20833,"running_day":0"#);
        for (json, expected) in [
            (CURRENT_DOOR_STATE, CURRENT_DOOR_STATE),
            (STORED_DOOR_STATE, &converted_door_state),
            (STORED_METER_STATE, &converted_meter_state),
        ] {
            let device: DeviceState = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::to_string(&device).unwrap(), expected);
        }
    }

    #[test]
    fn event_that_is_open_in_the_stored_state_closes_after_a_restart() {
        let mut recorder =
            restore_recorder(&[("lab/door", STORED_DOOR_STATE), ("lab/meter", STORED_METER_STATE)], NOW);
        assert_eq!(recorder.take_readings().state_updates, []);
        record_message(&mut recorder, "test/lab/door", r#"{"door":"off"}"#, NOW + MINUTE);
        let expected =
            Event { start: NOW, end: NOW + MINUTE, state: EventState::Closed, hold_timeout: 0, revision: 0 };
        assert_eq!(recorder.take_readings().events[0].records, [expected]);
    }

    #[test]
    fn expired_and_undecodable_states_are_deleted() {
        let mut recorder = restore_recorder(&[("lab/corrupt", "{}"), ("lab/door", STORED_DOOR_STATE)], NOW);
        recorder.server_clock.restore(None, (DEVICE_EXPIRY_DAYS + 1) * DAY);
        recorder.evict_silent_devices();
        assert_eq!(recorder.undecodable_devices, ["lab/corrupt"]);
        let expected = [("device:lab/corrupt".to_owned(), None), ("device:lab/door".to_owned(), None)];
        assert_eq!(recorder.take_readings().state_updates, expected);
    }

    #[test]
    fn message_that_omits_an_unchanged_value_confirms_it_through_the_online_stream() {
        let mut recorder = restore_recorder(&[], NOW);
        let mut list_series = |payload, received_at| {
            record_message(&mut recorder, "zigbee2mqtt/plug", payload, received_at);
            let columns = recorder.take_readings().streams;
            Vec::from_iter(columns.iter().map(|column| column.series.metric().to_owned()))
        };
        assert_eq!(list_series(r#"{"energy":1,"power":5}"#, NOW), ["energy", "power"]);
        assert_eq!(list_series(r#"{"energy":2,"power":5}"#, NOW + 10 * MINUTE), ["energy", "power"]);
        assert_eq!(list_series(r#"{"energy":3}"#, NOW + 20 * MINUTE), ["energy", "online"]);
        assert_eq!(list_series(r#"{"energy":4}"#, NOW + 21 * MINUTE), ["energy"]);
        assert_eq!(list_series(r#"{"energy":5}"#, NOW + 22 * MINUTE), ["energy", "online"]);
    }

    #[test]
    fn series_beyond_the_device_limit_is_rejected() {
        let mut recorder = Recorder::new(SeriesLimits { per_device: 2, per_site: 2 }, [], NOW);
        let rejections = record_message(&mut recorder, "test/lab/meter", r#"{"a":1,"b":2,"c":3}"#, NOW);
        let reason = "device series limit of 2 reached (gateway.series_per_device)".to_owned();
        assert_eq!(rejections, [Rejection { series: "lab/meter".to_owned(), reason }]);
        assert_eq!(recorder.take_readings().streams.len(), 2);
    }
}
