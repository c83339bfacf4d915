//! A session's queue, and its QoS 1 and 2 exchanges.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::BytesMut;
use tidemill_runtime::lock_mutex;
use tidemill_service::CancellationToken;
use tokio::sync::Notify;

use crate::{
    adapter::{
        ProtocolVersion,
        packet::{Packet, PubRel, PubRelReason, QoS},
    },
    expiry_clock::ExpiryClock,
    message::{Delivery, MAX_RETAINED_BYTES},
};

/// Queue limits of a connected and of a disconnected session. At the limit, new messages are dropped and
/// counted.
const MAX_ONLINE_QUEUE_BYTES: usize = 64 << 20;
const MAX_OFFLINE_QUEUE_BYTES: usize = 4 << 20;

/// The queue limit for deliveries with the retain flag: all retained messages fit in addition to a full
/// queue.
const MAX_QUEUE_BYTES_WITH_RETAINED: usize = MAX_ONLINE_QUEUE_BYTES + MAX_RETAINED_BYTES;

/// No further QoS 1 or 2 message is sent while the unacknowledged ones have this size.
const MAX_IN_FLIGHT_BYTES: usize = MAX_ONLINE_QUEUE_BYTES;

/// No further message is encoded while a connection's output buffer has this size.
const OUTPUT_HIGH_WATER_BYTES: usize = 64 << 10;

/// A session's reference to its current connection.
#[derive(Debug)]
pub(crate) struct ConnectionHandle {
    pub version: ProtocolVersion,
    pub max_in_flight: usize,
    pub max_packet_bytes: usize,
    /// Notified when the session's queue becomes non-empty.
    pub delivery_available: Notify,
    /// Cancelled when the session is detached from this connection, as in a takeover by another connection.
    pub detached: CancellationToken,
    /// Cancelled when the connection has made its last change to the session.
    pub finished: CancellationToken,
}

#[derive(Debug)]
pub(super) struct InFlightMessage {
    pub packet_id: u16,
    /// `None` for a QoS 2 message between PUBREC and PUBCOMP.
    pub delivery: Option<Delivery>,
}

/// The session state that the dispatcher and the connection share.
#[derive(Debug, Default)]
pub(crate) struct Session(Mutex<SessionState>);

impl Session {
    pub fn lock(&self) -> MutexGuard<'_, SessionState> {
        lock_mutex(&self.0)
    }
}

#[derive(Debug, Default)]
pub(crate) struct SessionState {
    connection: Option<Arc<ConnectionHandle>>,
    pub(super) queue: VecDeque<Delivery>,
    pub(super) queued_bytes: usize,
    pub(super) in_flight: VecDeque<InFlightMessage>,
    pub(super) in_flight_bytes: usize,
    /// The number of messages at the end of `in_flight` that the current connection still has to retransmit.
    retransmit_count: usize,
    pub(super) last_packet_id: u16,
    /// The IDs of inbound QoS 2 messages for which the client has not sent PUBREL yet. The value is true for an ID
    /// that was restored from the file.
    pub(super) unreleased_packet_ids: HashMap<u16, bool>,
    pub(super) last_sequence: u64,
    /// The QoS 1 and 2 deliveries up to this sequence number have been saved.
    pub(super) saved_sequence: u64,
    /// The saved deliveries that have left the session since the last save.
    pub(super) removed_sequences: Vec<u64>,
    pub(super) is_progress_changed: bool,
}

impl SessionState {
    /// Replaces the session's connection, and signals the previous connection to close.
    pub fn set_connection(&mut self, connection: Option<Arc<ConnectionHandle>>) {
        if let Some(previous) = std::mem::replace(&mut self.connection, connection) {
            previous.detached.cancel();
        }
        self.retransmit_count = self.in_flight.len();
    }

    pub fn get_connection(&self) -> Option<Arc<ConnectionHandle>> {
        self.connection.clone()
    }

