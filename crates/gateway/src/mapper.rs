//! Selects the mapping for a message and applies it.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use tidemill_core::Timestamp;
use tidemill_wire::topic::filter_covers;

use crate::{
    discovery_registry::DiscoveryRegistry,
    extraction::MatchedMessage,
    json::{Payload, parse_payloads},
    mapping::{Mapping, PayloadFormat},
    patterns::Captures,
    settings::Settings,
    update::MappingResult,
};

const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// Every message under this prefix is addressed to the gateway, so one without a mapping is rejected, not
/// ignored.
const INPUT_TOPIC_PREFIX: &str = "tidemill/in/";

/// Tidemill's own topics and `$` topics are never mapped, even if a mapping's wildcards match them.
const RESERVED_TOPIC_PREFIXES: [&str; 6] =
    ["tidemill/v1/", "tidemill/claim/", "tidemill/alert/", "tidemill/live/", "tidemill/status/", "$"];

/// Cloning is cheap, and clones share the discovery registry.
#[derive(Clone)]
pub(crate) struct MessageMapper {
    mappings: Arc<[Mapping]>,
    discovery_registry: Arc<RwLock<DiscoveryRegistry>>,
}

impl MessageMapper {
    pub fn new(settings: &Settings) -> MessageMapper {
        MessageMapper { mappings: settings.mappings.clone().into(), discovery_registry: Arc::default() }
    }

    pub fn read_discovery_registry(&self) -> RwLockReadGuard<'_, DiscoveryRegistry> {
        self.discovery_registry.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write_discovery_registry(&self) -> RwLockWriteGuard<'_, DiscoveryRegistry> {
        self.discovery_registry.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a mapper with the same configured mappings and no discovered ones.
    pub fn with_empty_registry(&self) -> MessageMapper {
        MessageMapper { mappings: self.mappings.clone(), discovery_registry: Arc::default() }
    }

    pub fn is_discovery_topic(&self, topic: &str) -> bool {
        self.mappings.iter().any(|mapping| {
            mapping.format == PayloadFormat::Discovery && mapping.topic.match_topic(topic).is_some()
        })
    }

    /// Returns whether the gateway must receive the messages of `topic`.
    pub fn matches_topic(&self, topic: &str) -> bool {
        !RESERVED_TOPIC_PREFIXES.iter().any(|prefix| topic.starts_with(prefix))
            && (topic.starts_with(INPUT_TOPIC_PREFIX)
                || self.mappings.iter().any(|mapping| mapping.topic.match_topic(topic).is_some())
                || self.read_discovery_registry().has_topic(topic))
    }

    /// Returns MQTT filters for all topics that the mapper matches. No filter covers another, because a
    /// broker may deliver one copy for each overlapping subscription.
    pub fn build_subscription_filters(&self) -> BTreeSet<String> {
        let mapping_filters = self.mappings.iter().map(|mapping| mapping.topic.to_mqtt_filter());
        let configured_filters =
            BTreeSet::from_iter(mapping_filters.chain([format!("{INPUT_TOPIC_PREFIX}#")]));
        let registry = self.read_discovery_registry();
        let is_covered = |candidate: &String| {
            configured_filters.iter().any(|filter| filter != candidate && filter_covers(filter, candidate))
        };
        let candidates = configured_filters.iter().cloned().chain(registry.topics().map(str::to_owned));
        candidates.filter(|candidate| !is_covered(candidate)).collect()
    }

    /// As [`MessageMapper::map_login_message`], for an admin or an anonymous client.
    pub fn map_message(&self, topic: &str, payload: &[u8], received_at: Timestamp) -> Option<MappingResult> {
        self.map_login_message(topic, payload, None, received_at)
    }

