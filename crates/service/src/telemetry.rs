//! The metrics, readiness checks and warnings of a process, and its `/healthz`, `/readyz` and `/metrics` routes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use tidemill_core::{DurationMs, SECOND, Timestamp, format_duration};
use tidemill_runtime::{Clock, lock_mutex};
use tokio::time::Instant;
use tracing::warn;

use crate::{readiness::ReadinessCheck, status_report::StatusReport};

/// How long a warning stays in status reports after it was last set.
const WARNING_TTL: Duration = Duration::from_hours(1);
const MAX_WARNING_BYTES: usize = 400;
const MIN_REPORTED_CLOCK_STEP: DurationMs = 2 * SECOND;

struct Warning {
    message: String,
    set_at: Instant,
}

impl Warning {
    fn is_expired(&self) -> bool {
        self.set_at.elapsed() > WARNING_TTL
    }
}

struct ReportedGauge {
    service: &'static str,
    name: &'static str,
    gauge: Gauge,
}

/// The telemetry of all services in the process.
#[derive(Default)]
struct ProcessState {
    registry: Registry,
    readiness_checks: Vec<ReadinessCheck>,
    gauges: Vec<ReportedGauge>,
    /// The latest warning for each service and warning key.
    warnings: BTreeMap<(&'static str, String), Warning>,
    /// For each service, the result of [`Clock::read_boot_time`] at its latest check for a step.
    boot_times: BTreeMap<&'static str, Timestamp>,
}

/// One service's handle to the telemetry and the clock of its process.
#[derive(Clone)]
pub struct Telemetry {
    service: &'static str,
    clock: Clock,
    state: Arc<Mutex<ProcessState>>,
}

impl Telemetry {
    /// Creates an empty registry. [`Telemetry::for_service`] derives a handle for each service.
    pub fn new(clock: Clock) -> Telemetry {
        Telemetry { service: "", clock, state: Arc::default() }
    }

    /// Returns a handle to the same registry whose metrics are named `tidemill_<service>_…`.
    pub fn for_service(&self, service: &'static str) -> Telemetry {
        Telemetry { service, ..self.clone() }
    }

    pub fn service(&self) -> &'static str {
        self.service
    }

    pub fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn register_metric<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        let full_name = format!("tidemill_{}_{name}", self.service.replace('-', "_"));
        lock_mutex(&self.state).registry.register(full_name, help, metric.clone());
        metric
    }

    pub fn register_counter(&self, name: &str, help: &str) -> Counter {
        self.register_metric(name, help, Counter::default())
    }

    /// Registers a gauge, which also appears in the service's [`StatusReport`].
    pub fn register_gauge(&self, name: &'static str, help: &str) -> Gauge {
        let gauge = self.register_metric(name, help, Gauge::default());
        lock_mutex(&self.state).gauges.push(ReportedGauge {
            service: self.service,
            name,
            gauge: gauge.clone(),
        });
        gauge
    }

    /// Registers the histogram `<name>_seconds`, with buckets from a millisecond to about a minute.
    pub fn register_duration_histogram(&self, name: &str, help: &str) -> Histogram {
        let histogram = Histogram::new(exponential_buckets(0.001, 4.0, 9));
        self.register_metric(&format!("{name}_seconds"), help, histogram)
    }

    /// Registers a check that must be healthy for the process to be ready. It is initially pending.
    pub fn register_readiness_check(&self, dependency: &'static str) -> ReadinessCheck {
        let check = ReadinessCheck::new(self.service, dependency);
        lock_mutex(&self.state).readiness_checks.push(check.clone());
        check
    }

    /// Returns a check that logs outages but affects neither `/readyz` nor the [`StatusReport`].
    pub fn register_optional_check(&self, dependency: &'static str) -> ReadinessCheck {
        ReadinessCheck::new(self.service, dependency)
    }

    /// Adds `message` to the service's [`StatusReport`] for an hour, replacing the warning with the same `key`.
    /// Logs it unless such a warning is already active.
    pub fn set_warning(&self, key: &str, message: &str) {
        let message = &message[..message.floor_char_boundary(MAX_WARNING_BYTES)];
        let warning = Warning { message: message.to_owned(), set_at: Instant::now() };
        let previous = lock_mutex(&self.state).warnings.insert((self.service, key.to_owned()), warning);
        if previous.is_none_or(|previous| previous.is_expired()) {
            warn!("{}: {message}", self.service);
        }
    }

    pub fn clear_warning(&self, key: &str) {
        lock_mutex(&self.state).warnings.remove(&(self.service, key.to_owned()));
    }

    /// Sets a warning if the wall clock was stepped since the service's previous call.
    pub fn report_clock_step(&self) {
        const WARNING_KEY: &str = "clock_step";
        let boot_time = self.clock.read_boot_time();
        let previous_boot_time = lock_mutex(&self.state).boot_times.insert(self.service, boot_time);
        let step = previous_boot_time.map_or(0, |previous| boot_time - previous);
        if step.abs() >= MIN_REPORTED_CLOCK_STEP {
            let direction = if step > 0 { "forward" } else { "back" };
            let distance = format_duration(step.abs() + SECOND / 2);
            self.clear_warning(WARNING_KEY);
            self.set_warning(
                WARNING_KEY,
                &format!("the clock of the {} jumped {direction} by {distance}", self.service),
            );
        }
    }

    pub fn build_status_report(&self) -> StatusReport {
        let state = lock_mutex(&self.state);
        let checks = state.readiness_checks.iter().filter(|check| check.service == self.service);
        let gauges = state.gauges.iter().filter(|entry| entry.service == self.service);
        let warnings = state
            .warnings
            .iter()
            .filter(|((service, _), warning)| *service == self.service && !warning.is_expired());
        StatusReport {
            time: self.clock.now(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            errors: checks.filter_map(ReadinessCheck::error_message).collect(),
            warnings: warnings.map(|(_, warning)| warning.message.clone()).collect(),
            gauges: gauges.map(|entry| (entry.name.to_owned(), entry.gauge.get())).collect(),
        }
    }

    /// Returns the routes `/healthz`, `/readyz` and `/metrics`, which cover all services in the process.
    pub fn build_router(&self) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(get_readiness))
            .route("/metrics", get(get_metrics))
            .with_state(self.clone())
    }
}

