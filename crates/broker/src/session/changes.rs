//! Extracts what has changed in a session since it was last saved, and restores a saved session.
//!
//! A message that is acknowledged between two saves is never written.

use std::{collections::BTreeMap, mem::take};

use serde::{Deserialize, Serialize};

use super::state::{InFlightMessage, SessionState};
use crate::{adapter::packet::QoS, message::Delivery};

/// The state of a session's QoS 1 and 2 exchanges. It is stored as JSON.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SessionProgress {
    last_packet_id: u16,
    /// The packet ID and the [`Delivery::sequence`] of each outbound message. The latter is null after PUBREC.
    in_flight: Vec<(u16, Option<u64>)>,
    /// The packet IDs of the inbound QoS 2 messages that await PUBREL.
    unreleased: Vec<u16>,
}

pub(crate) struct QueueChanges {
    pub added_deliveries: Vec<Delivery>,
    pub removed_sequences: Vec<u64>,
    pub progress: Option<SessionProgress>,
}

impl QueueChanges {
    pub fn is_empty(&self) -> bool {
        self.added_deliveries.is_empty() && self.removed_sequences.is_empty() && self.progress.is_none()
    }
}

impl SessionState {
    /// Returns the changes since the previous call, or with `is_complete` the whole state. Omits QoS 0.
    pub fn take_changes(&mut self, is_complete: bool) -> QueueChanges {
        if is_complete {
            self.mark_unsaved();
        }
        let is_new = |delivery: &&Delivery| delivery.sequence > self.saved_sequence;
        let in_flight = self.in_flight.iter().filter_map(|sent| sent.delivery.as_ref()).filter(is_new);
        let new_deliveries = in_flight.chain(self.queue.iter().rev().take_while(is_new));
        let added_deliveries =
            new_deliveries.filter(|delivery| delivery.qos != QoS::AtMostOnce).cloned().collect();
        self.saved_sequence = self.last_sequence;
        let progress = take(&mut self.is_progress_changed).then(|| SessionProgress {
            last_packet_id: self.last_packet_id,
            in_flight: Vec::from_iter(
                self.in_flight
                    .iter()
                    .map(|sent| (sent.packet_id, sent.delivery.as_ref().map(|delivery| delivery.sequence))),
            ),
            unreleased: self.unreleased_packet_ids.keys().copied().collect(),
        });
        QueueChanges { added_deliveries, removed_sequences: take(&mut self.removed_sequences), progress }
    }

    /// Records that the file contains nothing of this session.
    pub fn mark_unsaved(&mut self) {
        self.saved_sequence = 0;
        self.removed_sequences.clear();
        self.is_progress_changed = true;
    }

    /// Fills an empty session. The keys of `deliveries` are their sequence numbers. No queue limit applies.
    pub fn restore_queue(&mut self, progress: SessionProgress, mut deliveries: BTreeMap<u64, Delivery>) {
        let in_flight_sequences = progress.in_flight.iter().filter_map(|(_, sequence)| *sequence);
        self.last_sequence = in_flight_sequences.chain(deliveries.keys().copied()).max().unwrap_or(0);
        self.saved_sequence = self.last_sequence;
        self.last_packet_id = progress.last_packet_id;
        self.unreleased_packet_ids =
            progress.unreleased.into_iter().map(|packet_id| (packet_id, true)).collect();
        for (packet_id, sequence) in progress.in_flight {
            let delivery = sequence.and_then(|sequence| deliveries.remove(&sequence));
            // Damage to the file may have destroyed the delivery.
            if delivery.is_some() == sequence.is_some() {
                self.in_flight_bytes += delivery.as_ref().map_or(0, |delivery| delivery.message.size_bytes());
                self.in_flight.push_back(InFlightMessage { packet_id, delivery });
            }
        }
        self.queued_bytes = deliveries.values().map(|delivery| delivery.message.size_bytes()).sum();
        self.queue = deliveries.into_values().collect();
    }
}
