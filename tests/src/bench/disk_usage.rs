//! Bytes on disk per sample, for the generated workloads and for the CSV files in `TIDEMILL_DATASETS`.

use std::{env, fs, path::Path};

use tidemill_core::{DAY, HOUR, SeriesKind, Timestamp};

use super::{
    context::BenchmarkContext,
    peers::VictoriaMetrics,
    system::{SystemUnderTest, encode_workload, verify_stored_samples},
    tidemill::Tidemill,
    workload::{DataPattern, Samples, SeriesSamples, Workload},
};
use crate::{Topology, api};

const UNIT: &str = "bytes a sample";

/// The number of copies of each series of a dataset. One copy is smaller than the files of an empty database.
const COPY_COUNT: usize = 20;

pub fn measure_disk_usage(context: &mut BenchmarkContext) {
    for (label, workload) in [
        ("Sound", context.build_workload("sound", DataPattern::Sound, 100, HOUR / 6, 12)),
        ("Temperature", context.build_workload("temperature", DataPattern::Temperature, 100, DAY, 4)),
        ("Hotel", context.build_workload("hotel", DataPattern::Hotel, 100, DAY, 4)),
    ] {
        for_each_system(|system| {
            let (requests, sample_count) = encode_workload(system, &workload);
            system.send_requests(&requests);
            system.flush();
            verify_stored_samples(system, &workload);
            let bytes_per_sample = system.measure_disk_usage().unwrap() / sample_count as f64;
            context.results.record(label, UNIT, system.name(), bytes_per_sample);
        });
    }
    let dataset_directory = env::var_os("TIDEMILL_DATASETS").filter(|_| !context.is_tiny);
    for entry in dataset_directory.into_iter().flat_map(|directory| fs::read_dir(directory).unwrap()) {
        let path = fs::canonicalize(entry.unwrap().path()).unwrap();
        if path.extension().is_some_and(|extension| extension == "csv") {
            measure_dataset(context, &path);
        }
    }
}

fn for_each_system(mut measure: impl FnMut(&mut dyn SystemUnderTest)) {
    let mut tidemill = Tidemill::start(Topology::Standalone, SeriesKind::Stream);
    let mut peer = VictoriaMetrics::start();
    measure(&mut tidemill);
    measure(&mut peer);
}

fn measure_dataset(context: &mut BenchmarkContext, csv_path: &Path) {
    let label = csv_path.file_name().unwrap().to_string_lossy();
    let recordings = import_dataset(csv_path);
    let series_count = recordings.len() * COPY_COUNT;
    let workload = Workload { series_count, ..context.build_workload("file", DataPattern::Hotel, 0, DAY, 0) };
    let build_column = |series_index: usize| {
        let recording = &recordings[series_index % recordings.len()];
        (series_index, build_rotated_copy(recording, series_index / recordings.len(), workload.start))
    };
    let columns: Vec<SeriesSamples> = (0..series_count).map(build_column).collect();

    for_each_system(|system| {
        let requests: Vec<_> =
            columns.chunks(1).flat_map(|chunk| system.encode_requests(&workload, chunk)).collect();
        system.send_requests(&requests);
        system.flush();
        let system_name = system.name();
        let mut sample_count = 0;
        let mut changed_count = 0;
        for (series_index, sent_samples) in &columns {
            let stored_samples = system.read_samples(&workload, *series_index);
            assert_eq!(
                stored_samples.len(),
                sent_samples.len(),
                "{system_name} returned the wrong number of samples for series {series_index} of {label}"
            );
            changed_count +=
                stored_samples.iter().zip(sent_samples).filter(|(stored, sent)| stored != sent).count();
            sample_count += sent_samples.len();
        }
        assert!(
            changed_count == 0 || system_name != "Tidemill",
            "Tidemill must be lossless, but changed {changed_count} samples of {label}"
        );
        eprintln!("{label}: {system_name} changes {changed_count} of {sample_count} values");
        context.results.record(
            &label,
            UNIT,
            system_name,
            system.measure_disk_usage().unwrap() / sample_count as f64,
        );
    });
}

/// Parses a CSV file by importing it into a temporary Tidemill, and returns the samples of each stream series.
fn import_dataset(csv_path: &Path) -> Vec<api::Samples> {
    let mut tidemill = Tidemill::start(Topology::Embedded, SeriesKind::Stream);
    let pipeline = &mut tidemill.pipeline;
    pipeline.add_writer(SeriesKind::Event);
    pipeline
        .run_command(&["import", csv_path.to_str().unwrap(), "--site=file", "--device=d", "--timezone=UTC"])
        .unwrap();
    let series_list = pipeline.api.query_json("series");
    let series_names = series_list.as_array().unwrap().iter().filter_map(|series| series["name"].as_str());
    series_names
        .filter(|name| !name.ends_with("/online"))
        .filter_map(|name| pipeline.api.get_samples(name).ok())
        .collect()
}

/// Returns the rows of `recording`, rotated and shifted to end before `end`. Each `copy_index` starts at another
/// row, so that a database cannot compress the copies against each other.
fn build_rotated_copy(recording: &api::Samples, copy_index: usize, end: Timestamp) -> Samples {
    let row_count = recording.time.len();
    let period = *recording.time.last().unwrap() - recording.time[0] + HOUR;
    let first_row = copy_index * row_count / COPY_COUNT;
    let build_sample = |row: usize| {
        let offset =
            recording.time[row % row_count] - recording.time[first_row] + (row / row_count) as i64 * period;
        (end - period + offset, recording.value[row % row_count])
    };
    (first_row..first_row + row_count).map(build_sample).collect()
}
