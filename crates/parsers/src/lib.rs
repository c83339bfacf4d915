//! Parsers for the text that users, devices and files supply: numbers, units, states, timestamps, durations
//! and line protocol. This crate has no I/O and no clock.

pub mod datetime;
mod duration;
pub mod line_protocol;
mod names;
pub mod numbers;
mod time_expression;
mod values;

pub use duration::{
    DurationError, parse_duration, parse_hold_timeout, parse_max_duration, parse_positive_duration,
    parse_std_duration, parse_step,
};
pub use names::{normalize_unit, sanitize_name_segment};
pub use time_expression::{TimeParseError, parse_period, parse_time_zone, parse_timestamp};
pub use values::{is_missing_value, parse_state};
