//! Home Assistant's MQTT discovery: converts each discovery message to mappings for the topics that it names.

use serde_json::Value;
use tidemill_core::DurationMs;
use tidemill_parsers::sanitize_name_segment;

use crate::{
    mapping::{AvailabilityMapping, FieldMapping, HoldTimeout, Mapping},
    update::MappingResult,
};

const MAX_TOPIC_BYTES: usize = 1000;

const SUPPORTED_COMPONENTS: [&str; 3] = ["sensor", "binary_sensor", "switch"];

/// Jinja filters that only convert, round or guard a value, and are therefore accepted and ignored.
const IGNORED_TEMPLATE_FILTERS: [&str; 5] = ["float", "int", "round", "default", "is_defined"];

/// The abbreviation and the full name of a configuration key. A device may use either.
type ConfigKey = (&'static str, &'static str);

const VALUE_TEMPLATE_KEY: ConfigKey = ("val_tpl", "value_template");

#[derive(Debug, thiserror::Error)]
#[error("the value template does more than select a field; write a [[mapping]] for the state topic")]
struct UnsupportedTemplate;

/// Returns each topic that a discovery message names, with its mapping. Adds what is unusable to `result`.
///
/// `discovery_mapping` is the mapping that matched the message. It supplies the site and the default hold timeout.
pub(crate) fn parse_discovery_message(
    discovery_mapping: &Mapping,
    discovery_topic: &str,
    payload: &str,
    result: &mut MappingResult,
) -> Vec<(String, Mapping)> {
    // The topic is `<prefix>/<component>/[<node ID>/]<object ID>/config`.
    let (Ok(config), [_, component, ids @ .., _]) =
        (serde_json::from_str::<Value>(payload), &Vec::from_iter(discovery_topic.split('/'))[..])
    else {
        result
            .reject_message("a discovery message needs a JSON payload and a topic of at least three levels");
        return Vec::new();
    };
    let object_id = ids.last().copied().unwrap_or_default();
    let node_id = ids.first().copied().filter(|_| ids.len() > 1 || *component == "device");
    let root = Entity { config: &config, device_config: &config, component, object_id };
    let mut mappings = Vec::new();
    for entity in root.list_entities() {
        match entity.build_mappings(discovery_mapping, node_id) {
            Ok(entity_mappings) => mappings.extend(entity_mappings),
            Err(error) => result.reject_message(error.to_string()),
        }
    }
    mappings
}

/// One sensor, binary sensor or switch in a discovery message.
#[derive(Clone, Copy)]
struct Entity<'a> {
    config: &'a Value,
    /// The top level of the message, which supplies the keys that `config` lacks.
    device_config: &'a Value,
    component: &'a str,
    object_id: &'a str,
}

