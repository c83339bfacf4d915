//! One entry for each supported bricklet type. The `tinkerforge` crate supplies the identifiers, names and layouts.

use std::{ops::RangeInclusive, time::Duration};

use pastey::paste;
use tinkerforge::industrial_dual_0_20ma_v2_bricklet::IndustrialDual020maV2Bricklet;

use super::{
    settings,
    spec::{BrickletChannels, BrickletSpec, Metric},
};
use crate::channel::{Channel, RawValues};

// Arguments of Tinkerforge's callback configuration.
const VALUE_HAS_TO_CHANGE: bool = true;
const NO_THRESHOLD: char = 'x';

/// The callback period of event sensors. A press and a release within one period are not reported.
const EVENT_PERIOD_MS: u32 = 10;
const FAST_PERIOD_MS: u32 = 100;
const SLOW_PERIOD_MS: u32 = 1000;

const TEMPERATURE: Metric = Metric::stream("temperature", "°C", 100.0);
const HUMIDITY: Metric = Metric::stream("humidity", "%RH", 100.0);
const DISTANCE: Metric = Metric::stream("distance", "mm", 1.0);

#[rustfmt::skip]
const TOUCH_METRICS: &[Metric] = &[
    Metric::event("touch_0"), Metric::event("touch_1"), Metric::event("touch_2"), Metric::event("touch_3"),
    Metric::event("touch_4"), Metric::event("touch_5"), Metric::event("touch_6"), Metric::event("touch_7"),
    Metric::event("touch_8"), Metric::event("touch_9"), Metric::event("touch_10"), Metric::event("touch_11"),
    Metric::event("proximity"),
];

/// The maximum raw illuminance for each value of the `illuminance_range` setting. Above it, the sensor reports the
/// maximum plus one, and it reports 0 when it is saturated.
const MAX_ILLUMINANCE_BY_RANGE: [i64; 6] = [6_400_000, 3_200_000, 1_600_000, 800_000, 130_000, 60_000];

// The measurement ranges of the temperature probes, in 1/100 °C.
const PTC_RANGE: RangeInclusive<i64> = -24_600..=84_900;
const THERMOCOUPLE_RANGE: RangeInclusive<i64> = -21_000..=180_000;

fn convert_scalar(value: impl Into<i64>) -> RawValues {
    vec![value.into()]
}

fn convert_flags<const N: usize>(flags: [bool; N]) -> RawValues {
    flags.map(i64::from).to_vec()
}

/// Returns the bounds of `range` if `is_operational`, and otherwise those of an empty range.
fn encode_valid_range(is_operational: bool, range: RangeInclusive<i64>) -> RawValues {
    if is_operational { vec![*range.start(), *range.end()] } else { vec![1, 0] }
}

