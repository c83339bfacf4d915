//! Tidemill with its default settings. A request is an MQTT batch, which is complete when a writer acknowledges it.

use bson::doc;
use rumqttc::Packet;
use tidemill_core::{Column, DurationMs, Event, EventState, MINUTE, Point, SeriesKind, Timestamp};
use tidemill_storage::{DEFAULT_BUCKET_SIZE, Storage};
use tidemill_wire::{BatchId, Message, WireRecord, encode_batch, mark_as_replay, proto::Ack};

use super::{
    publisher::Publisher,
    system::{Request, SystemUnderTest},
    workload::{DataPattern, Samples, SeriesSamples, Workload},
};
use crate::{ChildProcess, Pipeline, RUNTIME, Topology, database::CollectionStats, wait_until};

const FAST_COMPACTION_FLAG: &str = "--fold-interval=1s";
const SERIES_PER_SOURCE: usize = 100;
const MAX_SAMPLES_PER_BATCH: usize = 40_000;
const MAX_IN_FLIGHT_BYTES: usize = 12 << 20;

pub struct Tidemill {
    pub pipeline: Pipeline,
    kind: SeriesKind,
    storage: Storage,
    /// The total CPU time of the temporary writers that `flush` has started and stopped.
    flush_cpu_seconds: f64,
    /// The peak memory of the temporary writer of the last `flush`.
    flush_peak_megabytes: f64,
}

impl Tidemill {
    pub fn start(topology: Topology, kind: SeriesKind) -> Tidemill {
        Tidemill::start_writer(Pipeline::start_with_default_compaction(topology), kind)
    }

    /// Starts a stream writer on MongoDB that has the configuration `config_toml` and compacts every second.
    pub fn start_with_views(config_toml: &str) -> Tidemill {
        let mut pipeline = Pipeline::start_with_default_compaction(Topology::Standalone);
        pipeline.configure(config_toml);
        pipeline.writer_flags.push(FAST_COMPACTION_FLAG.to_owned());
        Tidemill::start_writer(pipeline, SeriesKind::Stream)
    }

    fn start_writer(mut pipeline: Pipeline, kind: SeriesKind) -> Tidemill {
        pipeline.add_writer(kind).http.wait_until_ready();
        let storage = pipeline.database.open_storage();
        Tidemill { pipeline, kind, storage, flush_cpu_seconds: 0.0, flush_peak_megabytes: 0.0 }
    }

    /// Polls one partition at a time, which adds less load to the measured database than polling all of them.
    fn wait_until_compacted(&self) {
        let compactor = match self.kind {
            SeriesKind::Stream => self.storage.block_compactor(),
            SeriesKind::Event => self.storage.bucket_compactor(DEFAULT_BUCKET_SIZE),
        };
        for (partition, _) in RUNTIME.block_on(compactor.list_partitions()).unwrap() {
            wait_until("the journal of a partition is compacted", || {
                !RUNTIME.block_on(compactor.has_journal_entries(&partition)).unwrap()
            });
        }
    }

    pub fn wait_until_views_refreshed(&self) {
        self.wait_until_compacted();
        let view_store = self.storage.views();
        wait_until("no view refresh job is pending", || {
            RUNTIME.block_on(view_store.list_jobs()).unwrap().is_empty()
        });
    }

    fn list_services(&self) -> impl Iterator<Item = &ChildProcess> {
        let Pipeline { broker, writers, api_server, .. } = &self.pipeline;
        broker.iter().chain(writers.iter().map(|writer| &writer.process)).chain([api_server])
    }

    /// The sum of the peak memory of the running services.
    pub fn peak_megabytes(&self) -> f64 {
        self.list_services().map(ChildProcess::peak_megabytes).sum()
    }

    pub fn peak_megabytes_including_flush(&self) -> f64 {
        self.flush_peak_megabytes + self.peak_megabytes()
    }
}

