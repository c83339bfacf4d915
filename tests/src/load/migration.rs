//! Migrates a store that a format 1 release has written: once whole, and once with a kill midway.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::Signal;
use tempfile::TempDir;
use tidemill_core::{DAY, DurationMs, Event, EventState, HOUR, SECOND, TimeRange};

use crate::{
    ApiClient, ChildProcess, Database, RawStore, TestProducer, Topology, allocate_port, build_events,
    build_samples, find_binary, format_loopback_address, now, pipeline::build_store_flags, wait_until,
};

const STREAMS_PER_SITE: usize = 20;
const EVENT_SERIES_PER_SITE: usize = 4;
const SAMPLE_INTERVAL: DurationMs = 30 * SECOND;
const EVENT_INTERVAL: DurationMs = HOUR / 2;
const COMMIT_DURATION: DurationMs = 73 * DAY;
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const MIGRATION_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(clap::Args)]
pub struct MigrationArgs {
    /// The `tidemill` binary of a release that writes format 1
    #[arg(long, value_name = "FILE")]
    old_binary: PathBuf,
    #[arg(long, value_enum)]
    store: Topology,
    /// The number of sites, each with a year of 20 stream series and 4 event series
    #[arg(long, default_value_t = 1)]
    size: usize,
}

struct Trial {
    database: Database,
    arguments: MigrationArgs,
    mqtt_port: u16,
    history: TimeRange,
    directory: TempDir,
}

pub fn run_migration_trial(arguments: MigrationArgs) {
    let directory = TempDir::with_prefix("tidemill-").unwrap();
    let database = Database::start(arguments.store, directory.path());
    let end = now().floor_to(DAY) - DAY;
    let history = TimeRange { from: end - 365 * DAY, to: end };
    let mut trial = Trial { database, arguments, mqtt_port: allocate_port(), history, directory };
    let old_binary = trial.arguments.old_binary.clone();
    let new_binary = find_binary("tidemill");
    let mqtt_flag = format!("--mqtt-listen={}", format_loopback_address(trial.mqtt_port));
    let broker = trial.spawn_command(&old_binary, vec!["broker".to_owned(), mqtt_flag]);
    broker.wait_for_line("listening");
    let producer = TestProducer::start(trial.directory.path(), "history", trial.mqtt_port);

    let record_count = trial.write_format_1_store(&producer);
    let (old_api_server, api) = trial.start_service(&old_binary, "api", &[]);
    api.wait_until_ready();
    let expected_answers = trial.read_answers(&api);
    drop(old_api_server);
    println!("format 1: {record_count} samples and events");
    trial.copy_store("store", "format-1");

    let started_at = Instant::now();
    let (api_server, api) = trial.start_service(&new_binary, "api", &[]);
    poll_until("the API is ready", || is_ready(&api));
    println!(
        "uninterrupted: ready after {:.2?}, with a peak of {:.0} MB",
        started_at.elapsed(),
        api_server.peak_megabytes()
    );
    drop(api_server);
    trial.copy_store("format-1", "store");

    let (old_writer, old_writer_http) =
        trial.start_service(&old_binary, "stream-writer", &["--fold-interval=1h"]);
    old_writer_http.wait_until_ready();
    let raw_store = trial.open_raw_store();
    let (mut api_server, api) = trial.start_service(&new_binary, "api", &[]);
    let (mut new_writer, _) = trial.start_service(&new_binary, "bucket-writer", &["--fold-interval=1h"]);
    poll_until("blocks are being converted", || {
        raw_store.read_migration_cursor().is_some_and(|cursor| cursor.contains(":blocks:"))
    });
    api_server.kill();
    new_writer.kill();
    let cursor = raw_store.read_migration_cursor().expect("the migration completed before the kill");
    api_server.start();
    new_writer.start();
    poll_until("the API is ready", || is_ready(&api));
    for (actual, expected) in trial.read_answers(&api).iter().zip(&expected_answers) {
        assert_eq!(actual, expected, "an answer has changed");
    }
    raw_store.assert_all_have_checksums();
    println!("killed at {cursor} and resumed: all {} answers are unchanged", expected_answers.len());

    producer.commit(&build_samples(&format_stream_name(0, 0), [(now(), 1.0)]));
    old_writer.wait_for_line("upgrade");
    assert!(producer.count_pending_batches() > 0, "the format 1 writer acknowledged a batch");
    println!("the format 1 writer that kept running is fenced");
}

fn format_stream_name(site: usize, index: usize) -> String {
    format!("site{site}/room{index}/temperature")
}

fn format_event_series_name(site: usize, index: usize) -> String {
    format!("site{site}/room{index}/motion")
}

fn is_ready(api: &ApiClient) -> bool {
    api.request("/readyz", &[]).is_ok_and(|(status, _)| status == 200)
}

/// As [`wait_until`], with a shorter interval and a longer timeout.
fn poll_until(description: &str, condition: impl Fn() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < MIGRATION_TIMEOUT, "timed out waiting until {description}");
        sleep(POLL_INTERVAL);
    }
}

impl Trial {
    fn spawn_command(&self, binary: &Path, mut arguments: Vec<String>) -> ChildProcess {
        arguments.push(format!("--data-dir={}", self.directory.path().display()));
        ChildProcess::spawn(self.directory.path(), binary, &arguments)
    }

