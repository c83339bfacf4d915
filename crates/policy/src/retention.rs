//! Retention periods.

use std::fmt;

use serde::{Deserialize, Serialize};
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, Timestamp, VALID_TIME_RANGE};
use tidemill_parsers::parse_max_duration;

/// How long data is retained. A shorter period compares as less.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum RetentionPeriod {
    For(DurationMs),
    #[default]
    Forever,
}

impl RetentionPeriod {
    pub fn extend_by(&mut self, extension: DurationMs) {
        if let RetentionPeriod::For(duration) = self {
            *duration += extension;
        }
    }

    /// The time before which data has expired, rounded down to a multiple of `granularity`.
    /// `None` if no valid timestamp has expired.
    pub fn cutoff(self, now: Timestamp, granularity: DurationMs) -> Option<Timestamp> {
        let RetentionPeriod::For(duration) = self else { return None };
        Some((now - duration).floor_to(granularity)).filter(|cutoff| *cutoff > VALID_TIME_RANGE.from)
    }
}

impl TryFrom<String> for RetentionPeriod {
    type Error = String;

    /// Months and years have their maximum duration, so that no data expires early.
    fn try_from(text: String) -> Result<RetentionPeriod, String> {
        if text == "forever" {
            return Ok(RetentionPeriod::Forever);
        }
        if text.trim_end().ends_with(['m', 'M']) {
            return Err(format!("the retention period {text:?} could be minutes or months; write min or mo"));
        }
        match parse_max_duration(&text) {
            Ok(duration) if duration >= MINUTE => Ok(RetentionPeriod::For(duration)),
            _ => Err(format!(
                "{text:?} is not a retention period; write forever, or a duration of at least 1min \
                 such as 12h, 90d, 6mo or 5y"
            )),
        }
    }
}

impl fmt::Display for RetentionPeriod {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            RetentionPeriod::Forever => formatter.write_str("forever"),
            RetentionPeriod::For(duration) if duration % DAY == 0 => write!(formatter, "{}d", duration / DAY),
            RetentionPeriod::For(duration) if duration % HOUR == 0 => {
                write!(formatter, "{}h", duration / HOUR)
            }
            RetentionPeriod::For(duration) => write!(formatter, "{}s", duration / SECOND),
        }
    }
}

impl From<RetentionPeriod> for String {
    fn from(period: RetentionPeriod) -> String {
        period.to_string()
    }
}
