//! The display names of the bricklet types that are not recorded. Most are actuators or are discontinued.

/// Expands to the device identifier and the display name of each listed bricklet module.
macro_rules! display_names {
    ($($device:ident)+) => { pastey::paste! {
        &[$({
            use tinkerforge::[<$device _bricklet>]::[<$device:camel Bricklet>] as Device;
            (Device::DEVICE_IDENTIFIER, Device::DEVICE_DISPLAY_NAME)
        }),+]
    }};
}

const DISPLAY_NAMES: &[(u16, &str)] = display_names! {
    accelerometer ambient_light ambient_light_v2 analog_in analog_in_v2 analog_in_v3 analog_out
    analog_out_v2 analog_out_v3 barometer can can_v2 co2 color color_v2 compass current12 current25 dc_v2
    distance_ir distance_us dmx dual_button dual_button_v2 dual_relay dust_detector e_paper_296x128 gps
    gps_v2 gps_v3 hall_effect hall_effect_v2 humidity imu_v3 industrial_analog_out industrial_analog_out_v2
    industrial_counter industrial_digital_in_4 industrial_digital_out_4 industrial_digital_out_4_v2
    industrial_dual_0_20ma industrial_dual_ac_in industrial_dual_ac_relay industrial_dual_analog_in
    industrial_dual_analog_in_v2 industrial_dual_relay industrial_quad_relay industrial_quad_relay_v2 io16
    io16_v2 io4 io4_v2 isolator joystick joystick_v2 laser_range_finder laser_range_finder_v2 lcd_128x64
    lcd_16x2 lcd_20x4 led_strip led_strip_v2 line linear_poti linear_poti_v2 load_cell moisture
    motorized_linear_poti nfc nfc_rfid oled_128x64 oled_128x64_v2 oled_64x48 one_wire outdoor_weather
    performance_dc piezo_buzzer piezo_speaker piezo_speaker_v2 ptc real_time_clock real_time_clock_v2
    remote_switch remote_switch_v2 rgb_led rgb_led_button rgb_led_matrix rgb_led_v2 rotary_encoder
    rotary_encoder_v2 rotary_poti rotary_poti_v2 rs232 rs232_v2 rs485 segment_display_4x7
    segment_display_4x7_v2 servo_v2 silent_stepper_v2 solid_state_relay solid_state_relay_v2 temperature_ir
    temperature_ir_v2 thermal_imaging thermocouple tilt uv_light uv_light_v2 voltage voltage_current
    xmc1400_breakout
};

/// Returns a name for messages about an unsupported device, or `None` for a Brick, which is not a sensor.
pub(crate) fn describe_unsupported_device(device_identifier: u16) -> Option<String> {
    let is_brick = matches!(device_identifier, ..20 | 111..=115);
    if is_brick {
        return None;
    }
    let entry = DISPLAY_NAMES.iter().find(|(identifier, _)| *identifier == device_identifier);
    Some(
        entry.map_or_else(|| format!("a device of type {device_identifier}"), |(_, name)| (*name).to_owned()),
    )
}
