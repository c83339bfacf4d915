//! A store that stops responding, and responses that end early.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use tempfile::TempDir;
use tidemill_core::Timestamp;
use tidemill_tests::{ApiClient, ChildProcess, Pipeline, Topology, build_samples, wait_until};

/// The promised 5 s, and a margin for a loaded machine. Without the probes, the services take 10 s or more.
const MAX_DETECTION_TIME: Duration = Duration::from_secs(8);

fn get_status_code(client: &ApiClient, path: &str) -> u16 {
    client.request(path, &[]).unwrap().0
}

fn wait_until_writers_are_not_ready(pipeline: &Pipeline) {
    for writer in &pipeline.writers {
        wait_until("the writer is not ready", || get_status_code(&writer.http, "/readyz") == 503);
    }
}

#[test]
fn frozen_mongodb_fails_requests_and_readiness_within_seconds() {
    let mut pipeline = Pipeline::start(Topology::Standalone, 1);
    pipeline.database.servers[0].0.send_signal(Signal::STOP);
    let frozen_at = Instant::now();
    let api = &pipeline.api;
    thread::scope(|scope| {
        for path in ["/api/v1/latest", "/api/v1/status", "/api/v1/samples?series=a/b/c"] {
            scope.spawn(move || assert_eq!(get_status_code(api, path), 503, "{path}"));
        }
    });
    assert_eq!(get_status_code(api, "/readyz"), 503);
    wait_until_writers_are_not_ready(&pipeline);
    assert!(frozen_at.elapsed() < MAX_DETECTION_TIME, "{:?}", frozen_at.elapsed());

    pipeline.database.servers[0].0.send_signal(Signal::CONT);
    pipeline.api.wait_until_ready();
    assert_eq!(get_status_code(&pipeline.api, "/api/v1/latest"), 200);
    pipeline.writers.iter().for_each(|writer| writer.http.wait_until_ready());
}

#[test]
fn locked_embedded_store_fails_the_readiness_of_writers_but_no_query() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let connection = rusqlite::Connection::open(pipeline.path().join("store/catalogue.sqlite")).unwrap();
    connection.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let locked_at = Instant::now();
    wait_until_writers_are_not_ready(&pipeline);
    assert!(locked_at.elapsed() < MAX_DETECTION_TIME, "{:?}", locked_at.elapsed());
    assert_eq!(get_status_code(&pipeline.api, "/api/v1/latest"), 200);

    drop(connection);
    pipeline.writers.iter().for_each(|writer| writer.http.wait_until_ready());
}

#[test]
fn samples_command_accepts_a_pattern_that_selects_one_stream() {
    let pipeline = Pipeline::start(Topology::Embedded, 1);
    let producer = pipeline.start_producer("source");
    for series in ["lab/a/t", "lab/b/t"] {
        producer.commit(&build_samples(series, [(Timestamp::from_millis(1_700_000_000_000), 4.5)]));
    }
    producer.wait_until_acknowledged();
    assert!(pipeline.run_command(&["query", "samples", "lab/a"]).unwrap().contains("4.5"));
    let error = pipeline.run_command(&["query", "samples", "lab"]).unwrap_err();
    assert!(error.contains("2 match; name one, such as lab/a/t"), "{error}");
}

/// Answers `request_count` requests. Lists one series, and closes any other response after its first chunk.
fn serve_incomplete_responses(listener: &TcpListener, request_count: usize) {
    for stream in listener.incoming().take(request_count) {
        let mut stream = stream.unwrap();
        let header: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let (chunk, terminator) = if header[0].contains("/api/v1/series") {
            (r#"[{"name":"lab/a/t","kind":"stream","unit":"","labels":{},"samples_from":null}]"#, "0\r\n\r\n")
        } else {
            ("time,value\n1,4.5\n", "")
        };
        let head = "HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n";
        write!(stream, "{head}{:x}\r\n{chunk}\r\n{terminator}", chunk.len()).unwrap();
    }
}

#[test]
fn commands_fail_on_an_incomplete_response_and_leave_no_file() {
    let directory = TempDir::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let api_flag = format!("--api=http://{}", listener.local_addr().unwrap());
    thread::spawn(move || serve_incomplete_responses(&listener, 3));

    let arguments = ["query", "samples", "lab/a/t", "--format=csv", &api_flag];
    let mut query = ChildProcess::spawn_tidemill(directory.path(), &arguments);
    assert!(!query.wait().success());
    assert!(query.read_output().contains("\"error: the response is incomplete"), "{}", query.read_output());

    let output_directory = TempDir::new().unwrap();
    let output_flag = format!("--output={}", output_directory.path().join("export.csv").display());
    let mut export =
        ChildProcess::spawn_tidemill(directory.path(), &["export", "lab", &output_flag, &api_flag]);
    assert_eq!(export.wait().code(), Some(1), "{}", export.read_output());
    assert_eq!(fs::read_dir(output_directory.path()).unwrap().count(), 0);
}
