//! The CPU time of maintaining the materialized views, against a baseline of one MongoDB update per sample.

use bson::{Bson, Document, doc};
use tempfile::TempDir;
use tidemill_core::{HOUR, MINUTE, SECOND, Timestamp};
use tidemill_storage::to_bson_time;

use super::{
    context::BenchmarkContext,
    results::CPU_MICROS_UNIT,
    system::{SystemUnderTest, encode_workload},
    tidemill::Tidemill,
    workload::{DataPattern, Workload},
};
use crate::{Database, RUNTIME, Topology};

struct ViewCase {
    label: &'static str,
    collection: &'static str,
    /// The document field that holds the samples.
    samples_field: &'static str,
    /// The minutes of data that Tidemill ingests before the measurement, so that its documents and blocks have
    /// an average size.
    warm_up_minutes: usize,
    baseline_name: &'static str,
    /// The baseline ingests only the first `round_count / baseline_round_divisor` rounds.
    baseline_round_divisor: usize,
    /// Builds the baseline's update statement from a series index and a sample.
    build_update: fn(usize, Timestamp, f64) -> Document,
}

const HOURS: ViewCase = ViewCase {
    label: "100 sound series with hours",
    collection: "hours",
    samples_field: "values",
    warm_up_minutes: 27,
    baseline_name: "A $set per sample",
    baseline_round_divisor: 200,
    build_update: |series_index, time, value| {
        let slot_path = format!(
            "values.{:02}.{:02}.{}",
            time.offset_within(HOUR) / MINUTE,
            time.offset_within(MINUTE) / SECOND,
            time.offset_within(SECOND) / 100
        );
        doc! { "q": { "_id": series_index as i32 }, "u": { "$set": { slot_path: value } } }
    },
};

const BINS: ViewCase = ViewCase {
    label: "1,000 rooms with bins",
    collection: "bins",
    samples_field: "readings",
    warm_up_minutes: 60,
    baseline_name: "A $push per reading",
    baseline_round_divisor: 10,
    build_update: |series_index, time, value| {
        let key = format!("{series_index}#{}", time.floor_to(MINUTE));
        let update = doc! {
            "$push": { "readings": { "time": to_bson_time(time), "value": value } },
            "$inc": { "count": 1, "sum": value },
            "$min": { "min": value },
            "$max": { "max": value },
        };
        doc! { "q": { "_id": key }, "u": update, "upsert": true }
    },
};

pub fn measure_views(context: &mut BenchmarkContext) {
    for (case, mut workload) in [
        (HOURS, context.build_workload("sound", DataPattern::Sound, 100, SECOND, 33 * 60)),
        (BINS, context.build_workload("rooms", DataPattern::Hotel, 1000, 5 * SECOND, 70 * 12)),
    ] {
        if context.is_tiny {
            workload.series_count = 2;
        }
        context.results.record(case.label, CPU_MICROS_UNIT, "Tidemill", case.measure_tidemill(&workload));
        context.results.record(
            case.label,
            CPU_MICROS_UNIT,
            case.baseline_name,
            case.measure_baseline(&workload),
        );
    }
}

impl ViewCase {
    /// Returns CPU microseconds per sample. As in real time, each minute is compacted and its views are refreshed
    /// before the next minute is sent.
    fn measure_tidemill(&self, workload: &Workload) -> f64 {
        let config_toml = format!("[[series]]\nmatch = '{}'\n{} = true\n", workload.site, self.collection);
        let tidemill = Tidemill::start_with_views(&config_toml);
        let (requests, sample_count) = encode_workload(&tidemill, workload);
        let minute_count = (workload.duration() / MINUTE).max(2) as usize;
        let warm_up_minutes = self.warm_up_minutes.min(minute_count - 1);
        let requests_per_minute = requests.len() / minute_count;
        let (warm_up_requests, measured_requests) = requests.split_at(requests_per_minute * warm_up_minutes);

        tidemill.send_requests(warm_up_requests);
        tidemill.wait_until_views_refreshed();
        let initial_cpu_seconds = tidemill.cpu_seconds();
        for minute_requests in measured_requests.chunks(requests_per_minute) {
            tidemill.send_requests(minute_requests);
            tidemill.wait_until_views_refreshed();
        }
        let cpu_seconds = tidemill.cpu_seconds() - initial_cpu_seconds;

        let first_series_filter = doc! { "series": workload.format_series_name(0) };
        self.verify_first_series(&tidemill.pipeline.database, first_series_filter, workload);
        let measured_sample_count = sample_count - sample_count / minute_count * warm_up_minutes;
        cpu_seconds * 1e6 / measured_sample_count as f64
    }

