//! The memory budget that all requests of a process share.
//!
//! A request reserves an estimate of its memory before it allocates, and its reservation lasts until it ends.
//! Large requests cannot use the last eighth of the budget, so small ones are served during any overload.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tidemill_runtime::lock_mutex;
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::error::QueryError;

/// Covers the journal and the scan of one series, and a response of one chunk.
const BASE_BYTES: usize = 4 << 20;

/// How long a request waits for its base reservation, which other requests release quickly.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for more memory.
const GROWTH_TIMEOUT: Duration = Duration::from_secs(3);
/// A request that needs more memory fails immediately if this many are waiting for it.
const MAX_WAITING_REQUESTS: usize = 16;

/// The size of a selection is known only after it is read, so their number is limited instead.
const MAX_CONCURRENT_SELECTIONS: usize = 4;

/// Cloning is cheap.
#[derive(Clone)]
pub struct MemoryBudget(Arc<Pool>);

struct Pool {
    capacity: usize,
    reserved_bytes: Mutex<usize>,
    release_signal: Notify,
    waiting_permits: Semaphore,
    selection_permits: Semaphore,
}

impl Pool {
    fn release(&self, byte_count: usize) {
        *lock_mutex(&self.reserved_bytes) -= byte_count;
        self.release_signal.notify_waiters();
    }
}

impl MemoryBudget {
    /// A smaller budget could not serve a large and a small request together.
    pub const MIN_CAPACITY: usize = 32 << 20;

    pub fn new(capacity: usize) -> MemoryBudget {
        MemoryBudget(Arc::new(Pool {
            capacity: capacity.max(MemoryBudget::MIN_CAPACITY),
            reserved_bytes: Mutex::default(),
            release_signal: Notify::new(),
            waiting_permits: Semaphore::new(MAX_WAITING_REQUESTS),
            selection_permits: Semaphore::new(MAX_CONCURRENT_SELECTIONS),
        }))
    }

    pub fn get_reserved_bytes(&self) -> usize {
        *lock_mutex(&self.0.reserved_bytes)
    }

    /// Waits until the budget has room for another request.
    pub async fn admit_request(&self) -> Result<Reservation, QueryError> {
        let reservation = self.create_reservation(false);
        reservation.wait_and_resize(ADMISSION_TIMEOUT, |usage| usage.base_bytes = BASE_BYTES).await?;
        Ok(reservation)
    }

    /// Returns a reservation that is never refused, for work such as alerting. Other requests get what it leaves.
    pub fn create_priority_reservation(&self) -> Reservation {
        self.create_reservation(true)
    }

    fn create_reservation(&self, has_priority: bool) -> Reservation {
        Reservation(Some(Arc::new(Account { pool: self.0.clone(), has_priority, usage: Mutex::default() })))
    }
}

/// The memory of one request, which is released when the last clone is dropped. The default has no limit.
#[derive(Clone, Default)]
pub struct Reservation(Option<Arc<Account>>);

struct Account {
    pool: Arc<Pool>,
    has_priority: bool,
    usage: Mutex<Usage>,
}

impl Drop for Account {
    fn drop(&mut self) {
        self.pool.release(lock_mutex(&self.usage).sum_bytes());
    }
}

/// The fields other than `retained_bytes` hold a maximum, because later steps and attempts reuse that memory.
#[derive(Clone, Copy, Default)]
struct Usage {
    base_bytes: usize,
    working_bytes: usize,
    concurrency_bytes: usize,
    stream_bytes: usize,
    retained_bytes: usize,
}

impl Usage {
    fn sum_bytes(&self) -> usize {
        self.base_bytes
            + self.working_bytes
            + self.concurrency_bytes
            + self.stream_bytes
            + self.retained_bytes
    }
}

impl Reservation {
    /// Reserves `byte_count` for a computation whose size is known in advance.
    pub async fn reserve_working_memory(&self, byte_count: usize) -> Result<(), QueryError> {
        self.grow(|usage| usage.working_bytes = usage.working_bytes.max(byte_count)).await
    }

    /// Reserves the buffers of a streamed response. Its client controls its duration, so it counts as large.
    pub async fn reserve_stream_buffers(&self, byte_count: usize) -> Result<(), QueryError> {
        self.grow(|usage| usage.stream_bytes = byte_count).await
    }

    /// Adds `byte_count` for data that is already in memory. It fails rather than waits.
    pub fn add_retained_memory(&self, byte_count: usize) -> Result<(), QueryError> {
        self.try_resize(|usage| usage.retained_bytes += byte_count)
    }

    /// Returns how many series to read at a time, from 1 to `max_count`, and reserves `bytes_per_series` for
    /// each but the first. A busy process gives a lower number instead of an error.
    pub(crate) fn reserve_concurrency(&self, max_count: usize, bytes_per_series: usize) -> usize {
        let Some(account) = &self.0 else { return max_count.max(1) };
        let capacity = account.pool.capacity;
        let mut usage = lock_mutex(&account.usage);
        let mut reserved_bytes = lock_mutex(&account.pool.reserved_bytes);
        let other_bytes = *reserved_bytes - usage.concurrency_bytes;
        let min_share = (capacity / 64).min(capacity.saturating_sub(other_bytes));
        let available_bytes = (capacity / 2).saturating_sub(other_bytes).max(min_share);
        let extra_count = (available_bytes / bytes_per_series).min(max_count.saturating_sub(1));
        usage.concurrency_bytes = usage.concurrency_bytes.max(extra_count * bytes_per_series);
        *reserved_bytes = other_bytes + usage.concurrency_bytes;
        1 + extra_count
    }

