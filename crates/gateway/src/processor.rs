//! Converts a batch of messages to the content of one commit: readings, rejections and state updates.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use tidemill_bus::Readings;
use tidemill_core::{Publisher, Timestamp};
use tidemill_runtime::Clock;
use tidemill_service::{Counter, Telemetry};
use tidemill_wire::{
    Message as _, encode_login,
    proto::{RejectCause, RejectedMessage, SourceReject},
};

use crate::{
    login_recorders::LoginRecorders,
    mapper::MessageMapper,
    update::{DeviceUpdate, MappingResult, Rejection},
};

/// The topic, the series and the payload of a rejection are each truncated to this size.
const MAX_EXCERPT_BYTES: usize = 300;

/// Further distinct rejections of one commit are counted under [`OVERFLOW_REASON`].
const MAX_REJECTIONS_PER_COMMIT: usize = 200;
const OVERFLOW_REASON: &str = "too many distinct rejections in one commit to list them individually";

/// A kept message must fit into one MongoDB document.
const MAX_KEPT_MESSAGE_BYTES: usize = 8 << 20;
/// A third-party broker may refuse a packet of 1 MiB, and the batch would then never leave the outbox.
pub(crate) const MAX_KEPT_MESSAGE_BYTES_ON_OTHER_BROKERS: usize = 1_000_000;

pub(crate) struct InboundMessage {
    pub topic: String,
    pub payload: Bytes,
    pub publisher: Option<Arc<Publisher>>,
    pub received_at: Timestamp,
    /// The message was published at an unknown time before the gateway subscribed.
    pub is_retained: bool,
}

#[derive(Clone)]
pub(crate) struct MessageProcessor {
    /// A larger message that is rejected is only counted.
    pub max_kept_message_bytes: usize,
    mapper: MessageMapper,
    telemetry: Telemetry,
    clock: Clock,
    mapped_messages: Counter,
    rejections: Counter,
    timestamp_fallbacks: Counter,
    rounded_values: Counter,
}

impl MessageProcessor {
    pub fn new(mapper: &MessageMapper, telemetry: &Telemetry) -> MessageProcessor {
        MessageProcessor {
            max_kept_message_bytes: MAX_KEPT_MESSAGE_BYTES,
            mapper: mapper.clone(),
            telemetry: telemetry.clone(),
            clock: telemetry.clock(),
            mapped_messages: telemetry.register_counter("messages", "Messages that matched a mapping"),
            rejections: telemetry.register_counter("rejects", "Messages and fields that were rejected"),
            timestamp_fallbacks: telemetry.register_counter(
                "redated_messages",
                "Messages whose invalid timestamp was replaced with the receive time",
            ),
            rounded_values: telemetry.register_counter(
                "rounded_values",
                "Integers beyond 2^53 that were rounded to the nearest double",
            ),
        }
    }

    pub fn process_messages(&self, messages: &[InboundMessage], recorders: &mut LoginRecorders) -> Readings {
        let mut rejection_counts = RejectionCounts::default();
        let mut discovery_updates = Vec::new();
        let mut last_timestamp_fallback = None;
        let mut rejected_messages = Vec::new();
        let (now, uptime) = (self.clock.now(), self.clock.read_uptime().elapsed_ms);
        recorders.iter_mut().for_each(|recorder| recorder.observe_clock(now, uptime));
        for message in messages {
            let InboundMessage { topic, payload, publisher, received_at, is_retained } = message;
            let login = publisher.as_ref().map(|publisher| publisher.login.as_str());
            let Some(mut result) = self.mapper.map_login_message(topic, payload, login, *received_at) else {
                continue;
            };
            self.mapped_messages.inc();
            if self.mapper.is_discovery_topic(topic) {
                discovery_updates
                    .extend(self.mapper.write_discovery_registry().take_state_updates(topic, login));
            } else if *is_retained {
                keep_only_availability(&mut result);
            }
            recorders.record_updates(&mut result, *received_at, topic, publisher.as_deref());
            if !result.rejections.is_empty() && !is_retained {
                rejected_messages.extend(self.keep_message(message, &mut result));
            }
            if let Some(reason) = result.timestamp_fallback_reason {
                self.timestamp_fallbacks.inc();
                last_timestamp_fallback = Some((topic, reason));
            }
            self.report_rounded_values(&result.rounded_series);
            self.rejections.inc_by(result.rejections.len() as u64);
            for rejection in result.rejections {
                rejection_counts.add_rejection(message, rejection);
            }
        }
        if let Some((topic, reason)) = last_timestamp_fallback {
            let warning = format!(
                "messages on {:?} are dated by their arrival, because {reason}",
                truncate_text(topic)
            );
            self.telemetry.set_warning(reason, &warning);
        }
        // Advance only to the last receive time: under a backlog, a queued message may still extend an off
        // delay.
        let last_time = messages.last().map_or_else(|| self.clock.now(), |message| message.received_at);
        for recorder in recorders.iter_mut() {
            recorder.device_clocks.report_skews(&self.telemetry, recorder.server_clock.running_time());
            recorder.advance_time(last_time);
        }
        let mut readings = recorders.take_readings();
        readings.state_updates.extend(discovery_updates);
        readings.rejected_messages = rejected_messages;
        readings.rejections = rejection_counts.into_records();
        readings
    }