impl<'a> Entity<'a> {
    fn get_value(&self, (abbreviation, full_name): ConfigKey) -> Option<&'a Value> {
        [self.config, self.device_config]
            .into_iter()
            .find_map(|config| config.get(abbreviation).or(config.get(full_name)))
            .filter(|value| !value.is_null())
    }

    fn get_text(&self, key: ConfigKey) -> Option<String> {
        self.get_value(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    /// Returns a valid topic name, in which `~` is replaced with `base_topic`.
    fn get_topic(&self, key: ConfigKey, base_topic: &str) -> Option<String> {
        let topic = self.get_text(key)?.replacen('~', base_topic, 1);
        let is_valid = (1..=MAX_TOPIC_BYTES).contains(&topic.len())
            && !topic.contains(|character: char| character.is_control() || "+#".contains(character));
        is_valid.then_some(topic)
    }

    /// Converts a value of at least one second to milliseconds, capped at the maximum hold timeout.
    fn get_duration_ms(&self, key: ConfigKey) -> Option<u32> {
        let seconds = self.get_text(key)?.parse::<f64>().ok().filter(|seconds| *seconds >= 1.0)?;
        Some(((seconds * 1000.0) as u32).min(HoldTimeout::MAX.as_millis()))
    }

    /// Returns the entities under `components`, or this entity if the message has no such key.
    fn list_entities(self) -> Vec<Entity<'a>> {
        let Some(components) = self.get_value(("cmps", "components")).and_then(Value::as_object) else {
            return vec![self];
        };
        let to_entity = |(object_id, config): (&'a String, &'a Value)| {
            let component = config.get("p").or(config.get("platform"))?.as_str()?;
            Some(Entity { config, device_config: self.device_config, component, object_id })
        };
        components.iter().filter_map(to_entity).collect()
    }

    /// Returns `(topic, mapping)` for each availability topic and for the state topic. The list is empty if
    /// the component is unsupported or has no valid state topic.
    fn build_mappings(
        &self,
        discovery_mapping: &Mapping,
        node_id: Option<&str>,
    ) -> Result<Vec<(String, Mapping)>, UnsupportedTemplate> {
        if !SUPPORTED_COMPONENTS.contains(&self.component) {
            return Ok(Vec::new());
        }
        let base_topic = self.get_text(("~", "~")).unwrap_or("~".to_owned());
        let Some(state_topic) = self.get_topic(("stat_t", "state_topic"), &base_topic) else {
            return Ok(Vec::new());
        };
        let device_name = self.get_value(("dev", "device")).and_then(|device| device["name"].as_str());
        let device =
            escape_template(&sanitize_name_segment(node_id.or(device_name).unwrap_or(self.object_id)));
        let base_mapping = Mapping {
            site: discovery_mapping.site.clone(),
            device: Some(device),
            decimal_mark: discovery_mapping.decimal_mark,
            ..Mapping::default()
        };

        let mut mappings: Vec<_> = self
            .list_availability_topics(&base_topic)
            .into_iter()
            .map(|(topic, availability)| {
                (topic, Mapping { availability: Some(availability), ..base_mapping.clone() })
            })
            .collect();
        let field = self.build_field_mapping(discovery_mapping.hold_timeout, !mappings.is_empty())?;
        mappings.push((state_topic, Mapping { fields: vec![field], ..base_mapping }));
        Ok(mappings)
    }

    /// Reads the entries of `availability`, or else `availability_topic`. Skips those with an unsupported
    /// template.
    fn list_availability_topics(&self, base_topic: &str) -> Vec<(String, AvailabilityMapping)> {
        let read_entry = |entry: &Entity, topic_key, template_key| {
            let availability = AvailabilityMapping {
                path: parse_template_path(entry.get_text(template_key)).ok()?,
                online_values: Vec::from_iter(entry.get_text(("pl_avail", "payload_available"))),
                offline_values: Vec::from_iter(entry.get_text(("pl_not_avail", "payload_not_available"))),
                ..AvailabilityMapping::default()
            };
            Some((entry.get_topic(topic_key, base_topic)?, availability))
        };
        let Some(entries) = self.get_value(("avty", "availability")) else {
            return Vec::from_iter(read_entry(
                self,
                ("avty_t", "availability_topic"),
                ("avty_tpl", "availability_template"),
            ));
        };
        entries
            .as_array()
            .map_or(std::slice::from_ref(entries), Vec::as_slice)
            .iter()
            .filter_map(|config| {
                read_entry(
                    &Entity { config, device_config: config, ..*self },
                    ("t", "topic"),
                    VALUE_TEMPLATE_KEY,
                )
            })
            .collect()
    }

    fn build_field_mapping(
        &self,
        default_hold_timeout: Option<HoldTimeout>,
        has_availability: bool,
    ) -> Result<FieldMapping, UnsupportedTemplate> {
        let is_binary = self.component != "sensor";
        // An availability topic reports when the device goes offline, so its values can hold for longer.
        let availability_hold_timeout =
            has_availability.then_some(if is_binary { HoldTimeout::MAX } else { HoldTimeout::CHANGE_ONLY });
        let get_state_values = |state_key, payload_key, default: &str| {
            Vec::from_iter(is_binary.then(|| {
                self.get_text(state_key).or(self.get_text(payload_key)).unwrap_or(default.to_owned())
            }))
        };
        let unit = self
            .get_text(("unit_of_meas", "unit_of_measurement"))
            .filter(|unit| !is_binary && !unit.trim().is_empty());
        let is_numeric = unit.is_some() || self.get_value(("stat_cla", "state_class")).is_some();
        Ok(FieldMapping {
            path: parse_template_path(self.get_text(VALUE_TEMPLATE_KEY))?,
            metric: Some(escape_template(self.object_id)),
            unit: unit.map(|unit| escape_template(&unit)),
            on_values: get_state_values(("stat_on", "state_on"), ("pl_on", "payload_on"), "ON"),
            off_values: get_state_values(("stat_off", "state_off"), ("pl_off", "payload_off"), "OFF"),
            hold_timeout: self
                .get_duration_ms(("exp_aft", "expire_after"))
                .map(HoldTimeout)
                .or(default_hold_timeout)
                .or(availability_hold_timeout),
            off_delay: self
                .get_duration_ms(("off_dly", "off_delay"))
                .filter(|_| is_binary)
                .map(DurationMs::from),
            ignores_text: !is_binary && !is_numeric,
            is_discovered: true,
            ..FieldMapping::default()
        })
    }
}