    pub(crate) async fn acquire_selection_permit(&self) -> Option<SemaphorePermit<'_>> {
        let account = self.0.as_ref().filter(|account| !account.has_priority)?;
        account.pool.selection_permits.acquire().await.ok()
    }

    async fn grow(&self, change: impl Fn(&mut Usage)) -> Result<(), QueryError> {
        let result = self.try_resize(&change);
        let (Err(QueryError::Overloaded), Some(account)) = (&result, &self.0) else { return result };
        let _permit = account.pool.waiting_permits.try_acquire().map_err(|_| QueryError::Overloaded)?;
        // Waiting requests must not occupy the share of small ones.
        let base_bytes = std::mem::take(&mut lock_mutex(&account.usage).base_bytes);
        account.pool.release(base_bytes);
        let restore_and_change = |usage: &mut Usage| {
            usage.base_bytes += base_bytes;
            change(usage);
        };
        self.wait_and_resize(GROWTH_TIMEOUT, restore_and_change).await
    }

    async fn wait_and_resize(
        &self,
        max_wait: Duration,
        change: impl Fn(&mut Usage),
    ) -> Result<(), QueryError> {
        let Some(account) = &self.0 else { return Ok(()) };
        let resize = async {
            loop {
                let release = account.pool.release_signal.notified();
                match self.try_resize(&change) {
                    Err(QueryError::Overloaded) => release.await,
                    result => return result,
                }
            }
        };
        timeout(max_wait, resize).await.unwrap_or(Err(QueryError::Overloaded))
    }

    fn try_resize(&self, change: impl FnOnce(&mut Usage)) -> Result<(), QueryError> {
        let Some(account) = &self.0 else { return Ok(()) };
        let capacity = account.pool.capacity;
        let mut usage = lock_mutex(&account.usage);
        let mut new_usage = *usage;
        change(&mut new_usage);
        let required_bytes = new_usage.sum_bytes() - new_usage.concurrency_bytes;
        let is_large = new_usage.stream_bytes > 0 || required_bytes > BASE_BYTES + capacity / 32;
        let limit = if is_large { capacity - capacity / 8 } else { capacity };
        let mut reserved_bytes = lock_mutex(&account.pool.reserved_bytes);
        let new_reserved_bytes = *reserved_bytes - usage.sum_bytes() + new_usage.sum_bytes();
        if !account.has_priority && new_reserved_bytes > limit.max(*reserved_bytes) {
            return Err(if required_bytes > limit {
                QueryError::ExceedsMemoryBudget { required_bytes, limit }
            } else {
                QueryError::Overloaded
            });
        }
        (*usage, *reserved_bytes) = (new_usage, new_reserved_bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use tokio::time::{Instant, sleep};

    use super::*;

    const MIB: usize = 1 << 20;

    async fn reserve_request(budget: &MemoryBudget, byte_count: usize) -> Result<Reservation, QueryError> {
        let reservation = budget.admit_request().await?;
        reservation.reserve_working_memory(byte_count).await.map(|()| reservation)
    }

    #[tokio::test(start_paused = true)]
    async fn large_request_waits_for_memory_and_fails_after_the_timeout() {
        let budget = MemoryBudget::new(256 * MIB);
        let first = reserve_request(&budget, 200 * MIB).await.unwrap();
        let start = Instant::now();
        assert_matches!(reserve_request(&budget, 100 * MIB).await.map(drop), Err(QueryError::Overloaded));
        assert_eq!(start.elapsed(), GROWTH_TIMEOUT);

        let release_first = async {
            sleep(GROWTH_TIMEOUT / 2).await;
            drop(first);
        };
        tokio::join!(reserve_request(&budget, 100 * MIB), release_first).0.unwrap();
        assert_eq!(budget.get_reserved_bytes(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn small_and_priority_requests_succeed_while_large_ones_fill_the_budget() {
        let budget = MemoryBudget::new(256 * MIB);
        let _large = reserve_request(&budget, 220 * MIB).await.unwrap();
        let small = reserve_request(&budget, MIB).await.unwrap();
        assert_eq!(small.reserve_concurrency(64, MIB), 5);
        assert_matches!(small.reserve_stream_buffers(MIB).await, Err(QueryError::Overloaded));
        budget.create_priority_reservation().add_retained_memory(100 * MIB).unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn request_larger_than_the_budget_is_refused_without_waiting() {
        let result = reserve_request(&MemoryBudget::new(64 * MIB), 100 * MIB).await.map(drop);
        assert_matches!(result, Err(QueryError::ExceedsMemoryBudget { .. }));
    }
}
