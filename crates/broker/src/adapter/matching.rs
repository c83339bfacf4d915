//! rumqttd's syntax checks and its matching of one topic against one filter.

pub(crate) use rumqttd::protocol::{
    valid_filter as is_valid_filter_syntax, valid_topic as is_valid_topic_syntax,
};

/// Prepends the level `s` to a topic or filter that starts with `$`, and `t` to any other. The different root
/// levels keep a leading wildcard from matching `$` topics, as MQTT requires.
///
/// Workaround: `matches` in rumqttd 0.20.0 slices off a topic's first byte, which panics if the first
/// character is multi-byte, and it never matches a topic that starts with `$`.
pub(crate) fn add_root_level(topic: &str) -> String {
    [if topic.starts_with('$') { "s/" } else { "t/" }, topic].concat()
}

pub(crate) fn matches_filter(topic: &str, filter: &str) -> bool {
    rumqttd::protocol::matches(&add_root_level(topic), &add_root_level(filter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_multi_byte_levels_and_the_parent_level() {
        assert!(matches_filter("état/x", "+/x"));
        assert!(matches_filter("a", "a/#"));
    }

    #[test]
    fn dollar_topics_match_only_filters_that_start_with_a_dollar() {
        assert!(matches_filter("$SYS/x", "$SYS/#"));
        assert!(!matches_filter("$SYS/x", "#"));
        assert!(!matches_filter("$SYS/x", "+/x"));
    }
}
