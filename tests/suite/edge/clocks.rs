//! An edge host without a real-time clock, whose system time is set late, stepped backwards or never set.

use std::{fs, ops::Range, thread::sleep, time::Duration};

use rustix::process::Signal;
use tidemill_core::{DurationMs, HOUR, Timestamp};
use tidemill_simulator::BrickletModel;
use tidemill_tests::{
    ApiClient, ChildProcess, FakeSystemClock, Pipeline, SimulatedStack, Topology, allocate_port, now,
    wait_until,
};

use super::fixture::{ACCEPTED_READINGS_METRIC, read_values, wait_for_event_states, wait_for_values};
use crate::server::{format_broker_flag, format_http_flag};

/// The edge trusts its own clock within 2 s of the writers' time, which it receives with some latency.
const TIME_TOLERANCE: DurationMs = 2500;

struct EdgeHost {
    edge: ChildProcess,
    http: ApiClient,
    clock: FakeSystemClock,
    simulator: SimulatedStack,
    pipeline: Pipeline,
}

impl EdgeHost {
    /// Starts no writer, so the edge has no time reference yet.
    fn boot(clock_offset: DurationMs) -> EdgeHost {
        let pipeline = Pipeline::start(Topology::Embedded, 0);
        let http = ApiClient::new(allocate_port());
        let simulator = SimulatedStack::start(
            &[("A", BrickletModel::Temperature), ("M", BrickletModel::MotionDetector)],
            None,
        );
        let host_directory = pipeline.path().join("edge-host");
        fs::create_dir(&host_directory).unwrap();
        let clock = FakeSystemClock::new(&host_directory, now() + clock_offset);
        let edge = clock.spawn_tidemill(&[
            "edge",
            &format_broker_flag(pipeline.mqtt_port),
            &format!("--brickd={}", simulator.address),
            &format_http_flag(http.port),
            "--flush-interval=100ms",
        ]);
        let host = EdgeHost { edge, http, clock, simulator, pipeline };
        host.wait_until_recording();
        host
    }

    fn count_accepted_readings(&self) -> f64 {
        self.http.get_metric(ACCEPTED_READINGS_METRIC)
    }

    fn wait_until_recording(&self) {
        self.http.wait_until_ready();
        wait_until("the edge has read both bricklets", || self.count_accepted_readings() >= 3.0);
    }

    /// Returns the range of real time in which the edge read the new temperature.
    fn record_temperature(&self, celsius: i32) -> Range<Timestamp> {
        let started_at = now();
        let previous_count = self.count_accepted_readings();
        self.simulator.stack().set_values("A", 0, &[celsius * 100]);
        wait_until("the edge accepts the temperature", || self.count_accepted_readings() > previous_count);
        started_at..now()
    }

    fn set_motion(&self, is_detected: bool) {
        self.simulator.stack().set_values("M", 0, &[is_detected.into()]);
    }

    fn read_sample_times(&self) -> Vec<Timestamp> {
        self.pipeline.api.get_samples("office/A/temperature").unwrap().time
    }

    fn run_status_command(&self) -> String {
        self.pipeline.run_command(&["status"]).unwrap()
    }
}

#[track_caller]
fn assert_time_in_range(time: Timestamp, expected_range: Range<Timestamp>) {
    assert!(
        (expected_range.start - TIME_TOLERANCE..expected_range.end + TIME_TOLERANCE).contains(&time),
        "{time} is not within {TIME_TOLERANCE} ms of {expected_range:?}"
    );
}

#[test]
fn readings_taken_before_the_clock_is_set_are_corrected_exactly_once() {
    let mut host = EdgeHost::boot(-3 * HOUR);
    let first_range = host.record_temperature(1);
    host.edge.kill();
    host.edge.start();
    host.wait_until_recording();
    host.clock.set_offset_seconds(0);
    let second_range = host.record_temperature(2);
    host.pipeline.add_writers(1);
    wait_for_values(&host.pipeline, "A/temperature", "0 1 2");
    // The restart records the value 1 a second time.
    let times = host.read_sample_times();
    assert_eq!(times.len(), 4, "{times:?}");
    assert_time_in_range(times[1], first_range);
    assert_time_in_range(times[3], second_range);
}

#[test]
fn unsynchronized_edge_uses_the_writers_time_and_ignores_a_backward_step() {
    const MIN_EVENT_DURATION: DurationMs = 1000;
    let mut host = EdgeHost::boot(5 * HOUR);
    host.pipeline.add_writers(1);
    let first_range = host.record_temperature(1);
    host.set_motion(true);
    wait_until("status reports the clock skew", || host.run_status_command().contains("ahead"));
    host.clock.set_offset_seconds(-3600);
    // The test measures this real time as the event's duration.
    sleep(Duration::from_millis(MIN_EVENT_DURATION as u64));
    let second_range = host.record_temperature(2);
    host.set_motion(false);

    wait_for_values(&host.pipeline, "A/temperature", "0 1 2");
    let times = host.read_sample_times();
    assert_time_in_range(times[1], first_range);
    assert_time_in_range(*times.last().unwrap(), second_range);
    wait_for_event_states(&host.pipeline, "M/motion", &["closed"]);
    let events = host.pipeline.api.get_events("office/M/motion").unwrap();
    assert!((MIN_EVENT_DURATION..60_000).contains(&(events.end[0] - events.start[0])), "{events:?}");
}

#[test]
fn readings_of_a_boot_whose_clock_was_never_set_are_delivered_and_reported_as_uncertain() {
    const CLOCK_OFFSET: DurationMs = -3 * HOUR;
    let mut host = EdgeHost::boot(CLOCK_OFFSET);
    host.set_motion(true);
    let first_range = host.record_temperature(1);
    host.edge.stop(Signal::TERM);
    host.clock.reboot();
    host.edge.start();
    host.pipeline.add_writers(1);
    wait_until("the readings of both boots are stored", || {
        read_values(&host.pipeline, "A/temperature").ends_with("1 _ 1")
    });
    let times = host.read_sample_times();
    assert_time_in_range(times[2], first_range.end..now());
    assert_time_in_range(times[1] - CLOCK_OFFSET, first_range);
    wait_until("status reports the uncertain times", || {
        host.run_status_command().matches("their times are uncertain").count() == 2
    });
    wait_for_event_states(&host.pipeline, "M/motion", &["lost", "open"]);
}
