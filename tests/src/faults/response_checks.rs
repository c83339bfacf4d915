//! Verifies API responses against the commit counts in the ledgers.

use std::{collections::BTreeMap, path::PathBuf, sync::RwLock, thread::sleep, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::Deserialize;
use tidemill_core::{EventState, MINUTE, Timestamp};
use tidemill_service::CancellationToken;

use super::{
    ledger::{read_accepted_counts, read_acknowledged_counts},
    workload::{
        EVENT_SERIES_COUNT, START_TIME, STREAM_SERIES_COUNT, Workload, format_event_series_name,
        format_stream_series_name,
    },
};
use crate::{ApiClient, wait_until_ok};

const REQUEST_INTERVAL: Duration = Duration::from_millis(40);

/// Queries the series with the given index. Returns `Err` if the API is unavailable, and panics if the
/// response is incorrect.
type CheckFn = fn(&ResponseChecker, u64) -> Result<(), String>;

/// Each check, and the number of series that it applies to.
const CHECKS: [(CheckFn, u64); 3] = [
    (|checker, series_index| checker.check_samples(series_index), STREAM_SERIES_COUNT),
    (|checker, series_index| checker.check_bins(series_index), STREAM_SERIES_COUNT),
    (|checker, series_index| checker.check_events(series_index), EVENT_SERIES_COUNT),
];

/// Verifies random series until `shutdown` is cancelled, and returns the number of verified responses.
pub fn run_reader(
    api: &ApiClient,
    workload: Workload,
    ledger_paths: &[PathBuf],
    check_lock: &RwLock<()>,
    reader_id: u64,
    shutdown: &CancellationToken,
) -> usize {
    let mut rng = StdRng::seed_from_u64(workload.seed + reader_id);
    let mut verified_count = 0;
    // One more commit can be in flight, since a source updates its ledger after the commit.
    let get_max_commit_counts =
        || read_accepted_counts(ledger_paths).into_iter().map(|commit_count| commit_count + 1).collect();
    while !shutdown.is_cancelled() {
        sleep(REQUEST_INTERVAL);
        let Ok(_no_damage) = check_lock.read() else { break };
        let checker = ResponseChecker {
            api,
            workload,
            min_commit_counts: &read_acknowledged_counts(ledger_paths),
            get_max_commit_counts: &get_max_commit_counts,
        };
        let (check, series_count) = CHECKS[rng.random_range(0..CHECKS.len())];
        verified_count += usize::from(check(&checker, rng.random_range(0..series_count)).is_ok());
    }
    verified_count
}

/// Asserts that every series contains exactly `commit_counts[i]` commits of source `i`.
pub fn verify_all_series(api: &ApiClient, workload: Workload, commit_counts: &[u64]) {
    let checker = ResponseChecker {
        api,
        workload,
        min_commit_counts: commit_counts,
        get_max_commit_counts: &|| commit_counts.to_vec(),
    };
    for (check, series_count) in CHECKS {
        for series_index in 0..series_count {
            wait_until_ok(|| check(&checker, series_index));
        }
    }
}

struct ResponseChecker<'a> {
    api: &'a ApiClient,
    workload: Workload,
    /// The commits of each source that a response must contain. Read before the request.
    min_commit_counts: &'a [u64],
    /// Returns the commits of each source that a response may contain. Called after the response.
    get_max_commit_counts: &'a dyn Fn() -> Vec<u64>,
}

#[derive(Deserialize)]
struct Bins {
    start: Vec<Timestamp>,
    count: Vec<u64>,
}

