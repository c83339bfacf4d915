//! The behavior of one simulated bricklet: its getters, its configuration and its callbacks.

use tidemill_core::{DurationMs, Timestamp};

use crate::{
    firmware::{BrickletModel, CallbackMode, ChannelSpec},
    packet::ErrorCode,
    scenario::Sensor,
};

// A callback configuration is a prefix of: the period (4 bytes), `value_has_to_change`, the threshold option,
// and the threshold's minimum and maximum.
const VALUE_HAS_TO_CHANGE_OFFSET: usize = 4;
const THRESHOLD_OPTION_OFFSET: usize = 5;
const THRESHOLD_OPTIONS: &[u8] = b"xoi<>";

/// Returns the size in bytes of a field of [`ChannelSpec::layout`].
fn get_field_size(format_character: char) -> usize {
    match format_character {
        'i' | 'I' => 4,
        'h' | 'H' => 2,
        _ => 1,
    }
}

/// The state of one getter and its callback.
pub(crate) struct Channel {
    spec: ChannelSpec,
    pub values: Vec<i32>,
    /// What the bricklet reports instead of `values` until its first measurement.
    start_up_values: Option<Vec<i32>>,
    /// The callback configuration as a client sent it. Like `reported_values`, it outlives that client's connection.
    configuration: Vec<u8>,
    /// The values of the latest callback.
    reported_values: Option<Vec<i32>>,
    /// The period is a minimum interval since the previous callback, not a fixed schedule.
    earliest_callback_time: Timestamp,
}

impl Channel {
    /// Returns the state after power-on.
    fn new(spec: ChannelSpec, values: Vec<i32>) -> Channel {
        let threshold_size = 2 * spec.layout.chars().map(get_field_size).sum::<usize>();
        let (configuration, reported_values) = match spec.callback_mode {
            CallbackMode::Unconfigured => (vec![], Some(values.clone())),
            CallbackMode::EnableFlag => (vec![0], Some(values.clone())),
            CallbackMode::Period => (vec![0; 4], None),
            CallbackMode::OnChange => (vec![0; 5], Some(vec![0; values.len()])),
            CallbackMode::Threshold => {
                ([&[0, 0, 0, 0, 0, b'x'], &vec![0; threshold_size][..]].concat(), None)
            }
        };
        Channel {
            spec,
            values,
            start_up_values: None,
            configuration,
            reported_values,
            earliest_callback_time: Timestamp::MIN,
        }
    }

    fn output_values(&self) -> &Vec<i32> {
        self.start_up_values.as_ref().unwrap_or(&self.values)
    }

    fn callback_period(&self) -> DurationMs {
        self.configuration.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes).into())
    }

    fn is_callback_enabled(&self) -> bool {
        self.spec.callback_mode == CallbackMode::Unconfigured
            || self.configuration == [1]
            || self.callback_period() > 0
    }

    fn encode_values(&self) -> Vec<u8> {
        let fields = self.spec.layout.chars().zip(self.output_values());
        fields
            .flat_map(|(format, value)| value.to_le_bytes().into_iter().take(get_field_size(format)))
            .collect()
    }

    /// Returns `None` if the request is not addressed to this channel.
    fn call_function(&mut self, function_id: u8, payload: &[u8]) -> Option<Result<Vec<u8>, ErrorCode>> {
        let ChannelSpec { getter_id, config_setter_id, callback_mode, input_index, .. } = self.spec;
        let payload = payload.strip_prefix(input_index.as_slice())?;
        if function_id == getter_id {
            Some(Ok(self.encode_values()))
        } else if callback_mode == CallbackMode::Unconfigured {
            None
        } else if function_id == config_setter_id {
            Some(self.set_configuration(payload).map(|()| Vec::new()))
        } else {
            (function_id == config_setter_id + 1).then(|| Ok(self.configuration.clone()))
        }
    }

    fn set_configuration(&mut self, payload: &[u8]) -> Result<(), ErrorCode> {
        let has_valid_option =
            payload.get(THRESHOLD_OPTION_OFFSET).is_none_or(|option| THRESHOLD_OPTIONS.contains(option));
        if payload.len() != self.configuration.len() || !has_valid_option {
            return Err(ErrorCode::InvalidParameter);
        }
        self.configuration = payload.to_vec();
        Ok(())
    }

    fn satisfies_threshold(&self) -> bool {
        let Some([option, bounds @ ..]) = self.configuration.get(THRESHOLD_OPTION_OFFSET..) else {
            return true;
        };
        let decode_bound = |bytes: &[u8]| match bytes.first_chunk() {
            Some(bytes) => i32::from_le_bytes(*bytes),
            None if self.spec.layout == "h" => i16::from_le_bytes([bytes[0], bytes[1]]).into(),
            None => u16::from_le_bytes([bytes[0], bytes[1]]).into(),
        };
        let (min, max) = bounds.split_at(bounds.len() / 2);
        let value = self.output_values()[0];
        match option {
            b'o' => !(decode_bound(min)..=decode_bound(max)).contains(&value),
            b'i' => (decode_bound(min)..=decode_bound(max)).contains(&value),
            b'<' => value < decode_bound(min),
            b'>' => value > decode_bound(min),
            _ => true,
        }
    }

    fn next_callback_time(&self) -> Option<Timestamp> {
        let fires_without_change = self.configuration.get(VALUE_HAS_TO_CHANGE_OFFSET) == Some(&0);
        let is_pending = self.is_callback_enabled()
            && (fires_without_change || self.reported_values.as_ref() != Some(self.output_values()))
            && self.satisfies_threshold();
        is_pending.then_some(self.earliest_callback_time)
    }
}

