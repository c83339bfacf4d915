//! Records the readings of a device update as samples, gap markers and events.

use tidemill_core::{DAY, Labels, NameError, ONLINE_METRIC, Point, Timestamp, validate_labels};
use tidemill_wire::MAX_UNIT_BYTES;

use crate::{
    device::{
        state::StreamState,
        state_log::LateStateError,
        writer::{DeviceWriter, MAX_TIMESTAMP_DRIFT},
    },
    mapping::HoldTimeout,
    update::{Availability, DeviceUpdate, MappingResult, Reading, ReadingValue},
};

/// A configured limit on the number of series. It displays as the reason for rejecting a series beyond it.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(crate) enum SeriesLimit {
    #[error("device series limit of {0} reached (gateway.series_per_device)")]
    PerDevice(usize),
    #[error("site series limit of {0} reached (gateway.series_per_site)")]
    PerSite(usize),
    #[error("gateway series limit of {0} reached (4 × gateway.series_per_site)")]
    Total(usize),
}

/// How many series a device may still create, and the limit that determines this number.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SeriesCapacity {
    pub remaining: usize,
    pub limit: SeriesLimit,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadingError {
    #[error(transparent)]
    InvalidName(#[from] NameError),
    #[error("the value is an on or off word, but the series is a numeric stream")]
    StateInStream,
    #[error("the value is a number other than 1 and 0, but the series is an event series")]
    NumberInEventSeries,
    #[error("the unit is longer than {MAX_UNIT_BYTES} bytes")]
    UnitTooLong,
    #[error(transparent)]
    LateState(#[from] LateStateError),
}

#[derive(Clone, Copy)]
struct MessageTime {
    device_time: Option<Timestamp>,
    received_at: Timestamp,
}

impl MessageTime {
    fn effective_time(self) -> Timestamp {
        self.device_time.unwrap_or(self.received_at)
    }

    /// Returns the device's timestamp, or else the receive time, advanced past the series' `previous_time`.
    /// If that is more than [`MAX_TIMESTAMP_DRIFT`] ahead, the sequence restarts at the receive time.
    fn assign_timestamp(self, previous_time: Timestamp) -> Timestamp {
        let next_time = self.received_at.max(previous_time + 1);
        let is_within_drift = next_time <= self.received_at + MAX_TIMESTAMP_DRIFT;
        self.device_time.unwrap_or(if is_within_drift { next_time } else { self.received_at })
    }
}

impl DeviceWriter<'_> {
    /// Records the labels, readings and availability of `update`, and adds what it rejects to `result`.
    pub fn record_update(
        &mut self,
        update: DeviceUpdate,
        mut capacity: SeriesCapacity,
        received_at: Timestamp,
        result: &mut MappingResult,
    ) {
        let DeviceUpdate {
            labels, device_time, readings, availability, is_fallback, late_correction, ..
        } = update;
        if is_fallback && self.device.has_primary_mapping {
            return result.recorded_positions.extend(readings.iter().map(|reading| reading.position));
        }
        self.update_metadata(labels, !is_fallback && !readings.is_empty(), received_at, result);

        if let Some((range, correction)) = late_correction {
            self.shift_states(range, correction);
        }

        let message_time = MessageTime { device_time, received_at };
        let has_online_field = readings.iter().any(|reading| reading.as_online_state().is_some());
        let previous_latest_time =
            if has_online_field { self.device.latest_time() } else { Timestamp::UNIX_EPOCH };
        let mut timed_availability = availability.map(|availability| (availability, received_at));
        let mut has_recorded_value = false;
        for reading in &readings {
            let Some(is_online) = reading.as_online_state() else {
                has_recorded_value |=
                    self.record_within_capacity(reading, message_time, &mut capacity, result);
                continue;
            };
            if self.device.last_online_sample.is_some() || capacity.remaining > 0 {
                result.recorded_positions.push(reading.position);
            }
            let time = match device_time {
                Some(time) if time > previous_latest_time || (is_online && time == previous_latest_time) => {
                    time
                }
                Some(_) if is_online && !self.device.is_offline() => continue,
                // A will is composed when the device connects, so an old timestamp is replaced with the
                // receive time.
                _ => received_at,
            };
            let hold_timeout = reading.hold_timeout;
            timed_availability = Some((
                Availability { is_online, hold_timeout, known_devices_only: false, is_delayed: false },
                time,
            ));
        }

        let has_online_stream = self.device.last_online_sample.is_some();
        match timed_availability {
            Some(_) if !has_online_stream && let Err(error) = self.build_series_name(ONLINE_METRIC) => {
                result.reject_series(self.device_key, error.to_string());
            }
            Some(_) if !has_online_stream && capacity.remaining == 0 => {
                result.reject_series(self.device_key, capacity.limit.to_string());
            }
            Some((availability, time)) => self.record_availability(availability, time),
            // The device sends a numeric field named `online`, which must not be mixed with derived samples.
            None if self.device.streams.contains_key(ONLINE_METRIC) => {}
            None if has_recorded_value => {
                let time = message_time.effective_time();
                if has_online_stream || capacity.remaining > 0 {
                    self.confirm_unchanged_values(&readings, time);
                }
                if has_online_stream || !self.device.event_series.is_empty() {
                    self.record_online_sample(time, true);
                }
            }
            None => {}
        }
    }

    fn update_metadata(
        &mut self,
        labels: Labels,
        is_primary_mapping: bool,
        received_at: Timestamp,
        result: &mut MappingResult,
    ) {
        let day = received_at.as_millis() / DAY;
        let mut has_changed =
            self.device.last_seen_day != day || (is_primary_mapping && !self.device.has_primary_mapping);
        self.device.last_seen_day = day;
        self.device.has_primary_mapping |= is_primary_mapping;
        if let Err(error) = validate_labels(&labels) {
            result.reject_series(self.device_key, format!("the labels are ignored: {error}"));
        } else if !labels.is_empty() && labels != self.device.labels {
            self.device.labels = labels;
            has_changed = true;
        }
        if has_changed {
            self.mark_dirty();
        }
    }

    /// Records or rejects `reading`. Returns whether a value was recorded, which proves that the device is
    /// online. An unknown value does not, because a bridge may send it for a device that is offline.
    fn record_within_capacity(
        &mut self,
        reading: &Reading,
        message_time: MessageTime,
        capacity: &mut SeriesCapacity,
        result: &mut MappingResult,
    ) -> bool {
        let is_unknown = reading.value == ReadingValue::Unknown;
        let is_new_series = !self.device.streams.contains_key(&reading.metric)
            && !self.device.event_series.contains_key(&reading.metric);
        if is_new_series {
            if is_unknown {
                return false;
            }
            if capacity.remaining == 0 {
                result.reject_series(self.device_key, capacity.limit.to_string());
                return false;
            }
        }
        let outcome = self.record_reading(reading, message_time);
        capacity.remaining -= usize::from(is_new_series && outcome.is_ok());
        match outcome {
            Ok(()) if is_unknown => false,
            Ok(()) => {
                result.recorded_positions.push(reading.position);
                true
            }
            Err(error) => {
                result.reject_series(format!("{}/{}", self.device_key, reading.metric), error.to_string());
                false
            }
        }
    }

    fn record_reading(&mut self, reading: &Reading, message_time: MessageTime) -> Result<(), ReadingError> {
        let metric = &reading.metric;
        self.build_series_name(metric)?;
        let time = message_time.effective_time();
        let is_dated = message_time.device_time.is_some();
        match reading.value {
            ReadingValue::State(_) if self.device.streams.contains_key(metric) => {
                return Err(ReadingError::StateInStream);
            }
            ReadingValue::State(is_on) => self.record_state(reading, is_on, time, is_dated)?,
            ReadingValue::Number(number) if self.device.event_series.contains_key(metric) => match number {
                0.0 | 1.0 => self.record_state(reading, number == 1.0, time, is_dated)?,
                _ => return Err(ReadingError::NumberInEventSeries),
            },
            ReadingValue::Number(_) if reading.unit.len() > MAX_UNIT_BYTES => {
                return Err(ReadingError::UnitTooLong);
            }
            ReadingValue::Number(number) => self.record_point(reading, Some(number), message_time),
            ReadingValue::Unknown
                if self.device.streams.get(metric).is_some_and(|stream| stream.has_value) =>
            {
                self.record_point(reading, None, message_time);
            }
            ReadingValue::Unknown => self.mark_event_lost(metric, Some(time)),
        }
        Ok(())
    }

    /// Appends a sample, or a gap marker if `number` is `None`.
    fn record_point(&mut self, reading: &Reading, number: Option<f64>, message_time: MessageTime) {
        let stream = self.device.streams.entry(reading.metric.clone()).or_default();
        let time = message_time.assign_timestamp(stream.last_assigned_time);
        let unit = if number.is_some() { reading.unit.clone() } else { stream.unit.clone() };
        let has_stored_state_changed = stream.has_value != number.is_some() || stream.unit != unit;
        *stream = StreamState {
            unit: unit.clone(),
            has_value: number.is_some(),
            last_assigned_time: if message_time.device_time.is_none() {
                time
            } else {
                stream.last_assigned_time
            },
            last_device_time: stream
                .last_device_time
                .max(message_time.device_time.unwrap_or(Timestamp::UNIX_EPOCH)),
        };
        let sample = number.and_then(|number| {
            Point::sample(time, number, reading.hold_timeout.map_or(0, HoldTimeout::as_millis))
        });
        self.append_point(&reading.metric, &unit, sample.unwrap_or(Point::gap(time)));
        if has_stored_state_changed {
            self.mark_dirty();
        }
    }
}
