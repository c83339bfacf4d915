//! The `tidemill/live/…` topics: one JSON message for each reading of a published batch. A batch is decoded
//! only while some subscription can match a live topic.

use std::{
    collections::BTreeSet,
    sync::{Arc, PoisonError, RwLock},
};

use serde::Serialize;
use tidemill_core::{Event, EventState, Point, SeriesKind, Timestamp};
use tidemill_wire::{
    Batch, WireRecord,
    topic::{self, LIVE_PREFIX, Topic},
};

use crate::{
    adapter::{matches_filter, packet::QoS},
    message::Message,
};

/// The subscribed filters that can match a live topic. Clones share the set.
#[derive(Clone, Default)]
pub(crate) struct LiveFilters(Arc<RwLock<BTreeSet<String>>>);

/// The payload of a live message. Its field names and their order are public.
#[derive(Serialize)]
struct LiveReading<'a> {
    #[serde(rename = "time")]
    time: Timestamp,
    /// `None` for a gap marker. For an event, 1 when it opens and 0 when it ends.
    #[serde(rename = "value")]
    value: Option<f64>,
    #[serde(rename = "unit")]
    unit: &'a str,
    #[serde(flatten)]
    event: Option<LiveEventFields>,
}

#[derive(Serialize)]
struct LiveEventFields {
    #[serde(rename = "state")]
    state: EventState,
    #[serde(rename = "start")]
    start: Timestamp,
    #[serde(rename = "length")]
    duration_seconds: f64,
}

impl LiveFilters {
    /// Records whether `pattern` has subscribers. Ignores a pattern that cannot match a live topic.
    pub fn set_subscribed(&self, pattern: &str, is_subscribed: bool) {
        let mut level_pairs = pattern.split('/').zip(LIVE_PREFIX.split_terminator('/'));
        if level_pairs.all(|(level, prefix_level)| [prefix_level, "+", "#"].contains(&level)) {
            let mut filters = self.0.write().unwrap_or_else(PoisonError::into_inner);
            if is_subscribed {
                filters.insert(pattern.to_owned());
            } else {
                filters.remove(pattern);
            }
        }
    }

    /// Returns the subscribed live messages for `message`, or none if it is not a batch or is a replayed
    /// batch.
    pub fn derive_live_messages(&self, message: &Message) -> Vec<Message> {
        if !message.topic.starts_with("tidemill/v1/") {
            return Vec::new();
        }
        let filters = self.0.read().unwrap_or_else(PoisonError::into_inner).clone();
        if filters.is_empty() || tidemill_wire::is_replay(&message.payload) {
            return Vec::new();
        }
        match Topic::parse(&message.topic) {
            Some(Topic::Batch(SeriesKind::Stream, _)) => {
                convert_batch(&message.payload, &filters, convert_point)
            }
            Some(Topic::Batch(SeriesKind::Event, _)) => {
                convert_batch(&message.payload, &filters, convert_event)
            }
            _ => Vec::new(),
        }
    }
}

fn convert_point<'a>(point: &Point, unit: &'a str) -> Option<LiveReading<'a>> {
    Some(LiveReading { time: point.time, value: point.value(), unit, event: None })
}

/// Returns `None` for an update that only extends an open event, or that retracts an event.
fn convert_event<'a>(event: &Event, unit: &'a str) -> Option<LiveReading<'a>> {
    let is_open = event.state == EventState::Open;
    let fields = LiveEventFields {
        state: event.state,
        start: event.start,
        duration_seconds: (event.end - event.start) as f64 / 1000.0,
    };
    (event.state != EventState::Retracted && (!is_open || event.end == event.start)).then(|| LiveReading {
        time: event.end,
        value: Some(is_open.into()),
        unit,
        event: Some(fields),
    })
}

