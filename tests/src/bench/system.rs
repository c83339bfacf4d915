//! The interface of a benchmarked system, and the steps that all scenarios share.

use bytes::Bytes;

use super::workload::{Samples, SeriesSamples, Workload};

/// A write request, encoded before the measurement starts.
pub struct Request {
    /// The MQTT topic or the HTTP path. Empty for a MongoDB command.
    pub destination: String,
    pub body: Bytes,
}

pub trait SystemUnderTest {
    /// The label in the result table.
    fn name(&self) -> &'static str;

    /// A slow system ingests only the first `round_count / round_divisor` rounds of a workload.
    fn round_divisor(&self) -> usize {
        1
    }

    fn choose_series_per_request(&self, samples_per_series: usize) -> usize;

    fn encode_requests(&self, workload: &Workload, columns: &[SeriesSamples]) -> Vec<Request>;

    /// Returns once all requests are acknowledged.
    fn send_requests(&self, requests: &[Request]);

    /// Completes deferred work such as compaction, so that the measurement includes its cost.
    fn flush(&mut self) {}

    /// The total CPU time of the system's processes.
    fn cpu_seconds(&self) -> f64;

    fn read_samples(&self, workload: &Workload, series_index: usize) -> Samples;

    /// Returns the size of the stored samples in bytes, or `None` if it cannot be measured for this system.
    fn measure_disk_usage(&self) -> Option<f64> {
        None
    }
}

/// Returns the requests for all rounds of `workload`, and the number of samples in them.
pub fn encode_workload(system: &dyn SystemUnderTest, workload: &Workload) -> (Vec<Request>, usize) {
    let mut requests = Vec::new();
    let mut sample_count = 0;
    for columns in workload.generate_rounds() {
        let round_sample_count: usize = columns.iter().map(|(_, samples)| samples.len()).sum();
        let series_per_request = system.choose_series_per_request(round_sample_count.div_ceil(columns.len()));
        requests.extend(
            columns.chunks(series_per_request).flat_map(|chunk| system.encode_requests(workload, chunk)),
        );
        sample_count += round_sample_count;
    }
    (requests, sample_count)
}

/// Asserts that `system` returns the exact samples of the first, the middle and the last series.
pub fn verify_stored_samples(system: &dyn SystemUnderTest, workload: &Workload) {
    for series_index in [0, workload.series_count / 2, workload.series_count - 1] {
        let mut stored_samples = system.read_samples(workload, series_index);
        stored_samples.sort_by_key(|(time, _)| *time);
        assert!(
            stored_samples == workload.generate_series(series_index),
            "the samples of {} in {} differ from the workload",
            workload.format_series_name(series_index),
            system.name()
        );
    }
}

/// The requests of a workload for one system, with an additional warm-up round.
pub struct EncodedWorkload {
    /// The rounds that the requests contain, including the warm-up.
    pub workload: Workload,
    /// The first round, which creates the series and is not measured.
    pub warm_up_requests: Vec<Request>,
    pub measured_requests: Vec<Request>,
    pub measured_sample_count: f64,
}

impl EncodedWorkload {
    pub fn new(system: &dyn SystemUnderTest, workload: &Workload) -> EncodedWorkload {
        let round_count = workload.round_count.div_ceil(system.round_divisor()) + 1;
        let workload = Workload { round_count, ..*workload };
        let (warm_up_requests, warm_up_sample_count) =
            encode_workload(system, &Workload { round_count: 1, ..workload });
        let (mut requests, sample_count) = encode_workload(system, &workload);
        EncodedWorkload {
            workload,
            measured_requests: requests.split_off(warm_up_requests.len()),
            warm_up_requests,
            measured_sample_count: (sample_count - warm_up_sample_count) as f64,
        }
    }

    pub fn send_warm_up(&self, system: &mut dyn SystemUnderTest) {
        system.send_requests(&self.warm_up_requests);
        system.flush();
    }
}
