//! Messages of device logins, and the retry of rejected messages.

use std::sync::Arc;

use tidemill_bus::Readings;
use tidemill_core::{
    Event, EventState, MINUTE, Point, Publisher, Timestamp,
    reject::{KeptReject, RejectContent},
};
use tidemill_runtime::Clock;
use tidemill_service::{Telemetry, users::UserRegistry};
use tidemill_wire::{Batch, BatchId, encode_rejected_messages};

use crate::{
    login_recorders::{LoginRecorders, StateEntries},
    mapper::MessageMapper,
    processor::{InboundMessage, MessageProcessor},
    restore::restore_recorders,
    retry::RetryConverter,
    settings::Settings,
};

const START: Timestamp = Timestamp::from_millis(1_800_000_000_000);
const LINES_TOPIC: &str = "tidemill/lines/lab/any";
const DISCOVERY_TOPIC: &str = "homeassistant/sensor/node/power/config";

struct LoginGateway {
    clock: Clock,
    settings: Settings,
    state: StateEntries,
    components: (MessageProcessor, LoginRecorders),
}

fn restore_components(
    settings: &Settings,
    state: &StateEntries,
    clock: &Clock,
) -> (MessageProcessor, LoginRecorders) {
    let telemetry = Telemetry::new(clock.clone()).for_service("gateway");
    let mapper = MessageMapper::new(settings);
    let recorders = restore_recorders(state, settings.series_limits, None, &mapper, &telemetry);
    (MessageProcessor::new(&mapper, &telemetry), recorders)
}

impl LoginGateway {
    fn start(config_toml: &str) -> LoginGateway {
        let clock = Clock::simulated(START);
        let settings = Settings::parse(config_toml).unwrap();
        let state = StateEntries::new();
        LoginGateway { components: restore_components(&settings, &state, &clock), clock, settings, state }
    }

    fn restart(&mut self) {
        self.components = restore_components(&self.settings, &self.state, &self.clock);
    }

    /// Commits `(login, topic, payload)` messages together, a minute after the previous ones. An empty login is
    /// an anonymous client.
    async fn commit(&mut self, messages: &[(&str, &str, &str)]) -> Readings {
        tokio::time::advance(std::time::Duration::from_mins(1)).await;
        let messages = Vec::from_iter(messages.iter().map(|&(login, topic, payload)| InboundMessage {
            topic: topic.to_owned(),
            payload: payload.to_owned().into(),
            publisher:
                (!login.is_empty()).then(|| Arc::new(Publisher { login: login.to_owned(), site: None })),
            received_at: self.clock.now(),
            is_retained: false,
        }));
        let readings = self.components.0.process_messages(&messages, &mut self.components.1);
        for (key, value) in readings.state_updates.clone() {
            self.state.remove(&key);
            self.state.extend(value.map(|value| (key, value)));
        }
        readings
    }
}

/// Returns `<login> <series> <values>` for each stream column, with `None` for a gap marker.
fn format_streams(readings: &Readings) -> Vec<String> {
    let lines = readings.streams.iter().map(|column| {
        let login = column.attribution.as_ref().map_or("", |attribution| &attribution.publisher.login);
        format!("{login} {} {:?}", column.series, Vec::from_iter(column.records.iter().map(Point::value)))
    });
    lines.collect()
}

/// Passes the rejected messages through the wire format, as a writer receives them.
fn keep_rejects(readings: Readings) -> Vec<KeptReject> {
    let payload =
        encode_rejected_messages(BatchId { producer_id: 1, sequence: 1 }, START, readings.rejected_messages);
    Batch::<Point>::decode(&payload).unwrap().kept_rejects
}

fn retry_rejects(config_toml: &str, rejects: &[KeptReject]) -> Vec<KeptReject> {
    let users = UserRegistry::watch_directory("no such directory".as_ref()).unwrap();
    let mut converter = RetryConverter::new(Some(&Settings::parse(config_toml).unwrap()), users, []);
    rejects.iter().flat_map(|reject| converter.convert_reject(reject, None)).collect()
}

/// Returns `<series> <minutes since START>=<value>…` for a column, and `message` for a message that stays.
fn format_conversion(reject: &KeptReject) -> String {
    let RejectContent::Column(kept) = &reject.content else { return "message".to_owned() };
    let points = kept.to_column::<Point>(None).unwrap().records;
    let values =
        points.iter().map(|point| format!(" {}={}", (point.time - START) / MINUTE, point.value().unwrap()));
    format!("{}{}", kept.series, String::from_iter(values))
}

#[tokio::test(start_paused = true)]
async fn senders_of_one_series_never_share_a_column() {
    let mut gateway = LoginGateway::start("");
    let messages = [("", "air t=1"), ("a", "air t=2"), ("b", "air t=3"), ("", "air t=4"), ("a", "air t=5")];
    let readings = gateway.commit(&messages.map(|(login, payload)| (login, LINES_TOPIC, payload))).await;
    let expected = [("", 1), ("a", 2), ("", 4), ("a", 5), ("b", 3)];
    assert_eq!(
        format_streams(&readings),
        expected.map(|(login, value)| format!("{login} lab/air/t [Some({value}.0)]"))
    );
}

