//! The readings of each commit, as a pure function of the seed, so that a ledger only has to count commits.
//!
//! All sources write to the same series, so that compactions race. Commits are not in timestamp order.
//! A `commit_counts` parameter holds the number of commits of each source, by source index.

use std::time::Duration;

use tidemill_bus::Readings;
use tidemill_core::{Column, DurationMs, Event, EventState, Point, Timestamp};

pub const SOURCE_COUNT: usize = 3;
pub const STREAM_SERIES_COUNT: u64 = 110;
pub const EVENT_SERIES_COUNT: u64 = 12;
pub const COMMIT_INTERVAL: Duration = Duration::from_millis(200);
pub const START_TIME: Timestamp = Timestamp::from_millis(1_600_000_020_000);

/// The time between two readings of one source in one series.
const READING_INTERVAL: DurationMs = 200;
/// Shifts each source's timestamps, so that no two sources write the same timestamp.
const SOURCE_OFFSET: DurationMs = 60;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Workload {
    #[arg(long)]
    pub seed: u64,
    /// Number of readings per series in each commit
    #[arg(long = "burst")]
    pub readings_per_commit: u64,
}

pub fn format_stream_series_name(series_index: u64) -> String {
    format!("test/room{series_index}/temperature")
}

pub fn format_event_series_name(series_index: u64) -> String {
    format!("test/room{series_index}/door")
}

impl Workload {
    /// Sizes the commits so that all sources together generate `reading_count` readings within `duration`.
    pub fn with_reading_count(seed: u64, reading_count: u64, duration: Duration) -> Workload {
        let commit_count = (duration.as_millis() / COMMIT_INTERVAL.as_millis()) as u64 * SOURCE_COUNT as u64;
        let column_count = commit_count.max(1) * (STREAM_SERIES_COUNT + EVENT_SERIES_COUNT);
        Workload { seed, readings_per_commit: reading_count.div_ceil(column_count).max(1) }
    }

    pub fn count_samples(self, commit_counts: &[u64]) -> u64 {
        commit_counts.iter().sum::<u64>() * self.readings_per_commit * STREAM_SERIES_COUNT
    }

    pub fn count_events(self, commit_counts: &[u64]) -> u64 {
        commit_counts.iter().sum::<u64>() * self.readings_per_commit * EVENT_SERIES_COUNT
    }

    /// Builds the readings of `commit`. It opens its own events, and closes those of the previous commit.
    pub fn build_readings(self, commit: CommitId) -> Readings {
        let build_stream_column = |series_index| {
            let points = self
                .generate_samples(series_index, commit)
                .filter_map(|(time, value)| Point::sample(time, value, 60_000));
            Column::new(format_stream_series_name(series_index).parse().unwrap(), "°C", points.collect())
        };
        let previous_commit = commit.sequence.checked_sub(1).map(|sequence| CommitId { sequence, ..commit });
        let build_event_column = |series_index| {
            let events = previous_commit
                .into_iter()
                .flat_map(|previous_commit| self.generate_events(series_index, previous_commit, true))
                .chain(self.generate_events(series_index, commit, false));
            Column::new(format_event_series_name(series_index).parse().unwrap(), "", events.collect())
        };
        Readings {
            streams: (0..STREAM_SERIES_COUNT).map(build_stream_column).collect(),
            events: (0..EVENT_SERIES_COUNT).map(build_event_column).collect(),
            ..Readings::default()
        }
    }

    /// Returns the samples of a series after `commit_counts` commits, sorted by time.
    pub fn build_expected_samples(self, series_index: u64, commit_counts: &[u64]) -> Vec<(Timestamp, f64)> {
        let mut samples: Vec<_> = list_commits(commit_counts)
            .flat_map(|commit| self.generate_samples(series_index, commit))
            .collect();
        samples.sort_by_key(|(time, _)| *time);
        samples
    }

    /// Returns the events of a series after `commit_counts` commits, sorted by start time.
    pub fn build_expected_events(self, series_index: u64, commit_counts: &[u64]) -> Vec<Event> {
        let mut events: Vec<_> = list_commits(commit_counts)
            .flat_map(|commit| {
                let is_closed = commit.sequence + 1 < commit_counts[commit.source_index];
                self.generate_events(series_index, commit, is_closed)
            })
            .collect();
        events.sort();
        events
    }

    /// Returns a pseudorandom 24-bit number.
    fn hash_reading(self, series_index: u64, time: Timestamp) -> u64 {
        let hash =
            (self.seed ^ series_index << 48 ^ time.as_millis() as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (hash ^ hash >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40
    }

    /// Assigns each commit a distinct time slot. XOR with 3 reverses each group of four commits, and XOR with
    /// 0x58 swaps every eighth commit with a distant one.
    fn generate_timestamps(self, commit: CommitId) -> impl Iterator<Item = Timestamp> {
        let CommitId { source_index, sequence } = commit;
        let slot = (if sequence.is_multiple_of(8) { sequence ^ 0x58 } else { sequence }) ^ 3;
        let source_start = START_TIME + source_index as i64 * SOURCE_OFFSET;
        (slot * self.readings_per_commit..(slot + 1) * self.readings_per_commit)
            .map(move |reading_index| source_start + reading_index as i64 * READING_INTERVAL)
    }

    fn generate_samples(self, series_index: u64, commit: CommitId) -> impl Iterator<Item = (Timestamp, f64)> {
        self.generate_timestamps(commit)
            .map(move |time| (time, (self.hash_reading(series_index, time) % 4000) as f64 / 100.0 - 5.0))
    }

    fn generate_events(
        self,
        series_index: u64,
        commit: CommitId,
        is_closed: bool,
    ) -> impl Iterator<Item = Event> {
        self.generate_timestamps(commit).map(move |start| {
            if is_closed {
                let duration = 1 + (self.hash_reading(series_index, start) % 50) as DurationMs;
                Event {
                    start,
                    end: start + duration,
                    state: EventState::Closed,
                    hold_timeout: 0,
                    revision: 0,
                }
            } else {
                Event { start, end: start, state: EventState::Open, hold_timeout: 1000, revision: 0 }
            }
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct CommitId {
    pub source_index: usize,
    /// The number of earlier commits of that source.
    pub sequence: u64,
}

fn list_commits(commit_counts: &[u64]) -> impl Iterator<Item = CommitId> {
    commit_counts.iter().enumerate().flat_map(|(source_index, commit_count)| {
        (0..*commit_count).map(move |sequence| CommitId { source_index, sequence })
    })
}
