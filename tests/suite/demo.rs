//! `tidemill demo`, and the dashboard in a real browser.

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tidemill_core::MINUTE;
use tidemill_tests::{
    ApiClient, ChildProcess, MqttClient, TestProducer, build_samples, now, run_browser_scenario, wait_until,
};

use crate::server::{Server, expect_success, format_broker_flag, restart_and_wait_for_output, write_config};

/// The number of hourly bins that the last 23 hours always cover completely.
const FULL_HOUR_COUNT: usize = 21;

/// Returns one column of the hourly bins of the demo's history, or nothing if the query fails.
fn read_hourly_column(api: &ApiClient, column: &str) -> Vec<f64> {
    let to = (now() - MINUTE).to_string();
    let query =
        [("series", "demo/kitchen_door/sound_intensity"), ("from", "-23h"), ("to", &to), ("step", "1h")];
    let Ok(bins) = api.get::<Value>("bins", &query) else { return Vec::new() };
    let values: Vec<f64> = serde_json::from_value(bins[column].clone()).unwrap();
    values.into_iter().skip(1).take(FULL_HOUR_COUNT).collect()
}

#[test]
fn demo_shows_a_day_of_history_and_does_not_duplicate_it_after_a_restart() {
    let mut demo = Server::start(TempDir::new().unwrap(), &["demo"]);
    demo.process
        .wait_for_line(&format!("mosquitto_sub -t 'tidemill/live/#' -v -h 127.0.0.1 -p {}", demo.mqtt_port));
    let dashboard_url =
        demo.process.wait_for_line("Dashboard:").split_whitespace().last().unwrap().to_owned();
    wait_until("the history is stored", || {
        read_hourly_column(&demo.http, "coverage") == [1.0; FULL_HOUR_COUNT]
    });

    // The browser scenario verifies that the dashboard escapes this name.
    let producer = TestProducer::start(demo.path(), "source", demo.mqtt_port);
    producer.commit(&build_samples("x/<b>bold/<a href=x>%{y}", [(now(), 1.0)]));
    producer.wait_until_acknowledged();
    run_browser_scenario(demo.path(), &dashboard_url, "demo");

    assert!(demo.process.stop(Signal::INT).success());
    restart_and_wait_for_output(&mut demo.process, "Dashboard:");
    wait_until("the edge has delivered its readings", || {
        demo.http.get_metric("tidemill_edge_backlog_batches") == 0.0
            && demo.http.get_metric("tidemill_edge_accepted_readings_total") > 0.0
    });
    let sample_counts = read_hourly_column(&demo.http, "count");
    assert_eq!(sample_counts.len(), FULL_HOUR_COUNT);
    assert!(sample_counts.iter().all(|count| (30_000.0..=36_000.0).contains(count)), "{sample_counts:?}");
}

#[test]
fn dashboard_shows_the_series_alerts_and_rejections_of_a_simulated_hotel() {
    let directory = TempDir::new().unwrap();
    let config_flag = write_config(
        directory.path(),
        "[[alert]]\nname = 'Too warm'\nmatch = 'hotel/*/temperature'\nabove = 79",
    );
    let server = Server::start(directory, &["up", &config_flag]);
    let broker_flag = format_broker_flag(server.mqtt_port);
    expect_success(ChildProcess::spawn_tidemill(
        server.path(),
        &["sim", "hotel", "--span=1h", "--batches", &broker_flag],
    ));
    let _live_simulator = ChildProcess::spawn_tidemill(server.path(), &["sim", "hotel", &broker_flag]);
    MqttClient::connect(server.mqtt_port).publish("tidemill/in/lab/bench", "<img src=x onerror=alert(1)>");
    run_browser_scenario(server.path(), &server.http_url(), "hotel");
}
