//! Recognizes a message that a device resends because its acknowledgement was lost.
//!
//! Each QoS 1 or 2 message leaves a receipt, which is committed in the same transaction as its readings. Receipts
//! are stored in a ring of small chunks, so that a commit rewrites only a few of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem::take,
};

use crate::state_keys::StateUpdate;

/// Followed by a chunk's number modulo [`RING_CHUNK_COUNT`]. The value is a [`StoredChunk`] as JSON.
const STATE_KEY_PREFIX: &str = "receipts:";
/// Unit tests use a small ring, so that they can fill it quickly.
const RING_CHUNK_COUNT: u64 = if cfg!(test) { 8 } else { 8192 };
const RECEIPTS_PER_CHUNK: usize = 16;

/// The chunk's number, and the key and the content hash of each receipt.
type StoredChunk = (u64, Vec<(u64, u64)>);

pub(crate) struct Receipt {
    /// Identifies the client and the packet ID.
    pub key: u64,
    pub content_hash: u64,
    /// Without the DUP flag, a message is new whatever its packet ID and content.
    pub is_duplicate: bool,
}

/// Returns the first 8 bytes, little-endian, of the BLAKE3 hash of `topic` followed by `payload`. The result
/// is stored.
pub(crate) fn hash_message(topic: &str, payload: &[u8]) -> u64 {
    let hash = blake3::Hasher::new().update(topic.as_bytes()).update(payload).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a BLAKE3 hash has 32 bytes"))
}

fn format_state_key(chunk_number: u64) -> String {
    format!("{STATE_KEY_PREFIX}{}", chunk_number % RING_CHUNK_COUNT)
}

#[derive(Default)]
pub(crate) struct ReceiptLog {
    chunks: BTreeMap<u64, Vec<(u64, u64)>>,
    chunk_numbers_by_key: HashMap<u64, u64>,
    /// The chunk that takes new receipts.
    current_number: u64,
    dirty_numbers: BTreeSet<u64>,
}

impl ReceiptLog {
    /// `read_chunk` returns the stored value of a state key.
    pub fn restore(read_chunk: impl Fn(&str) -> Option<StoredChunk>) -> ReceiptLog {
        let chunks = BTreeMap::from_iter(
            (0..RING_CHUNK_COUNT).filter_map(|number| read_chunk(&format_state_key(number))),
        );
        let chunk_numbers_by_key = chunks
            .iter()
            .flat_map(|(number, receipts)| receipts.iter().map(|(key, _)| (*key, *number)))
            .collect();
        let current_number = chunks.keys().next_back().copied().unwrap_or(0);
        ReceiptLog { chunks, chunk_numbers_by_key, current_number, ..ReceiptLog::default() }
    }

    /// Returns the messages that are not resends, and the state updates that must be committed with them.
    pub fn filter_new_messages<M>(
        &mut self,
        messages: Vec<(M, Option<Receipt>)>,
    ) -> (Vec<M>, Vec<StateUpdate>) {
        let new_messages = messages
            .into_iter()
            .filter(|(_, receipt)| receipt.as_ref().is_none_or(|receipt| self.add_receipt(receipt)))
            .map(|(message, _)| message)
            .collect();
        // In ascending order, so a chunk replaces an evicted one that has the same state key.
        let encode_chunk = |number: u64| {
            let receipts = self.chunks.get(&number).filter(|receipts| !receipts.is_empty());
            (
                format_state_key(number),
                receipts.and_then(|receipts| serde_json::to_vec(&(number, receipts)).ok()),
            )
        };
        (new_messages, take(&mut self.dirty_numbers).into_iter().map(encode_chunk).collect())
    }

    pub fn remove_receipt(&mut self, key: u64) {
        if let Some(number) = self.chunk_numbers_by_key.remove(&key)
            && let Some(receipts) = self.chunks.get_mut(&number)
        {
            receipts.retain(|(stored_key, _)| *stored_key != key);
            self.dirty_numbers.insert(number);
        }
    }

    /// Returns false if `receipt` belongs to a resend.
    fn add_receipt(&mut self, receipt: &Receipt) -> bool {
        let entry = (receipt.key, receipt.content_hash);
        let chunk = self.chunk_numbers_by_key.get(&receipt.key).and_then(|number| self.chunks.get(number));
        if receipt.is_duplicate && chunk.is_some_and(|receipts| receipts.contains(&entry)) {
            return false;
        }
        self.remove_receipt(receipt.key);
        if self.chunks.get(&self.current_number).is_some_and(|receipts| receipts.len() >= RECEIPTS_PER_CHUNK)
        {
            self.current_number += 1;
            let evicted_number = self.current_number.checked_sub(RING_CHUNK_COUNT);
            for (key, _) in evicted_number.and_then(|number| self.chunks.remove(&number)).unwrap_or_default()
            {
                self.chunk_numbers_by_key.remove(&key);
            }
        }
        self.chunks.entry(self.current_number).or_default().push(entry);
        self.chunk_numbers_by_key.insert(receipt.key, self.current_number);
        self.dirty_numbers.insert(self.current_number);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_message(key: u64, content_hash: u64, is_duplicate: bool) -> (u64, Option<Receipt>) {
        (key, Some(Receipt { key, content_hash, is_duplicate }))
    }

    fn restore_log(updates: Vec<StateUpdate>) -> ReceiptLog {
        let state = BTreeMap::from_iter(updates);
        ReceiptLog::restore(|key| serde_json::from_slice(state.get(key)?.as_ref()?).ok())
    }

    #[test]
    fn only_a_flagged_message_with_the_same_key_and_content_is_a_resend() {
        let mut log = ReceiptLog::default();
        log.filter_new_messages(Vec::from_iter((1..=4).map(|key| build_message(key, 7, false))));
        log.remove_receipt(4);
        let (_, updates) = log.filter_new_messages::<u64>(Vec::new());
        let messages = [(1, 7, true), (2, 7, false), (3, 8, true), (4, 7, true), (5, 7, true)]
            .map(|(key, content_hash, is_duplicate)| build_message(key, content_hash, is_duplicate));
        assert_eq!(restore_log(updates).filter_new_messages(messages.into()).0, [2, 3, 4, 5]);
    }

    #[test]
    fn full_ring_evicts_its_oldest_chunk() {
        let capacity = RING_CHUNK_COUNT * RECEIPTS_PER_CHUNK as u64;
        let mut log = ReceiptLog::default();
        let (_, updates) =
            log.filter_new_messages(Vec::from_iter((0..=capacity).map(|key| build_message(key, 7, false))));
        for mut log in [log, restore_log(updates)] {
            let resends = [16, capacity, 15].map(|key| build_message(key, 7, true));
            assert_eq!(log.filter_new_messages(resends.into()).0, [15]);
        }
    }
}