async fn get_readiness(State(telemetry): State<Telemetry>) -> (StatusCode, String) {
    let failures: String = lock_mutex(&telemetry.state)
        .readiness_checks
        .iter()
        .filter_map(ReadinessCheck::describe_failure)
        .collect();
    if failures.is_empty() {
        (StatusCode::OK, "ready\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, failures)
    }
}

async fn get_metrics(State(telemetry): State<Telemetry>) -> impl IntoResponse {
    let mut body = String::new();
    encode(&mut body, &lock_mutex(&telemetry.state).registry).expect("writing to a String cannot fail");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn create_telemetry(service: &'static str) -> Telemetry {
        Telemetry::new(Clock::simulated(Timestamp::from_millis(1000))).for_service(service)
    }

    #[tokio::test(start_paused = true)]
    async fn status_report_contains_only_its_own_service() {
        let edge = create_telemetry("edge");
        for telemetry in [&edge, &edge.for_service("broker")] {
            telemetry.register_gauge("bricklets", "").set(4);
            telemetry.register_readiness_check("disk").set_unhealthy("disk is full");
            telemetry.register_optional_check("webhook").set_unhealthy("connection refused");
            telemetry.set_warning("clock", "clock is not set");
        }
        let expected = json!({
            "time": 1000,
            "version": env!("CARGO_PKG_VERSION"),
            "faults": ["disk is full"],
            "notices": ["clock is not set"],
            "gauges": { "bricklets": 4 },
        });
        assert_eq!(serde_json::to_value(edge.build_status_report()).unwrap(), expected);
    }

    #[tokio::test(start_paused = true)]
    async fn warning_expires_after_its_ttl() {
        let telemetry = create_telemetry("edge");
        telemetry.set_warning("clock", "clock is not set");
        tokio::time::advance(WARNING_TTL).await;
        assert_eq!(telemetry.build_status_report().warnings.len(), 1);
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(telemetry.build_status_report().warnings.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn clock_step_is_reported_and_elapsed_time_is_not() {
        let telemetry = create_telemetry("api");
        telemetry.report_clock_step();
        tokio::time::advance(Duration::from_hours(5)).await;
        telemetry.report_clock_step();
        assert!(telemetry.build_status_report().warnings.is_empty());
        telemetry.clock().step(-90 * SECOND);
        telemetry.report_clock_step();
        assert_eq!(telemetry.build_status_report().warnings, ["the clock of the api jumped back by 1m 30s"]);
    }

    #[tokio::test]
    async fn process_is_ready_only_while_all_checks_are_healthy() {
        let telemetry = create_telemetry("edge");
        let check = telemetry.register_readiness_check("disk");
        let unavailable = |body: &str| (StatusCode::SERVICE_UNAVAILABLE, body.to_owned());
        assert_eq!(
            get_readiness(State(telemetry.clone())).await,
            unavailable("edge: waiting for the disk\n")
        );
        check.set_healthy();
        assert_eq!(get_readiness(State(telemetry.clone())).await.0, StatusCode::OK);
        check.set_unhealthy("disk is full");
        assert_eq!(get_readiness(State(telemetry)).await, unavailable("edge: disk is full\n"));
    }

    #[test]
    fn metric_names_have_the_service_prefix() {
        let telemetry = create_telemetry("stream-writer");
        telemetry.register_counter("journaled_bytes", "").inc();
        telemetry.register_duration_histogram("commit", "");
        let mut body = String::new();
        encode(&mut body, &lock_mutex(&telemetry.state).registry).unwrap();
        assert!(body.contains("\ntidemill_stream_writer_journaled_bytes_total 1\n"), "{body}");
        assert!(body.contains("\ntidemill_stream_writer_commit_seconds_count 0\n"), "{body}");
    }
}