/// Opens the [`Channel`] for one quantity of `$device`. The keyword selects the bricklet's callback API:
///
/// - `unconfigured`: the callback fires on every change.
/// - `period`: the configuration is a period.
/// - `threshold`: the configuration is a period, `value_has_to_change` and a threshold.
/// - `on_change`: the configuration is a period and `value_has_to_change`. The caller supplies the conversions.
/// - `fields`: like `on_change`, for a struct with one field per metric.
/// - `motion`: separate callbacks signal the start and the end of a detection.
/// - `sensor_connected`: the valid range of a PTC bricklet, which is empty without a probe.
macro_rules! channel {
    ($device:ident, unconfigured $quantity:ident, $convert:expr) => { paste! {{
        let getter_device = $device.clone();
        Channel::from_getter(move || getter_device.[<get_ $quantity>](), $convert)
            .with_callback($device.[<get_ $quantity _callback_receiver>](), |value| Some(($convert)(value)))
    }}};
    ($device:ident, period $quantity:ident) => { paste! {{
        let config_device = $device.clone();
        channel!($device, unconfigured $quantity, convert_scalar).with_configuration(
            move |period_ms| (
                config_device.[<get_ $quantity _callback_period>](),
                config_device.[<set_ $quantity _callback_period>](period_ms),
            ),
            |period_ms| period_ms,
        )
    }}};
    ($device:ident, threshold $quantity:ident) => { paste! {{
        let config_device = $device.clone();
        channel!($device, unconfigured $quantity, convert_scalar).with_configuration(
            move |period_ms| (
                config_device.[<get_ $quantity _callback_configuration>](),
                config_device
                    .[<set_ $quantity _callback_configuration>](period_ms, VALUE_HAS_TO_CHANGE, NO_THRESHOLD, 0, 0),
            ),
            |configuration| if configuration.option == NO_THRESHOLD { configuration.period } else { 0 },
        )
    }}};
    ($device:ident, on_change $quantity:ident, $getter:ident, $convert_response:expr, $convert_callback:expr) => {
        paste! {{
            let getter_device = $device.clone();
            let config_device = $device.clone();
            Channel::from_getter(move || getter_device.$getter(), $convert_response)
                .with_callback($device.[<get_ $quantity _callback_receiver>](), $convert_callback)
                .with_configuration(
                    move |period_ms| (
                        config_device.[<get_ $quantity _callback_configuration>](),
                        config_device.[<set_ $quantity _callback_configuration>](period_ms, VALUE_HAS_TO_CHANGE),
                    ),
                    |configuration| configuration.period,
                )
        }}
    };
    ($device:ident, fields $quantity:ident: $($field:ident)+) => { paste! {
        channel!(
            $device,
            on_change $quantity,
            [<get_ $quantity>],
            |response| vec![$(response.$field.into()),+],
            |callback| Some(vec![$(callback.$field.into()),+])
        )
    }};
    ($device:ident, motion) => {{
        let getter_device = $device.clone();
        Channel::from_getter(move || getter_device.get_motion_detected(), convert_scalar).with_transition_callbacks(
            $device.get_motion_detected_callback_receiver(),
            $device.get_detection_cycle_ended_callback_receiver(),
        )
    }};
    ($device:ident, sensor_connected) => {{
        let getter_device = $device.clone();
        let config_device = $device.clone();
        let convert = |is_connected| encode_valid_range(is_connected, PTC_RANGE);
        Channel::from_getter(move || getter_device.is_sensor_connected(), convert)
            .with_callback($device.get_sensor_connected_callback_receiver(), move |is_connected| {
                Some(convert(is_connected))
            })
            .with_configuration(
                move |_| (
                    config_device.get_sensor_connected_callback_configuration(),
                    config_device.set_sensor_connected_callback_configuration(true),
                ),
                u32::from,
            )
    }};
}

/// Builds the [`BrickletSpec`] for the `tinkerforge` module `<$module>_bricklet`. `with` names its entry in
/// [`settings`].
macro_rules! bricklet {
    (
        $module:ident $(with $setting_groups:ident)?, $period_ms:expr, $metrics:expr,
        |$device:ident| $measurements:expr $(, valid_range $valid_range:expr)?
    ) => { paste! {{
        use tinkerforge::[<$module _bricklet>]::[<$module:camel Bricklet>] as Device;
        BrickletSpec {
            identifier: Device::DEVICE_IDENTIFIER,
            name: Device::DEVICE_DISPLAY_NAME,
            metrics: $metrics,
            default_period_ms: $period_ms,
            warm_up_duration: Duration::ZERO,
            unmeasured_value: None,
            setting_groups: [$(settings::$setting_groups,)? &[]][0],
            open_channels: |uid, connection| {
                let $device = Device::new(uid, connection);
                BrickletChannels {
                    measurements: $measurements.into(),
                    valid_range: [$($valid_range)?].into_iter().next(),
                }
            },
        }
    }}};
}

/// Opens one of the two inputs of a 0-20 mA bricklet, which share one getter and one callback.
fn open_current_channel(device: &IndustrialDual020maV2Bricklet, input: u8) -> Channel {
    let getter_device = device.clone();
    let config_device = device.clone();
    let get_and_set = move |period_ms| {
        (
            config_device.get_current_callback_configuration(input),
            config_device.set_current_callback_configuration(
                input,
                period_ms,
                VALUE_HAS_TO_CHANGE,
                NO_THRESHOLD,
                0,
                0,
            ),
        )
    };
    Channel::from_getter(move || getter_device.get_current(input), convert_scalar)
        .with_callback(device.get_current_callback_receiver(), move |callback| {
            (callback.channel == input).then(|| convert_scalar(callback.current))
        })
        .with_configuration(get_and_set, |configuration| {
            if configuration.option == NO_THRESHOLD { configuration.period } else { 0 }
        })
}

/// Returns `None` if the type with Tinkerforge's `device_identifier` is not supported.
pub fn find_by_identifier(device_identifier: u16) -> Option<&'static BrickletSpec> {
    BRICKLETS.iter().find(|bricklet| bricklet.identifier == device_identifier)
}