    /// Reserves the ID of an inbound QoS 2 message until its PUBREL. Returns false if the message is a duplicate.
    pub fn reserve_inbound_id(&mut self, packet_id: u16, has_duplicate_flag: bool) -> bool {
        self.is_progress_changed = true;
        // A crash may have lost the PUBREL of a restored ID, so only the flag identifies a resend.
        let was_restored = self.unreleased_packet_ids.insert(packet_id, false);
        was_restored.is_none_or(|was_restored| was_restored && !has_duplicate_flag)
    }

    pub fn release_inbound_id(&mut self, packet_id: u16) {
        self.is_progress_changed |= self.unreleased_packet_ids.remove(&packet_id).is_some();
    }

    fn record_removal(&mut self, delivery: &Delivery) {
        if delivery.sequence <= self.saved_sequence && delivery.qos != QoS::AtMostOnce {
            self.removed_sequences.push(delivery.sequence);
        }
    }

    pub fn is_attached_to(&self, connection: &Arc<ConnectionHandle>) -> bool {
        self.connection.as_ref().is_some_and(|current| Arc::ptr_eq(current, connection))
    }

    pub fn is_online(&self) -> bool {
        self.connection.is_some()
    }

    /// Returns whether a message has been queued or unacknowledged for longer than `timeout`.
    pub fn is_stalled(&self, timeout: Duration) -> bool {
        let oldest = self.in_flight.iter().find_map(|sent| sent.delivery.as_ref()).or(self.queue.front());
        oldest.is_some_and(|delivery| delivery.enqueued_at.elapsed() > timeout)
    }

    pub fn size_bytes(&self) -> usize {
        self.queued_bytes + self.in_flight_bytes
    }

    /// Returns `false` if the queue is full. A QoS 0 delivery to an offline session is discarded, which MQTT
    /// allows, and returns `true`.
    pub fn try_enqueue(&mut self, delivery: Delivery) -> bool {
        let max_queue_bytes = match &self.connection {
            None if delivery.qos == QoS::AtMostOnce => return true,
            None => MAX_OFFLINE_QUEUE_BYTES,
            Some(_) if delivery.retain => MAX_QUEUE_BYTES_WITH_RETAINED,
            Some(_) => MAX_ONLINE_QUEUE_BYTES,
        };
        if self.queued_bytes >= max_queue_bytes {
            return false;
        }
        if let Some(connection) = self.connection.as_ref().filter(|_| self.queue.is_empty()) {
            connection.delivery_available.notify_one();
        }
        self.queued_bytes += delivery.message.size_bytes();
        self.last_sequence += 1;
        self.queue.push_back(Delivery { sequence: self.last_sequence, ..delivery });
        true
    }

    /// Returns the deliveries to reassign, for the `$share` filters that satisfy `has_other_member`.
    ///
    /// Queued deliveries are removed. In-flight QoS 1 deliveries are copied, at most once each. In-flight QoS
    /// 2 deliveries are never reassigned, since they must not be delivered twice.
    pub fn take_shared_deliveries(
        &mut self,
        mut has_other_member: impl FnMut(&str) -> bool,
    ) -> Vec<Delivery> {
        let mut is_reassignable =
            |delivery: &Delivery| delivery.shared_filter.as_deref().is_some_and(&mut has_other_member);
        let mut deliveries = Vec::new();
        for delivery in self.in_flight.iter_mut().filter_map(|sent| sent.delivery.as_mut()) {
            if delivery.qos == QoS::AtLeastOnce && is_reassignable(delivery) {
                deliveries.push(delivery.clone());
                delivery.shared_filter = None;
            }
        }
        for delivery in std::mem::take(&mut self.queue) {
            if is_reassignable(&delivery) {
                self.queued_bytes -= delivery.message.size_bytes();
                self.record_removal(&delivery);
                deliveries.push(delivery);
            } else {
                self.queue.push_back(delivery);
            }
        }
        deliveries
    }