#[tokio::test(start_paused = true)]
async fn another_login_cannot_open_an_event_that_the_owner_closes() {
    let mut gateway = LoginGateway::start("");
    gateway.commit(&[("owner", LINES_TOPIC, "gate open=false")]).await;
    gateway.restart();
    let readings = gateway.commit(&[("other", LINES_TOPIC, "gate open=true")]).await;
    assert!(readings.events[0].attribution.as_ref().unwrap().is_foreign("lab/gate/open"));
    gateway.restart();
    let readings = gateway.commit(&[("owner", LINES_TOPIC, "gate open=false")]).await;
    assert!(readings.events.iter().all(|column| column.records.is_empty()), "{readings:?}");
}

#[tokio::test(start_paused = true)]
async fn offline_message_of_a_bridge_reaches_only_the_devices_of_its_login() {
    let mut gateway = LoginGateway::start("");
    let payload = r#"{"temperature":20}"#;
    gateway.commit(&[("a", "zigbee2mqtt/desk", payload), ("b", "zigbee2mqtt/hall", payload)]).await;
    let readings = gateway.commit(&[("b", "zigbee2mqtt/bridge/state", "offline")]).await;
    assert_eq!(
        format_streams(&readings),
        ["b zigbee/hall/online [Some(0.0)]", "b zigbee/hall/temperature [None]"]
    );
}

#[tokio::test(start_paused = true)]
async fn discovery_message_of_a_login_applies_only_to_that_login() {
    let mut gateway = LoginGateway::start("");
    gateway
        .commit(&[("node", DISCOVERY_TOPIC, r#"{"stat_t":"node/power"}"#), ("other", DISCOVERY_TOPIC, "")])
        .await;
    gateway.commit(&[("other", "homeassistant/sensor/node/fake/config", r#"{"stat_t":"node/power"}"#)]).await;
    gateway.restart();
    let readings = gateway.commit(&[("node", "node/power", "5"), ("third", "node/power", "6")]).await;
    assert_eq!(format_streams(&readings), ["node homeassistant/node/power [Some(5.0)]"]);
    assert!(readings.rejections[0].reason.contains("another login announced"));

    gateway.commit(&[("", DISCOVERY_TOPIC, "")]).await;
    gateway.restart();
    assert_eq!(format_streams(&gateway.commit(&[("node", "node/power", "7")]).await), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn retry_converts_only_the_values_that_are_not_stored_even_under_another_name() {
    let format_config = |prefix: &str, max_value: u8| {
        format!(
            "[[mapping]]\ntopic = 'r/{{site}}/{{device}}'\nfields = [{{ path = '*', metric = '{prefix}{{1}}', valid = [0, {max_value}] }}]"
        )
    };
    let mut gateway = LoginGateway::start(&format_config("", 10));
    let rejects =
        keep_rejects(gateway.commit(&[("a", "r/lab/oven", r#"[{"x":1,"y":20},{"x":2,"y":30}]"#)]).await);
    assert_eq!(rejects[0].publisher.as_ref().unwrap().login, "a");

    let mut converted = retry_rejects(&format_config("new_", 25), &rejects);
    assert_eq!(Vec::from_iter(converted.iter().map(format_conversion)), ["lab/oven/new_y 1=20", "message"]);
    let converted = retry_rejects(&format_config("", 99), &converted.split_off(1));
    assert_eq!(Vec::from_iter(converted.iter().map(format_conversion)), ["lab/oven/y 1=30"]);
}

#[tokio::test(start_paused = true)]
async fn retry_knows_the_discovered_mapping_of_a_message_beyond_a_limit() {
    let mut gateway = LoginGateway::start("[gateway]\nseries_per_device = 0");
    let messages = [("node", DISCOVERY_TOPIC, r#"{"stat_t":"node/power"}"#), ("node", "node/power", "5")];
    let rejects = keep_rejects(gateway.commit(&messages).await);
    for (config_toml, expected) in
        [("[gateway]\nseries_per_device = 0", "message"), ("", "homeassistant/node/power 1=5")]
    {
        assert_eq!(
            Vec::from_iter(retry_rejects(config_toml, &rejects).iter().map(format_conversion)),
            [expected]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn retry_pairs_the_states_of_separate_messages_and_leaves_no_event_open() {
    let mut gateway = LoginGateway::start("[gateway]\nseries_per_device = 0");
    let mut rejects = Vec::new();
    for state in ["on", "off", "on"] {
        rejects.extend(keep_rejects(gateway.commit(&[("", "tidemill/in/lab/gate/open", state)]).await));
    }
    let mut events = Vec::new();
    for reject in retry_rejects("", &rejects) {
        if let RejectContent::Column(kept) = reject.content
            && kept.series.metric() == "open"
        {
            events.extend(kept.to_column::<Event>(None).unwrap().records);
        }
    }
    tidemill_core::Record::normalize(&mut events);
    let actual = events.iter().map(|event| (event.start - START, event.end - START, event.state));
    let expected = [(MINUTE, 2 * MINUTE, EventState::Closed), (3 * MINUTE, 3 * MINUTE, EventState::Lost)];
    assert_eq!(Vec::from_iter(actual), expected);
}