impl SystemUnderTest for Tidemill {
    fn name(&self) -> &'static str {
        if self.pipeline.database.uri.is_some() { "Tidemill" } else { "Tidemill, embedded" }
    }

    fn choose_series_per_request(&self, samples_per_series: usize) -> usize {
        (MAX_SAMPLES_PER_BATCH / samples_per_series).clamp(1, SERIES_PER_SOURCE)
    }

    /// A live event is sent twice, first open and then closed. The events of a backlog are sent only closed.
    fn encode_requests(&self, workload: &Workload, columns: &[SeriesSamples]) -> Vec<Request> {
        let build_point = |time, value| Point::sample(time, value, 0).unwrap();
        let build_open_event =
            |start, _| Event { start, end: start, state: EventState::Open, hold_timeout: 0, revision: 0 };
        let build_closed_event = |start, duration| Event {
            start,
            end: start + duration as DurationMs,
            state: EventState::Closed,
            hold_timeout: 0,
            revision: 0,
        };
        match workload.pattern {
            DataPattern::Events if columns[0].1.len() == 1 => vec![
                encode_request(workload, columns, build_open_event),
                encode_request(workload, columns, build_closed_event),
            ],
            DataPattern::Events => vec![encode_request(workload, columns, build_closed_event)],
            _ => vec![encode_request(workload, columns, build_point)],
        }
    }

    fn send_requests(&self, requests: &[Request]) {
        let window_size = (MAX_IN_FLIGHT_BYTES / requests[0].body.len()).clamp(4, 4000);
        let count_acknowledged_batches = |packet| match packet {
            Packet::Publish(message) => {
                let ack = Ack::decode(message.payload).unwrap();
                assert_eq!(ack.rejects, [], "a writer rejected readings");
                ack.sequences.len()
            }
            _ => 0,
        };
        let site = requests[0].destination.split('/').nth(3).unwrap();
        let ack_filter = format!("tidemill/v1/ack/{site}/#");
        let messages = requests.iter().map(|request| (request.destination.as_str(), request.body.clone()));
        let mut publisher = Publisher::connect(self.pipeline.mqtt_port, Some(&ack_filter));
        publisher.publish_all(messages, window_size, count_acknowledged_batches);
    }

    /// Runs a temporary second writer with a short compaction interval. It performs the compaction that the first
    /// writer would perform at the end of its default interval.
    fn flush(&mut self) {
        self.pipeline.writer_flags.push(FAST_COMPACTION_FLAG.to_owned());
        self.pipeline.add_writer(self.kind);
        self.pipeline.writer_flags.pop();
        self.wait_until_compacted();
        let temporary_writer = self.pipeline.writers.pop().unwrap().process;
        self.flush_cpu_seconds += temporary_writer.cpu_seconds();
        self.flush_peak_megabytes = temporary_writer.peak_megabytes();
    }

    fn cpu_seconds(&self) -> f64 {
        let database_servers = self.pipeline.database.servers.iter().map(|(server, _)| server);
        let running_processes = self.list_services().chain(database_servers);
        self.flush_cpu_seconds + running_processes.map(ChildProcess::cpu_seconds).sum::<f64>()
    }

    fn read_samples(&self, workload: &Workload, series_index: usize) -> Samples {
        let series = workload.format_series_name(series_index);
        if workload.pattern == DataPattern::Events {
            let events = self.pipeline.api.get_events(&series).unwrap();
            events
                .start
                .into_iter()
                .zip(events.end)
                .map(|(start, end)| (start, (end - start) as f64))
                .collect()
        } else {
            let samples = self.pipeline.api.get_samples(&series).unwrap();
            samples.time.into_iter().zip(samples.value).collect()
        }
    }

    /// Returns the size of the `blocks` collection and its indexes, without the free pages that MongoDB will reuse.
    fn measure_disk_usage(&self) -> Option<f64> {
        if self.pipeline.database.topology == Topology::Embedded {
            return None;
        }
        let mongodb = self.pipeline.database.open_mongodb();
        RUNTIME
            .block_on(mongodb.client().database("admin").run_command(doc! { "fsync": 1 }).into_future())
            .unwrap();
        let stats = CollectionStats::read(&mongodb, "blocks");
        Some((stats.total_size - stats.free_storage_size) as f64)
    }
}

/// Encodes `columns` as one batch. `build_record` converts the time and the value of each sample.
fn encode_request<R: WireRecord>(
    workload: &Workload,
    columns: &[SeriesSamples],
    build_record: impl Fn(Timestamp, f64) -> R,
) -> Request {
    let build_column = |(series_index, samples): &SeriesSamples| {
        let records = samples.iter().map(|(time, value)| build_record(*time, *value)).collect();
        Column::new(workload.format_series_name(*series_index).parse().unwrap(), "", records)
    };
    let batch_id = BatchId { producer_id: 1, sequence: rand::random_range(1..u64::MAX) };
    let batch =
        encode_batch(batch_id, Timestamp::UNIX_EPOCH, &Vec::from_iter(columns.iter().map(build_column)));
    // A real source sets the replay flag on the batches of its backlog.
    let is_backlog = workload.round_duration > MINUTE;
    let source_index = columns[0].0 / SERIES_PER_SOURCE;
    Request {
        destination: format!("tidemill/v1/{}/{}/s{source_index}", R::KIND, workload.site),
        body: if is_backlog { mark_as_replay(&batch) } else { batch }.into(),
    }
}
