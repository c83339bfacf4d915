//! Converts raw bricklet values into samples, gap markers and events. It performs no I/O and reads no clock.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use tidemill_bus::Readings;
use tidemill_core::{Event, SeriesName, Timestamp};
use tidemill_runtime::lock_mutex;

use crate::{
    bricklets::{BrickletSpec, Metric, MetricKind, ONLINE_METRIC},
    channel::ReadingOrigin,
    series_state::{EventSeriesState, StreamState},
    setting_keeper::SettingValues,
    site_config::SiteConfig,
};

/// Followed by a UID, this is the key of the bricklet's settings in the outbox's state. The value is JSON.
const SETTINGS_KEY_PREFIX: &str = "settings:";

struct DeviceState {
    /// One series for each metric of the bricklet, in the same order.
    series: Vec<SeriesName>,
    online_series: SeriesName,
    /// The time of the latest reading, or `None` while the device is offline.
    last_seen_at: Option<Timestamp>,
}

pub struct Recorder {
    site_config: SiteConfig,
    /// The registered devices, by UID.
    devices: HashMap<String, DeviceState>,
    streams: HashMap<SeriesName, StreamState>,
    event_series: HashMap<SeriesName, EventSeriesState>,
    /// The settings that each bricklet last had, by UID.
    remembered_settings: HashMap<String, SettingValues>,
    /// The changes of `remembered_settings` since the last call to [`Recorder::take_readings`].
    state_updates: Vec<(String, Option<Vec<u8>>)>,
}

impl Recorder {
    /// `open_events` are the events that were open when the previous edge process stopped.
    pub fn new(site_config: SiteConfig, open_events: Vec<(SeriesName, Event)>) -> Recorder {
        let event_series = open_events
            .into_iter()
            .map(|(series, event)| (series.clone(), EventSeriesState::new(&series, Some(event))))
            .collect();
        Recorder {
            site_config,
            devices: HashMap::new(),
            streams: HashMap::new(),
            event_series,
            remembered_settings: HashMap::new(),
            state_updates: Vec::new(),
        }
    }

    /// Restores the remembered settings from the entries of the outbox's `state`.
    pub(crate) fn load_settings(&mut self, state: &[(String, Vec<u8>)]) {
        let decode_entry = |(key, json): &(String, Vec<u8>)| {
            Some((key.strip_prefix(SETTINGS_KEY_PREFIX)?.to_owned(), serde_json::from_slice(json).ok()?))
        };
        self.remembered_settings = state.iter().filter_map(decode_entry).collect();
    }

    pub(crate) fn get_remembered_settings(&self, uid: &str) -> SettingValues {
        self.remembered_settings.get(uid).cloned().unwrap_or_default()
    }

    pub(crate) fn remember_settings(&mut self, uid: &str, values: SettingValues) {
        let json = serde_json::to_vec(&values).ok().filter(|_| !values.is_empty());
        self.state_updates.push((format!("{SETTINGS_KEY_PREFIX}{uid}"), json));
        self.remembered_settings.insert(uid.to_owned(), values);
    }

    pub(crate) fn is_registered(&self, uid: &str) -> bool {
        self.devices.contains_key(uid)
    }

    /// Returns false if `uid` is already registered, which means that another brickd client is recording it.
    pub fn register_device(&mut self, uid: &str, bricklet: &BrickletSpec) -> bool {
        if self.is_registered(uid) {
            return false;
        }
        let series = bricklet.metrics.iter().map(|metric| self.add_series(uid, bricklet, metric)).collect();
        let online_series = self.add_series(uid, bricklet, &ONLINE_METRIC);
        self.devices.insert(uid.to_owned(), DeviceState { series, online_series, last_seen_at: None });
        true
    }

    pub(crate) fn unregister_device(&mut self, uid: &str) {
        self.mark_offline(uid);
        self.devices.remove(uid);
    }

    /// Creates the state of the series for `metric`, or reuses that of an earlier registration.
    fn add_series(&mut self, uid: &str, bricklet: &BrickletSpec, metric: &Metric) -> SeriesName {
        let series = self.site_config.build_series_name(uid, metric.name);
        let labels = [("bricklet".to_owned(), bricklet.name.to_owned())].into();
        match metric.kind {
            MetricKind::Stream { unit, divisor } => {
                let state = self
                    .streams
                    .entry(series.clone())
                    .or_insert_with(|| StreamState::new(&series, unit, divisor));
                state.column.labels = labels;
            }
            MetricKind::Event => {
                let state = self
                    .event_series
                    .entry(series.clone())
                    .or_insert_with(|| EventSeriesState::new(&series, None));
                state.column.labels = labels;
                state.debounce = self.site_config.get_debounce(uid);
            }
        }
        series
    }

