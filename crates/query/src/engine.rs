//! The query engine's handle, with the selection and the reads on which all use cases are built.

use std::time::Instant;

use tidemill_core::{Record, SeriesKind, SeriesName, Timestamp, bins::Bin};
use tidemill_runtime::{Clock, run_demotable, spawn_abort_on_drop};
use tidemill_storage::{Catalog, DamageLog, Reader, SeriesMetadata, StorageError};

use crate::{
    budget::{MemoryBudget, Reservation},
    error::QueryError,
    reader::SeriesReader,
    selection::{SelectedSeries, Selector, get_required_series},
};

/// Concurrent reads of this many series share each batched storage request.
const MAX_CONCURRENT_SERIES: usize = 64;
/// The results of the series that are read concurrently have at most this many bins, unless one has more.
const MAX_CONCURRENT_BINS: usize = 1 << 19;

/// Estimates of the memory of a catalog entry with its labels, of a scan, and of one bin in any result.
const SELECTED_SERIES_BYTES: usize = 1536;
const STREAM_SCAN_BYTES: usize = 1 << 20;
const EVENT_SCAN_BYTES: usize = 3 << 20;
pub(crate) const BIN_BYTES: usize = size_of::<Bin>();

/// The entry point for all reads. Cloning is cheap.
///
/// The `query_*` methods retry after a concurrent mutation. The per-series methods do not; a caller can wrap
/// them in [`retry_stale_reads`](crate::error::retry_stale_reads).
#[derive(Clone)]
pub struct QueryEngine {
    storage: Reader,
    clock: Clock,
    evaluation_time: Option<Timestamp>,
    reservation: Reservation,
    priority_budget: Option<MemoryBudget>,
    /// When the request began. Without it, each task is timed separately.
    started_at: Option<Instant>,
    damage_log: Option<DamageLog>,
}

impl QueryEngine {
    pub fn new(storage: Reader, clock: Clock) -> QueryEngine {
        QueryEngine {
            storage,
            clock,
            evaluation_time: None,
            reservation: Reservation::default(),
            priority_budget: None,
            started_at: None,
            damage_log: None,
        }
    }

    /// Returns an engine for one request, whose queries add their memory to `reservation`.
    pub fn with_request_limits(self, reservation: Reservation, started_at: Instant) -> QueryEngine {
        QueryEngine { reservation, started_at: Some(started_at), ..self }
    }

    /// Returns an engine for a service, whose reads of many series count against `budget` but are never refused.
    pub fn with_priority_budget(self, budget: MemoryBudget) -> QueryEngine {
        QueryEngine { priority_budget: Some(budget), ..self }
    }

    /// Returns an engine whose queries for a pattern return a damaged range as a gap, and add it to `damage_log`.
    /// A query for one named series still fails.
    pub fn with_damage_log(self, damage_log: DamageLog) -> QueryEngine {
        QueryEngine { damage_log: Some(damage_log), ..self }
    }

    /// Returns an engine all of whose reads treat damage as a gap, and the log that receives it.
    pub fn tolerate_damage(&self) -> (QueryEngine, DamageLog) {
        let damage_log = self.damage_log.clone().unwrap_or_default();
        (self.with_storage(self.storage.with_damage_log(Some(damage_log.clone()))), damage_log)
    }

    /// As [`Self::tolerate_damage`] if the engine has a log and `selector` is a pattern. Otherwise reads fail on
    /// damage, and the log stays empty.
    pub(crate) fn configure_for_selector(&self, selector: &Selector) -> (QueryEngine, DamageLog) {
        match (selector, &self.damage_log) {
            (Selector::Matching(..), Some(_)) => self.tolerate_damage(),
            _ => (self.clone(), DamageLog::default()),
        }
    }

    pub fn reservation(&self) -> &Reservation {
        &self.reservation
    }

