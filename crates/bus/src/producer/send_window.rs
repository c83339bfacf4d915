//! Tracks the in-flight batches of one series kind, and their retransmission timeouts.
//!
//! The backlog window adapts like TCP's congestion window: it doubles with each round trip while acks arrive,
//! and halves on a timeout, so that retransmissions do not saturate a slow link. Live batches have a
//! separate, fixed window, so a backlog does not delay them.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::outbox::Priority;

const MIN_BACKLOG_WINDOW_BYTES: usize = 16 << 10;
pub(super) const MAX_BACKLOG_WINDOW_BYTES: usize = 2 << 20;
/// The maximum on a low-memory host. Each in-flight batch exists in memory several times.
pub(super) const MAX_LOW_MEMORY_BACKLOG_WINDOW_BYTES: usize = 384 << 10;
const LIVE_WINDOW_BYTES: usize = 2 << 20;

/// A smaller batch counts as this size. That keeps the number of in-flight batches below the number of
/// messages that brokers queue for a subscriber.
const MIN_CHARGED_BYTES: usize = 4 << 10;

const MIN_RETRANSMIT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_RETRANSMIT_TIMEOUT: Duration = Duration::from_secs(16);

/// Returns how much of a window `payload` occupies.
pub(super) fn compute_charged_bytes(payload: &[u8]) -> usize {
    payload.len().max(MIN_CHARGED_BYTES)
}

struct InFlightBatch {
    sent_at: Instant,
    charged_bytes: usize,
    priority: Priority,
}

pub(super) struct SendWindow {
    /// The key is the batch's sequence number.
    in_flight: BTreeMap<u64, InFlightBatch>,
    /// The lowest sequence number that may be unsent, or `None` if every pending batch is in flight.
    backlog_cursor: Option<u64>,
    backlog_window_bytes: usize,
    max_backlog_window_bytes: usize,
    smoothed_rtt: Duration,
    retransmit_timeout: Duration,
    /// The start of the current period with pending batches and no ack.
    awaiting_ack_since: Option<Instant>,
}

impl SendWindow {
    /// Creates the window of a new connection, for which every batch in the outbox is unsent.
    pub fn new(max_backlog_window_bytes: usize) -> SendWindow {
        SendWindow {
            in_flight: BTreeMap::new(),
            backlog_cursor: Some(0),
            backlog_window_bytes: MIN_BACKLOG_WINDOW_BYTES,
            max_backlog_window_bytes,
            smoothed_rtt: Duration::ZERO,
            retransmit_timeout: MIN_RETRANSMIT_TIMEOUT,
            awaiting_ack_since: None,
        }
    }

    pub fn available_bytes(&self, priority: Priority) -> usize {
        let window_bytes = match priority {
            Priority::Live => LIVE_WINDOW_BYTES,
            Priority::Backlog => self.backlog_window_bytes,
        };
        let batches = self.in_flight.values().filter(|batch| batch.priority == priority);
        window_bytes.saturating_sub(batches.map(|batch| batch.charged_bytes).sum())
    }

    pub fn is_in_flight(&self, sequence: u64) -> bool {
        self.in_flight.contains_key(&sequence)
    }

    pub fn time_without_ack(&self, now: Instant) -> Duration {
        self.awaiting_ack_since.map_or(Duration::ZERO, |since| now - since)
    }

    pub fn record_send(&mut self, sequence: u64, charged_bytes: usize, priority: Priority, now: Instant) {
        self.in_flight.insert(sequence, InFlightBatch { sent_at: now, charged_bytes, priority });
        self.awaiting_ack_since.get_or_insert(now);
    }

    /// Records that the batches from `sequence` on may be unsent.
    pub fn mark_unsent_from(&mut self, sequence: u64) {
        self.backlog_cursor = Some(self.backlog_cursor.map_or(sequence, |cursor| cursor.min(sequence)));
    }

    /// Returns the sequence number at which the backlog continues, if the backlog window has capacity.
    /// The caller must call [`Self::mark_unsent_from`] for the batches that it does not send.
    pub fn take_backlog_cursor(&mut self) -> Option<u64> {
        self.backlog_cursor?;
        if self.available_bytes(Priority::Backlog) > 0 { self.backlog_cursor.take() } else { None }
    }

    /// Returns the batch's round-trip time, or `None` if it was not in flight.
    pub fn record_ack(&mut self, sequence: u64, now: Instant) -> Option<Duration> {
        let batch = self.in_flight.remove(&sequence)?;
        self.awaiting_ack_since = (!self.in_flight.is_empty()).then_some(now);
        let rtt = now - batch.sent_at;
        self.smoothed_rtt = (self.smoothed_rtt * 7 + rtt) / 8;
        self.retransmit_timeout =
            (self.smoothed_rtt * 4).clamp(MIN_RETRANSMIT_TIMEOUT, MAX_RETRANSMIT_TIMEOUT);
        // A long round trip indicates a queue on the path, which a larger window would only lengthen.
        if batch.priority == Priority::Backlog && rtt < MIN_RETRANSMIT_TIMEOUT / 2 {
            self.backlog_window_bytes =
                (self.backlog_window_bytes + batch.charged_bytes).min(self.max_backlog_window_bytes);
        }
        Some(rtt)
    }

    /// Marks the batches whose ack has timed out as unsent, and returns their number.
    pub fn expire_timed_out_batches(&mut self, now: Instant) -> usize {
        if self.in_flight.is_empty() && self.backlog_cursor.is_none() {
            self.awaiting_ack_since = None;
        }
        let timed_out: Vec<_> = self
            .in_flight
            .extract_if(.., |_, batch| now - batch.sent_at >= self.retransmit_timeout)
            .collect();
        if let Some((first_sequence, _)) = timed_out.first() {
            self.mark_unsent_from(*first_sequence);
            self.backlog_window_bytes = (self.backlog_window_bytes / 2).max(MIN_BACKLOG_WINDOW_BYTES);
            self.retransmit_timeout = (self.retransmit_timeout * 2).min(MAX_RETRANSMIT_TIMEOUT);
        }
        timed_out.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unacknowledged_batch_is_retransmitted_with_exponential_backoff() {
        let mut window = SendWindow::new(MAX_BACKLOG_WINDOW_BYTES);
        let start = Instant::now();
        window.take_backlog_cursor();
        window.record_send(5, MIN_CHARGED_BYTES, Priority::Live, start);
        let mut retransmit_seconds = Vec::new();
        for second in 1..=50 {
            let now = start + Duration::from_secs(second);
            window.expire_timed_out_batches(now);
            if let Some(sequence) = window.take_backlog_cursor() {
                window.record_send(sequence, MIN_CHARGED_BYTES, Priority::Backlog, now);
                retransmit_seconds.push(second);
            }
        }
        assert_eq!(retransmit_seconds, [2, 6, 14, 30, 46]);
    }

    #[test]
    fn full_backlog_window_does_not_block_live_batches_and_grows_with_acks() {
        let mut window = SendWindow::new(MAX_BACKLOG_WINDOW_BYTES);
        let now = Instant::now();
        window.record_send(1, MIN_BACKLOG_WINDOW_BYTES, Priority::Backlog, now);
        assert_eq!(window.take_backlog_cursor(), None);
        assert_eq!(window.available_bytes(Priority::Live), LIVE_WINDOW_BYTES);
        window.record_ack(1, now);
        assert_eq!(window.available_bytes(Priority::Backlog), 2 * MIN_BACKLOG_WINDOW_BYTES);
    }
}