    /// Records `raw_values` for consecutive metrics of a registered device, starting at `first_metric_index`.
    /// `None` means that the sensor has no valid measurement.
    pub fn record_values(
        &mut self,
        uid: &str,
        time: Timestamp,
        first_metric_index: usize,
        raw_values: &[Option<i64>],
        origin: ReadingOrigin,
    ) {
        let Some(device) = self.devices.get_mut(uid) else { return };
        let was_online = device.last_seen_at.replace(time).is_some();
        for (series, raw_value) in device.series.iter().skip(first_metric_index).zip(raw_values) {
            if let Some(stream) = self.streams.get_mut(series) {
                stream.record_value(time, *raw_value, origin);
            } else if let (Some(events), Some(raw_value)) = (self.event_series.get_mut(series), raw_value) {
                if was_online {
                    events.record_state(time, *raw_value != 0);
                } else {
                    events.resume_with_state(time, *raw_value != 0);
                }
            }
        }
        if let Some(online_stream) = self.streams.get_mut(&device.online_series) {
            online_stream.record_value(time, Some(1), ReadingOrigin::Getter);
        }
    }

    /// Starts a gap at `since` in the streams at `metric_indexes`. If those are all of the device's metrics, it
    /// marks the device as offline instead.
    pub(crate) fn record_missed_callbacks(
        &mut self,
        uid: &str,
        metric_indexes: Range<usize>,
        since: Timestamp,
    ) {
        let Some(device) = self.devices.get(uid) else { return };
        if metric_indexes.len() == device.series.len() {
            return self.mark_offline(uid);
        }
        for series in &device.series[metric_indexes] {
            if let Some(stream) = self.streams.get_mut(series) {
                stream.record_gap(since);
            }
        }
    }

    /// Starts a gap at the device's latest reading. Its open events stay open until it returns or they expire.
    pub fn mark_offline(&mut self, uid: &str) {
        let Some(device) = self.devices.get_mut(uid) else { return };
        let Some(last_seen_at) = device.last_seen_at.take() else { return };
        for series in &device.series {
            if let Some(stream) = self.streams.get_mut(series) {
                stream.record_gap(last_seen_at);
            } else if let Some(events) = self.event_series.get_mut(series) {
                events.commit_pending_off(Timestamp::MAX);
            }
        }
        if let Some(online_stream) = self.streams.get_mut(&device.online_series) {
            online_stream.record_value(last_seen_at, Some(0), ReadingOrigin::Callback);
            online_stream.last_raw_value = None;
        }
    }

    pub fn mark_all_offline(&mut self) {
        for uid in Vec::from_iter(self.devices.keys().cloned()) {
            self.mark_offline(&uid);
        }
    }

    /// Ends every held value and open event, so that the next readings may have earlier times.
    pub(crate) fn forget_times(&mut self) {
        self.mark_all_offline();
        self.streams.values_mut().for_each(StreamState::forget_times);
        self.event_series.values_mut().for_each(EventSeriesState::forget_times);
    }

    /// Returns the readings since the previous call. A new event series appears once even if it has no events.
    pub fn take_readings(&mut self, now: Timestamp) -> Readings {
        Readings {
            streams: self.streams.values_mut().filter_map(StreamState::take_column).collect(),
            events: self.event_series.values_mut().filter_map(|events| events.take_column(now)).collect(),
            state_updates: std::mem::take(&mut self.state_updates),
            ..Readings::default()
        }
    }
}

/// The recorder that the brickd threads write to and the flusher drains.
#[derive(Clone)]
pub(crate) struct SharedRecorder(Arc<Mutex<Recorder>>);

