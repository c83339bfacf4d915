//! `changes`: documents of runs, which are intervals with a constant value. Each UTC day starts a new document,
//! so that a late sample never changes the documents of later days.

use bson::{RawArrayBuf, RawDocumentBuf, cstr, rawdoc};
use tidemill_core::{TimeRange, Timestamp};
use tidemill_storage::to_bson_time;

use super::document::DocumentLayout;

const MAX_RUNS_PER_DOCUMENT: usize = 100;

#[derive(Default)]
pub(crate) struct ChangesLayout {
    runs: Vec<(TimeRange, f64)>,
}

impl DocumentLayout for ChangesLayout {
    fn add_sample(&mut self, _: Timestamp, _: f64) {}

    fn try_add_interval(&mut self, range: TimeRange, value: f64) -> bool {
        let is_full = self.runs.len() == MAX_RUNS_PER_DOCUMENT;
        match self.runs.last_mut() {
            Some((run, run_value)) if run.to == range.from && *run_value == value => run.to = range.to,
            _ if is_full => return false,
            _ => self.runs.push((range, value)),
        }
        true
    }

    fn flush_fields(&mut self, _: TimeRange, body: &mut RawDocumentBuf) -> Option<Timestamp> {
        let start = self.runs.first()?.0.from;
        let end = self.runs.last()?.0.to;
        let mut values = RawArrayBuf::new();
        for (run, value) in self.runs.drain(..) {
            values.push(rawdoc! {
                "value": value,
                "start": to_bson_time(run.from),
                "end": to_bson_time(run.to),
                "length": run.duration() as f64 / 1000.0,
            });
        }
        body.append(cstr!("start"), to_bson_time(start));
        body.append(cstr!("end"), to_bson_time(end));
        body.append(cstr!("values"), values);
        Some(start)
    }
}