    /// Returns CPU microseconds per sample. The updates of each round are one journaled command.
    fn measure_baseline(&self, workload: &Workload) -> f64 {
        let workload =
            Workload { round_count: workload.round_count.div_ceil(self.baseline_round_divisor), ..*workload };
        let directory = TempDir::new().unwrap();
        let database = Database::start(Topology::Standalone, directory.path());
        let (mongod, _) = &database.servers[0];
        let mongodb = database.open_mongodb();
        let run_write_command = |command| {
            let response = RUNTIME.block_on(mongodb.run_command(command).into_future()).unwrap();
            assert!(
                !response.contains_key("writeErrors"),
                "a write to {} failed: {response}",
                self.collection
            );
        };
        if self.collection == HOURS.collection {
            let mut hour_document = build_empty_hour_document();
            for series_index in 0..workload.series_count as i32 {
                hour_document.insert("_id", series_index);
                run_write_command(doc! { "insert": self.collection, "documents": [&hour_document] });
            }
        }

        let initial_cpu_seconds = mongod.cpu_seconds();
        let mut sample_count = 0;
        for columns in workload.generate_rounds() {
            let updates: Vec<_> = columns
                .iter()
                .flat_map(|(series_index, samples)| {
                    samples.iter().map(|(time, value)| (self.build_update)(*series_index, *time, *value))
                })
                .collect();
            sample_count += updates.len();
            run_write_command(
                doc! { "update": self.collection, "updates": updates, "writeConcern": { "j": true } },
            );
        }
        let cpu_seconds = mongod.cpu_seconds() - initial_cpu_seconds;

        let first_series_filter = doc! { "$or": [{ "_id": 0 }, { "_id": { "$regex": "^0#" } }] };
        self.verify_first_series(&database, first_series_filter, &workload);
        cpu_seconds * 1e6 / sample_count as f64
    }

    /// Asserts that the documents that match `filter` hold exactly the values of series 0.
    fn verify_first_series(&self, database: &Database, filter: Document, workload: &Workload) {
        let documents = database.find_documents(self.collection, filter);
        let stored_values =
            documents.iter().flat_map(|document| collect_doubles(document.get(self.samples_field).unwrap()));
        let expected_values = workload.generate_series(0).into_iter().map(|(_, value)| value);
        assert!(
            stored_values.eq(expected_values),
            "the values of series 0 in collection {} differ from the workload",
            self.collection
        );
    }
}

/// Builds a preallocated document with a null slot for each minute, second and tenth of a second.
fn build_empty_hour_document() -> Document {
    let build_level = |key_count: usize, key_width: usize, child: Bson| {
        Bson::from(Document::from_iter(
            (0..key_count).map(|index| (format!("{index:0key_width$}"), child.clone())),
        ))
    };
    doc! { "values": build_level(60, 2, build_level(60, 2, build_level(10, 1, Bson::Null))) }
}

/// Returns every double that is nested in `field`, in document order.
fn collect_doubles(field: &Bson) -> Vec<f64> {
    match field {
        Bson::Double(value) => vec![*value],
        Bson::Array(elements) => elements.iter().flat_map(collect_doubles).collect(),
        Bson::Document(document) => document.values().flat_map(collect_doubles).collect(),
        _ => Vec::new(),
    }
}
