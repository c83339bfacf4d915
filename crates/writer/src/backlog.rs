//! Tracks the bytes that this writer has appended to the journal and has not yet seen compacted.
//!
//! A partition becomes urgent when it gets a new series or grows large, and is then compacted ahead of its
//! schedule. When compaction falls behind, ingestion blocks. The sources then keep their batches, which
//! bounds the size of the journal.

use std::collections::{HashMap, VecDeque};

use tidemill_storage::PartitionId;
use tokio::sync::watch;

/// A partition with this many pending bytes is urgent.
pub(crate) const URGENT_PARTITION_BYTES: usize = 3 << 20;
/// Ingestion blocks while the partitions of at least [`URGENT_PARTITION_BYTES`] add up to this size.
pub(crate) const MAX_URGENT_BYTES: usize = 48 << 20;

#[derive(Default)]
struct State {
    /// An upper bound of the bytes that this writer still has in each partition.
    pending_bytes: HashMap<PartitionId, usize>,
    urgent_queue: VecDeque<PartitionId>,
}

impl State {
    fn prioritize(&mut self, partition: PartitionId) {
        if !self.urgent_queue.contains(&partition) {
            self.urgent_queue.push_back(partition);
        }
    }

    fn has_capacity(&self) -> bool {
        let urgent_sizes =
            self.pending_bytes.values().filter(|byte_count| **byte_count >= URGENT_PARTITION_BYTES);
        urgent_sizes.sum::<usize>() < MAX_URGENT_BYTES
    }
}

/// Shared between a writer's ingester and its compaction scheduler.
#[derive(Default)]
pub(crate) struct CompactionBacklog(watch::Sender<State>);

impl CompactionBacklog {
    /// `entry_sizes` has the partition and the byte count of each appended journal entry.
    pub fn record_append(
        &self,
        entry_sizes: Vec<(PartitionId, usize)>,
        partitions_with_new_series: impl IntoIterator<Item = PartitionId>,
    ) {
        self.0.send_modify(|state| {
            for partition in partitions_with_new_series {
                state.prioritize(partition);
            }
            for (partition, byte_count) in entry_sizes {
                let pending_bytes = state.pending_bytes.entry(partition.clone()).or_default();
                *pending_bytes += byte_count;
                if *pending_bytes >= URGENT_PARTITION_BYTES {
                    state.prioritize(partition);
                }
            }
        });
    }

    pub fn reduce_pending_bytes(&self, partition: &PartitionId, compacted_bytes: usize) {
        self.0.send_modify(|state| {
            if let Some(pending_bytes) = state.pending_bytes.get_mut(partition) {
                *pending_bytes = pending_bytes.saturating_sub(compacted_bytes);
            }
        });
    }

    pub fn clear_pending_bytes(&self, partition: &PartitionId) {
        self.reduce_pending_bytes(partition, usize::MAX);
    }

    /// Appends `partition` to the queue of urgent partitions, unless it is already queued.
    pub fn prioritize(&self, partition: PartitionId) {
        self.0.send_modify(|state| state.prioritize(partition));
    }

    pub fn pop_urgent_partition(&self) -> Option<PartitionId> {
        let mut partition = None;
        self.0.send_modify(|state| partition = state.urgent_queue.pop_front());
        partition
    }

    pub async fn wait_for_urgent_partition(&self) {
        let _ = self.0.subscribe().wait_for(|state| !state.urgent_queue.is_empty()).await;
    }

    /// Waits until the urgent partitions are below [`MAX_URGENT_BYTES`].
    pub async fn wait_for_capacity(&self) {
        let _ = self.0.subscribe().wait_for(State::has_capacity).await;
    }
}
