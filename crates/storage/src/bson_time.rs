//! Conversion between timestamps and BSON dates. Both count milliseconds since the Unix epoch.

use bson::DateTime;
use tidemill_core::Timestamp;

#[inline]
pub fn to_bson_time(time: Timestamp) -> DateTime {
    DateTime::from_millis(time.as_millis())
}

#[inline]
pub fn from_bson_time(time: DateTime) -> Timestamp {
    Timestamp::from_millis(time.timestamp_millis())
}