pub(crate) struct Bricklet {
    pub sensor: Sensor,
    pub channels: Vec<Channel>,
    /// The setter's function ID and the current value of each setting that is not a callback configuration.
    settings: Vec<(u8, Vec<u8>)>,
    /// Set from power-on until that measurement.
    first_measurement_time: Option<Timestamp>,
}

impl Bricklet {
    pub fn new(sensor: Sensor, scenario_value: i32) -> Bricklet {
        let specs = sensor.model.firmware().channels;
        let channels =
            specs.into_iter().map(|spec| Channel::new(spec, spec.baseline_values.to_vec())).collect();
        let mut bricklet = Bricklet { sensor, channels, settings: Vec::new(), first_measurement_time: None };
        bricklet.apply_scenario_value(scenario_value);
        bricklet.reset_configuration();
        bricklet
    }

    /// Restores the power-on configuration, and keeps the measured values.
    fn reset_configuration(&mut self) {
        for channel in &mut self.channels {
            *channel = Channel::new(channel.spec, channel.values.clone());
        }
        let defaults = self.sensor.model.firmware().default_settings;
        self.settings = defaults.iter().map(|(setter_id, value)| (*setter_id, value.to_vec())).collect();
    }

    /// Resets the configuration, and reports the model's start-up values until its first measurement.
    pub fn power_on(&mut self, now: Timestamp) {
        self.reset_configuration();
        let (duration, start_up_values) = self.sensor.model.get_start_up();
        self.first_measurement_time = Some(now + duration);
        for (channel, value) in self.channels.iter_mut().zip(start_up_values) {
            channel.start_up_values = Some(vec![*value; channel.values.len()]);
        }
    }

    /// Makes the first measurement if it is due at `now`.
    pub fn finish_start_up(&mut self, now: Timestamp) {
        if self.first_measurement_time.take_if(|time| *time <= now).is_some() {
            self.channels.iter_mut().for_each(|channel| channel.start_up_values = None);
        }
    }

    /// Sets the first field of each channel to its baseline plus `scenario_value`. Boolean status channels are
    /// not affected.
    pub fn apply_scenario_value(&mut self, scenario_value: i32) {
        for channel in self.channels.iter_mut().filter(|channel| !channel.spec.layout.starts_with('?')) {
            channel.values[0] = channel.spec.baseline_values[0] + scenario_value;
        }
    }

    pub fn has_all_callbacks_enabled(&self) -> bool {
        self.channels.iter().all(Channel::is_callback_enabled)
    }

