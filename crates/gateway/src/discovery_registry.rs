//! The mappings that discovery messages have registered.
//!
//! A device login's discovery message applies only to that login's messages, so it can neither remove nor redirect
//! the mappings of another. One from an admin or an anonymous client applies to all messages.

use std::collections::{BTreeMap, HashMap};

use tidemill_core::DurationMs;
use tidemill_parsers::sanitize_name_segment;

use crate::{
    discovery::parse_discovery_message,
    mapping::Mapping,
    state_keys::{self, StateUpdate},
    update::MappingResult,
};

const MAX_DISCOVERY_MESSAGES: usize = 20_000;
const MAX_DISCOVERY_PAYLOAD_BYTES: usize = 64 << 10;

/// A discovery message that is in effect.
struct Announcement {
    payload: String,
    /// The state and availability topics that it names.
    topics: Vec<String>,
}

/// The key of a discovery message is its topic, followed by `#<login>` if a device login sent it.
#[derive(Default)]
pub(crate) struct DiscoveryRegistry {
    announcements: BTreeMap<String, Announcement>,
    /// The mappings by state or availability topic, and then by key.
    mappings_by_topic: HashMap<String, BTreeMap<String, Vec<Mapping>>>,
    /// The keys of logins' messages that an unrestricted client has replaced, and that may still be stored.
    replaced_keys: Vec<String>,
}

fn format_key(discovery_topic: &str, login: Option<&str>) -> String {
    login.map_or_else(|| discovery_topic.to_owned(), |login| format!("{discovery_topic}#{login}"))
}

/// Returns the topic and the login in the key of a discovery message.
pub(crate) fn parse_key(key: &str) -> (&str, Option<&str>) {
    key.split_once('#').map_or((key, None), |(discovery_topic, login)| (discovery_topic, Some(login)))
}

impl DiscoveryRegistry {
    /// Returns whether any discovery message names `topic`.
    pub fn has_topic(&self, topic: &str) -> bool {
        self.mappings_by_topic.contains_key(topic)
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.mappings_by_topic.keys().map(String::as_str)
    }

    /// Returns the mappings for a message that `login` sends on `topic`.
    pub fn get_mappings(&self, topic: &str, login: Option<&str>) -> impl Iterator<Item = &Mapping> {
        self.select_entries(topic, login).flat_map(|(_, mappings)| mappings)
    }

    /// Returns the topic and the payload of the discovery messages behind [`DiscoveryRegistry::get_mappings`].
    pub fn get_discovery_messages(&self, topic: &str, login: Option<&str>) -> BTreeMap<String, String> {
        let to_message =
            |(key, _): (&String, _)| (parse_key(key).0.to_owned(), self.announcements[key].payload.clone());
        self.select_entries(topic, login).map(to_message).collect()
    }

    /// Returns whether only logins other than `login` have announced `topic`.
    pub fn is_announced_by_others(&self, topic: &str, login: Option<&str>) -> bool {
        let mut keys = self.mappings_by_topic.get(topic).into_iter().flat_map(BTreeMap::keys);
        self.select_entries(topic, login).next().is_none() && keys.any(|key| parse_key(key).1.is_some())
    }

    /// A login's own discovery message hides an unrestricted one on the same discovery topic.
    fn select_entries(
        &self,
        topic: &str,
        login: Option<&str>,
    ) -> impl Iterator<Item = (&String, &Vec<Mapping>)> {
        self.mappings_by_topic.get(topic).into_iter().flatten().filter(move |(key, _)| match parse_key(key) {
            (_, None) if login.is_some() => !self.announcements.contains_key(&format_key(key, login)),
            (_, announcer) => announcer == login,
        })
    }

    /// Returns `(site/device, metric, off delay, announcing login)` for each sensor that has an off delay.
    pub fn list_off_delays(&self) -> impl Iterator<Item = (String, String, DurationMs, Option<&str>)> {
        self.mappings_by_topic.values().flatten().flat_map(|(key, mappings)| {
            mappings.iter().filter_map(|mapping| {
                let field = mapping.fields.first()?;
                let device_key =
                    format!("{}/{}", sanitize_name_segment(mapping.site.as_ref()?), mapping.device.as_ref()?);
                Some((
                    device_key,
                    sanitize_name_segment(field.metric.as_ref()?),
                    field.off_delay?,
                    parse_key(key).1,
                ))
            })
        })
    }

    /// Replaces the mappings that `login` has registered through `discovery_topic`. Without a login, it replaces
    /// those of all logins. An empty `payload` only removes them.
    pub fn apply_discovery_message(
        &mut self,
        discovery_mapping: &Mapping,
        discovery_topic: &str,
        login: Option<&str>,
        payload: &str,
        result: &mut MappingResult,
    ) {
        let key = format_key(discovery_topic, login);
        self.remove_announcement(&key);
        if login.is_none() {
            let login_keys =
                self.announcements.range(format!("{key}#")..format!("{key}$")).map(|(key, _)| key.clone());
            for login_key in Vec::from_iter(login_keys) {
                self.remove_announcement(&login_key);
                self.replaced_keys.push(login_key);
            }
        }
        let mut mappings = Vec::new();
        if !payload.trim().is_empty() {
            if self.announcements.len() >= MAX_DISCOVERY_MESSAGES
                || payload.len() > MAX_DISCOVERY_PAYLOAD_BYTES
            {
                return result.reject_message(format!(
                    "the limit of {MAX_DISCOVERY_MESSAGES} discovery messages, or of {MAX_DISCOVERY_PAYLOAD_BYTES} bytes \
                     for one, is exceeded"
                ));
            }
            mappings = parse_discovery_message(discovery_mapping, discovery_topic, payload, result);
        }
        // A login's message without mappings is still needed if it hides an unrestricted one.
        if mappings.is_empty() && !self.announcements.contains_key(discovery_topic) {
            return;
        }
        let topics = mappings.iter().map(|(topic, _)| topic.clone()).collect();
        for (topic, mapping) in mappings {
            self.mappings_by_topic.entry(topic).or_default().entry(key.clone()).or_default().push(mapping);
        }
        self.announcements.insert(key, Announcement { payload: payload.to_owned(), topics });
    }

    /// Returns the changes to the stored state after `login` has sent a message on `discovery_topic`.
    pub fn take_state_updates(&mut self, discovery_topic: &str, login: Option<&str>) -> Vec<StateUpdate> {
        let keys =
            std::mem::take(&mut self.replaced_keys).into_iter().chain([format_key(discovery_topic, login)]);
        let to_update = |key: String| {
            let payload =
                self.announcements.get(&key).map(|announcement| announcement.payload.clone().into_bytes());
            (format!("{}{key}", state_keys::DISCOVERY_PREFIX), payload)
        };
        keys.map(to_update).collect()
    }

    fn remove_announcement(&mut self, key: &str) {
        for topic in self.announcements.remove(key).into_iter().flat_map(|announcement| announcement.topics) {
            if let Some(mappings_by_key) = self.mappings_by_topic.get_mut(&topic)
                && mappings_by_key.remove(key).is_some()
                && mappings_by_key.is_empty()
            {
                self.mappings_by_topic.remove(&topic);
            }
        }
    }
}
