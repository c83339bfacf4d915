//! Chooses what to evict, so that a sender who floods the store with rejects loses only its own.

use std::collections::{BTreeMap, BinaryHeap};

use serde::{Deserialize, Serialize};
use tidemill_core::{
    Timestamp, get_device_key,
    reject::{KeptReject, RejectContent},
};

/// The bound on all kept rejects, with up to two writers.
pub const MAX_KEPT_BYTES: u64 = 64 << 20;
/// A writer enforces the bound each time that it has added this much, because doing so lists all documents.
pub(super) const EVICTION_INTERVAL_BYTES: u64 = 4 << 20;
pub(super) const EVICTION_TARGET_BYTES: u64 = MAX_KEPT_BYTES - 2 * EVICTION_INTERVAL_BYTES;

const MAX_TOPIC_LEVELS: usize = 4;
const MAX_LEVEL_BYTES: usize = 200;
const GATEWAY_SOURCE_PREFIX: &str = "gateway/";

/// What the bound has evicted since the store was created. The field names are stored and public.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evictions {
    #[serde(rename = "count")]
    pub count: i64,
    #[serde(rename = "bytes")]
    pub byte_count: i64,
    /// The time of the latest eviction.
    #[serde(rename = "time")]
    pub time: Option<Timestamp>,
}

/// Identifies the sender of `reject`, from the most general level to the most specific. The first is the login,
/// which is empty if there is none.
pub(super) fn build_sender_path(reject: &KeptReject) -> Vec<String> {
    let mut levels = vec![reject.publisher.as_ref().map_or("", |publisher| publisher.login.as_str())];
    match &reject.content {
        RejectContent::Message(_) => levels.extend(reject.topic.split('/').take(MAX_TOPIC_LEVELS)),
        RejectContent::Column(column) if reject.source.starts_with(GATEWAY_SOURCE_PREFIX) => {
            levels.push(&reject.source);
            levels.extend(get_device_key(column.series.as_str()).split('/'));
        }
        _ => levels.push(&reject.source),
    }
    levels.into_iter().map(|level| level[..level.floor_char_boundary(MAX_LEVEL_BYTES)].to_owned()).collect()
}

/// Returns the indexes of the `(sender path, size)` pairs, which are ordered from oldest to newest, that must be
/// evicted to fit into `max_bytes`.
pub(super) fn select_evicted(documents: &[(&[String], u64)], max_bytes: u64) -> Vec<usize> {
    let mut remaining_bytes: u64 = documents.iter().map(|(_, size)| size).sum();
    if remaining_bytes <= max_bytes {
        return Vec::new();
    }
    let mut evicted = order_for_eviction(documents, Vec::from_iter(0..documents.len()), 0);
    evicted.retain(|index| {
        let is_evicted = remaining_bytes > max_bytes;
        remaining_bytes -= documents[*index].1;
        is_evicted
    });
    evicted
}

/// Orders `indexes`, whose sender paths are equal before `depth`, by always taking the next document from the
/// branch that holds the most bytes. A sender that varies its topic or its device names thus competes as one.
fn order_for_eviction(documents: &[(&[String], u64)], indexes: Vec<usize>, depth: usize) -> Vec<usize> {
    let mut indexes_by_level: BTreeMap<Option<&String>, Vec<usize>> = BTreeMap::new();
    for index in &indexes {
        indexes_by_level.entry(documents[*index].0.get(depth)).or_default().push(*index);
    }
    let mut branches = Vec::new();
    let mut largest_first = BinaryHeap::new();
    for (level, members) in indexes_by_level {
        let byte_count: u64 = members.iter().map(|index| documents[*index].1).sum();
        largest_first.push((byte_count, branches.len()));
        let ordered =
            if level.is_some() { order_for_eviction(documents, members, depth + 1) } else { members };
        branches.push(ordered.into_iter());
    }
    let mut ordered = Vec::with_capacity(indexes.len());
    while let Some((byte_count, branch_index)) = largest_first.pop() {
        if let Some(index) = branches[branch_index].next() {
            ordered.push(index);
            largest_first.push((byte_count - documents[index].1, branch_index));
        }
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sender is a path with `/` between its levels, and has one document of 10 bytes.
    fn select_indexes(senders: &[&str], max_bytes: u64) -> Vec<usize> {
        let paths =
            Vec::from_iter(senders.iter().map(|sender| Vec::from_iter(sender.split('/').map(String::from))));
        let mut indexes =
            select_evicted(&Vec::from_iter(paths.iter().map(|path| (&path[..], 10))), max_bytes);
        indexes.sort_unstable();
        indexes
    }

    #[test]
    fn largest_sender_loses_its_oldest_documents() {
        let senders = ["/lab/quiet", "/lab/flood", "/lab/flood", "/lab/flood", "/lab/flood"];
        assert_eq!(select_indexes(&senders, 50), [0; 0]);
        assert_eq!(select_indexes(&senders, 30), [1, 2]);
    }

    #[test]
    fn login_that_varies_its_topics_competes_as_one_sender() {
        let senders = ["quiet/a", "quiet/a", "flood/a", "flood/b", "flood/c", "flood/d", "flood/e"];
        let evicted = select_indexes(&senders, 50);
        assert_eq!(evicted.len(), 2);
        assert!(evicted.iter().all(|index| senders[*index].starts_with("flood")), "{evicted:?}");
    }
}
