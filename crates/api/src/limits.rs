//! The memory budget and the timeout of requests.

use std::time::Duration;

use axum::body::Bytes;
use tidemill_query::{MemoryBudget, Reservation};
use tidemill_service::read_memory_limit;

use crate::error::ApiError;

const MAX_DEFAULT_MEMORY_BYTES: u64 = 512 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

/// Cloning is cheap, and clones share the budget.
#[derive(Clone)]
pub struct RequestLimits {
    pub(crate) budget: MemoryBudget,
    /// The time to compute the beginning of a response, and then each later chunk.
    pub(crate) timeout: Duration,
}

impl RequestLimits {
    /// The default of `memory_bytes` leaves half of the process's memory limit to the other services.
    pub fn new(memory_bytes: Option<u64>, timeout: Option<Duration>) -> RequestLimits {
        let memory_bytes =
            memory_bytes.unwrap_or_else(|| (read_memory_limit() / 2).min(MAX_DEFAULT_MEMORY_BYTES));
        RequestLimits {
            budget: MemoryBudget::new(memory_bytes.try_into().unwrap_or(usize::MAX)),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        }
    }

    /// Counts `bytes` against the budget until the server has sent them or closed the connection.
    pub(crate) fn track_buffer(&self, bytes: Bytes) -> Bytes {
        let reservation = self.budget.create_priority_reservation();
        // A priority reservation is never refused.
        let _ = reservation.add_retained_memory(bytes.len());
        Bytes::from_owner(TrackedBuffer { bytes, _reservation: reservation })
    }

    pub(crate) fn build_timeout_error(&self) -> ApiError {
        ApiError::unavailable(format!(
            "the request did not finish within {:?}; choose a shorter range or fewer series, or raise \
             --query-timeout",
            self.timeout
        ))
    }
}

struct TrackedBuffer {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for TrackedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