#[rustfmt::skip]
pub static BRICKLETS: &[BrickletSpec] = &[
    bricklet!(temperature with TEMPERATURE, FAST_PERIOD_MS, &[TEMPERATURE],
        |device| [channel!(device, period temperature)]),
    bricklet!(temperature_v2, FAST_PERIOD_MS, &[TEMPERATURE], |device| [channel!(device, threshold temperature)]),
    bricklet!(sound_intensity, FAST_PERIOD_MS, &[Metric::stream("sound_intensity", "", 1.0)],
        |device| [channel!(device, period intensity)]),
    bricklet!(sound_pressure_level with SOUND_PRESSURE_LEVEL, FAST_PERIOD_MS,
        &[Metric::stream("sound_level", "dB", 10.0)],
        |device| [channel!(device, threshold decibel)]),
    bricklet!(motion_detector, EVENT_PERIOD_MS, &[Metric::event("motion")], |device| [channel!(device, motion)]),
    bricklet!(motion_detector_v2 with MOTION_DETECTOR_V2, EVENT_PERIOD_MS, &[Metric::event("motion")],
        |device| [channel!(device, motion)]),
    bricklet!(multi_touch with MULTI_TOUCH, EVENT_PERIOD_MS, TOUCH_METRICS,
        |device| [channel!(device, unconfigured touch_state,
            |mask: u16| convert_flags::<13>(std::array::from_fn(|bit| mask >> bit & 1 == 1)))]),
    bricklet!(multi_touch_v2 with MULTI_TOUCH_V2, EVENT_PERIOD_MS, TOUCH_METRICS,
        |device| [channel!(device, on_change touch_state, get_touch_state, convert_flags,
            |states| Some(convert_flags(states)))]),
    bricklet!(humidity_v2 with HUMIDITY_V2, SLOW_PERIOD_MS, &[HUMIDITY, TEMPERATURE],
        |device| [channel!(device, threshold humidity), channel!(device, threshold temperature)])
        .with_unmeasured_value(1, -4000),
    bricklet!(ambient_light_v3 with AMBIENT_LIGHT_V3, SLOW_PERIOD_MS, &[Metric::stream("illuminance", "lx", 100.0)],
        |device| [channel!(device, threshold illuminance)],
        valid_range Channel::from_getter(move || device.get_configuration(), |configuration| {
            let max_illuminance = MAX_ILLUMINANCE_BY_RANGE.get(usize::from(configuration.illuminance_range));
            vec![1, max_illuminance.copied().unwrap_or(i64::MAX)]
        })),
    bricklet!(barometer_v2 with BAROMETER_V2, SLOW_PERIOD_MS,
        &[Metric::stream("air_pressure", "hPa", 1000.0), Metric::stream("altitude", "m", 1000.0), TEMPERATURE],
        |device| [
            channel!(device, threshold air_pressure),
            channel!(device, threshold altitude),
            channel!(device, threshold temperature),
        ])
        .with_unmeasured_value(0, 0),
    bricklet!(air_quality, SLOW_PERIOD_MS,
        &[Metric::stream("iaq_index", "", 1.0), Metric::stream("iaq_accuracy", "", 1.0), TEMPERATURE, HUMIDITY,
            Metric::stream("air_pressure", "hPa", 100.0)],
        |device| [channel!(device, fields all_values:
            iaq_index iaq_index_accuracy temperature humidity air_pressure)])
        .with_unmeasured_value(4, 0),
    bricklet!(co2_v2 with CO2_V2, SLOW_PERIOD_MS, &[Metric::stream("co2", "ppm", 1.0), TEMPERATURE, HUMIDITY],
        |device| [channel!(device, fields all_values: co2_concentration temperature humidity)])
        .with_unmeasured_value(0, 0),
    BrickletSpec {
        warm_up_duration: Duration::from_secs(30),
        // Tinkerforge's field `pm10` is PM1.0. While the sensor is disabled, it repeats its last values.
        ..bricklet!(particulate_matter, SLOW_PERIOD_MS,
            &[
                Metric::stream("pm1", "µg/m³", 1.0),
                Metric::stream("pm2_5", "µg/m³", 1.0),
                Metric::stream("pm10", "µg/m³", 1.0),
                Metric::stream("particles_0_3um", "/100ml", 1.0),
                Metric::stream("particles_0_5um", "/100ml", 1.0),
                Metric::stream("particles_1um", "/100ml", 1.0),
                Metric::stream("particles_2_5um", "/100ml", 1.0),
                Metric::stream("particles_5um", "/100ml", 1.0),
                Metric::stream("particles_10um", "/100ml", 1.0),
            ],
            |device| [
                channel!(device, fields pm_concentration: pm10 pm25 pm100),
                channel!(device, fields pm_count:
                    greater03um greater05um greater10um greater25um greater50um greater100um),
            ],
            valid_range Channel::from_getter(move || device.get_enable(),
                |is_enabled| encode_valid_range(is_enabled, 0..=i64::MAX)))
    },
    bricklet!(industrial_ptc with INDUSTRIAL_PTC, SLOW_PERIOD_MS, &[TEMPERATURE],
        |device| [channel!(device, threshold temperature)],
        valid_range channel!(device, sensor_connected)),
    bricklet!(ptc_v2 with PTC_V2, SLOW_PERIOD_MS, &[TEMPERATURE], |device| [channel!(device, threshold temperature)],
        valid_range channel!(device, sensor_connected)),
    bricklet!(thermocouple_v2 with THERMOCOUPLE_V2, SLOW_PERIOD_MS, &[TEMPERATURE],
        |device| [channel!(device, threshold temperature)],
        valid_range {
            let error_callbacks = device.get_error_state_callback_receiver();
            Channel::from_getter(
                move || device.get_error_state(),
                |error| encode_valid_range(!error.over_under && !error.open_circuit, THERMOCOUPLE_RANGE),
            )
            .with_callback(error_callbacks, |error| {
                Some(encode_valid_range(!error.over_under && !error.open_circuit, THERMOCOUPLE_RANGE))
            })
        }),
    bricklet!(voltage_current_v2 with VOLTAGE_CURRENT_V2, SLOW_PERIOD_MS,
        &[Metric::stream("current", "A", 1000.0), Metric::stream("voltage", "V", 1000.0),
            Metric::stream("power", "W", 1000.0)],
        |device| [
            channel!(device, threshold current),
            channel!(device, threshold voltage),
            channel!(device, threshold power),
        ]),
    bricklet!(energy_monitor, SLOW_PERIOD_MS,
        &[
            Metric::stream("voltage", "V", 100.0),
            Metric::stream("current", "A", 100.0),
            Metric::stream("energy", "Wh", 100.0),
            Metric::stream("power", "W", 100.0),
            Metric::stream("apparent_power", "VA", 100.0),
            Metric::stream("reactive_power", "var", 100.0),
            Metric::stream("power_factor", "", 1000.0),
            Metric::stream("frequency", "Hz", 100.0),
        ],
        |device| [channel!(device, fields energy_data:
            voltage current energy real_power apparent_power reactive_power power_factor frequency)]),
    bricklet!(industrial_digital_in_4_v2, EVENT_PERIOD_MS,
        &[Metric::event("input_0"), Metric::event("input_1"), Metric::event("input_2"), Metric::event("input_3")],
        |device| [channel!(device, on_change all_value, get_value, convert_flags,
            |callback| Some(convert_flags(callback.value)))]),
    bricklet!(distance_ir_v2 with DISTANCE_IR_V2, FAST_PERIOD_MS, &[DISTANCE],
        |device| [channel!(device, threshold distance)]),
    bricklet!(distance_us_v2 with DISTANCE_US_V2, FAST_PERIOD_MS, &[DISTANCE],
        |device| [channel!(device, threshold distance)]),
    bricklet!(load_cell_v2 with LOAD_CELL_V2, FAST_PERIOD_MS, &[Metric::stream("weight", "g", 1.0)],
        |device| [channel!(device, threshold weight)]),
    bricklet!(accelerometer_v2 with ACCELEROMETER_V2, FAST_PERIOD_MS,
        &[Metric::stream("acceleration_x", "g", 1e4), Metric::stream("acceleration_y", "g", 1e4),
            Metric::stream("acceleration_z", "g", 1e4)],
        |device| [channel!(device, fields acceleration: x y z)]),
    bricklet!(industrial_dual_0_20ma_v2 with INDUSTRIAL_DUAL_0_20MA_V2, SLOW_PERIOD_MS,
        &[Metric::stream("current_0", "mA", 1e6), Metric::stream("current_1", "mA", 1e6)],
        |device| [open_current_channel(&device, 0), open_current_channel(&device, 1)]),
];