    /// Runs `work` in its own task, on the background threads if the request takes long.
    pub(crate) async fn spawn_task<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        spawn_abort_on_drop(run_demotable(self.started_at.unwrap_or_else(Instant::now), work)).await
    }

    /// Returns an engine that evaluates every query at `now`. A caller that resolves relative times itself
    /// uses it so that default bounds refer to the same instant.
    pub fn with_evaluation_time(&self, now: Timestamp) -> QueryEngine {
        QueryEngine { evaluation_time: Some(now), ..self.clone() }
    }

    /// Returns an engine that reads through `storage` and has the same clock.
    pub fn with_storage(&self, storage: Reader) -> QueryEngine {
        QueryEngine { storage, ..self.clone() }
    }

    /// The time at which queries are evaluated.
    pub fn now(&self) -> Timestamp {
        self.evaluation_time.unwrap_or_else(|| self.clock.now())
    }

    pub fn storage(&self) -> &Reader {
        &self.storage
    }

    pub fn catalog(&self) -> &Catalog {
        self.storage.catalog()
    }

    /// Returns the series that `selector` selects, in order of name. `kind: None` accepts both kinds.
    pub async fn select_series(
        &self,
        selector: &Selector,
        kind: Option<SeriesKind>,
    ) -> Result<Vec<SelectedSeries>, QueryError> {
        let _permit = match selector {
            Selector::Exact(_) => None,
            Selector::Matching(..) => self.reservation.acquire_selection_permit().await,
        };
        let selected = selector.select_series(self.catalog(), kind).await?;
        self.reservation.add_retained_memory(selected.len() * SELECTED_SERIES_BYTES)?;
        Ok(selected)
    }

    /// Opens the series `name`, whose records must be of type `R`.
    pub async fn open_series<R: Record>(&self, name: &SeriesName) -> Result<SeriesReader<R>, QueryError> {
        let metadata = get_required_series(self.catalog(), name, Some(R::KIND)).await?;
        Ok(self.open_series_from_metadata(metadata).await?)
    }

    /// Opens a series whose catalog entry the caller has already read.
    pub async fn open_series_from_metadata<R: Record>(
        &self,
        metadata: SeriesMetadata,
    ) -> Result<SeriesReader<R>, StorageError> {
        self.storage.open_snapshot(metadata).await.map(SeriesReader::new)
    }

    /// Runs `query` on one series, and then validates its epoch.
    pub async fn query_series<R: Record, T, F: Future<Output = Result<T, QueryError>>>(
        &self,
        metadata: SeriesMetadata,
        query: impl FnOnce(SeriesReader<R>) -> F,
    ) -> Result<T, QueryError> {
        let query_snapshot =
            |snapshot| query(SeriesReader::new(snapshot).with_reservation(&self.reservation));
        self.storage.read_series(metadata, query_snapshot).await
    }

    /// Runs `query` on many series concurrently, with batched reads, and passes each index and result to
    /// `on_result` in order. The results are valid only if this method succeeds: it validates the epochs.
    pub async fn for_each_series<R: Record, T, F: Future<Output = Result<T, QueryError>>>(
        &self,
        series_list: &[&SeriesMetadata],
        query: impl Fn(SeriesReader<R>) -> F,
        on_result: impl FnMut(usize, T) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        self.for_each_binned_series(series_list, 1, query, on_result).await
    }

    /// Like [`Self::for_each_series`] for results of `bin_count` bins each. The concurrency depends on
    /// the memory that is available.
    pub(crate) async fn for_each_binned_series<R: Record, T, F: Future<Output = Result<T, QueryError>>>(
        &self,
        series_list: &[&SeriesMetadata],
        bin_count: usize,
        query: impl Fn(SeriesReader<R>) -> F,
        on_result: impl FnMut(usize, T) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let reservation = match &self.priority_budget {
            Some(budget) => budget.create_priority_reservation(),
            None => self.reservation.clone(),
        };
        let max_concurrency =
            (MAX_CONCURRENT_BINS / bin_count.max(1)).min(MAX_CONCURRENT_SERIES).min(series_list.len());
        let scan_bytes = match R::KIND {
            SeriesKind::Stream => STREAM_SCAN_BYTES,
            SeriesKind::Event => EVENT_SCAN_BYTES,
        };
        let concurrency =
            reservation.reserve_concurrency(max_concurrency, scan_bytes + 2 * BIN_BYTES * bin_count);
        let query_snapshot = |snapshot| query(SeriesReader::new(snapshot).with_reservation(&reservation));
        self.storage.for_each_series(series_list, concurrency, query_snapshot, on_result).await
    }
}
