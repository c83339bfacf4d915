//! Parses and validates the timestamps in messages. Each error is the reason why a timestamp is unusable.

use tidemill_core::{DAY, Timestamp};
use tidemill_parsers::datetime::{ParsedDateTime, parse_epoch, resolve_local_time};

use crate::{mapping::TimeMapping, server_clock::CLOCK_TOLERANCE};

/// 2001-01-01. A device clock that was never set starts in 1970 or 2000.
const MIN_DEVICE_TIME: Timestamp = Timestamp::from_millis(11_323 * DAY);

/// A number below this magnitude that is not an epoch time is taken for the uptime of a device without a set
/// clock.
const MAX_UPTIME_VALUE: f64 = 1e8;

const CLOCK_NOT_SET: &str = "the device's clock is not set";

pub(crate) fn validate_device_time(device_time: Timestamp) -> Result<Timestamp, &'static str> {
    if device_time < MIN_DEVICE_TIME { Err(CLOCK_NOT_SET) } else { Ok(device_time) }
}

pub(crate) fn parse_device_time(
    text: &str,
    mapping: &TimeMapping,
    received_at: Timestamp,
) -> Result<Timestamp, &'static str> {
    let parsed = match &mapping.format {
        Some(format) => ParsedDateTime::parse_with_format(text, format),
        None => ParsedDateTime::parse(text),
    };
    let Some(parsed) = parsed.filter(|parsed| parsed.has_date() && parsed.time_of_day.is_some()) else {
        return match parse_epoch(text) {
            Some(device_time) => validate_device_time(device_time),
            None if text.parse::<f64>().is_ok_and(|number| number.abs() < MAX_UPTIME_VALUE) => {
                Err(CLOCK_NOT_SET)
            }
            None => Err("the timestamp cannot be parsed; set time.format in the mapping"),
        };
    };
    let civil_time = parsed
        .to_unambiguous_civil()
        .ok_or("the order of day and month in the timestamp is ambiguous; set time.format in the mapping")?;
    if civil_time.year() <= 2000 {
        return Err(CLOCK_NOT_SET);
    }
    let [earlier, later] =
        resolve_local_time(civil_time, parsed.offset, mapping.time_zone.as_ref().map(|zone| &zone.0))
            .ok_or("the timestamp has no time zone; set timezone under [gateway]")?;
    // At the end of daylight saving time, a local time occurs twice.
    let nearest = if (earlier - received_at).abs() <= (later - received_at).abs() { earlier } else { later };
    let is_current = |time: Timestamp| (time - received_at).abs() <= CLOCK_TOLERANCE;
    if !is_current(nearest)
        && let Some(factory_zone) = &mapping.factory_time_zone
        && resolve_local_time(civil_time, parsed.offset, Some(&factory_zone.0))
            .is_some_and(|times| times.into_iter().any(is_current))
    {
        return Err("the device's clock is in its factory time zone, not in the configured one");
    }
    validate_device_time(nearest)
}