/// Replaces braces with parentheses, so that text from a device is not interpreted as a mapping's template.
fn escape_template(text: &str) -> String {
    text.replace('{', "(").replace('}', ")")
}

/// Returns the dotted path that a Jinja template selects: `a.b` for `{{ value_json.a['b'] | float }}`.
/// Without a template, the path is empty and selects a scalar payload.
fn parse_template_path(template: Option<String>) -> Result<String, UnsupportedTemplate> {
    let Some(template) = template else { return Ok(String::new()) };
    let expression = template
        .trim()
        .strip_prefix("{{")
        .and_then(|inner| inner.strip_suffix("}}"))
        .ok_or(UnsupportedTemplate)?;
    let mut pipeline = expression.split('|').map(str::trim);
    let accessors = match pipeline.next().unwrap_or_default() {
        "value" => "",
        operand => operand.strip_prefix("value_json").ok_or(UnsupportedTemplate)?,
    };
    let has_only_accessors = accessors.split(['\'', '"']).step_by(2).all(|unquoted| {
        unquoted.chars().all(|character| character.is_alphanumeric() || "_.[]".contains(character))
    });
    if !has_only_accessors || template.contains('*') || !pipeline.all(is_ignored_filter) {
        return Err(UnsupportedTemplate);
    }
    let keys = accessors
        .split(['.', '[', ']'])
        .map(|key| key.trim_matches(['\'', '"']))
        .filter(|key| !key.is_empty());
    Ok(Vec::from_iter(keys).join("."))
}

/// Returns whether `filter` is one of [`IGNORED_TEMPLATE_FILTERS`], with nothing after its arguments.
fn is_ignored_filter(filter: &str) -> bool {
    let (name, arguments) =
        filter.split_once('(').map_or((filter, ")"), |(name, arguments)| (name.trim(), arguments));
    IGNORED_TEMPLATE_FILTERS.contains(&name)
        && arguments.find(')').is_some_and(|index| index + 1 == arguments.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discovery_registry::DiscoveryRegistry;

    #[test]
    fn only_templates_that_select_a_field_are_supported() {
        for (template, expected_path) in [
            ("{{ value }}", Some("")),
            ("{{ value_json.a['b c'] | round(1) | float }}", Some("a.b c")),
            ("{{ value_json.a * 10 }}", None),
            ("{{ value_json.a | round(1) + 1 }}", None),
            ("{{ value_json.a | round( }}", None),
            ("{{ value.a }}", None),
        ] {
            assert_eq!(
                parse_template_path(Some(template.to_owned())).ok().as_deref(),
                expected_path,
                "{template}"
            );
        }
    }

    #[test]
    fn device_message_registers_its_supported_components_until_it_is_cleared() {
        let payload = r#"{"~":"hall","avty":[{"t":"~/up"}],"cmps":{
            "motion":{"p":"binary_sensor","stat_t":"~/motion","off_dly":30},
            "lamp":{"p":"light","stat_t":"~/lamp"}}}"#;
        let discovery_mapping = Mapping { site: Some("home".to_owned()), ..Mapping::default() };
        let discovery_topic = "homeassistant/device/node/config";
        let mut registry = DiscoveryRegistry::default();
        registry.apply_discovery_message(
            &discovery_mapping,
            discovery_topic,
            None,
            payload,
            &mut MappingResult::default(),
        );
        let mut topics = Vec::from_iter(registry.topics());
        topics.sort_unstable();
        assert_eq!(topics, ["hall/motion", "hall/up"]);
        assert_eq!(
            Vec::from_iter(registry.list_off_delays()),
            [("home/node".to_owned(), "motion".to_owned(), 30_000, None)]
        );

        registry.apply_discovery_message(
            &discovery_mapping,
            discovery_topic,
            None,
            "",
            &mut MappingResult::default(),
        );
        assert_eq!(registry.topics().count(), 0);
    }
}