    /// Returns the payload of the response.
    pub fn call_function(&mut self, function_id: u8, payload: &[u8]) -> Result<Vec<u8>, ErrorCode> {
        if let Some(result) =
            self.channels.iter_mut().find_map(|channel| channel.call_function(function_id, payload))
        {
            return result;
        }
        match self
            .settings
            .iter_mut()
            .find(|(setter_id, _)| [*setter_id, setter_id + 1].contains(&function_id))
        {
            Some((setter_id, value)) if *setter_id != function_id => Ok(value.clone()),
            Some((_, value)) if value.len() != payload.len() => Err(ErrorCode::InvalidParameter),
            Some((_, value)) => {
                value.copy_from_slice(payload);
                Ok(Vec::new())
            }
            None if self.sensor.model.is_recalibrate_function(function_id) => Ok(Vec::new()),
            None => Err(ErrorCode::FunctionNotSupported),
        }
    }

    /// The due time and the channel index of the next callback, if the values do not change. It may be overdue.
    pub fn next_callback(&self) -> Option<(Timestamp, usize)> {
        self.channels
            .iter()
            .enumerate()
            .filter_map(|(index, channel)| Some((channel.next_callback_time()?, index)))
            .min()
    }

    /// Marks the channel's values as reported at `now`, and returns the callback's function ID and payload.
    pub fn fire_callback(&mut self, channel_index: usize, now: Timestamp) -> (u8, Vec<u8>) {
        let channel = &mut self.channels[channel_index];
        let value = channel.values[0];
        let previous_value =
            channel.reported_values.replace(channel.output_values().clone()).map_or(0, |values| values[0]);
        channel.earliest_callback_time = now + channel.callback_period();
        let ChannelSpec { callback_id, input_index, .. } = channel.spec;
        match self.sensor.model {
            model if model.is_motion_detector() => (callback_id + u8::from(value == 0), Vec::new()),
            // The payload is a bit mask of the changed inputs, followed by a bit mask of all inputs.
            BrickletModel::IndustrialDigitalIn4V2 => {
                (callback_id, vec![(previous_value ^ value) as u8, value as u8])
            }
            _ => (callback_id, [input_index.as_slice(), &channel.encode_values()].concat()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SET_CALLBACK_CONFIGURATION: u8 = 2;

    fn create_bricklet(model: BrickletModel, scenario_value: i32) -> Bricklet {
        Bricklet::new(Sensor { uid: "a".into(), model, label: String::new() }, scenario_value)
    }

    #[test]
    fn callback_requires_a_period_and_a_changed_value_and_respects_the_period() {
        let mut bricklet = create_bricklet(BrickletModel::Temperature, -500);
        assert_eq!(bricklet.next_callback(), None);
        bricklet.call_function(SET_CALLBACK_CONFIGURATION, &100_u32.to_le_bytes()).unwrap();
        assert_eq!(bricklet.fire_callback(0, Timestamp::from_millis(1000)), (8, vec![0x0c, 0xfe]));
        bricklet.call_function(SET_CALLBACK_CONFIGURATION, &100_u32.to_le_bytes()).unwrap();
        assert_eq!(bricklet.next_callback(), None);
        bricklet.apply_scenario_value(0);
        assert_eq!(bricklet.next_callback(), Some((Timestamp::from_millis(1100), 0)));
    }

    #[test]
    fn threshold_suppresses_callbacks_and_an_unknown_option_is_rejected() {
        let mut bricklet = create_bricklet(BrickletModel::TemperatureV2, -1);
        // A period of 1 ms, on change, with a minimum of -1.
        let encode_configuration = |option| [1, 0, 0, 0, 1, option, 0xff, 0xff, 0, 0];
        let result = bricklet.call_function(SET_CALLBACK_CONFIGURATION, &encode_configuration(b'='));
        assert_eq!(result, Err(ErrorCode::InvalidParameter));

        bricklet.call_function(SET_CALLBACK_CONFIGURATION, &encode_configuration(b'>')).unwrap();
        assert_eq!(
            bricklet.call_function(SET_CALLBACK_CONFIGURATION + 1, &[]).unwrap(),
            encode_configuration(b'>')
        );
        assert_eq!(bricklet.next_callback(), None);
        bricklet.apply_scenario_value(0);
        assert!(bricklet.next_callback().is_some());
    }
}
