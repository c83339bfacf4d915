//! A set of sequence numbers that needs about one bit for each, since an outbox can hold millions of batches.

use std::{collections::BTreeMap, ops::RangeInclusive};

/// The key is a sequence number divided by 64, and the value has a bit for each remainder.
#[derive(Default)]
pub(super) struct SequenceSet(BTreeMap<u64, u64>);

impl SequenceSet {
    pub fn insert(&mut self, sequence: u64) {
        *self.0.entry(sequence / 64).or_default() |= 1 << (sequence % 64);
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.0.get(&(sequence / 64)).is_some_and(|bits| bits & (1 << (sequence % 64)) != 0)
    }

    /// Returns the members in `range`, in ascending order.
    pub fn iter_range(&self, range: RangeInclusive<u64>) -> impl Iterator<Item = u64> {
        let last_key = range.end() / 64;
        let keys =
            self.0.range(range.start() / 64..).map(|(key, _)| *key).take_while(move |key| *key <= last_key);
        keys.flat_map(|key| key * 64..=key * 64 + 63)
            .filter(move |sequence| range.contains(sequence) && self.contains(*sequence))
    }
}
