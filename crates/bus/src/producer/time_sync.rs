//! Requests the writers' wall-clock time, for a source whose own clock may be wrong.

use std::sync::Arc;

use tidemill_core::{DurationMs, SeriesKind, Timestamp};
use tidemill_runtime::run_blocking;
use tidemill_service::host_clock::get_uptime_ms;
use tidemill_wire::{BatchId, encode_time_request, proto::Ack};

use super::outbox::OutboxError;

/// A response with a longer round trip is too imprecise and is discarded.
const MAX_ROUND_TRIP: DurationMs = 20_000;

/// A writer's clock read `writer_time` at some instant between the two uptimes of the source's host.
#[derive(Debug, Clone, Copy)]
pub struct TimeSyncResponse {
    pub writer_time: Timestamp,
    /// What the writer's clock would have read without its recent steps.
    pub steady_time: Timestamp,
    pub request_uptime: DurationMs,
    pub response_uptime: DurationMs,
}

/// The clock of a source that synchronizes with the writers.
pub trait SourceClock: Send + Sync {
    /// The current time, including the clock correction that the outbox applies to its batches.
    fn now(&self) -> Timestamp;

    fn needs_time_sync(&self) -> bool;

    /// May call `Outbox::finalize_times`, and so block on disk I/O.
    fn apply_time_sync(&self, response: TimeSyncResponse) -> Result<(), OutboxError>;
}

pub(super) struct TimeSyncClient {
    pub source_clock: Arc<dyn SourceClock>,
    /// The producer ID of the requests. A request's sequence number is the uptime at which it was sent.
    producer_id: u64,
    request_count: usize,
}

impl TimeSyncClient {
    pub fn new(source_clock: Arc<dyn SourceClock>) -> TimeSyncClient {
        TimeSyncClient { source_clock, producer_id: rand::random_range(1..u64::MAX), request_count: 0 }
    }

    /// Returns a request and the kind of writer to send it to, or `None` if the clock needs no response.
    /// The kinds alternate, since only one kind of writer may be running.
    pub fn build_request(&mut self) -> Option<(SeriesKind, Vec<u8>)> {
        self.source_clock.needs_time_sync().then(|| {
            self.request_count += 1;
            let request_id = BatchId { producer_id: self.producer_id, sequence: get_uptime_ms() as u64 };
            (SeriesKind::ALL[self.request_count % SeriesKind::ALL.len()], encode_time_request(request_id))
        })
    }

    /// Ignores a response to another producer, or one whose round trip exceeds [`MAX_ROUND_TRIP`].
    pub async fn handle_response(&self, ack: &Ack) -> Result<(), OutboxError> {
        let response = TimeSyncResponse {
            writer_time: Timestamp::from_millis(ack.time_ms),
            steady_time: Timestamp::from_millis(if ack.steady_time_ms == 0 {
                ack.time_ms
            } else {
                ack.steady_time_ms
            }),
            request_uptime: ack.sequences.first().map_or(0, |sequence| *sequence as DurationMs),
            response_uptime: get_uptime_ms(),
        };
        let round_trip = response.response_uptime.saturating_sub(response.request_uptime);
        if ack.outbox != self.producer_id || !(0..MAX_ROUND_TRIP).contains(&round_trip) {
            return Ok(());
        }
        let source_clock = self.source_clock.clone();
        run_blocking(move || source_clock.apply_time_sync(response)).await
    }
}
