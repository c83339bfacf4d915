//! Compares a damaged or repaired store with the ledgers.

use std::collections::BTreeSet;

use tidemill_bus::Readings;
use tidemill_core::{Column, Event, EventState, Point, Record};

use super::{
    deployment::Deployment,
    ledger::{read_accepted_counts, read_acknowledged_counts},
    losses::ReportedLosses,
    response_checks::find_first_missing,
    workload::{
        EVENT_SERIES_COUNT, STREAM_SERIES_COUNT, format_event_series_name, format_stream_series_name,
    },
};
use crate::wait_until_ok;

/// Returns the acknowledged readings that the API does not return.
///
/// Panics if one of them is outside the ranges of `read_losses`, or if the API returns a reading that no source has
/// sent. With `allows_failures`, a series whose query fails is skipped.
pub fn find_lost_readings(
    deployment: &Deployment,
    allows_failures: bool,
    read_losses: impl FnOnce() -> ReportedLosses,
) -> Readings {
    let Deployment { pipeline, workload, ledger_paths, .. } = deployment;
    let min_commit_counts = read_acknowledged_counts(ledger_paths);
    // One more commit can be in flight, since a source updates its ledger after the commit.
    let read_max_commit_counts =
        || read_accepted_counts(ledger_paths).into_iter().map(|count| count + 1).collect::<Vec<_>>();
    let mut lost = Readings::default();

    for series_index in 0..STREAM_SERIES_COUNT {
        let series = format_stream_series_name(series_index);
        let Some(response) = request(allows_failures, || pipeline.api.get_samples(&series)) else { continue };
        let actual: Vec<_> = response.time.into_iter().zip(response.value).collect();
        let allowed = workload.build_expected_samples(series_index, &read_max_commit_counts());
        assert_eq!(find_first_missing(&actual, &allowed), None, "{series} has a duplicate or wrong sample");
        let lost_points = workload
            .build_expected_samples(series_index, &min_commit_counts)
            .into_iter()
            .filter(|(time, _)| actual.binary_search_by_key(time, |(time, _)| *time).is_err())
            .filter_map(|(time, value)| Point::sample(time, value, 60_000));
        lost.streams.push(Column::new(series.parse().unwrap(), "°C", lost_points.collect()));
    }
    for series_index in 0..EVENT_SERIES_COUNT {
        let series = format_event_series_name(series_index);
        let Some(response) = request(allows_failures, || pipeline.api.get_events(&series)) else { continue };
        let closed_intervals: BTreeSet<_> = (0..response.start.len())
            .filter(|index| response.state[*index] == "closed")
            .map(|index| (response.start[index], response.end[index]))
            .collect();
        let allowed = workload.build_expected_events(series_index, &read_max_commit_counts());
        let allowed_intervals: Vec<_> = allowed.iter().map(|event| (event.start, event.end)).collect();
        let wrong_interval =
            find_first_missing(&Vec::from_iter(closed_intervals.iter().copied()), &allowed_intervals);
        assert_eq!(wrong_interval, None, "{series} has a wrong event");
        let is_stored = |event: &Event| match event.state {
            EventState::Closed => closed_intervals.contains(&(event.start, event.end)),
            _ => response.start.binary_search(&event.start).is_ok(),
        };
        let mut lost_events = workload.build_expected_events(series_index, &min_commit_counts);
        lost_events.retain(|event| !is_stored(event));
        lost.events.push(Column::new(series.parse().unwrap(), "", lost_events));
    }

    // The losses are read last, because a compaction may have quarantined a document meanwhile.
    let losses = read_losses();
    assert_reported(&lost.streams, &losses);
    assert_reported(&lost.events, &losses);
    lost
}

fn request<T>(allows_failures: bool, send: impl Fn() -> Result<T, String>) -> Option<T> {
    if allows_failures { send().ok() } else { Some(wait_until_ok(send)) }
}

fn assert_reported<R: Record>(lost_columns: &[Column<R>], losses: &ReportedLosses) {
    for Column { series, records, .. } in lost_columns {
        let is_reported = losses.build_filter(series.as_str());
        let unreported = records.iter().find(|record| !is_reported(record.time()));
        assert!(unreported.is_none(), "{series} lost {unreported:?} outside the reported ranges");
    }
}
