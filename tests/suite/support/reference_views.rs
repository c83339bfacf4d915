//! The expected documents of each materialized view, computed from a [`ReferenceModel`].

use std::collections::BTreeMap;

use bson::{Bson, DateTime, Document, doc};
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, TimeRange, Timestamp};
use tidemill_storage::to_bson_time;

use super::reference_model::{ExpectedAggregate, ReferenceModel, ValueInterval};

const SLOT_WIDTH: DurationMs = 10 * SECOND;
const MAX_RUNS_PER_DOCUMENT: usize = 100;

fn to_date(time: Timestamp) -> DateTime {
    to_bson_time(time)
}

fn build_aggregate_fields(model: &ReferenceModel, window: TimeRange) -> Document {
    let ExpectedAggregate { count, min, max, mean, time_mean, covered_ms } = model.aggregate_range(window);
    let coverage = covered_ms as f64 / window.duration() as f64;
    doc! { "count": count as i32, "min": min, "max": max, "mean": mean, "time_mean": time_mean, "coverage": coverage }
}

pub fn build_bins(model: &ReferenceModel, width: DurationMs) -> Vec<Document> {
    let build_document = |window: TimeRange| {
        let readings: Vec<_> = model
            .get_samples(window)
            .iter()
            .map(|(time, value)| doc! { "time": to_date(*time), "value": value })
            .collect();
        let mut document =
            doc! { "start": to_date(window.from), "end": to_date(window.to), "readings": readings };
        document.extend(build_aggregate_fields(model, window));
        document
    };
    model.list_windows(width).into_iter().map(build_document).collect()
}

/// Uses slots of [`SLOT_WIDTH`]. With `is_filled`, a slot without a sample has the value held at its start.
pub fn build_hours(model: &ReferenceModel, is_filled: bool) -> Vec<Document> {
    let mut slots = BTreeMap::new();
    if is_filled {
        for (interval, value) in &model.intervals {
            let starts =
                TimeRange { from: interval.from.floor_to(SLOT_WIDTH), ..*interval }.step_by(SLOT_WIDTH);
            slots.extend(starts.filter(|start| *start >= interval.from).map(|start| (start, *value)));
        }
    }
    slots.extend(model.samples.iter().map(|(time, value)| (time.floor_to(SLOT_WIDTH), *value)));
    let build_minute = |minute_start: Timestamp| -> Document {
        let build_slot = |offset: DurationMs| {
            (format!("{:02}", offset / SECOND), Bson::from(slots.get(&(minute_start + offset)).copied()))
        };
        (0..MINUTE).step_by(SLOT_WIDTH as usize).map(build_slot).collect()
    };
    let build_document = |hour_start: Timestamp| {
        let minutes: Document = (0..60)
            .map(|minute| (format!("{minute:02}"), Bson::from(build_minute(hour_start + minute * MINUTE))))
            .collect();
        doc! { "timestamp_hour": to_date(hour_start), "values": minutes }
    };
    let mut hour_starts: Vec<_> = slots.keys().map(|start| start.floor_to(HOUR)).collect();
    hour_starts.dedup();
    hour_starts.into_iter().map(build_document).collect()
}

pub fn build_changes(model: &ReferenceModel) -> Vec<Document> {
    let (Some((first_range, _)), Some((last_range, _))) = (model.intervals.first(), model.intervals.last())
    else {
        return Vec::new();
    };
    let encode_run = |(range, value): &ValueInterval| {
        let seconds = range.duration() as f64 / 1000.0;
        doc! { "value": value, "start": to_date(range.from), "end": to_date(range.to), "length": seconds }
    };
    let mut documents = Vec::new();
    let days = TimeRange { from: first_range.from.floor_to(DAY), to: last_range.to };
    for day_start in days.step_by(DAY) {
        let runs: Vec<_> = model
            .clip_intervals(TimeRange { from: day_start, to: day_start + DAY })
            .chunk_by(|(left_range, left_value), (right_range, right_value)| {
                left_range.to == right_range.from && left_value == right_value
            })
            .map(|run| (run[0].0.hull(run[run.len() - 1].0), run[0].1))
            .collect();
        documents.extend(runs.chunks(MAX_RUNS_PER_DOCUMENT).map(|chunk| {
            doc! {
                "start": to_date(chunk[0].0.from),
                "end": to_date(chunk[chunk.len() - 1].0.to),
                "values": Vec::from_iter(chunk.iter().map(encode_run)),
            }
        }));
    }
    documents
}

/// `members` must be sorted by series name.
pub fn build_fleet(
    members: &[(String, ReferenceModel)],
    width: DurationMs,
    page_size: usize,
) -> Vec<Document> {
    let mut windows: Vec<_> = members.iter().flat_map(|(_, model)| model.list_windows(width)).collect();
    windows.sort();
    windows.dedup();
    let mut documents = Vec::new();
    for window in windows {
        let build_entry = |(series, model): &(String, ReferenceModel)| {
            let mut entry = doc! { "series": series, "unit": "" };
            entry.extend(build_aggregate_fields(model, window));
            let aggregate = model.aggregate_range(window);
            (aggregate.count > 0 || aggregate.covered_ms > 0).then_some(entry)
        };
        let entries: Vec<_> = members.iter().filter_map(build_entry).collect();
        documents.extend(entries.chunks(page_size).map(
            |page| doc! { "start": to_date(window.from), "member_count": entries.len() as i32, "members": page },
        ));
    }
    documents
}
