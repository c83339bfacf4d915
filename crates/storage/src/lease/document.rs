//! The stored form of a lease.

use bson::DateTime;
use serde::{Deserialize, Serialize};
use tidemill_core::{DurationMs, Timestamp};

use super::holder::Holder;
use crate::bson_time::{from_bson_time, to_bson_time};

/// The compaction progress of a journal partition, which is stored with its lease.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PartitionState {
    /// When the lease expires or was released, by its holder's wall clock. It decides nothing.
    pub expires_at: Timestamp,
    /// When the last compaction that reached the end of the partition started.
    pub last_compacted_at: Timestamp,
    /// When the newest compacted entry was written, or 0.
    pub last_written_at: Timestamp,
    /// If set, the partition's views need it compacted at each multiple of this interval.
    pub view_interval: Option<DurationMs>,
}

/// A lease that is not a partition's uses only `expires_at` and `holder`.
#[derive(Serialize, Deserialize)]
pub(super) struct LeaseDocument {
    #[serde(rename = "held_until")]
    expires_at: DateTime,
    #[serde(rename = "folded")]
    last_compacted_at: DateTime,
    #[serde(rename = "delivered")]
    last_written_at: DateTime,
    #[serde(rename = "rhythm_ms")]
    view_interval: Option<DurationMs>,
    /// `None` if the lease is released.
    #[serde(rename = "holder", default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
}

impl LeaseDocument {
    pub fn new(state: PartitionState, holder: Option<Holder>) -> LeaseDocument {
        LeaseDocument {
            expires_at: to_bson_time(state.expires_at),
            last_compacted_at: to_bson_time(state.last_compacted_at),
            last_written_at: to_bson_time(state.last_written_at),
            view_interval: state.view_interval,
            holder,
        }
    }

    pub fn to_state(&self) -> PartitionState {
        PartitionState {
            expires_at: from_bson_time(self.expires_at),
            last_compacted_at: from_bson_time(self.last_compacted_at),
            last_written_at: from_bson_time(self.last_written_at),
            view_interval: self.view_interval,
        }
    }
}
