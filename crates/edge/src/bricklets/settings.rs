//! The settings that affect a bricklet's values and that it loses without power.

use std::ops::RangeInclusive;

use pastey::paste;
use tinkerforge::{
    ip_connection::IpConnection, multi_touch_bricklet::MultiTouchBricklet,
    multi_touch_v2_bricklet::MultiTouchV2Bricklet,
};

use crate::channel::{PendingResponse, RawValues, map_response};

/// The key of the setting whose values have names, and those names in the order of their numbers.
pub(crate) const THERMOCOUPLE_TYPE_KEY: &str = "thermocouple_type";
pub(crate) const THERMOCOUPLE_TYPES: [&str; 8] = ["B", "E", "J", "K", "N", "R", "S", "T"];

pub(crate) struct Setting {
    /// The name in the configuration file and in the outbox.
    pub key: &'static str,
    /// The value after power-up.
    pub default: i64,
    pub range: RangeInclusive<i64>,
}

/// The settings that one getter reads and one setter writes. Both take the UID, and neither waits for a response.
pub(crate) struct SettingGroup {
    pub settings: &'static [Setting],
    pub get: fn(&str, &IpConnection) -> PendingResponse<RawValues>,
    pub set: fn(&str, &IpConnection, &[i64]),
}

/// Builds the [`SettingGroup`] for the functions `get_<$name>` and `set_<$name>` of the `tinkerforge` module
/// `<$module>_bricklet`. A getter that returns a struct needs its fields, in the order of the setter's arguments.
macro_rules! group {
    ($module:ident, $name:ident: $key:literal = $default:literal in $range:expr) => {
        group!(@build $module, $name, [value: $key = $default in $range], |value| vec![value.into()])
    };
    ($module:ident, $name:ident { $($field:ident: $key:tt = $default:literal in $range:expr),+ $(,)? }) => {
        group!(@build $module, $name, [$($field: $key = $default in $range),+],
            |response| vec![$(response.$field.into()),+])
    };
    (@build $module:ident, $name:ident, [$($field:ident: $key:tt = $default:literal in $range:expr),+], $convert:expr) => {
        paste! {{
            use tinkerforge::[<$module _bricklet>]::[<$module:camel Bricklet>] as Device;
            SettingGroup {
                settings: &[$(Setting { key: $key, default: $default, range: $range }),+],
                get: |uid, connection| map_response(Device::new(uid, connection).[<get_ $name>](), $convert),
                set: |uid, connection, values| {
                    if let &[$($field),+] = values {
                        drop(Device::new(uid, connection).[<set_ $name>]($($field as _),+));
                    }
                },
            }
        }}
    };
}

/// The sensitivity of a Multi Touch bricklet, which is recalibrated after each change.
macro_rules! electrode_sensitivity {
    ($device_type:ident) => {
        SettingGroup {
            settings: &[Setting { key: "sensitivity", default: 181, range: 5..=201 }],
            get: |uid, connection| {
                map_response($device_type::new(uid, connection).get_electrode_sensitivity(), |value| {
                    vec![value.into()]
                })
            },
            set: |uid, connection, values| {
                let device = $device_type::new(uid, connection);
                drop((device.set_electrode_sensitivity(values[0] as u8), device.recalibrate()));
            },
        }
    };
}

macro_rules! ptc_groups {
    ($module:ident) => {
        &[
            group!($module, wire_mode: "wire_mode" = 2 in 2..=4),
            group!($module, noise_rejection_filter: "filter" = 0 in 0..=1),
            group!($module, moving_average_configuration {
                moving_average_length_resistance: "resistance_average" = 1 in 1..=1000,
                moving_average_length_temperature: "temperature_average" = 40 in 1..=1000,
            }),
        ]
    };
}

pub(super) const TEMPERATURE: &[SettingGroup] = &[group!(temperature, i2c_mode: "i2c_mode" = 0 in 0..=1)];

pub(super) const SOUND_PRESSURE_LEVEL: &[SettingGroup] = &[group!(sound_pressure_level, configuration {
    fft_size: "fft_size" = 3 in 0..=3,
    weighting: "weighting" = 0 in 0..=5,
})];

pub(super) const MOTION_DETECTOR_V2: &[SettingGroup] =
    &[group!(motion_detector_v2, sensitivity: "sensitivity" = 50 in 0..=100)];

pub(super) const MULTI_TOUCH: &[SettingGroup] = &[
    group!(multi_touch, electrode_config: "electrodes" = 0x1fff in 0..=0x1fff),
    electrode_sensitivity!(MultiTouchBricklet),
];

