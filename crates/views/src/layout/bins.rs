//! `bins`: one document per series and window, with its aggregates and its readings.

use std::mem::take;

use bson::{RawArrayBuf, RawBsonRef, RawDocumentBuf, cstr, rawdoc};
use tidemill_core::{DurationMs, TimeRange, Timestamp, bins::Aggregate};
use tidemill_storage::to_bson_time;

use super::document::DocumentLayout;

/// Keeps a document below 4 MB. The aggregates also include the readings beyond this limit.
const MAX_READINGS: u64 = 100_000;

pub(crate) struct BinsLayout {
    aggregate: Aggregate,
    readings: RawArrayBuf,
}

impl Default for BinsLayout {
    fn default() -> Self {
        BinsLayout { aggregate: Aggregate::EMPTY, readings: RawArrayBuf::new() }
    }
}

pub(super) fn append_aggregates(
    document: &mut RawDocumentBuf,
    aggregate: &Aggregate,
    window_width: DurationMs,
) {
    let to_bson = |number: Option<f64>| number.map_or(RawBsonRef::Null, RawBsonRef::Double);
    document.append(cstr!("count"), aggregate.count.min(i32::MAX as u64) as i32);
    document.append(cstr!("min"), to_bson(aggregate.min()));
    document.append(cstr!("max"), to_bson(aggregate.max()));
    document.append(cstr!("mean"), to_bson(aggregate.mean()));
    document.append(cstr!("time_mean"), to_bson(aggregate.time_mean()));
    document.append(cstr!("coverage"), aggregate.coverage(window_width));
}

impl DocumentLayout for BinsLayout {
    fn add_sample(&mut self, time: Timestamp, value: f64) {
        self.aggregate.add_sample(value);
        if self.aggregate.count <= MAX_READINGS {
            self.readings.push(rawdoc! { "time": to_bson_time(time), "value": value });
        }
    }

    fn try_add_interval(&mut self, range: TimeRange, value: f64) -> bool {
        self.aggregate.add_held_value(value, range.duration());
        true
    }

    fn flush_fields(&mut self, window: TimeRange, body: &mut RawDocumentBuf) -> Option<Timestamp> {
        let BinsLayout { aggregate, readings } = take(self);
        // A window without a sample has no document, even if a value held in it.
        aggregate.min()?;
        body.append(cstr!("start"), to_bson_time(window.from));
        body.append(cstr!("end"), to_bson_time(window.to));
        append_aggregates(body, &aggregate, window.duration());
        body.append(cstr!("readings"), readings);
        Some(window.from)
    }
}
