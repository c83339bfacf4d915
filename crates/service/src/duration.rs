//! The type of duration flags and configuration keys.

use std::{str::FromStr, time::Duration};

use serde::Deserialize;
use tidemill_parsers::{DurationError, parse_std_duration};

/// A duration greater than zero, parsed from text such as `500ms` or `2m`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct PositiveDuration(pub Duration);

impl FromStr for PositiveDuration {
    type Err = DurationError;

    fn from_str(text: &str) -> Result<Self, DurationError> {
        parse_std_duration(text).map(PositiveDuration)
    }
}

impl TryFrom<String> for PositiveDuration {
    type Error = DurationError;

    fn try_from(text: String) -> Result<Self, DurationError> {
        text.parse()
    }
}
