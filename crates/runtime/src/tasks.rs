//! Tokio tasks whose panics propagate to the caller.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

/// Runs disk or CPU `work` on the blocking thread pool.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join_task(tokio::task::spawn_blocking(work)).await
}

/// Runs `work` to completion, even if the returned future is dropped.
pub async fn spawn_detached<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    join_task(tokio::spawn(work)).await
}

/// Runs `work` on any worker thread, and aborts it if the returned future is dropped.
pub async fn spawn_abort_on_drop<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    join_task(AbortOnDropHandle::new(tokio::spawn(work))).await
}

pub(crate) async fn join_task<T>(task: impl Future<Output = Result<T, JoinError>>) -> T {
    match task.await.map_err(JoinError::try_into_panic) {
        Ok(output) => output,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The task was cancelled because the runtime is shutting down, which drops the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Locks `mutex` even if it is poisoned, so that the other services can shut down in order after a panic.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