impl SharedRecorder {
    pub fn new(recorder: Recorder) -> SharedRecorder {
        SharedRecorder(Arc::new(Mutex::new(recorder)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Recorder> {
        lock_mutex(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{EventState, MINUTE, SECOND};

    use super::{ReadingOrigin::*, *};
    use crate::{bricklets::find_by_identifier, series_state::HOLD_TIMEOUT_MS};

    const UID: &str = "abc";
    const TEMPERATURE_BRICKLET: u16 = 216;
    const MOTION_DETECTOR_BRICKLET: u16 = 233;

    fn create_recorder(device_identifier: u16, open_events: Vec<(SeriesName, Event)>) -> Recorder {
        let mut recorder = Recorder::new(SiteConfig::new("office", Default::default()).unwrap(), open_events);
        recorder.register_device(UID, find_by_identifier(device_identifier).unwrap());
        recorder
    }

    fn get_points(readings: &Readings, metric: &str) -> Vec<(i64, Option<f64>)> {
        let column = readings.streams.iter().find(|column| column.series.metric() == metric).unwrap();
        column.records.iter().map(|point| (point.time.as_millis(), point.value())).collect()
    }

    #[test]
    fn constant_value_is_sampled_once_per_heartbeat_interval() {
        let mut recorder = create_recorder(TEMPERATURE_BRICKLET, vec![]);
        for check_number in 1..=30 {
            recorder.record_values(
                UID,
                Timestamp::from_millis(check_number * 5 * SECOND),
                0,
                &[Some(-500)],
                Getter,
            );
        }
        let expected = [5_000, 65_000, 125_000].map(|time| (time, Some(-5.0)));
        assert_eq!(get_points(&recorder.take_readings(Timestamp::UNIX_EPOCH), "temperature"), expected);
    }

    #[test]
    fn callbacks_in_one_millisecond_keep_their_order() {
        let mut recorder = create_recorder(TEMPERATURE_BRICKLET, vec![]);
        for raw_value in [2100, 2000, 2100] {
            recorder.record_values(UID, Timestamp::from_millis(10), 0, &[Some(raw_value)], Callback);
        }
        let expected = [(10, Some(21.0)), (11, Some(20.0)), (12, Some(21.0))];
        assert_eq!(get_points(&recorder.take_readings(Timestamp::UNIX_EPOCH), "temperature"), expected);
    }

    #[test]
    fn outage_starts_a_gap_at_the_latest_reading() {
        let mut recorder = create_recorder(TEMPERATURE_BRICKLET, vec![]);
        recorder.record_values(UID, Timestamp::from_millis(10), 0, &[Some(2100)], Getter);
        recorder.record_values(UID, Timestamp::from_millis(5000), 0, &[Some(2100)], Getter);
        recorder.mark_all_offline();
        recorder.record_values(UID, Timestamp::from_millis(9000), 0, &[Some(2100)], Getter);
        let readings = recorder.take_readings(Timestamp::UNIX_EPOCH);
        assert_eq!(
            get_points(&readings, "temperature"),
            [(10, Some(21.0)), (5000, None), (9000, Some(21.0))]
        );
        assert_eq!(get_points(&readings, "online"), [(10, Some(1.0)), (5000, Some(0.0)), (9000, Some(1.0))]);
    }

    #[test]
    fn open_event_of_an_offline_device_is_lost_after_the_hold_timeout() {
        let event = Event {
            start: Timestamp::UNIX_EPOCH,
            end: Timestamp::from_millis(7),
            state: EventState::Open,
            hold_timeout: HOLD_TIMEOUT_MS,
            revision: 0,
        };
        let mut recorder =
            create_recorder(MOTION_DETECTOR_BRICKLET, vec![("office/abc/motion".parse().unwrap(), event)]);
        assert!(recorder.take_readings(Timestamp::from_millis(MINUTE)).events.is_empty());
        assert_eq!(
            recorder.take_readings(Timestamp::from_millis(3 * MINUTE)).events[0].records,
            [event.into_lost()]
        );
    }

    #[test]
    fn debounced_event_spans_short_off_periods_and_ends_at_the_off_transition() {
        let mut recorder = create_recorder(MOTION_DETECTOR_BRICKLET, vec![]);
        recorder.event_series.values_mut().for_each(|events| events.debounce = 50);
        for (epoch_ms, raw_value) in [(0, 0), (10, 1), (20, 0), (69, 1), (100, 0), (150, 1), (160, 0)] {
            recorder.record_values(UID, Timestamp::from_millis(epoch_ms), 0, &[Some(raw_value)], Callback);
        }
        let updates = recorder.take_readings(Timestamp::from_millis(210)).events.remove(0).records;
        let closed_events = updates.iter().filter(|event| event.state == EventState::Closed);
        assert_eq!(
            Vec::from_iter(closed_events.map(|event| (event.start.as_millis(), event.end.as_millis()))),
            [(10, 100), (150, 160)]
        );
    }
}
