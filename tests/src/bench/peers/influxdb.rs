//! InfluxDB 1.x, which receives its line protocol over HTTP.

use std::{fmt::Write, fs};

use serde_json::Value;
use tempfile::TempDir;

use super::client::{SAMPLES_PER_REQUEST, post_requests};
use crate::{
    ApiClient, ChildProcess, allocate_port,
    bench::{
        system::{Request, SystemUnderTest},
        workload::{Samples, SeriesSamples, Workload},
    },
    format_loopback_address, wait_until,
};

pub struct InfluxDb {
    server: ChildProcess,
    http: ApiClient,
    _directory: TempDir,
}

impl InfluxDb {
    pub fn start() -> InfluxDb {
        let directory = TempDir::new().unwrap();
        let http = ApiClient::new(allocate_port());
        let data_directory = directory.path().display();
        let rpc_address = format_loopback_address(allocate_port());
        let http_address = format_loopback_address(http.port);
        let config_toml = format!(
            "reporting-disabled = true\nreporting-enabled = false\nbind-address = '{rpc_address}'\n\
            [meta]\ndir = '{data_directory}/meta'\n\
            [data]\ndir = '{data_directory}/data'\nwal-dir = '{data_directory}/wal'\n\
            [monitor]\nstore-enabled = false\n\
            [http]\nbind-address = '{http_address}'\nlog-enabled = false\n"
        );
        let config_path = format!("{data_directory}/config");
        fs::write(&config_path, config_toml).unwrap();
        let server = ChildProcess::spawn(directory.path(), "influxd", &["-config", &config_path]);
        wait_until("InfluxDB has created the database", || {
            ureq::post(format!("http://{http_address}/query?q=CREATE+DATABASE+bench")).send_empty().is_ok()
        });
        InfluxDb { server, http, _directory: directory }
    }
}

impl SystemUnderTest for InfluxDb {
    fn name(&self) -> &'static str {
        "InfluxDB"
    }

    fn round_divisor(&self) -> usize {
        20
    }

    fn choose_series_per_request(&self, samples_per_series: usize) -> usize {
        SAMPLES_PER_REQUEST.div_ceil(samples_per_series)
    }

    fn encode_requests(&self, workload: &Workload, columns: &[SeriesSamples]) -> Vec<Request> {
        let mut lines = String::new();
        for (series_index, samples) in columns {
            for (time, value) in samples {
                writeln!(lines, "{},d={series_index} v={value} {time}", workload.site).unwrap();
            }
        }
        vec![Request { destination: "/write?db=bench&precision=ms".to_owned(), body: lines.into() }]
    }

    fn send_requests(&self, requests: &[Request]) {
        post_requests(self.http.port, requests);
    }

    fn cpu_seconds(&self) -> f64 {
        self.server.cpu_seconds()
    }

    fn read_samples(&self, workload: &Workload, series_index: usize) -> Samples {
        let statement = format!("SELECT v FROM {} WHERE d = '{series_index}'", workload.site);
        let (_, body) =
            self.http.request("/query", &[("db", "bench"), ("epoch", "ms"), ("q", &statement)]).unwrap();
        let response: Value = serde_json::from_str(&body).unwrap();
        serde_json::from_value(response["results"][0]["series"][0]["values"].clone()).unwrap()
    }
}