pub(super) const MULTI_TOUCH_V2: &[SettingGroup] = &[
    SettingGroup {
        settings: &[Setting { key: "electrodes", default: 0x1fff, range: 0..=0x1fff }],
        get: |uid, connection| {
            map_response(MultiTouchV2Bricklet::new(uid, connection).get_electrode_config(), |flags| {
                vec![flags.iter().rfold(0, |mask, flag| 2 * mask + i64::from(*flag))]
            })
        },
        set: |uid, connection, values| {
            let flags = std::array::from_fn(|bit| values[0] >> bit & 1 == 1);
            drop(MultiTouchV2Bricklet::new(uid, connection).set_electrode_config(flags));
        },
    },
    electrode_sensitivity!(MultiTouchV2Bricklet),
];

pub(super) const HUMIDITY_V2: &[SettingGroup] = &[
    group!(humidity_v2, moving_average_configuration {
        moving_average_length_humidity: "humidity_average" = 5 in 1..=1000,
        moving_average_length_temperature: "temperature_average" = 5 in 1..=1000,
    }),
    group!(humidity_v2, samples_per_second: "rate" = 3 in 0..=5),
];

pub(super) const AMBIENT_LIGHT_V3: &[SettingGroup] = &[group!(ambient_light_v3, configuration {
    illuminance_range: "range" = 3 in 0..=6,
    integration_time: "integration_time" = 2 in 0..=7,
})];

pub(super) const BAROMETER_V2: &[SettingGroup] = &[
    group!(barometer_v2, reference_air_pressure: "reference_air_pressure" = 1_013_250 in 260_000..=1_260_000),
    group!(barometer_v2, moving_average_configuration {
        moving_average_length_air_pressure: "air_pressure_average" = 100 in 1..=1000,
        moving_average_length_temperature: "temperature_average" = 100 in 1..=1000,
    }),
    group!(barometer_v2, sensor_configuration {
        data_rate: "rate" = 4 in 0..=5,
        air_pressure_low_pass_filter: "filter" = 1 in 0..=2,
    }),
];

pub(super) const CO2_V2: &[SettingGroup] = &[group!(co2_v2, air_pressure: "air_pressure" = 0 in 0..=1200)];

pub(super) const INDUSTRIAL_PTC: &[SettingGroup] = ptc_groups!(industrial_ptc);

pub(super) const PTC_V2: &[SettingGroup] = ptc_groups!(ptc_v2);

pub(super) const THERMOCOUPLE_V2: &[SettingGroup] = &[group!(thermocouple_v2, configuration {
    averaging: "average" = 16 in 1..=16,
    thermocouple_type: THERMOCOUPLE_TYPE_KEY = 3 in 0..=7,
    filter: "filter" = 0 in 0..=1,
})];

pub(super) const VOLTAGE_CURRENT_V2: &[SettingGroup] = &[group!(voltage_current_v2, configuration {
    averaging: "average" = 3 in 0..=7,
    voltage_conversion_time: "voltage_conversion_time" = 4 in 0..=7,
    current_conversion_time: "current_conversion_time" = 4 in 0..=7,
})];

pub(super) const DISTANCE_IR_V2: &[SettingGroup] =
    &[group!(distance_ir_v2, moving_average_configuration: "average" = 25 in 1..=1000)];

pub(super) const DISTANCE_US_V2: &[SettingGroup] =
    &[group!(distance_us_v2, update_rate: "rate" = 0 in 0..=1)];

pub(super) const LOAD_CELL_V2: &[SettingGroup] = &[
    group!(load_cell_v2, moving_average: "average" = 4 in 1..=100),
    group!(load_cell_v2, configuration { rate: "rate" = 0 in 0..=1, gain: "gain" = 0 in 0..=2 }),
];

pub(super) const ACCELEROMETER_V2: &[SettingGroup] = &[
    group!(accelerometer_v2, configuration { data_rate: "rate" = 7 in 0..=15, full_scale: "range" = 0 in 0..=2 }),
    group!(accelerometer_v2, filter_configuration {
        iir_bypass: "iir_bypass" = 0 in 0..=1,
        low_pass_filter: "filter" = 0 in 0..=1,
    }),
];

pub(super) const INDUSTRIAL_DUAL_0_20MA_V2: &[SettingGroup] = &[
    group!(industrial_dual_0_20ma_v2, sample_rate: "rate" = 3 in 0..=3),
    group!(industrial_dual_0_20ma_v2, gain: "gain" = 0 in 0..=3),
];