    /// Encodes retransmissions and then queued messages, until `output` or the in-flight window is full.
    ///
    /// Returns the number of messages dropped because they had expired or exceeded the client's maximum
    /// packet size.
    pub fn encode_deliveries(
        &mut self,
        connection: &Arc<ConnectionHandle>,
        clock: &ExpiryClock,
        output: &mut BytesMut,
    ) -> u64 {
        if !self.is_attached_to(connection) {
            return 0;
        }
        let version = connection.version;
        while self.retransmit_count > 0 {
            let index = self.in_flight.len() - self.retransmit_count;
            if output.len() >= OUTPUT_HIGH_WATER_BYTES || index >= connection.max_in_flight {
                return 0;
            }
            let InFlightMessage { packet_id, delivery } = &self.in_flight[index];
            match delivery {
                Some(delivery) => delivery.encode_publish(version, *packet_id, true, clock, output),
                None => version.encode_packet(build_pubrel(*packet_id), output),
            }
            self.retransmit_count -= 1;
        }
        let mut dropped_count = 0;
        while output.len() < OUTPUT_HIGH_WATER_BYTES
            && let is_window_full = (self.in_flight.len() >= connection.max_in_flight
                || self.in_flight_bytes >= MAX_IN_FLIGHT_BYTES)
            && let Some(delivery) =
                self.queue.pop_front_if(|next| next.qos == QoS::AtMostOnce || !is_window_full)
        {
            self.queued_bytes -= delivery.message.size_bytes();
            if delivery.message.is_expired(clock) {
                self.record_removal(&delivery);
                dropped_count += 1;
                continue;
            }
            let packet_id = if delivery.qos == QoS::AtMostOnce { 0 } else { self.allocate_packet_id() };
            let packet_start = output.len();
            delivery.encode_publish(version, packet_id, false, clock, output);
            if output.len() - packet_start > connection.max_packet_bytes {
                // MQTT 5 requires the server to discard the message and keep the connection open.
                output.truncate(packet_start);
                self.record_removal(&delivery);
                dropped_count += 1;
            } else if packet_id != 0 {
                self.is_progress_changed = true;
                self.in_flight_bytes += delivery.message.size_bytes();
                self.in_flight.push_back(InFlightMessage { packet_id, delivery: Some(delivery) });
            }
        }
        dropped_count
    }

    fn allocate_packet_id(&mut self) -> u16 {
        loop {
            self.last_packet_id = self.last_packet_id % u16::MAX + 1;
            if !self.in_flight.iter().any(|sent| sent.packet_id == self.last_packet_id) {
                return self.last_packet_id;
            }
        }
    }

    /// Handles a PUBACK, a PUBCOMP or a PUBREC with an error code, in any order. Ignores an unknown
    /// `packet_id`.
    pub fn complete_delivery(&mut self, packet_id: u16) {
        if let Some(index) = self.release_message(packet_id) {
            self.retransmit_count -= usize::from(index >= self.in_flight.len() - self.retransmit_count);
            self.in_flight.remove(index);
        }
    }

    /// Handles a successful PUBREC, and returns the PUBREL to send.
    pub fn handle_pubrec(&mut self, packet_id: u16) -> Packet {
        self.release_message(packet_id);
        build_pubrel(packet_id)
    }

    /// Frees the message of `packet_id` but keeps the ID reserved. Returns its index in `in_flight`.
    fn release_message(&mut self, packet_id: u16) -> Option<usize> {
        let index = self.in_flight.iter().position(|sent| sent.packet_id == packet_id)?;
        self.is_progress_changed = true;
        if let Some(delivery) = self.in_flight[index].delivery.take() {
            self.in_flight_bytes -= delivery.message.size_bytes();
            self.record_removal(&delivery);
        }
        Some(index)
    }
}

fn build_pubrel(packet_id: u16) -> Packet {
    Packet::PubRel(PubRel { pkid: packet_id, reason: PubRelReason::Success }, None)
}
