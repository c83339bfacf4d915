//! A gateway whose outbox and store are maps in memory.

use std::{collections::BTreeMap, time::Duration};

use tidemill_core::{DurationMs, Event, EventState, Point, Record, Timestamp};
use tidemill_runtime::Clock;
use tidemill_service::Telemetry;

use crate::{
    login_recorders::LoginRecorders,
    mapper::MessageMapper,
    processor::{InboundMessage, MessageProcessor},
    restore::restore_recorders,
    settings::Settings,
    state_keys,
};

/// 2027-01-15T08:00:00Z.
pub const START: Timestamp = Timestamp::from_millis(1_800_000_000_000);

pub struct TestGateway {
    pub clock: Clock,
    pub recorder: LoginRecorders,
    pub state: BTreeMap<String, Vec<u8>>,
    pub rejection_reasons: Vec<String>,
    settings: Settings,
    telemetry: Telemetry,
    processor: MessageProcessor,
    points: BTreeMap<String, Vec<Point>>,
    events: BTreeMap<String, Vec<Event>>,
}

impl TestGateway {
    pub fn start(config_toml: &str) -> TestGateway {
        let clock = Clock::simulated(START);
        let settings = Settings::parse(config_toml).unwrap();
        let state = BTreeMap::new();
        let (telemetry, processor, recorder) = restore_components(&settings, &state, &clock);
        TestGateway {
            clock,
            recorder,
            state,
            rejection_reasons: Vec::new(),
            settings,
            telemetry,
            processor,
            points: BTreeMap::new(),
            events: BTreeMap::new(),
        }
    }

    /// Restarts as after a crash: only the committed state remains.
    pub fn restart(&mut self) {
        (self.telemetry, self.processor, self.recorder) =
            restore_components(&self.settings, &self.state, &self.clock);
        self.commit_messages(&[]);
    }

    pub fn publish(&mut self, topic: &str, payload: &str) {
        let message = InboundMessage {
            topic: topic.to_owned(),
            payload: payload.to_owned().into(),
            publisher: None,
            received_at: self.clock.now(),
            is_retained: false,
        };
        self.commit_messages(&[message]);
    }

    /// Publishes `fields` for the device `lab/<device>`, dated at `time`.
    pub fn publish_dated(&mut self, device: &str, time: Timestamp, fields: &str) {
        self.publish(&format!("tidemill/in/lab/{device}"), &format!(r#"{{"time":{time},{fields}}}"#));
    }

    pub fn commit_messages(&mut self, messages: &[InboundMessage]) {
        let readings = self.processor.process_messages(messages, &mut self.recorder);
        for column in readings.streams {
            self.points.entry(column.series.to_string()).or_default().extend(column.records);
        }
        for column in readings.events {
            self.events.entry(column.series.to_string()).or_default().extend(column.records);
        }
        self.rejection_reasons.extend(readings.rejections.into_iter().map(|rejection| rejection.reason));
        for (key, value) in readings.state_updates {
            self.state.remove(&key);
            self.state.extend(value.map(|value| (key, value)));
        }
        self.state.insert(state_keys::HEARTBEAT.to_owned(), self.clock.now().to_string().into_bytes());
    }

    /// Returns the time since [`START`] and the value of each sample, in order of arrival.
    pub fn get_samples(&self, series: &str) -> Vec<(DurationMs, f64)> {
        let points = self.points.get(series).into_iter().flatten();
        points.filter_map(|point| Some((point.time - START, point.value()?))).collect()
    }

    pub fn get_sample_times(&self, series: &str) -> Vec<DurationMs> {
        self.get_samples(series).into_iter().map(|(time, _)| time).collect()
    }

    /// Merges the updates as the store does. Start and end are relative to [`START`].
    pub fn get_events(&self, series: &str) -> Vec<(DurationMs, DurationMs, EventState)> {
        let mut events = self.events.get(series).cloned().unwrap_or_default();
        Event::normalize(&mut events);
        events.retain(|event| event.state != EventState::Retracted);
        events.iter().map(|event| (event.start - START, event.end - START, event.state)).collect()
    }

    pub fn get_warnings(&self) -> String {
        self.telemetry.build_status_report().warnings.join("\n")
    }
}

fn restore_components(
    settings: &Settings,
    state: &BTreeMap<String, Vec<u8>>,
    clock: &Clock,
) -> (Telemetry, MessageProcessor, LoginRecorders) {
    let telemetry = Telemetry::new(clock.clone()).for_service("gateway");
    let mapper = MessageMapper::new(settings);
    let recorder = restore_recorders(state, settings.series_limits, None, &mapper, &telemetry);
    let processor = MessageProcessor::new(&mapper, &telemetry);
    (telemetry, processor, recorder)
}

pub async fn advance_time(duration: DurationMs) {
    tokio::time::advance(Duration::from_millis(duration as u64)).await;
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}