fn convert_batch<R: WireRecord>(
    payload: &[u8],
    filters: &BTreeSet<String>,
    convert_record: for<'a> fn(&R, &'a str) -> Option<LiveReading<'a>>,
) -> Vec<Message> {
    let mut messages = Vec::new();
    // A batch that does not decode is skipped here, because the writers record it as a rejection.
    for column in Batch::<R>::decode(payload).map(|batch| batch.columns.to_columns()).unwrap_or_default() {
        // The writers reject such a column unless an admin has shared its device, which the broker cannot know.
        if column
            .attribution
            .as_ref()
            .is_some_and(|attribution| attribution.is_foreign(column.series.as_str()))
        {
            continue;
        }
        let live_topic = topic::format_live_topic(&column.series);
        if filters.iter().any(|filter| matches_filter(&live_topic, filter)) {
            let payloads = column
                .records
                .iter()
                .filter_map(|record| serde_json::to_vec(&convert_record(record, &column.unit)?).ok());
            messages.extend(
                payloads
                    .map(|json| Message::new(live_topic.clone(), json.into(), QoS::AtMostOnce, false, None)),
            );
        }
    }
    messages
}

#[cfg(test)]
mod tests {
    use tidemill_core::Column;
    use tidemill_wire::BatchId;

    use super::*;

    const EVENT_TOPIC: &str = "tidemill/v1/event/a/s";

    fn encode_batch<R: WireRecord>(unit: &str, records: Vec<R>) -> Vec<u8> {
        let column = Column::new("a/b/c".parse().unwrap(), unit, records);
        tidemill_wire::encode_batch(BatchId { producer_id: 1, sequence: 1 }, Timestamp::UNIX_EPOCH, &[column])
    }

    /// Encodes the updates of one event that opens, is extended and closes.
    fn encode_event_batch() -> Vec<u8> {
        let updates = [(1000, EventState::Open), (2000, EventState::Open), (3500, EventState::Closed)];
        encode_batch(
            "",
            updates
                .map(|(end_ms, state)| Event {
                    start: Timestamp::from_millis(1000),
                    end: Timestamp::from_millis(end_ms),
                    state,
                    hold_timeout: 9,
                    revision: 0,
                })
                .to_vec(),
        )
    }

    fn derive_payloads(filter: &str, batch_topic: &str, batch: Vec<u8>) -> Vec<String> {
        let live_filters = LiveFilters::default();
        live_filters.set_subscribed(filter, true);
        let message = Message::new(batch_topic.into(), batch.into(), QoS::AtLeastOnce, false, None);
        let live_messages = live_filters.derive_live_messages(&message);
        live_messages.iter().map(|message| String::from_utf8(message.payload.to_vec()).unwrap()).collect()
    }

    #[test]
    fn sample_and_gap_marker_have_the_public_json_format() {
        let batch = encode_batch(
            "°C",
            vec![
                Point::sample(Timestamp::from_millis(1000), 21.5, 0).unwrap(),
                Point::gap(Timestamp::from_millis(2000)),
            ],
        );
        assert_eq!(
            derive_payloads("tidemill/live/a/b/c", "tidemill/v1/stream/a/s", batch),
            [r#"{"time":1000,"value":21.5,"unit":"°C"}"#, r#"{"time":2000,"value":null,"unit":"°C"}"#]
        );
    }

    #[test]
    fn event_is_published_when_it_opens_and_when_it_closes() {
        let expected = [
            r#"{"time":1000,"value":1.0,"unit":"","state":"open","start":1000,"length":0.0}"#,
            r#"{"time":3500,"value":0.0,"unit":"","state":"closed","start":1000,"length":2.5}"#,
        ];
        for filter in ["#", "tidemill/live/#", "+/+/a/+/c"] {
            assert_eq!(derive_payloads(filter, EVENT_TOPIC, encode_event_batch()), expected, "{filter}");
        }
    }

    #[test]
    fn nothing_is_published_without_a_matching_subscription() {
        for filter in ["tidemill/v1/#", "tidemill/live/other/#"] {
            assert!(derive_payloads(filter, EVENT_TOPIC, encode_event_batch()).is_empty(), "{filter}");
        }
    }

    #[test]
    fn nothing_is_published_for_a_replayed_batch() {
        assert!(
            derive_payloads("#", EVENT_TOPIC, tidemill_wire::mark_as_replay(&encode_event_batch()))
                .is_empty()
        );
    }
}
