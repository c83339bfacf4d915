//! Plain MongoDB with journaled writes: a time series collection for samples, or one document per event.

use bson::{DateTime, RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use tempfile::TempDir;
use tidemill_storage::{from_bson_time, to_bson_time};

use super::client::{SAMPLES_PER_REQUEST, send_in_parallel};
use crate::{
    Database, RUNTIME, Topology,
    bench::{
        system::{Request, SystemUnderTest},
        workload::{DataPattern, Samples, SeriesSamples, Workload},
    },
};

/// Its documents have the fields `d` (series index), `time` and `v` (value, or event duration).
const COLLECTION: &str = "bench";

pub struct MongoDb {
    database: Database,
    stores_events: bool,
    _directory: TempDir,
}

impl MongoDb {
    pub fn start(pattern: DataPattern) -> MongoDb {
        let directory = TempDir::new().unwrap();
        let database = Database::start(Topology::Standalone, directory.path());
        let stores_events = pattern == DataPattern::Events;
        let create_command = if stores_events {
            doc! { "createIndexes": COLLECTION, "indexes": [{ "key": { "d": 1, "time": 1 }, "name": "time" }] }
        } else {
            doc! { "create": COLLECTION, "timeseries": { "timeField": "time", "metaField": "d" } }
        };
        RUNTIME.block_on(database.open_mongodb().run_command(create_command).into_future()).unwrap();
        MongoDb { database, stores_events, _directory: directory }
    }
}

impl SystemUnderTest for MongoDb {
    fn name(&self) -> &'static str {
        if self.stores_events { "A document per event" } else { "Time series collection" }
    }

    fn round_divisor(&self) -> usize {
        if self.stores_events { 4 } else { 100 }
    }

    fn choose_series_per_request(&self, samples_per_series: usize) -> usize {
        SAMPLES_PER_REQUEST.div_ceil(samples_per_series)
    }

    /// A live event is written twice, first open and then closed. The events of a backlog are written only closed.
    fn encode_requests(&self, _: &Workload, columns: &[SeriesSamples]) -> Vec<Request> {
        let commands = if !self.stores_events {
            vec![build_insert_command(columns)]
        } else if columns[0].1.len() == 1 {
            vec![build_upsert_command(columns, false), build_upsert_command(columns, true)]
        } else {
            vec![build_upsert_command(columns, true)]
        };
        commands
            .into_iter()
            .map(|command| Request { destination: String::new(), body: command.into_bytes().into() })
            .collect()
    }

    fn send_requests(&self, requests: &[Request]) {
        let mongodb = self.database.open_mongodb();
        let send_request = |request: &Request| {
            let command = RawDocumentBuf::from_bytes(request.body.to_vec()).unwrap();
            let response = RUNTIME.block_on(mongodb.run_raw_command(command).into_future()).unwrap();
            assert!(!response.contains_key("writeErrors"), "a write to {COLLECTION} failed: {response}");
        };
        if self.stores_events {
            // Two concurrent upserts of one event would both insert a document.
            requests.iter().for_each(send_request);
        } else {
            send_in_parallel(requests, || (), |(), request| send_request(request));
        }
    }

    fn cpu_seconds(&self) -> f64 {
        self.database.servers[0].0.cpu_seconds()
    }

    fn read_samples(&self, _: &Workload, series_index: usize) -> Samples {
        let documents = self.database.find_documents(COLLECTION, doc! { "d": series_index as i32 });
        documents
            .iter()
            .map(|document| {
                (from_bson_time(*document.get_datetime("time").unwrap()), document.get_f64("v").unwrap())
            })
            .collect()
    }
}

fn build_insert_command(columns: &[SeriesSamples]) -> RawDocumentBuf {
    let documents = flatten_columns(columns)
        .map(|(series_index, time, value)| rawdoc! { "d": series_index, "time": time, "v": value });
    rawdoc! {
        "insert": COLLECTION,
        "documents": RawArrayBuf::from_iter(documents),
        "ordered": false,
        "writeConcern": { "j": true },
    }
}

/// Writes events with an upsert and `$max`, so that a retransmission is idempotent. An open event has duration 0.
fn build_upsert_command(columns: &[SeriesSamples], is_closed: bool) -> RawDocumentBuf {
    let updates = flatten_columns(columns).map(|(series_index, time, final_duration)| {
        let duration = if is_closed { final_duration } else { 0.0 };
        rawdoc! { "q": { "d": series_index, "time": time }, "u": { "$max": { "v": duration } }, "upsert": true }
    });
    rawdoc! {
        "update": COLLECTION,
        "updates": RawArrayBuf::from_iter(updates),
        "ordered": false,
        "writeConcern": { "j": true },
    }
}

/// Returns the series index, the time and the value of each sample.
fn flatten_columns(columns: &[SeriesSamples]) -> impl Iterator<Item = (i32, DateTime, f64)> {
    columns.iter().flat_map(|(series_index, samples)| {
        samples.iter().map(|&(time, value)| (*series_index as i32, to_bson_time(time), value))
    })
}
