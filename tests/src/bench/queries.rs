//! The latency of equivalent HTTP queries to Tidemill and VictoriaMetrics, during live ingestion.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, SeriesKind, Timestamp};
use tidemill_service::CancellationToken;

use super::{
    context::BenchmarkContext,
    peers::VictoriaMetrics,
    results::ResultTable,
    system::{SystemUnderTest, encode_workload},
    tidemill::Tidemill,
    workload::{DataPattern, Workload},
};
use crate::{Topology, format_loopback_address};

const REPETITION_COUNT: usize = 15;

struct Query {
    path_and_query: String,
    /// Extracts the numbers of a response that must be equal for all systems.
    extract_values: fn(&Value) -> Vec<f64>,
}

struct QueryCase {
    label: &'static str,
    tidemill: Query,
    victoria_metrics: Query,
}

struct QueryBenchmark {
    sound_workload: Workload,
    hotel_workload: Workload,
    /// The load that is ingested while the queries run.
    live_workload: Workload,
    cases: [QueryCase; 4],
    /// The values that the first system returned for each case.
    expected_values: [Option<Vec<f64>>; 4],
}

pub fn measure_queries(context: &mut BenchmarkContext) {
    let hour_count = if context.is_tiny { 1 } else { 720 };
    let sound_workload = context.build_workload("long", DataPattern::Sound, 1, HOUR, hour_count);
    let hotel_workload = context.build_workload("rooms", DataPattern::Hotel, 100, HOUR, hour_count.min(24));
    let mut benchmark = QueryBenchmark {
        sound_workload,
        hotel_workload,
        live_workload: context.build_workload("live", DataPattern::Sound, 1000, SECOND, 300),
        cases: build_cases(&sound_workload, &hotel_workload),
        expected_values: Default::default(),
    };
    for topology in [Topology::Standalone, Topology::Embedded] {
        let mut tidemill = Tidemill::start(topology, SeriesKind::Stream);
        let http_port = tidemill.pipeline.api.port;
        benchmark.measure_system(&mut tidemill, http_port, |case| &case.tidemill, &mut context.results);
    }
    let mut peer = VictoriaMetrics::start();
    let http_port = peer.http.port;
    benchmark.measure_system(&mut peer, http_port, |case| &case.victoria_metrics, &mut context.results);
}

impl QueryBenchmark {
    fn measure_system(
        &mut self,
        system: &mut (dyn SystemUnderTest + Sync),
        http_port: u16,
        select_query: fn(&QueryCase) -> &Query,
        results: &mut ResultTable,
    ) {
        let first_live_round = Workload { round_count: 1, ..self.live_workload };
        for workload in [&self.sound_workload, &self.hotel_workload, &first_live_round] {
            let (requests, _) = encode_workload(system, workload);
            system.send_requests(&requests);
        }
        system.flush();

        let system = &*system;
        let (live_requests, _) = encode_workload(system, &self.live_workload);
        let requests_per_round = live_requests.len() / self.live_workload.round_count;
        let ingest_shutdown = CancellationToken::new();
        let measurements = thread::scope(|scope| {
            let _shutdown_guard = ingest_shutdown.clone().drop_guard();
            scope.spawn(|| {
                for requests in
                    live_requests.chunks(requests_per_round).take_while(|_| !ingest_shutdown.is_cancelled())
                {
                    system.send_requests(requests);
                    thread::sleep(Duration::from_secs(1));
                }
            });
            self.cases.each_ref().map(|case| measure_latency(http_port, &select_query(case).path_and_query))
        });

        for ((case, expected_values), (latency_ms, response)) in
            self.cases.iter().zip(&mut self.expected_values).zip(measurements)
        {
            let values = (select_query(case).extract_values)(&response);
            assert!(!values.is_empty(), "{} returned no values for {:?}", system.name(), case.label);
            assert!(
                values == *expected_values.get_or_insert_with(|| values.clone()),
                "{} and the first system returned different values for {:?}",
                system.name(),
                case.label
            );
            results.record(case.label, "ms", system.name(), latency_ms);
        }
    }
}