    /// Returns what a retry of `message` needs. If that is too large, adds a rejection to `result` instead.
    fn keep_message(&self, message: &InboundMessage, result: &mut MappingResult) -> Option<RejectedMessage> {
        let login = message.publisher.as_ref().map(|publisher| publisher.login.as_str());
        let causes = result.list_causes().into_iter();
        let rejected_message = RejectedMessage {
            topic: message.topic.clone(),
            payload: message.payload.to_vec(),
            received_ms: message.received_at.as_millis(),
            login: message.publisher.as_deref().map(encode_login),
            causes: causes.map(|cause| RejectCause { series: cause.series, reason: cause.reason }).collect(),
            stored_positions: std::mem::take(&mut result.recorded_positions),
            discovery_messages: self
                .mapper
                .read_discovery_registry()
                .get_discovery_messages(&message.topic, login),
            clock_correction_ms: result.clock_correction.unwrap_or(0),
        };
        let max_bytes = self.max_kept_message_bytes;
        if rejected_message.encoded_len() > max_bytes {
            result.reject_message(format!(
                "the message is not kept for a retry, because it exceeds {max_bytes} bytes"
            ));
            return None;
        }
        Some(rejected_message)
    }

    fn report_rounded_values(&self, rounded_series: &[String]) {
        let Some(series) = rounded_series.last() else { return };
        self.rounded_values.inc_by(rounded_series.len() as u64);
        let warning =
            format!("integers of {series:?} are beyond 2^53, and are stored rounded to the nearest double");
        self.telemetry.set_warning("rounded values", &warning);
    }
}

/// Reduces the result of a retained message to its availability, the only content that is still current. An
/// `online` field that is true and has a timestamp describes the past, so it is removed too.
fn keep_only_availability(result: &mut MappingResult) {
    for DeviceUpdate { readings, device_time, time_error, .. } in &mut result.updates {
        *time_error = None;
        readings.retain(|reading| {
            reading.as_online_state().is_some_and(|is_online| !is_online || device_time.is_none())
        });
    }
    result.updates.retain(|update| update.availability.is_some() || !update.readings.is_empty());
    result.rejections.clear();
    result.rounded_series.clear();
}

fn truncate_text(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_EXCERPT_BYTES)].to_owned()
}

/// The count and the latest payload of each distinct `(topic, series, reason)` in one commit.
#[derive(Default)]
struct RejectionCounts(BTreeMap<(String, String, String), SourceReject>);

impl RejectionCounts {
    fn add_rejection(&mut self, message: &InboundMessage, rejection: Rejection) {
        let mut key = (truncate_text(&message.topic), truncate_text(&rejection.series), rejection.reason);
        if self.0.len() >= MAX_REJECTIONS_PER_COMMIT && !self.0.contains_key(&key) {
            key = (String::new(), String::new(), OVERFLOW_REASON.to_owned());
        }
        let payload_excerpt = &message.payload[..message.payload.len().min(MAX_EXCERPT_BYTES)];
        let record = self.0.entry(key).or_default();
        record.count += 1;
        record.payload = truncate_text(&String::from_utf8_lossy(payload_excerpt));
    }

    fn into_records(self) -> Vec<SourceReject> {
        self.0
            .into_iter()
            .map(|((topic, series, reason), record)| SourceReject { topic, series, reason, ..record })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{restore::restore_recorders, settings::Settings};

    const NOW: Timestamp = Timestamp::from_millis(1_800_000_000_000);

    fn process_message(topic: &str, payload: &'static str, is_retained: bool) -> Readings {
        let settings = Settings::parse("").unwrap();
        let telemetry = Telemetry::new(Clock::simulated(NOW)).for_service("gateway");
        let message = InboundMessage {
            topic: topic.to_owned(),
            payload: payload.into(),
            publisher: None,
            received_at: NOW,
            is_retained,
        };
        let mapper = MessageMapper::new(&settings);
        let mut recorders =
            restore_recorders(&BTreeMap::new(), settings.series_limits, None, &mapper, &telemetry);
        MessageProcessor::new(&mapper, &telemetry).process_messages(&[message], &mut recorders)
    }

    #[test]
    fn discovery_message_is_stored_under_its_topic_and_deleted_by_an_empty_payload() {
        let topic = "homeassistant/sensor/node/power/config";
        let state_key = "announcement:homeassistant/sensor/node/power/config".to_owned();
        let payload = r#"{"stat_t":"node/power"}"#;
        assert_eq!(
            process_message(topic, payload, true).state_updates,
            [(state_key.clone(), Some(payload.into()))]
        );
        assert_eq!(process_message(topic, "", false).state_updates, [(state_key, None)]);
    }

    #[test]
    fn retained_message_records_only_availability() {
        let readings = process_message("tidemill/in/lab/meter", r#"{"power":5,"online":true,"t":nan}"#, true);
        let series: Vec<_> = readings.streams.iter().map(|column| column.series.as_str()).collect();
        assert_eq!(series, ["lab/meter/online"]);
        assert!(readings.rejections.is_empty());
    }
}
