//! Encodes topics and filters for the router, with an integer ID in place of each level.
//!
//! Workaround: the router of rumqttd 0.20.0 never frees a filter or a topic. An ID is reused once no filter
//! contains its level, and all levels that occur in no filter are encoded as `_`, so clients that generate
//! unique names do not exhaust its memory. The encoding also hides multi-byte characters, which make that
//! router panic at the start of a topic, and `$`, for which it closes the subscriber's link.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Write,
};

const WILDCARDS: [&str; 2] = ["+", "#"];

struct InternedLevel {
    id: usize,
    reference_count: usize,
}

#[derive(Default)]
pub(super) struct TopicInterner {
    levels: HashMap<String, InternedLevel>,
    free_ids: BTreeSet<usize>,
}

fn split_literal_levels(pattern: &str) -> impl Iterator<Item = &str> {
    pattern.split('/').filter(|level| !WILDCARDS.contains(level))
}

impl TopicInterner {
    pub fn add_filter(&mut self, pattern: &str) {
        for level in split_literal_levels(pattern) {
            let next_id = self.levels.len();
            let allocate_id =
                || InternedLevel { id: self.free_ids.pop_first().unwrap_or(next_id), reference_count: 0 };
            self.levels.entry(level.to_owned()).or_insert_with(allocate_id).reference_count += 1;
        }
    }

    pub fn remove_filter(&mut self, pattern: &str) {
        for level in split_literal_levels(pattern) {
            let Some(interned) = self.levels.get_mut(level) else { continue };
            interned.reference_count -= 1;
            if interned.reference_count == 0 {
                self.free_ids.extend(self.levels.remove(level).map(|interned| interned.id));
            }
        }
    }

    /// Encodes a topic, or a filter that has been added. The root level `s` or `t` keeps a leading wildcard
    /// from matching `$` topics.
    pub fn encode_topic(&self, topic: &str) -> String {
        let mut encoded = String::with_capacity(24);
        encoded.push(if topic.starts_with('$') { 's' } else { 't' });
        for level in topic.split('/') {
            let _ = match self.levels.get(level) {
                Some(interned) => write!(encoded, "/{}", interned.id),
                None if WILDCARDS.contains(&level) => write!(encoded, "/{level}"),
                None => encoded.write_str("/_"),
            };
        }
        encoded
    }
}