    /// Applies the first matching configured mapping, or else all discovered mappings of `topic`. A discovery
    /// message updates the registry. Returns `None` if no mapping applies.
    pub fn map_login_message(
        &self,
        topic: &str,
        payload: &[u8],
        login: Option<&str>,
        received_at: Timestamp,
    ) -> Option<MappingResult> {
        if !self.matches_topic(topic) {
            return None;
        }
        let mut result = MappingResult::default();
        if payload.len() > MAX_PAYLOAD_BYTES {
            result.reject_message(format!("the payload is larger than {MAX_PAYLOAD_BYTES} bytes"));
            return Some(result);
        }
        let text = String::from_utf8_lossy(payload);
        let json_payloads = LazyCell::new(|| parse_payloads(&text));
        // Returns `false` if no payload meets the mapping's conditions, so that the next mapping is tried.
        let apply_json_mapping = |mapping: &Mapping, captures: &Captures, result: &mut MappingResult| {
            let payloads = match &*json_payloads {
                Ok(payloads) => payloads,
                Err(error) => {
                    result.reject_message(error.to_string());
                    return true;
                }
            };
            let mut is_applied = false;
            for (element_index, payload) in payloads.iter().enumerate() {
                let message = MatchedMessage { mapping, captures, payload };
                if message.meets_conditions() {
                    message.extract_json(element_index, received_at, result);
                    is_applied = true;
                }
            }
            is_applied
        };
        for mapping in &*self.mappings {
            let Some(captures) = mapping.topic.match_topic(topic) else { continue };
            let message = MatchedMessage { mapping, captures: &captures, payload: &Payload::default() };
            match mapping.format {
                PayloadFormat::Json if !apply_json_mapping(mapping, &captures, &mut result) => continue,
                PayloadFormat::Json => {}
                _ if !message.meets_conditions() => continue,
                PayloadFormat::LineProtocol => message.extract_line_protocol(&text, &mut result),
                PayloadFormat::Discovery => {
                    self.write_discovery_registry().apply_discovery_message(
                        mapping,
                        topic,
                        login,
                        &text,
                        &mut result,
                    );
                }
            }
            // A generic availability topic may also belong to a discovered device, so those mappings apply
            // too.
            if mapping.availability.as_ref().is_some_and(|availability| availability.known_devices_only) {
                break;
            }
            return Some(result);
        }
        let mut is_any_applied = false;
        let registry = self.read_discovery_registry();
        for mapping in registry.get_mappings(topic, login) {
            is_any_applied |= apply_json_mapping(mapping, &Vec::new(), &mut result);
        }
        if !is_any_applied && result.updates.is_empty() {
            if registry.is_announced_by_others(topic, login) {
                result.reject_message(
                    "another login announced the topic; send the discovery message with the device's own login or as \
                     an admin, or write a [[mapping]]",
                );
                return Some(result);
            }
            if !topic.starts_with(INPUT_TOPIC_PREFIX) {
                return None;
            }
            result.reject_message(format!(
                "the topic is not {INPUT_TOPIC_PREFIX}<site>/<device>[/<metric>], or the payload contains no value"
            ));
        }
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejection_reasons_do_not_depend_on_the_rejected_value() {
        let config =
            "[[mapping]]\ntopic = 'range/{site}/{device}'\nfields = [{ path = 't', valid = [0, 9] }]";
        let mapper = MessageMapper::new(&Settings::parse(config).unwrap());
        let get_rejections = |topic, payload: &str| {
            mapper
                .map_message(topic, payload.as_bytes(), Timestamp::from_millis(1_800_000_000_000))
                .unwrap()
                .rejections
        };
        for (topic, first_payload, second_payload) in [
            ("range/a/b", r#"{"t":10}"#, r#"{"t":11}"#),
            ("range/a/b", r#"{"t":-1}"#, r#"{"t":-2}"#),
            ("range/a/b", r#"{"t":nan}"#, r#"{"t":inf}"#),
            ("range/a/b", r#"{"t":1"#, r#"{"t":23"#),
            ("tidemill/in/a/b/t", "warm", "cold"),
            ("tidemill/in/a/b", &"[".repeat(20), &"[".repeat(30)),
            ("tidemill/in/a/b", &"1".repeat(MAX_PAYLOAD_BYTES + 1), &"1".repeat(MAX_PAYLOAD_BYTES + 2)),
            ("tidemill/lines/a", "air t=x", "air t=z"),
            ("tele/a/LWT", "asleep", "busy"),
            ("homeassistant/sensor/a/b/config", "{", "{{"),
        ] {
            let rejections = get_rejections(topic, first_payload);
            assert_eq!(rejections.len(), 1, "{topic}");
            assert_eq!(rejections, get_rejections(topic, second_payload), "{topic}");
        }
    }
}
