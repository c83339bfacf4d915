//! Tracks which of a connection's messages its client could still resend.
//!
//! The hook keeps a receipt for each QoS 1 or 2 message, by which it recognizes a resend. A later message can have
//! the same packet ID and content, and also carry the DUP flag if its first transmission was lost. So a receipt is
//! released as soon as the client is known to have the acknowledgement.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::adapter::packet::QoS;

/// Takes the place of a keep-alive of zero.
const DEFAULT_KEEP_ALIVE: Duration = Duration::from_mins(5);
const CONFIRMATION_MARGIN: Duration = Duration::from_secs(10);

pub(super) struct ReceiptTracker {
    /// A hash of the client ID, whose low 16 bits are zero.
    key_prefix: u64,
    /// A client that receives nothing disconnects within two keep-alive intervals. So if it still sends this long
    /// after a PUBACK, it has received that PUBACK.
    confirmation_delay: Duration,
    /// When the PUBACK of each packet ID was sent, or `None` while its commit is pending.
    unconfirmed_packet_ids: HashMap<u16, Option<Instant>>,
    uncommitted_packet_ids: Vec<u16>,
    confirmed_packet_ids: HashSet<u16>,
    last_sweep_at: Instant,
}

impl ReceiptTracker {
    pub fn new(client_id: &str, keep_alive: Duration) -> ReceiptTracker {
        let hash = blake3::hash(client_id.as_bytes());
        let keep_alive = if keep_alive.is_zero() { DEFAULT_KEEP_ALIVE } else { keep_alive };
        ReceiptTracker {
            key_prefix: u64::from_le_bytes(
                *hash.as_bytes().first_chunk().expect("a BLAKE3 hash has 32 bytes"),
            ) << 16,
            confirmation_delay: 2 * keep_alive + CONFIRMATION_MARGIN,
            unconfirmed_packet_ids: HashMap::new(),
            uncommitted_packet_ids: Vec::new(),
            confirmed_packet_ids: HashSet::new(),
            last_sweep_at: Instant::now(),
        }
    }

    /// Returns the receipt key of a message that is passed to the hook, or `None` for QoS 0.
    pub fn record_publish(&mut self, packet_id: u16, qos: QoS) -> Option<u64> {
        match qos {
            QoS::AtMostOnce => return None,
            QoS::AtLeastOnce => {
                self.unconfirmed_packet_ids.insert(packet_id, None);
                self.uncommitted_packet_ids.push(packet_id);
            }
            QoS::ExactlyOnce => _ = self.unconfirmed_packet_ids.remove(&packet_id),
        }
        self.confirmed_packet_ids.remove(&packet_id);
        Some(self.key_prefix | u64::from(packet_id))
    }

    pub fn record_pubrel(&mut self, packet_id: u16) {
        self.confirmed_packet_ids.insert(packet_id);
    }

    /// Returns the keys of the receipts to release. Call it when the packets that arrived at `received_at` have
    /// been handled and their messages committed.
    pub fn take_released_keys(&mut self, received_at: Instant) -> Vec<u64> {
        for packet_id in self.uncommitted_packet_ids.drain(..) {
            self.unconfirmed_packet_ids
                .entry(packet_id)
                .and_modify(|sent_at| *sent_at = Some(Instant::now()));
        }
        if received_at - self.last_sweep_at >= self.confirmation_delay / 4 {
            self.last_sweep_at = received_at;
            let confirmed = self.unconfirmed_packet_ids.extract_if(|_, sent_at| {
                sent_at.is_some_and(|sent_at| received_at - sent_at >= self.confirmation_delay)
            });
            self.confirmed_packet_ids.extend(confirmed.map(|(packet_id, _)| packet_id));
        }
        self.confirmed_packet_ids.drain().map(|packet_id| self.key_prefix | u64::from(packet_id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn receipt_is_released_by_pubrel_or_once_the_client_has_outlasted_its_keep_alive() {
        let mut tracker = ReceiptTracker::new("/plug", Duration::from_secs(30));
        let qos_1_key = tracker.record_publish(1, QoS::AtLeastOnce).unwrap();
        let qos_2_key = tracker.record_publish(2, QoS::ExactlyOnce).unwrap();
        assert!(tracker.take_released_keys(Instant::now()).is_empty());
        assert!(tracker.take_released_keys(Instant::now() + Duration::from_secs(60)).is_empty());
        assert_eq!(tracker.take_released_keys(Instant::now() + Duration::from_secs(90)), [qos_1_key]);

        // A new message has taken the packet ID before the release.
        tracker.record_pubrel(2);
        tracker.record_publish(2, QoS::ExactlyOnce);
        assert!(tracker.take_released_keys(Instant::now()).is_empty());
        tracker.record_pubrel(2);
        assert_eq!(tracker.take_released_keys(Instant::now()), [qos_2_key]);
    }
}
