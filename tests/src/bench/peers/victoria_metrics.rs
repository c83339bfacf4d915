//! VictoriaMetrics, which receives Prometheus remote write requests.

use std::{collections::BTreeMap, thread::sleep, time::Duration};

use prost::Message;
use serde::Deserialize;
use tempfile::TempDir;
use tidemill_core::Timestamp;

use super::client::{SAMPLES_PER_REQUEST, post_requests};
use crate::{
    ApiClient, ChildProcess, allocate_port,
    bench::{
        system::{Request, SystemUnderTest},
        workload::{Samples, SeriesSamples, Workload},
    },
    format_loopback_address, wait_until,
};

/// Exceeds the one second for which VictoriaMetrics caches the values of `/metrics`.
const METRICS_REFRESH_DELAY: Duration = Duration::from_millis(1100);

/// The protobuf message of Prometheus remote write.
#[derive(Message)]
struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<TimeSeries>,
}

#[derive(Message)]
struct TimeSeries {
    #[prost(btree_map = "string, string", tag = "1")]
    labels: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
}

#[derive(Message)]
struct Sample {
    #[prost(double, tag = "1")]
    value: f64,
    #[prost(int64, tag = "2")]
    time: i64,
}

/// One line of the response of `/api/v1/export`.
#[derive(Deserialize)]
struct ExportLine {
    timestamps: Vec<Timestamp>,
    values: Vec<f64>,
}

pub struct VictoriaMetrics {
    server: ChildProcess,
    pub http: ApiClient,
    _directory: TempDir,
}

impl VictoriaMetrics {
    pub fn start() -> VictoriaMetrics {
        let directory = TempDir::new().unwrap();
        let http = ApiClient::new(allocate_port());
        let flags = [
            format!("-httpListenAddr={}", format_loopback_address(http.port)),
            format!("-storageDataPath={}/data", directory.path().display()),
            "-retentionPeriod=24".to_owned(),
            // Tidemill has no response cache either.
            "-search.disableCache".to_owned(),
        ];
        let server = ChildProcess::spawn(directory.path(), "victoria-metrics", &flags);
        wait_until("VictoriaMetrics responds to /health", || http.request("/health", &[]).is_ok());
        VictoriaMetrics { server, http, _directory: directory }
    }

    /// Returns the sum of a metric over all its label values.
    fn sum_metric(&self, metric_name: &str) -> f64 {
        let (_, metrics) = self.http.request("/metrics", &[]).unwrap();
        metrics
            .lines()
            .filter(|line| line.starts_with(metric_name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }
}

impl SystemUnderTest for VictoriaMetrics {
    fn name(&self) -> &'static str {
        "VictoriaMetrics"
    }

    fn choose_series_per_request(&self, samples_per_series: usize) -> usize {
        SAMPLES_PER_REQUEST.div_ceil(samples_per_series)
    }

    fn encode_requests(&self, workload: &Workload, columns: &[SeriesSamples]) -> Vec<Request> {
        let build_series = |(series_index, samples): &SeriesSamples| TimeSeries {
            labels: BTreeMap::from([
                ("__name__".to_owned(), workload.site.to_owned()),
                ("d".to_owned(), series_index.to_string()),
            ]),
            samples: samples.iter().map(|&(time, value)| Sample { time: time.as_millis(), value }).collect(),
        };
        let protobuf = WriteRequest { series: columns.iter().map(build_series).collect() }.encode_to_vec();
        let body = snap::raw::Encoder::new().compress_vec(&protobuf).unwrap().into();
        vec![Request { destination: "/api/v1/write".to_owned(), body }]
    }

    fn send_requests(&self, requests: &[Request]) {
        post_requests(self.http.port, requests);
    }

    fn flush(&mut self) {
        self.http.request("/internal/force_flush", &[]).unwrap();
    }

    fn cpu_seconds(&self) -> f64 {
        self.server.cpu_seconds()
    }

    fn read_samples(&self, workload: &Workload, series_index: usize) -> Samples {
        let selector = format!("{}{{d=\"{series_index}\"}}", workload.site);
        let (_, body) = self.http.request("/api/v1/export", &[("match[]", &selector)]).unwrap();
        body.lines()
            .map(|line| serde_json::from_str::<ExportLine>(line).unwrap())
            .flat_map(|line| line.timestamps.into_iter().zip(line.values))
            .collect()
    }

    /// Returns the data size after a forced merge.
    fn measure_disk_usage(&self) -> Option<f64> {
        self.http.request("/internal/force_merge", &[]).unwrap();
        sleep(METRICS_REFRESH_DELAY);
        wait_until("VictoriaMetrics has finished the forced merge", || {
            self.sum_metric("vm_active_force_merges") == 0.0
        });
        sleep(METRICS_REFRESH_DELAY);
        Some(self.sum_metric("vm_data_size_bytes"))
    }
}