/// Returns the median latency in milliseconds, and the last response.
fn measure_latency(http_port: u16, path_and_query: &str) -> (f64, Value) {
    let agent = ureq::agent();
    let escaped_path = path_and_query.replace('[', "%5B").replace(']', "%5D");
    let url = format!("http://{}{escaped_path}", format_loopback_address(http_port));
    let mut latencies_ms = Vec::new();
    let mut body = Vec::new();
    for _ in 0..REPETITION_COUNT {
        let started_at = Instant::now();
        body = agent
            .get(&url)
            .header("Accept-Encoding", "identity")
            .call()
            .unwrap()
            .body_mut()
            .read_to_vec()
            .unwrap();
        latencies_ms.push(started_at.elapsed().as_secs_f64() * 1000.0);
    }
    latencies_ms.sort_by(f64::total_cmp);
    (latencies_ms[REPETITION_COUNT / 2], serde_json::from_slice(&body).unwrap())
}

fn build_cases(sound_workload: &Workload, hotel_workload: &Workload) -> [QueryCase; 4] {
    let end = sound_workload.end();
    let full_duration = sound_workload.duration();
    let coarse_step = (full_duration / 720 / MINUTE * MINUTE).max(MINUTE);
    [
        build_samples_case("A raw hour at 10 Hz", end - HOUR.min(full_duration), end),
        build_bins_case("A day's minute bins", end - DAY.min(full_duration), end, MINUTE),
        build_bins_case("720 bins of 30 days", sound_workload.start, end, coarse_step),
        build_anomalies_case("Anomalies of 100 rooms in a day", hotel_workload.start, hotel_workload.end()),
    ]
}

fn build_samples_case(label: &'static str, start: Timestamp, end: Timestamp) -> QueryCase {
    QueryCase {
        label,
        tidemill: Query {
            path_and_query: format!("/api/v1/samples?series=long/d0/value&from={start}&to={end}"),
            extract_values: |response| extract_numbers(&response["value"], |value| value),
        },
        victoria_metrics: Query {
            path_and_query: format!(
                "/api/v1/export?match%5B%5D=long&start={}&end={}",
                start.as_millis() / SECOND,
                end.as_millis() / SECOND
            ),
            extract_values: |response| extract_numbers(&response["values"], |value| value),
        },
    }
}

fn build_bins_case(label: &'static str, start: Timestamp, end: Timestamp, step: DurationMs) -> QueryCase {
    // A VictoriaMetrics window includes its end and excludes its start. The offset of 1 ms reverses that.
    let promql = format!("max_over_time(long[{step}ms]%20offset%201ms)");
    QueryCase {
        label,
        tidemill: Query {
            path_and_query: format!(
                "/api/v1/bins?series=long/d0/value&from={start}&to={end}&step={}m",
                step / MINUTE
            ),
            extract_values: |response| extract_numbers(&response["max"], |max| max),
        },
        victoria_metrics: Query {
            path_and_query: format!(
                "/api/v1/query_range?query={promql}&start={}&end={}&step={step}ms",
                (start + step).as_millis() / SECOND,
                end.as_millis() / SECOND
            ),
            extract_values: |response| {
                extract_numbers(&response["data"]["result"][0]["values"], |sample| &sample[1])
            },
        },
    }
}

/// Counts the samples that are below 18 or above 25.
fn build_anomalies_case(label: &'static str, start: Timestamp, end: Timestamp) -> QueryCase {
    let range_selector = format!("rooms[{}ms]%20offset%201ms", end - start);
    let promql =
        format!("count_gt_over_time({range_selector},25)%2Bcount_le_over_time({range_selector},17.95)");
    QueryCase {
        label,
        tidemill: Query {
            path_and_query: format!("/api/v1/anomalies?match=rooms&from={start}&to={end}&below=18&above=25"),
            extract_values: |response| vec![extract_numbers(response, |room| &room["readings"]).iter().sum()],
        },
        victoria_metrics: Query {
            path_and_query: format!("/api/v1/query?query={promql}&time={}", end.as_millis() / SECOND),
            extract_values: |response| {
                vec![extract_numbers(&response["data"]["result"], |room| &room["value"][1]).iter().sum()]
            },
        },
    }
}

/// Returns the number that `select_field` selects in each element. The Prometheus API encodes numbers as strings.
fn extract_numbers(array: &Value, select_field: fn(&Value) -> &Value) -> Vec<f64> {
    let parse_number = |field: &Value| field.as_f64().or_else(|| field.as_str()?.parse().ok());
    array.as_array().unwrap().iter().map(select_field).filter_map(parse_number).collect()
}
