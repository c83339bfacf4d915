//! Query errors, and the retry of a read that a concurrent mutation invalidated.

use tidemill_core::{SeriesKind, SeriesName, Timestamp, boundaries::BinningError, format_rfc3339};
use tidemill_storage::StorageError;

const MAX_ATTEMPTS: usize = 5;

/// Every variant except `Overloaded` and `Storage` is caused by the request.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("there is no series {0}")]
    SeriesNotFound(SeriesName),
    #[error("{series} is of kind {actual}; ask for its {}", describe_records(*.actual))]
    WrongKind { series: SeriesName, actual: SeriesKind },
    /// The query needs samples in a range for which only minute rollups are retained.
    #[error("{series} keeps only summaries of minutes before {}; {hint}", format_rfc3339(*.before))]
    Downsampled { series: SeriesName, before: Timestamp, hint: &'static str },
    #[error(
        "{first} has the unit {first_unit:?} and {second} has {second_unit:?}; choose series of one unit"
    )]
    MixedUnits { first: SeriesName, first_unit: String, second: SeriesName, second_unit: String },
    #[error("{stream} is a stream series and {event} is an event series; choose only streams or only events")]
    MixedKinds { stream: SeriesName, event: SeriesName },
    #[error("the result has more than {0} rows; choose a shorter range or fewer series")]
    TooManyRows(usize),
    #[error("other queries are using the memory budget; try again shortly")]
    Overloaded,
    #[error(
        "the query needs {} MiB of memory, and may use {} MiB; choose a larger step, a shorter range or fewer \
         series, or raise --query-memory",
        .required_bytes >> 20,
        .limit >> 20
    )]
    ExceedsMemoryBudget { required_bytes: usize, limit: usize },
    #[error("{count} series match; choose at most {limit}")]
    TooManySeries { count: usize, limit: usize },
    #[error("from is later than to (from={}, to={})", format_rfc3339(*.from), format_rfc3339(*.to))]
    InvalidRange { from: Timestamp, to: Timestamp },
    #[error("the parameters \"step\" and \"points\" are mutually exclusive")]
    ConflictingBinning,
    #[error("points must be 2 or more, not {0}")]
    TooFewPoints(usize),
    #[error("the {query} query does not support the parameter \"group\"")]
    GroupingNotSupported { query: &'static str },
    #[error(transparent)]
    Binning(#[from] BinningError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

fn describe_records(kind: SeriesKind) -> &'static str {
    match kind {
        SeriesKind::Stream => "samples or bins",
        SeriesKind::Event => "events",
    }
}

/// An error type that can wrap a [`QueryError`]. It lets [`retry_stale_reads`] run a caller's own code.
pub trait RetryableError: From<QueryError> {
    /// Whether a concurrent write invalidated the read, so that an immediate retry is likely to succeed.
    fn is_retryable(&self) -> bool;
}

impl QueryError {
    /// See [`RetryableError::is_retryable`]. It is false for an unavailable store.
    pub fn is_retryable(&self) -> bool {
        matches!(self, QueryError::Storage(error) if error.is_conflict())
    }
}

impl RetryableError for QueryError {
    fn is_retryable(&self) -> bool {
        QueryError::is_retryable(self)
    }
}

/// Calls `attempt` until its result is not a retryable error, at most five times.
/// Each attempt must read the catalog again.
pub async fn retry_stale_reads<T, E: RetryableError, F: Future<Output = Result<T, E>>>(
    attempt: impl Fn() -> F,
) -> Result<T, E> {
    let mut attempt_count = 1;
    loop {
        match attempt().await {
            Err(error) if error.is_retryable() && attempt_count < MAX_ATTEMPTS => attempt_count += 1,
            result => return result,
        }
    }
}
