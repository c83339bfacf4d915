//! The function IDs and payload layouts of each simulated bricklet model.

use tidemill_core::{DurationMs, SECOND};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BrickletModel {
    Temperature,
    TemperatureV2,
    SoundIntensity,
    SoundPressureLevel,
    MotionDetector,
    MotionDetectorV2,
    MultiTouch,
    MultiTouchV2,
    HumidityV2,
    AmbientLightV3,
    BarometerV2,
    AirQuality,
    Co2V2,
    ParticulateMatter,
    IndustrialPtc,
    PtcV2,
    ThermocoupleV2,
    VoltageCurrentV2,
    EnergyMonitor,
    IndustrialDigitalIn4V2,
    DistanceIrV2,
    DistanceUsV2,
    LoadCellV2,
    AccelerometerV2,
    IndustrialDual020maV2,
    /// An actuator without any channel, which the edge does not record.
    RgbLedV2,
}

/// The parameters of a callback's configuration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallbackMode {
    /// No parameters: the callback fires on every change.
    Unconfigured,
    /// A boolean that enables the callback.
    EnableFlag,
    /// A period.
    Period,
    /// A period and `value_has_to_change`.
    OnChange,
    /// A period, `value_has_to_change` and a threshold.
    Threshold,
}

/// One getter and its callback.
#[derive(Clone, Copy)]
pub(crate) struct ChannelSpec {
    pub getter_id: u8,
    /// The function that sets the callback configuration. The next function ID reads it.
    pub config_setter_id: u8,
    pub callback_id: u8,
    pub callback_mode: CallbackMode,
    /// One format character of Python's `struct` module for each field of the payload.
    pub layout: &'static str,
    /// The raw values while the scenario's value is 0.
    pub baseline_values: &'static [i32],
    /// For channels that share their function IDs, the first payload byte, which selects the channel.
    pub input_index: Option<u8>,
}

impl ChannelSpec {
    const fn new(
        [getter_id, config_setter_id, callback_id]: [u8; 3],
        callback_mode: CallbackMode,
        layout: &'static str,
        baseline_values: &'static [i32],
    ) -> ChannelSpec {
        ChannelSpec {
            getter_id,
            config_setter_id,
            callback_id,
            callback_mode,
            layout,
            baseline_values,
            input_index: None,
        }
    }
}

