//! Deleting from an embedded store whose disk is full.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_core::{SECOND, SeriesKind, TimeRange};
use tidemill_tests::{Pipeline, Topology, build_samples, now};

const OLD_SERIES: &str = "lab/old/noise";
const NEW_SERIES: &str = "lab/new/temperature";

/// Stores about 3 MB in [`OLD_SERIES`], and one sample in [`NEW_SERIES`].
fn start_with_history() -> Pipeline {
    let mut pipeline = Pipeline::start_storage_and_api(Topology::Embedded, true);
    pipeline.start_broker();
    pipeline.add_writer(SeriesKind::Stream).http.wait_until_ready();
    let mut rng = StdRng::seed_from_u64(1);
    let samples =
        TimeRange::from_millis(0, 400_000 * SECOND).step_by(SECOND).map(|time| (time, rng.random()));
    pipeline.ingest([build_samples(OLD_SERIES, samples), build_samples(NEW_SERIES, [(now() - SECOND, 1.0)])]);
    pipeline.database.wait_until_compacted();
    pipeline
}

fn get_free_bytes(pipeline: &Pipeline) -> u64 {
    tidemill_runtime::files::get_free_disk_bytes(&pipeline.path().join("store")).unwrap()
}

#[test]
fn deletion_lets_a_running_writer_continue() {
    let pipeline = start_with_history();
    pipeline.disk.as_ref().unwrap().set_free_bytes(0);
    let producer = pipeline.start_producer("source");
    producer.commit(&build_samples(NEW_SERIES, [(now(), 2.0)]));
    pipeline.writers[0].process.wait_for_line("disk is full");
    pipeline.run_command(&["delete", OLD_SERIES, "--yes"]).unwrap();
    producer.wait_until_acknowledged();
    assert_eq!(pipeline.api.get_samples(NEW_SERIES).unwrap().value, [1.0, 2.0]);
}

#[test]
fn deletion_frees_space_while_no_service_runs() {
    let mut pipeline = start_with_history();
    pipeline.writers.clear();
    pipeline.api_server.kill();
    // Closing the last connection deletes the logs and the shared memory files.
    drop(pipeline.database.open_storage());
    pipeline.disk.as_ref().unwrap().set_free_bytes(0);
    pipeline.run_command(&["delete", OLD_SERIES, "--yes"]).unwrap();
    assert!(get_free_bytes(&pipeline) > 2_000_000, "{} bytes are free", get_free_bytes(&pipeline));
}