impl ResponseChecker<'_> {
    /// Panics unless `error` is a transport error, a 503, or a 404 before the first acknowledgement.
    fn assert_error_is_allowed(&self, error: &str) {
        let is_transport_error = !error.starts_with(['4', '5']);
        let is_nothing_acknowledged = self.min_commit_counts.iter().all(|commit_count| *commit_count == 0);
        assert!(
            is_transport_error
                || error.starts_with("503")
                || (error.starts_with("404") && is_nothing_acknowledged),
            "unexpected API response: {error}"
        );
    }

    fn check_samples(&self, series_index: u64) -> Result<(), String> {
        let series = format_stream_series_name(series_index);
        let response =
            self.api.get_samples(&series).inspect_err(|error| self.assert_error_is_allowed(error))?;
        let actual: Vec<_> = response.time.into_iter().zip(response.value).collect();
        let required = self.workload.build_expected_samples(series_index, self.min_commit_counts);
        assert_eq!(
            find_first_missing(&required, &actual),
            None,
            "{series} is missing an acknowledged sample"
        );
        let allowed = self.workload.build_expected_samples(series_index, &(self.get_max_commit_counts)());
        assert_eq!(
            find_first_missing(&actual, &allowed),
            None,
            "{series} has a duplicate or unexpected sample"
        );
        Ok(())
    }

    fn check_bins(&self, series_index: u64) -> Result<(), String> {
        let count_samples_per_minute = |commit_counts: &[u64]| {
            let mut sample_counts: BTreeMap<Timestamp, u64> = BTreeMap::new();
            for (time, _) in self.workload.build_expected_samples(series_index, commit_counts) {
                *sample_counts.entry(time.floor_to(MINUTE)).or_default() += 1;
            }
            sample_counts
        };
        let series = format_stream_series_name(series_index);
        let min_counts = count_samples_per_minute(self.min_commit_counts);
        let end_time = min_counts.last_key_value().map_or(START_TIME, |(start, _)| *start) + MINUTE;
        let bins: Bins = self
            .api
            .get(
                "bins",
                &[("series", &series), ("from", &START_TIME.to_string()), ("to", &end_time.to_string())],
            )
            .inspect_err(|error| self.assert_error_is_allowed(error))?;
        let max_counts = count_samples_per_minute(&(self.get_max_commit_counts)());
        for (start, sample_count) in bins.start.iter().zip(bins.count) {
            let expected_range =
                min_counts.get(start).copied().unwrap_or(0)..=max_counts.get(start).copied().unwrap_or(0);
            assert!(
                expected_range.contains(&sample_count),
                "the bin of {series} at {start} has {sample_count} samples, expected {expected_range:?}"
            );
        }
        Ok(())
    }

    fn check_events(&self, series_index: u64) -> Result<(), String> {
        let series = format_event_series_name(series_index);
        let response =
            self.api.get_events(&series).inspect_err(|error| self.assert_error_is_allowed(error))?;
        let closed_intervals = (0..response.start.len())
            .filter(|index| response.state[*index] == "closed")
            .map(|index| (response.start[index], response.end[index]))
            .collect();
        let actual = EventTimes { starts: response.start, closed_intervals };
        let required = self.build_expected_event_times(series_index, self.min_commit_counts);
        let allowed = self.build_expected_event_times(series_index, &(self.get_max_commit_counts)());
        assert_eq!(
            find_first_missing(&required.starts, &actual.starts),
            None,
            "{series} is missing an acknowledged event"
        );
        assert_eq!(
            find_first_missing(&required.closed_intervals, &actual.closed_intervals),
            None,
            "{series} is missing the acknowledged end of an event"
        );
        assert_eq!(
            find_first_missing(&actual.starts, &allowed.starts),
            None,
            "{series} has a duplicate or unexpected event"
        );
        assert_eq!(
            find_first_missing(&actual.closed_intervals, &allowed.closed_intervals),
            None,
            "{series} has an event with an unexpected end"
        );
        Ok(())
    }

    fn build_expected_event_times(&self, series_index: u64, commit_counts: &[u64]) -> EventTimes {
        let events = self.workload.build_expected_events(series_index, commit_counts);
        let closed_events = events.iter().filter(|event| event.state == EventState::Closed);
        EventTimes {
            starts: events.iter().map(|event| event.start).collect(),
            closed_intervals: closed_events.map(|event| (event.start, event.end)).collect(),
        }
    }
}

struct EventTimes {
    starts: Vec<Timestamp>,
    /// The start and the end of each closed event.
    closed_intervals: Vec<(Timestamp, Timestamp)>,
}

/// Returns the first element of `subsequence` that has no match in `sequence`. Both must be sorted by time.
/// Each element of `sequence` matches once, so a duplicate in `subsequence` is returned too.
pub fn find_first_missing<T: PartialEq + Copy>(subsequence: &[T], sequence: &[T]) -> Option<T> {
    let mut candidates = sequence.iter();
    subsequence.iter().copied().find(|element| !candidates.any(|candidate| candidate == element))
}