/// The function ID of a setter, and the setting's value at power-on. The next function ID reads the setting.
pub(crate) type DefaultSetting = (u8, &'static [u8]);

const PTC_SETTINGS: &[DefaultSetting] = &[(9, &[0]), (12, &[2]), (14, &[1, 0, 40, 0])];

pub(crate) struct Firmware {
    device_identifier: u16,
    pub channels: Vec<ChannelSpec>,
    pub default_settings: &'static [DefaultSetting],
}

impl BrickletModel {
    #[rustfmt::skip]
    pub(crate) fn firmware(self) -> Firmware {
        use CallbackMode::*;
        // Each channel with a threshold occupies four consecutive function IDs.
        let threshold_channel = |index: u8, layout, baseline_values| {
            ChannelSpec::new([1, 2, 4].map(|id| 4 * index + id), Threshold, layout, baseline_values)
        };
        let ptc_channels =
            vec![threshold_channel(0, "i", &[-1850]), ChannelSpec::new([11, 16, 18], EnableFlag, "?", &[1])];
        let (device_identifier, channels, default_settings): (_, _, &[DefaultSetting]) = match self {
            Self::Temperature => (216, vec![ChannelSpec::new([1, 2, 8], Period, "h", &[0])], &[(10, &[0])]),
            Self::TemperatureV2 => (2113, vec![threshold_channel(0, "h", &[0])], &[]),
            Self::SoundIntensity => (238, vec![ChannelSpec::new([1, 2, 8], Period, "H", &[0])], &[]),
            Self::SoundPressureLevel => (290, vec![threshold_channel(0, "H", &[0])], &[(9, &[3, 0])]),
            Self::MotionDetector => (233, vec![ChannelSpec::new([1, 0, 2], Unconfigured, "B", &[0])], &[]),
            Self::MotionDetectorV2 => (292, vec![
                ChannelSpec::new([1, 0, 6], Unconfigured, "B", &[0]),
            ], &[(2, &[50])]),
            Self::MultiTouch => (234, vec![
                ChannelSpec::new([1, 0, 5], Unconfigured, "H", &[0]),
            ], &[(3, &[0xff, 0x1f]), (6, &[181])]),
            Self::MultiTouchV2 => (2129, vec![
                ChannelSpec::new([1, 2, 4], OnChange, "H", &[0]),
            ], &[(6, &[0xff, 0x1f]), (8, &[181])]),
            Self::HumidityV2 => (283, vec![
                threshold_channel(0, "H", &[4150]),
                threshold_channel(1, "h", &[2130]),
            ], &[(11, &[5, 0, 5, 0]), (13, &[3])]),
            Self::AmbientLightV3 => (2131, vec![threshold_channel(0, "I", &[45_000])], &[(5, &[3, 2])]),
            Self::BarometerV2 => (2117, vec![
                threshold_channel(0, "i", &[1_003_250]),
                threshold_channel(1, "i", &[83_500]),
                threshold_channel(2, "i", &[2210]),
            ], &[(13, &[100, 0, 100, 0]), (15, &[0x02, 0x76, 0x0f, 0]), (19, &[4, 1])]),
            Self::AirQuality => (297, vec![
                ChannelSpec::new([1, 4, 6], OnChange, "iBiii", &[57, 3, 2180, 4220, 100_330]),
            ], &[]),
            Self::Co2V2 => (2147, vec![
                ChannelSpec::new([1, 6, 8], OnChange, "HhH", &[640, 2240, 3980]),
            ], &[(2, &[0, 0])]),
            Self::ParticulateMatter => (2110, vec![
                ChannelSpec::new([1, 6, 10], OnChange, "HHH", &[11, 14, 19]),
                ChannelSpec::new([2, 8, 11], OnChange, "HHHHHH", &[1800, 520, 90, 30, 20, 10]),
            ], &[(3, &[1])]),
            Self::IndustrialPtc => (2164, ptc_channels, PTC_SETTINGS),
            Self::PtcV2 => (2101, ptc_channels, PTC_SETTINGS),
            Self::ThermocoupleV2 => (2109, vec![
                threshold_channel(0, "i", &[18_025]),
                ChannelSpec::new([7, 0, 8], Unconfigured, "??", &[0, 0]),
            ], &[(5, &[16, 3, 0])]),
            Self::VoltageCurrentV2 => (2105, vec![
                threshold_channel(0, "i", &[-1500]),
                threshold_channel(1, "i", &[12_100]),
                threshold_channel(2, "i", &[18_150]),
            ], &[(13, &[3, 4, 4])]),
            Self::EnergyMonitor => (2152, vec![
                ChannelSpec::new([1, 8, 10], OnChange, "iiiiiiHH",
                    &[23_010, 215, 123_456, 47_000, 49_470, -15_440, 950, 4999]),
            ], &[]),
            Self::IndustrialDigitalIn4V2 => (2100, vec![
                ChannelSpec::new([1, 4, 12], OnChange, "B", &[0]),
            ], &[]),
            Self::DistanceIrV2 => (2125, vec![threshold_channel(0, "H", &[420])], &[(9, &[25, 0])]),
            Self::DistanceUsV2 => (299, vec![threshold_channel(0, "H", &[2350])], &[(5, &[0])]),
            Self::LoadCellV2 => (2104, vec![threshold_channel(0, "i", &[1250])], &[(5, &[4, 0]), (11, &[0, 0])]),
            Self::AccelerometerV2 => (2130, vec![
                ChannelSpec::new([1, 4, 8], OnChange, "iii", &[120, -340, 9990]),
            ], &[(2, &[7, 0]), (13, &[0, 0])]),
            Self::IndustrialDual020maV2 => (2120, vec![
                ChannelSpec { input_index: Some(0), ..threshold_channel(0, "i", &[12_000_000]) },
                ChannelSpec { input_index: Some(1), ..threshold_channel(0, "i", &[4_500_000]) },
            ], &[(5, &[3]), (7, &[0])]),
            Self::RgbLedV2 => (2127, vec![], &[]),
        };
        Firmware { device_identifier, channels, default_settings }
    }

    /// Returns the time from power-on to the first measurement, and until then the value of every field of the
    /// first channels. A model that is not listed measures at once.
    pub(crate) fn get_start_up(self) -> (DurationMs, &'static [i32]) {
        match self {
            Self::HumidityV2 => (SECOND, &[0, -4000]),
            Self::Co2V2 => (3 * SECOND, &[0]),
            Self::BarometerV2 => (SECOND, &[0, 44_330_000, 0]),
            Self::AirQuality | Self::TemperatureV2 | Self::IndustrialPtc | Self::PtcV2 => (SECOND, &[0]),
            _ => (0, &[]),
        }
    }

    /// Tinkerforge's device identifier.
    pub fn identifier(self) -> u16 {
        self.firmware().device_identifier
    }

    /// A motion detector's callbacks have no payload. `callback_id` starts a detection, and the next ID ends it.
    pub fn is_motion_detector(self) -> bool {
        matches!(self, Self::MotionDetector | Self::MotionDetectorV2)
    }

    pub(crate) fn is_recalibrate_function(self, function_id: u8) -> bool {
        matches!((self, function_id), (Self::MultiTouch, 2) | (Self::MultiTouchV2, 5))
    }
}