    fn start_service(&self, binary: &Path, subcommand: &str, flags: &[&str]) -> (ChildProcess, ApiClient) {
        let http = ApiClient::new(allocate_port());
        let mut arguments = vec![
            subcommand.to_owned(),
            format!("--http-listen={}", format_loopback_address(http.port)),
            format!("--broker=mqtt://{}", format_loopback_address(self.mqtt_port)),
        ];
        arguments.extend(build_store_flags(self.database.uri.as_deref()));
        arguments.extend(flags.iter().map(ToString::to_string));
        (self.spawn_command(binary, arguments), http)
    }

    fn start_old_writers(&self, interval_flag: &str) -> [ChildProcess; 2] {
        ["stream-writer", "bucket-writer"].map(|subcommand| {
            let (process, http) =
                self.start_service(&self.arguments.old_binary, subcommand, &[interval_flag]);
            http.wait_until_ready();
            process
        })
    }

    fn open_raw_store(&self) -> RawStore {
        RawStore::open(&self.database, self.directory.path())
    }

    /// Replaces the subdirectory `target` with a copy of `source`, while the database is stopped.
    fn copy_store(&mut self, source: &str, target: &str) {
        for (server, _) in self.database.servers.iter_mut().rev() {
            server.stop(Signal::TERM);
        }
        let [source, target] = [source, target].map(|name| self.directory.path().join(name));
        let _ = fs::remove_dir_all(&target);
        assert!(Command::new("cp").arg("-r").args([source, target]).status().unwrap().success());
        self.database.servers.iter_mut().for_each(|(server, _)| server.start());
        wait_until("MongoDB has a primary", || {
            self.database.uri.is_none() || self.database.find_primary().is_some()
        });
    }

    /// Writes and compacts the history, and leaves its last hour in the journal. Returns the number of records.
    fn write_format_1_store(&self, producer: &TestProducer) -> usize {
        let to = self.history.to;
        let mut rng = StdRng::seed_from_u64(1);
        let mut record_count = 0;
        let writers = self.start_old_writers("--fold-interval=1s");
        let raw_store = self.open_raw_store();
        let count_entries =
            || ["stream_journal", "event_journal"].map(|name| raw_store.read_headers(name, None).len());
        for start in self.history.step_by(COMMIT_DURATION) {
            let range = TimeRange { from: start, to: (start + COMMIT_DURATION).min(to - HOUR) };
            record_count += self.ingest_range(producer, range, &mut rng);
        }
        poll_until("the journals are compacted", || count_entries() == [0, 0]);
        drop(writers);

        let writers = self.start_old_writers("--fold-interval=1h");
        record_count += self.ingest_range(producer, TimeRange { from: to - HOUR, to }, &mut rng);
        drop(writers);
        assert!(!count_entries().contains(&0), "a journal has been compacted");
        record_count
    }

    fn ingest_range(&self, producer: &TestProducer, range: TimeRange, rng: &mut StdRng) -> usize {
        let mut record_count = 0;
        for site in 0..self.arguments.size {
            let streams = (0..STREAMS_PER_SITE).map(|index| {
                let mut hundredths = 2000;
                let samples = range.step_by(SAMPLE_INTERVAL).map(|time| {
                    hundredths += rng.random_range(-6..=6);
                    (time + rng.random_range(0..40_i64), f64::from(hundredths) / 100.0)
                });
                build_samples(&format_stream_name(site, index), samples)
            });
            let event_series = (0..EVENT_SERIES_PER_SITE).map(|index| {
                let end_offset = (1 + index as i64) * SECOND;
                let build_event = |start| Event {
                    start,
                    end: start + end_offset,
                    state: EventState::Closed,
                    hold_timeout: 0,
                    revision: 0,
                };
                build_events(
                    &format_event_series_name(site, index),
                    range.step_by(EVENT_INTERVAL).map(build_event),
                )
            });
            for readings in streams.chain(event_series) {
                producer.commit(&readings);
                record_count += readings.reading_count();
            }
            producer.wait_until_acknowledged();
        }
        record_count
    }

    /// Returns each request with a hash of its answer: all points, the daily bins and all events of each series.
    fn read_answers(&self, api: &ApiClient) -> Vec<(String, u64)> {
        let mut answers = Vec::new();
        let mut add_answer = |request: String, body: &str| {
            let mut hasher = DefaultHasher::new();
            body.hash(&mut hasher);
            answers.push((request, hasher.finish()));
        };
        let bounds = format!("from={}&to={}", self.history.from, self.history.to);
        for site in 0..self.arguments.size {
            for series in (0..STREAMS_PER_SITE).map(|index| format_stream_name(site, index)) {
                let request = format!("/api/v1/points?series={series}&{bounds}");
                let (status, body) = api.request(&request, &[]).unwrap();
                let expected_line_count = 1 + self.history.duration() / SAMPLE_INTERVAL;
                assert_eq!((status, body.lines().count() as i64), (200, expected_line_count), "{request}");
                add_answer(request, &body);
                let request = format!("bins?series={series}&{bounds}&step=1d");
                let bins = api.query_json(&request);
                let columns = ["start", "count", "min", "max", "mean", "time_mean", "coverage"];
                add_answer(request, &format!("{:?}", columns.map(|name| &bins[name])));
            }
            for series in (0..EVENT_SERIES_PER_SITE).map(|index| format_event_series_name(site, index)) {
                let events = api.get_events(&series).unwrap();
                assert_eq!(events.start.len() as i64, self.history.duration() / EVENT_INTERVAL, "{series}");
                add_answer(series, &format!("{events:?}"));
            }
        }
        answers
    }
}
