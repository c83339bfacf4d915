//! Validation of topic names, and parsing of topic filters.

use crate::adapter::{
    add_root_level, is_valid_filter_syntax, is_valid_topic_syntax, packet::PublishProperties,
};

pub(crate) const SHARE_PREFIX: &str = "$share/";

/// Returns whether the filter `allowed` matches every topic that the filter `requested` matches. As in MQTT,
/// a leading wildcard does not cover `$` topics.
pub(crate) fn covers_filter(allowed: &str, requested: &str) -> bool {
    tidemill_wire::topic::filter_covers(&add_root_level(allowed), &add_root_level(requested))
}

pub(crate) fn is_valid_topic(topic: &str) -> bool {
    !topic.is_empty() && is_valid_mqtt_string(topic) && is_valid_topic_syntax(topic)
}

/// Returns `false` if `text` contains a control character or a Unicode noncharacter. Mosquitto's clients
/// disconnect when they receive one, so a single retained message with one would disconnect them on every
/// subscribe.
fn is_valid_mqtt_string(text: &str) -> bool {
    !text.contains(|character: char| {
        character.is_control()
            || matches!(character, '\u{fdd0}'..='\u{fdef}')
            || character as u32 & 0xFFFE == 0xFFFE
    })
}

pub(crate) fn has_valid_strings(properties: &PublishProperties) -> bool {
    let user_strings = properties.user_properties.iter().flat_map(|(name, value)| [name, value]);
    user_strings
        .chain(&properties.response_topic)
        .chain(&properties.content_type)
        .all(|text| is_valid_mqtt_string(text))
}

/// A validated topic filter from a SUBSCRIBE packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TopicFilter<'a> {
    /// The name in `$share/<name>/…`.
    pub share_group: Option<&'a str>,
    /// The filter without `$share/<name>/`.
    pub pattern: &'a str,
}

impl<'a> TopicFilter<'a> {
    /// Returns `None` if `text` is not a valid filter.
    pub fn parse(text: &'a str) -> Option<TopicFilter<'a>> {
        let filter = match text.strip_prefix(SHARE_PREFIX) {
            Some(group_and_pattern) => {
                let (group, pattern) = group_and_pattern.split_once('/')?;
                TopicFilter { share_group: Some(group), pattern }
            }
            None => TopicFilter { share_group: None, pattern: text },
        };
        let is_valid = filter.share_group.is_none_or(is_valid_topic)
            && is_valid_mqtt_string(text)
            && is_valid_filter_syntax(filter.pattern);
        is_valid.then_some(filter)
    }

    /// The prefix that all matching topics have in common.
    pub fn literal_prefix(&self) -> &'a str {
        self.pattern.split(['+', '#']).next().unwrap_or_default().trim_end_matches('/')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_filters_do_not_parse() {
        for text in ["", "a/#/b", "a+", "a/b#", "$share/g", "$share//a", "$share/+/a", "$share/g/"] {
            assert_eq!(TopicFilter::parse(text), None, "{text}");
        }
    }

    #[test]
    fn shared_filter_has_a_group_and_a_pattern() {
        assert_eq!(
            TopicFilter::parse("$share/g/a/#"),
            Some(TopicFilter { share_group: Some("g"), pattern: "a/#" })
        );
    }
}
